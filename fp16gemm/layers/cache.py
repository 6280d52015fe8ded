"""Decoding: attention to the keys and values of earlier calls."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from ..sharding.rule import axes_in_type
from .spec import BlockSpec


class Cache(NamedTuple):
    """All layers share one array, which each updates in place."""

    keys: jax.Array  # (layers, batch, max_length, key_heads, dim), after RoPE.
    values: jax.Array  # Likewise.
    segment_ids: jax.Array  # (batch, max_length)
    filled: jax.Array  # (batch,): how many tokens each row holds.

    @property
    def room(self) -> int:
        return self.segment_ids.shape[1]

    def slots(self, length: int) -> jax.Array:
        """Where each of the next tokens goes, (batch, length)."""
        return self.filled[:, None] + jnp.arange(length, dtype=jnp.int32)[None]


def empty_cache(
    spec: BlockSpec, layers: int, input_shape: tuple[int, ...], dtype: DTypeLike
) -> Cache:
    """Room for inputs that add up to `input_shape`, which is (batch, max_length, features)."""
    if len(input_shape) != 3:
        raise ValueError(f"a cache is for a shape (batch, max_length, features); got {input_shape}")
    batch, length, features = input_shape
    shape = layers, batch, length, spec.key_heads, spec.head_size(features)
    ids, filled = jnp.zeros((batch, length), jnp.int32), jnp.zeros(batch, jnp.int32)
    return Cache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype), ids, filled)


def check_room(cache: Cache, x: jax.Array, lengths: jax.Array | int) -> None:
    """Checks that the cache can take the new tokens `x`, of which each row has `lengths`."""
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
    total = cache.filled + lengths
    if not isinstance(total, jax.core.Tracer) and (most := np.max(total)) > room:
        raise ValueError(f"the cache is full: it has room for {room} tokens, and would hold {most}")


def split_like(cache: Cache, x: jax.Array, tensor_axis: str | None) -> Cache:
    """Under an explicit mesh, the cache split as the batch of `x` and the heads are."""
    sharding = jax.typeof(x).sharding
    if not sharding.mesh.explicit_axes:
        return cache
    batch = axes_in_type(jax.typeof(x))[0] or None
    heads = jax.P(
        None, batch, None, tensor_axis if tensor_axis in sharding.mesh.explicit_axes else None
    )
    specs = heads, heads, jax.P(batch), jax.P(batch)
    return Cache(
        *(
            jax.reshard(own, sharding.update(spec=spec))
            for own, spec in zip(cache, specs, strict=True)
        )
    )


def last_segment_ids(cache: Cache) -> jax.Array:
    """The id of each row's last token, (batch, 1). Tokens that have none continue its segment."""
    is_last = jnp.arange(cache.room, dtype=jnp.int32)[None] == cache.filled[:, None] - 1
    return jnp.where(is_last, cache.segment_ids, 0).sum(axis=1, keepdims=True, dtype=jnp.int32)


def _written(held: jax.Array, new: jax.Array, slots: jax.Array, *layer: jax.Array) -> jax.Array:
    """`held` with each row's new tokens in their slots. Those beyond its room are dropped."""
    sharding = jax.typeof(held).sharding
    return held.at[*layer, jnp.arange(new.shape[0])[:, None], slots].set(
        new.astype(held.dtype),
        mode="drop",
        unique_indices=True,
        out_sharding=sharding if sharding.mesh.explicit_axes else None,
    )


def with_segment_ids(cache: Cache, ids: jax.Array) -> Cache:
    """Records the segments of the new tokens."""
    return cache._replace(segment_ids=_written(cache.segment_ids, ids, cache.slots(ids.shape[1])))


def with_keys(
    cache: Cache, layer: jax.Array, key: jax.Array, value: jax.Array, lengths: jax.Array | None
) -> Cache:
    """Records one layer's new keys and values, each (batch, length, key_heads, dim)."""
    slots = cache.slots(key.shape[1])
    if lengths is not None:  # Padding is dropped: a weight of zero would not hide a NaN in it.
        slots = jnp.where(slots < (cache.filled + lengths)[:, None], slots, slots + cache.room)
    return cache._replace(
        keys=_written(cache.keys, key, slots, layer),
        values=_written(cache.values, value, slots, layer),
    )
