"""Attention's backward pass for long rows of wide heads, with each score computed once.

One kernel sums the keys' and the values' gradients, and stores the scores' gradient in 16 bits. A
second multiplies that by the keys, for the queries' gradient. From heads of about 96 on, those two
trips to memory cost less than computing the scores again. And unlike atomic sums into the queries'
gradient, they keep each sum in one accumulator and one order.

Heads take turns in a buffer of bounded size. If the registers hold only the keys' gradient, the
weights are stored too, and the second kernel also makes the values'.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ....numerics.shapes import round_up
from ...specs import Masks
from ...tile_spans import moving_forward, other_side
from .. import common
from ..common import Index, Ref
from .layout import LONG, ROWS, Head, Problem, ScoreInputs, copy_in, copy_out
from .ring import Ring
from .scores import Gradients, ScoreTile
from .tiles import Shared, TileLoop, Tuning, own_block, shared_memory
from .two_passes import gradient_pass

_BUFFER_BYTES = 2**30
_NARROWEST = 96  # Head.
_STAGES = 2  # More are slower.
_TILE_BYTES = 2 * ROWS * ROWS
_QUERIES, _KEYS, _VALUES = range(3)  # Places in `Problem.grad_views`.


@dataclasses.dataclass(frozen=True)
class _Plan:
    problem: Problem  # With its keys padded for the first kernel.
    tuning: Tuning  # The first kernel's.
    factors: int  # How many arrays of the scores' shape are stored.

    @classmethod
    def of(cls, problem: Problem, masks: Masks) -> Self:
        factors = 1 if problem.has_room_for_two_sums() else 2
        paired, alone = (
            Tuning(warpgroups, _STAGES).fitted(problem, masks.bias, 2, factors * _TILE_BYTES)
            for warpgroups in (2, 1)
        )
        # Two warpgroups share the stream of queries, if that leaves room for a ring.
        tuning = paired if paired.stages >= 2 else alone
        return cls(dataclasses.replace(problem, tile=(ROWS, tuning.team_rows)), tuning, factors)

    @property
    def summers(self) -> int:
        """The second kernel's warpgroups, but for its loader. The more, the less it loads."""
        return 4 if self.problem.dim <= 128 else 2

    @property
    def tiles(self) -> tuple[int, int]:
        """Of queries and of keys, in the buffer. A block of the second kernel loads all its own."""
        lengths = self.problem.queries, self.problem.keys
        queries, keys = (round_up(length // ROWS, self.summers) for length in lengths)
        return queries, keys

    @property
    def all_heads(self) -> int:
        return self.problem.batch * self.problem.spec.heads

    @property
    def room(self) -> int:
        """For how many heads the buffer has."""
        return _BUFFER_BYTES // (self.factors * self.tiles[0] * self.tiles[1] * _TILE_BYTES)

    @property
    def turns(self) -> int:
        return -(-self.all_heads // self.room)

    @property
    def heads(self) -> int:
        """In a turn. The last may have fewer."""
        return -(-self.all_heads // self.turns)


def fits(problem: Problem, masks: Masks) -> bool:
    is_long = min(problem.queries, problem.keys) >= LONG
    if problem.dim < _NARROWEST or not is_long or problem.spec.bias_is_learned:
        return False
    plan = _Plan.of(problem, masks)
    if plan.room == 0:
        return False
    # Each turn ends with multiprocessors that wait for the others. Under a causal mask, a block
    # does on average half the work of the costliest.
    blocks, cores = plan.heads * plan.problem.keys // plan.tuning.team_rows, common.cores()
    may_be_causal = masks.mask is not None or problem.has_window
    load = blocks / (2 * cores if may_be_causal else round_up(blocks, cores))
    return load >= (0.75 if problem.dim <= 128 else 0.45)  # There two passes are slower still.


class _Inputs(NamedTuple):
    operands: Sequence[Ref]
    cotangent: Ref
    first_head: Ref  # (1,): the turn's, among all the batch's.
    scores: ScoreInputs  # With keys as rows.


class _Outputs(NamedTuple):
    grads: Sequence[Ref]
    # (factors · heads, query tiles, keys, ROWS): the scores' gradient, and then any weights.
    # Tiles that the masks hide are not written.
    buffer: Ref


def _scores_kernel(
    plan: _Plan, inputs: _Inputs, outputs: _Outputs, shared: tuple[Shared, Ref]
) -> None:
    problem, tuning, (tiles, staging) = plan.problem, plan.tuning, shared
    blocks, are_uneven = problem.keys // tuning.team_rows, problem.is_uneven(inputs.scores)
    slot, block = own_block(plan.heads, blocks, are_uneven, of_queries=False)
    index, leaving = inputs.first_head[0] + slot, staging.at[lax.axis_index("warpgroup")]

    def keep(tile: ScoreTile, factors: Gradients) -> None:
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        for i in range(plan.factors):
            leaving[i] = factors[i]
        plgpu.commit_smem()
        for i in range(plan.factors):
            place = (
                i * plan.heads + slot,
                common.divide(tile.column, ROWS)[0],
                pl.ds(tile.row, ROWS),
            )
            plgpu.copy_smem_to_gmem(leaving.at[i], outputs.buffer.at[place])

    @pl.when(index < plan.all_heads)
    def _() -> None:
        head = problem.head(index)
        loop = TileLoop(problem, tuning, tiles, inputs.scores, head, block, rows_are_queries=False)
        sums = [0, 1] if plan.factors == 1 else [0]
        gradient_pass(loop, inputs.operands, inputs.cotangent, outputs.grads, sums, keep)


class _ProductInputs(NamedTuple):
    operands: Sequence[Ref]
    cotangent: Ref
    first_head: Ref
    buffer: Ref
    spans: Ref | None  # Of the side whose gradient is made, in the first kernel's tiles.


class _ProductShared(NamedTuple):
    factors: Ref  # (stages, summers, ROWS, ROWS), with keys as rows.
    operands: Ref  # (stages, ROWS, dim)
    results: Ref  # (summers, ROWS, dim)
    ring: Ring


@dataclasses.dataclass
class _Product:
    """A block of the second kernel. Each of its summers makes the gradient of 64 tokens."""

    plan: _Plan
    side: int  # `_QUERIES` or `_VALUES`.
    inputs: _ProductInputs
    shared: _ProductShared
    slot: jax.Array  # The head's, in the buffer.
    head: Head
    first_tile: jax.Array  # Of the block's own tokens.

    def _span(self, tile: jax.Array) -> tuple[Index, Index]:
        """Where the other side's tiles that were stored for one of this side's start and end."""
        problem, of_queries = self.plan.problem, self.side == _QUERIES
        team, rows = self.plan.tuning.warpgroups, self.plan.tuning.team_rows
        last = (problem.queries if of_queries else problem.keys) // ROWS - 1
        own = common.divide(jnp.minimum(tile, last), 1 if of_queries else team)[0]
        if self.inputs.spans is not None:
            first, count = (self.head.of(self.inputs.spans)[own, i] for i in (0, 1))
        elif of_queries:
            first, count = problem.window_span(own * ROWS, ROWS, True, step=rows)
        else:
            first, count = problem.window_span(own * rows, rows, False)
        unit = team if of_queries else 1
        return first * unit, (first + count) * unit

    def __post_init__(self) -> None:
        starts, ends = zip(
            *(self._span(self.first_tile + i) for i in range(self.plan.summers)), strict=True
        )
        self.start = functools.reduce(jnp.minimum, starts)
        self.steps = functools.reduce(jnp.maximum, ends) - self.start

    def load(self) -> None:
        plan, inputs, shared, ring = self.plan, self.inputs, self.shared, self.shared.ring
        if self.side == _QUERIES:
            operand = plan.problem.operand_views(inputs.operands, self.head)[_KEYS]
        else:
            operand = plan.problem.view(inputs.cotangent, self.head)

        @pl.loop(0, self.steps)
        def _(step: jax.Array) -> None:
            stage, other = ring.wait_until_free(step), self.start + step
            full = ring.full.at[stage]
            copy_in(operand, pl.ds(other * ROWS, ROWS), shared.operands.at[stage], full)
            for i in range(plan.summers):
                if self.side == _QUERIES:
                    place = self.slot, self.first_tile + i, pl.ds(other * ROWS, ROWS)
                else:
                    place = plan.heads + self.slot, other, pl.ds((self.first_tile + i) * ROWS, ROWS)
                plgpu.copy_gmem_to_smem(inputs.buffer.at[place], shared.factors.at[stage, i], full)

        ring.drain(self.steps)

    def sum(self, grad: Ref, total: Ref) -> None:
        shared, summer = self.shared, lax.axis_index("warpgroup")
        start, end = self._span(tile := self.first_tile + summer)

        @pl.loop(0, self.steps)
        def _(step: jax.Array) -> None:
            stage, other = shared.ring.wait_until_full(step), self.start + step

            @pl.when((start <= other) & (other < end))
            def _stored() -> None:
                factor = shared.factors.at[stage, summer]
                factor = common.transposed(factor) if self.side == _QUERIES else factor
                plgpu.wgmma(total, factor, shared.operands.at[stage])
                plgpu.wgmma_wait(0)

            shared.ring.release(step)

        result = total[...]
        if self.side == _QUERIES:
            result = result.astype(jnp.float32) * self.plan.problem.spec.scale
        shared.results[summer] = result.astype(shared.results.dtype)
        plgpu.commit_smem()

        @pl.when(tile * ROWS < grad.shape[0])
        def _real() -> None:
            copy_out(shared.results.at[summer], grad, pl.ds(tile * ROWS, ROWS))
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _product_kernel(
    plan: _Plan, side: int, inputs: _ProductInputs, grads: Sequence[Ref], shared: _ProductShared
) -> None:
    problem, warpgroup = plan.problem, lax.axis_index("warpgroup")
    blocks = plan.tiles[side != _QUERIES] // plan.summers
    slot, block = own_block(plan.heads, blocks, are_uneven=True, of_queries=side == _QUERIES)
    index = inputs.first_head[0] + slot

    @pl.when(index < plan.all_heads)
    def _() -> None:
        head = problem.head(index)
        product = _Product(plan, side, inputs, shared, slot, head, block * plan.summers)
        add_up = functools.partial(product.sum, problem.grad_views(grads, head)[side])
        total = plgpu.ACC((ROWS, problem.dim), problem.spec.backward.sum_dtype)
        pl.when(warpgroup == plan.summers)(product.load)
        pl.when(warpgroup < plan.summers)(lambda: pl.run_scoped(add_up, total))


def _product(
    plan: _Plan, side: int, inputs: _ProductInputs, grads: list[jax.Array]
) -> list[jax.Array]:
    """`grads`, with one side's filled in for a turn's heads."""
    problem, summers, operand_bytes = plan.problem, plan.summers, 2 * ROWS * plan.problem.dim
    room = common.SHARED_BYTES - 1024 - summers * operand_bytes
    stages = room // (summers * _TILE_BYTES + operand_bytes)
    return common.launch(
        functools.partial(_product_kernel, plan, side),
        "attention_grad_stored",
        inputs=inputs,
        out_type=grads,
        scratch=_ProductShared(
            factors=problem.tiles(stages, summers, ROWS, ROWS),
            operands=problem.tiles(stages, ROWS, problem.dim),
            results=problem.tiles(summers, ROWS, problem.dim),
            ring=Ring.allocate(stages, writes=summers + 1, readers=summers),
        ),
        **Tuning(summers + 1, stages).mesh(plan.heads * plan.tiles[side != _QUERIES] // summers),
    )


def backward(
    problem: Problem,
    operands: Sequence[jax.Array],
    cotangent: jax.Array,
    masks: Masks,
    vectors: dict[str, jax.Array],
) -> tuple[list[jax.Array], None]:
    """Arrays of `problem.grad_types`, and nothing for a bias."""
    plan = _Plan.of(problem, masks)
    problem, tuning, (query_tiles, key_tiles) = plan.problem, plan.tuning, plan.tiles
    query_spans, key_spans = problem.spans(masks, problem.tile)
    if key_spans is not None:  # The second kernel must read exactly the tiles that were written.
        key_spans = moving_forward(key_spans, problem.queries // ROWS)
        query_spans = other_side(key_spans, problem.queries // ROWS)
    by_key = problem.score_inputs(masks, False, **vectors)._replace(spans=key_spans)
    buffer_shape = plan.factors * plan.heads, query_tiles, key_tiles * ROWS, ROWS

    def take_turn(turn: jax.Array, grads: list[jax.Array]) -> list[jax.Array]:
        first_head = (turn * plan.heads)[None]
        grads, buffer = common.launch(
            functools.partial(_scores_kernel, plan),
            "attention_grad_storing",
            inputs=_Inputs(operands, cotangent, first_head, by_key),
            out_type=_Outputs(grads, jax.ShapeDtypeStruct(buffer_shape, problem.dtype)),
            scratch=(
                shared_memory(problem, tuning, by_key=by_key),
                problem.tiles(tuning.warpgroups, plan.factors, ROWS, ROWS),
            ),
            **tuning.mesh(plan.heads * problem.keys // tuning.team_rows),
        )
        for side, spans in [(_QUERIES, query_spans), (_VALUES, key_spans)][: plan.factors]:
            inputs = _ProductInputs(operands, cotangent, first_head, buffer, spans)
            grads = _product(plan, side, inputs, grads)
        return grads

    empty = [lax.empty(like.shape, like.dtype) for like in problem.grad_types(operands)]
    return lax.fori_loop(jnp.int32(0), jnp.int32(plan.turns), take_turn, empty), None
