"""How one GEMM or cast fares on real values, against the same operation in float64."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from ...numerics import emulate, fp8
from ...numerics.shapes import DimensionNumbers, Gemm, as_gemm, gemm_operands


class Health(NamedTuple):
    """Scalars. `error` is inf after an overflow, and NaN if the inputs were not finite."""

    error: Any
    peak: Any
    underflow: Any


def vanishing_exponent(*dtypes: DTypeLike) -> int:
    """Values up to 2 to this power round to zero in one of the dtypes."""
    floats = [jnp.finfo(dtype) for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating)]
    return max(info.minexp - info.nmant - 1 for info in floats)


def _lost_share(x: jax.Array, exponent: jax.Array) -> jax.Array:
    # jnp.ldexp would be lowered later, when 64-bit types are off again.
    bits = jnp.maximum(exponent.astype(jnp.int64) + 1023, 0) << 52
    lost = (x != 0) & (jnp.abs(x) <= lax.bitcast_convert_type(bits, jnp.float64))
    return lost.sum(dtype=jnp.float64) / jnp.maximum((x != 0).sum(dtype=jnp.float64), 1)


def _judge(
    found: jax.Array, exact: jax.Array, held: list[tuple[jax.Array, jax.Array]]
) -> tuple[jax.Array, Health]:
    """`held` pairs each float64 array that the operation holds with its vanishing exponent."""
    distance = jnp.sqrt(jnp.square(found.astype(jnp.float64) - exact).sum())
    error = jnp.where(distance == 0, 0, distance / jnp.sqrt(jnp.square(exact).sum()))
    error = jnp.where(jnp.isfinite(found).all(), error, jnp.inf)
    error = jnp.where(jnp.isfinite(exact).all(), error, jnp.nan)
    peak = jnp.stack([jnp.abs(x).max(initial=0) for x, _ in held]).max()
    underflow = jnp.stack([_lost_share(*pair) for pair in held]).max()
    largest = float(jnp.finfo(found.dtype).max)
    saturated = jnp.where(jnp.isfinite(exact), jnp.clip(exact, -largest, largest), exact)
    health = Health(*(x.astype(jnp.float32) for x in (error, peak, underflow)))
    return saturated.astype(found.dtype), health


@functools.partial(jax.jit, static_argnames=("dims", "out_sharding"))
def judge_product(
    found: jax.Array,
    lhs: jax.Array,
    rhs: jax.Array,
    operand_floor: jax.Array,
    result_floor: jax.Array,
    *,
    dims: DimensionNumbers,
    out_sharding: Any,
) -> tuple[jax.Array, Health]:
    """The best result that `found`'s dtype can hold, and the health of `found`."""
    with jax.enable_x64(True):
        a, b = lhs.astype(jnp.float64), rhs.astype(jnp.float64)
        exact = lax.dot_general(a, b, dims, lax.Precision.HIGHEST, out_sharding=out_sharding)
        return _judge(found, exact, [(a, operand_floor), (b, operand_floor), (exact, result_floor)])


@jax.jit
def judge_fp16_cast(x: jax.Array) -> tuple[jax.Array, Health]:
    """`x` in fp16, saturated, and the health of a plain cast."""
    found = lax.optimization_barrier(x.astype(jnp.float16))
    with jax.enable_x64(True):
        exact = x.astype(jnp.float64)
        return _judge(found, exact, [(exact, jnp.int32(vanishing_exponent(jnp.float16)))])


def _running_peaks(a: jax.Array, b: jax.Array, gemm: Gemm) -> jax.Array:
    def add(sums: Any, block: Any) -> tuple[Any, None]:
        total = sums[0] + emulate.block_product(*block)
        return (total, jnp.maximum(sums[1], jnp.abs(total))), None

    zeros = jnp.zeros_like(a, shape=(gemm.batch, gemm.m, gemm.n))
    return lax.scan(add, (zeros, zeros), emulate.blocks(a, b, gemm, emulate.BLOCK))[0][1]


def _replicated(x: jax.Array) -> jax.Array:
    sharding = jax.typeof(x).sharding
    return jax.reshard(x, sharding.update(spec=PartitionSpec())) if any(sharding.spec) else x


@functools.partial(jax.jit, static_argnames="dims")
def peak_partial_sum(lhs: jax.Array, rhs: jax.Array, *, dims: DimensionNumbers) -> jax.Array:
    """The largest value that an accumulator holds in one pass along K."""
    a, b = (_replicated(x).astype(jnp.float32) for x in (lhs, rhs))
    return as_gemm(_running_peaks, a, b, dims).max(initial=0)


@functools.partial(jax.jit, static_argnames="dims")
def fp8_underflow(lhs: jax.Array, rhs: jax.Array, *, dims: DimensionNumbers) -> jax.Array:
    """The larger of the operands' shares of nonzero values that are too small for their scale."""

    def lost_share(x: jax.Array, k_axis: int, is_right: bool) -> jax.Array:
        runs = fp8.runs(x, k_axis)
        lost = (runs != 0) & (fp8.quantize(runs, is_right).values == 0)
        return lost.sum(dtype=jnp.float32) / jnp.maximum((runs != 0).sum(dtype=jnp.float32), 1)

    a, b, gemm = gemm_operands(_replicated(lhs), _replicated(rhs), dims)
    (a_axis,), (b_axis,) = gemm.dims[0]
    return jnp.maximum(lost_share(a, a_axis, False), lost_share(b, b_axis, True))
