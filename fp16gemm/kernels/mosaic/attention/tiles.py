"""The loop over tiles that attention's forward and long backward kernels share.

A warpgroup keeps 64 tokens of one side resident, queries or keys, and streams the other side
past them. Scores live only in registers, with the resident tokens as rows.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from .. import common
from ..common import Index, Ref
from .layout import ROWS, Head, Problem, ScoreInputs
from .scores import ScoreTile

STREAMED = ROWS  # Tokens in one stage.
Carry = TypeVar("Carry")


class Tuning(NamedTuple):
    warpgroups: int  # In a team. They share the streamed tiles.
    stages: int  # Of the ring that those pass through.
    teams: int = 1  # In a block. Each has a ring and work of its own.

    @property
    def team_rows(self) -> int:
        return ROWS * self.warpgroups

    def fitted(self, problem: Problem) -> Tuning:
        """One warpgroup unless the lengths divide among more, and no more stages than tiles."""
        divides = problem.queries % self.team_rows == problem.keys % self.team_rows == 0
        tiles = max(problem.queries, problem.keys) // STREAMED
        return Tuning(self.warpgroups if divides else 1, min(self.stages, tiles), self.teams)


class Shared(NamedTuple):
    """A block's shared memory."""

    resident: Ref  # (warpgroups, 1 or 2, ROWS, dim)
    streamed: Ref  # The teams' rings, end to end: (stages, 2, STREAMED, dim).
    per_column: dict[str, Ref]  # Each (stages, STREAMED).
    loaded: Ref  # For each warpgroup, a barrier that its resident tiles have arrived.
    free: Ref  # For each stage, one that its team is done with it,
    keys_full: Ref  # one that a tile of keys has arrived,
    queries_full: Ref | None  # and one for a tile of queries, which comes in more copies.


def shared_memory(
    problem: Problem, tuning: Tuning, inputs: ScoreInputs, *, backward: bool
) -> Shared:
    """`inputs` has queries as rows."""
    groups, stages = tuning.teams * tuning.warpgroups, tuning.teams * tuning.stages
    residents = 2 if backward else 1
    vectors = inputs.per_row if backward else inputs.per_column  # The queries' include the keys'.

    def full(streamed_vectors: dict[str, jax.Array]) -> plgpu.Barrier:
        return plgpu.Barrier(num_arrivals=2 + len(streamed_vectors), num_barriers=stages)

    return Shared(
        resident=problem.tiles(groups, residents, ROWS, problem.dim),
        streamed=problem.tiles(stages, 2, STREAMED, problem.dim),
        per_column={name: plgpu.SMEM((stages, STREAMED), x.dtype) for name, x in vectors.items()},
        loaded=plgpu.Barrier(num_arrivals=residents, num_barriers=groups),
        free=plgpu.Barrier(num_arrivals=tuning.warpgroups, num_barriers=stages),
        keys_full=full(inputs.per_column),
        queries_full=full(inputs.per_row) if backward else None,
    )


class Stage(NamedTuple):
    """One step of the loop."""

    resident: Ref  # (1 or 2, ROWS, dim)
    streamed: Ref  # (2, STREAMED, dim)
    scores: ScoreTile


@dataclasses.dataclass
class TileLoop:
    """One warpgroup's pass: its resident tokens against each streamed tile that they need."""

    problem: Problem
    tuning: Tuning
    shared: Shared
    inputs: ScoreInputs  # As Refs, with the resident tokens as rows.
    head: Head
    block: jax.Array  # Counts the head's blocks of resident tokens, each of which a team takes.
    rows_are_queries: bool = dataclasses.field(kw_only=True)

    def __post_init__(self) -> None:
        self.warpgroup = lax.axis_index("warpgroup")
        self.team: Index = 0
        self.member = self.warpgroup
        if self.tuning.teams > 1:
            self.team, self.member = common.divide(self.warpgroup, self.tuning.warpgroups)
        self.row = (self.block * self.tuning.warpgroups + self.member) * ROWS
        self.tokens = pl.ds(self.row, ROWS)
        self.resident = self.shared.resident.at[self.warpgroup]
        streamed = self.problem.keys if self.rows_are_queries else self.problem.queries
        self.tiles = streamed // STREAMED

    def _span(self) -> tuple[Index, Index]:
        """The first streamed tile that the block needs, and how many."""
        if self.inputs.spans is not None:
            span = self.head.of(self.inputs.spans).at[self.block]
            # The clip changes no value. Knowing the range saves the compiler a register, and with
            # more than 128 only one forward block fits on a multiprocessor.
            return jnp.clip(span[0], 0, self.tiles), jnp.clip(span[1], 0, self.tiles)
        rows = self.tuning.team_rows
        return self.problem.window_span(self.block * rows, rows, self.rows_are_queries)

    def run(
        self,
        resident: Sequence[Ref],
        streamed: Sequence[Ref],
        body: Callable[[Stage, Carry], Carry],
        carry: Carry,
    ) -> Carry:
        """Folds `body` over the streamed tiles. It must await its wgmmas before it returns.

        `resident` and `streamed` are a head's (length, dim) views of global memory.
        """
        shared, inputs, head, stages = self.shared, self.inputs, self.head, self.tuning.stages
        full = shared.keys_full if self.rows_are_queries else shared.queries_full
        assert full is not None
        loaded = shared.loaded.at[self.warpgroup]
        for i, source in enumerate(resident):
            plgpu.copy_gmem_to_smem(source.at[self.tokens], self.resident.at[i], loaded)

        # No warpgroup is set aside to load: the last one does it between its products.
        (first, count), is_loader = self._span(), self.member == self.tuning.warpgroups - 1

        def slot_of(step: Index) -> Index:
            return self.team * stages + (step if isinstance(step, int) else lax.rem(step, stages))

        def fetch(step: Index) -> None:
            slot = slot_of(step)
            tokens, barrier = pl.ds((first + step) * STREAMED, STREAMED), full.at[slot]
            for i, source in enumerate(streamed):
                plgpu.copy_gmem_to_smem(source.at[tokens], shared.streamed.at[slot, i], barrier)
            for name, source in inputs.per_column.items():
                buffer = shared.per_column[name].at[slot]
                plgpu.copy_gmem_to_smem(head.of(source).at[tokens], buffer, barrier)

        for step in range(min(stages, self.tiles)):
            pl.when(is_loader & (step < count))(functools.partial(fetch, step))
        per_row = {
            name: common.load(head.of(ref).at[self.tokens], common.PER_ROW)
            for name, ref in inputs.per_row.items()
        }
        plgpu.barrier_wait(loaded)
        if (scale := self.problem.spec.early_scale) != 1:
            self.resident[0] = plgpu.load(self.resident.at[0], layout=common.TILE) * scale
            plgpu.commit_smem()

        def visit(step: jax.Array, carry: Carry) -> Carry:
            slot, wanted = slot_of(step), step + stages - 1

            # The slot to refill is the one that the step before this read.
            @pl.when(is_loader & (step > 0) & (wanted < count))
            def _refill() -> None:
                plgpu.barrier_wait(shared.free.at[slot_of(wanted)])
                fetch(wanted)

            plgpu.barrier_wait(full.at[slot])
            scores = ScoreTile(
                problem=self.problem,
                shape=(ROWS, STREAMED),
                row=self.row,
                column=(first + step) * STREAMED,
                rows_are_queries=self.rows_are_queries,
                per_row=per_row,
                per_column={name: ref.at[slot] for name, ref in shared.per_column.items()},
                dense_mask=None if inputs.allowed is None else head.of(inputs.allowed),
            )
            carry = body(Stage(self.resident, shared.streamed.at[slot], scores), carry)
            # Only if a refill will wait for it: a kernel must leave no barrier half passed.
            pl.when(step + stages < count)(lambda: plgpu.barrier_arrive(shared.free.at[slot]))
            return carry

        return lax.fori_loop(jnp.int32(0), jnp.int32(count), visit, carry)

    def store(self, values: Sequence[jax.Array], destinations: Sequence[Ref]) -> None:
        """Writes the resident tokens' results, through the resident tiles, which are done with."""
        for i, value in enumerate(values):
            self.resident[i] = value.astype(self.problem.dtype)
        plgpu.commit_smem()
        for i, destination in enumerate(destinations):
            plgpu.copy_smem_to_gmem(self.resident.at[i], destination.at[self.tokens])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
