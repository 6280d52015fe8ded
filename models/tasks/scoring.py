"""The losses and scores that several tasks share."""

import jax
import jax.numpy as jnp
import numpy as np


def f1_score(right: np.ndarray, guessed: np.ndarray, true: np.ndarray) -> np.ndarray:
    """From counts of right guesses, all guesses and true cases. It is 0 where there are none."""
    return 2 * right / np.maximum(guessed + true, 1)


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
