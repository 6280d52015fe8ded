"""Our kernels in CUDA C++, for every NVIDIA card since Turing. They are compiled on first use.

Each operation's folder has its `.cu` files, the Python that launches them and, in `__init__.py`,
what they support. Users know them as the back end `mma`, after the instruction that their GEMM and
attention run on. Those that need no tensor core serve the back end `hopper` too.
"""

from typing import Any

import jax.numpy as jnp

from ...runtime import cuda_libraries
from ...runtime.card import TURING, Capability, Card, assumed_card

FLOATS = (jnp.float16, jnp.bfloat16, jnp.float32)
ACTIVATIONS = ("gelu", "gelu_tanh", "relu", "maximum", "silu")
# Fields of an `Implementation` on tensor cores, and of one that needs none.
MMA: dict[str, Any] = {"needs": ("mma",), "backends": ("mma",), "compiles_quickly": True}
EVERY_CARD: dict[str, Any] = {**MMA, "backends": ("hopper", "mma")}


def refusal(card: Card, capability: Capability = TURING) -> str | None:
    """Why none of these kernels, or none that needs that capability, can run."""
    if lack := card.lacks(capability):
        return lack
    if cuda_libraries.load("nvrtc") is None and card != assumed_card():
        return "it needs NVRTC, which pip install 'jax[cuda13]' brings"
    return None
