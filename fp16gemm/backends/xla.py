"""The modes that XLA's own dot carries out."""

from __future__ import annotations

from typing import Any

import jax
from jax import lax
from jax.typing import DTypeLike

from ..precision import Mode
from . import split
from .card import Card
from .gemm import DimensionNumbers

_ALGORITHMS: dict[Mode, Any] = {
    Mode.FP16_ACC32: lax.DotAlgorithmPreset.F16_F16_F32,
    Mode.BF16: lax.DotAlgorithmPreset.BF16_BF16_F32,
    Mode.TF32: lax.DotAlgorithmPreset.TF32_TF32_F32,
    Mode.TF32X3: lax.DotAlgorithmPreset.TF32_TF32_F32_X3,
    Mode.FP32: lax.Precision.HIGHEST,
    Mode.FP64: lax.Precision.HIGHEST,
}


def refusal(mode: Mode, card: Card) -> str | None:
    if mode == Mode.TRUE_FP16:
        return "XLA accumulates fp16 products in fp32"
    if not card.is_nvidia and mode not in (Mode.FP32, Mode.FP64, Mode.AUTO):
        return f"XLA does not round to this mode on {card.platform}"
    return None


def dot(
    lhs: jax.Array,
    rhs: jax.Array,
    dims: DimensionNumbers,
    mode: Mode,
    dtype: DTypeLike,
    out_sharding: Any = None,
) -> jax.Array:
    if mode == Mode.AUTO:
        return lax.dot_general(lhs, rhs, dims, None, None, out_sharding=out_sharding).astype(dtype)
    if mode == Mode.FP16X3:
        products = split.in_chunks(lambda a, b, dims: dot(a, b, dims, Mode.FP16_ACC32, "float32"))
        return split.dot(products, lhs, rhs, dims, dtype)
    # Asking for the operands' own dtype lets the GEMM round its result as it stores it.
    result = dtype if dtype == mode.dtype else jax.numpy.promote_types(mode.dtype, "float32")
    lhs, rhs = lhs.astype(mode.dtype), rhs.astype(mode.dtype)
    out = lax.dot_general(lhs, rhs, dims, _ALGORITHMS[mode], result, out_sharding=out_sharding)
    return out.astype(dtype)
