"""Every operation's implementations, fastest first. Each says in its own folder what it takes."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from ..kernels.cuda import activation, attention, cross_entropy, fp8, gemm, norm, rope
from ..kernels.implementation import Implementation, any_value_of
from ..kernels.mosaic import attention as hopper_attention
from ..kernels.mosaic import gemm as hopper_gemm
from ..kernels.protocols import ProductKernel
from ..kernels.specs import AttentionCall, LinearCall, ProductCall
from ..kernels.vendor import cublas, cudnn, xla
from ..numerics import emulate, tensor_core
from ..precision import SIXTEEN_BIT_MODES, Mode
from ..runtime import tuning
from ..runtime.card import Card
from .library_mlp import library_mlp
from .select import TIMED_REFERENCE, Entry, KernelTable

FUSED_MODES = (Mode.FP8, *SIXTEEN_BIT_MODES)
_FEWEST_ROWS = 128  # Fewer, as in decoding, would leave a tile nearly all padding.
_SHORTEST_CACHE = 256  # XLA reads fewer keys as quickly as the decoding kernel.


def _needs_16_bits(modes: Sequence[Mode]) -> str | None:
    if not set(modes) <= set(SIXTEEN_BIT_MODES):
        return f"only {', '.join(FUSED_MODES)} have kernels"
    if len({mode.dtype for mode in modes}) > 1:
        return "the policy mixes fp16 and bf16; use one of them throughout"
    return None


def _too_few_rows(rows: int) -> str | None:
    if rows < _FEWEST_ROWS:
        return f"{rows} rows are too few for a kernel, which needs {_FEWEST_ROWS}"
    return None


def _attention_refusal(call: AttentionCall) -> str | None:
    spec = call.spec
    if min(spec.scale, spec.score_unit) <= 1e-6 or spec.dropout_rate == 1:
        return "kernels need a scale and a cap above 1e-6, and a dropout rate under 1"
    return _needs_16_bits((spec.forward, spec.backward))


def _decoding_refusal(call: AttentionCall) -> str | None:
    queries, keys = call.shape.queries, call.shape.keys
    if keys < _SHORTEST_CACHE:
        return f"{queries} queries are too few for a kernel, with under {_SHORTEST_CACHE} keys"
    return _attention_refusal(call)


def _linear_refusal(call: LinearCall) -> str | None:
    if Mode.FP8 not in call.modes:
        if reason := _needs_16_bits(call.modes):
            return reason
    elif not set(call.modes) <= {Mode.FP8, Mode.BF16}:
        return "the policy mixes fp8 with a mode other than bf16"
    if call.dtype != (dtype := call.policy.forward.activation_dtype):
        return f"the input is {call.dtype}; cast it to {dtype}, or give the layer that dtype"
    return _too_few_rows(call.rows)


def _emulator(
    name: str, dot: ProductKernel, refusal: Callable[[Mode], str | None] = lambda mode: None
) -> Implementation[ProductCall, ProductKernel]:
    supports = any_value_of("mode", "gemm")
    return Implementation(
        name, lambda: dot, supports, lambda call, card: refusal(call.mode), backends=(name,)
    )


def _race_products(call: Any, rivals: Mapping[str, Entry], card: Card) -> str:
    """cuBLAS counts only if it gives our kernel's bits: some of its kernels slice K among warps."""
    mode, sizes = call.mode, call.gemm
    options = {"dims": sizes.dims, "mode": mode, "dtype": mode.dtype}
    dots = {name: functools.partial(entry.load(), **options) for name, entry in rivals.items()}
    types = [jax.ShapeDtypeStruct(shape, mode.dtype) for shape in (sizes.a_shape, sizes.b_shape)]
    return tuning.fastest(f"{sizes} in {mode}", dots, types, card, call.flops, same_bits=True)


PRODUCT = KernelTable(
    "product",
    (
        xla.ONE_DOT,  # It matches our plain GEMM kernels wherever it has the mode.
        hopper_gemm.PRODUCT,
        *fp8.PRODUCTS,
        gemm.PRODUCT,
        cublas.PRODUCT,
        xla.SEVERAL_DOTS,
        _emulator("emulate", emulate.dot),
        *(_emulator(f"emulate:{name}", x.dot, x.refusal) for name, x in tensor_core.CORES.items()),
    ),
    capability=None,
    race=_race_products,
)
_AFTER_CUDNN = attention.ATTENTION, hopper_attention.PADDING_ATTENTION
ATTENTION = KernelTable(
    "attention", (hopper_attention.ATTENTION, cudnn.ATTENTION, *_AFTER_CUDNN), _attention_refusal
)
CUDNN_FIRST = dataclasses.replace(
    ATTENTION, entries=(cudnn.ATTENTION, hopper_attention.ATTENTION, *_AFTER_CUDNN)
)
DECODING = KernelTable("attention", (attention.DECODING,), _decoding_refusal)

_LIBRARY_MLP = library_mlp(PRODUCT)
DENSE = KernelTable("dense", (hopper_gemm.LINEAR, gemm.LINEAR, TIMED_REFERENCE), _linear_refusal)
MLP = KernelTable("mlp", (hopper_gemm.LINEAR, gemm.LINEAR, _LIBRARY_MLP), _linear_refusal)
GATED_MLP = KernelTable(
    "gated mlp", (hopper_gemm.GATED_LINEAR, gemm.LINEAR, _LIBRARY_MLP), _linear_refusal
)
FP8_DENSE = KernelTable("dense", fp8.LINEARS, _linear_refusal)
FP8_MLP = KernelTable[LinearCall, Any]("mlp", (*fp8.LINEARS, _LIBRARY_MLP), _linear_refusal)
FP8_GATED_MLP = dataclasses.replace(FP8_MLP, operation="gated mlp")
# For an MLP that keeps its hidden layer in fp8, which only these kernels read.
ROUNDED_MLP = KernelTable("mlp", fp8.LINEARS, _linear_refusal)
ADAPTERS = KernelTable("adapters", (hopper_gemm.ADAPTERS,), _linear_refusal)

NORM = KernelTable("norm", (norm.NORM,), lambda call: _too_few_rows(call.inputs.x.shape[0]))
ACTIVATION = KernelTable(
    "activation", (activation.ACTIVATION,), lambda call: _too_few_rows(call.rows)
)
ROPE = KernelTable("rope", (rope.ROPE,))
CROSS_ENTROPY = KernelTable("cross entropy", (cross_entropy.CROSS_ENTROPY,))
