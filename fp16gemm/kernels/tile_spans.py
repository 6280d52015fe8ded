"""Masks as kernels read them: which tiles of scores to visit, and a bit for each score.

The layers of a model share their masks, so XLA computes these once for all of them.
"""

import dataclasses
import functools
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


def _words(bits: jax.Array) -> jax.Array:
    """Packs (batch, heads, n, m) down its columns. Bit i of word w is row 32 · w + i.

    It goes by bytes, because XLA's kernel for a sum of 32 terms takes ten times as long.
    """
    *outer, rows, columns = bits.shape
    bits = pad_to(bits.astype(jnp.uint8), (*outer, round_up(rows, WORD), columns))
    bits = bits.reshape(*outer, -1, 8, columns)
    octets = (bits << lax.broadcasted_iota(jnp.uint8, bits.shape, 3)).sum(axis=3, dtype=jnp.uint8)
    parts = jnp.unstack(octets.reshape(*outer, -1, WORD // 8, columns), axis=3)
    words = functools.reduce(jnp.add, (x.astype(jnp.int32) << 8 * i for i, x in enumerate(parts)))
    return lax.optimization_barrier(words)  # Or each of its readers would pack the mask anew.


def _words_of_keys(mask: jax.Array) -> jax.Array:
    """`_words(mask.mT)`, made from `_words(mask)`, which is an eighth of the mask's size."""
    words = _words(mask).mT[..., None]
    bits = words >> jnp.arange(WORD, dtype=jnp.int32).reshape(1, 1, 1, 1, WORD) & 1
    return _words(lax.collapse(bits, 3))[..., : mask.shape[2]]


def mask_bits(mask: jax.Array, of_queries: bool, rows: int, columns: int) -> jax.Array:
    """A (batch, heads, T, S) mask in words, as (batch, heads, columns / 32, rows).

    The rows are the queries or the keys, padded to that number, and the columns are the others.
    """
    words = _words_of_keys(mask) if of_queries else _words(mask)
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
        needed, tile = _words_of_keys(needed).mT != 0, (tile[0], tile[1] // WORD)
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
