"""Our own kernels for every NVIDIA card since Turing, in CUDA C++. They are compiled on first use.

GEMM and attention run on `mma.sync`. The kernels that need no tensor core live here too, and serve
Hopper as well.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ...dispatch import known_answers
from ...numerics.shapes import DimensionNumbers
from ...precision import SIXTEEN_BIT_MODES, Mode
from ...runtime import cuda_libraries
from ...runtime.card import AMPERE, TURING, Card
from ..specs import AttentionCall, LinearCall, NormCall, RopeCall

MODES = (Mode.FP8, *SIXTEEN_BIT_MODES)
WIDEST_NORM, WIDEST_HEAD = 8192, 128


def refusal(mode: Mode | None, card: Card) -> str | None:
    """Why the GEMM kernel cannot run a mode. None asks about the family as a whole."""
    if lack := card.lacks(TURING if mode is None else max(AMPERE, mode.info.capability)):
        return lack
    if cuda_libraries.load("nvrtc") is None:
        return "it needs NVRTC, which pip install 'jax[cuda13]' brings"
    return None if mode is None or mode in MODES else f"it runs only {', '.join(MODES)}"


def attention_refusal(call: AttentionCall, card: Card) -> str | None:
    shape = call.shape
    if call.spec.forward == Mode.BF16 and (lack := card.lacks(AMPERE)):
        return f"in bf16 {lack}"
    if shape.dim != shape.value_dim or shape.dim % 8 or shape.dim > WIDEST_HEAD:
        sizes = f"{shape.dim} and {shape.value_dim}"
        return f"it needs one head size, a multiple of 8 up to {WIDEST_HEAD}; got {sizes}"
    return None


def linear_refusal(call: LinearCall, card: Card) -> str | None:
    if lack := card.lacks(max(mode.info.capability for mode in call.policy.modes)):
        return f"in {call.policy} {lack}"
    if any(side % 8 for kernel in call.kernels for side in kernel):
        return "it needs widths that are multiples of 8"
    return None


def dtype_refusal(dtype: DTypeLike, card: Card) -> str | None:
    if dtype not in (jnp.float16, jnp.bfloat16, jnp.float32):
        return "it takes only float16, bfloat16 and float32"
    return None


def norm_refusal(call: NormCall, card: Card) -> str | None:
    if call.width > WIDEST_NORM:
        return f"it takes rows of at most {WIDEST_NORM}; got {call.width}"
    return next(filter(None, (dtype_refusal(dtype, card) for dtype in call.dtypes)), None)


def pointwise_refusal(x: jax.ShapeDtypeStruct, card: Card) -> str | None:
    return "it needs a width that is a multiple of 8" if x.shape[1] % 8 else None


def rope_refusal(call: RopeCall, card: Card) -> str | None:
    if call.dim % 16:
        return f"it needs a head size that is a multiple of 16; got {call.dim}"
    return dtype_refusal(call.dtype, card)


def dot(
    lhs: jax.Array,
    rhs: jax.Array,
    dims: DimensionNumbers,
    mode: Mode,
    dtype: DTypeLike,
    out_sharding: Any = None,
) -> jax.Array:
    from .fp8 import fp8_matmul
    from .gemm import matmul

    if mode == Mode.FP8:
        return fp8_matmul.dot(fp8_matmul.on_mma_sync, lhs, rhs, dims, dtype)
    return matmul.dot(lhs, rhs, dims, mode, dtype)


def check(card: Card) -> None:
    from .attention import attention
    from .gemm import dense
    from .norm import norm

    known_answers.check_norm(norm)
    known_answers.check_attention(attention, Mode.TRUE_FP16, length=200)
    if card.capability >= AMPERE:
        known_answers.check_linear(dense)
