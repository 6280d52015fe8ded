"""Attention's backward pass with each score computed once, for enough heads to fill the card.

A block takes one head after another, and in each 128 keys at a time. A step is those keys against
a tile of 64 queries. The block's four warpgroups have three jobs:

- Two own 64 of the keys each. They find the scores' gradient, and sum the keys' and the values'.
- One adds the step to the queries' gradient. Between steps, that sum waits in global memory. No
  other warpgroup touches it, so it keeps one order. This one also stores what a learned bias needs.
- One loads.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ...specs import Masks
from ...tile_spans import moving_forward
from .. import common
from ..common import Index, Ref
from .layout import ROWS, Head, Problem, ScoreInputs, copy_in, copy_out
from .ring import Ring
from .scores import ScoreTile

_OWNERS = 2  # Warpgroups that own keys.
_KEYS = _OWNERS * ROWS
_STAGES, _SLOTS = 3, 2  # Of the queries' ring; and of those for keys and for the scores' gradient.
_LEAST_LOAD = 0.7  # The share of the card that the heads must keep busy.


class _Inputs(NamedTuple):
    operands: Sequence[Ref]
    cotangent: Ref
    scores: ScoreInputs  # With keys as rows.
    order: Ref | None  # The batch's rows from the costliest down, so that blocks end together.


class _Outputs(NamedTuple):
    grads: Sequence[Ref]
    parked: Ref  # (blocks, queries, dim): the accumulators of the queries' gradient.
    score_grads: Ref | None  # (batch, heads, keys, queries), for a learned bias.


class _Shared(NamedTuple):
    """A block's shared memory."""

    keys: Ref  # (slots, 2, 128, dim): keys and values.
    queries: Ref  # (stages, 2, ROWS, dim): queries and their cotangents.
    per_query: dict[str, Ref]  # Each (stages, ROWS).
    bias: Ref | None  # (stages, 128, ROWS)
    score_grads: Ref  # (slots, 128, ROWS)
    results: Ref  # (1 + 2 · owners, ROWS, dim), through which the gradients leave.
    arriving: Ref  # (ROWS, dim): a parked accumulator, like `leaving`.
    leaving: Ref
    arrived: Ref  # A barrier.
    key_ring: Ring
    query_ring: Ring
    score_ring: Ring


class _Keys(NamedTuple):
    """128 keys of a head, and the steps that they need."""

    head: Head
    group: jax.Array  # Which 128.
    earlier: jax.Array  # How many such groups this block has had.
    first_tile: Index  # Of queries.
    first_step: jax.Array  # Counted from the block's start, like `end_step`.
    end_step: jax.Array

    @property
    def row(self) -> jax.Array:
        return self.group * _KEYS

    def query_at(self, step: jax.Array) -> jax.Array:
        """A step's first query. Odd groups go backwards, to start with what is still in L2."""
        onward = jnp.where(self.group & 1 == 0, step - self.first_step, self.end_step - 1 - step)
        return (self.first_tile + onward) * ROWS

    def each_step(self, body: Callable[[jax.Array, jax.Array], None]) -> None:
        """Calls `body(step, first query)`."""
        pl.loop(self.first_step, self.end_step)(lambda step: body(step, self.query_at(step)))


def fits(problem: Problem, masks: Masks) -> bool:
    # Shared memory has no room for a bias in fp32, nor for the scores' gradient before a cap.
    if masks.bias is not None and (masks.bias.dtype.itemsize > 2 or problem.spec.soft_cap):
        return False
    heads, cores = problem.batch * problem.spec.heads, common.cores()
    load = heads / (-(-heads // cores) * cores)
    return problem.dim <= 64 and problem.keys % _KEYS == 0 and load >= _LEAST_LOAD


def _store(
    values: Sequence[jax.Array], buffers: Sequence[Ref], places: Sequence[Ref], tokens: pl.Slice
) -> None:
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
    for value, buffer in zip(values, buffers, strict=True):
        buffer[...] = value.astype(buffer.dtype)
    plgpu.commit_smem()
    for buffer, place in zip(buffers, places, strict=True):
        copy_out(buffer, place, tokens)


@dataclasses.dataclass
class _Block:
    problem: Problem
    inputs: _Inputs
    outputs: _Outputs
    shared: _Shared

    def _span(self, head: Head, group: jax.Array) -> tuple[Index, Index]:
        """The first tile of queries that a group of keys needs, and how many."""
        if (spans := self.inputs.scores.spans) is None:
            return self.problem.window_span(group * _KEYS, _KEYS, of_queries=False)
        span = head.of(spans).at[group]
        return span[0], span[1]

    def walk(self, for_keys: Callable[[_Keys], None]) -> tuple[jax.Array, jax.Array]:
        """Every warpgroup goes this way. It returns how many groups and steps there were."""
        problem, block, blocks = self.problem, lax.axis_index("block"), self.outputs.parked.shape[0]
        groups, heads = problem.keys // _KEYS, problem.spec.heads
        turns = common.divide(problem.batch * heads - block + blocks - 1, blocks)[0]

        def take_head(turn: jax.Array, step: jax.Array) -> jax.Array:
            head = problem.head(block + turn * blocks)
            if (order := self.inputs.order) is not None:
                head = head._replace(batch=order[head.batch])

            def take_keys(group: jax.Array, step: jax.Array) -> jax.Array:
                first, steps = self._span(head, group)
                for_keys(_Keys(head, group, turn * groups + group, first, step, step + steps))
                return step + steps

            return lax.fori_loop(0, groups, take_keys, step)

        return turns * groups, lax.fori_loop(0, turns, take_head, jnp.int32(0))

    def load(self) -> None:
        problem, inputs, shared = self.problem, self.inputs, self.shared

        def for_keys(keys: _Keys) -> None:
            query, key, value = problem.operand_views(inputs.operands, keys.head)
            own, slot = pl.ds(keys.row, _KEYS), shared.key_ring.wait_until_free(keys.earlier)
            for i, source in enumerate((key, value)):
                copy_in(source, own, shared.keys.at[slot, i], shared.key_ring.full.at[slot])

            @keys.each_step
            def _(step: jax.Array, column: jax.Array) -> None:
                slot = shared.query_ring.wait_until_free(step)
                tokens, full = pl.ds(column, ROWS), shared.query_ring.full.at[slot]
                for i, source in enumerate((query, problem.view(inputs.cotangent, keys.head))):
                    copy_in(source, tokens, shared.queries.at[slot, i], full)
                for name, source in inputs.scores.per_column.items():
                    buffer = shared.per_query[name].at[slot]
                    plgpu.copy_gmem_to_smem(keys.head.of(source).at[tokens], buffer, full)
                if shared.bias is not None:
                    bias = keys.head.of(inputs.scores.bias).at[own, tokens]
                    plgpu.copy_gmem_to_smem(bias, shared.bias.at[slot], full)

        groups, steps = self.walk(for_keys)
        shared.key_ring.drain(groups)
        shared.query_ring.drain(steps)

    def _sum_for_keys(self, keys: _Keys, key_grad: Ref, value_grad: Ref) -> None:
        problem, spec, shared = self.problem, self.problem.spec, self.shared
        owner, masks = lax.axis_index("warpgroup"), self.inputs.scores
        own, tokens = pl.ds(owner * ROWS, ROWS), pl.ds(keys.row + owner * ROWS, ROWS)
        per_key = {
            name: common.load(keys.head.of(ref).at[tokens], common.PER_ROW)
            for name, ref in masks.per_row.items()
        }
        key_slot = shared.key_ring.wait_until_full(keys.earlier)
        key, value = (shared.keys.at[key_slot, i, own] for i in (0, 1))

        @keys.each_step
        def _(step: jax.Array, column: jax.Array) -> None:
            scaled_key = key
            if spec.early_scale != 1:
                # In registers, since the queries' gradient needs the key as it is. And on every
                # step, since ptxas 13.0 can overwrite an operand that is held there across a loop.
                scaled_key = plgpu.load(key, layout=common.TILE) * spec.early_scale
            slot = shared.query_ring.wait_until_full(step)
            query, cotangent = (shared.queries.at[slot, i] for i in (0, 1))
            tile = ScoreTile(
                problem=problem,
                inputs=masks,
                head=keys.head,
                shape=(ROWS, ROWS),
                row=tokens.start,
                column=column,
                rows_are_queries=False,
                per_row=per_key,
                per_column={name: ref.at[slot] for name, ref in shared.per_query.items()},
                bias=None if shared.bias is None else shared.bias.at[slot, own],
            )
            score_grads, weights, _ = tile.gradients((scaled_key, value), (query, cotangent))
            plgpu.wgmma(key_grad, score_grads, query)
            plgpu.wgmma(value_grad, weights, cotangent)
            score_slot = shared.score_ring.wait_until_free(step)
            shared.score_grads[score_slot, own] = score_grads
            plgpu.commit_smem()
            plgpu.barrier_arrive(shared.score_ring.full.at[score_slot])
            plgpu.wgmma_wait(0)
            shared.query_ring.release(step)

        shared.key_ring.release(keys.earlier)
        grads = key_grad[...].astype(jnp.float32) * spec.scale, value_grad[...]
        places = problem.grad_views(self.outputs.grads, keys.head)[1:]
        if shared.bias is None:
            _store(grads, [shared.results.at[1 + 2 * owner + i] for i in (0, 1)], places, tokens)
        else:  # It has taken the room of each owner's second buffer.
            for grad, place in zip(grads, places, strict=True):
                _store([grad], [shared.results.at[1 + owner]], [place], tokens)

    def own_keys(self) -> None:
        dtype = self.problem.spec.backward.sum_dtype
        totals = [plgpu.ACC((ROWS, self.problem.dim), dtype)] * 2
        _, steps = self.walk(
            lambda keys: pl.run_scoped(functools.partial(self._sum_for_keys, keys), *totals)
        )
        self.shared.score_ring.drain(steps)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def _sum_for_queries(self, keys: _Keys) -> None:
        problem, shared, head = self.problem, self.shared, keys.head
        parked, groups = self.outputs.parked.at[lax.axis_index("block")], problem.keys // _KEYS
        # Spans only move forward. So the queries before `begun` have a sum from earlier keys, and
        # those before `ended` get nothing from later ones. A step then does this with their sum:
        #
        #                    before `ended`     from there on
        #   before `begun`   fetch, finish      fetch and park, or in fp32 add in memory
        #   from there on    finish             park
        before, after = jnp.maximum(keys.group - 1, 0), jnp.minimum(keys.group + 1, groups - 1)
        begun = jnp.where(keys.group > 0, sum(self._span(head, before)) * ROWS, 0)
        ended = jnp.where(keys.group < after, self._span(head, after)[0] * ROWS, problem.queries)
        # The copy engine can add, but not as an fp16 accumulator does.
        adds_in_memory = parked.dtype == jnp.float32
        fetched = jnp.minimum(begun, ended) if adds_in_memory else begun

        def fetch(step: jax.Array) -> None:
            @pl.when((step < keys.end_step) & (keys.query_at(step) < fetched))
            def _() -> None:
                source = parked.at[pl.ds(keys.query_at(step), ROWS)]
                plgpu.copy_gmem_to_smem(source, shared.arriving, shared.arrived)

        plgpu.wait_smem_to_gmem(0)  # What the last keys parked must have landed.
        fetch(keys.first_step)
        key = shared.keys.at[shared.key_ring.wait_until_full(keys.earlier), 0]

        def take() -> jax.Array:
            plgpu.barrier_wait(shared.arrived)
            so_far = plgpu.load(shared.arriving, layout=common.TILE)
            plgpu.commit_smem()  # Every thread has read it.
            return so_far

        @keys.each_step
        def _(step: jax.Array, row: jax.Array) -> None:
            tokens, shape, dtype = pl.ds(row, ROWS), shared.leaving.shape, parked.dtype

            def add(total: Ref) -> jax.Array:
                zeros = plgpu.layout_cast(jnp.zeros(shape, dtype), common.TILE)
                total[...] = lax.cond(row < fetched, take, lambda: zeros)
                fetch(step + 1)
                score_grads = shared.score_grads.at[shared.score_ring.wait_until_full(step)]
                if (for_bias := self.outputs.score_grads) is not None:
                    place = head.of(for_bias).at[pl.ds(keys.row, _KEYS), tokens]
                    plgpu.copy_smem_to_gmem(score_grads, place)
                plgpu.wgmma(total, common.transposed(score_grads), key)
                return total[...]

            total = pl.run_scoped(add, plgpu.ACC(shape, dtype))
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            shared.score_ring.release(step)

            @pl.when(row < ended)
            def _finish() -> None:
                grad = total.astype(jnp.float32) * problem.spec.scale
                place = problem.grad_views(self.outputs.grads, head)[0]
                _store([grad], [shared.results.at[0]], [place], tokens)

            @pl.when(row >= ended)
            def _park() -> None:
                shared.leaving[...] = total
                plgpu.commit_smem()
                copy = functools.partial(plgpu.copy_smem_to_gmem, shared.leaving, parked.at[tokens])
                if adds_in_memory:
                    lax.cond(row < begun, lambda: copy(reduction_op="add"), copy)
                else:
                    copy()

        shared.key_ring.release(keys.earlier)

    def own_queries(self) -> None:
        self.walk(self._sum_for_queries)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _kernel(problem: Problem, inputs: _Inputs, outputs: _Outputs, shared: _Shared) -> None:
    block, warpgroup = _Block(problem, inputs, outputs, shared), lax.axis_index("warpgroup")
    # Registers for each thread. With a bias the loader has more addresses to keep.
    owners, adder, loader = (200, 80, 32) if inputs.scores.streamed_copies <= 6 else (192, 88, 40)

    @pl.when(warpgroup < _OWNERS)
    def _owners() -> None:
        plgpu.set_max_registers(owners, action="increase")
        block.own_keys()

    @pl.when(warpgroup == _OWNERS)
    def _queries() -> None:
        plgpu.set_max_registers(adder, action="decrease")
        block.own_queries()

    @pl.when(warpgroup == _OWNERS + 1)
    def _loader() -> None:
        plgpu.set_max_registers(loader, action="decrease")
        block.load()


def backward(
    problem: Problem,
    operands: Sequence[jax.Array],
    cotangent: jax.Array,
    masks: Masks,
    vectors: dict[str, jax.Array],
) -> tuple[list[jax.Array], jax.Array | None]:
    """Arrays of `problem.grad_types`, and one of its `score_grad_type`."""
    blocks, dim = min(problem.batch * problem.spec.heads, common.cores()), problem.dim
    dtype = problem.spec.backward.sum_dtype
    parked = jax.ShapeDtypeStruct((blocks, problem.queries, dim), dtype)
    accumulator = common.shared_tiles((ROWS, dim), dtype, min(dim * dtype.itemsize, 128))
    _, spans = problem.spans(masks, (ROWS, _KEYS))
    order = None
    if spans is not None:
        spans = moving_forward(spans, problem.queries // ROWS)
        if len(spans) > 1:
            order = jnp.argsort(-spans[..., 1].sum(axis=(1, 2))).astype(jnp.int32)
    by_key = problem.score_inputs(masks, False, **vectors)._replace(spans=spans)
    vectors, bias = by_key.per_column, by_key.bias
    stages, results = (_STAGES, 2 * _OWNERS) if bias is None else (_STAGES - 1, _OWNERS)
    outputs = common.launch(
        functools.partial(_kernel, problem),
        "attention_grad_one_pass",
        inputs=_Inputs(operands, cotangent, by_key, order),
        out_type=_Outputs(problem.grad_types(operands), parked, problem.score_grad_type),
        scratch=_Shared(
            keys=problem.tiles(_SLOTS, 2, _KEYS, dim),
            queries=problem.tiles(stages, 2, ROWS, dim),
            per_query={name: plgpu.SMEM((stages, ROWS), x.dtype) for name, x in vectors.items()},
            bias=None if bias is None else common.shared_tiles((stages, _KEYS, ROWS), bias.dtype),
            score_grads=problem.tiles(_SLOTS, _KEYS, ROWS),
            results=problem.tiles(1 + results, ROWS, dim),
            arriving=accumulator,
            leaving=accumulator,
            arrived=plgpu.Barrier(),
            key_ring=Ring.allocate(_SLOTS, writes=2, readers=_OWNERS + 1),
            query_ring=Ring.allocate(stages, writes=by_key.streamed_copies, readers=_OWNERS),
            score_ring=Ring.allocate(_SLOTS, writes=_OWNERS, readers=1),
        ),
        grid=(blocks,),
        grid_names=("block",),
        num_threads=_OWNERS + 2,
        thread_name="warpgroup",
    )
    return outputs.grads, outputs.score_grads
