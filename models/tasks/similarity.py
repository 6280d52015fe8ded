"""Losses and scores on the cosines between texts.

`vectors` are (columns, pairs, width) and of unit length: the anchors, their positives, and any
hard negatives. `keys` are (columns, pairs): equal for equal texts, and -1 for a missing negative.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .scoring import rank_correlation

SCALE = 20.0  # one over the softmax's temperature, as in sentence-transformers
_ANCHORS_AT_ONCE = 1024  # so that memory grows with the batch, and not with its square
_SCORES_AT_ONCE = 2**23  # on the host


def in_batch_losses(vectors: jax.Array, keys: jax.Array) -> jax.Array:
    """(pairs,): the cross-entropy of each anchor's positive, among all positives and negatives.

    No text is a negative for an anchor that it equals, or that it is paired with in any row.
    """
    is_missing = keys[1:].ravel() < 0
    # Renumbered from 0, so that they can index an array of the batch's size.
    keys = jnp.searchsorted(jnp.sort(keys.ravel()), keys, method="scan_unrolled")
    candidates, candidate_keys = lax.collapse(vectors[1:], 0, 2), keys[1:].ravel()

    @jax.checkpoint
    def loss(anchor: tuple[jax.Array, jax.Array, jax.Array]) -> jax.Array:
        vector, key, own = anchor
        logits = SCALE * jnp.matmul(candidates, vector, precision=lax.Precision.HIGHEST)
        belongs = jnp.zeros(keys.size, jnp.int32).at[keys[1]].max(jnp.int32(keys[0] == key))
        is_rival = (belongs[candidate_keys] == 0) & (candidate_keys != key) & ~is_missing
        is_own = jnp.arange(len(logits)) == own
        return jax.nn.logsumexp(logits, where=is_rival | is_own) - logits.sum(where=is_own)

    pairs = keys.shape[1]
    anchors = vectors[0], keys[0], jnp.arange(pairs)
    if pairs <= _ANCHORS_AT_ONCE:
        return jax.vmap(loss)(anchors)
    return lax.map(loss, anchors, batch_size=_ANCHORS_AT_ONCE)


def ranking_loss(cosines: Any, ranks: Any, xp: Any = jnp) -> Any:
    """CoSENT: log(1 + the sum of exp(SCALE (c_j - c_i)) over all i that rank above j).

    Args:
        cosines: (pairs,).
        ranks: (pairs,), higher for a pair that should be closer.
        xp: `jax.numpy`, or `numpy` on the host.
    """
    # A running sum in the order of the ranks takes the place of a matrix of all i and j.
    order = xp.argsort(ranks)
    running = xp.concatenate(
        [xp.zeros(1, cosines.dtype), xp.cumsum(xp.exp(SCALE * cosines[order]))]
    )
    below = running[xp.searchsorted(ranks[order], ranks)]
    return xp.log1p((below * xp.exp(-SCALE * cosines)).sum())


def scored_pair_scores(vectors: np.ndarray, ranks: np.ndarray) -> dict[str, float | None]:
    cosines = (vectors[0] * vectors[1]).sum(axis=-1, dtype=float)
    loss = float(ranking_loss(cosines, ranks[0], np))
    return {"eval_loss": loss, "spearman": rank_correlation(cosines, ranks[0])}


def retrieval_scores(vectors: np.ndarray, keys: np.ndarray) -> dict[str, float | None]:
    """Where each anchor's positive ranks among all distinct positives and negatives.

    As in training, the anchor itself and its other positives are no rivals. A tie counts as lost.
    """
    distinct, first = np.unique(keys[1:], return_index=True)
    distinct, first = distinct[distinct >= 0], first[distinct >= 0]
    candidates = vectors[1:].reshape(-1, vectors.shape[-1])[first]
    places = dict(zip(distinct.tolist(), range(len(distinct)), strict=True))
    anchors, own = keys[0].tolist(), np.searchsorted(distinct, keys[1])
    belonging = {key: [places[key]] if key in places else [] for key in anchors}
    for key, place in zip(anchors, own.tolist(), strict=True):
        belonging[key].append(place)

    ranks, losses = np.zeros(len(own)), np.zeros(len(own))
    size = max(_SCORES_AT_ONCE // len(candidates), 1)
    for start in range(0, len(own), size):
        part = slice(start, start + size)
        logits = SCALE * (vectors[0, part] @ candidates.T)
        logits -= np.take_along_axis(logits, own[part, None], axis=1)
        for row, key in zip(logits, anchors[part], strict=True):
            row[belonging[key]] = -np.inf
        ranks[part] = 1 + (logits >= 0).sum(axis=1)
        losses[part] = np.log1p(np.exp(logits).sum(axis=1))

    def mean(values: np.ndarray, depth: int) -> float | None:
        """With no more candidates than `depth`, every model would score 1."""
        return float(values.mean()) if len(candidates) > depth else None

    return {
        "eval_loss": float(losses.mean()),
        "recall@1": mean(ranks <= 1, 1),
        "recall@10": mean(ranks <= 10, 10),
        "mrr": mean(1 / ranks, 1),
    }
