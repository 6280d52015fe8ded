"""Scaled dot-product attention whose products, forward and backward, obey the mode."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ..core import fusion
from ..core.dot import Arithmetic
from ..core.unfused import mark_unfused
from ..kernels.specs import AttentionSpec, Masks
from ..numerics import dropout
from ..precision import PrecisionLike
from .attention_op import Attention

WindowSize: TypeAlias = int | tuple[int | None, int | None]
SegmentIds: TypeAlias = ArrayLike | Sequence[ArrayLike]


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
    """A list of two arrays is a pair. A nested list of the shape of the batch is one array."""
    if not isinstance(ids, list) or len(ids) != 2:
        return isinstance(ids, tuple)
    return not isinstance(ids[0], list | int) or np.ndim(ids[0]) > len(batch)


def _is_within(name: str, lengths: ArrayLike, batch: tuple[int, ...], tokens: int) -> jax.Array:
    """Which tokens are not padding, as (batch, tokens)."""
    return jnp.arange(tokens, dtype=jnp.int32)[None] < _per_token(name, lengths, batch)[:, None]


def _operation(
    precision: PrecisionLike | Arithmetic, operands: tuple[jax.Array, ...], **spec: Any
) -> Attention:
    arithmetic = Arithmetic.of(precision, *operands[:2]).for_attention()
    policy = arithmetic.policy
    return Attention(arithmetic, AttentionSpec(policy.forward, policy.input_grad, **spec))


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    precision: PrecisionLike | Arithmetic = None,
    scale: float | jax.Array | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: WindowSize | None = None,
    segment_ids: SegmentIds | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: jax.Array | None = None,
    broadcast_dropout: bool = False,
    on_weights: Callable[[jax.Array], object] | None = None,
) -> jax.Array:
    """softmax(scale · query·keyᵀ + bias) · value, with the softmax in fp32.

    A query that may attend to nothing gets the mean of the values, as in Flax.

    Args:
        query: (batch..., T, heads, dim).
        key: (batch..., S, key_heads, dim), where key_heads divides heads.
        value: (batch..., S, key_heads, value_dim).
        bias: added to the scores. It broadcasts to (batch..., heads, T, S).
        mask: true where a query may attend to a key. It broadcasts like `bias`.
        precision: a mode or a policy. All four gradient GEMMs are input gradients.
        scale: 1/√dim by default.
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

    Returns:
        (batch..., T, heads, value_dim).
    """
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
    if mask is not None:
        mask = _one_batch_axis("mask", mask, batch, scores).astype(bool)
    if bias is not None:
        bias = _one_batch_axis("bias", bias, batch, scores)
    dropped = (1, 1, queries, keys) if broadcast_dropout else (size, *scores)
    masks = Masks(mask, query_ids, key_ids, dropout.draw(dropout_rng, dropout_rate, dropped))

    if isinstance(scale, jax.core.Tracer):  # The kernels take only a constant.
        query, scale = query * scale.astype(query.dtype), 1.0
    # Otherwise each query sees at least itself.
    rows_may_be_empty = (
        any(x is not None for x in (mask, bias, key_value_seq_lengths))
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
    )
    if on_weights is None:
        out = fusion.run(op, ((query, key, value), bias), masks)
    else:
        weights, _ = op.weights(query, key, masks, bias)
        on_weights(weights.reshape(batch + scores))
        out = op.mix(weights, value, masks).astype(jnp.result_type(query, key, value))
        out = mark_unfused(out, op.table.operation, "its weights were asked for")
    if query_seq_lengths is not None:
        is_real = _is_within("query_seq_lengths", query_seq_lengths, batch, queries)
        out = jnp.where(is_real[..., None, None], out, 0)
    return out.reshape(batch + out.shape[1:])


def packed_attention(
    qkv: jax.Array,
    heads: int,
    *,
    key_heads: int | None = None,
    precision: PrecisionLike | Arithmetic = None,
    is_causal: bool = False,
    local_window_size: WindowSize | None = None,
    segment_ids: jax.Array | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: dropout.KeyOrWords | None = None,
) -> jax.Array:
    """Self-attention on the output of one fused projection, which kernels read in place.

    Args:
        qkv: (batch, length, (heads + 2 · key_heads) · dim): all queries, then all keys, then all
            values.
        heads: the queries' heads.
        key_heads: the keys' and the values' heads, which divide `heads`. As many by default.
        precision, is_causal, local_window_size, segment_ids, dropout_rate, dropout_rng: as in
            `dot_product_attention`.

    Returns:
        (batch, length, heads · dim).
    """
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
    seeds = dropout.draw(dropout_rng, dropout_rate, (batch, heads, length, length))
    op = _operation(
        precision,
        (qkv,),
        heads=heads,
        key_heads=key_heads,
        scale=1 / math.sqrt(dim),
        window=_window(is_causal, local_window_size),
        dropout_rate=dropout_rate,
    )
    out = fusion.run(op, ((qkv,), None), Masks(None, segment_ids, segment_ids, seeds))
    return out.reshape(batch, length, heads * dim)
