"""fp8's casts and its GEMM: on `wgmma` for the back end `hopper`, and else on `mma.sync`."""

import functools

from ....numerics.fp8 import RUN
from ....precision import ROLES, Mode
from ...implementation import Implementation, any_value_of
from ...protocols import ProductKernel, RoundingKernels
from ...specs import LinearCall, ProductCall
from .. import ACTIVATIONS
from . import fp8_matmul
from .fp8_dense import Layers
from .fp8_wgmma import on_wgmma


def _refusal(call: LinearCall, card: object) -> str | None:
    if any(side % RUN for kernel in call.kernels for side in kernel):
        return f"in fp8 it needs widths that are multiples of {RUN}"
    return None


def _product(name: str, launch: fp8_matmul.Launch) -> Implementation[ProductCall, ProductKernel]:
    dot = functools.partial(fp8_matmul.dot, launch)
    supports = {"mode": (Mode.FP8,), **any_value_of("gemm")}
    return Implementation(
        name, lambda: dot, supports, needs=(name, "fp8"), backends=(name,), compiles_quickly=True
    )


def _linear(name: str, launch: fp8_matmul.Launch) -> Implementation[LinearCall, RoundingKernels]:
    return Implementation(
        name,
        lambda: Layers(launch, saves=False),
        {
            **dict.fromkeys(ROLES, (Mode.FP8,)),
            **any_value_of("dtype", "rows", "kernels", "gated"),
            "activation": (None, *ACTIVATIONS),
        },
        _refusal,
        needs=(name, "fp8", "mma"),
        backends=(name,),
        compiles_quickly=True,
        load_for_training=lambda: Layers(launch, saves=True),
    )


_LAUNCHES = {"hopper": on_wgmma, "mma": fp8_matmul.on_mma_sync}
PRODUCTS = tuple(_product(*own) for own in _LAUNCHES.items())
LINEARS = tuple(_linear(*own) for own in _LAUNCHES.items())
