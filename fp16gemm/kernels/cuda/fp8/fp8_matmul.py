"""Products of fp8 tiles. A back end gives the launch of its GEMM kernel, and all else is shared."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ....numerics.fp8 import RUN
from ....numerics.shapes import DimensionNumbers, Gemm, aligned, as_gemm, sum_slices
from ....precision import Mode
from ....runtime.card import ADA, target_card
from ....runtime.launch import Code, Constant, Kernel
from ...specs import Activation
from ...vendor import xla
from ..activation.epilogue import Epilogue
from .fp8_tiles import TILE_BYTES, Operand, Results, Side, Wanted, as_operand

_STAGES = 3  # Just what fits in a GeForce card's shared memory.
_SHORTEST_PART = 32  # Of a K that is cut, in runs.


class Finisher(NamedTuple):
    """A struct in `fp8_finishers.cuh`, and its constants."""

    name: str
    passes: int = 1  # Along K, for one tile of the result.
    staged_tiles: int = 0  # In shared memory at once.
    is_plain: bool = False  # Whether it stores the totals as they are.
    is_bulky: bool = False  # Whether it wants warps of its own.


class Product(NamedTuple):
    """A GEMM, as far as its launch goes."""

    tiles: int  # Of its result.
    down: int  # How many of those lie one above the other.
    runs: int
    finisher: Finisher


# The kernel for a product, given the constants that all such kernels share, and its label.
Launch: TypeAlias = Callable[[Product, dict[str, Constant], str], Kernel]


def on_mma_sync(product: Product, constants: dict[str, Constant], label: str) -> Kernel:
    blocks, shared_bytes = product.tiles, _STAGES * 2 * TILE_BYTES
    constants = {**constants, "STAGES": _STAGES, "HEIGHT": 1}
    return Kernel("fp8_gemm", constants, blocks, 256, shared_bytes, label=label, capability=ADA)


def product_kernel(
    launch: Launch,
    a: Operand,
    b: Operand,
    wanted: Wanted,
    finisher: Finisher,
    activation: Activation | None,
    label: str,
) -> Kernel:
    """The kernel that multiplies each run of `a` by each run of `b`."""
    (down, runs), across, batch = a.sizes, b.sizes[0] // finisher.passes, len(a.tiles)
    product = Product(batch * down * across, down, runs, finisher)
    constants = {
        **{"BATCH": batch, "DOWN": down, "ACROSS": across, "RUNS": runs},
        **{"A_BY_COLUMNS": a.by_columns, "B_BY_COLUMNS": b.by_columns},
        "FINISHER": Code(finisher.name),
        **{"PASSES": finisher.passes, "STAGED_TILES": finisher.staged_tiles},
        "IS_BULKY": finisher.is_bulky,
        **Epilogue(activation=activation).constants,
        **wanted.constants,
    }
    return launch(product, constants, f"fp8_gemm_{label}".rstrip("_"))  # type: ignore[arg-type]


def multiply(
    launch: Launch, a: Operand, b: Operand, wanted: Wanted, epilogue: Epilogue | None = None
) -> Results:
    """Each run of `a` times each run of `b`. With an epilogue, the batch is 1."""
    epilogue = epilogue or Epilogue()
    if epilogue.bias is not None:
        epilogue = epilogue._replace(bias=epilogue.bias.astype(jnp.float32))
    is_plain = wanted == Wanted(wanted.dtype) and not epilogue.activation and epilogue.slope is None
    finisher = Finisher("Activating", staged_tiles=int(wanted.is_staged), is_plain=is_plain)
    kernel = product_kernel(launch, a, b, wanted, finisher, epilogue.activation, epilogue.label)
    outputs = wanted.outputs(len(a.tiles), a.sizes[0], b.sizes[0], epilogue.keeps_slope)
    return Results.of(kernel({"a": a.tiles, "b": b.tiles, **epilogue.inputs}, outputs))


def _choose_parts(tiles: int, runs: int) -> int:
    """Into how many parts to cut K. It pays only if they are long, and all run at once."""
    most = max(min(target_card().cores // tiles, runs // _SHORTEST_PART), 1)
    return max(n for n in range(1, most + 1) if runs % n == 0)


def weight_gradient(launch: Launch, x: Operand, cotangent: Operand) -> jax.Array:
    """`x.T @ cotangent` in bf16, for two matrices by columns.

    A weight may have too few tiles to fill the card. Then parts of K run side by side.
    """
    (down, runs), across = x.sizes, cotangent.sizes[0]
    if (parts := _choose_parts(down * across, runs)) == 1:
        return multiply(launch, x, cotangent, Wanted(jnp.bfloat16)).out[0]
    a, b = (
        own._replace(tiles=own.tiles.reshape(parts, -1, *own.tiles.shape[2:]))
        for own in (x, cotangent)
    )
    partial_sums = multiply(launch, a, b, Wanted(jnp.float32)).out
    return sum_slices(partial_sums, axis=0).astype(jnp.bfloat16)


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
