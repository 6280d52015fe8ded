"""What the GEMM kernel does with a finished tile, before it leaves the registers."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from ....numerics.shapes import Gemm, pad_to, round_up
from ...specs import Activation
from .. import common
from ..common import Allocation, Index, Ref
from .activations import VALUE_AND_SLOPE
from .copies import buffer_for, for_copies, in_tiles
from .tiling import CHUNK, Tiling


class OutputTile(NamedTuple):
    """Where a warpgroup's tile lies in the output, and the memory that its epilogue may use."""

    batch: jax.Array
    row: jax.Array
    column: jax.Array
    warpgroup: jax.Array
    tiling: Tiling
    operand: Ref | None  # `Epilogue.operand`, in global memory.
    outputs: Sequence[Ref]
    scratch: Sequence[Ref]
    # Sends a chunk to its place in an output, and returns the shared memory that it went through.
    store: Callable[[jax.Array, Ref], Ref]

    def chunk(self, ref: Ref, row: int, column: int) -> Ref:
        """A square of this tile, in an array that is shaped like the product."""
        return self.square(ref, self.row + row, self.column + column)

    def square(self, ref: Ref, row: Index, column: Index) -> Ref:
        """A square anywhere in this tile's matrix. A batch of one may have no axis."""
        matrix = ref.at[self.batch] if len(ref.shape) == 3 else ref
        return matrix.at[pl.ds(row, CHUNK), pl.ds(column, CHUNK)]

    def slot(self, index: int, view: Callable[[Ref], Ref] = in_tiles) -> list[Ref]:
        """The scratch of the tile's `index`-th chunk, where each warpgroup has two by turns."""
        return [view(ref).at[2 * self.warpgroup + index % 2] for ref in self.scratch]


def chunk_of(product: jax.Array, row: int, column: int) -> jax.Array:
    return product[row : row + CHUNK, column : column + CHUNK]


class Epilogue:
    """Stores the tile as `dtype`. Subclasses fuse more work."""

    name = "gemm"
    shared_bytes = 0  # Of `scratch`, for each warpgroup.
    widest = 256  # Of a tile.
    operand: jax.Array | None = None  # A further input.

    def __init__(self, dtype: DTypeLike) -> None:
        self.dtype = jnp.dtype(dtype)

    def out_types(self, gemm: Gemm, tiling: Tiling) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct((gemm.batch, gemm.m, gemm.n), self.dtype)]

    def scratch(self, tiling: Tiling) -> Sequence[Allocation]:
        return ()

    def prefetch(self, tile: OutputTile) -> None:
        """Starts loads that can arrive while the tile is being multiplied."""

    def finish(self, product: jax.Array, tile: OutputTile) -> None:
        for row, column in tile.tiling.chunks:
            tile.store(chunk_of(product, row, column), tile.chunk(tile.outputs[0], row, column))


class KeepFp32(Epilogue):
    """Writes an fp32 tile, in a launch whose other GEMMs store `dtype` through shared memory.

    It writes straight from registers, which is slower and checks no bounds. So it suits a small
    output, and that is padded to whole tiles.
    """

    def out_types(self, gemm: Gemm, tiling: Tiling) -> list[jax.ShapeDtypeStruct]:
        padded = map(round_up, (gemm.m, gemm.n), tiling.span)
        return [jax.ShapeDtypeStruct((gemm.batch, *padded), jnp.float32)]

    def finish(self, product: jax.Array, tile: OutputTile) -> None:
        for row, column in tile.tiling.chunks:
            tile.chunk(tile.outputs[0], row, column)[...] = chunk_of(product, row, column)


class BiasActivation(Epilogue):
    """Adds a bias and applies an activation, in fp32. A second output can hold the slope."""

    def __init__(
        self,
        dtype: DTypeLike,
        bias: jax.Array | None,
        activation: Activation | None = None,
        with_slope: bool = False,
    ) -> None:
        super().__init__(dtype)
        self.activation, self.results = activation, 2 if with_slope else 1
        if bias is not None:
            self.name += "_bias"
            self.operand = pad_to(bias.astype(jnp.float32), (max(len(bias), CHUNK),))
            self.shared_bytes = 4 * self.widest
        if activation is not None:
            self.name += f"_{activation}"

    def out_types(self, gemm: Gemm, tiling: Tiling) -> list[jax.ShapeDtypeStruct]:
        return self.results * super().out_types(gemm, tiling)

    def scratch(self, tiling: Tiling) -> Sequence[Allocation]:
        if self.operand is None:
            return ()
        groups = tiling.warpgroups
        return plgpu.SMEM((groups, tiling.n), jnp.float32), plgpu.Barrier(num_barriers=groups)

    def prefetch(self, tile: OutputTile) -> None:
        if tile.operand is not None:
            bias, loaded = (ref.at[tile.warpgroup] for ref in tile.scratch)
            source = tile.operand.at[pl.ds(tile.column, tile.tiling.n)]
            plgpu.copy_gmem_to_smem(source, bias, loaded)

    def finish(self, product: jax.Array, tile: OutputTile) -> None:
        if tile.operand is not None:
            bias, loaded = (ref.at[tile.warpgroup] for ref in tile.scratch)
            plgpu.barrier_wait(loaded)
        for row, column in tile.tiling.chunks:
            chunk = chunk_of(product, row, column).astype(jnp.float32)
            if tile.operand is not None:
                own = common.load(bias.at[pl.ds(column, CHUNK)], common.PER_COLUMN)
                chunk += common.spread(own, 1, chunk.shape)
            results = VALUE_AND_SLOPE[self.activation](chunk) if self.activation else (chunk,)
            for result, output in zip(results[: self.results], tile.outputs, strict=True):
                tile.store(result, tile.chunk(output, row, column))


class TimesSlope(Epilogue):
    """Multiplies by an activation's slope, and sums each tile's columns for the bias's gradient.

    The slope streams through two chunks of shared memory for each warpgroup.
    """

    name = "gemm_activation_grad"
    shared_bytes = 2 * CHUNK**2 * 2
    widest = 192  # Beside its buffers, a wider tile leaves too few stages.

    def __init__(self, slope: jax.Array) -> None:
        super().__init__(slope.dtype)
        self.operand, self.width = slope, slope.shape[-1]

    def out_types(self, gemm: Gemm, tiling: Tiling) -> list[jax.ShapeDtypeStruct]:
        rows, columns = map(round_up, (gemm.m, gemm.n), tiling.span)
        sums = jax.ShapeDtypeStruct((rows // tiling.m, columns), jnp.float32)
        return [*super().out_types(gemm, tiling), sums]

    def scratch(self, tiling: Tiling) -> Sequence[Allocation]:
        slots = 2 * tiling.warpgroups
        slopes = buffer_for([self.width], (slots, CHUNK, CHUNK), self.dtype)
        return slopes, plgpu.Barrier(num_barriers=slots)

    def _fetch(self, tile: OutputTile, index: int) -> None:
        if index < len(tile.tiling.chunks):
            source = tile.chunk(tile.operand, *tile.tiling.chunks[index])
            plgpu.copy_gmem_to_smem(source, *tile.slot(index, for_copies))

    def prefetch(self, tile: OutputTile) -> None:
        self._fetch(tile, 0)
        self._fetch(tile, 1)

    def finish(self, product: jax.Array, tile: OutputTile) -> None:
        gradient, partial_sums = tile.outputs
        sums: dict[int, jax.Array] = {}
        for index, (row, column) in enumerate(tile.tiling.chunks):
            buffer, loaded = tile.slot(index)
            plgpu.barrier_wait(loaded)
            slope = plgpu.load(buffer, layout=common.TILE).astype(jnp.float32)
            chunk = chunk_of(product, row, column).astype(jnp.float32) * slope
            stored = tile.store(chunk, tile.chunk(gradient, row, column))
            # `store` is a barrier, so every thread has read the buffer.
            self._fetch(tile, index + 2)
            own = common.column_sums(stored)
            sums[column] = sums[column] + own if row else own
        # These go last, because the fence in `store` would wait for them.
        tile_row = common.divide(tile.row, tile.tiling.m)[0]
        for column, total in sums.items():
            partial_sums[tile_row, pl.ds(tile.column + column, CHUNK)] = total
