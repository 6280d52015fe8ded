"""Fused attention, forward and backward, with the accumulator that the mode names."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from ....numerics import dropout
from ....numerics.shapes import pad_to, round_up
from ....runtime import tuning
from ....runtime.card import target_card
from ....runtime.launch import Constant, Kernel
from ...bias import bias_gradient, halved, masked_score
from ...specs import AttentionInputs, AttentionShape, AttentionSpec, Masks, Statistics
from ...tile_spans import as_one_mask, mask_bits, tile_spans
from .tiling import Backward, Forward, tilings

Tiling = TypeVar("Tiling", Forward, Backward)
Arrays: TypeAlias = dict[str, jax.Array | None]
# Shorter rows have so few tiles that looking up which to skip would cost more than it saves.
_LONGEST_UNSKIPPED = 128
_ARGUMENTS = (
    *("query", "key", "value", "query_ids", "key_ids", "query_seeds", "key_seeds"),
    *("query_spans", "key_spans", "row_bias", "log_total", "peak"),
)


def _constants(spec: AttentionSpec, shape: AttentionShape) -> dict[str, Constant]:
    left, right = spec.window
    return {
        **{"QUERIES": shape.queries, "KEYS": shape.keys},
        **{"DIM": shape.dim, "VALUE_DIM": shape.value_dim},
        **{"HEADS": spec.heads, "KEY_HEADS": spec.key_heads},
        "HAS_WINDOW": spec.window != (None, None),
        "WINDOW_LEFT": shape.queries if left is None else min(left, shape.queries),
        "WINDOW_RIGHT": shape.keys if right is None else min(right, shape.keys),
        "MAY_BE_EMPTY": spec.rows_may_be_empty,
        "ScoreSum": np.dtype(spec.forward.info.accumulator),
        "GradSum": np.dtype(spec.backward.info.accumulator),
        "SCALE": spec.scale,
        "EARLY_SCALE": spec.early_scale,
        "SCORE_UNIT": spec.score_unit,
        "HAS_CAP": spec.soft_cap is not None,
        "CAP_SCALE": spec.cap_scale,
        "MASKED_BESIDE_BIAS": masked_score(),
        "DROPOUT_THRESHOLD": int(dropout.threshold(spec.dropout_rate)),
        "DROPOUT_GAIN": dropout.gain(spec.dropout_rate),
    }


def _merge_heads(x: jax.Array, spec: AttentionSpec) -> jax.Array:
    return x.reshape(*x.shape[:2], -1).astype(spec.forward.dtype)


def _whole_tiles(x: jax.Array, tile: int, value: float = 0) -> jax.Array:
    """Pads an array that has a value for each token."""
    return pad_to(x, (*x.shape[:-1], round_up(x.shape[-1], tile)), value)


def _squares(side: str, masks: Masks, tile: int) -> Arrays:
    """The mask and the bias, for blocks that have "query" or "key" tokens as their rows."""
    mask, bias, of_queries = masks.mask, masks.bias, side == "query"
    if mask is not None:
        lengths = [round_up(size, tile) for size in mask.shape[2:]]
        mask = mask_bits(mask, of_queries, *(lengths if of_queries else lengths[::-1]))
    if bias is not None:
        bias = bias if of_queries else bias.mT
        sizes = (1 if size == 1 else round_up(size, tile) for size in bias.shape[2:])
        bias = pad_to(halved(bias), (*bias.shape[:2], *sizes))
    return {f"{side}_mask": mask, f"{side}_bias": bias}


def _arrays(spec: AttentionSpec, inputs: AttentionInputs, masks: Masks, tile: int) -> Arrays:
    """What both passes read, named as in `AttentionArguments`."""
    arrays: Arrays = dict.fromkeys(_ARGUMENTS)
    arrays |= {name: _merge_heads(x, spec) for name, x in zip(_ARGUMENTS, inputs, strict=False)}
    if masks.row_bias is not None:
        arrays["row_bias"] = _whole_tiles(masks.row_bias / 2, tile)
    if masks.query_ids is not None and masks.key_ids is not None:
        arrays["query_ids"] = _whole_tiles(masks.query_ids[:, None], tile)
        arrays["key_ids"] = _whole_tiles(masks.key_ids[:, None], tile)
    if masks.dropout is not None:
        arrays["query_seeds"] = _whole_tiles(masks.dropout.rows, tile)
        arrays["key_seeds"] = _whole_tiles(masks.dropout.columns[None, None], tile)
    return arrays | _squares("query", masks, tile)


def _spans(spec: AttentionSpec, masks: Masks, shape: AttentionShape, tile: tuple[int, int]) -> Any:
    """`TileSpans`, or a pair of None."""
    if shape.keys <= _LONGEST_UNSKIPPED:
        return None, None
    return tile_spans(spec, masks, shape.queries, shape.keys, tile) or (None, None)


def forward_with(
    tiling: Forward,
    spec: AttentionSpec,
    inputs: AttentionInputs,
    masks: Masks,
    parts: int | None = None,
) -> tuple[jax.Array, Statistics]:
    """`forward` with a given tiling.

    If the keys are cut into `parts`, the batch of the results has a row for each, the output is in
    fp32, and there is a peak even without a bias, in units of log 2.
    """
    shape, (warps, loop) = spec.shape(inputs), tiling
    spec, masks = as_one_mask(spec, masks, shape.queries, shape.keys)
    rows, batch, queries = loop.rows(warps), shape.batch * (parts or 1), shape.queries
    arrays = _arrays(spec, inputs, masks, math.lcm(rows, loop.step))
    arrays["query_spans"], _ = _spans(spec, masks, shape, (rows, loop.step))
    kernel = Kernel(
        "attention",
        {**_constants(spec, shape), **loop.constants(), "PARTS": parts or 1},
        blocks=batch * spec.heads * -(-queries // rows),
        threads=32 * warps,
        shared_bytes=loop.shared_bytes(warps, shape, masks, residents=1),
    )
    flat = batch, queries, spec.heads * shape.value_dim
    per_query = jax.ShapeDtypeStruct((batch, spec.heads, queries), jnp.float32)
    outputs = {
        "out": jax.ShapeDtypeStruct(flat, jnp.float32 if parts else shape.dtype),
        "out_log_total": per_query,
        "out_peak": per_query if masks.has_bias or parts else None,
    }
    results: list[Any] = kernel(arrays, outputs)
    return results[0].reshape(batch, queries, spec.heads, -1), Statistics(*results[1:])


def backward_with(
    tiling: Backward,
    spec: AttentionSpec,
    inputs: AttentionInputs,
    masks: Masks,
    out: jax.Array,
    statistics: Statistics,
    cotangent: jax.Array,
) -> tuple[AttentionInputs, jax.Array | None]:
    """`backward` with a given tiling."""
    shape, (warps, of_queries, of_keys) = spec.shape(inputs), tiling
    for_bias = functools.partial(bias_gradient, spec, masks)
    spec, masks = as_one_mask(spec, masks, shape.queries, shape.keys)
    query_rows, key_rows = of_queries.rows(warps), of_keys.rows(warps)
    tile = math.lcm(query_rows, key_rows, of_queries.step, of_keys.step)
    arrays = _arrays(spec, inputs, masks, tile) | _squares("key", masks, tile)
    arrays["query_spans"], _ = _spans(spec, masks, shape, (query_rows, of_queries.step))
    _, arrays["key_spans"] = _spans(spec, masks, shape, (of_keys.step, key_rows))

    # Dropout's gain moves into the weights, which saves the kernel a multiplication. An infinite
    # denominator gives the queries that only pad a tile no weight.
    gain, cotangent = dropout.gain(spec.dropout_rate), cotangent.astype(spec.backward.dtype)
    mean_grad = (out.astype(jnp.float32) * cotangent.astype(jnp.float32)).sum(axis=-1) / gain
    arrays["mean_grad"] = _whole_tiles(mean_grad.transpose(0, 2, 1), tile)
    arrays["log_total"] = _whole_tiles(statistics.log_total - math.log2(gain), tile, math.inf)
    if statistics.peak is not None:
        arrays["peak"] = _whole_tiles(statistics.peak, tile, math.inf)
    arrays["cotangent"] = _merge_heads(cotangent, spec)

    query_blocks, key_blocks = -(-shape.queries // query_rows), -(-shape.keys // key_rows)
    loops = {**of_queries.constants("QUERY_"), **of_keys.constants("KEY_")}
    kernel = Kernel(
        "attention_grad",
        {**_constants(spec, shape), **loops, "BATCH": shape.batch},
        blocks=shape.batch * (spec.heads * query_blocks + spec.key_heads * key_blocks),
        threads=32 * warps,
        shared_bytes=max(own.shared_bytes(warps, shape, masks, 2) for own in (of_queries, of_keys)),
    )
    outputs = {
        f"{name}_grad": None
        if (x := arrays[name]) is None
        else jax.ShapeDtypeStruct(x.shape, shape.dtype)
        for name in ("query", "key", "value")
    }
    squares = shape.batch, spec.heads, round_up(shape.keys, tile), round_up(shape.queries, tile)
    outputs["score_grad"] = (
        jax.ShapeDtypeStruct(squares, spec.backward.dtype) if spec.bias_is_learned else None
    )
    results: list[Any] = kernel(arrays, outputs)
    grads = tuple(grad.reshape(x.shape) for grad, x in zip(results, inputs, strict=False))
    if not spec.bias_is_learned:
        return grads, None
    return grads, for_bias(results[-1][..., : shape.keys, : shape.queries])


def _with_fastest(
    run: Callable[..., Any], options: Sequence[Tiling], spec: AttentionSpec, *args: Any
) -> Any:
    """`run(tiling, spec, *args)` with the tiling that is fastest on this card."""
    shape = spec.shape(args[0])
    jobs = {str(tiling): functools.partial(run, tiling, spec) for tiling in options}
    flops = 4 * shape.batch * spec.heads * shape.queries * shape.keys * shape.dim
    return jobs[tuning.fastest(str(spec), jobs, args, target_card(), flops)](*args)


def forward(
    spec: AttentionSpec, inputs: AttentionInputs, masks: Masks
) -> tuple[jax.Array, Statistics]:
    """The output, (batch, T, heads, value_dim), and the softmax's statistics.

    The inputs share a dtype, which the output has too. The products round them to the mode's.
    """
    options = tilings(spec, spec.shape(inputs), masks, target_card()).forward
    return _with_fastest(forward_with, options, spec, inputs, masks)


def backward(
    spec: AttentionSpec,
    inputs: AttentionInputs,
    masks: Masks,
    out: jax.Array,
    statistics: Statistics,
    cotangent: jax.Array,
) -> tuple[AttentionInputs, jax.Array | None]:
    """The gradients of `inputs` and of a learned bias, given `forward`'s two results."""
    options = tilings(spec, spec.shape(inputs), masks, target_card()).backward
    return _with_fastest(backward_with, options, spec, inputs, masks, out, statistics, cotangent)
