"""Masks as kernels read them: which tiles of scores to visit, and a bit for each score.

The layers of a model share their masks, so XLA computes these once for all of them.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ..numerics.shapes import pad_to, round_up
from .specs import AttentionSpec, Masks

WORD = 32  # Bits.


class TileSpans(NamedTuple):
    """Each is int32 of shape (batch or 1, heads or 1, tiles, 2): a first tile, and how many."""

    of_queries: jax.Array  # For each tile of queries, the tiles of keys that it needs.
    of_keys: jax.Array  # For each tile of keys, the tiles of queries that need it.


def as_one_mask(
    spec: AttentionSpec, masks: Masks, queries: int, keys: int
) -> tuple[AttentionSpec, Masks]:
    """If there is a dense mask, it takes in the window and the ids, and grows to (..., T, S)."""
    if masks.mask is None:
        return spec, masks
    allowed = spec.allowed(masks, queries, keys)
    assert allowed is not None
    allowed = jnp.broadcast_to(allowed, (*allowed.shape[:2], queries, keys))
    masks = masks._replace(mask=allowed, query_ids=None, key_ids=None)
    return dataclasses.replace(spec, window=(None, None)), masks


def _words(mask: jax.Array, axis: int) -> jax.Array:
    """Packs one axis of a mask. Bit i of word w is its element 32 · w + i."""
    before, (size, *after) = mask.shape[:axis], mask.shape[axis:]
    mask = pad_to(mask, (*before, round_up(size, WORD), *after)).reshape(*before, -1, WORD, *after)
    bits = jnp.int32(1) << lax.broadcasted_iota(jnp.int32, mask.shape, axis + 1)
    return jnp.where(mask, bits, 0).sum(axis=axis + 1, dtype=jnp.int32)


def mask_bits(mask: jax.Array, of_queries: bool, rows: int, columns: int) -> jax.Array:
    """A (batch, heads, T, S) mask in words, as (batch, heads, columns / 32, rows).

    The rows are the queries or the keys, padded to that number, and the columns are the others.
    """
    words = _words(mask, 3).mT if of_queries else _words(mask, 2)
    return pad_to(words, (*mask.shape[:2], -(-columns // WORD), rows))


def tile_spans(
    spec: AttentionSpec, masks: Masks, queries: int, keys: int, tile: tuple[int, int]
) -> TileSpans | None:
    """The spans for tiles of `tile[0]` queries by `tile[1]` keys.

    None if the window alone decides them, which a kernel can work out by itself. XLA stores no
    (T, S) array for this.
    """
    if masks.mask is None and masks.query_ids is None and not spec.rows_may_be_empty:
        return None
    needed = spec.allowed(masks, queries, keys)
    if needed is None:
        return None
    needed = jnp.broadcast_to(needed, (*needed.shape[:2], queries, keys))
    if masks.mask is not None and tile[1] % WORD == 0:  # Its words are far less to read.
        needed, tile = _words(needed, 3) != 0, (tile[0], tile[1] // WORD)
        keys = needed.shape[-1]
    if spec.rows_may_be_empty:  # Such a row takes the mean of all values.
        needed |= ~needed.any(axis=-1, keepdims=True)
    outer, rows, columns = needed.shape[:2], round_up(queries, tile[0]), round_up(keys, tile[1])
    needed = pad_to(needed, (*outer, rows, columns))
    visited = needed.reshape(*outer, -1, tile[0], columns // tile[1], tile[1]).any(axis=(3, 5))
    return TileSpans(_first_and_count(visited), _first_and_count(visited.mT))


def _first_and_count(visited: jax.Array) -> jax.Array:
    """The shortest run along the last axis that holds all its True entries."""
    tiles = visited.shape[-1]
    index = lax.broadcasted_iota(jnp.int32, visited.shape, visited.ndim - 1)
    end = jnp.where(visited, index + 1, 0).max(axis=-1)
    first = jnp.minimum(jnp.where(visited, index, tiles).min(axis=-1), end)
    return jnp.stack([first, end - first], axis=-1)


def moving_forward(spans: jax.Array, tiles: int) -> jax.Array:
    """Widens (..., n, 2) spans over so many tiles, until no start and no end ever goes back."""
    first, count, axis = spans[..., 0], spans[..., 1], spans.ndim - 2
    end = lax.cummax(first + count, axis)
    first = jnp.minimum(lax.cummin(jnp.where(count > 0, first, tiles), axis, reverse=True), end)
    return jnp.stack([first, end - first], axis=-1)


def other_side(spans: jax.Array, tiles: int) -> jax.Array:
    """For each tile, the run of `moving_forward` spans that hold it."""
    first, count = spans[..., None, :, 0], spans[..., None, :, 1]
    tile = jnp.arange(tiles, dtype=jnp.int32).reshape(1, 1, tiles, 1)
    return _first_and_count((first <= tile) & (tile < first + count))
