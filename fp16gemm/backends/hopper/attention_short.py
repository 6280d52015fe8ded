"""Attention's backward pass for sequences so short that a whole head fits in shared memory.

The general kernel computes each score twice, and needs a pass over the output first. Here a block
takes one head after another, and loads the next while it works. Each warpgroup owns 64 tokens: it
finds their rows of the scores' gradient, and then takes their columns from shared memory.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from .. import dropout
from ..card import card_for
from . import mosaic
from .attention_tiles import ROWS, Problem, Stage, Tuning, Walk, where

_SLOTS = 2
_QUERY, _KEY, _VALUE, _COTANGENT = range(4)


def _blocks_per_core(problem: Problem) -> int:
    length = problem.queries
    tile_bytes = 2 * length * (_SLOTS * 4 * problem.dim + 2 * length)
    return mosaic.SHARED_BYTES // (tile_bytes + 8192)


def fits(problem: Problem) -> bool:
    return problem.queries == problem.keys <= 2 * ROWS and _blocks_per_core(problem) > 0


@dataclasses.dataclass
class _Head:
    """One warpgroup's share of one head, whose tiles lie in `slot`."""

    walk: Walk
    slot: Any

    def tile(self, index: int) -> Any:
        return self.walk.shared["tiles"].at[self.slot, index]

    def views(self, refs: Any) -> list[Any]:
        walk = self.walk
        return [ref.at[walk.tokens] for ref in walk.problem.heads_of(refs, walk.batch, walk.head)]

    def fetch(self, operands: Any) -> None:
        walk, full = self.walk, self.walk.full.at[self.slot]
        for index, source in enumerate(self.views(operands)):
            plgpu.copy_gmem_to_smem(source, self.tile(index).at[walk.tokens], full)
        for side, vectors in ("row_vectors", walk.row_vectors), ("vectors", walk.column_vectors):
            for name, source in vectors.items():
                buffer = walk.shared[side][name].at[self.slot, walk.tokens]
                plgpu.copy_gmem_to_smem(walk.of_head(source).at[walk.tokens], buffer, full)

    def share_rows(self, scores: Any, weight_grads: Any) -> None:
        """Writes these queries' weights, and their scores' gradient, to shared memory."""
        walk, shared, problem = self.walk, self.walk.shared, self.walk.problem
        op, query = problem.op, self.tile(_QUERY).at[walk.tokens]
        if op.early_scale != 1:
            query = plgpu.load(query, layout=mosaic.TILE) * op.early_scale
        plgpu.wgmma(scores, query, mosaic.transposed(self.tile(_KEY)))
        cotangent = self.tile(_COTANGENT).at[walk.tokens]
        plgpu.wgmma(weight_grads, cotangent, mosaic.transposed(self.tile(_VALUE)))
        rows = {
            name: mosaic.load(ref.at[self.slot, walk.tokens], mosaic.PER_ROW)
            for name, ref in shared["row_vectors"].items()
        }
        # Dropout's gain moves into the weights, which saves a multiplication.
        gain = dropout.gain(op.dropout_rate)
        rows["log_total"] -= math.log2(gain)
        stage = Stage(walk, self.slot, 0, rows)
        log_total, kept = stage.per_query("log_total"), stage.kept()
        exponents = scores[...].astype(jnp.float32) * problem.log2_scale - log_total
        weights = where(stage.allowed(), jnp.exp2(exponents))
        mixing = where(kept, weights)
        terms = mixing * weight_grads[...].astype(jnp.float32)
        if op.rows_may_be_empty:
            mixing = where(kept, problem.evenly_if_empty(weights, log_total))
        shared["weights"][walk.tokens] = mixing.astype(problem.dtype)
        mean_grad = mosaic.spread(terms.sum(axis=1) * (1 / gain), 0, walk.shape)
        shared["score_grads"][walk.tokens] = (terms - weights * mean_grad).astype(problem.dtype)
        plgpu.commit_smem()
        plgpu.barrier_arrive(shared["written"])

    def gradients(self, query_grad: Any, key_grad: Any, value_grad: Any) -> list[jax.Array]:
        shared, own, scale = self.walk.shared, self.walk.tokens, self.walk.problem.op.scale
        score_grads, weights = shared["score_grads"], shared["weights"]
        plgpu.wgmma(query_grad, score_grads.at[own], self.tile(_KEY))
        plgpu.barrier_wait(shared["written"])
        plgpu.wgmma(key_grad, mosaic.transposed(score_grads.at[:, own]), self.tile(_QUERY))
        plgpu.wgmma(value_grad, mosaic.transposed(weights.at[:, own]), self.tile(_COTANGENT))
        scaled = [grad[...].astype(jnp.float32) * scale for grad in (query_grad, key_grad)]
        return [*scaled, value_grad[...]]

    def store(self, grads: list[jax.Array], outputs: Any) -> None:
        """Sends the gradients out through the tiles, once no warpgroup reads those any more."""
        walk = self.walk
        plgpu.barrier_arrive(walk.shared["read"])
        plgpu.barrier_wait(walk.shared["read"])
        for index, grad in enumerate(grads):
            self.tile(index)[walk.tokens] = grad.astype(walk.problem.dtype)
        plgpu.commit_smem()
        for index, destination in enumerate(self.views(outputs)):
            plgpu.copy_smem_to_gmem(self.tile(index).at[walk.tokens], destination)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _kernel(problem: Problem, blocks: int, inputs: Any, outputs: Any, shared: Any) -> None:
    operands, cotangent, *masks = inputs
    op, block = problem.op, lax.axis_index("block")
    tuning = Tuning(problem.queries // ROWS, problem.keys, _SLOTS)
    turns = mosaic.divide(problem.batch * op.heads - block + blocks - 1, blocks)[0]
    score_dtype, dtype = map(mosaic.accumulator_dtype, (op.forward, op.backward))

    def head_at(turn: jax.Array) -> _Head:
        batch, head = mosaic.divide(block + turn * blocks, op.heads)
        walk = Walk(problem, tuning, shared, shared["full"], batch, head, 0, True, *masks)
        return _Head(walk, lax.rem(turn, _SLOTS))

    def fetch(turn: jax.Array) -> None:
        pl.when(turn < turns)(lambda: head_at(turn).fetch([*operands, cotangent]))

    pl.loop(0, _SLOTS)(fetch)

    @pl.loop(0, turns)
    def _head(turn: jax.Array) -> None:
        head = head_at(turn)
        plgpu.barrier_wait(shared["full"].at[head.slot])
        square = head.walk.shape
        pl.run_scoped(head.share_rows, plgpu.ACC(square, score_dtype), plgpu.ACC(square, dtype))
        grads = pl.run_scoped(head.gradients, *[plgpu.ACC((ROWS, problem.dim), dtype)] * 3)
        head.store(grads, outputs)
        fetch(turn + _SLOTS)


def backward(
    problem: Problem,
    operands: list[jax.Array],
    cotangent: jax.Array,
    per_query: dict[str, jax.Array],
    per_key: dict[str, jax.Array],
    mask: jax.Array | None,
) -> list[jax.Array]:
    """The operands' gradients. `per_query` includes the forward pass's `log_total`."""
    length, groups = problem.queries, problem.queries // ROWS
    room = _blocks_per_core(problem) * card_for("cuda").cores
    blocks = min(problem.batch * problem.op.heads, room)

    def slots(vectors: dict[str, jax.Array]) -> dict[str, Any]:
        return {name: plgpu.SMEM((_SLOTS, length), x.dtype) for name, x in vectors.items()}

    copies = groups * (4 + len(per_query) + len(per_key))
    return mosaic.launch(
        functools.partial(_kernel, problem, blocks),
        "attention_grad_short",
        (operands, cotangent, per_query, per_key, mask),
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands],
        {
            "tiles": problem.tiles(_SLOTS, 4, length, problem.dim),
            "weights": problem.tiles(length, length),
            "score_grads": problem.tiles(length, length),
            "row_vectors": slots(per_query),
            "vectors": slots(per_key),
            "full": plgpu.Barrier(num_arrivals=copies, num_barriers=_SLOTS),
            "written": plgpu.Barrier(num_arrivals=groups),
            "read": plgpu.Barrier(num_arrivals=groups),
        },
        grid=(blocks,),
        grid_names=("block",),
        num_threads=groups,
        thread_name="warpgroup",
    )
