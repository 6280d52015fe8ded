"""A persistent, warp-specialised GEMM with an fp16 or fp32 accumulator.

Each block keeps one multiprocessor and walks over output tiles. One warpgroup streams operands
into a ring of shared-memory stages, and two multiply. K is never split: every element is one pass
through one accumulator, which is what the exact emulator computes.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from ...precision import Mode
from .. import split
from ..card import card_for
from ..gemm import DimensionNumbers, Gemm, aligned, as_gemm
from . import mosaic
from .accumulate import Feed, accumulate
from .tiling import CHUNK, STEP, Tiling, choose_tiling


@dataclasses.dataclass(frozen=True)
class Place:
    """Where a warpgroup's tile lies in the output."""

    batch: jax.Array
    row: jax.Array
    column: jax.Array
    warpgroup: jax.Array
    tiling: Tiling

    def chunk(self, ref: Any, row: int, column: int) -> Any:
        return ref.at[self.batch, pl.ds(self.row + row, CHUNK), pl.ds(self.column + column, CHUNK)]


class Epilogue:
    """What becomes of a finished tile. This one stores it; subclasses fuse more work."""

    name = "gemm"
    shared_bytes = 0  # Of `scratch`.

    def __init__(self, dtype: DTypeLike) -> None:
        self.dtype = jnp.dtype(dtype)

    def inputs(self, gemm: Gemm, tiling: Tiling) -> Any:
        return ()

    def out_types(self, gemm: Gemm, tiling: Tiling) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct((gemm.batch, gemm.m, gemm.n), self.dtype)]

    def scratch(self, tiling: Tiling) -> Any:
        return ()

    def prefetch(self, place: Place, inputs: Any, scratch: Any) -> None:
        """Starts loads that can arrive while the tile is being multiplied."""

    def finish(
        self,
        tile: jax.Array,
        place: Place,
        inputs: Any,
        outputs: Any,
        scratch: Any,
        store: Callable[[jax.Array, Any], None],
    ) -> None:
        """Passes each finished chunk, and its place in an output, to `store`."""
        for row, column in place.tiling.chunks:
            store(chunk_of(tile, row, column), place.chunk(outputs[0], row, column))


def chunk_of(tile: jax.Array, row: int, column: int) -> jax.Array:
    return tile[row : row + CHUNK, column : column + CHUNK]


def _kernel(
    gemm: Gemm,
    tiling: Tiling,
    stages: int,
    clusters: int,
    mode: Mode,
    epilogue: Epilogue,
    inputs: Any,
    outputs: Any,
    shared: Any,
) -> None:
    a, b, extras = inputs
    warpgroup, cluster = lax.axis_index("warpgroup"), lax.axis_index("cluster")
    steps, (tiles_m, tiles_n) = gemm.k // STEP, tiling.grid(gemm)
    turns = lax.div(gemm.batch * tiles_m * tiles_n - cluster + clusters - 1, jnp.int32(clusters))

    def locate(turn: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        batch, index = mosaic.divide(cluster + turn * clusters, tiles_m * tiles_n)
        # Bands of a few columns, so that the tiles in flight share operands in L2.
        band = max(width for width in range(1, tiling.band + 1) if tiles_n % width == 0)
        rest, within = mosaic.divide(index, band)
        across, down = mosaic.divide(rest, tiles_m)
        across = across * band + within
        if tiling.pair == "m":
            down = 2 * down + lax.axis_index("pair")
        elif tiling.pair == "n":
            across = 2 * across + lax.axis_index("pair")
        return batch, down * tiling.block_m, across * tiling.n

    def arrived(turn: jax.Array, stage: jax.Array) -> Any:
        # A thread must see every phase of a barrier that it waits on, so warpgroups that take
        # turns each have their own.
        return shared["full"].at[stage + lax.rem(turn, 2) * stages if tiling.take_turns else stage]

    @pl.when(warpgroup == 2)
    def _produce() -> None:
        plgpu.set_max_registers(40, action="decrease")

        @pl.loop(0, turns)
        def _(turn: jax.Array) -> None:
            batch, row, column = locate(turn)
            rows, columns = pl.ds(row, tiling.block_m), pl.ds(column, tiling.n)

            @pl.loop(0, steps)
            def _(step: jax.Array) -> None:
                count, depth = turn * steps + step, pl.ds(step * STEP, STEP)
                stage = lax.rem(count, stages)
                pl.when(count >= stages)(lambda: plgpu.barrier_wait(shared["free"].at[stage]))
                for sources, buffers, index, common_along in (
                    (a, shared["a"], (depth, rows) if gemm.a_transposed else (rows, depth), "n"),
                    (
                        b,
                        shared["b"],
                        (columns, depth) if gemm.b_transposed else (depth, columns),
                        "m",
                    ),
                ):
                    for source, buffer in zip(sources, buffers, strict=True):
                        plgpu.copy_gmem_to_smem(
                            source.at[batch, *index],
                            buffer.at[stage],
                            arrived(turn, stage),
                            collective_axes="pair" if tiling.pair == common_along else None,
                        )

        # The other block of a pair still signals this one's barriers, so it must not leave early.
        @pl.loop(0, jnp.minimum(turns * steps, stages))
        def _(stage: jax.Array) -> None:
            plgpu.barrier_wait(shared["free"].at[stage])

    def acquire(turn: jax.Array, step: jax.Array) -> tuple[list[Any], list[Any]]:
        stage = lax.rem(turn * steps + step, stages)
        own = slice(None) if tiling.take_turns else pl.ds(warpgroup * tiling.m, tiling.m)
        lefts, rights = ([buffer.at[stage] for buffer in shared[name]] for name in "ab")
        plgpu.barrier_wait(arrived(turn, stage))
        return (
            [mosaic.transposed(x.at[:, own]) if gemm.a_transposed else x.at[own] for x in lefts],
            [mosaic.transposed(x) if gemm.b_transposed else x for x in rights],
        )

    def release(turn: jax.Array, step: Any) -> None:
        plgpu.barrier_arrive(shared["free"].at[lax.rem(turn * steps + step, stages)])

    @pl.when(warpgroup < 2)
    def _consume() -> None:
        plgpu.set_max_registers(232, action="increase")
        first, stride = (warpgroup, 2) if tiling.take_turns else (0, 1)

        @pl.loop(0, lax.div(turns - first + stride - 1, jnp.int32(stride)))
        def _(own_turn: jax.Array) -> None:
            turn = first + own_turn * stride
            batch, row, column = locate(turn)
            row += 0 if tiling.take_turns else warpgroup * tiling.m
            place, stored = Place(batch, row, column, warpgroup, tiling), []

            def store(chunk: jax.Array, destination: Any) -> None:
                buffers = shared["out"].shape[1]
                chunk, buffer = chunk.astype(epilogue.dtype), len(stored) % buffers
                plgpu.wait_smem_to_gmem(buffers - 1 if stored else 0, wait_read_only=True)
                shared["out"][warpgroup, buffer] = chunk
                plgpu.commit_smem()
                plgpu.copy_smem_to_gmem(shared["out"].at[warpgroup, buffer], destination)
                stored.append(destination)

            epilogue.prefetch(place, extras, shared["epilogue"])
            feed = Feed(steps, functools.partial(acquire, turn), functools.partial(release, turn))
            tile = accumulate(mode, (tiling.m, tiling.n), feed)
            epilogue.finish(tile, place, extras, outputs, shared["epilogue"], store)

        plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def multiply(
    a: Sequence[jax.Array],
    b: Sequence[jax.Array],
    gemm: Gemm,
    mode: Mode,
    epilogue: Epilogue,
    tiling: Tiling | None = None,
) -> list[jax.Array]:
    """The epilogue's outputs. All sizes are multiples of 64; tiles may overhang the edges.

    Each operand is one array, or for fp16x3 its high and its low half.
    """
    cores = card_for("cuda").cores
    tiling = tiling or choose_tiling(gemm, mode, epilogue.name, cores)
    pair_size, readers = 1 + bool(tiling.pair), 1 if tiling.take_turns else 2
    tiles_m, tiles_n = tiling.grid(gemm)
    clusters = min(cores // pair_size, gemm.batch * tiles_m * tiles_n)
    room = mosaic.SHARED_BYTES - 8 * CHUNK**2 - epilogue.shared_bytes - 1024
    stages = min(room // (2 * len(a) * STEP * (tiling.block_m + tiling.n)), 8)
    block = Gemm(stages, tiling.block_m, tiling.n, STEP, gemm.a_transposed, gemm.b_transposed)
    free = functools.partial(plgpu.ClusterBarrier, collective_axes=("pair",))
    scratch = {
        "a": [mosaic.shared_tiles(block.a_shape, x.dtype) for x in a],
        "b": [mosaic.shared_tiles(block.b_shape, x.dtype) for x in b],
        "out": mosaic.shared_tiles((2, 4 // epilogue.dtype.itemsize, CHUNK, CHUNK), epilogue.dtype),
        "epilogue": epilogue.scratch(tiling),
        "full": plgpu.Barrier(num_arrivals=2 * len(a), num_barriers=2 * stages // readers),
        "free": (free if tiling.pair else plgpu.Barrier)(num_arrivals=readers, num_barriers=stages),
    }
    return mosaic.launch(
        functools.partial(_kernel, gemm, tiling, stages, clusters, mode, epilogue),
        epilogue.name,
        (a, b, epilogue.inputs(gemm, tiling)),
        epilogue.out_types(gemm, tiling),
        scratch,
        grid=(clusters,),
        grid_names=("cluster",),
        num_threads=3,
        thread_name="warpgroup",
        **({"cluster": (2,), "cluster_names": ("pair",)} if tiling.pair else {}),
    )


def _one_product(mode: Mode, dtype: DTypeLike, a: jax.Array, b: jax.Array, gemm: Gemm) -> jax.Array:
    return multiply([a], [b], gemm, mode, Epilogue(dtype))[0]


def _three_products(
    a_high: jax.Array, a_low: jax.Array, b_high: jax.Array, b_low: jax.Array, gemm: Gemm
) -> jax.Array:
    return multiply([a_high, a_low], [b_high, b_low], gemm, Mode.FP16X3, Epilogue(jnp.float32))[0]


def dot(
    lhs: jax.Array, rhs: jax.Array, dims: DimensionNumbers, mode: Mode, dtype: DTypeLike
) -> jax.Array:
    if mode == Mode.FP16X3:
        operand_dtype, run = jnp.float32, functools.partial(split.multiply, _three_products)
    else:
        stored = mode.dtype if dtype == mode.dtype else mosaic.accumulator_dtype(mode)
        operand_dtype, run = mode.dtype, functools.partial(_one_product, mode, stored)
    lhs, rhs = lhs.astype(operand_dtype), rhs.astype(operand_dtype)
    return as_gemm(aligned(run, CHUNK), lhs, rhs, dims).astype(dtype)
