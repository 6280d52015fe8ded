"""An MLP as plain products, each on its usual back end, with our kernels between them.

It wins where a library's GEMM is enough faster than ours to pay for one more pass over memory.
"""

from jax import Array

from ..kernels.cuda import ACTIVATIONS
from ..kernels.cuda.activation import pointwise
from ..kernels.cuda.activation.epilogue import Epilogue, Finished
from ..kernels.cuda.gemm.dense import Layers
from ..kernels.implementation import Implementation, any_value_of
from ..kernels.protocols import LinearKernels, ProductKernel
from ..kernels.specs import LinearCall, ProductCall
from ..numerics.shapes import Gemm
from ..precision import ROLES, Mode
from ..runtime.card import Card, target_card
from .request import Request
from .select import KernelTable, select


def _refusal(call: LinearCall, card: Card) -> str | None:
    if lack := card.lacks(max(mode.info.capability for mode in call.modes)):
        return f"in {call.policy} {lack}"
    if any(side % 8 for kernel in call.kernels for side in kernel):
        return "it needs widths that are multiples of 8"
    return None


def library_mlp(
    products: KernelTable[ProductCall, ProductKernel],
) -> Implementation[LinearCall, LinearKernels]:
    def multiply(a: Array, b: Array, gemm: Gemm, mode: Mode, epilogue: Epilogue) -> Finished:
        entry = select(products, ProductCall(mode, gemm), Request(), target_card()).implementation
        out = entry.load()(a, b, gemm.dims, mode, a.dtype)
        return pointwise.finish(out[0], epilogue) if epilogue.label else Finished(out, None, None)

    return Implementation(
        "plain GEMMs and mma",
        lambda: Layers(multiply),
        {**any_value_of(*ROLES, "dtype", "rows", "kernels", "gated"), "activation": ACTIVATIONS},
        _refusal,
        needs=("mma",),
        multiplies=False,
        is_timed=True,
    )
