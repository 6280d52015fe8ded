"""Scaled dot-product attention whose products, forward and backward, obey the mode."""

from __future__ import annotations

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ..backends import dropout
from ..core import fusion
from ..core.dot import Arithmetic
from ..precision import PrecisionLike
from .attention_ops import Attention, Masks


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
    if not all(jnp.issubdtype(x.dtype, jnp.floating) for x in (query, key, value)):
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


def _operation(
    precision: PrecisionLike | Arithmetic, query: jax.Array, key: jax.Array, **fields: object
) -> Attention:
    arithmetic = Arithmetic.of(precision, query, key).without_weight()
    return Attention(arithmetic, **fields)  # type: ignore[arg-type]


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
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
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
        key_value_seq_lengths: (batch...). Later keys are padding.
        segment_ids: (batch..., T), or a pair for queries and keys. Attention stays within an id.
        dropout_rate: the share of weights to drop.
        dropout_rng: the key that decides which.
        broadcast_dropout: whether all batches and heads share one dropout mask.
        on_weights: called with the weights before dropout, (batch..., heads, T, S). Asking for
            them, like passing a `bias`, turns the fused kernels off.

    Returns:
        (batch..., T, heads, value_dim).
    """
    query, key, value = jnp.asarray(query), jnp.asarray(key), jnp.asarray(value)
    _check_operands(query, key, value)
    batch, (queries, heads, dim), keys = query.shape[:-3], query.shape[-3:], key.shape[-3]
    size, scores = math.prod(batch), (heads, queries, keys)

    query_ids = key_ids = None
    if segment_ids is not None:
        pair = segment_ids if isinstance(segment_ids, tuple) else (segment_ids, segment_ids)
        query_ids = _per_token("segment_ids", pair[0], batch, queries)
        key_ids = _per_token("segment_ids", pair[1], batch, keys)
    if key_value_seq_lengths is not None:
        lengths = _per_token("key_value_seq_lengths", key_value_seq_lengths, batch)
        if query_ids is None or key_ids is None:
            query_ids, key_ids = (jnp.zeros((size, n), jnp.int32) for n in (queries, keys))
        is_real = jnp.arange(keys, dtype=jnp.int32)[None] < lengths[:, None]
        key_ids = jnp.where(is_real, key_ids, np.iinfo(np.int32).min)
    if mask is not None:
        mask = _one_batch_axis("mask", mask, batch, scores).astype(bool)
    if bias is not None:
        bias = _one_batch_axis("bias", bias, batch, scores)
    dropped = (1, 1, queries, keys) if broadcast_dropout else (size, *scores)
    masks = Masks(mask, query_ids, key_ids, dropout.draw(dropout_rng, dropout_rate, dropped))

    if isinstance(scale, jax.core.Tracer):  # The kernels take only a constant.
        query, scale = query * scale.astype(query.dtype), 1.0
    op = _operation(
        precision,
        query,
        key,
        heads=heads,
        scale=1 / math.sqrt(dim) if scale is None else float(scale),
        causal=is_causal,
        dropout_rate=dropout_rate,
        rows_may_be_empty=(
            mask is not None or key_value_seq_lengths is not None or isinstance(segment_ids, tuple)
        ),
    )
    inputs = tuple(x.reshape(size, *x.shape[-3:]) for x in (query, key, value))
    if bias is None and on_weights is None:
        op = op.on_best_backend(inputs, masks)
        out = fusion.run(op, inputs, masks, kernels=op.backend != "plain")
    else:
        weights, _ = op.weights(inputs[0], inputs[1], masks, bias)
        if on_weights is not None:
            on_weights(weights.reshape(batch + scores))
        out = op.mix(weights, inputs[2], masks).astype(jnp.result_type(*inputs))
    if query_seq_lengths is not None:
        lengths = _per_token("query_seq_lengths", query_seq_lengths, batch)
        is_real = jnp.arange(queries, dtype=jnp.int32)[None] < lengths[:, None]
        out = jnp.where(is_real[..., None, None], out, 0)
    return out.reshape(batch + out.shape[1:])


def packed_attention(
    qkv: jax.Array,
    heads: int,
    *,
    precision: PrecisionLike | Arithmetic = None,
    segment_ids: jax.Array | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: jax.Array | None = None,
) -> jax.Array:
    """Self-attention on the output of one fused projection, which kernels read in place.

    `qkv` is (batch, length, 3 · heads · dim): all queries, then all keys, then all values.
    The result is (batch, length, heads · dim). The rest is as in `dot_product_attention`.
    """
    if qkv.ndim != 3 or heads < 1 or qkv.shape[-1] % (3 * heads):
        raise ValueError(f"qkv must be (batch, length, 3 * {heads} heads * dim); got {qkv.shape}")
    batch, length, width = qkv.shape
    if segment_ids is not None:
        segment_ids = _per_token("segment_ids", segment_ids, (batch,), length)
    words = dropout.draw(dropout_rng, dropout_rate, (batch, heads, length, length))
    masks = Masks(None, segment_ids, segment_ids, words)
    scale = 1 / math.sqrt(width // (3 * heads))
    op = _operation(precision, qkv, qkv, heads=heads, scale=scale, dropout_rate=dropout_rate)
    op = op.on_best_backend((qkv,), masks)
    out = fusion.run(op, (qkv,), masks, kernels=op.backend != "plain")
    return out.reshape(batch, length, width // 3)
