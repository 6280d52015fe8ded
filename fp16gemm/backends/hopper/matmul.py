"""Plain products on the GEMM kernel: any `dot_general`, and a layer's weight gradients."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ...precision import Mode
from .. import fp16x3
from ..card import card_for
from ..gemm import DimensionNumbers, Gemm, aligned, as_gemm, pad_to, round_up
from . import mosaic
from .gemm_kernel import Epilogue, Job, multiply
from .tiling import CHUNK, faster_together


def _one_product(mode: Mode, dtype: DTypeLike, a: jax.Array, b: jax.Array, gemm: Gemm) -> jax.Array:
    return multiply([Job([a], [b], gemm, mode)], Epilogue(dtype))[0][0]


def _three_products(
    a_high: jax.Array, a_low: jax.Array, b_high: jax.Array, b_low: jax.Array, gemm: Gemm
) -> jax.Array:
    job = Job([a_high, a_low], [b_high, b_low], gemm, Mode.FP16X3)
    return multiply([job], Epilogue(jnp.float32))[0][0]


def dot(
    lhs: jax.Array, rhs: jax.Array, dims: DimensionNumbers, mode: Mode, dtype: DTypeLike
) -> jax.Array:
    if mode == Mode.FP16X3:
        run = functools.partial(fp16x3.multiply, _three_products)
    else:
        stored = mode.dtype if dtype == mode.dtype else mosaic.accumulator_dtype(mode)
        run = functools.partial(_one_product, mode, stored)
    lhs, rhs = lhs.astype(mode.dtype), rhs.astype(mode.dtype)
    return as_gemm(aligned(run, CHUNK), lhs, rhs, dims).astype(dtype)


def _gradient_job(x: jax.Array, cotangent: jax.Array, mode: Mode) -> Job:
    gemm = Gemm(1, x.shape[1], cotangent.shape[1], round_up(len(x), CHUNK), a_transposed=True)
    return Job([pad_to(x[None], gemm.a_shape)], [pad_to(cotangent[None], gemm.b_shape)], gemm, mode)


def _share_a_launch(jobs: Sequence[Job]) -> bool:
    return faster_together([job.gemm for job in jobs], jobs[0].mode, card_for("cuda").cores)


def _products(jobs: Sequence[Job]) -> list[jax.Array]:
    return [outputs[0][0] for outputs in multiply(jobs, Epilogue(jobs[0].mode.dtype))]


def weight_grads(pairs: Sequence[tuple[jax.Array, jax.Array]], mode: Mode) -> list[jax.Array]:
    """`x.T @ cotangent` for each pair.

    A weight has too few tiles to fill the card, and K is not split, so they share a launch.
    """
    jobs = [_gradient_job(*pair, mode) for pair in pairs]
    return _products(jobs) if _share_a_launch(jobs) else [_products([job])[0] for job in jobs]


def weight_and_bias_grads(
    x: jax.Array, cotangent: jax.Array, mode: Mode
) -> tuple[jax.Array, jax.Array]:
    """`x.T @ cotangent`, and the sum of the cotangent's rows, which idle cores take for free."""
    weight = _gradient_job(x, cotangent, mode)
    # The bias's sum is no GEMM of the model's, so it is always in fp32.
    wide = Mode.FP16_ACC32 if mode == Mode.TRUE_FP16 else mode
    bias = _gradient_job(jnp.ones((len(x), 2 * CHUNK), x.dtype), cotangent, wide)
    if not _share_a_launch([bias, weight]):
        return _products([weight])[0], cotangent.sum(axis=0, dtype=jnp.float32)
    sums, weight_grad = _products([bias, weight])
    return weight_grad, sums[0]
