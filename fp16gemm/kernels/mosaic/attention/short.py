"""Attention's backward pass for sequences so short that a whole head fits in shared memory.

The general kernel computes each score twice, and needs a pass over the output first. Here a block
takes one head after another, and loads the next while it works. Each warpgroup owns 64 tokens: it
finds their rows of the scores' gradient, and then takes their columns from shared memory.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ....numerics import dropout
from ...specs import Masks
from .. import common
from ..common import Ref
from .layout import ROWS, Head, Problem, ScoreInputs, copy_in, copy_out
from .scores import ScoreTile, where

_SLOTS = 2  # Heads in shared memory: one at work, and one arriving.
_QUERY, _KEY, _VALUE, _COTANGENT = range(4)


class _Inputs(NamedTuple):
    operands: Sequence[Ref]
    cotangent: Ref
    scores: ScoreInputs


class _Shared(NamedTuple):
    """A block's shared memory."""

    tiles: Ref  # (slots, 4, length, dim): the query, key, value and cotangent.
    weights: Ref  # (length, length), like `score_grads`.
    score_grads: Ref
    per_query: dict[str, Ref]  # Each (slots, length), as in `per_key`.
    per_key: dict[str, Ref]
    full: Ref  # For each slot, a barrier that its head has arrived.
    written: Ref  # One that all warpgroups have written their rows of the two squares.
    read: Ref  # And one that all have finished their products.


def _blocks_per_core(problem: Problem) -> int:
    length = problem.queries
    tile_bytes = 2 * length * (_SLOTS * 4 * problem.dim + 2 * length)
    return common.SHARED_BYTES // (tile_bytes + 8192)


def fits(problem: Problem, masks: Masks) -> bool:
    is_short = problem.queries == problem.keys <= 2 * ROWS and problem.dim <= 128
    return is_short and masks.bias is None and _blocks_per_core(problem) > 0


@dataclasses.dataclass
class _HeadShare:
    """One warpgroup's share of one head, whose tiles lie in `slot`."""

    problem: Problem
    inputs: _Inputs
    shared: _Shared
    head: Head
    slot: jax.Array

    def __post_init__(self) -> None:
        self.row = lax.axis_index("warpgroup") * ROWS
        self.tokens = pl.ds(self.row, ROWS)

    def tile(self, index: int) -> Ref:
        return self.shared.tiles.at[self.slot, index]

    def fetch(self) -> None:
        problem, inputs, shared, own = self.problem, self.inputs, self.shared, self.tokens
        full = shared.full.at[self.slot]
        operands = problem.operand_views(inputs.operands, self.head)
        for index, source in enumerate([*operands, problem.view(inputs.cotangent, self.head)]):
            copy_in(source, own, self.tile(index).at[own], full)
        for sources, buffers in (
            (inputs.scores.per_row, shared.per_query),
            (inputs.scores.per_column, shared.per_key),
        ):
            for name, source in sources.items():
                buffer = buffers[name].at[self.slot, own]
                plgpu.copy_gmem_to_smem(self.head.of(source).at[own], buffer, full)

    def _score_tile(self) -> ScoreTile:
        return ScoreTile(
            problem=self.problem,
            inputs=self.inputs.scores,
            head=self.head,
            shape=(ROWS, self.problem.keys),
            row=self.row,
            column=0,
            rows_are_queries=True,
            per_row={
                name: common.load(ref.at[self.slot, self.tokens], common.PER_ROW)
                for name, ref in self.shared.per_query.items()
            },
            per_column={name: ref.at[self.slot] for name, ref in self.shared.per_key.items()},
        )

    def share_rows(self, scores: Ref, weight_grads: Ref) -> None:
        """Writes these queries' weights, and their scores' gradient, to shared memory."""
        problem, spec, shared, own = self.problem, self.problem.spec, self.shared, self.tokens
        query, cotangent = self.tile(_QUERY).at[own], self.tile(_COTANGENT).at[own]
        if (
            spec.early_scale != 1
        ):  # In registers, since the keys' gradient needs the query as it is.
            query = plgpu.load(query, layout=common.TILE) * spec.early_scale
        plgpu.wgmma(scores, query, common.transposed(self.tile(_KEY)))
        plgpu.wgmma(weight_grads, cotangent, common.transposed(self.tile(_VALUE)))

        # Dropout's gain moves into the weights, which saves a multiplication.
        tile, gain = self._score_tile(), dropout.gain(spec.dropout_rate)
        tile.per_row["log_total"] -= math.log2(gain)
        kept = tile.kept()
        capped = tile.capped(scores[...].astype(jnp.float32))
        weights = tile.hide(tile.weights(capped), 0.0, 0.0, branches=False)
        kept_weights = where(kept, weights)
        terms = kept_weights * weight_grads[...].astype(jnp.float32)
        if spec.rows_may_be_empty:
            kept_weights = where(kept, tile.uniform_where_empty(weights))
        shared.weights[own] = kept_weights.astype(problem.dtype)

        # The softmax's gradient. Whole rows are at hand, so their mean needs no earlier pass.
        mean_grad = common.spread(terms.sum(axis=1) * (1 / gain), 0, tile.shape)
        shared.score_grads[own] = tile.through_cap(terms - weights * mean_grad, capped).astype(
            problem.dtype
        )
        plgpu.commit_smem()
        plgpu.barrier_arrive(shared.written)

    def gradients(self, query_grad: Ref, key_grad: Ref, value_grad: Ref) -> list[jax.Array]:
        shared, own, scale = self.shared, self.tokens, self.problem.spec.scale
        # The first product needs only this warpgroup's rows, so it runs while the other catches up.
        plgpu.wgmma(query_grad, shared.score_grads.at[own], self.tile(_KEY))
        plgpu.barrier_wait(shared.written)
        plgpu.wgmma(key_grad, common.transposed(shared.score_grads.at[:, own]), self.tile(_QUERY))
        plgpu.wgmma(value_grad, common.transposed(shared.weights.at[:, own]), self.tile(_COTANGENT))
        scaled = [grad[...].astype(jnp.float32) * scale for grad in (query_grad, key_grad)]
        return [*scaled, value_grad[...]]

    def store(self, grads: Sequence[jax.Array], outputs: Sequence[Ref]) -> None:
        """Sends the gradients out through the tiles, once no warpgroup reads those any more."""
        own = self.tokens
        plgpu.barrier_arrive(self.shared.read)
        plgpu.barrier_wait(self.shared.read)
        for index, grad in enumerate(grads):
            self.tile(index)[own] = grad.astype(self.problem.dtype)
        plgpu.commit_smem()
        for index, destination in enumerate(self.problem.grad_views(outputs, self.head)):
            copy_out(self.tile(index).at[own], destination, own)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _kernel(
    problem: Problem, blocks: int, inputs: _Inputs, outputs: Sequence[Ref], shared: _Shared
) -> None:
    spec, block = problem.spec, lax.axis_index("block")
    turns = common.divide(problem.batch * spec.heads - block + blocks - 1, blocks)[0]
    score_dtype, dtype = spec.forward.sum_dtype, spec.backward.sum_dtype

    def share_at(turn: jax.Array) -> _HeadShare:
        head = Head(*common.divide(block + turn * blocks, spec.heads))
        return _HeadShare(problem, inputs, shared, head, slot=lax.rem(turn, _SLOTS))

    def fetch(turn: jax.Array) -> None:
        pl.when(turn < turns)(lambda: share_at(turn).fetch())

    pl.loop(0, _SLOTS)(fetch)

    @pl.loop(0, turns)
    def _head(turn: jax.Array) -> None:
        share, rows = share_at(turn), (ROWS, problem.keys)
        plgpu.barrier_wait(shared.full.at[share.slot])
        pl.run_scoped(share.share_rows, plgpu.ACC(rows, score_dtype), plgpu.ACC(rows, dtype))
        grads = pl.run_scoped(share.gradients, *[plgpu.ACC((ROWS, problem.dim), dtype)] * 3)
        share.store(grads, outputs)
        fetch(turn + _SLOTS)


def backward(
    problem: Problem, operands: Sequence[jax.Array], cotangent: jax.Array, scores: ScoreInputs
) -> list[jax.Array]:
    """Arrays of `problem.grad_types`. `scores.per_row` includes the forward pass's statistics."""
    length, groups = problem.queries, problem.queries // ROWS
    room = _blocks_per_core(problem) * common.cores()
    blocks = min(problem.batch * problem.spec.heads, room)

    def slots(vectors: dict[str, jax.Array]) -> dict[str, common.Allocation]:
        return {name: plgpu.SMEM((_SLOTS, length), x.dtype) for name, x in vectors.items()}

    copies = groups * (4 + len(scores.per_row) + len(scores.per_column))
    return common.launch(
        functools.partial(_kernel, problem, blocks),
        "attention_grad_short",
        inputs=_Inputs(operands, cotangent, scores),
        out_type=problem.grad_types(operands),
        scratch=_Shared(
            tiles=problem.tiles(_SLOTS, 4, length, problem.dim),
            weights=problem.tiles(length, length),
            score_grads=problem.tiles(length, length),
            per_query=slots(scores.per_row),
            per_key=slots(scores.per_column),
            full=plgpu.Barrier(num_arrivals=copies, num_barriers=_SLOTS),
            written=plgpu.Barrier(num_arrivals=groups),
            read=plgpu.Barrier(num_arrivals=groups),
        ),
        grid=(blocks,),
        grid_names=("block",),
        num_threads=groups,
        thread_name="warpgroup",
    )
