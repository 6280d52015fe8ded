"""NVIDIA's tensor cores, bit for bit, in 32-bit integer arithmetic on any device.

For each block of products along K, a tensor core forms the products exactly, aligns them and the
running sum to the largest exponent among them, truncates each, and adds. It then rounds to nearest
even for an fp16 accumulator, and truncates for an fp32 one. The model is that of Fasi et al.
(PeerJ Computer Science 7:e330) and Khattak and Mikaitis (arXiv 2512.07004).
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from ..precision import Mode
from . import emulate
from .shapes import DimensionNumbers, Gemm, as_gemm

_FP32_FRACTION = 23
# Zeros take no part in the alignment.
_ZERO_EXPONENT = -1000


class _Number(NamedTuple):
    """`sign * significand * 2**exponent`, with the significand in fixed point.

    `kind` is the number itself if that is inf or NaN, and else its sign. Products and sums of
    kinds are inf or NaN just where those of the numbers are, short of overflow.
    """

    negative: jax.Array
    significand: jax.Array
    exponent: jax.Array
    kind: jax.Array


def _unpack(x: jax.Array, fraction_bits: int) -> _Number:
    """Reads bits, since float instructions may flush subnormals."""
    info = jnp.finfo(x.dtype)
    bits = lax.bitcast_convert_type(x, f"int{info.bits}").astype(jnp.int32)
    field, fraction = (bits >> info.nmant) & (2**info.nexp - 1), bits & (2**info.nmant - 1)
    significand = jnp.where(field > 0, fraction + 2**info.nmant, fraction)
    shift = fraction_bits - info.nmant
    significand = significand << shift if shift >= 0 else significand >> -shift
    exponent = jnp.where(significand > 0, jnp.maximum(field, 1) + info.minexp - 1, _ZERO_EXPONENT)
    sign = jnp.sign(jnp.where(bits < 0, -significand, significand)).astype(jnp.float32)
    kind = jnp.where(field == 2**info.nexp - 1, x.astype(jnp.float32), sign)
    return _Number(bits < 0, significand, exponent, kind)


def _pack(negative: jax.Array, size: jax.Array, scale: jax.Array, dtype: DTypeLike) -> jax.Array:
    """`±size * 2**scale` for a uint32 `size`: rounded to nearest even fp16, or truncated fp32."""
    info = jnp.finfo(dtype)
    exponent = jnp.maximum(scale + 31 - lax.clz(size).astype(jnp.int32), info.minexp)
    excess = exponent - info.nmant - scale
    right, left = (jnp.maximum(n, 0).astype(jnp.uint32) for n in (excess, -excess))
    if dtype == jnp.float16:
        just_under_half = ((1 << right) - 1) >> 1
        size += just_under_half + jnp.where(right > 0, (size >> right) & 1, 0)
    significand = (size >> right) << left
    # The leading bit, and a carry out of the rounding, add themselves to the exponent field.
    field = (jnp.minimum(exponent, info.maxexp) - info.minexp).astype(jnp.uint32)
    bits = jnp.minimum((field << info.nmant) + significand, (2**info.nexp - 1) << info.nmant)
    bits = jnp.where(significand > 0, bits | negative.astype(jnp.uint32) << (info.bits - 1), 0)
    return lax.bitcast_convert_type(bits.astype(f"uint{info.bits}"), dtype)


def _aligned(x: _Number, top: jax.Array) -> jax.Array:
    kept = x.significand >> jnp.minimum(top - x.exponent, 31)
    return jnp.where(x.negative, -kept, kept)


@dataclasses.dataclass(frozen=True)
class Adder:
    """How a tensor core sums the products of one format.

    Attributes:
        block: how many products it adds between roundings.
        fraction_bits: how many bits it keeps of each term, below the largest one's leading bit.
            An fp32 sum keeps no more than that either.
    """

    block: int
    fraction_bits: int

    def add_block(self, total: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
        """`total + aᵀ·b`, for `a` of (block, batch, m) and `b` of (block, batch, n)."""
        point = self.fraction_bits
        # TF32 comes as fp32. No operand has more than 10 fraction bits.
        a_bits, b_bits = (min(jnp.finfo(x.dtype).nmant, 10) for x in (a, b))
        x, y = _unpack(a[..., :, None], a_bits), _unpack(b[..., None, :], b_bits)
        products = _Number(
            x.negative ^ y.negative,
            (x.significand << (point - a_bits - b_bits)) * y.significand,
            x.exponent + y.exponent,  # Not renormalised: the significand lies in [0, 4).
            x.kind * y.kind,
        )
        running = _unpack(total, point)
        lowest = jnp.finfo(total.dtype).minexp - 5 - (point - _FP32_FRACTION)
        top = jnp.maximum(products.exponent.max(axis=0, initial=lowest), running.exponent)
        new = _aligned(products, top[None]).sum(axis=0, dtype=jnp.int32)
        old = _aligned(running, top)
        # Each fits an int32. Their sum may wrap, but its magnitude fits a uint32.
        negative = new < -old
        size = lax.bitcast_convert_type(jnp.where(negative, -new - old, new + old), jnp.uint32)
        if point < _FP32_FRACTION:
            excess = jnp.maximum(32 - lax.clz(size), point + 1) - (point + 1)
            size = size >> excess << excess
        kind = products.kind.sum(axis=0) + running.kind
        finite = _pack(negative, size, top - point, total.dtype)
        return jnp.where(jnp.isfinite(kind), finite, kind.astype(total.dtype))


@dataclasses.dataclass(frozen=True)
class TensorCore:
    """One card's tensor core, as a back end.

    Attributes:
        adder: for 16-bit operands. For TF32 its block is half as long.
        fp8_adder: for fp8 operands, if the card has one that we have a model of.
        lacks: the other modes that the card has no hardware for.
    """

    adder: Adder
    fp8_adder: Adder | None = None
    lacks: tuple[Mode, ...] = ()

    def refusal(self, mode: Mode) -> str | None:
        if mode == Mode.FP8 and self.fp8_adder is None:
            return "only emulate:ada and emulate:h100 have a model of fp8 tensor cores"
        return "that card's tensor cores multiply only fp16" if mode in self.lacks else None

    def _multiply(self, mode: Mode, a: jax.Array, b: jax.Array, gemm: Gemm) -> jax.Array:
        adder = self.fp8_adder if mode == Mode.FP8 and self.fp8_adder else self.adder
        block = adder.block // 2 if mode == Mode.TF32 else adder.block
        return emulate.fold_blocks(adder.add_block, block, mode.info.accumulator, a, b, gemm)

    def _product(
        self, lhs: jax.Array, rhs: jax.Array, dims: DimensionNumbers, mode: Mode
    ) -> jax.Array:
        a, b = emulate.round_operand(lhs, mode), emulate.round_operand(rhs, mode)
        return as_gemm(functools.partial(self._multiply, mode), a, b, dims).astype(jnp.float32)

    def dot(
        self,
        lhs: jax.Array,
        rhs: jax.Array,
        dims: DimensionNumbers,
        mode: Mode,
        dtype: DTypeLike,
        out_sharding: Any = None,
    ) -> jax.Array:
        return emulate.dot(lhs, rhs, dims, mode, dtype, out_sharding, product=self._product)


CORES = {
    "v100": TensorCore(Adder(4, 23), lacks=(Mode.BF16, Mode.TF32, Mode.TF32X3)),
    "a100": TensorCore(Adder(8, 24)),
    "ada": TensorCore(Adder(8, 24), fp8_adder=Adder(16, 13)),
    "h100": TensorCore(Adder(16, 25), fp8_adder=Adder(32, 13)),
    "b200": TensorCore(Adder(16, 25)),
}
