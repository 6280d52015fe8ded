"""Any `dot_general` on the GEMM kernel."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ....numerics import fp16x3
from ....numerics.shapes import DimensionNumbers, Gemm, aligned, as_gemm
from ....precision import Mode
from .epilogues import Epilogue
from .gemm_kernel import Job, multiply
from .tiling import CHUNK


def _one_product(mode: Mode, dtype: DTypeLike, a: jax.Array, b: jax.Array, gemm: Gemm) -> jax.Array:
    return multiply([Job([a], [b], gemm, mode, Epilogue(dtype))])[0][0]


def _three_products(
    a_high: jax.Array, a_low: jax.Array, b_high: jax.Array, b_low: jax.Array, gemm: Gemm
) -> jax.Array:
    job = Job([a_high, a_low], [b_high, b_low], gemm, Mode.FP16X3, Epilogue(jnp.float32))
    return multiply([job])[0][0]


def dot(
    lhs: jax.Array,
    rhs: jax.Array,
    dims: DimensionNumbers,
    mode: Mode,
    dtype: DTypeLike,
    out_sharding: None = None,
) -> jax.Array:
    if mode == Mode.FP16X3:
        run = functools.partial(fp16x3.multiply, _three_products)
    else:
        stored = mode.dtype if dtype == mode.dtype else mode.sum_dtype
        run = functools.partial(_one_product, mode, stored)
    lhs, rhs = lhs.astype(mode.dtype), rhs.astype(mode.dtype)
    return as_gemm(aligned(run, CHUNK), lhs, rhs, dims).astype(dtype)
