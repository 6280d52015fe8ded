"""The 16-bit GEMM on `mma.sync`, alone and with a layer's bias and activation."""

from ....precision import ROLES, SIXTEEN_BIT_MODES
from ....runtime.card import AMPERE, Card
from ...implementation import Implementation, any_value_of
from ...protocols import LinearKernels, ProductKernel
from ...specs import LinearCall, ProductCall
from .. import ACTIVATIONS, MMA
from . import dense, matmul


def _refusal(call: LinearCall, card: Card) -> str | None:
    if any(side % 8 for kernel in call.kernels for side in kernel):
        return "it needs widths that are multiples of 8"
    return card.lacks(AMPERE)


PRODUCT = Implementation[ProductCall, ProductKernel](
    "mma",
    lambda: matmul.dot,
    {"mode": SIXTEEN_BIT_MODES, **any_value_of("gemm")},
    lambda call, card: card.lacks(AMPERE),
    is_timed=True,
    **MMA,
)
_SUPPORTS = {
    **dict.fromkeys(ROLES, SIXTEEN_BIT_MODES),
    **any_value_of("dtype", "rows", "kernels", "gated"),
    "activation": (None, *ACTIVATIONS),
}
LINEAR = Implementation[LinearCall, LinearKernels](
    "mma", dense.Layers, _SUPPORTS, _refusal, is_timed=True, **MMA
)
