"""Each mode's rounding from fp32 arithmetic, on any device."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from ..precision import Mode
from . import xla
from .gemm import DimensionNumbers, Gemm, as_gemm, pad_to, round_up

# Hopper's tensor cores add this many products to the accumulator between roundings.
_BLOCK = 16


def round_operand(x: jax.Array, mode: Mode) -> jax.Array:
    """The fp32 value that `mode` multiplies in place of `x`, rounded to nearest even."""
    if mode in (Mode.TF32, Mode.TF32X3):
        return lax.reduce_precision(x.astype(jnp.float32), exponent_bits=8, mantissa_bits=10)
    # A cast keeps fp16's subnormals, which reduce_precision flushes. Without the barrier XLA may
    # drop the cast as excess precision.
    return lax.optimization_barrier(x.astype(mode.dtype)).astype(jnp.float32)


def _accumulate_in_fp16(a: jax.Array, b: jax.Array, gemm: Gemm) -> jax.Array:
    k = round_up(gemm.k, _BLOCK)
    a = pad_to(a.mT if gemm.a_transposed else a, (gemm.batch, gemm.m, k))
    b = pad_to(b.mT if gemm.b_transposed else b, (gemm.batch, k, gemm.n))
    a_blocks = a.reshape(gemm.batch, gemm.m, -1, _BLOCK).transpose(2, 0, 1, 3)
    b_blocks = b.reshape(gemm.batch, -1, _BLOCK, gemm.n).transpose(1, 0, 2, 3)

    def add_block(total: jax.Array, block: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        products = jnp.matmul(*block, precision="highest", preferred_element_type=jnp.float32)
        return (total.astype(jnp.float32) + products).astype(jnp.float16), None

    zeros = jnp.zeros_like(a, jnp.float16, shape=(gemm.batch, gemm.m, gemm.n))
    return lax.scan(add_block, zeros, (a_blocks, b_blocks))[0]


def dot(
    lhs: jax.Array,
    rhs: jax.Array,
    dims: DimensionNumbers,
    mode: Mode,
    dtype: DTypeLike,
    out_sharding: Any = None,
) -> jax.Array:
    if mode in (Mode.FP32, Mode.FP64):
        return xla.dot(lhs, rhs, dims, mode, dtype, out_sharding)

    def fp32_dot(a: jax.Array, b: jax.Array) -> jax.Array:
        return xla.dot(a, b, dims, Mode.FP32, jnp.float32, out_sharding)

    a, b = round_operand(lhs, mode), round_operand(rhs, mode)
    if mode == Mode.TRUE_FP16:
        return as_gemm(_accumulate_in_fp16, a, b, dims).astype(dtype)
    out = fp32_dot(a, b)
    if mode == Mode.TF32X3:
        a_low = round_operand(lhs.astype(jnp.float32) - a, mode)
        b_low = round_operand(rhs.astype(jnp.float32) - b, mode)
        correction = fp32_dot(a_low, b) + fp32_dot(a, b_low)
        # The low part of an infinity is NaN.
        out += jnp.where(jnp.isfinite(correction), correction, 0)
    return out.astype(dtype)
