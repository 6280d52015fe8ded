"""An MLP as plain products, each on its usual back end, with our kernels between them.

It wins where a library's GEMM is enough faster than ours to pay for one more pass over memory.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from ..kernels.cuda import ACTIVATIONS
from ..kernels.cuda.activation import pointwise
from ..kernels.implementation import Implementation, any_value_of
from ..kernels.protocols import LinearKernels, ProductKernel
from ..kernels.specs import Activation, LinearCall, ProductCall
from ..numerics.shapes import Gemm
from ..precision import ROLES, Mode
from ..runtime.card import Card, target_card
from .request import Request
from .select import KernelTable, select


@dataclasses.dataclass(frozen=True)
class _Kernels:
    products: KernelTable[ProductCall, ProductKernel]

    def _product(self, a: Array, b: Array, summed: tuple[int, int], mode: Mode) -> Array:
        dims = ((summed[0],), (summed[1],)), ((), ())
        call = ProductCall(mode, Gemm.of(a.shape, b.shape, dims))
        dot = select(self.products, call, Request(), target_card()).implementation.load()
        return dot(a, b, dims, mode, a.dtype)

    def linear(self, x: Array, kernel: Array, bias: Array | None, mode: Mode) -> Array:
        out = self._product(x, kernel, (1, 0), mode)
        return out if bias is None else out + bias.astype(out.dtype)

    def input_grad(self, cotangent: Array, kernel: Array, mode: Mode) -> Array:
        return self._product(cotangent, kernel, (1, 1), mode)

    def weight_grads(self, pairs: Sequence[tuple[Array, Array]], mode: Mode) -> list[Array]:
        return [self._product(x, cotangent, (0, 0), mode) for x, cotangent in pairs]

    def weight_and_bias_grads(self, x: Array, cotangent: Array, mode: Mode) -> tuple[Array, Array]:
        return self._product(x, cotangent, (0, 0), mode), cotangent.sum(axis=0, dtype=jnp.float32)

    def linear_activation(
        self,
        x: Array,
        kernel: Array,
        bias: Array | None,
        activation: Activation,
        mode: Mode,
        saves: bool,
    ) -> tuple[Array, Array | None]:
        return pointwise.activate(self.linear(x, kernel, None, mode), bias, activation, saves)

    def activation_input_grad(
        self, cotangent: Array, kernel: Array, slope: Array, mode: Mode
    ) -> tuple[Array, Array]:
        return pointwise.activate_grad(self.input_grad(cotangent, kernel, mode), slope)

    def linear_gate(
        self,
        x: Array,
        kernel: Array,
        bias: Array | None,
        activation: Activation,
        mode: Mode,
        saves: bool,
    ) -> tuple[Array, Array]:
        both = self.linear(x, kernel, None, mode)
        return pointwise.gate(both, bias, activation), both

    def gate_input_grad(
        self,
        cotangent: Array,
        kernel: Array,
        both: Array,
        bias: Array | None,
        activation: Activation,
        mode: Mode,
    ) -> tuple[Array, Array, Array | None]:
        return pointwise.gate_grad(both, bias, activation, self.input_grad(cotangent, kernel, mode))


def _refusal(call: LinearCall, card: Card) -> str | None:
    if lack := card.lacks(max(mode.info.capability for mode in call.modes)):
        return f"in {call.policy} {lack}"
    if any(side % 8 for kernel in call.kernels for side in kernel):
        return "it needs widths that are multiples of 8"
    return None


def library_mlp(
    products: KernelTable[ProductCall, ProductKernel],
) -> Implementation[LinearCall, LinearKernels]:
    return Implementation(
        "plain GEMMs and mma",
        lambda: _Kernels(products),
        {**any_value_of(*ROLES, "dtype", "rows", "kernels", "gated"), "activation": ACTIVATIONS},
        _refusal,
        needs=("mma",),
        multiplies=False,
        is_timed=True,
    )
