"""fp8: E4M3 products, with scales taken from the operands at hand.

K is cut into runs of 128. Each row of the left operand and each column of the right one gets a
power-of-two scale for each run. A back end multiplies one run, and the runs' sums are scaled back
and added in fp32, because an fp8 tensor core's own sum may keep as few as 14 bits.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from .exponents import power_of_two, rescale
from .gemm import DimensionNumbers, Gemm, as_gemm, pad_to, round_up

RUN = 128
# The formats that tensor cores multiply. An operand that has one is used as it is.
FORMATS = (jnp.float8_e4m3fn, jnp.float8_e5m2)
# One run's product is of (batch, m, RUN) and (batch, n, RUN): fp8 tensor cores need K last.
RUN_DIMS: DimensionNumbers = (((2,), (2,)), ((0,), (0,)))
# `dot_general` of one run's fp8 operands by `RUN_DIMS`, returned in fp32.
RunProduct: TypeAlias = Callable[[jax.Array, jax.Array], jax.Array]

_INFINITY_BITS = 0x7F800000
# E4M3 ends at 1.75 * 2**8. Added to an fp32's bits, this carries if its significand is over 1.75.
_TOP_EXPONENT, _CARRY_OVER_TOP = 8, 0x1FFFFF


class Scaled(NamedTuple):
    """Stands for `values * 2**exponents * gains`.

    Attributes:
        values: (runs, batch, rows, RUN), in fp8.
        exponents: (runs, batch, rows, 1). Two scales' product may be out of fp32's range.
        gains: likewise. 1, or inf for a run that is not finite.
    """

    values: jax.Array
    exponents: jax.Array
    gains: jax.Array


def runs(x: jax.Array, k_axis: int) -> jax.Array:
    """Cuts a GEMM's operand along K, into (runs, batch, rows or columns, RUN)."""
    x = jnp.moveaxis(x, k_axis, -1)
    x = pad_to(x, (*x.shape[:2], round_up(x.shape[2], RUN)))
    return jnp.moveaxis(x.reshape(*x.shape[:2], x.shape[2] // RUN, RUN), 2, 0)


def quantize(x: jax.Array) -> Scaled:
    """Rounds `runs` to E4M3, each with the smallest scale at which its largest value fits.

    E4M3 has no infinity. So a run that holds one gets an infinite scale, and keeps only the signs
    of its infinities, and its NaNs.
    """
    if x.dtype in FORMATS:
        shape = (*x.shape[:-1], 1)
        return Scaled(x, jnp.zeros(shape, jnp.int32), jnp.ones(shape, jnp.float32))
    x = x.astype(jnp.float32)
    # As integers, magnitudes keep their order, with NaN on top.
    largest = lax.bitcast_convert_type(jnp.abs(x), jnp.uint32).max(-1, keepdims=True)
    exponent = ((largest + _CARRY_OVER_TOP) >> 23).astype(jnp.int32) - 127 - _TOP_EXPONENT
    exponent, is_finite = jnp.maximum(exponent, -126), largest < _INFINITY_BITS
    gains = jnp.where(is_finite, jnp.float32(1), jnp.inf)
    scaled = x * jnp.where(is_finite, power_of_two(-exponent), 0)
    values = jnp.where(jnp.isinf(x), jnp.sign(x), scaled).astype(jnp.float8_e4m3fn)
    # Without the barrier XLA may drop the cast as excess precision.
    return Scaled(lax.optimization_barrier(values), exponent, gains)


def multiply(product: RunProduct, a: jax.Array, b: jax.Array, gemm: Gemm) -> jax.Array:
    """The (batch, m, n) result in fp32."""

    def add_run(total: jax.Array, run: tuple[Scaled, Scaled]) -> tuple[jax.Array, None]:
        left, right = run
        sums = product(left.values, right.values) * (left.gains * right.gains.mT)
        return total + rescale(sums, left.exponents + right.exponents.mT), None

    (a_axis,), (b_axis,) = gemm.dims[0]
    zeros = jnp.zeros_like(a, jnp.float32, shape=(gemm.batch, gemm.m, gemm.n))
    return lax.scan(add_run, zeros, (quantize(runs(a, a_axis)), quantize(runs(b, b_axis))))[0]


def dot(
    product: RunProduct, lhs: jax.Array, rhs: jax.Array, dims: DimensionNumbers, dtype: DTypeLike
) -> jax.Array:
    return as_gemm(functools.partial(multiply, product), lhs, rhs, dims).astype(dtype)
