"""A persistent, warp-specialised GEMM with an fp16 or fp32 accumulator.

Each block keeps one multiprocessor and walks over output tiles. One warpgroup streams operands
into a ring of shared-memory stages, and the others multiply. K is never split: every element is one
pass through one accumulator, which is what the exact emulator computes.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from ...precision import Mode
from ..card import card_for
from ..gemm import Gemm
from . import mosaic
from .accumulate import Feed, accumulate
from .tiling import CHUNK, STEP, Tiling, choose_tiling

# Sends a chunk to its place in an output, and returns the shared memory that it went through.
Store: TypeAlias = Callable[[jax.Array, Any], Any]
_BAND = 12  # Tiles go in bands this wide at most, so that those in flight share operands in L2.


class Place(NamedTuple):
    """Where a warpgroup's tile lies in the output."""

    batch: jax.Array
    row: jax.Array
    column: jax.Array
    warpgroup: jax.Array
    tiling: Tiling

    def chunk(self, ref: Any, row: int, column: int) -> Any:
        return ref.at[self.batch, pl.ds(self.row + row, CHUNK), pl.ds(self.column + column, CHUNK)]


def chunk_of(tile: jax.Array, row: int, column: int) -> jax.Array:
    return tile[row : row + CHUNK, column : column + CHUNK]


class Epilogue:
    """What becomes of a finished tile. This one stores it; subclasses fuse more work."""

    name = "gemm"
    shared_bytes = 0  # Of `scratch`, for each warpgroup.
    widest = 256  # Of a tile.
    operand: jax.Array | None = None  # A further input.

    def __init__(self, dtype: DTypeLike) -> None:
        self.dtype = jnp.dtype(dtype)

    def out_types(self, gemm: Gemm, tiling: Tiling) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct((gemm.batch, gemm.m, gemm.n), self.dtype)]

    def scratch(self, tiling: Tiling) -> Any:
        return ()

    def prefetch(self, place: Place, operand: Any, scratch: Any) -> None:
        """Starts loads that can arrive while the tile is being multiplied."""

    def finish(
        self, tile: jax.Array, place: Place, operand: Any, outputs: Any, scratch: Any, store: Store
    ) -> None:
        for row, column in place.tiling.chunks:
            store(chunk_of(tile, row, column), place.chunk(outputs[0], row, column))


class Job(NamedTuple):
    """One GEMM, with sizes that are multiples of 64. Tiles may overhang its edges.

    Each operand is one array, or for fp16x3 its high and its low half.
    """

    a: Sequence[Any]
    b: Sequence[Any]
    gemm: Gemm
    mode: Mode


@dataclasses.dataclass
class _Block:
    """A block's share of a job: every `clusters`-th tile, from number `cluster` on."""

    job: Job
    tiling: Tiling
    shared: Any
    cluster: jax.Array
    clusters: int

    def __post_init__(self) -> None:
        self.steps, self.stages = self.job.gemm.k // STEP, self.shared["a"][0].shape[0]
        left = self.tiling.spans(self.job.gemm) - self.cluster
        self.turns = mosaic.divide(left + self.clusters - 1, self.clusters)[0]

    def locate(self, turn: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        tiling, (rows, columns) = self.tiling, self.tiling.grid(self.job.gemm)
        batch, index = mosaic.divide(self.cluster + turn * self.clusters, rows * columns)
        band = max(width for width in range(1, _BAND + 1) if columns % width == 0)
        rest, within = mosaic.divide(index, band)
        across, down = mosaic.divide(rest, rows)
        across = across * band + within
        if tiling.pair == "m":
            down = 2 * down + lax.axis_index("pair")
        elif tiling.pair == "n":
            across = 2 * across + lax.axis_index("pair")
        return batch, down * tiling.block_m, across * tiling.n

    def stage(self, turn: jax.Array, step: Any) -> tuple[jax.Array, Any, Any]:
        """A step's place in the ring, and the barriers that say it is full and that it is free."""
        stage = lax.rem(turn * self.steps + step, self.stages)
        # A thread must see every phase of a barrier that it waits on, so warpgroups that take
        # turns each have their own.
        full = stage + lax.rem(turn, 2) * self.stages if self.tiling.take_turns else stage
        return stage, self.shared["full"].at[full], self.shared["free"].at[stage]

    def produce(self) -> None:
        (a, b, gemm, _), tiling, shared = self.job, self.tiling, self.shared

        @pl.loop(0, self.turns)
        def _tile(turn: jax.Array) -> None:
            batch, row, column = self.locate(turn)
            rows, columns = pl.ds(row, tiling.block_m), pl.ds(column, tiling.n)

            @pl.loop(0, self.steps)
            def _step(step: jax.Array) -> None:
                (stage, full, free), depth = self.stage(turn, step), pl.ds(step * STEP, STEP)
                pl.when(turn * self.steps + step >= self.stages)(lambda: plgpu.barrier_wait(free))
                a_index = (depth, rows) if gemm.a_transposed else (rows, depth)
                b_index = (columns, depth) if gemm.b_transposed else (depth, columns)
                for sources, name, index, axis in (a, "a", a_index, "n"), (b, "b", b_index, "m"):
                    pair = "pair" if tiling.pair == axis else None
                    for source, buffer in zip(sources, shared[name], strict=True):
                        block = source.at[batch, *index]
                        plgpu.copy_gmem_to_smem(block, buffer.at[stage], full, collective_axes=pair)

        # The other block of a pair still signals this one's barriers, so it must not leave early.
        @pl.loop(0, jnp.minimum(self.turns * self.steps, self.stages))
        def _drain(stage: jax.Array) -> None:
            plgpu.barrier_wait(shared["free"].at[stage])

    def feed(self, turn: jax.Array, own_rows: Any) -> Feed:
        gemm, flip = self.job.gemm, mosaic.transposed

        def acquire(step: Any) -> tuple[list[Any], list[Any]]:
            stage, full, _ = self.stage(turn, step)
            lefts, rights = ([buffer.at[stage] for buffer in self.shared[name]] for name in "ab")
            plgpu.barrier_wait(full)
            return (
                [flip(x.at[:, own_rows]) if gemm.a_transposed else x.at[own_rows] for x in lefts],
                [flip(x) if gemm.b_transposed else x for x in rights],
            )

        return Feed(self.steps, acquire, lambda s: plgpu.barrier_arrive(self.stage(turn, s)[2]))

    def consume(self, epilogue: Epilogue, operand: Any, outputs: Any) -> None:
        tiling, shared, warpgroup = self.tiling, self.shared, lax.axis_index("warpgroup")
        first, stride = (warpgroup, 2) if tiling.take_turns else (0, 1)
        offset = 0 if tiling.take_turns else warpgroup * tiling.m

        @pl.loop(0, mosaic.divide(self.turns - first + stride - 1, stride)[0])
        def _tile(own_turn: jax.Array) -> None:
            turn, stores = first + own_turn * stride, itertools.count()
            batch, row, column = self.locate(turn)
            place = Place(batch, row + offset, column, warpgroup, tiling)

            def store(chunk: jax.Array, destination: Any) -> Any:
                count, buffers = next(stores), shared["out"].shape[1]
                chunk, buffer = (
                    chunk.astype(epilogue.dtype),
                    shared["out"].at[warpgroup, count % buffers],
                )
                plgpu.wait_smem_to_gmem(buffers - 1 if count else 0, wait_read_only=True)
                buffer[...] = chunk
                plgpu.commit_smem()
                plgpu.copy_smem_to_gmem(buffer, destination)
                return buffer

            epilogue.prefetch(place, operand, shared["epilogue"])
            feed = self.feed(turn, pl.ds(offset, tiling.m))
            tile = accumulate(self.job.mode, (tiling.m, tiling.n), feed)
            epilogue.finish(tile, place, operand, outputs, shared["epilogue"], store)

        plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _scratch(job: Job, tiling: Tiling, epilogue: Epilogue) -> dict[str, Any]:
    gemm, groups, planes = job.gemm, tiling.warpgroups, len(job.a)
    buffers = 2 if groups * epilogue.dtype.itemsize == 4 else 1
    per_group = buffers * CHUNK**2 * epilogue.dtype.itemsize + epilogue.shared_bytes
    room = mosaic.SHARED_BYTES - groups * per_group - 1024
    stages = min(room // (2 * planes * STEP * (tiling.block_m + tiling.n)), 8)
    ring = Gemm(stages, tiling.block_m, tiling.n, STEP, gemm.a_transposed, gemm.b_transposed)
    free: Any = functools.partial(plgpu.ClusterBarrier, collective_axes=("pair",))
    free = free if tiling.pair else plgpu.Barrier
    return {
        "a": [mosaic.shared_tiles(ring.a_shape, x.dtype) for x in job.a],
        "b": [mosaic.shared_tiles(ring.b_shape, x.dtype) for x in job.b],
        "out": mosaic.shared_tiles((groups, buffers, CHUNK, CHUNK), epilogue.dtype),
        "epilogue": epilogue.scratch(tiling),
        "full": plgpu.Barrier(
            num_arrivals=2 * planes, num_barriers=stages * groups // tiling.stack
        ),
        "free": free(num_arrivals=tiling.stack, num_barriers=stages),
    }


def multiply(
    jobs: Sequence[Job], epilogue: Epilogue, tiling: Tiling | None = None
) -> list[list[jax.Array]]:
    """Each job's outputs. Several jobs, of one layout, run side by side on separate cores."""
    cores = card_for("cuda").cores
    plan = tiling or choose_tiling([job.gemm for job in jobs], jobs[0].mode, cores, epilogue.widest)
    clusters = [min(cores // plan.pair_size, plan.spans(job.gemm)) for job in jobs]

    def kernel(inputs: Any, outputs: Any, shared: Any) -> None:
        *operands, extra = inputs

        def for_own_job(work: Callable[[_Block, Any], None]) -> None:
            cluster = lax.axis_index("cluster")
            for job, (a, b), count, out in zip(jobs, operands, clusters, outputs, strict=True):
                block = _Block(job._replace(a=a, b=b), plan, shared, cluster, count)
                pl.when((cluster >= 0) & (cluster < count))(functools.partial(work, block, out))
                cluster -= count

        @pl.when(lax.axis_index("warpgroup") == plan.warpgroups)
        def _producer() -> None:
            plgpu.set_max_registers(40 if plan.warpgroups == 2 else 32, action="decrease")
            for_own_job(lambda block, _: block.produce())

        @pl.when(lax.axis_index("warpgroup") < plan.warpgroups)
        def _consumers() -> None:
            plgpu.set_max_registers(232 if plan.warpgroups == 2 else 160, action="increase")
            for_own_job(lambda block, out: block.consume(epilogue, extra, out))

    return mosaic.launch(
        kernel,
        epilogue.name,
        [*((job.a, job.b) for job in jobs), epilogue.operand],
        [epilogue.out_types(job.gemm, plan) for job in jobs],
        _scratch(jobs[0], plan, epilogue),
        grid=(sum(clusters),),
        grid_names=("cluster",),
        num_threads=plan.warpgroups + 1,
        thread_name="warpgroup",
        **({"cluster": (2,), "cluster_names": ("pair",)} if plan.pair else {}),
    )
