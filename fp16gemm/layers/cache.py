"""Decoding: attention to the keys and values of earlier calls."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from ..core.dot import Arithmetic
from ..ops.attention import dot_product_attention
from .spec import BlockSpec


class Cache(NamedTuple):
    """All layers share one array, which each updates in place."""

    keys: jax.Array  # (layers, batch, max_length, key_heads, dim), after RoPE.
    values: jax.Array  # Likewise.
    segment_ids: jax.Array  # (batch, max_length)
    filled: jax.Array  # How many tokens it holds.


def empty_cache(
    spec: BlockSpec, layers: int, input_shape: tuple[int, ...], dtype: DTypeLike
) -> Cache:
    """Room for inputs that add up to `input_shape`, which is (batch, max_length, features)."""
    if len(input_shape) != 3:
        raise ValueError(f"a cache is for a shape (batch, max_length, features); got {input_shape}")
    batch, length, features = input_shape
    shape = layers, batch, length, spec.key_heads, spec.head_dim(features)
    ids, filled = jnp.zeros((batch, length), jnp.int32), jnp.zeros((), jnp.int32)
    return Cache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype), ids, filled)


def admit(cache: Cache, x: jax.Array, segment_ids: jax.Array | None) -> Cache:
    """Checks that the new tokens `x` suit the cache, and records their segments."""
    (batch, length, _), (rows, room) = x.shape, cache.segment_ids.shape
    if batch != rows or length > room:
        raise ValueError(
            f"the cache was made for {rows} sequences of at most {room} tokens, and cannot take "
            f"{batch} of {length}; make it for the shape of the whole output"
        )
    if jnp.promote_types(x.dtype, cache.keys.dtype) != cache.keys.dtype:
        raise ValueError(
            f"the cache holds {cache.keys.dtype}, which would round these {x.dtype} keys; "
            "make it under the precision that you decode in"
        )
    if not isinstance(cache.filled, jax.core.Tracer) and cache.filled + length > room:
        raise ValueError(
            f"the cache is full: it holds {cache.filled} of {room} tokens, and got {length} more"
        )
    if segment_ids is None:  # They continue each sequence's last segment.
        last = lax.dynamic_slice_in_dim(cache.segment_ids, jnp.maximum(cache.filled - 1, 0), 1, 1)
        segment_ids = jnp.broadcast_to(last, (batch, length))
    ids = lax.dynamic_update_slice_in_dim(
        cache.segment_ids, segment_ids.astype(jnp.int32), cache.filled, axis=1
    )
    return cache._replace(segment_ids=ids)


def attend_with_cache(
    spec: BlockSpec,
    qkv: jax.Array,
    cache: Cache,
    layer: jax.Array,
    dropout_key: jax.Array | None,
    precision: Arithmetic,
) -> tuple[jax.Array, Cache]:
    """Stores one layer's new keys and values at `cache.filled`, and attends to all so far."""
    (batch, length, _), (*_, room, key_heads, dim) = qkv.shape, cache.keys.shape
    query, key, value = jnp.split(
        qkv.reshape(batch, length, -1, dim), [spec.num_heads, spec.num_heads + key_heads], axis=2
    )
    start = tuple(jnp.int32(i) for i in (layer, 0, cache.filled, 0, 0))
    cache = cache._replace(
        keys=lax.dynamic_update_slice(cache.keys, key[None].astype(cache.keys.dtype), start),
        values=lax.dynamic_update_slice(cache.values, value[None].astype(cache.keys.dtype), start),
    )
    distance = (cache.filled + jnp.arange(length))[:, None] - jnp.arange(room)[None]
    left = None if spec.window is None else spec.window[0]
    query_ids = lax.dynamic_slice_in_dim(cache.segment_ids, cache.filled, length, axis=1)
    attended = dot_product_attention(
        query,
        cache.keys[layer].astype(qkv.dtype),
        cache.values[layer].astype(qkv.dtype),
        mask=(distance >= 0) & (distance <= (room if left is None else left)),
        segment_ids=(query_ids, cache.segment_ids),
        dropout_rate=0.0 if dropout_key is None else spec.attention_dropout_rate,
        dropout_rng=dropout_key,
        precision=precision,
    )
    # Under jit a full cache cannot raise, and JAX would overwrite its last tokens in silence.
    attended = jnp.where(cache.filled + length <= room, attended, jnp.nan)
    return attended.reshape(batch, length, -1), cache
