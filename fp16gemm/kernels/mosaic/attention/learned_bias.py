"""The gradient of a learned bias, by a kernel that computes the scores' gradient once more.

A block owns a tile of the bias, and takes a step for each batch row or head that shares it. The sum
stays in its registers. Storing each step's term, to add them up later, is slower.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ...specs import Masks
from .. import common
from ..common import Index, Ref
from .layout import ROWS, Head, Problem, ScoreInputs, copy_in
from .ring import Ring
from .scores import ScoreTile

_TILES = (128, 128), (128, 64), (64, 64)  # Queries and keys. A warpgroup takes 64 of the queries.
_MOST_STAGES = 3
_STARTUP = 3  # What a block costs beside its steps, in steps.


@dataclasses.dataclass(frozen=True)
class _Plan:
    problem: Problem  # Its `tile` is a block's.
    owners: tuple[int, int]  # The bias's first two axes.
    stages: int

    @classmethod
    def of(cls, problem: Problem, bias: jax.Array) -> Self:
        """With the largest tile that the tokens fill, and that leaves room for a ring."""
        # Beside the widest, the registers have no room for dropout or a cap.
        is_plain = not (problem.spec.dropout_rate or problem.spec.soft_cap)
        for rows, columns in _TILES if is_plain else _TILES[1:]:
            room = common.SHARED_BYTES - 1024 - rows * columns * bias.dtype.itemsize
            stages = min(room // (4 * problem.dim * (rows + columns)), _MOST_STAGES)
            if stages > 1 and rows <= problem.real_queries and columns <= problem.real_keys:
                break
        problem = dataclasses.replace(problem, tile=(rows, columns))
        return cls(problem, (bias.shape[0], bias.shape[1]), stages)

    @property
    def warpgroups(self) -> int:
        return self.problem.tile[0] // ROWS

    @property
    def grid(self) -> tuple[int, int, int]:
        """The bias's matrices, and the tiles down and across each."""
        (rows, columns), problem = self.problem.tile, self.problem
        return math.prod(self.owners), problem.queries // rows, problem.keys // columns

    @property
    def terms(self) -> int:
        """How many of the batch's heads share one of those matrices."""
        return self.problem.batch * self.problem.spec.heads // self.grid[0]

    @functools.cached_property
    def steps(self) -> int:
        """The terms of one block. If the tiles would not fill the card, several share one."""

        def cost(steps: int) -> int:
            blocks = math.prod(self.grid) * -(-self.terms // steps)
            return -(-blocks // common.cores()) * (steps + _STARTUP)

        return min(range(self.terms, 0, -1), key=cost)

    @property
    def parts(self) -> int:
        return -(-self.terms // self.steps)


class _Inputs(NamedTuple):
    operands: Sequence[Ref]
    cotangent: Ref
    scores: ScoreInputs  # With queries as rows.


class _Shared(NamedTuple):
    """A block's shared memory."""

    queries: Ref  # (stages, 2, the tile's queries, dim): queries and their cotangents.
    keys: Ref  # (stages, 2, its keys, dim): keys and values.
    bias: Ref | None  # (warpgroups, ROWS, its keys). None if the bias is a vector.
    bias_loaded: Ref  # A barrier for each warpgroup.
    ring: Ring


@dataclasses.dataclass
class _Block:
    plan: _Plan
    inputs: _Inputs
    shared: _Shared

    def __post_init__(self) -> None:
        plan, (matrices, down, across) = self.plan, self.plan.grid
        # Tiles of one head are neighbours, so they find its operands in L2.
        rest, self.across = common.divide(lax.axis_index("block"), across)
        rest, self.down = common.divide(rest, down)
        self.part, matrix = common.divide(rest, matrices)
        self.owner = Head(*common.divide(matrix, plan.owners[1]))
        self.steps = jnp.minimum(plan.terms - self.part * plan.steps, plan.steps)
        self.warpgroup, (rows, columns) = lax.axis_index("warpgroup"), plan.problem.tile
        self.queries = pl.ds(self.down * rows, rows)
        self.own_queries = pl.ds(self.queries.start + self.warpgroup * ROWS, ROWS)
        self.keys = pl.ds(self.across * columns, columns)

    def _head(self, step: Index) -> Head:
        sharing_heads = self.plan.problem.spec.heads // self.plan.owners[1]
        batch, number = common.divide(self.part * self.plan.steps + step, sharing_heads)
        return Head(self.owner.batch + batch, self.owner.number + number)

    def _fetch(self, step: jax.Array) -> None:
        problem, shared, head = self.plan.problem, self.shared, self._head(step)
        slot = shared.ring.wait_until_free(step)
        query, *keys = problem.operand_views(self.inputs.operands, head)
        queries = query, problem.view(self.inputs.cotangent, head)
        for i in 0, 1:
            copy_in(queries[i], self.queries, shared.queries.at[slot, i], shared.ring.full.at[slot])
            copy_in(keys[i], self.keys, shared.keys.at[slot, i], shared.ring.full.at[slot])

    def _load_bias(self) -> Ref | None:
        if self.shared.bias is None:
            return None
        bias, loaded = (x.at[self.warpgroup] for x in (self.shared.bias, self.shared.bias_loaded))
        source = self.owner.of(self.inputs.scores.bias).at[self.own_queries, self.keys]
        plgpu.copy_gmem_to_smem(source, bias, loaded)
        plgpu.barrier_wait(loaded)
        return bias

    def _is_needed(self, head: Head) -> jax.Array:
        """Whether the masks may let this head see any of the tile."""
        if (spans := self.inputs.scores.spans) is None:
            queries = self.queries.start, self.queries.size
            first, count = self.plan.problem.window_span(*queries, of_queries=True)
        else:
            first, count = (head.of(spans)[self.down, i] for i in (0, 1))
        start, end = self.keys.start, self.keys.start + self.keys.size
        return (first * ROWS < end) & (start < (first + count) * ROWS)

    def _score_tile(self, head: Head, bias: Ref | None) -> ScoreTile:
        """Its vectors come straight from global memory, which leaves room for a third stage."""
        scores = self.inputs.scores
        return ScoreTile(
            problem=self.plan.problem,
            inputs=scores,
            head=head,
            shape=(ROWS, self.keys.size),
            row=self.own_queries.start,
            column=self.keys.start,
            rows_are_queries=True,
            per_row={
                name: common.load(head.of(ref).at[self.own_queries], common.PER_ROW)
                for name, ref in scores.per_row.items()
            },
            per_column={
                name: head.of(ref).at[self.keys] for name, ref in scores.per_column.items()
            },
            bias=bias,
        )

    def _term(self, tile: ScoreTile, slot: jax.Array) -> jax.Array:
        rows = pl.ds(self.warpgroup * ROWS, ROWS)
        query, cotangent = (self.shared.queries.at[slot, i, rows] for i in (0, 1))
        if (scale := self.plan.problem.spec.early_scale) != 1:
            query = plgpu.load(query, layout=common.TILE) * scale
        keys = [self.shared.keys.at[slot, i] for i in (0, 1)]
        score_grads = tile.gradients((query, cotangent), keys).of_scores
        assert score_grads is not None
        return score_grads

    def total(self) -> jax.Array:
        """This warpgroup's rows of the tile, in fp32."""
        # No warpgroup is set aside to load: the last one does it between its products.
        is_loader, ahead = self.warpgroup == self.plan.warpgroups - 1, self.plan.stages - 1
        pl.loop(0, jnp.where(is_loader, jnp.minimum(ahead, self.steps), 0))(self._fetch)
        bias, ring = self._load_bias(), self.shared.ring

        def add(step: jax.Array, total: jax.Array) -> jax.Array:
            head = self._head(step)
            is_needed, tile = self._is_needed(head), self._score_tile(head, bias)
            pl.when(is_loader & (step + ahead < self.steps))(lambda: self._fetch(step + ahead))
            slot = ring.wait_until_full(step)
            result = lax.cond(is_needed, lambda: total + self._term(tile, slot), lambda: total)
            ring.release(step)
            return result

        zeros = plgpu.layout_cast(jnp.zeros((ROWS, self.keys.size), jnp.float32), common.TILE)
        total = lax.fori_loop(jnp.int32(0), self.steps, add, zeros)
        pl.when(is_loader)(lambda: ring.drain(self.steps))
        return total


def _kernel(plan: _Plan, inputs: _Inputs, sums: Ref, shared: _Shared) -> None:
    block = _Block(plan, inputs, shared)
    own = block.owner.of(sums.at[block.part])
    own[block.own_queries, block.keys] = block.total().astype(sums.dtype)


def partial_sums(
    problem: Problem,
    operands: Sequence[jax.Array],
    cotangent: jax.Array,
    masks: Masks,
    vectors: dict[str, jax.Array],
) -> jax.Array:
    """The scores' gradient in the bias's dtype, summed to (parts, its batch, its heads, T, S)."""
    assert masks.bias is not None
    plan = _Plan.of(problem, masks.bias)
    problem, stages, (rows, columns) = plan.problem, plan.stages, plan.problem.tile
    spans, _ = problem.spans(masks, (rows, ROWS))  # As in the forward pass, so made only once.
    scores = problem.score_inputs(masks, True, **vectors)._replace(spans=spans)
    biases = plan.warpgroups, ROWS, columns
    shape = plan.parts, *plan.owners, problem.queries, problem.keys
    sums = common.launch(
        functools.partial(_kernel, plan),
        "attention_grad_of_bias",
        inputs=_Inputs(operands, cotangent, scores),
        out_type=jax.ShapeDtypeStruct(shape, masks.bias.dtype),
        scratch=_Shared(
            queries=problem.tiles(stages, 2, rows, problem.dim),
            keys=problem.tiles(stages, 2, columns, problem.dim),
            bias=None if scores.bias is None else common.shared_tiles(biases, scores.bias.dtype),
            bias_loaded=plgpu.Barrier(num_barriers=plan.warpgroups),
            ring=Ring.allocate(stages, writes=4, readers=plan.warpgroups),
        ),
        grid=(plan.parts * math.prod(plan.grid),),
        grid_names=("block",),
        num_threads=plan.warpgroups,
        thread_name="warpgroup",
    )
    return sums[..., : problem.real_queries, : problem.real_keys]
