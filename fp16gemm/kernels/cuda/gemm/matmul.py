"""Products on the GEMM kernel, each with the tiling that is fastest on this card."""

import functools
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from ....numerics.shapes import DimensionNumbers, Gemm, aligned, as_gemm
from ....precision import Mode
from ....runtime import tuning
from ....runtime.card import target_card
from ....runtime.launch import Kernel
from ..activation.epilogue import Epilogue, Finished, finished
from .tiling import Tiling, short_list

PLAIN = Epilogue()


def multiply_with(
    tiling: Tiling,
    a: jax.Array,
    b: jax.Array,
    gemm: Gemm,
    mode: Mode,
    dtype: DTypeLike,
    epilogue: Epilogue = PLAIN,
) -> Finished:
    """`multiply` with a given tiling."""
    constants = {
        **{"M": gemm.m, "N": gemm.n, "K": gemm.k},
        **{"A_TRANSPOSED": gemm.a_transposed, "B_TRANSPOSED": gemm.b_transposed},
        **{"TILE_M": tiling.m, "TILE_N": tiling.n, "TILE_K": tiling.k, "STAGES": tiling.stages},
        **{"WARPS_M": tiling.warps_m, "WARPS_N": tiling.warps_n},
        **{"Sum": np.dtype(mode.info.accumulator), "Total": mode.sum_dtype, "RUN": mode.info.run},
        **epilogue.constants,
    }
    size = tiling.blocks(gemm), tiling.threads, tiling.shared_bytes(gemm)
    kernel = Kernel("gemm", constants, *size, label=f"gemm_{epilogue.label}".rstrip("_"))  # type: ignore[arg-type]
    outputs = epilogue.outputs((gemm.batch, gemm.m, gemm.n), dtype, tiling.m)
    return finished(kernel({"a": a, "b": b, **epilogue.inputs}, outputs))


def multiply(
    a: jax.Array, b: jax.Array, gemm: Gemm, mode: Mode, dtype: DTypeLike, epilogue: Epilogue = PLAIN
) -> Finished:
    """The product of operands in the mode's dtype, whose last axes, and N, are multiples of 8.

    `dtype` is the operands' too, or for a product with no epilogue fp32.
    """

    def job(tiling: Tiling, a: jax.Array, b: jax.Array, arrays: dict[str, Any]) -> Finished:
        return multiply_with(tiling, a, b, gemm, mode, dtype, epilogue._replace(**arrays))

    card, args = target_card(), (a, b, epilogue.inputs)
    jobs = {str(own): functools.partial(job, own) for own in short_list(gemm, mode, card.cores)}
    question = f"{gemm} in {mode} to {np.dtype(dtype)}, {epilogue.label}, {epilogue.keeps_slope}"
    return jobs[tuning.fastest(question, jobs, args, card, gemm.flops, can_wait=True)](*args)


def dot(
    lhs: jax.Array,
    rhs: jax.Array,
    dims: DimensionNumbers,
    mode: Mode,
    dtype: DTypeLike,
    out_sharding: None = None,
) -> jax.Array:
    stored = mode.dtype if dtype == mode.dtype else mode.sum_dtype

    def product(a: jax.Array, b: jax.Array, gemm: Gemm) -> jax.Array:
        return multiply(a, b, gemm, mode, stored).out

    lhs, rhs = lhs.astype(mode.dtype), rhs.astype(mode.dtype)
    return as_gemm(aligned(product, 8), lhs, rhs, dims).astype(dtype)
