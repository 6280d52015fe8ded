"""The 16-bit GEMM on `wgmma`, alone and with a layer's bias and activation."""

import dataclasses

from ....precision import ROLES, SIXTEEN_BIT_MODES, Mode
from ....runtime.card import Card
from ...implementation import Implementation, any_value_of
from ...protocols import AdapterKernel, LinearKernels, ProductKernel
from ...specs import LinearCall, ProductCall
from .. import HOPPER

_REPAYS_ONE_READING = 2**24  # Elements.
_HIGHEST_RANK = 24  # Beside the adapter kernel's stages, shared memory has no room for more.


def _load_product() -> ProductKernel:
    from . import matmul

    return matmul.dot


def _load_linear() -> LinearKernels:
    from . import dense

    return dense


def _load_adapters() -> AdapterKernel:
    from . import adapters

    return adapters.gradients


def _adapters_refusal(call: LinearCall, card: Card) -> str | None:
    (inputs, rank), (_, outputs) = call.kernels
    widest = max(inputs, outputs)
    if call.rows % 64 or widest % 64 or rank > _HIGHEST_RANK:
        return f"it needs a rank up to {_HIGHEST_RANK}, and rows and a width in multiples of 64"
    if widest < 512 or call.rows * widest < _REPAYS_ONE_READING:
        return "arrays this small are read again from the L2 cache"
    return None


def _refusal(call: LinearCall, card: Card) -> str | None:
    if any(side % 8 for kernel in call.kernels for side in kernel):
        return "it needs widths that are multiples of 8"
    return None


PRODUCT = Implementation[ProductCall, ProductKernel](
    "hopper",
    _load_product,
    {"mode": (*SIXTEEN_BIT_MODES, Mode.FP16X3), **any_value_of("gemm")},
    **HOPPER,
)
_SUPPORTS = {
    **dict.fromkeys(ROLES, SIXTEEN_BIT_MODES),
    **any_value_of("dtype", "rows", "kernels", "gated"),
    "activation": (None, "gelu", "gelu_tanh", "relu", "maximum", "silu"),
}
LINEAR = Implementation("hopper", _load_linear, _SUPPORTS, _refusal, **HOPPER)
# A gate that this GEMM does not fuse is `mma`'s kernel.
GATED_LINEAR = dataclasses.replace(LINEAR, needs=("hopper", "mma"))
# It splits its sums among blocks, which only an fp32 accumulator allows.
ADAPTERS = Implementation(
    "hopper",
    _load_adapters,
    {
        **dict.fromkeys(ROLES, (Mode.BF16, Mode.FP16_ACC32)),
        **any_value_of("dtype", "rows", "kernels"),
    },
    _adapters_refusal,
    **HOPPER,
)
