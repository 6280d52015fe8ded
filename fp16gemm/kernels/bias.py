"""How a bias enters attention's scores, in the reference and in every kernel.

Models hide keys with a bias as low as `finfo.min`, or with -inf, and a mask must rank lower still.
So scores that have a bias are kept halved, which rounds nothing and leaves room below them.
"""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ..numerics.shapes import sum_slices
from ..precision import wide_dtype
from .specs import AttentionSpec, Masks

# What stands for -inf and for a masked score, as shares of the lowest float.
_MINUS_INFINITY, _MASKED = 0.625, 0.75


def halved(bias: jax.Array) -> jax.Array:
    """Half of a bias, with a finite number for -inf, so that a row of those has a softmax."""
    if bias.dtype != jnp.bfloat16:  # It has fp32's range.
        bias = bias.astype(wide_dtype(bias.dtype))
    return jnp.maximum(bias / 2, _MINUS_INFINITY * float(jnp.finfo(bias.dtype).min))


def masked_score(dtype: DTypeLike = jnp.float32) -> float:
    """Lower than any halved score."""
    return _MASKED * float(jnp.finfo(dtype).min)


def bias_gradient(spec: AttentionSpec, masks: Masks, by_key: jax.Array) -> jax.Array:
    """Sums the scores' gradient over the axes along which the bias broadcasts, in fp32.

    `by_key` is (batch, heads, S, T). It may hold anything where a score is masked, since kernels
    skip such tiles.
    """
    bias = masks.bias
    assert bias is not None
    keys, queries = by_key.shape[2:]
    if (allowed := spec.allowed(masks, queries, keys)) is not None:
        by_key = jnp.where(allowed.mT, by_key, 0)
    if len(bias) == 1:
        by_key = sum_slices(by_key, axis=0)[None]
    axes = [axis for axis, size in enumerate(bias.mT.shape) if size == 1]
    total = by_key.sum(axes, dtype=jnp.float32, keepdims=True).astype(bias.dtype)
    # Without the barrier, XLA transposes the terms and not their sum.
    return jnp.where(bias == -jnp.inf, 0, jax.lax.optimization_barrier(total).mT)
