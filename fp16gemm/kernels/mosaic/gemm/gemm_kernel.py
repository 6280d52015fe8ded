"""A persistent, warp-specialised GEMM with an fp16 or fp32 accumulator.

Each block keeps one multiprocessor and takes one output tile after another. One warpgroup, the
producer, streams operands into a ring of shared-memory stages, and the consumers multiply. K is
not split here: every element is one pass along it, which is what the exact emulator computes.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ....numerics.shapes import Gemm
from ....precision import Mode
from .. import common
from ..common import Index, Ref
from .accumulate import Feed, accumulate
from .copies import buffer_for, for_copies, in_tiles
from .epilogues import Epilogue, OutputTile
from .tiling import CHUNK, STEP, Tiling, choose_tiling, tilings

_BAND = 12  # Tiles go in bands this wide at most, so that those in flight share operands in L2.


class Job(NamedTuple):
    """One GEMM, with sizes that are multiples of 8, from 64 on. Tiles may overhang its edges.

    Each operand is one array, or for fp16x3 its high and its low half. `b` may be larger than
    `gemm` says, and must be padded with zeros to a width that is a multiple of 64.
    """

    a: Sequence[jax.Array]
    b: Sequence[jax.Array]
    gemm: Gemm
    mode: Mode
    epilogue: Epilogue


class _Inputs(NamedTuple):
    """A job's arrays in global memory."""

    a: Sequence[Ref]
    b: Sequence[Ref]
    epilogue: Ref | None


class _Shared(NamedTuple):
    """A block's shared memory."""

    # The ring: (stages, block_m, STEP), or that transposed, or if `Tiling.in_strips`
    # (stages, stack, STEP, m).
    a: Sequence[Ref]
    b: Sequence[Ref]  # (stages, STEP, n), or that transposed.
    epilogue: Sequence[Ref]
    free: Ref  # For each stage, a barrier that its consumers are done.
    full: Ref  # And one that its loads have arrived.
    out: Ref  # (warpgroups, buffers, CHUNK, CHUNK), through which results leave.


class _Stage(NamedTuple):
    slot: jax.Array
    full: Ref
    free: Ref


@dataclasses.dataclass
class _Block:
    """A block's share of a job: every `clusters`-th tile, from number `cluster` on.

    A turn is one of these tiles, and a step is `STEP` elements of its K.
    """

    job: Job
    tiling: Tiling
    inputs: _Inputs
    outputs: Sequence[Ref]
    shared: _Shared
    cluster: jax.Array
    clusters: int

    def __post_init__(self) -> None:
        self.steps, self.stages = -(-self.job.gemm.k // STEP), self.shared.b[0].shape[0]
        left = self.tiling.spans(self.job.gemm) - self.cluster
        self.turns = common.divide(left + self.clusters - 1, self.clusters)[0]

    def locate(self, turn: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The batch, first row and first column of a turn's tile."""
        tiling, (rows, columns) = self.tiling, self.tiling.grid(self.job.gemm)
        batch, index = common.divide(self.cluster + turn * self.clusters, rows * columns)
        bands = -(-columns // _BAND)
        full_width = -(-columns // bands)  # The last band may be narrower.
        band, index = common.divide(index, full_width * rows)
        start = band * full_width
        width = jnp.minimum(full_width, columns - start) if columns % full_width else full_width
        down, within = common.divide(index, width)
        across = start + within
        if tiling.paired:
            down = 2 * down + lax.axis_index("pair")
        return batch, down * tiling.block_m, across * tiling.n

    def stage(self, turn: jax.Array, step: Index) -> _Stage:
        """A step's place in the ring, which runs on from one tile to the next."""
        slot = lax.rem(turn * self.steps + step, self.stages)
        # A thread must see every phase of a barrier that it waits on, so warpgroups that take
        # turns each have their own.
        full = slot + lax.rem(turn, 2) * self.stages if self.tiling.take_turns else slot
        return _Stage(slot, self.shared.full.at[full], self.shared.free.at[slot])

    def produce(self) -> None:
        gemm, tiling, inputs, shared = self.job.gemm, self.tiling, self.inputs, self.shared
        multicast = "pair" if tiling.paired else None

        def parts_of_a(row: jax.Array, stage: Ref) -> list[tuple[pl.Slice, Ref]]:
            if not tiling.in_strips:
                return [(pl.ds(row, tiling.block_m), stage)]
            return [(pl.ds(row + i * CHUNK, CHUNK), stage.at[i]) for i in range(tiling.stack)]

        @pl.loop(0, self.turns)
        def _tile(turn: jax.Array) -> None:
            batch, row, column = self.locate(turn)
            columns = pl.ds(column, tiling.n)

            @pl.loop(0, self.steps)
            def _step(step: jax.Array) -> None:
                (slot, full, free), depth = self.stage(turn, step), pl.ds(step * STEP, STEP)
                pl.when(turn * self.steps + step >= self.stages)(lambda: plgpu.barrier_wait(free))
                b_index = (columns, depth) if gemm.b_transposed else (depth, columns)
                for a, ring in zip(inputs.a, shared.a, strict=True):
                    for rows, buffer in parts_of_a(row, for_copies(ring).at[slot]):
                        a_index = (depth, rows) if gemm.a_transposed else (rows, depth)
                        plgpu.copy_gmem_to_smem(a.at[batch, *a_index], buffer, full)
                for b, ring in zip(inputs.b, shared.b, strict=True):
                    plgpu.copy_gmem_to_smem(
                        b.at[batch, *b_index], ring.at[slot], full, collective_axes=multicast
                    )

        # The other block of a pair still signals this one's barriers, so it must not leave early.
        @pl.loop(0, jnp.minimum(self.turns * self.steps, self.stages))
        def _drain(slot: jax.Array) -> None:
            plgpu.barrier_wait(shared.free.at[slot])

    def feed(self, turn: jax.Array, place: Index) -> Feed:
        """For the warpgroup at that place in the block's stack."""
        gemm, tiling, flip = self.job.gemm, self.tiling, common.transposed
        own_rows = pl.ds(place * tiling.m, tiling.m)

        def own_part(left: Ref) -> Ref:
            if tiling.in_strips:
                return flip(left.at[place])
            return flip(left.at[:, own_rows]) if gemm.a_transposed else left.at[own_rows]

        def acquire(step: Index) -> tuple[list[Ref], list[Ref]]:
            stage = self.stage(turn, step)
            lefts = [in_tiles(ring).at[stage.slot] for ring in self.shared.a]
            rights = [ring.at[stage.slot] for ring in self.shared.b]
            plgpu.barrier_wait(stage.full)
            return list(map(own_part, lefts)), [flip(x) if gemm.b_transposed else x for x in rights]

        def release(step: Index) -> None:
            plgpu.barrier_arrive(self.stage(turn, step).free)

        return Feed(self.steps, acquire, release)

    def consume(self) -> None:
        tiling, epilogue, shared = self.tiling, self.job.epilogue, self.shared
        warpgroup, buffers = lax.axis_index("warpgroup"), in_tiles(shared.out).shape[1]
        first, stride = (warpgroup, 2) if tiling.take_turns else (0, 1)
        place = 0 if tiling.take_turns else warpgroup

        @pl.loop(0, common.divide(self.turns - first + stride - 1, stride)[0])
        def _tile(own_turn: jax.Array) -> None:
            turn, stores = first + own_turn * stride, itertools.count()

            def store(chunk: jax.Array, destination: Ref) -> Ref:
                count, chunk = next(stores), chunk.astype(epilogue.dtype)
                buffer, source = (
                    view(shared.out).at[warpgroup, count % buffers]
                    for view in (in_tiles, for_copies)
                )
                # Copies may stay in flight from the other buffers. A tile's first store cannot
                # know which buffer the last tile ended on, so it waits for them all.
                plgpu.wait_smem_to_gmem(buffers - 1 if count else 0, wait_read_only=True)
                buffer[...] = chunk
                plgpu.commit_smem()
                plgpu.copy_smem_to_gmem(source, destination)
                return buffer

            batch, row, column = self.locate(turn)
            tile = OutputTile(
                batch,
                row + place * tiling.m,
                column,
                warpgroup,
                tiling,
                operand=self.inputs.epilogue,
                outputs=self.outputs,
                scratch=shared.epilogue,
                store=store,
            )
            epilogue.prefetch(tile)
            feed = self.feed(turn, place)
            epilogue.finish(accumulate(self.job.mode, (tiling.m, tiling.n), feed), tile)

        plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _shared_memory(jobs: Sequence[Job], tiling: Tiling) -> _Shared:
    """The ring takes whatever room the epilogue leaves, up to 8 stages."""
    job, a_widths = jobs[0], [own.gemm.a_shape[-1] for own in jobs]
    gemm, epilogue, groups, planes = job.gemm, job.epilogue, tiling.warpgroups, len(job.a)
    buffers = 2 if (groups, epilogue.dtype.itemsize) == (2, 2) else 1
    per_group = buffers * CHUNK**2 * epilogue.dtype.itemsize + epilogue.shared_bytes
    room = common.SHARED_BYTES - groups * per_group - 1024
    stages = min(room // (2 * planes * STEP * (tiling.block_m + tiling.n)), 8)
    ring = Gemm(stages, tiling.block_m, tiling.n, STEP, gemm.a_transposed, gemm.b_transposed)
    # A multicast load overwrites the stage in both blocks of a pair, so both must be done with it.
    pair_barrier = functools.partial(plgpu.ClusterBarrier, collective_axes=("pair",))
    free_barrier = pair_barrier if tiling.paired else plgpu.Barrier
    a_shape = (stages, tiling.stack, STEP, CHUNK) if tiling.in_strips else ring.a_shape
    loads = planes * (1 + tiling.stack if tiling.in_strips else 2)
    return _Shared(
        a=[buffer_for(a_widths, a_shape, x.dtype) for x in job.a],
        b=[common.shared_tiles(ring.b_shape, x.dtype) for x in job.b],
        epilogue=epilogue.scratch(tiling),
        free=free_barrier(num_arrivals=tiling.stack, num_barriers=stages),
        full=plgpu.Barrier(num_arrivals=loads, num_barriers=stages * groups // tiling.stack),
        out=buffer_for(
            [own.gemm.n for own in jobs], (groups, buffers, CHUNK, CHUNK), epilogue.dtype
        ),
    )


def _without_lone_batch(array: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    """XLA lets the next operation overwrite a result only if it has the very same shape."""
    is_lone = len(array.shape) == 3 and array.shape[0] == 1
    return jax.ShapeDtypeStruct(array.shape[is_lone:], array.dtype)


def hungriest_mode(jobs: Sequence[Job]) -> Mode:
    """The mode that needs the most registers, and so has the smallest tiles."""
    modes = (job.mode for job in jobs)
    return min(modes, key=lambda mode: max(tiling.m * tiling.n for tiling in tilings(mode)))


def multiply(jobs: Sequence[Job], tiling: Tiling | None = None) -> list[list[jax.Array]]:
    """Each job's outputs.

    Several jobs run side by side, on separate multiprocessors. The first decides the shared
    memory, so the others need its layout and dtypes.
    """
    first, cores = jobs[0], common.cores()
    gemms = [job.gemm for job in jobs]
    plan = tiling or choose_tiling(gemms, hungriest_mode(jobs), cores, first.epilogue.widest)
    clusters = [min(cores // plan.pair_size, plan.spans(gemm)) for gemm in gemms]

    def kernel(inputs: list[_Inputs], outputs: list[list[Ref]], shared: _Shared) -> None:
        def for_own_job(work: Callable[[_Block], None]) -> None:
            cluster = lax.axis_index("cluster")
            for job, ins, outs, count in zip(jobs, inputs, outputs, clusters, strict=True):
                block = _Block(job, plan, ins, outs, shared, cluster, count)
                pl.when((cluster >= 0) & (cluster < count))(functools.partial(work, block))
                cluster -= count

        # The producer hands most of its registers to the consumers, whose tiles need them.
        @pl.when(lax.axis_index("warpgroup") == plan.warpgroups)
        def _producer() -> None:
            plgpu.set_max_registers(40 if plan.warpgroups == 2 else 32, action="decrease")
            for_own_job(_Block.produce)

        @pl.when(lax.axis_index("warpgroup") < plan.warpgroups)
        def _consumers() -> None:
            plgpu.set_max_registers(232 if plan.warpgroups == 2 else 160, action="increase")
            for_own_job(_Block.consume)

    types = [job.epilogue.out_types(job.gemm, plan) for job in jobs]
    results = common.launch(
        kernel,
        first.epilogue.name,
        inputs=[_Inputs(job.a, job.b, job.epilogue.operand) for job in jobs],
        out_type=jax.tree.map(_without_lone_batch, types),
        scratch=_shared_memory(jobs, plan),
        grid=(sum(clusters),),
        grid_names=("cluster",),
        num_threads=plan.warpgroups + 1,
        thread_name="warpgroup",
        **({"cluster": (2,), "cluster_names": ("pair",)} if plan.paired else {}),
    )
    return jax.tree.map(lambda result, like: result.reshape(like.shape), results, types)
