"""Scaled dot-product attention whose products, forward and backward, obey the mode."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ..core import fusion
from ..core.dot import Arithmetic
from ..core.unfused import mark_unfused
from ..kernels.specs import AttentionSpec, Masks
from ..messages import unknown_name
from ..numerics import dropout
from ..precision import PrecisionLike
from .attention_op import EMPTY_RESIDUAL, Attention
from .checks import as_soft_cap, check_truth

WindowSize: TypeAlias = int | tuple[int | None, int | None]
SegmentIds: TypeAlias = ArrayLike | Sequence[ArrayLike]
_IMPLEMENTATIONS = ("xla", "cudnn")
# Beside this, fp32 keeps nothing of a score, just as beside any lower number.
_LOWEST_ROW_BIAS = -(2.0**100)


class AddedMask(NamedTuple):
    """A mask that a model adds to its scores, to pass as `mask`. As a bias it would be slower.

    A query sees the keys that have its row's largest value. That value is added to their scores,
    so a row that is ruled out wholly comes out as it does in the model.

    Attributes:
        values: such as 0 and -1e9, or a sum of such masks. Distinct values must lie so far apart
            that the lower gets no weight. They have no gradient.
        allowed: a boolean mask that applies too.
    """

    values: ArrayLike
    allowed: ArrayLike | None = None


def _check_operands(query: jax.Array, key: jax.Array, value: jax.Array) -> None:
    shapes = f"got query {query.shape}, key {key.shape} and value {value.shape}"
    if not query.ndim == key.ndim == value.ndim >= 3:
        raise ValueError(f"attention takes (batch..., length, heads, dim) arrays; {shapes}")
    if query.shape[:-3] != key.shape[:-3] or key.shape[:-1] != value.shape[:-1]:
        raise ValueError(f"batches must agree, and key and value in all but dim; {shapes}")
    if query.shape[-1] != key.shape[-1]:
        raise ValueError(f"query and key must have the same dim; {shapes}")
    if key.shape[-2] == 0 or query.shape[-2] % key.shape[-2]:
        raise ValueError(f"the query's heads must be a multiple of the key's; {shapes}")
    if not all(jnp.issubdtype(x.dtype, jnp.inexact) for x in (query, key, value)):
        raise TypeError(f"attention takes floats; got {query.dtype}, {key.dtype}, {value.dtype}")


def _one_batch_axis(
    name: str, x: ArrayLike, batch: tuple[int, ...], tail: tuple[int, ...]
) -> jax.Array:
    """Checks that `x` broadcasts to batch + tail, and merges its batch axes. Ones stay ones."""
    x, full = jnp.asarray(x), batch + tail
    shape = (1,) * (len(full) - x.ndim) + x.shape
    if len(shape) > len(full) or any(n not in (1, m) for n, m in zip(shape, full, strict=True)):
        raise ValueError(f"{name} of shape {x.shape} does not broadcast to {full}")
    own_tail = shape[len(batch) :]
    if math.prod(shape[: len(batch)]) == 1:
        return x.reshape(1, *own_tail)
    return jnp.broadcast_to(x.reshape(shape), batch + own_tail).reshape(math.prod(batch), *own_tail)


def _bias(bias: ArrayLike, batch: tuple[int, ...], scores: tuple[int, ...]) -> jax.Array:
    bias = _one_batch_axis("bias", bias, batch, scores)
    return bias if jnp.issubdtype(bias.dtype, jnp.inexact) else bias.astype(jnp.float32)


def _per_token(name: str, x: ArrayLike, batch: tuple[int, ...], *tail: int) -> jax.Array:
    x = _one_batch_axis(name, x, batch, tail)
    if not jnp.issubdtype(x.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers; got {x.dtype}")
    return jnp.broadcast_to(x.astype(jnp.int32), (math.prod(batch), *tail))


def _window(is_causal: bool, size: WindowSize | None) -> tuple[int | None, int | None]:
    """How far left and right of itself a query sees."""
    if size is None:
        return None, 0 if is_causal else None
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    given = [n for n in sides if n is not None]
    if len(sides) != 2 or not all(isinstance(n, numbers.Integral) and n >= 0 for n in given):
        raise ValueError(f"local_window_size is a whole number >= 0, or (left, right); got {size}")
    left, right = (None if n is None else int(n) for n in sides)
    return left, 0 if is_causal else right


def _segment_ids(
    ids: SegmentIds, batch: tuple[int, ...], queries: int, keys: int
) -> tuple[jax.Array, jax.Array]:
    pair: Any = ids if _is_pair(ids, batch) else (ids, ids)
    query_ids, key_ids = pair
    return (
        _per_token("segment_ids", query_ids, batch, queries),
        _per_token("segment_ids", key_ids, batch, keys),
    )


def _is_pair(ids: SegmentIds | None, batch: tuple[int, ...]) -> bool:
    """Two arrays are a pair. Numbers, or a nested list of the batch's shape, are one array."""
    if not isinstance(ids, list | tuple) or len(ids) != 2:
        return False
    if isinstance(ids, tuple):
        return not all(isinstance(each, numbers.Integral) for each in ids)
    return not isinstance(ids[0], list | int) or np.ndim(ids[0]) > len(batch)


def _is_within(name: str, lengths: ArrayLike, batch: tuple[int, ...], tokens: int) -> jax.Array:
    """Which tokens are not padding, as (batch, tokens)."""
    return jnp.arange(tokens, dtype=jnp.int32)[None] < _per_token(name, lengths, batch)[:, None]


def _with_mask(
    masks: Masks,
    mask: ArrayLike | AddedMask | None,
    spec: AttentionSpec,
    batch: tuple[int, ...],
    scores: tuple[int, int, int],
) -> Masks:
    """Adds the caller's mask, for scores of shape batch + (heads, T, S)."""
    allowed = mask.allowed if isinstance(mask, AddedMask) else mask
    if allowed is not None:
        masks = masks._replace(mask=_one_batch_axis("mask", allowed, batch, scores).astype(bool))
    if not isinstance(mask, AddedMask):
        return masks
    values = _one_batch_axis("mask", mask.values, batch, scores)
    values, seen = jax.lax.stop_gradient(values), spec.allowed(masks, *scores[1:])
    largest = (values if seen is None else jnp.where(seen, values, -jnp.inf)).max(-1, keepdims=True)
    row_bias = jnp.maximum(largest[..., 0].astype(jnp.float32), _LOWEST_ROW_BIAS)
    return masks._replace(
        mask=values == largest if seen is None else (values == largest) & seen,
        row_bias=jnp.broadcast_to(row_bias, (*row_bias.shape[:2], scores[1])),
    )


def _can_hide_a_row(mask: ArrayLike | AddedMask | None) -> bool:
    return (mask.allowed if isinstance(mask, AddedMask) else mask) is not None


def _operation(
    precision: PrecisionLike | Arithmetic, operands: tuple[jax.Array, ...], **spec: Any
) -> Attention:
    arithmetic = Arithmetic.of(precision, *operands[:2]).for_attention()
    policy = arithmetic.policy
    return Attention(
        arithmetic, AttentionSpec(policy.forward, policy.input_grad, **spec), operands[0].shape[1]
    )


@overload
def dot_product_attention(
    *arrays: Any, return_residual: Literal[False] = False, **options: Any
) -> jax.Array: ...
@overload
def dot_product_attention(
    *arrays: Any, return_residual: Literal[True], **options: Any
) -> tuple[jax.Array, jax.Array]: ...
def dot_product_attention(  # type: ignore[misc]
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | AddedMask | None = None,
    *,
    precision: PrecisionLike | Arithmetic = None,
    scale: float | jax.Array | None = None,
    soft_cap: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: WindowSize | None = None,
    segment_ids: SegmentIds | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: jax.Array | None = None,
    broadcast_dropout: bool = False,
    on_weights: Callable[[jax.Array], object] | None = None,
    implementation: Literal["xla", "cudnn"] | None = None,
    return_residual: bool = False,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """softmax(scale · query·keyᵀ + bias) · value, with the softmax in fp32.

    A masked key gets no weight, whatever the bias. A query that may attend to nothing gets the mean
    of the values, as in Flax.

    Args:
        query: (batch..., T, heads, dim).
        key: (batch..., S, key_heads, dim), where key_heads divides heads.
        value: (batch..., S, key_heads, value_dim).
        bias: added to the scores. It broadcasts to (batch..., heads, T, S).
        mask: true where a query may attend to a key. It broadcasts like `bias`.
        precision: a mode or a policy. All four gradient GEMMs are input gradients.
        scale: 1/√dim by default.
        soft_cap: scaled scores become `soft_cap · tanh(score / soft_cap)`, before the bias.
        is_causal: whether query i attends only to keys 0 to i.
        query_seq_lengths: (batch...). Later queries are padding, and give zeros.
        key_value_seq_lengths: (batch...). Later keys are padding, and may hold anything.
        local_window_size: `(left, right)`, or one number for both. Query i attends only to keys
            i - left to i + right. A side that is None has no limit.
        segment_ids: (batch..., T), or a pair for queries and keys. Attention stays within an id.
        dropout_rate: the share of weights to drop.
        dropout_rng: the key that decides which.
        broadcast_dropout: whether all batches and heads share one dropout mask.
        on_weights: called with the weights before dropout, (batch..., heads, T, S). Asking for
            them turns the fused kernels off.
        implementation: "xla" for plain JAX, or "cudnn" to try cuDNN before our kernels. Its
            gradients can differ from run to run.
        return_residual: whether to return each softmax's log-sum-exp too. It has no gradient.

    Returns:
        (batch..., T, heads, value_dim), and the residual as (batch..., T, heads) if asked.
    """
    if implementation is not None and implementation not in _IMPLEMENTATIONS:
        raise unknown_name("implementation", str(implementation), _IMPLEMENTATIONS)
    check_truth(
        is_causal=is_causal, broadcast_dropout=broadcast_dropout, return_residual=return_residual
    )
    query, key, value = jnp.asarray(query), jnp.asarray(key), jnp.asarray(value)
    _check_operands(query, key, value)
    batch, (queries, heads, dim), keys = query.shape[:-3], query.shape[-3:], key.shape[-3]
    size, scores = math.prod(batch), (heads, queries, keys)
    query, key, value = (x.reshape(size, *x.shape[-3:]) for x in (query, key, value))
    window, dropout_rate = _window(is_causal, local_window_size), dropout.check_rate(dropout_rate)

    query_ids = key_ids = None
    if segment_ids is not None:
        query_ids, key_ids = _segment_ids(segment_ids, batch, queries, keys)
    if key_value_seq_lengths is not None:
        is_real = _is_within("key_value_seq_lengths", key_value_seq_lengths, batch, keys)
        if query_ids is None or key_ids is None:
            query_ids, key_ids = (jnp.zeros((size, n), jnp.int32) for n in (queries, keys))
        key_ids = jnp.where(is_real, key_ids, np.iinfo(np.int32).min)
        # A weight of zero would not hide a NaN. Other values stay, for a row that takes their mean.
        key = jnp.where(is_real[..., None, None], key, 0)
        value = jnp.where(is_real[..., None, None] | jnp.isfinite(value), value, 0)
    if bias is not None:
        bias = _bias(bias, batch, scores)
    dropped = (1, 1, queries, keys) if broadcast_dropout else (size, *scores)
    masks = Masks(None, query_ids, key_ids, dropout.draw(dropout_rng, dropout_rate, dropped))

    # Several would broadcast against the query, not the scores.
    if isinstance(scale, np.ndarray | jax.Array) and scale.size != 1:
        raise ValueError(
            f"scale must be one number; got the shape {scale.shape}. For one that differs "
            "between heads or tokens, multiply the query by it and pass scale=1"
        )
    if isinstance(scale, jax.core.Tracer):  # The kernels take only a constant.
        query, scale = query * scale.astype(query.dtype), 1.0
    # Otherwise each query sees at least itself.
    rows_may_be_empty = (
        _can_hide_a_row(mask)
        or key_value_seq_lengths is not None
        or _is_pair(segment_ids, batch)
        or (queries != keys and (segment_ids is not None or window[0] is not None))
    )
    op = _operation(
        precision,
        (query, key),
        heads=heads,
        key_heads=key.shape[2],
        scale=1 / math.sqrt(dim) if scale is None else float(scale),
        window=window,
        dropout_rate=dropout_rate,
        rows_may_be_empty=rows_may_be_empty,
        soft_cap=as_soft_cap(soft_cap),
    )
    op = dataclasses.replace(
        op, returns_residual=return_residual, prefers_cudnn=implementation == "cudnn"
    )
    inputs, masks = ((query, key, value), bias), _with_mask(masks, mask, op.spec, batch, scores)
    if on_weights is not None:
        weights, statistics = op.weights(query, key, masks._replace(bias=bias))
        on_weights(weights.reshape(batch + scores))
        out = op.mix(weights, value, masks).astype(jnp.result_type(query, key, value))
        results = op.results(out, statistics, saves=False)[0]
        results = mark_unfused(results, op.table.operation, "its weights were asked for")
    elif implementation == "xla":
        results = op.reference(inputs, masks, saves=False)[0]
        results = mark_unfused(results, op.table.operation, "implementation='xla' was asked for")
    else:
        results = fusion.run(op, inputs, masks)
    out, residual = results
    if query_seq_lengths is not None:
        is_real = _is_within("query_seq_lengths", query_seq_lengths, batch, queries)
        out = jnp.where(is_real[..., None, None], out, 0)
        if residual is not None:
            residual = jnp.where(is_real[..., None], residual, EMPTY_RESIDUAL)
    out = out.reshape(batch + out.shape[1:])
    if residual is not None:
        return out, residual.astype(out.dtype).reshape(out.shape[:-1])
    return out


def packed_attention(
    qkv: jax.Array,
    heads: int,
    *,
    key_heads: int | None = None,
    precision: PrecisionLike | Arithmetic = None,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    scale: float | None = None,
    soft_cap: float | None = None,
    is_causal: bool = False,
    local_window_size: WindowSize | None = None,
    segment_ids: jax.Array | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: dropout.KeyOrWords | None = None,
    broadcast_dropout: bool = False,
) -> jax.Array:
    """Self-attention on the output of one fused projection, which kernels read in place.

    Args:
        qkv: (batch, length, (heads + 2 · key_heads) · dim): all queries, then all keys, then all
            values.
        heads: the queries' heads.
        key_heads: the keys' and the values' heads, which divide `heads`. As many by default.
        precision, bias, mask, scale, soft_cap, is_causal, local_window_size, segment_ids,
            dropout_rate, dropout_rng, broadcast_dropout: as in `dot_product_attention`. The scale
            is a constant.

    Returns:
        (batch, length, heads · dim).
    """
    check_truth(is_causal=is_causal, broadcast_dropout=broadcast_dropout)
    key_heads = heads if key_heads is None else key_heads
    if min(heads, key_heads) < 1 or heads % key_heads:
        raise ValueError(f"heads must be a multiple of key_heads; got {heads} and {key_heads}")
    if qkv.ndim != 3 or qkv.shape[-1] % (heads + 2 * key_heads):
        parts = f"({heads} + 2 * {key_heads}) heads * dim"
        raise ValueError(f"qkv must be (batch, length, {parts}); got {qkv.shape}")
    batch, length, width = qkv.shape
    dim, dropout_rate = width // (heads + 2 * key_heads), dropout.check_rate(dropout_rate)
    if segment_ids is not None:
        segment_ids = _per_token("segment_ids", segment_ids, (batch,), length)
    scores = heads, length, length
    if bias is not None:
        bias = _bias(bias, (batch,), scores)
    dropped = (1, 1, length, length) if broadcast_dropout else (batch, *scores)
    seeds = dropout.draw(dropout_rng, dropout_rate, dropped)
    op = _operation(
        precision,
        (qkv,),
        heads=heads,
        key_heads=key_heads,
        scale=1 / math.sqrt(dim) if scale is None else float(scale),
        window=_window(is_causal, local_window_size),
        dropout_rate=dropout_rate,
        rows_may_be_empty=_can_hide_a_row(mask),
        soft_cap=as_soft_cap(soft_cap),
    )
    masks = Masks(None, segment_ids, segment_ids, seeds)
    out, _ = fusion.run(op, ((qkv,), bias), _with_mask(masks, mask, op.spec, (batch,), scores))
    return out.reshape(batch, length, heads * dim)
