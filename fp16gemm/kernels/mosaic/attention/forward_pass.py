"""Attention's forward kernel: an online softmax, with the accumulator that the mode names."""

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
from ....numerics.shapes import round_up
from ...specs import AttentionInputs, Masks, Statistics
from .. import common
from ..common import Ref
from .layout import LONG, ROWS, SHORT, Problem, ScoreInputs
from .scores import Units, where
from .tiles import Shared, Stage, TileLoop, Tuning, own_block, shared_memory


class _Inputs(NamedTuple):
    operands: Sequence[Ref]
    scores: ScoreInputs


class _Softmax(NamedTuple):
    """The online softmax's state for each query, over the keys so far."""

    row_max: jax.Array  # Of the scores, in units of log 2 unless there is a bias.
    row_sum: jax.Array  # Of the exponentials of the scores, less `row_max`.


def _tuning(problem: Problem, masks: Masks) -> Tuning:
    """The fastest on an H100. Small blocks hide each other's latency; large ones share tiles."""
    spec, dim, is_long = problem.spec, problem.dim, problem.keys >= LONG

    def pads_little(warpgroups: int) -> bool:
        return round_up(problem.queries, warpgroups * ROWS) <= problem.queries * 17 / 16

    if problem.keys <= SHORT or not pads_little(2):
        return Tuning(warpgroups=1, stages=2)
    if masks.bias is not None:  # Two blocks then fit on a multiprocessor only with a shorter ring.
        return Tuning(warpgroups=2, stages=2)
    if not is_long or dim not in (64, 128):
        return Tuning(warpgroups=2, stages=3)
    # Three warpgroups have 168 registers a thread and four have 128, which leaves few for options.
    fills_card = problem.batch * spec.heads * problem.queries >= 8 * common.cores() * ROWS
    if fills_card and not (jax.tree.leaves(masks._replace(mask=None)) or spec.soft_cap):
        if dim == 128 and pads_little(3):
            return Tuning(warpgroups=3, stages=2, step=128)
        if pads_little(4) and masks.mask is None and spec.window == (None, None):
            return Tuning(warpgroups=4, stages=3, step=128 if dim == 64 else 64)
    return Tuning(warpgroups=2, stages=3, step=dim)


def _power_of_two_above(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The least that is no smaller than each float, and its inverse."""
    bits = (lax.bitcast_convert_type(x, jnp.int32) + 0x7FFFFF) & 0x7F800000
    power, inverse = (lax.bitcast_convert_type(n, jnp.float32) for n in (bits, 0x7F000000 - bits))
    return power, inverse


def _kernel(
    problem: Problem, tuning: Tuning, inputs: _Inputs, outputs: Sequence[Ref], shared: Shared
) -> None:
    spec, (out, log_total, peak) = problem.spec, outputs
    blocks, are_uneven = problem.queries // tuning.team_rows, problem.is_uneven(inputs.scores)
    index, block = own_block(problem.batch * spec.heads, blocks, are_uneven, of_queries=True)
    head = problem.head(index)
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
            branches=problem.keys > SHORT,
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


def forward(
    problem: Problem, operands: AttentionInputs, masks: Masks
) -> tuple[jax.Array, Statistics]:
    """The output, as (batch, T, heads · dim), and the softmax's statistics. T may be padded."""
    batch, heads, tuning = problem.batch, problem.spec.heads, _tuning(problem, masks)
    problem = dataclasses.replace(problem, tile=(tuning.team_rows, tuning.step))
    spans, _ = problem.spans(masks, problem.tile)
    scores = problem.score_inputs(masks, True)._replace(spans=spans)
    tuning = tuning.fitted(problem, scores.bias, residents=1)
    flat = batch, problem.stored(problem.real_queries), heads * problem.dim
    per_query = jax.ShapeDtypeStruct((batch, heads, problem.queries), jnp.float32)
    out, *statistics = common.launch(
        functools.partial(_kernel, problem, tuning),
        "attention",
        inputs=_Inputs(list(map(problem.flatten, operands)), scores),
        out_type=(
            jax.ShapeDtypeStruct(flat, problem.dtype),
            per_query,
            per_query if masks.has_bias else None,
        ),
        scratch=shared_memory(problem, tuning, scores, residents=1),
        **tuning.mesh(batch * heads * problem.queries // tuning.team_rows),
    )
    return out, Statistics(*statistics)
