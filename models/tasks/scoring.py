"""The losses and scores that several tasks share."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def class_scores(
    names: Sequence[str], right: np.ndarray, guessed: np.ndarray, true: np.ndarray
) -> dict[str, dict[str, Any]]:
    """The scores of each class that occurs or is guessed, from its three counts."""
    counts = zip(names, right.tolist(), guessed.tolist(), true.tolist(), strict=True)
    return {
        name: detection_scores(*own) | {"count": int(own[2])} for name, *own in counts if any(own)
    }


def detection_scores(right: float, guessed: float, true: float) -> dict[str, float | None]:
    """From counts of right guesses, all guesses and true cases. Zero over zero is None."""
    shares = {
        "precision": (right, guessed),
        "recall": (right, true),
        "f1": (2 * right, guessed + true),
    }
    return {name: float(part / whole) if whole else None for name, (part, whole) in shares.items()}


def class_counts(guesses: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
    """(3, classes): each class's right guesses, guesses and true cases."""
    parts = labels[guesses == labels], guesses, labels
    return np.stack([np.bincount(x, minlength=classes) for x in parts]).astype(float)


def macro_f1(right: np.ndarray, guessed: np.ndarray, true: np.ndarray) -> float | None:
    """The mean F1 of the classes that occur or are guessed."""
    seen = guessed + true > 0
    return float((2 * right[seen] / (guessed + true)[seen]).mean()) if seen.any() else None


def correlation(first: np.ndarray, second: np.ndarray) -> float | None:
    """Pearson's, which is undefined where either side is constant."""
    if not (np.isfinite(first).all() and np.ptp(first) and np.ptp(second)):
        return None
    return float(np.corrcoef(first, second)[0, 1])


def rank_correlation(first: np.ndarray, second: np.ndarray) -> float | None:
    """Spearman's. Equal values share the mean of their ranks."""

    def ranks(values: np.ndarray) -> np.ndarray:
        _, groups, counts = np.unique(values, return_inverse=True, return_counts=True)
        return (np.cumsum(counts) - (counts - 1) / 2)[groups]

    return correlation(ranks(first), ranks(second))


def softmax(logits: np.ndarray) -> np.ndarray:
    """Over the last axis, in float64."""
    weights = np.exp(logits.astype(float) - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """For logits (..., classes) and labels (...). It is 0 where a label is negative."""
    return jnp.where(labels >= 0, _cross_entropy(logits, labels), 0)


def _pick(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return jnp.take_along_axis(logits, labels[..., None], axis=-1, mode="clip")[..., 0]


@jax.custom_jvp
def _cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return jax.nn.logsumexp(logits, axis=-1) - _pick(logits, labels)


@_cross_entropy.defjvp
def _cross_entropy_jvp(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    # Autodiff would scatter into an fp32 copy of the logits. This fuses into one pass.
    logits, labels = primals
    log_total = jax.nn.logsumexp(logits, axis=-1)
    truth = jax.nn.one_hot(labels, logits.shape[-1], dtype=logits.dtype)
    slope = jnp.exp(logits - log_total[..., None]) - truth
    return log_total - _pick(logits, labels), (slope * tangents[0]).sum(axis=-1)
