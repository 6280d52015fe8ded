"""Fused attention, forward and backward, with the accumulator that the mode names."""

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
from ....numerics.shapes import pad_to
from ...specs import AttentionInputs, AttentionSpec, Masks
from ...tile_spans import tile_spans
from .. import common
from ..common import Ref
from . import one_pass, short
from .layout import ROWS, Head, Problem, ScoreInputs
from .scores import MASKED, where
from .tiles import STREAMED, Shared, Stage, TileLoop, Tuning, shared_memory

# The fastest on an H100. Small blocks hide each other's latency; long rows gain by sharing tiles.
_SMALL = Tuning(warpgroups=1, stages=2)
_LONG_FORWARD = Tuning(warpgroups=2, stages=3)
_SHORT = 128  # Rows of up to this many tokens have too few tiles to be worth looking up.


class _ForwardInputs(NamedTuple):
    operands: Sequence[Ref]
    scores: ScoreInputs


class _BackwardInputs(NamedTuple):
    operands: Sequence[Ref]
    cotangent: Ref
    by_query: ScoreInputs
    by_key: ScoreInputs


class _Softmax(NamedTuple):
    """The online softmax's state for each query, over the keys so far."""

    row_max: jax.Array  # Of the scores, in units of log 2.
    row_sum: jax.Array  # Of 2 ** (score - row_max).


def _locate(problem: Problem, index: jax.Array, blocks_per_head: int) -> tuple[Head, jax.Array]:
    # Blocks of one head are neighbours, so they find its tiles in L2.
    rest, block = common.divide(index, blocks_per_head)
    return Head(*common.divide(rest, problem.spec.heads)), block


def _mesh(tuning: Tuning, blocks: int) -> dict[str, object]:
    return {
        "grid": (blocks,),
        "grid_names": ("block",),
        "num_threads": tuning.teams * tuning.warpgroups,
        "thread_name": "warpgroup",
    }


def _backward_tuning(problem: Problem) -> Tuning:
    """As many lone warpgroups as a multiprocessor holds, since each mostly waits.

    They share a block, because only its size holds the compiler to the 168 registers that three can
    have. Left free it takes a few more, and then two blocks of one fit.
    """
    return Tuning(warpgroups=1, stages=2, teams=3 if problem.dim <= 64 else 2).fitted(problem)


def _spans(
    problem: Problem, masks: Masks, tile: tuple[int, int]
) -> tuple[jax.Array | None, jax.Array | None]:
    """For tiles of so many queries by so many keys, those that each of either side visits."""
    if max(problem.queries, problem.keys) <= _SHORT:
        return None, None
    sizes = problem.real_queries, problem.real_keys
    return tile_spans(problem.spec, masks, *sizes, tile) or (None, None)


def _forward_kernel(
    problem: Problem, tuning: Tuning, inputs: _ForwardInputs, outputs: Sequence[Ref], shared: Shared
) -> None:
    spec, (out, log_total) = problem.spec, outputs
    head, block = _locate(problem, lax.axis_index("block"), problem.queries // tuning.team_rows)
    query, key, value = problem.operand_views(inputs.operands, head)
    loop = TileLoop(problem, tuning, shared, inputs.scores, head, block, rows_are_queries=True)
    dtype, scale = spec.forward.sum_dtype, problem.log2_scale
    # An fp16 accumulator could overflow on unnormalised weights, so it holds a running mean.
    normalized, out_shape = dtype == jnp.float16, (ROWS, problem.dim)

    def visit(mixed: Ref, stage: Stage, old: _Softmax) -> _Softmax:
        def product(accumulator: Ref) -> jax.Array:
            plgpu.wgmma(accumulator, stage.resident.at[0], common.transposed(stage.streamed.at[0]))
            return accumulator[...]

        tile = stage.scores
        scores = pl.run_scoped(product, plgpu.ACC(tile.shape, dtype)).astype(jnp.float32)
        # Padding ranks below a masked key, so that a row with no key averages the real ones.
        scores = where(tile.real_keys(), where(tile.allowed(), scores, MASKED), 2 * MASKED)

        # Online softmax: when the maximum rises, all that was summed so far shrinks by `rescale`.
        # A row that has met only masked keys weighs them evenly, until its first real score makes
        # `rescale` zero.
        row_max = jnp.maximum(old.row_max, scores.max(axis=1) * scale)
        weights = jnp.exp2(scores * scale - common.spread(row_max, 0, tile.shape))
        rescale = jnp.exp2(old.row_max - row_max)
        row_sum = old.row_sum * rescale + weights.sum(axis=1)
        if normalized:
            inverse = 1 / row_sum
            rescale *= old.row_sum * inverse
            weights *= common.spread(inverse, 0, tile.shape)

        if (kept := tile.kept()) is not None:
            # Without the barrier the compiler selects after rounding, and must unpack each pair.
            weights = lax.optimization_barrier(where(kept, weights))
        weights = weights.astype(problem.dtype)
        rescaled = mixed[...].astype(jnp.float32) * common.spread(rescale, 0, out_shape)
        mixed[...] = rescaled.astype(dtype)
        plgpu.wgmma(mixed, weights, stage.streamed.at[1])
        plgpu.wgmma_wait(0)
        return _Softmax(row_max, row_sum)

    def attend(mixed: Ref) -> None:
        zeros = plgpu.layout_cast(jnp.zeros(ROWS, jnp.float32), common.PER_ROW)
        start = _Softmax(row_max=zeros - jnp.inf, row_sum=zeros)
        row_max, row_sum = loop.run([query], [key, value], functools.partial(visit, mixed), start)
        gain = dropout.gain(spec.dropout_rate)
        factor = gain if normalized else common.spread(gain / row_sum, 0, out_shape)
        log_total[head.batch, head.number, loop.tokens] = row_max + jnp.log2(row_sum)
        loop.store([mixed[...].astype(jnp.float32) * factor], [problem.view(out, head)])

    pl.run_scoped(attend, plgpu.ACC(out_shape, dtype))


def forward(
    spec: AttentionSpec, inputs: AttentionInputs, masks: Masks
) -> tuple[jax.Array, jax.Array]:
    """The output, (batch, T, heads, dim), and log2 of the softmax's sum, (batch, heads, T)."""
    problem = Problem.of(spec, inputs)
    batch, length = problem.batch, problem.real_queries
    tuning = (_LONG_FORWARD if problem.keys > _SHORT else _SMALL).fitted(problem)
    spans, _ = _spans(problem, masks, (tuning.team_rows, STREAMED))
    scores = problem.score_inputs(masks)._replace(spans=spans)
    out, log_total = common.launch(
        functools.partial(_forward_kernel, problem, tuning),
        "attention",
        inputs=_ForwardInputs(problem.operands(inputs), scores),
        out_type=(
            jax.ShapeDtypeStruct((batch, problem.queries, spec.heads * problem.dim), problem.dtype),
            jax.ShapeDtypeStruct((batch, spec.heads, problem.queries), jnp.float32),
        ),
        scratch=shared_memory(problem, tuning, scores, backward=False),
        **_mesh(tuning, batch * spec.heads * problem.queries // tuning.team_rows),
    )
    return out[:, :length].reshape(batch, length, spec.heads, problem.dim), log_total[..., :length]


def _gradient_pass(
    loop: TileLoop, resident: Sequence[Ref], streamed: Sequence[Ref], grads: Sequence[Ref]
) -> None:
    """The gradients of the resident tokens: the queries', or the keys' and the values'."""
    problem, spec = loop.problem, loop.problem.spec
    dtype = spec.backward.sum_dtype

    def visit(totals: Sequence[Ref], stage: Stage, _: None) -> None:
        sides = ([side.at[0], side.at[1]] for side in (stage.resident, stage.streamed))
        factors = stage.scores.gradient_factors(*sides)
        for i, (total, factor) in enumerate(zip(totals, factors, strict=True)):
            plgpu.wgmma(total, factor, stage.streamed.at[i])
        plgpu.wgmma_wait(0)

    def accumulate(*totals: Ref) -> None:
        loop.run(resident, streamed, functools.partial(visit, totals), None)
        through_scores = totals[0][...].astype(jnp.float32) * spec.scale
        loop.store([through_scores, *(total[...] for total in totals[1:])], grads)

    pl.run_scoped(accumulate, *[plgpu.ACC((ROWS, problem.dim), dtype)] * len(grads))


def _backward_kernel(
    problem: Problem, tuning: Tuning, inputs: _BackwardInputs, grads: Sequence[Ref], shared: Shared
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
        head, block = _locate(problem, worker + turn * workers, blocks_per_head)
        query, key, value = problem.operand_views(inputs.operands, head)
        cotangent = problem.view(inputs.cotangent, head)
        query_grad, key_grad, value_grad = problem.grad_views(grads, head)
        loop = functools.partial(TileLoop, problem, tuning, shared, head=head, block=block)

        @pl.when(block < problem.queries // ROWS)
        def _queries() -> None:
            own = loop(inputs.by_query, rows_are_queries=True)
            _gradient_pass(own, [query, cotangent], [key, value], [query_grad])

        @pl.when(block < problem.keys // ROWS)
        def _keys() -> None:
            own = loop(inputs.by_key, rows_are_queries=False)
            _gradient_pass(own, [key, value], [query, cotangent], [key_grad, value_grad])


def backward(
    spec: AttentionSpec,
    inputs: AttentionInputs,
    masks: Masks,
    out: jax.Array,
    log_total: jax.Array,
    cotangent: jax.Array,
) -> AttentionInputs:
    """The inputs' gradients, from `forward`'s two results and the gradient of the first."""
    problem = Problem.of(spec, inputs)
    operands, scores = problem.operands(inputs), problem.score_inputs(masks)
    flat_cotangent = problem.flatten(cotangent, problem.queries)
    per_query = problem.batch, spec.heads, problem.queries
    # An infinite sum gives a padded query no weights.
    log_total = pad_to(log_total, per_query, math.inf)
    if short.fits(problem):
        scores.per_row["log_total"] = log_total
        grads = short.backward(problem, operands, flat_cotangent, scores)
        return problem.input_grads(inputs, grads)

    # Dropout's gain moves into the weights, which saves the kernel a multiplication.
    gain = dropout.gain(spec.dropout_rate)
    mean_grad = (out.astype(jnp.float32) * cotangent.astype(jnp.float32)).sum(axis=-1) / gain
    scores.per_row["mean_grad"] = pad_to(mean_grad.transpose(0, 2, 1), per_query)
    scores.per_row["log_total"] = log_total - math.log2(gain)
    if one_pass.fits(problem):
        by_key = scores.transposed(_spans(problem, masks, (ROWS, one_pass.KEYS))[1])
        grads = one_pass.backward(problem, operands, flat_cotangent, by_key)
        return problem.input_grads(inputs, grads)

    tuning = _backward_tuning(problem)
    query_spans, key_spans = _spans(problem, masks, (tuning.team_rows, STREAMED))
    by_query, by_key = scores._replace(spans=query_spans), scores.transposed(key_spans)
    grads = common.launch(
        functools.partial(_backward_kernel, problem, tuning),
        "attention_grad",
        inputs=_BackwardInputs(operands, flat_cotangent, by_query, by_key),
        out_type=problem.grad_types(operands),
        scratch=shared_memory(problem, tuning, scores, backward=True),
        **_mesh(tuning, common.cores()),
    )
    return problem.input_grads(inputs, grads)
