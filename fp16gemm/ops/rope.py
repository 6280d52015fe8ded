"""Rotary position embeddings (RoPE), applied to the output of a fused QKV projection."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..core import fusion
from ..core.axes import Axes
from ..dispatch.table import ROPE
from ..kernels.protocols import RopeKernels
from ..kernels.specs import RopeCall
from ..precision import widen


class _Angles(NamedTuple):
    cosines: jax.Array  # (batch or 1, length, dim / 2)
    sines: jax.Array


@dataclasses.dataclass(frozen=True)
class _Rope(fusion.ModelessOp[RopeKernels]):
    """A rotation's gradient is the opposite rotation, so it saves nothing."""

    turned_heads: int  # The queries' and the keys'.

    table = ROPE

    def axes(self, qkv: jax.Array) -> Axes:
        return Axes(inputs="b", context="B", output="b", saved="")

    def describe(self, qkv: jax.Array, angles: _Angles) -> RopeCall:
        return RopeCall(2 * angles.sines.shape[-1], qkv.dtype)

    def reference(
        self, qkv: jax.Array, angles: _Angles, saves: bool
    ) -> tuple[jax.Array, tuple[()]]:
        cos, sin = (each[:, :, None, None] for each in angles)
        half = sin.shape[-1]
        pairs = widen(qkv).reshape(*qkv.shape[:2], qkv.shape[2] // (2 * half), 2, half)
        # With no split and no concatenation, XLA makes one pass of this, and of its gradient.
        signs = np.array([-1, 1], pairs.dtype).reshape(1, 1, 1, 2, 1)
        turned = pairs * cos + jnp.flip(pairs, axis=3) * (sin * signs)
        is_turned = np.arange(pairs.shape[2]).reshape(1, 1, -1, 1, 1) < self.turned_heads
        return jnp.where(is_turned, turned, pairs).astype(qkv.dtype).reshape(qkv.shape), ()

    def forward(
        self, kernels: RopeKernels, qkv: jax.Array, angles: _Angles, saves: bool
    ) -> tuple[jax.Array, tuple[()]]:
        return kernels.rotate(qkv, *angles, self.turned_heads, backwards=False), ()

    def backward(
        self,
        kernels: RopeKernels,
        qkv: jax.Array,
        angles: _Angles,
        saved: tuple[()],
        cotangent: jax.Array,
    ) -> jax.Array:
        return kernels.rotate(cotangent, *angles, self.turned_heads, backwards=True)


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
    half = qkv.shape[-1] // (2 * (heads + 2 * key_heads))
    dtype = jnp.promote_types(qkv.dtype, jnp.float32)
    frequencies = (theta ** (-np.arange(half) / half)).astype(dtype)
    radians = positions.astype(dtype)[..., None] * frequencies[None, None]
    angles = _Angles(jnp.cos(radians), jnp.sin(radians))
    return fusion.run(_Rope(heads + key_heads), qkv, angles)
