"""Fused attention, forward and backward, with the accumulator that the mode names."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from ....numerics import dropout
from ....numerics.shapes import pad_to, round_up
from ....runtime import tuning
from ....runtime.card import target_card
from ....runtime.launch import Constant, Kernel
from ...specs import AttentionInputs, AttentionShape, AttentionSpec, Masks
from ...tile_spans import tile_spans
from .tiling import Backward, Forward, tilings

Tiling = TypeVar("Tiling", Forward, Backward)
# Shorter rows have so few tiles that looking up which to skip would cost more than it saves.
_LONGEST_UNSKIPPED = 128


def _constants(spec: AttentionSpec, shape: AttentionShape) -> dict[str, Constant]:
    left, right = spec.window
    return {
        **{"QUERIES": shape.queries, "KEYS": shape.keys, "DIM": shape.dim},
        **{"HEADS": spec.heads, "KEY_HEADS": spec.key_heads},
        "HAS_WINDOW": spec.window != (None, None),
        "WINDOW_LEFT": shape.queries if left is None else min(left, shape.queries),
        "WINDOW_RIGHT": shape.keys if right is None else min(right, shape.keys),
        "MAY_BE_EMPTY": spec.rows_may_be_empty,
        "ScoreSum": np.dtype(spec.forward.info.accumulator),
        "GradSum": np.dtype(spec.backward.info.accumulator),
        "SCALE": spec.scale,
        "EARLY_SCALE": spec.early_scale,
        "LOG2_SCALE": spec.scale / spec.early_scale / math.log(2),
        "DROPOUT_THRESHOLD": int(dropout.threshold(spec.dropout_rate)),
        "DROPOUT_GAIN": dropout.gain(spec.dropout_rate),
    }


def _merge_heads(x: jax.Array, spec: AttentionSpec) -> jax.Array:
    return x.reshape(*x.shape[:2], -1).astype(spec.forward.dtype)


def _whole_tiles(x: jax.Array, tile: int, value: float = 0) -> jax.Array:
    """Pads an array that has a value for each token."""
    return pad_to(x, (*x.shape[:-1], round_up(x.shape[-1], tile)), value)


def _arrays(
    spec: AttentionSpec, inputs: AttentionInputs, masks: Masks, tile: int
) -> dict[str, jax.Array | None]:
    """What both passes read, named as in `AttentionArguments`."""
    names = [
        "query",
        "key",
        "value",
        "query_ids",
        "key_ids",
        "query_seeds",
        "key_seeds",
        "query_spans",
        "key_spans",
    ]
    arrays: dict[str, jax.Array | None] = dict.fromkeys(names)
    arrays |= {name: _merge_heads(x, spec) for name, x in zip(names, inputs, strict=False)}
    arrays["mask"] = masks.mask
    arrays["bias"] = None if masks.bias is None else masks.bias.astype(jnp.float32)
    if masks.query_ids is not None and masks.key_ids is not None:
        arrays["query_ids"] = _whole_tiles(masks.query_ids[:, None], tile)
        arrays["key_ids"] = _whole_tiles(masks.key_ids[:, None], tile)
    if masks.dropout is not None:
        arrays["query_seeds"] = _whole_tiles(masks.dropout.rows, tile)
        arrays["key_seeds"] = _whole_tiles(masks.dropout.columns[None, None], tile)
    return arrays


def _spans(spec: AttentionSpec, masks: Masks, shape: AttentionShape, tile: tuple[int, int]) -> Any:
    """`TileSpans`, or a pair of None. A bias can empty a row, which must then visit every tile."""
    if shape.keys <= _LONGEST_UNSKIPPED or masks.bias is not None:
        return None, None
    return tile_spans(spec, masks, shape.queries, shape.keys, tile) or (None, None)


def forward_with(
    tiling: Forward, spec: AttentionSpec, inputs: AttentionInputs, masks: Masks
) -> tuple[jax.Array, jax.Array]:
    """`forward` with a given tiling."""
    shape, (warps, loop) = spec.shape(inputs), tiling
    rows, (batch, queries) = loop.rows(warps), shape[:2]
    arrays = _arrays(spec, inputs, masks, math.lcm(rows, loop.step))
    arrays["query_spans"], _ = _spans(spec, masks, shape, (rows, loop.step))
    kernel = Kernel(
        "attention",
        {**_constants(spec, shape), **loop.constants()},
        blocks=batch * spec.heads * -(-queries // rows),
        threads=32 * warps,
        shared_bytes=loop.shared_bytes(warps, shape.dim, residents=1),
    )
    outputs = {
        "out": jax.ShapeDtypeStruct((batch, queries, spec.heads * shape.dim), shape.dtype),
        "out_log_total": jax.ShapeDtypeStruct((batch, spec.heads, queries), jnp.float32),
    }
    results: list[Any] = kernel(arrays, outputs)
    return results[0].reshape(batch, queries, spec.heads, shape.dim), results[1]


def backward_with(
    tiling: Backward,
    spec: AttentionSpec,
    inputs: AttentionInputs,
    masks: Masks,
    out: jax.Array,
    log_total: jax.Array,
    cotangent: jax.Array,
) -> AttentionInputs:
    """`backward` with a given tiling."""
    shape, (warps, of_queries, of_keys) = spec.shape(inputs), tiling
    query_rows, key_rows = of_queries.rows(warps), of_keys.rows(warps)
    tile = math.lcm(query_rows, key_rows, of_queries.step, of_keys.step)
    arrays = _arrays(spec, inputs, masks, tile)
    arrays["query_spans"], _ = _spans(spec, masks, shape, (query_rows, of_queries.step))
    _, arrays["key_spans"] = _spans(spec, masks, shape, (of_keys.step, key_rows))

    # Dropout's gain moves into the weights, which saves the kernel a multiplication. An infinite
    # denominator gives the queries that only pad a tile no weight.
    gain, cotangent = dropout.gain(spec.dropout_rate), cotangent.astype(spec.backward.dtype)
    mean_grad = (out.astype(jnp.float32) * cotangent.astype(jnp.float32)).sum(axis=-1) / gain
    arrays["mean_grad"] = _whole_tiles(mean_grad.transpose(0, 2, 1), tile)
    arrays["log_total"] = _whole_tiles(log_total - math.log2(gain), tile, math.inf)
    arrays["cotangent"] = _merge_heads(cotangent, spec)

    query_blocks, key_blocks = -(-shape.queries // query_rows), -(-shape.keys // key_rows)
    loops = {**of_queries.constants("QUERY_"), **of_keys.constants("KEY_")}
    kernel = Kernel(
        "attention_grad",
        {**_constants(spec, shape), **loops, "BATCH": shape.batch},
        blocks=shape.batch * (spec.heads * query_blocks + spec.key_heads * key_blocks),
        threads=32 * warps,
        shared_bytes=max(own.shared_bytes(warps, shape.dim, 2) for own in (of_queries, of_keys)),
    )
    outputs = {
        f"{name}_grad": None
        if (x := arrays[name]) is None
        else jax.ShapeDtypeStruct(x.shape, shape.dtype)
        for name in ("query", "key", "value")
    }
    grads: list[Any] = kernel(arrays, outputs)
    return tuple(grad.reshape(x.shape) for grad, x in zip(grads, inputs, strict=False))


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
) -> tuple[jax.Array, jax.Array]:
    """The output, (batch, T, heads, dim), and log2 of the softmax's denominator.

    The inputs share a dtype, which the output has too. The products round them to the mode's.
    """
    options = tilings(spec, spec.shape(inputs), masks, target_card()).forward
    return _with_fastest(forward_with, options, spec, inputs, masks)


def backward(
    spec: AttentionSpec,
    inputs: AttentionInputs,
    masks: Masks,
    out: jax.Array,
    log_total: jax.Array,
    cotangent: jax.Array,
) -> AttentionInputs:
    """The gradients of `inputs`, given `forward`'s two results."""
    options = tilings(spec, spec.shape(inputs), masks, target_card()).backward
    return _with_fastest(backward_with, options, spec, inputs, masks, out, log_total, cotangent)
