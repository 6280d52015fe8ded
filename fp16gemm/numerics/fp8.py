"""fp8: E4M3 products, with scales taken from the operands at hand.

K is cut into runs of 128. For each run, each row of the left operand gets a power-of-two scale, and
each 128 columns of the right one share one. A back end multiplies one run, and the runs' sums are
scaled back and added in fp32, because an fp8 tensor core's own sum may keep as few as 14 bits.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from ..precision import Mode
from .exponents import power_of_two
from .shapes import DimensionNumbers, Gemm, as_gemm, pad_to, round_up

RUN = Mode.FP8.info.run
# The formats that tensor cores multiply. An operand that has one is used as it is.
FORMATS = (jnp.float8_e4m3fn, jnp.float8_e5m2)
# One run's product is of (batch, m, RUN) and (batch, n, RUN): fp8 tensor cores need K last.
RUN_DIMS: DimensionNumbers = (((2,), (2,)), ((0,), (0,)))
# `dot_general` of one run's fp8 operands by `RUN_DIMS`, returned in fp32.
RunProduct: TypeAlias = Callable[[jax.Array, jax.Array], jax.Array]

_INFINITY_BITS = 0x7F800000
# E4M3 ends at 1.75 * 2**8. Added to an fp32's bits, this carries if its significand is over 1.75.
_LARGEST, _TOP_EXPONENT, _CARRY_OVER_TOP = 448, 8, 0x1FFFFF


class Scaled(NamedTuple):
    """Stands for `values * scales`.

    Attributes:
        values: (..., RUN), in fp8.
        scales: (..., 1), in fp32: a power of two, or inf for a run that is not finite.
    """

    values: jax.Array
    scales: jax.Array


def runs(x: jax.Array, k_axis: int) -> jax.Array:
    """Cuts a GEMM's operand along K, into (runs, batch, rows or columns, RUN)."""
    x = jnp.moveaxis(x, k_axis, -1)
    x = pad_to(x, (*x.shape[:2], round_up(x.shape[2], RUN)))
    return jnp.moveaxis(x.reshape(*x.shape[:2], x.shape[2] // RUN, RUN), 2, 0)


def _largest(x: jax.Array) -> jax.Array:
    """Each run's largest magnitude as bits, which keep their order, with NaN on top."""
    return lax.bitcast_convert_type(jnp.abs(x), jnp.uint32).max(-1, keepdims=True)


def _shared_by_columns(largest: jax.Array) -> jax.Array:
    """For (..., columns, 1), the maximum of each 128 columns."""
    *outer, columns, _ = largest.shape
    groups = pad_to(largest, (*outer, round_up(columns, RUN), 1)).reshape(*outer, -1, RUN)
    return jnp.repeat(groups.max(-1), RUN, axis=-1)[..., :columns, None]


def quantize(x: jax.Array, is_right: bool) -> Scaled:
    """Rounds runs, (..., rows or columns, RUN), to E4M3 at the smallest scales at which they fit.

    E4M3 has no infinity. On the left, a run that holds one gets an infinite scale, and its
    infinities become the largest value. On the right that would spread to other columns, so they
    become NaN.
    """
    if x.dtype in FORMATS:
        return Scaled(x, jnp.ones_like(x, jnp.float32, shape=(*x.shape[:-1], 1)))
    x = x.astype(jnp.float32)
    if is_right:
        largest = _shared_by_columns(_largest(jnp.where(jnp.isfinite(x), x, 0)))
        x = jnp.where(jnp.isinf(x), jnp.nan, x)
    else:
        largest = _largest(x)
    exponent = ((largest + _CARRY_OVER_TOP) >> 23).astype(jnp.int32) - 127 - _TOP_EXPONENT
    exponent, is_finite = jnp.maximum(exponent, -126), largest < _INFINITY_BITS
    scaled = x * power_of_two(jnp.where(is_finite, -exponent, -126))
    values = jnp.clip(scaled, -_LARGEST, _LARGEST).astype(jnp.float8_e4m3fn)
    scales = jnp.where(is_finite, power_of_two(exponent), jnp.inf)
    # Without the barrier XLA may drop the cast as excess precision.
    return Scaled(lax.optimization_barrier(values), scales)


def multiply(product: RunProduct, a: jax.Array, b: jax.Array, gemm: Gemm) -> jax.Array:
    """The (batch, m, n) result in fp32."""

    def add_run(total: jax.Array, run: tuple[Scaled, Scaled]) -> tuple[jax.Array, None]:
        left, right = run
        scales = left.scales * right.scales.mT
        scales = jnp.where(scales < jnp.finfo(jnp.float32).tiny, 0, scales)  # On every device.
        return total + product(left.values, right.values) * scales, None

    (a_axis,), (b_axis,) = gemm.dims[0]
    zeros = jnp.zeros_like(a, jnp.float32, shape=(gemm.batch, gemm.m, gemm.n))
    operands = quantize(runs(a, a_axis), is_right=False), quantize(runs(b, b_axis), is_right=True)
    return lax.scan(add_run, zeros, operands)[0]


def dot(
    product: RunProduct, lhs: jax.Array, rhs: jax.Array, dims: DimensionNumbers, dtype: DTypeLike
) -> jax.Array:
    return as_gemm(functools.partial(multiply, product), lhs, rhs, dims).astype(dtype)
