"""Each mode's rounding from fp32 arithmetic, on any device."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from ..precision import Mode
from . import fp8, fp16x3
from .shapes import DimensionNumbers, Gemm, as_gemm, pad_to, round_up

# Hopper's tensor cores add this many products to the accumulator between roundings.
BLOCK = 16
_BLOCK_DIMS = (((0,), (0,)), ((1,), (1,)))  # For the product of one of `blocks`.

# One pass of a tensor core in true_fp16, fp16_acc32, bf16 or tf32, or over one run of fp8
# operands, returned in fp32.
Product: TypeAlias = Callable[[jax.Array, jax.Array, DimensionNumbers, Mode], jax.Array]


def round_operand(x: jax.Array, mode: Mode) -> jax.Array:
    """What a tensor core multiplies in place of `x`: the nearest even value, in `mode.dtype`.

    An fp8 operand stays as it is: `fp8.quantize` has rounded it, and it may be E5M2.
    """
    if mode == Mode.FP8:
        return x
    if mode == Mode.TF32:
        return lax.reduce_precision(x.astype(jnp.float32), exponent_bits=8, mantissa_bits=10)
    # A cast keeps fp16's subnormals, which reduce_precision flushes. Without the barrier XLA may
    # drop the cast as excess precision.
    return lax.optimization_barrier(x.astype(mode.dtype))


def fold_blocks(
    step: Callable[[Any, jax.Array, jax.Array], Any],
    block: int,
    dtype: DTypeLike,
    a: jax.Array,
    b: jax.Array,
    gemm: Gemm,
) -> jax.Array:
    """Runs `total = step(total, a_block, b_block)` along K, from zeros of `dtype`."""
    zeros = jnp.zeros_like(a, dtype, shape=(gemm.batch, gemm.m, gemm.n))
    return lax.scan(lambda t, ab: (step(t, *ab), None), zeros, blocks(a, b, gemm, block))[0]


def blocks(a: jax.Array, b: jax.Array, gemm: Gemm, block: int) -> tuple[jax.Array, jax.Array]:
    """Cuts K into blocks: `a` as (blocks, block, batch, m) and `b` as (blocks, block, batch, n)."""

    def cut(x: jax.Array, k_axis: int) -> jax.Array:
        x = jnp.moveaxis(x, k_axis, 0)
        return pad_to(x, (round_up(gemm.k, block), *x.shape[1:])).reshape(-1, block, *x.shape[1:])

    return cut(a, 1 if gemm.a_transposed else 2), cut(b, 2 if gemm.b_transposed else 1)


def _unrounded(
    a: jax.Array, b: jax.Array, dims: DimensionNumbers, mode: Mode = Mode.FP32, sharding: Any = None
) -> jax.Array:
    """In fp32 or fp64, which every device has."""
    a, b = a.astype(mode.dtype), b.astype(mode.dtype)
    return lax.dot_general(a, b, dims, lax.Precision.HIGHEST, mode.dtype, out_sharding=sharding)


def block_product(a: jax.Array, b: jax.Array) -> jax.Array:
    """The (batch, m, n) fp32 product of one of `blocks`."""
    return _unrounded(a, b, _BLOCK_DIMS)


def _add_in_fp16(total: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    return (total.astype(jnp.float32) + block_product(a, b)).astype(jnp.float16)


def _fast_product(
    lhs: jax.Array, rhs: jax.Array, dims: DimensionNumbers, mode: Mode, out_sharding: Any
) -> jax.Array:
    a, b = (round_operand(x, mode).astype(jnp.float32) for x in (lhs, rhs))
    if mode != Mode.TRUE_FP16:
        return _unrounded(a, b, dims, sharding=out_sharding)
    multiply = functools.partial(fold_blocks, _add_in_fp16, BLOCK, jnp.float16)
    return round_operand(as_gemm(multiply, a, b, dims), mode).astype(jnp.float32)


def _staged(product: Product, a: jax.Array, b: jax.Array, gemm: Gemm) -> jax.Array:
    def add_run(total: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
        return total + product(a, b, _BLOCK_DIMS, Mode.TRUE_FP16)

    return fold_blocks(add_run, Mode.FP16_STAGED.info.run, jnp.float32, a, b, gemm)


def _tf32x3(product: Product, a: jax.Array, b: jax.Array, dims: DimensionNumbers) -> jax.Array:
    a_low, b_low = (x - round_operand(x, Mode.TF32) for x in (a, b))
    correction = product(a_low, b, dims, Mode.TF32) + product(a, b_low, dims, Mode.TF32)
    # The low part of an infinity is NaN.
    return product(a, b, dims, Mode.TF32) + jnp.where(jnp.isfinite(correction), correction, 0)


def dot(
    lhs: jax.Array,
    rhs: jax.Array,
    dims: DimensionNumbers,
    mode: Mode,
    dtype: DTypeLike,
    out_sharding: Any = None,
    *,
    product: Product | None = None,
) -> jax.Array:
    """Builds every mode on one model of a tensor core, `product`: by default a fast one."""
    if mode in (Mode.FP32, Mode.FP64):
        return _unrounded(lhs, rhs, dims, mode, out_sharding).astype(dtype)
    if mode == Mode.FP16X3:
        fp16_dot = functools.partial(dot, mode=Mode.FP16_ACC32, dtype=jnp.float32, product=product)
        return fp16x3.dot(fp16x3.in_chunks(fp16_dot), lhs, rhs, dims, dtype)
    product = product or functools.partial(_fast_product, out_sharding=out_sharding)
    if mode == Mode.FP8:
        return fp8.dot(lambda a, b: product(a, b, fp8.RUN_DIMS, mode), lhs, rhs, dims, dtype)
    if mode == Mode.FP16_STAGED:
        return as_gemm(functools.partial(_staged, product), lhs, rhs, dims).astype(dtype)
    if mode == Mode.TF32X3:
        lhs, rhs = lhs.astype(jnp.float32), rhs.astype(jnp.float32)
        return _tf32x3(product, lhs, rhs, dims).astype(dtype)
    return product(lhs, rhs, dims, mode).astype(dtype)
