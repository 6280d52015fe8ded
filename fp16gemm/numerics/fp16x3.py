"""fp16x3: an fp32 product from three fp16 ones.

Each operand is scaled into fp16's range, row by row, and cut into a high and a low half. The
product of the two low halves is below fp32's precision, and is left out. A back end supplies the
other three.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from .exponents import power_of_two, rescale
from .shapes import DimensionNumbers, Gemm, as_gemm

LOW_SCALE = 2.0**11
# A row's largest value lands in [2**14, 2**15), where rounding up cannot overflow.
_TOP_EXPONENT = 14
_LARGEST_FP16_BITS = 0x7BFF

# (a_high, a_low, b_high, b_low, gemm) -> high·high + (high·low + low·high) / LOW_SCALE in fp32.
Products: TypeAlias = Callable[[jax.Array, jax.Array, jax.Array, jax.Array, Gemm], jax.Array]
# A `dot_general` of fp16 operands, summed and returned in fp32.
Fp16Dot: TypeAlias = Callable[[jax.Array, jax.Array, DimensionNumbers], jax.Array]


class Halves(NamedTuple):
    """Stands for `(high + low / LOW_SCALE) * 2**exponent`."""

    high: jax.Array
    low: jax.Array
    exponent: jax.Array


def split(x: jax.Array, largest: jax.Array, keep_signs: jax.Array) -> Halves:
    """The fp16 halves of fp32 `x`, given the `largest` magnitude of each of its rows or columns.

    `high` is never infinite: an infinity goes into `low`. With `keep_signs`, it is not zero either
    unless `x` is. As a low half only ever meets a high one, the three products then give the inf or
    NaN that fp32 would, with no pass to check for them.
    """
    exponent = ((lax.bitcast_convert_type(largest, jnp.int32) >> 23) & 0xFF) - 127
    exponent = jnp.maximum(exponent - _TOP_EXPONENT, -126)
    scaled = x * power_of_two(-exponent)
    # Going through the bits also keeps XLA from dropping the rounding as excess precision.
    bits = lax.bitcast_convert_type(jnp.abs(scaled).astype(jnp.float16), jnp.uint16)
    bits = jnp.clip(bits, keep_signs.astype(jnp.uint16), _LARGEST_FP16_BITS)
    magnitude = lax.bitcast_convert_type(bits, jnp.float16)
    high = magnitude.astype(jnp.float32) * jnp.sign(x)
    low = (scaled - high) * LOW_SCALE
    return Halves(high.astype(jnp.float16), low.astype(jnp.float16), exponent)


def multiply(products: Products, a: jax.Array, b: jax.Array, gemm: Gemm) -> jax.Array:
    """The fp32 GEMM of fp32 operands, which `products` gets in halves of the same layout."""
    (a_axis,), (b_axis,) = gemm.dims[0]
    a_top, b_top = jnp.abs(a).max(a_axis, keepdims=True), jnp.abs(b).max(b_axis, keepdims=True)
    # Unless it meets an infinity, a value too small for its row is best left zero.
    keep_signs = ~jnp.isfinite(jnp.concatenate([a_top.ravel(), b_top.ravel()])).all()
    a_high, a_low, rows = split(a, a_top, keep_signs)
    b_high, b_low, columns = split(b, b_top, keep_signs)
    exponent = rows.reshape(gemm.batch, gemm.m, 1) + columns.reshape(gemm.batch, 1, gemm.n)
    return rescale(products(a_high, a_low, b_high, b_low, gemm), exponent)


def dot(
    products: Products, lhs: jax.Array, rhs: jax.Array, dims: DimensionNumbers, dtype: DTypeLike
) -> jax.Array:
    lhs, rhs = lhs.astype(jnp.float32), rhs.astype(jnp.float32)
    return as_gemm(functools.partial(multiply, products), lhs, rhs, dims).astype(dtype)


def _chunk_length(k: int) -> int:
    """Truncation errs in proportion to a chunk's length, and a whole fp32 sum to the root of K."""
    return max(128, 2 ** int(math.log2(8 * math.sqrt(k))))


def in_chunks(fp16_dot: Fp16Dot) -> Products:
    """The products from plain dots.

    A tensor core's fp32 accumulator truncates, so high·high is summed there only in chunks of K.
    The same error in the other two products is 2**11 times smaller.
    """

    def products(
        a_high: jax.Array, a_low: jax.Array, b_high: jax.Array, b_low: jax.Array, gemm: Gemm
    ) -> jax.Array:
        dims = gemm.dims
        (a_axis,), (b_axis,) = dims[0]

        def chunk(start: int | jax.Array, length: int) -> jax.Array:
            a = lax.dynamic_slice_in_dim(a_high, start, length, a_axis)
            return fp16_dot(a, lax.dynamic_slice_in_dim(b_high, start, length, b_axis), dims)

        total = (fp16_dot(a_high, b_low, dims) + fp16_dot(a_low, b_high, dims)) / LOW_SCALE
        length = _chunk_length(gemm.k)
        count, rest = divmod(gemm.k, length)
        if count:
            total = lax.fori_loop(0, count, lambda i, t: t + chunk(i * length, length), total)
        return total + chunk(count * length, rest) if rest else total

    return products
