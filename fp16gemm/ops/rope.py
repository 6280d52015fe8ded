"""Rotary position embeddings (RoPE), in one pass with the QK-norm that may come before them."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ..core import fusion
from ..core.axes import Axes
from ..dispatch.table import ROPE
from ..kernels.protocols import RopeKernels
from ..kernels.specs import Angles, RopeCall, RopeSpec
from ..precision import wide_dtype, widen
from .checks import as_non_negative, as_positive, check_truth


class _Inputs(NamedTuple):
    x: jax.Array  # (batch, length, heads, dim) or, packed, (batch, length, heads · dim).
    scales: jax.Array | None  # The norm's: (1, dim), or (2, dim) for queries and then keys.
    angles: Angles | None


def _turn(heads: jax.Array, angles: Angles, interleaved: bool) -> jax.Array:
    cos, sin = (each[:, :, None] for each in angles)
    half = sin.shape[-1]
    if 2 * half < heads.shape[-1]:
        turning, rest = jnp.split(heads, [2 * half], axis=-1)
        return jnp.concatenate([_turn(turning, angles, interleaved), rest], axis=-1)
    # With no split and no concatenation, XLA makes one pass of this, and of its gradient.
    sin = sin * np.array([-1, 1], heads.dtype).reshape(1, 1, 1, 2, 1)
    if interleaved:
        pairs = heads.reshape(*heads.shape[:3], half, 2)
        return (pairs * cos.mT + jnp.flip(pairs, axis=4) * sin.mT).reshape(heads.shape)
    pairs = heads.reshape(*heads.shape[:3], 2, half)
    return (pairs * cos + jnp.flip(pairs, axis=3) * sin).reshape(heads.shape)


@dataclasses.dataclass(frozen=True)
class _Rope(fusion.ModelessOp[RopeKernels]):
    """It saves nothing: a rotation's gradient is the opposite one, and a head's norm is cheap."""

    spec: RopeSpec

    table = ROPE

    def axes(self, inputs: _Inputs) -> Axes:
        label = "b_h" if inputs.x.ndim == 4 else "b"  # Packed heads are not all treated alike.
        return Axes({"x": label, "scales": "", "angles": "B"}, context="", output=label, saved="")

    def describe(self, inputs: _Inputs, context: tuple[()]) -> RopeCall:
        rotated = 0 if inputs.angles is None else 2 * inputs.angles.sines.shape[-1]
        return RopeCall(self.spec, inputs.x.dtype, rotated, inputs.scales is not None)

    def _heads(self, x: jax.Array) -> jax.Array:
        return x.reshape(*x.shape[:2], math.prod(x.shape[2:]) // self.spec.dim, self.spec.dim)

    def reference(
        self, inputs: _Inputs, context: tuple[()], saves: bool
    ) -> tuple[jax.Array, tuple[()]]:
        (x, scales, angles), spec = inputs, self.spec
        out = heads = self._heads(widen(x))
        if scales is not None:
            if spec.query_heads is not None:  # Then the keys' scale for all other heads.
                counts = np.array([spec.query_heads, heads.shape[2] - spec.query_heads])
                scales = jnp.repeat(scales, counts, axis=0, total_repeat_length=heads.shape[2])
            inverse = jax.lax.rsqrt(jnp.square(heads).mean(axis=-1, keepdims=True) + spec.epsilon)
            out = heads * inverse * scales[None, None].astype(heads.dtype)
        if angles is not None:
            out = _turn(out, angles, spec.interleaved)
        if spec.turned_heads is not None:
            is_turned = np.arange(heads.shape[2]).reshape(1, 1, -1, 1) < spec.turned_heads
            out = jnp.where(is_turned, out, heads)
        return out.astype(x.dtype).reshape(x.shape), ()

    def forward(
        self, kernels: RopeKernels, inputs: _Inputs, context: tuple[()], saves: bool
    ) -> tuple[jax.Array, tuple[()]]:
        x, scales, angles = inputs
        return kernels.forward(self.spec, self._heads(x), scales, angles).reshape(x.shape), ()

    def backward(
        self,
        kernels: RopeKernels,
        inputs: _Inputs,
        context: tuple[()],
        saved: tuple[()],
        cotangent: jax.Array,
    ) -> _Inputs:
        x, scales, angles = inputs
        grad, scale_grads = kernels.backward(
            self.spec, self._heads(x), scales, angles, self._heads(cotangent)
        )
        # Angles are seldom learned, so no kernel makes their gradient. Otherwise this is dropped.
        _, pullback = jax.vjp(
            lambda own: self.reference(_Inputs(x, scales, own), (), False)[0], angles
        )
        return _Inputs(grad.reshape(x.shape), scale_grads, *pullback(cotangent))


def rope_frequencies(theta: float, dim: int) -> np.ndarray:
    """Pair i of a head of `dim` features turns by `theta^(-2i/dim)` for each position."""
    return theta ** (-np.arange(dim // 2) / (dim // 2))


def angles_at(x: jax.Array, positions: jax.Array | None, frequencies: ArrayLike) -> Angles:
    """For the tokens of `x`. `positions` is (batch or 1, length), and 0, 1, 2... by default."""
    dtype = wide_dtype(x.dtype)
    positions = jnp.arange(x.shape[1])[None] if positions is None else positions
    radians = positions.astype(dtype)[..., None, None] * np.array(frequencies, dtype, ndmin=4)
    return Angles(jnp.cos(radians), jnp.sin(radians))


def turn(
    x: jax.Array,
    cosines: jax.Array | None = None,
    sines: jax.Array | None = None,
    *,
    interleaved: bool = False,
    scales: jax.Array | None = None,
    epsilon: float = 1e-6,
    packed: tuple[int, int] | None = None,
) -> jax.Array:
    """RoPE from tables, for checked arguments. With no tables it only normalises.

    A pair (x₀, x₁) becomes (x₀ cos₀ - x₁ sin₀, x₁ cos₁ + x₀ sin₁), whatever the tables hold.

    Args:
        x: (batch, length, heads, dim), or `packed`.
        cosines, sines: (batch or 1, length, 2 or 1, n). Features from 2n on stay as they are.
        interleaved: whether the pairs are the features (2i, 2i + 1), rather than (i, i + n).
        scales: (1, dim), for an RMSNorm of each head first. If `packed`, (2, dim): the queries'
            and the keys'.
        epsilon: that norm's.
        packed: `(heads, key_heads)`, if `x` is (batch, length, (heads + 2 · key_heads) · dim): all
            queries, all keys, all values. The values stay.
    """
    if cosines is None or sines is None:
        angles = None
        if scales is None:
            return x
    else:
        dtype = wide_dtype(x.dtype)
        angles = Angles(*jnp.broadcast_arrays(cosines.astype(dtype), sines.astype(dtype)))
    spec = RopeSpec(x.shape[-1], epsilon, interleaved=interleaved)
    if packed is not None:
        heads, key_heads = packed
        dim = x.shape[-1] // (heads + 2 * key_heads)
        spec = RopeSpec(dim, epsilon, heads, heads + key_heads, interleaved)
    return fusion.run(_Rope(spec), _Inputs(x, scales, angles))


def check_frequencies(name: str, frequencies: object) -> tuple[float, ...]:
    """Checked Python floats, which can be hashed."""
    if any(isinstance(each, jax.core.Tracer) for each in jax.tree.leaves(frequencies)):
        raise ValueError(f"{name} cannot be traced; compute them with NumPy")
    values = np.asarray(frequencies)
    is_real = jnp.issubdtype(values.dtype, jnp.floating) or values.dtype.kind == "i"
    if not (is_real and values.ndim == 1 and values.size and np.isfinite(values).all()):
        raise ValueError(
            f"{name} must be finite numbers, one for each pair of features that turns; "
            f"got {values.dtype} of shape {values.shape}"
        )
    return tuple(map(float, values))


def rope(
    x: jax.Array,
    positions: ArrayLike | None = None,
    *,
    theta: float | None = None,
    frequencies: ArrayLike | None = None,
    interleaved: bool = False,
    norm_scale: ArrayLike | None = None,
    epsilon: float = 1e-6,
) -> jax.Array:
    """Turns each head of queries or keys by angles that grow with its position, in fp32.

    With n frequencies, features i and i + n form a pair, and those from 2n on stay as they are.
    That is the "rotate half" layout of transformers' Llama and ModernBERT.

    Args:
        x: (batch, length, heads, dim).
        positions: (batch, length) or (length,). By default 0, 1, 2...
        theta: the base of the wavelengths, 10000 by default. All features then turn.
        frequencies: in place of `theta`, each pair's radians per position, as constants.
        interleaved: whether neighbours form the pairs instead, as in GPT-J and Meta's Llama code.
        norm_scale: (dim,). With it, each head first goes through an RMSNorm: QK-norm.
        epsilon: what that norm adds to the mean square.

    Returns:
        An array like `x`.
    """
    check_truth(interleaved=interleaved)
    x, norm_scale = jnp.asarray(x), None if norm_scale is None else jnp.asarray(norm_scale)
    if x.ndim != 4 or not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(
            f"x must be floats of shape (batch, length, heads, dim); got {jax.typeof(x)}"
        )
    batch, length, _, dim = x.shape
    if frequencies is None:
        theta = 10_000.0 if theta is None else as_positive("theta", theta)
        if dim % 2:
            raise ValueError(
                f"RoPE turns pairs of features, but each head has {dim}, an odd number"
            )
        frequencies = rope_frequencies(theta, dim)
    elif theta is not None:
        raise ValueError("frequencies takes the place of theta; give only one")
    elif 2 * (pairs := len(check_frequencies("frequencies", frequencies))) > dim:
        raise ValueError(f"frequencies turns {pairs} pairs, but each head has only {dim} features")
    if positions is not None:
        positions = jnp.atleast_2d(jnp.asarray(positions))
        if positions.shape not in ((batch, length), (1, length)):
            raise ValueError(
                f"positions must be (batch, length) = {(batch, length)}; got {positions.shape}"
            )
    if norm_scale is not None and norm_scale.shape != (dim,):
        raise ValueError(f"norm_scale must be (dim,) = {(dim,)}; got {norm_scale.shape}")
    angles = angles_at(x, positions, frequencies)  # type: ignore[arg-type]
    scales = None if norm_scale is None else norm_scale[None]
    epsilon = as_non_negative("epsilon", epsilon)
    return turn(x, *angles, interleaved=interleaved, scales=scales, epsilon=epsilon)
