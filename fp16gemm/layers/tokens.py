"""What a call says of its tokens: their segments, positions and padding, and which sees which."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .cache import Cache, check_room, last_segment_ids, split_like, with_segment_ids
from .spec import BlockSpec

_PADDING_ID = np.iinfo(np.int32).min


class Tokens(NamedTuple):
    """What a block knows of its tokens, besides their vectors. All layers share it."""

    segment_ids: jax.Array | None = None  # (batch, length). A token sees those with its own id.
    positions: jax.Array | None = None  # (batch or 1, length), for RoPE. 0, 1, 2... by default.
    keep: jax.Array | None = None  # (batch, n): the only tokens whose results are wanted.
    # True where a query may see a key. It broadcasts to (batch, heads, queries, keys).
    mask: jax.Array | None = None
    bias: jax.Array | None = None  # Added to the scores. It broadcasts like `mask`.
    lengths: jax.Array | None = None  # (batch,). Each row's later tokens are padding.


def _integers(name: str, values: jax.Array) -> jax.Array:
    values = jnp.asarray(values)
    if not jnp.issubdtype(values.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers; got {values.dtype}")
    return values


def _per_token(name: str, ids: jax.Array | None, x: jax.Array) -> jax.Array | None:
    """`ids` as (batch or 1, length)."""
    if ids is None:
        return None
    ids, (batch, length, _) = _integers(name, ids), x.shape
    if ids.shape not in ((batch, length), (1, length), (length,)):
        raise ValueError(f"{name} must be (batch, length) = {(batch, length)}; got {ids.shape}")
    return jnp.atleast_2d(ids)


def _per_row(lengths: jax.Array | None, x: jax.Array) -> jax.Array | None:
    if lengths is None:
        return None
    is_known = not any(isinstance(n, jax.core.Tracer) for n in jax.tree.leaves(lengths))
    checked, (batch, length, _) = _integers("lengths", lengths), x.shape
    if checked.shape != (batch,):
        raise ValueError(f"lengths must be (batch,) = {(batch,)}; got {checked.shape}")
    # In NumPy, since under jit even a known array's own `min` is traced.
    if is_known and not all(0 <= n <= length for n in np.asarray(lengths)):
        raise ValueError(f"lengths count this call's tokens, from 0 to {length}; got {lengths}")
    return jnp.clip(checked, 0, length).astype(jnp.int32)


def _is_real(x: jax.Array, lengths: jax.Array) -> jax.Array:
    return jnp.arange(x.shape[1])[None] < lengths[:, None]


def _per_score(name: str, values: jax.Array | None, batch: int, keys: int) -> jax.Array | None:
    """With four axes. Attention checks the other sizes."""
    if values is None:
        return None
    values = jnp.asarray(values)
    if values.ndim in (2, 3) and values.shape[0] == batch > 1:  # Broadcasting would misread it.
        raise ValueError(
            f"{name} of shape {values.shape} may start with the batch, so give it all four axes: "
            f"(batch, heads, queries, keys). For padding that is {name}[:, None, None, :]"
        )
    if values.shape[-1:] not in ((), (1,), (keys,)):
        raise ValueError(
            f"{name} of shape {values.shape} must end in the {keys} keys, which in decoding are "
            "all that the cache has room for"
        )
    return values[(None,) * (4 - values.ndim)]


def check_tokens(
    spec: BlockSpec, tokens: Tokens, x: jax.Array, cache: Cache | None
) -> tuple[Tokens, Cache | None]:
    """`tokens` with checked shapes and padding as a segment, and the cache with their segments."""
    if tokens.positions is not None and not spec.has_rope:
        raise ValueError(
            "positions are for RoPE, and this layer has neither rope_theta nor rope_frequencies. "
            "Give it one, or add position embeddings to x and leave positions out"
        )
    batch, length, _ = x.shape
    ids = _per_token("segment_ids", tokens.segment_ids, x)
    positions, lengths = _per_token("positions", tokens.positions, x), _per_row(tokens.lengths, x)
    keys = length if cache is None else cache.room
    mask = _per_score("mask", tokens.mask, batch, keys)
    bias = _per_score("bias", tokens.bias, batch, keys)
    if bias is not None and bias.dtype == bool:
        raise TypeError("bias is added to the scores, so it cannot be bools; pass those as mask")
    if cache is not None:
        check_room(cache, x, length if lengths is None else lengths)
        cache = split_like(cache, x, spec.tensor_axis)
        ids = last_segment_ids(cache) if ids is None else ids
        positions = cache.slots(length) if positions is None else positions
    if lengths is not None:
        ids = jnp.where(
            _is_real(x, lengths), 0 if ids is None else ids.astype(jnp.int32), _PADDING_ID
        )
    if ids is not None:
        ids = jnp.broadcast_to(ids, (batch, length))
        cache = None if cache is None else with_segment_ids(cache, ids)
    mask = None if mask is None else mask.astype(bool)
    return Tokens(ids, positions, tokens.keep, mask, bias, lengths), cache


def with_finite_padding(x: jax.Array, tokens: Tokens) -> jax.Array:
    """Zeros for each NaN or infinity in the padding, which a weight of zero would not hide."""
    if tokens.lengths is None:
        return x
    return jnp.where(_is_real(x, tokens.lengths)[..., None] | jnp.isfinite(x), x, 0)
