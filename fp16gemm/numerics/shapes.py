"""Any `dot_general` as one batched matrix product, the form that libraries and kernels take."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Self, TypeAlias

import jax
import jax.numpy as jnp

Axes: TypeAlias = tuple[int, ...]
DimensionNumbers: TypeAlias = tuple[tuple[Axes, Axes], tuple[Axes, Axes]]
_MOST_ADDITIONS = 32


def free_axes(rank: int, contracting: Axes, batch: Axes) -> Axes:
    return tuple(axis for axis in range(rank) if axis not in contracting + batch)


@dataclasses.dataclass(frozen=True)
class Gemm:
    """A product of (batch, m, k) and (batch, k, n), either of which may be stored transposed."""

    batch: int
    m: int
    n: int
    k: int
    a_transposed: bool = False
    b_transposed: bool = False

    @classmethod
    def of(cls, lhs: Sequence[int], rhs: Sequence[int], dims: DimensionNumbers) -> Self:
        """The GEMM of two shapes, transposed wherever that saves a copy."""
        (lhs_sum, rhs_sum), (lhs_batch, rhs_batch) = dims
        lhs_free = free_axes(len(lhs), lhs_sum, lhs_batch)
        rhs_free = free_axes(len(rhs), rhs_sum, rhs_batch)
        return cls(
            batch=math.prod(lhs[axis] for axis in lhs_batch),
            m=math.prod(lhs[axis] for axis in lhs_free),
            n=math.prod(rhs[axis] for axis in rhs_free),
            k=math.prod(lhs[axis] for axis in lhs_sum),
            a_transposed=len(lhs) - 1 in lhs_free,
            b_transposed=len(rhs) - 1 in rhs_sum,
        )

    @property
    def a_shape(self) -> Axes:
        return (self.batch, *((self.k, self.m) if self.a_transposed else (self.m, self.k)))

    @property
    def b_shape(self) -> Axes:
        return (self.batch, *((self.n, self.k) if self.b_transposed else (self.k, self.n)))

    @property
    def dims(self) -> DimensionNumbers:
        """The dimension numbers of this product, for arrays of `a_shape` and `b_shape`."""
        summed = (1 if self.a_transposed else 2,), (2 if self.b_transposed else 1,)
        return summed, ((0,), (0,))

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k


GemmFn: TypeAlias = Callable[[jax.Array, jax.Array, Gemm], jax.Array]


def gemm_operands(
    lhs: jax.Array, rhs: jax.Array, dims: DimensionNumbers
) -> tuple[jax.Array, jax.Array, Gemm]:
    """A `dot_general`'s operands in its GEMM's `a_shape` and `b_shape`."""
    (lhs_sum, rhs_sum), (lhs_batch, rhs_batch) = dims
    lhs_free = free_axes(lhs.ndim, lhs_sum, lhs_batch)
    rhs_free = free_axes(rhs.ndim, rhs_sum, rhs_batch)
    gemm = Gemm.of(lhs.shape, rhs.shape, dims)
    a_axes = lhs_batch + (lhs_sum + lhs_free if gemm.a_transposed else lhs_free + lhs_sum)
    b_axes = rhs_batch + (rhs_free + rhs_sum if gemm.b_transposed else rhs_sum + rhs_free)
    a = lhs.transpose(a_axes).reshape(gemm.a_shape)
    b = rhs.transpose(b_axes).reshape(gemm.b_shape)
    return a, b, gemm


def as_gemm(multiply: GemmFn, lhs: jax.Array, rhs: jax.Array, dims: DimensionNumbers) -> jax.Array:
    """Runs a `dot_general` through `multiply(a, b, gemm)`, which returns (batch, m, n)."""
    (lhs_sum, rhs_sum), (lhs_batch, rhs_batch) = dims
    shape = [lhs.shape[i] for i in lhs_batch + free_axes(lhs.ndim, lhs_sum, lhs_batch)]
    shape += [rhs.shape[i] for i in free_axes(rhs.ndim, rhs_sum, rhs_batch)]
    if Gemm.of(lhs.shape, rhs.shape, dims).flops == 0:
        return jnp.zeros(shape, lhs.dtype)
    return multiply(*gemm_operands(lhs, rhs, dims)).reshape(shape)


def is_symbolic(shape: Iterable[int]) -> bool:
    """Whether a size is left open, as `jax.export` allows."""
    return any(map(jax.export.is_symbolic_dim, shape))


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def pad_to(x: jax.Array, shape: Sequence[int], value: float = 0) -> jax.Array:
    """Pads each axis at its end."""
    if x.shape == tuple(shape):
        return x
    widths = [(0, new - old) for old, new in zip(x.shape, shape, strict=True)]
    return jnp.pad(x, widths, constant_values=value)


def aligned(multiply: GemmFn, multiple: int) -> GemmFn:
    """Gives `multiply` only sizes that are a multiple. The zeros that pad them change no sum."""

    def padded(a: jax.Array, b: jax.Array, gemm: Gemm) -> jax.Array:
        m, n, k = (round_up(size, multiple) for size in (gemm.m, gemm.n, gemm.k))
        big = dataclasses.replace(gemm, m=m, n=n, k=k)
        out = multiply(pad_to(a, big.a_shape), pad_to(b, big.b_shape), big)
        return out[:, : gemm.m, : gemm.n]

    return padded


def sum_slices(x: jax.Array, axis: int) -> jax.Array:
    """The sum along an axis, in fp32.

    A short one is written as additions. XLA fuses those with what reads them, and a reduction not.
    """
    x = x.astype(jnp.float32)
    if x.shape[axis] > _MOST_ADDITIONS:
        return x.sum(axis)
    return functools.reduce(jnp.add, jnp.unstack(x, axis=axis))
