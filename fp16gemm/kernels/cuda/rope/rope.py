"""The kernels for rotary position embeddings and QK-norm."""

from typing import Any

import jax
import jax.numpy as jnp

from ....runtime.card import target_card
from ....runtime.launch import Constant, Kernel
from ...specs import Angles, RopeSpec

_THREADS = 256
_BLOCKS_PER_CORE = 2  # Of the norm's gradient, whose blocks stay for many heads.


def _launch(
    spec: RopeSpec,
    x: jax.Array,
    scales: jax.Array | None,
    angles: Angles | None,
    skips_values: bool = False,
) -> tuple[dict[str, Constant], dict[str, Any], int]:
    """The constants and the inputs of `rope.cuh`, and the blocks that would cover all heads."""
    batch, length, heads, dim = x.shape
    if skips_values:  # They come last, and the kernel takes its strides from the arrays.
        heads = spec.turned_heads or heads
    lanes = dim // 16 if scales is None else 1 << (dim // 16 - 1).bit_length()
    cosines, sines = angles or (None, None)
    constants: dict[str, Constant] = {
        **{"BATCH": batch, "LENGTH": length, "HEADS": heads, "DIM": dim, "LANES": lanes},
        "QUERIES": spec.query_heads or heads,
        "TURNED": spec.turned_heads or heads,
        "ROTATED": 0 if sines is None else 2 * sines.shape[-1],
        "SIDES": 1 if sines is None else sines.shape[2],
        "INTERLEAVED": spec.interleaved,
        "EPSILON": spec.epsilon,
    }
    inputs = {"x": jax.lax.collapse(x, 0, 2), "scales": scales, "cosines": cosines, "sines": sines}
    return constants, inputs, -(-batch * length * heads * lanes // _THREADS)


def forward(
    spec: RopeSpec, x: jax.Array, scales: jax.Array | None, angles: Angles | None, sign: int = 1
) -> jax.Array:
    """A `sign` of -1 turns back."""
    # Packed heads come straight from a product, and their values can stay where they are.
    in_place = scales is None and spec.turned_heads is not None
    constants, inputs, blocks = _launch(spec, x, scales, angles, in_place)
    label = "rope" if sign > 0 else "rope_grad"
    constants["SIGN"] = sign
    kernel = Kernel("rope", constants, blocks, _THREADS, label=label, in_place=in_place)
    results: Any = kernel(inputs, {"out": jax.ShapeDtypeStruct(inputs["x"].shape, x.dtype)})
    return results[0].reshape(x.shape)


def backward(
    spec: RopeSpec,
    x: jax.Array,
    scales: jax.Array | None,
    angles: Angles | None,
    cotangent: jax.Array,
) -> tuple[jax.Array, jax.Array | None]:
    if scales is None:  # `x` is not read, so XLA need not keep it.
        return forward(spec, cotangent, None, angles, sign=-1), None
    constants, inputs, blocks = _launch(spec, x, scales, angles)
    blocks = min(blocks, _BLOCKS_PER_CORE * target_card().cores)
    constants |= {"BLOCKS": blocks, "SCALES": len(scales)}
    kernel = Kernel("rope_norm_grad", constants, blocks, _THREADS, 32 * _THREADS, _BLOCKS_PER_CORE)
    outputs = {
        "x_grad": jax.ShapeDtypeStruct(inputs["x"].shape, x.dtype),
        "scale_sums": jax.ShapeDtypeStruct((blocks, *scales.shape), jnp.float32),
    }
    results: Any = kernel({**inputs, "cotangent": jax.lax.collapse(cotangent, 0, 2)}, outputs)
    return results[0].reshape(x.shape), results[1].sum(axis=0).astype(scales.dtype)
