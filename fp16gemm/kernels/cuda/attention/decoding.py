"""Attention of a few queries to a long cache, whose cost is that of reading the cache.

It runs the ordinary forward kernel, with two changes. The query heads that share a key head become
rows of one tile, so each key is read once. And several blocks each take a part of the keys that the
mask leaves, so that a small batch still fills the card.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp

from ....runtime.card import target_card
from ...specs import AttentionInputs, AttentionSpec, Masks, Statistics
from .attention import backward, forward_with
from .tiling import Forward, Loop

__all__ = ["backward", "forward"]

_BLOCKS_PER_CORE = 8  # So many keep enough loads in flight, and end at about the same time.
_SHORTEST_PART = 256  # Keys.


def _heads_as_rows(x: jax.Array | None, spec: AttentionSpec, queries: int) -> jax.Array | None:
    """(batch, heads or 1, T or 1, ...) as (batch, key_heads or 1, group · T, ...)."""
    if x is None:
        return None
    group, key_heads = spec.heads // spec.key_heads, min(x.shape[1], spec.key_heads)
    x = jnp.broadcast_to(x, (len(x), key_heads * group, queries, *x.shape[3:]))
    return x.reshape(len(x), key_heads, group * queries, *x.shape[3:])


def _join(parts: jax.Array, statistics: Statistics, to_log2: float) -> list[jax.Array]:
    """Weighs the parts' results, (batch, parts, heads, rows, dim), by their softmax's sums.

    Returns the output, and the two `Statistics` of the whole.
    """
    assert statistics.peak is not None
    peak = statistics.peak.max(axis=1)
    totals = jnp.exp2((statistics.peak - peak[:, None]) * to_log2 + statistics.log_total)[..., None]
    total = totals.sum(axis=1)
    out = jnp.where(totals == 0, 0, parts * totals).sum(axis=1) / total  # A part may have no keys.
    return [out, jnp.log2(total[..., 0]), peak]


def forward(
    spec: AttentionSpec, inputs: AttentionInputs, masks: Masks
) -> tuple[jax.Array, Statistics]:
    """The output, (batch, T, heads, value_dim), and the softmax's statistics."""
    (batch, queries, keys, dim, value_dim, dtype), heads = spec.shape(inputs), spec.key_heads
    query, key, value = spec.unpack(inputs)
    rows = spec.heads // heads * queries
    query = query.swapaxes(1, 2).reshape(batch, heads, rows, dim).swapaxes(1, 2)
    mask, bias, row_bias = (
        _heads_as_rows(x, spec, queries)
        for x in (spec.allowed(masks, queries, keys), masks.bias, masks.row_bias)
    )
    tiling = Forward(2 if rows <= 32 else 4, Loop(1, 32, 32, int(max(dim, value_dim) <= 128)))
    blocks = batch * heads * -(-rows // tiling.queries.rows(tiling.warps))
    parts = max(
        1, min(-(-_BLOCKS_PER_CORE * target_card().cores // blocks), keys // _SHORTEST_PART)
    )
    out, statistics = forward_with(
        tiling,
        dataclasses.replace(spec, heads=heads, window=(None, None)),
        (query, key, value),
        Masks(mask, bias=bias, row_bias=row_bias),
        parts,
    )
    by_part = batch, parts, spec.heads, queries
    out, log_total, peak = _join(
        out.swapaxes(1, 2).reshape(*by_part, value_dim),
        jax.tree.map(lambda x: x.reshape(by_part), statistics),
        to_log2=2 / math.log(2) if masks.has_bias else 1,
    )
    statistics = Statistics(log_total, peak) if masks.has_bias else Statistics(log_total + peak)
    return out.swapaxes(1, 2).astype(dtype), statistics
