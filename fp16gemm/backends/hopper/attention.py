"""Fused attention, forward and backward, with the accumulator that the mode names."""

from __future__ import annotations

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from .. import dropout
from ..gemm import pad_to
from ..specs import AttentionSpec, Masks
from . import attention_short, mosaic
from .attention_tiles import ROWS, Problem, Stage, Tuning, Walk, stage_barriers, where

# A power of two, so that scaling it rounds nothing and it cancels exactly against itself.
_MASKED = -(2.0**100)
# The fastest on an H100. Small blocks hide each other's latency; long rows gain by sharing tiles.
_SMALL = Tuning(warpgroups=1, block=64, stages=2)
_LONG_FORWARD = Tuning(warpgroups=2, block=64, stages=3)


def _locate(problem: Problem, blocks: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    # Blocks of one head are neighbours, so they find its tiles in L2.
    rest, block = mosaic.divide(lax.axis_index("block"), blocks)
    return *mosaic.divide(rest, problem.op.heads), block


def _launch(
    kernel: Any, name: str, problem: Problem, tuning: Tuning, blocks: int, *rest: Any
) -> Any:
    return mosaic.launch(
        functools.partial(kernel, problem, tuning, blocks),
        name,
        *rest,
        grid=(problem.batch * problem.op.heads * blocks,),
        grid_names=("block",),
        num_threads=tuning.warpgroups,
        thread_name="warpgroup",
    )


def _forward_kernel(
    problem: Problem, tuning: Tuning, blocks: int, inputs: Any, outputs: Any, shared: Any
) -> None:
    operands, masks = inputs
    op, (batch, head, block) = problem.op, _locate(problem, blocks)
    query, key, value, out = problem.heads_of([*operands, outputs[0]], batch, head)
    walk = Walk(problem, tuning, shared, shared["full"], batch, head, block, True, *masks)
    dtype, scale = mosaic.accumulator_dtype(op.forward), problem.log2_scale
    # An fp16 accumulator could overflow on unnormalised weights, so it holds a running mean.
    normalized, out_shape = dtype == jnp.float16, (ROWS, problem.dim)

    def visit(mixed: Any, stage: Stage, carry: Any) -> Any:
        def product(accumulator: Any) -> jax.Array:
            stage.product(accumulator, 0)
            return accumulator[...]

        old_top, old_total = carry
        scores = pl.run_scoped(product, plgpu.ACC(walk.shape, dtype)).astype(jnp.float32)
        scores = where(stage.real_keys(), where(stage.allowed(), scores, _MASKED), 2 * _MASKED)
        top = jnp.maximum(old_top, scores.max(axis=1) * scale)
        weights = jnp.exp2(scores * scale - mosaic.spread(top, 0, walk.shape))
        fade = jnp.exp2(old_top - top)
        total = old_total * fade + weights.sum(axis=1)
        if normalized:
            inverse = 1 / total
            fade *= old_total * inverse
            weights *= mosaic.spread(inverse, 0, walk.shape)
        weights = where(stage.kept(), weights).astype(problem.dtype)
        faded = mixed[...].astype(jnp.float32) * mosaic.spread(fade, 0, out_shape)
        mixed[...] = faded.astype(dtype)
        plgpu.wgmma(mixed, weights, stage.tile(1))
        plgpu.wgmma_wait(0)
        return top, total

    def attend(mixed: Any) -> None:
        zeros = plgpu.layout_cast(jnp.zeros(ROWS, jnp.float32), mosaic.PER_ROW)
        start = zeros - jnp.inf, zeros
        top, total = walk.run([query], [key, value], functools.partial(visit, mixed), start)
        gain = dropout.gain(op.dropout_rate)
        factor = gain if normalized else mosaic.spread(gain / total, 0, out_shape)
        outputs[1][batch, head, walk.tokens] = top + jnp.log2(total)
        walk.store((mixed[...].astype(jnp.float32) * factor, out))

    pl.run_scoped(attend, plgpu.ACC(out_shape, dtype))


def forward(
    op: AttentionSpec, inputs: tuple[jax.Array, ...], masks: Masks
) -> tuple[jax.Array, jax.Array]:
    """The output, (batch, T, heads, dim), and log2 of the softmax's denominator."""
    problem, length = Problem.of(op, inputs), inputs[0].shape[1]
    tuning = problem.fitted(_LONG_FORWARD if problem.keys > 128 else _SMALL)
    per_query, per_key = problem.vectors(masks)
    out, log_total = _launch(
        _forward_kernel,
        "attention",
        problem,
        tuning,
        problem.queries // (ROWS * tuning.warpgroups),
        (problem.operands(inputs), (per_query, per_key, problem.dense_mask(masks))),
        (
            jax.ShapeDtypeStruct(
                (problem.batch, problem.queries, op.heads * problem.dim), problem.dtype
            ),
            jax.ShapeDtypeStruct((problem.batch, op.heads, problem.queries), jnp.float32),
        ),
        {**problem.scratch(tuning, 1, per_key), "full": stage_barriers(tuning, per_key)},
    )
    return out[:, :length].reshape(-1, length, op.heads, problem.dim), log_total[..., :length]


def _gradient_pass(walk: Walk, resident: list[Any], streamed: list[Any], grads: list[Any]) -> None:
    """The gradients of the resident tokens: the queries', or the keys' and the values'."""
    problem, op = walk.problem, walk.problem.op
    score_dtype, dtype = map(mosaic.accumulator_dtype, (op.forward, op.backward))

    def visit(totals: Any, stage: Stage, _: None) -> None:
        def products(scores: Any, weight_grads: Any) -> tuple[jax.Array, jax.Array]:
            stage.product(scores, 0)
            stage.product(weight_grads, 1)
            return scores[...].astype(jnp.float32), weight_grads[...].astype(jnp.float32)

        scores, weight_grads = pl.run_scoped(
            products, plgpu.ACC(walk.shape, score_dtype), plgpu.ACC(walk.shape, dtype)
        )
        log_total, kept = stage.per_query("log_total"), stage.kept()
        weights = where(stage.allowed(), jnp.exp2(scores * problem.log2_scale - log_total))
        score_grads = weights * (where(kept, weight_grads) - stage.per_query("mean_grad"))
        factors = [score_grads]
        if not walk.rows_are_queries:
            if op.rows_may_be_empty:
                weights = problem.evenly_if_empty(weights, log_total)
            factors.append(where(kept, weights))
        factors = [factor.astype(problem.dtype) for factor in factors]
        for i, (total, factor) in enumerate(zip(totals, factors, strict=True)):
            plgpu.wgmma(total, factor, stage.tile(i))
        plgpu.wgmma_wait(0)

    def accumulate(*totals: Any) -> None:
        walk.run(resident, streamed, functools.partial(visit, totals), None)
        results = [totals[0][...].astype(jnp.float32) * op.scale, *(t[...] for t in totals[1:])]
        walk.store(*zip(results, grads, strict=True))

    pl.run_scoped(accumulate, *[plgpu.ACC((ROWS, problem.dim), dtype)] * len(grads))


def _backward_kernel(
    problem: Problem, tuning: Tuning, blocks: int, inputs: Any, outputs: Any, shared: Any
) -> None:
    """Some blocks take queries and the others keys, so no gradient needs atomic sums."""
    operands, cotangent, per_query, per_key, mask, flipped_mask = inputs
    batch, head, block = _locate(problem, blocks)
    query, key, value, cotangent = problem.heads_of([*operands, cotangent], batch, head)
    grads = problem.heads_of(outputs, batch, head)
    query_blocks = problem.queries // (ROWS * tuning.warpgroups)
    walk = functools.partial(Walk, problem, tuning, shared)

    @pl.when(block < query_blocks)
    def _queries() -> None:
        place = shared["keys_full"], batch, head, block, True
        over_keys = walk(*place, per_query, per_key, mask)
        _gradient_pass(over_keys, [query, cotangent], [key, value], grads[:1])

    @pl.when(block >= query_blocks)
    def _keys() -> None:
        place = shared["queries_full"], batch, head, block - query_blocks, False
        over_queries = walk(*place, per_key, per_query, flipped_mask)
        _gradient_pass(over_queries, [key, value], [query, cotangent], grads[1:])


def _long_backward(
    problem: Problem,
    operands: list[jax.Array],
    cotangent: jax.Array,
    per_query: dict[str, jax.Array],
    per_key: dict[str, jax.Array],
    mask: jax.Array | None,
) -> list[jax.Array]:
    tuning = problem.fitted(_SMALL)
    return _launch(
        _backward_kernel,
        "attention_grad",
        problem,
        tuning,
        (problem.queries + problem.keys) // (ROWS * tuning.warpgroups),
        (operands, cotangent, per_query, per_key, mask, None if mask is None else mask.mT),
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands],
        {
            **problem.scratch(tuning, 2, per_query),
            "keys_full": stage_barriers(tuning, per_key),
            "queries_full": stage_barriers(tuning, per_query),
        },
    )


def backward(
    op: AttentionSpec,
    inputs: tuple[jax.Array, ...],
    masks: Masks,
    out: jax.Array,
    log_total: jax.Array,
    cotangent: jax.Array,
) -> tuple[jax.Array, ...]:
    problem = Problem.of(op, inputs)
    per_query, per_key = problem.vectors(masks)
    run, shape = attention_short.backward, (problem.batch, op.heads, problem.queries)
    if not attention_short.fits(problem):
        # Dropout's gain moves into the weights, which saves the kernel a multiplication.
        run, gain = _long_backward, dropout.gain(op.dropout_rate)
        mean_grad = (out.astype(jnp.float32) * cotangent.astype(jnp.float32)).sum(axis=-1) / gain
        per_query["mean_grad"] = pad_to(mean_grad.transpose(0, 2, 1), shape)
        log_total -= math.log2(gain)
    per_query["log_total"] = pad_to(log_total, shape, math.inf)
    operands, cotangent = problem.operands(inputs), problem.flatten(cotangent, problem.queries)
    grads = run(problem, operands, cotangent, per_query, per_key, problem.dense_mask(masks))

    def shaped_like(x: jax.Array, grad: jax.Array) -> jax.Array:
        grad = grad[:, : x.shape[1]]
        if grad.size == x.size:
            return grad.reshape(x.shape)
        groups = grad.reshape(*x.shape[:3], -1, problem.dim)
        return groups.sum(axis=3, dtype=jnp.float32).astype(x.dtype)

    return tuple(map(shaped_like, inputs, grads))
