"""Which tiles of attention's scores a kernel must visit, so that it can skip the rest."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ..numerics.shapes import pad_to, round_up
from .specs import AttentionSpec, Masks


class TileSpans(NamedTuple):
    """Each is int32 of shape (batch or 1, heads or 1, tiles, 2): a first tile, and how many."""

    of_queries: jax.Array  # For each tile of queries, the tiles of keys that it needs.
    of_keys: jax.Array  # For each tile of keys, the tiles of queries that need it.


def tile_spans(
    spec: AttentionSpec, masks: Masks, queries: int, keys: int, tile: tuple[int, int]
) -> TileSpans | None:
    """The spans for tiles of `tile[0]` queries by `tile[1]` keys.

    None if the window alone decides them, which a kernel can work out by itself. The layers of a
    model share their masks, so XLA computes this once for all of them, and stores no (T, S) array.
    """
    if masks.mask is None and masks.query_ids is None and not spec.rows_may_be_empty:
        return None
    needed = spec.allowed(masks, queries, keys)
    if needed is None:
        return None
    needed = jnp.broadcast_to(needed, (*needed.shape[:2], queries, keys))
    if spec.rows_may_be_empty:  # Such a row takes the mean of all values.
        needed |= ~needed.any(axis=-1, keepdims=True)
    outer, rows, columns = needed.shape[:2], round_up(queries, tile[0]), round_up(keys, tile[1])
    needed = pad_to(needed, (*outer, rows, columns))
    visited = needed.reshape(*outer, -1, tile[0], columns // tile[1], tile[1]).any(axis=(3, 5))
    return TileSpans(_first_and_count(visited), _first_and_count(visited.mT))


def _first_and_count(visited: jax.Array) -> jax.Array:
    """The shortest run along the last axis that holds all its True entries."""
    tiles = visited.shape[-1]
    index = jax.lax.broadcasted_iota(jnp.int32, visited.shape, visited.ndim - 1)
    end = jnp.where(visited, index + 1, 0).max(axis=-1)
    first = jnp.minimum(jnp.where(visited, index, tiles).min(axis=-1), end)
    return jnp.stack([first, end - first], axis=-1)
