"""The loop over tiles that attention's forward kernel and three of its backward ways share.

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
from .layout import ROWS, Head, Problem, ScoreInputs, copy_in, copy_out
from .scores import ScoreTile

_VECTOR_BYTES = 7 * 4  # The most that a streamed token has of `ScoreInputs.per_column`.
_RESERVED_BYTES = 4096  # For barriers, alignment and Pallas's own scratch.
Carry = TypeVar("Carry")


class Tuning(NamedTuple):
    warpgroups: int  # In a team. They share the streamed tiles.
    stages: int  # Of the ring that those pass through.
    teams: int = 1  # In a block. Each has a ring and work of its own.
    step: int = ROWS  # Tokens in a stage.

    @property
    def team_rows(self) -> int:
        return ROWS * self.warpgroups

    def mesh(self, blocks: int) -> dict[str, object]:
        """For `common.launch`."""
        threads = {"num_threads": self.teams * self.warpgroups, "thread_name": "warpgroup"}
        return {"grid": (blocks,), "grid_names": ("block",), **threads}

    def fitted(
        self, problem: Problem, bias: jax.Array | None, residents: int, spare: int = 0
    ) -> Tuning:
        """No more stages than tiles, and no more stages or teams than shared memory holds.

        A warpgroup has so many `residents`, and keeps `spare` bytes for the kernel's own use.
        """
        row_bytes, tiles = 2 * problem.dim, max(problem.queries, problem.keys) // self.step
        bias_bytes = 0 if bias is None else self.team_rows * bias.dtype.itemsize
        stage = self.step * (2 * row_bytes + bias_bytes + _VECTOR_BYTES)
        resident = residents * self.team_rows * row_bytes + self.warpgroups * spare
        stages, room = min(self.stages, tiles), common.SHARED_BYTES - _RESERVED_BYTES
        teams = max(1, min(self.teams, room // (resident + stages * stage)))
        return self._replace(stages=min(stages, (room // teams - resident) // stage), teams=teams)


class Shared(NamedTuple):
    """A block's shared memory."""

    resident: Ref  # (warpgroups, 1 or 2, ROWS, dim)
    streamed: Ref  # The teams' rings, end to end: (stages, 2, step, dim).
    per_column: dict[str, Ref]  # Each (stages, step).
    bias: Ref | None  # (stages, a team's rows, step)
    loaded: Ref  # For each warpgroup, a barrier that its resident tiles have arrived.
    free: Ref  # For each stage, one that its team is done with it,
    keys_full: Ref | None  # one that a tile of keys has arrived,
    queries_full: Ref | None  # and one for a tile of queries, which comes in more copies.


def shared_memory(
    problem: Problem,
    tuning: Tuning,
    by_query: ScoreInputs | None = None,
    by_key: ScoreInputs | None = None,
    residents: int = 2,
) -> Shared:
    """For passes with the queries as rows, the keys, or both.

    A warpgroup keeps two `residents` in a backward pass, and only its queries in the forward one.
    """
    groups, stages = tuning.teams * tuning.warpgroups, tuning.teams * tuning.stages
    passes = [inputs for inputs in (by_query, by_key) if inputs is not None]
    step, bias = tuning.step, passes[0].bias
    vectors = {name: x for inputs in passes for name, x in inputs.per_column.items()}

    def full(inputs: ScoreInputs | None) -> plgpu.Barrier | None:
        return inputs and plgpu.Barrier(num_arrivals=inputs.streamed_copies, num_barriers=stages)

    biases = stages, tuning.team_rows, step
    return Shared(
        resident=problem.tiles(groups, residents, ROWS, problem.dim),
        streamed=problem.tiles(stages, 2, step, problem.dim),
        per_column={name: plgpu.SMEM((stages, step), x.dtype) for name, x in vectors.items()},
        bias=None if bias is None else common.shared_tiles(biases, bias.dtype),
        loaded=plgpu.Barrier(num_arrivals=residents, num_barriers=groups),
        free=plgpu.Barrier(num_arrivals=tuning.warpgroups, num_barriers=stages),
        keys_full=full(by_query),
        queries_full=full(by_key),
    )


def own_block(
    heads: int, blocks: int, are_uneven: bool, of_queries: bool
) -> tuple[jax.Array, jax.Array]:
    """This block's head and its number there, in a grid of `heads` times `blocks`.

    Blocks of one head are neighbours, so they find its tiles in L2. Uneven ones start with the
    costliest, which under a causal mask are the last queries and the first keys. Enough heads to
    fill the card twice then go side by side, or the last head's costliest would end alone.
    """
    enough = (n for n in range(1, heads) if heads % n == 0 and n * blocks >= 2 * common.cores())
    side_by_side = next(enough, heads) if are_uneven else 1
    rest, within = common.divide(lax.axis_index("block"), side_by_side)
    section, block = common.divide(rest, blocks)
    if are_uneven and of_queries:
        block = blocks - 1 - block
    return section * side_by_side + within, block


class Stage(NamedTuple):
    """One step of the loop."""

    resident: Ref  # (1 or 2, ROWS, dim)
    streamed: Ref  # (2, step, dim)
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
        self.tiles = streamed // self.tuning.step

    def _span(self) -> tuple[Index, Index]:
        """The first streamed tile that the block needs, and how many."""
        if self.inputs.spans is not None:
            span = self.head.of(self.inputs.spans).at[self.block]
            # The clip changes no value. Knowing the range saves the compiler a register, and with
            # more than 128 only one forward block fits on a multiprocessor.
            return jnp.clip(span[0], 0, self.tiles), jnp.clip(span[1], 0, self.tiles)
        rows = self.tuning.team_rows
        return self.problem.window_span(
            self.block * rows, rows, self.rows_are_queries, self.tuning.step
        )

    def _own_steps(self, first: Index, count: Index) -> Index:
        """How many of those this warpgroup needs, if the block's later queries see further."""
        problem, steps = self.problem, count
        if not self.rows_are_queries or self.tuning.warpgroups == 1:
            return count
        if self.inputs.spans is None and problem.window(of_queries=True)[1] is not None:
            steps = sum(problem.window_span(self.row, ROWS, True, self.tuning.step)) - first
        if problem.queries - problem.real_queries >= ROWS:  # Some have only padding.
            steps = jnp.where(self.row < problem.real_queries, steps, 0)
        return steps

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
        width, rows = self.tuning.step, self.tuning.team_rows
        loaded = shared.loaded.at[self.warpgroup]
        for i, source in enumerate(resident):
            copy_in(source, self.tokens, self.resident.at[i], loaded)

        # No warpgroup is set aside to load: the last one does it between its products.
        (first, count), is_loader = self._span(), self.member == self.tuning.warpgroups - 1

        def slot_of(step: Index) -> Index:
            return self.team * stages + (step if isinstance(step, int) else lax.rem(step, stages))

        def fetch(step: Index) -> None:
            slot = slot_of(step)
            tokens, barrier = pl.ds(jnp.int32(first + step) * width, width), full.at[slot]
            for i, source in enumerate(streamed):
                copy_in(source, tokens, shared.streamed.at[slot, i], barrier)
            for name, source in inputs.per_column.items():
                buffer = shared.per_column[name].at[slot]
                plgpu.copy_gmem_to_smem(head.of(source).at[tokens], buffer, barrier)
            if shared.bias is not None:
                bias = head.of(inputs.bias).at[pl.ds(self.block * rows, rows), tokens]
                plgpu.copy_gmem_to_smem(bias, shared.bias.at[slot], barrier)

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

        own_rows = pl.ds(self.member * ROWS, ROWS)

        def acquire(step: jax.Array) -> Index:
            wanted = step + stages - 1

            # The slot to refill is the one that the step before this read.
            @pl.when(is_loader & (step > 0) & (wanted < count))
            def _refill() -> None:
                plgpu.barrier_wait(shared.free.at[slot_of(wanted)])
                fetch(wanted)

            plgpu.barrier_wait(full.at[slot := slot_of(step)])
            return slot

        def release(step: jax.Array, slot: Index) -> None:
            # Only if a refill will wait for it: a kernel must leave no barrier half passed.
            pl.when(step + stages < count)(lambda: plgpu.barrier_arrive(shared.free.at[slot]))

        def visit(step: jax.Array, carry: Carry) -> Carry:
            slot = acquire(step)
            scores = ScoreTile(
                problem=self.problem,
                inputs=inputs,
                head=head,
                shape=(ROWS, width),
                row=self.row,
                column=(first + step) * width,
                rows_are_queries=self.rows_are_queries,
                per_row=per_row,
                per_column={name: shared.per_column[name].at[slot] for name in inputs.per_column},
                bias=None if shared.bias is None else shared.bias.at[slot, own_rows],
            )
            carry = body(Stage(self.resident, shared.streamed.at[slot], scores), carry)
            release(step, slot)
            return carry

        own_steps = self._own_steps(first, count)
        carry = lax.fori_loop(jnp.int32(0), jnp.int32(own_steps), visit, carry)
        if own_steps is not count:  # The others still need this warpgroup to turn the ring.
            pl.loop(jnp.int32(own_steps), jnp.int32(count))(
                lambda step: release(step, acquire(step))
            )
        return carry

    def store(self, values: Sequence[jax.Array], destinations: Sequence[Ref]) -> None:
        """Writes the resident tokens' results, through the resident tiles, which are done with."""
        for i, value in enumerate(values):
            self.resident[i] = value.astype(self.problem.dtype)
        plgpu.commit_smem()
        for i, destination in enumerate(destinations):
            copy_out(self.resident.at[i], destination, self.tokens)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
