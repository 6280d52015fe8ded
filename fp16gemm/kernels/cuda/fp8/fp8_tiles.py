"""fp8 operands as the kernels keep them, and the cast that makes them.

A matrix is cut into tiles of 128 by 128, and a tile's runs are either its rows or its columns.
fp8 tensor cores cannot transpose, so a matrix that is summed both ways is kept both ways.

A tile is one piece of memory, which a GEMM copies as it is. First come its values, in the order
that tensor cores read without bank conflicts: (16 groups of runs, 8 parts of a run, 8 runs, 16
values). Then come its runs' scales, in fp32. A right operand's scales are all alike, and its runs
are in the order that `right_order` in `cuda/fp8.cuh` gives.
"""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from ....numerics import fp8
from ....numerics.fp8 import RUN
from ....runtime.card import ADA, HOPPER, Capability, target_card
from ....runtime.launch import Kernel

TILE_BYTES = RUN * RUN + 4 * RUN
STAGED_BYTES = 2 * RUN * RUN + 128  # Of a tile in bf16, in shared memory.


class Side(enum.Enum):
    """Which operand of a product."""

    LEFT = enum.auto()
    RIGHT = enum.auto()


class Operand(NamedTuple):
    """`tiles` is (batch, rows / RUN, columns / RUN, TILE_BYTES), whichever way its runs go."""

    tiles: jax.Array
    by_columns: bool

    @property
    def sizes(self) -> tuple[int, int]:
        """How many tiles there are across the runs, and along them."""
        _, down, across, _ = self.tiles.shape
        return (across, down) if self.by_columns else (down, across)


class Wanted(NamedTuple):
    """The forms in which a kernel is to leave a matrix."""

    dtype: DTypeLike | None = None  # Of the matrix itself: bf16, or with nothing else fp32.
    by_rows: Side | None = None
    by_columns: Side | None = None
    column_sums: bool = False

    @property
    def constants(self) -> dict[str, bool]:
        return {
            "ROWS_GO_RIGHT": self.by_rows == Side.RIGHT,
            "COLUMNS_GO_RIGHT": self.by_columns == Side.RIGHT,
        }

    @property
    def is_staged(self) -> bool:
        """Whether a tile passes through shared memory."""
        return self.by_rows == Side.RIGHT or self.by_columns is not None or self.column_sums

    def outputs(
        self, batch: int, down: int, across: int, keeps_slope: bool = False
    ) -> dict[str, jax.ShapeDtypeStruct | None]:
        """What `Results.of` takes, for a matrix of that many tiles."""
        shape, tiles = (down * RUN, across * RUN), (batch, down, across, TILE_BYTES)
        types = {
            "out": (self.dtype is not None, (batch, *shape), self.dtype),
            "out_slope": (keeps_slope, shape, jnp.bfloat16),
            "by_rows": (self.by_rows, tiles, jnp.uint8),
            "by_columns": (self.by_columns, tiles, jnp.uint8),
            "column_sums": (self.column_sums, (down, shape[1]), jnp.float32),
        }
        return {
            name: jax.ShapeDtypeStruct(*own) if is_wanted else None
            for name, (is_wanted, *own) in types.items()
        }


class Results(NamedTuple):
    """A matrix in the forms that were `Wanted`, with None for the others."""

    out: jax.Array  # (batch, rows, columns)
    slope: jax.Array  # (rows, columns)
    by_rows: Operand
    by_columns: Operand
    column_sums: jax.Array  # (columns,), in fp32.

    @classmethod
    def of(cls, outputs: Sequence[Any]) -> Self:
        out, slope, by_rows, by_columns, sums = outputs
        if sums is not None:
            sums = sums.sum(axis=0)
        return cls(out, slope, Operand(by_rows, False), Operand(by_columns, True), sums)


def fp8_capability() -> Capability:
    """For a kernel that only converts to fp8. Ada's PTX needs a newer driver than Hopper's."""
    return HOPPER if target_card().is_hopper else ADA


def cast(x: jax.Array, wanted: Wanted) -> Results:
    """A bf16 matrix, whose sides are multiples of 128, in fp8."""
    down, across = (side // RUN for side in x.shape)
    constants = {"ACROSS": across, "CORES": target_card().cores, **wanted.constants}
    shared_bytes = STAGED_BYTES * wanted.is_staged
    target = fp8_capability()
    kernel = Kernel("fp8_cast", constants, down * across, 256, shared_bytes, 4, capability=target)  # type: ignore[arg-type]
    return Results.of(kernel({"x": x}, wanted.outputs(1, down, across)))


def reference_tiles(x: jax.Array, side: Side, by_columns: bool) -> jax.Array:
    """`Operand.tiles` in plain JAX, for (batch, rows, columns) of any float dtype but E5M2."""
    batch, rows, columns = x.shape
    grid = batch, rows // RUN, columns // RUN
    # An explicit mesh lets a reshape split or merge only one axis, so some take two.
    tiles = x.reshape(*grid[:2], RUN, columns).reshape(*grid[:2], RUN, grid[2], RUN).swapaxes(2, 3)
    runs = tiles.mT if by_columns else tiles
    if side == Side.RIGHT:
        runs = runs.reshape(*grid, 4, 4, 4, 2, RUN).swapaxes(-3, -4).reshape(runs.shape)
    values, scales = fp8.quantize(runs, is_right=side == Side.RIGHT)
    values = values.reshape(*grid, -1).reshape(*grid, 16, 8, 8, 16).swapaxes(-2, -3)
    parts = (lax.bitcast_convert_type(part, jnp.uint8) for part in (values, scales))
    return jnp.concatenate([part.reshape(*grid, -1) for part in parts], axis=-1)


def as_operand(x: jax.Array, side: Side, by_columns: bool) -> Operand:
    """Any (batch, rows, columns) whose sides are multiples of 128, one way."""
    if x.dtype != jnp.bfloat16:
        return Operand(reference_tiles(x, side, by_columns), by_columns)
    found = cast(
        lax.collapse(x, 0, 2), Wanted(by_columns=side) if by_columns else Wanted(by_rows=side)
    )
    tiles = (found.by_columns if by_columns else found.by_rows).tiles
    return Operand(tiles.reshape(len(x), -1, *tiles.shape[2:]), by_columns)
