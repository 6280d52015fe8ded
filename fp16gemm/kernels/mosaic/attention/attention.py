"""Fused attention, forward and backward, with the accumulator that the mode names."""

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
from ....numerics.shapes import pad_to, round_up
from ...bias import bias_gradient
from ...specs import AttentionInputs, AttentionSpec, Masks, Statistics
from ...tile_spans import as_one_mask, tile_spans
from .. import common
from ..common import Ref
from . import one_pass, short
from .layout import ROWS, Head, Problem, ScoreInputs
from .scores import Units, where
from .tiles import Shared, Stage, TileLoop, Tuning, shared_memory

_WIDEST_TWO_SUMS = 512  # The bytes in a row of an accumulator, if two must fit in the registers.
_SHORT = 128  # Rows of up to this many tokens have too few tiles to be worth looking up.
_LONG = 1024  # And rows of at least this many repay the start of a large block.


class _ForwardInputs(NamedTuple):
    operands: Sequence[Ref]
    scores: ScoreInputs


class _BackwardInputs(NamedTuple):
    operands: Sequence[Ref]
    cotangent: Ref
    by_query: ScoreInputs
    by_key: ScoreInputs


class _BackwardOutputs(NamedTuple):
    grads: Sequence[Ref]
    score_grads: Ref | None


class _Softmax(NamedTuple):
    """The online softmax's state for each query, over the keys so far."""

    row_max: jax.Array  # Of the scores, in units of log 2 unless there is a bias.
    row_sum: jax.Array  # Of the exponentials of the scores, less `row_max`.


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


def _forward_tuning(problem: Problem, masks: Masks) -> Tuning:
    """The fastest on an H100. Small blocks hide each other's latency; large ones share tiles."""
    spec, dim, is_long = problem.spec, problem.dim, problem.keys >= _LONG

    def pads_little(warpgroups: int) -> bool:
        return round_up(problem.queries, warpgroups * ROWS) <= problem.queries * 17 / 16

    if problem.keys <= _SHORT or not pads_little(2):
        return Tuning(warpgroups=1, stages=2)
    if masks.bias is not None:  # Two blocks then fit on a multiprocessor only with a shorter ring.
        return Tuning(warpgroups=2, stages=2)
    if not is_long or dim not in (64, 128):
        return Tuning(warpgroups=2, stages=3)
    # Three warpgroups have 168 registers a thread and four have 128, which leaves few for options.
    if not (jax.tree.leaves(masks) or spec.soft_cap):
        fills_card = problem.batch * spec.heads * problem.queries >= 8 * common.cores() * ROWS
        if dim == 128 and spec.forward.sum_dtype == jnp.float16:
            if fills_card and pads_little(3):
                return Tuning(warpgroups=3, stages=2, step=128)
        elif fills_card and pads_little(4) and spec.window == (None, None):
            return Tuning(warpgroups=4, stages=3, step=128 if dim == 64 else 64)
    return Tuning(warpgroups=2, stages=3, step=dim)


def _backward_tuning(problem: Problem) -> Tuning:
    """As many lone warpgroups as a multiprocessor holds, since each mostly waits.

    They share a block, because only its size holds the compiler to the 168 registers that three can
    have. Left free it takes a few more, and then two blocks of one fit.
    """
    return Tuning(warpgroups=1, stages=2, teams=3 if problem.dim <= 64 else 2)


def _spans(
    problem: Problem, masks: Masks, tile: tuple[int, int]
) -> tuple[jax.Array | None, jax.Array | None]:
    """For tiles of so many queries by so many keys, those that each of either side visits."""
    if max(problem.queries, problem.keys) <= _SHORT:
        return None, None
    sizes = problem.real_queries, problem.real_keys
    return tile_spans(problem.spec, masks, *sizes, tile) or (None, None)


def _power_of_two_above(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The least that is no smaller than each float, and its inverse."""
    bits = (lax.bitcast_convert_type(x, jnp.int32) + 0x7FFFFF) & 0x7F800000
    power, inverse = (lax.bitcast_convert_type(n, jnp.float32) for n in (bits, 0x7F000000 - bits))
    return power, inverse


def _forward_kernel(
    problem: Problem, tuning: Tuning, inputs: _ForwardInputs, outputs: Sequence[Ref], shared: Shared
) -> None:
    spec, (out, log_total, peak) = problem.spec, outputs
    head, block = _locate(problem, lax.axis_index("block"), problem.queries // tuning.team_rows)
    query, key, value = problem.operand_views(inputs.operands, head)
    loop = TileLoop(problem, tuning, shared, inputs.scores, head, block, rows_are_queries=True)
    dtype, units = spec.forward.sum_dtype, Units.of(problem, inputs.scores)
    # Unnormalised weights could overflow an fp16 accumulator where the result would not. So there
    # the weights are divided by the power of two above their sum, and the maximum is rounded to a
    # whole number. Every rescaling is then by a power of two, unless there is a bias.
    is_narrow, out_shape = dtype == jnp.float16, (ROWS, problem.dim)

    def visit(mixed: Ref, stage: Stage, old: _Softmax) -> _Softmax:
        def product(accumulator: Ref) -> jax.Array:
            plgpu.wgmma(accumulator, stage.resident.at[0], common.transposed(stage.streamed.at[0]))
            return accumulator[...]

        tile = stage.scores
        products = pl.run_scoped(product, plgpu.ACC(tile.shape, dtype)).astype(jnp.float32)
        # Padding ranks below a masked key, so that a row with no key averages the real ones.
        scores = tile.hide(
            tile.biased(tile.capped(products)),
            units.masked,
            -math.inf,
            branches=problem.keys > _SHORT,
        )

        # Online softmax: when the maximum rises, all that was summed so far shrinks by `rescale`.
        # A row that has met only masked keys weighs them evenly, until its first real score makes
        # `rescale` zero.
        if units.has_bias:  # Scores may be huge, so they must cancel before they are scaled.
            row_max = jnp.maximum(old.row_max, scores.max(axis=1))
            weights = jnp.exp2((scores - common.spread(row_max, 0, tile.shape)) * units.to_log2)
            rescale = jnp.exp2((old.row_max - row_max) * units.to_log2)
        else:
            largest = scores.max(axis=1) * units.to_log2
            if is_narrow:
                largest = lax.round(largest, lax.RoundingMethod.TO_NEAREST_EVEN)
            row_max = jnp.maximum(old.row_max, largest)
            weights = jnp.exp2(scores * units.to_log2 - common.spread(row_max, 0, tile.shape))
            rescale = jnp.exp2(old.row_max - row_max)
        row_sum = old.row_sum * rescale + weights.sum(axis=1)

        if (kept := tile.kept()) is not None:
            # Without the barrier the compiler selects after rounding, and must unpack each pair.
            weights = lax.optimization_barrier(where(kept, weights))
        weights = weights.astype(problem.dtype)
        if is_narrow:
            _, inverse = _power_of_two_above(row_sum)
            rescale *= _power_of_two_above(old.row_sum)[0] * inverse
            weights *= common.spread(inverse.astype(dtype), 0, tile.shape)
        mixed[...] = mixed[...] * common.spread(rescale.astype(dtype), 0, out_shape)
        plgpu.wgmma(mixed, weights, stage.streamed.at[1])
        plgpu.wgmma_wait(0)
        return _Softmax(row_max, row_sum)

    def attend(mixed: Ref) -> None:
        zeros = plgpu.layout_cast(jnp.zeros(ROWS, jnp.float32), common.PER_ROW)
        start = _Softmax(row_max=zeros - jnp.inf, row_sum=zeros)
        row_max, row_sum = loop.run([query], [key, value], functools.partial(visit, mixed), start)
        gain = dropout.gain(spec.dropout_rate) / row_sum
        if is_narrow:
            gain *= _power_of_two_above(row_sum)[0]
        factor = common.spread(gain, 0, out_shape)
        own = head.batch, head.number, loop.tokens
        if units.has_bias:
            log_total[own], peak[own] = jnp.log2(row_sum), row_max
        else:
            log_total[own] = row_max + jnp.log2(row_sum)
        loop.store([mixed[...].astype(jnp.float32) * factor], [problem.view(out, head)])

    pl.run_scoped(attend, plgpu.ACC(out_shape, dtype))


def _widened(x: jax.Array, spec: AttentionSpec, inputs: AttentionInputs) -> jax.Array:
    """Zeros make every head one width, which a wgmma can take."""
    shape = spec.shape(inputs)
    widest = max(shape.dim, shape.value_dim)
    return pad_to(x, (*x.shape[:3], round_up(widest, 32)))


def _with_even_heads(spec: AttentionSpec, inputs: AttentionInputs) -> AttentionInputs:
    shape = spec.shape(inputs)
    if shape.dim == shape.value_dim and shape.dim % 32 == 0:
        return inputs
    return tuple(_widened(x, spec, inputs) for x in spec.unpack(inputs))


def forward(
    spec: AttentionSpec, inputs: AttentionInputs, masks: Masks
) -> tuple[jax.Array, Statistics]:
    """The output, (batch, T, heads, value_dim), and the softmax's statistics."""
    (batch, length, keys, _, value_dim, _), inputs = (
        spec.shape(inputs),
        _with_even_heads(spec, inputs),
    )
    spec, masks = as_one_mask(spec, masks, length, keys)
    problem = Problem.of(spec, inputs)
    tuning = _forward_tuning(problem, masks)
    problem = dataclasses.replace(problem, tile=(tuning.team_rows, tuning.step))
    spans, _ = _spans(problem, masks, problem.tile)
    scores = problem.score_inputs(masks, True, tuning.step)._replace(spans=spans)
    tuning = tuning.fitted(problem, scores.bias, residents=1)
    flat = batch, problem.stored(length), spec.heads * problem.dim
    per_query = jax.ShapeDtypeStruct((batch, spec.heads, problem.queries), jnp.float32)
    out, *statistics = common.launch(
        functools.partial(_forward_kernel, problem, tuning),
        "attention",
        inputs=_ForwardInputs(list(map(problem.flatten, inputs)), scores),
        out_type=(
            jax.ShapeDtypeStruct(flat, problem.dtype),
            per_query,
            per_query if masks.has_bias else None,
        ),
        scratch=shared_memory(problem, tuning, scores),
        **_mesh(tuning, batch * spec.heads * problem.queries // tuning.team_rows),
    )
    out = out[:, :length].reshape(batch, length, spec.heads, -1)[..., :value_dim]
    return out, jax.tree.map(lambda x: x[..., :length], Statistics(*statistics))


def _gradient_pass(
    loop: TileLoop,
    resident: Sequence[Ref],
    streamed: Sequence[Ref],
    grads: dict[int, Ref],
    score_grads: Ref | None = None,
) -> None:
    """The gradients of resident operands: of 0, the queries or the keys, and of 1, the values."""
    problem, spec = loop.problem, loop.problem.spec
    operands = range(2 if 0 in grads else 1)

    def visit(totals: Sequence[Ref], stage: Stage, _: None) -> None:
        sides = ([side.at[i] for i in operands] for side in (stage.resident, stage.streamed))
        factors = stage.scores.gradients(*sides)
        if score_grads is not None:
            queries = pl.ds(stage.scores.column, ROWS)
            loop.head.of(score_grads)[loop.tokens, queries] = factors.of_scores
        for i, total in zip(grads, totals, strict=True):
            plgpu.wgmma(total, factors[i], stage.streamed.at[i])
        plgpu.wgmma_wait(0)

    def accumulate(*totals: Ref) -> None:
        loop.run(resident, streamed, functools.partial(visit, totals), None)
        results = [
            total[...] if i else total[...].astype(jnp.float32) * spec.scale
            for i, total in zip(grads, totals, strict=True)
        ]
        loop.store(results, list(grads.values()))

    total = plgpu.ACC((ROWS, problem.dim), spec.backward.sum_dtype)
    pl.run_scoped(accumulate, *[total] * len(grads))


def _backward_kernel(
    problem: Problem,
    tuning: Tuning,
    inputs: _BackwardInputs,
    outputs: _BackwardOutputs,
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
        head, block = _locate(problem, worker + turn * workers, blocks_per_head)
        query, key, value = problem.operand_views(inputs.operands, head)
        cotangent = problem.view(inputs.cotangent, head)
        query_grad, key_grad, value_grad = problem.grad_views(outputs.grads, head)
        loop = functools.partial(TileLoop, problem, tuning, shared, head=head, block=block)

        @pl.when(block < problem.queries // ROWS)
        def _queries() -> None:
            own = loop(inputs.by_query, rows_are_queries=True)
            _gradient_pass(own, [query, cotangent], [key, value], {0: query_grad})

        @pl.when(block < problem.keys // ROWS)
        def _keys() -> None:
            own = loop(inputs.by_key, rows_are_queries=False)
            run = functools.partial(_gradient_pass, own, [key, value], [query, cotangent])
            if problem.dim * problem.spec.backward.sum_dtype.itemsize <= _WIDEST_TWO_SUMS:
                run({0: key_grad, 1: value_grad}, outputs.score_grads)
            else:
                run({0: key_grad}, outputs.score_grads)
                run({1: value_grad})


def _launch_backward(
    problem: Problem,
    operands: Sequence[jax.Array],
    masks: Masks,
    cotangent: jax.Array,
    statistics: Statistics,
    mean_grad: jax.Array,
) -> tuple[list[jax.Array], jax.Array | None]:
    """Arrays of `problem.grad_types`, and one of its `score_grad_type`."""
    vectors = {name: x for name, x in statistics._asdict().items() if x is not None}
    if short.fits(problem, masks):
        scores = problem.score_inputs(masks, True, problem.keys, **vectors)
        return short.backward(problem, operands, cotangent, scores), None

    # Dropout's gain moves into the weights, which saves the kernel a multiplication.
    gain = dropout.gain(problem.spec.dropout_rate)
    vectors |= {"mean_grad": mean_grad / gain, "log_total": statistics.log_total - math.log2(gain)}
    by_key = problem.score_inputs(masks, False, ROWS, **vectors)
    if one_pass.fits(problem, masks):
        _, spans = _spans(problem, masks, (ROWS, one_pass.KEYS))
        return one_pass.backward(problem, operands, cotangent, by_key._replace(spans=spans))

    tuning = _backward_tuning(problem).fitted(problem, by_key.bias, residents=2)
    query_spans, key_spans = _spans(problem, masks, (ROWS, ROWS))
    by_query = problem.score_inputs(masks, True, ROWS, **vectors)._replace(spans=query_spans)
    return common.launch(
        functools.partial(_backward_kernel, problem, tuning),
        "attention_grad",
        inputs=_BackwardInputs(operands, cotangent, by_query, by_key._replace(spans=key_spans)),
        out_type=_BackwardOutputs(problem.grad_types(operands), problem.score_grad_type),
        scratch=shared_memory(problem, tuning, by_query, by_key),
        **_mesh(tuning, common.cores()),
    )


def backward(
    spec: AttentionSpec,
    inputs: AttentionInputs,
    masks: Masks,
    out: jax.Array,
    statistics: Statistics,
    cotangent: jax.Array,
) -> tuple[AttentionInputs, jax.Array | None]:
    """The gradients of `inputs` and of a learned bias, given `forward`'s two results."""
    _, queries, keys, *_ = spec.shape(inputs)
    even, to_inputs = jax.vjp(functools.partial(_with_even_heads, spec), inputs)
    folded_spec, folded_masks = as_one_mask(spec, masks, queries, keys)
    problem = Problem.of(folded_spec, even)
    mean_grad = (out.astype(jnp.float32) * cotangent.astype(jnp.float32)).sum(axis=-1).mT
    operands = list(map(problem.flatten, even))
    cotangent = problem.flatten(_widened(cotangent, spec, inputs))
    grads, score_grads = _launch_backward(
        problem, operands, folded_masks, cotangent, statistics, mean_grad
    )
    if score_grads is not None:
        score_grads = bias_gradient(spec, masks, score_grads[..., :keys, :queries])
    return to_inputs(problem.input_grads(even, grads))[0], score_grads
