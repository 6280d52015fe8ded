"""Our own kernels for Hopper GPUs, in Pallas Mosaic GPU. They are imported on first use."""

from __future__ import annotations

from typing import Any

import jax
from jax.typing import DTypeLike

from ...dispatch import known_answers
from ...numerics.shapes import DimensionNumbers
from ...precision import SIXTEEN_BIT_MODES, Mode
from ...runtime.card import Card
from ..specs import AttentionCall, LinearCall

MODES = (Mode.FP8, *SIXTEEN_BIT_MODES, Mode.FP16X3)
OLDEST_JAX = (0, 11, 2)


def refusal(mode: Mode | None, card: Card) -> str | None:
    """Why the kernels cannot run a mode. None asks about the family as a whole."""
    if not card.is_hopper:
        return "it needs a GPU of compute capability 9.0"
    if jax.__version_info__ < OLDEST_JAX:
        return f"it needs JAX {'.'.join(map(str, OLDEST_JAX))}, and this is {jax.__version__}"
    return None if mode is None or mode in MODES else f"it runs only {', '.join(MODES)}"


def attention_refusal(call: AttentionCall, card: Card) -> str | None:
    shape = call.shape
    if shape.dtype != call.spec.forward.dtype:
        return f"it takes only {call.spec.forward.dtype} arrays"
    if call.has_bias:
        return "it takes no bias"
    if shape.dim != shape.value_dim or shape.dim not in (32, 64, 128):
        return "it needs a head size of 32, 64 or 128"
    return None


def linear_refusal(call: LinearCall, card: Card) -> str | None:
    if any(side % 64 for kernel in call.kernels for side in kernel):
        return "it needs widths that are multiples of 64"
    return None


def dot(
    lhs: jax.Array,
    rhs: jax.Array,
    dims: DimensionNumbers,
    mode: Mode,
    dtype: DTypeLike,
    out_sharding: Any = None,
) -> jax.Array:
    from ..cuda.fp8 import fp8_matmul, fp8_wgmma
    from .gemm import matmul

    if mode == Mode.FP8:
        return fp8_matmul.dot(fp8_wgmma.on_wgmma, lhs, rhs, dims, dtype)
    return matmul.dot(lhs, rhs, dims, mode, dtype)


def check(card: Card) -> None:
    from .attention import attention
    from .gemm import dense

    known_answers.check_linear(dense)
    for length in 100, 200:  # Short rows have a backward kernel of their own.
        known_answers.check_attention(attention, Mode.TRUE_FP16, length)
