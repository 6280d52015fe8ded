"""Attention's backward pass for any call. It computes each score twice, and stores none."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ...specs import Masks
from .. import common
from ..common import Ref
from .layout import ROWS, Problem, ScoreInputs
from .scores import Gradients, ScoreTile
from .tiles import Shared, Stage, TileLoop, Tuning, shared_memory


class _Inputs(NamedTuple):
    operands: Sequence[Ref]
    cotangent: Ref
    by_query: ScoreInputs
    by_key: ScoreInputs


class _Outputs(NamedTuple):
    grads: Sequence[Ref]
    score_grads: Ref | None


def _tuning(problem: Problem) -> Tuning:
    """As many lone warpgroups as a multiprocessor holds, since each mostly waits.

    They share a block, because only its size holds the compiler to the 168 registers that three can
    have. Left free it takes a few more, and then two blocks of one fit.
    """
    return Tuning(warpgroups=1, stages=2, teams=3 if problem.dim <= 64 else 2)


def gradient_pass(
    loop: TileLoop,
    operands: Sequence[Ref],
    cotangent: Ref,
    grads: Sequence[Ref],
    sums: Sequence[int],
    keep: Callable[[ScoreTile, Gradients], None] = lambda tile, factors: None,
) -> None:
    """Writes gradients of the loop's resident tokens.

    Args:
        operands, cotangent, grads: whole arrays, as `Problem` views them.
        sums: which to make: 0 for the queries' or the keys', and 1 for the values'.
        keep: may store each tile's factors, while the tensor cores work on them.
    """
    problem, spec = loop.problem, loop.problem.spec
    products = range(2 if 0 in sums else 1)  # The values need only the weights.
    query, key, value = problem.operand_views(operands, loop.head)
    query_grad, *key_grads = problem.grad_views(grads, loop.head)
    queries, keys = [query, problem.view(cotangent, loop.head)], [key, value]
    resident, streamed, places = (
        (queries, keys, [query_grad]) if loop.rows_are_queries else (keys, queries, key_grads)
    )

    def visit(totals: Sequence[Ref], stage: Stage, _: None) -> None:
        sides = ([own.at[i] for i in products] for own in (stage.resident, stage.streamed))
        factors = stage.scores.gradients(*sides)
        for i, total in zip(sums, totals, strict=True):
            plgpu.wgmma(total, factors[i], stage.streamed.at[i])
        keep(stage.scores, factors)
        plgpu.wgmma_wait(0)

    def accumulate(*totals: Ref) -> None:
        loop.run(resident, streamed, functools.partial(visit, totals), None)
        results = [
            total[...] if i else total[...].astype(jnp.float32) * spec.scale
            for i, total in zip(sums, totals, strict=True)
        ]
        loop.store(results, [places[i] for i in sums])

    total = plgpu.ACC((ROWS, problem.dim), spec.backward.sum_dtype)
    pl.run_scoped(accumulate, *[total] * len(sums))


def _kernel(
    problem: Problem,
    tuning: Tuning,
    inputs: _Inputs,
    outputs: _Outputs,
    shared: Shared,
) -> None:
    """A block keeps its multiprocessor, and the card's warpgroups are dealt tokens, 64 a turn.

    A turn is one pass for those tokens as queries and one as keys, so no gradient needs atomic
    sums. Under a causal mask one pass is as much shorter as the other is longer.
    """
    blocks_per_head = max(problem.queries, problem.keys) // ROWS
    total = problem.batch * problem.spec.heads * blocks_per_head
    # With a common factor, a warpgroup would get the same part of every head, cheap or costly.
    counts = range(tuning.teams * common.cores(), 0, -1)
    workers = next(count for count in counts if math.gcd(count, blocks_per_head) == 1)
    worker = lax.axis_index("warpgroup") * common.cores() + lax.axis_index("block")
    turns = common.divide(total - worker + workers - 1, workers)[0]

    @pl.loop(0, jnp.where(worker < workers, turns, 0))
    def _turn(turn: jax.Array) -> None:
        # Blocks of one head are neighbours, so they find its tiles in L2.
        index, block = common.divide(worker + turn * workers, blocks_per_head)
        head = problem.head(index)
        arrays = inputs.operands, inputs.cotangent, outputs.grads
        loop = functools.partial(TileLoop, problem, tuning, shared, head=head, block=block)

        def keep_for_bias(tile: ScoreTile, factors: Gradients) -> None:
            if outputs.score_grads is not None:
                place = pl.ds(tile.row, ROWS), pl.ds(tile.column, ROWS)
                head.of(outputs.score_grads)[place] = factors.of_scores

        @pl.when(block < problem.queries // ROWS)
        def _queries() -> None:
            gradient_pass(loop(inputs.by_query, rows_are_queries=True), *arrays, [0])

        @pl.when(block < problem.keys // ROWS)
        def _keys() -> None:
            own = loop(inputs.by_key, rows_are_queries=False)
            if problem.has_room_for_two_sums():
                gradient_pass(own, *arrays, [0, 1], keep_for_bias)
            else:
                gradient_pass(own, *arrays, [0], keep_for_bias)
                gradient_pass(own, *arrays, [1])


def backward(
    problem: Problem,
    operands: Sequence[jax.Array],
    cotangent: jax.Array,
    masks: Masks,
    vectors: dict[str, jax.Array],
) -> tuple[list[jax.Array], jax.Array | None]:
    """Arrays of `problem.grad_types`, and one of its `score_grad_type`."""
    query_spans, key_spans = problem.spans(masks, (ROWS, ROWS))
    by_query = problem.score_inputs(masks, True, **vectors)._replace(spans=query_spans)
    by_key = problem.score_inputs(masks, False, **vectors)._replace(spans=key_spans)
    tuning = _tuning(problem).fitted(problem, by_key.bias, residents=2)
    return common.launch(
        functools.partial(_kernel, problem, tuning),
        "attention_grad",
        inputs=_Inputs(operands, cotangent, by_query, by_key),
        out_type=_Outputs(problem.grad_types(operands), problem.score_grad_type),
        scratch=shared_memory(problem, tuning, by_query, by_key),
        **tuning.mesh(common.cores()),
    )
