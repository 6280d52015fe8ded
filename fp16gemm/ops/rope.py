"""Rotary position embeddings (RoPE), applied to the output of a fused QKV projection."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from ..precision import widen


def rotate_packed(
    qkv: jax.Array, positions: jax.Array, *, heads: int, key_heads: int, theta: float
) -> jax.Array:
    """Turns each query and key by angles that grow with its position, and leaves the values.

    Features i and i + dim/2 of a head form a pair, which turns by `position · theta^(-2i/dim)`.
    That is the "rotate half" layout of transformers' Llama and ModernBERT. The sums are in fp32.

    Args:
        qkv: (batch, length, (heads + 2 · key_heads) · dim): all queries, all keys, all values.
        positions: integers, (batch or 1, length).
        heads: the queries' heads.
        key_heads: the keys' and the values'.
        theta: the base of the wavelengths.

    Returns:
        An array like `qkv`.
    """
    all_heads = heads + 2 * key_heads
    half = qkv.shape[-1] // (2 * all_heads)
    pairs = widen(qkv).reshape(*qkv.shape[:2], all_heads, 2, half)
    frequencies = (theta ** (-np.arange(half) / half)).astype(pairs.dtype)
    angles = positions.astype(pairs.dtype)[..., None] * frequencies[None, None]
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    # Without the barrier, XLA would work out a sine and a cosine anew for every head.
    cos, sin = jax.lax.optimization_barrier((jnp.stack([cos, cos], 2), jnp.stack([-sin, sin], 2)))
    # With no split and no concatenation, this is one pass over memory, and so is its gradient.
    turned = pairs * cos[:, :, None] + jnp.flip(pairs, axis=3) * sin[:, :, None]
    is_value = np.arange(all_heads).reshape(1, 1, -1, 1, 1) >= heads + key_heads
    return jnp.where(is_value, pairs, turned).astype(qkv.dtype).reshape(qkv.shape)
