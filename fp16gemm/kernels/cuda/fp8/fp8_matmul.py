"""Products of fp8 tiles. A back end gives the launch of its GEMM kernel, and all else is shared."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ....numerics.fp8 import RUN
from ....numerics.shapes import DimensionNumbers, Gemm, aligned, as_gemm
from ....precision import Mode
from ....runtime.card import ADA
from ....runtime.launch import Constant, Kernel
from ...vendor import xla
from ..activation.epilogue import Epilogue
from .fp8_tiles import TILE_BYTES, Operand, Results, Side, Wanted, as_operand

_STAGES = 3  # Just what fits in a GeForce card's shared memory.


class Product(NamedTuple):
    """A GEMM, as far as its launch goes."""

    tiles: int  # Of its result.
    down: int  # How many of those lie one above the other.
    runs: int
    is_staged: bool  # Whether they pass through shared memory.
    is_plain: bool  # Whether they are stored as they are.


# The kernel for a product, given the constants that all such kernels share, and its label.
Launch: TypeAlias = Callable[[Product, dict[str, Constant], str], Kernel]


def on_mma_sync(product: Product, constants: dict[str, Constant], label: str) -> Kernel:
    blocks, shared_bytes = product.tiles, _STAGES * 2 * TILE_BYTES
    constants = {**constants, "STAGES": _STAGES, "HEIGHT": 1}
    return Kernel("fp8_gemm", constants, blocks, 256, shared_bytes, label=label, capability=ADA)


def multiply(
    launch: Launch, a: Operand, b: Operand, wanted: Wanted, epilogue: Epilogue | None = None
) -> Results:
    """Each run of `a` times each run of `b`. With an epilogue, the batch is 1."""
    (down, runs), (across, _), epilogue = a.sizes, b.sizes, epilogue or Epilogue()
    if epilogue.bias is not None:
        epilogue = epilogue._replace(bias=epilogue.bias.astype(jnp.float32))
    batch = len(a.tiles)
    is_plain = wanted == Wanted(wanted.dtype) and not epilogue.activation and epilogue.slope is None
    product = Product(batch * down * across, down, runs, wanted.is_staged, is_plain)
    constants = {
        **{"BATCH": batch, "DOWN": down, "ACROSS": across, "RUNS": runs},
        **{"A_BY_COLUMNS": a.by_columns, "B_BY_COLUMNS": b.by_columns},
        **epilogue.constants,
        **wanted.constants,
    }
    kernel = launch(product, constants, f"fp8_gemm_{epilogue.label}".rstrip("_"))  # type: ignore[arg-type]
    outputs = wanted.outputs(batch, down, across, epilogue.keeps_slope)
    return Results.of(kernel({"a": a.tiles, "b": b.tiles, **epilogue.inputs}, outputs))


def dot(
    launch: Launch,
    lhs: jax.Array,
    rhs: jax.Array,
    dims: DimensionNumbers,
    mode: Mode,
    dtype: DTypeLike,
    out_sharding: None = None,
) -> jax.Array:
    if jnp.float8_e5m2 in (lhs.dtype, rhs.dtype):  # The kernels multiply only E4M3.
        return xla.dot(lhs, rhs, dims, mode, dtype)
    wanted = Wanted(jnp.bfloat16 if dtype == jnp.bfloat16 else jnp.float32)

    def product(a: jax.Array, b: jax.Array, gemm: Gemm) -> jax.Array:
        left = as_operand(a, Side.LEFT, by_columns=gemm.a_transposed)
        right = as_operand(b, Side.RIGHT, by_columns=not gemm.b_transposed)
        return multiply(launch, left, right, wanted).out

    return as_gemm(aligned(product, RUN), lhs, rhs, dims).astype(dtype)
