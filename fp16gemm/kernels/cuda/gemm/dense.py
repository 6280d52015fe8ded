"""A dense layer's products, as `LinearKernels`. Both widths are multiples of 8."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from ....numerics.shapes import Gemm
from ....precision import Mode
from ...specs import Activation
from ..activation import pointwise
from ..activation.epilogue import Epilogue, Finished
from .matmul import PLAIN, multiply


def _on_our_gemm(a: Array, b: Array, gemm: Gemm, mode: Mode, epilogue: Epilogue) -> Finished:
    return multiply(a, b, gemm, mode, a.dtype, epilogue)


@dataclasses.dataclass(frozen=True)
class Layers:
    """`multiply` gives the finished product of two batches of one matrix."""

    multiply: Callable[[Array, Array, Gemm, Mode, Epilogue], Finished] = _on_our_gemm

    def _product(
        self, a: Array, b: Array, summed: tuple[int, int], mode: Mode, epilogue: Epilogue = PLAIN
    ) -> Finished:
        gemm = Gemm.of(a.shape, b.shape, (((summed[0],), (summed[1],)), ((), ())))
        result = self.multiply(a[None], b[None], gemm, mode, epilogue)
        return result._replace(out=result.out[0])

    def linear(self, x: Array, kernel: Array, bias: Array | None, mode: Mode) -> Array:
        return self._product(x, kernel, (1, 0), mode, Epilogue(bias)).out

    def input_grad(self, cotangent: Array, kernel: Array, mode: Mode) -> Array:
        return self._product(cotangent, kernel, (1, 1), mode).out

    def weight_grads(self, pairs: Sequence[tuple[Array, Array]], mode: Mode) -> list[Array]:
        return [self._product(x, cotangent, (0, 0), mode).out for x, cotangent in pairs]

    def weight_and_bias_grads(self, x: Array, cotangent: Array, mode: Mode) -> tuple[Array, Array]:
        (kernel_grad,) = self.weight_grads([(x, cotangent)], mode)
        return kernel_grad, cotangent.sum(axis=0, dtype=jnp.float32)

    def linear_activation(
        self, x: Array, kernel: Array, bias: Array | None, kind: Activation, mode: Mode, saves: bool
    ) -> tuple[Array, Array | None]:
        return self._product(x, kernel, (1, 0), mode, Epilogue(bias, kind, saves))[:2]

    def activation_input_grad(
        self, cotangent: Array, kernel: Array, slope: Array, mode: Mode
    ) -> tuple[Array, Any]:
        out, _, sums = self._product(cotangent, kernel, (1, 1), mode, Epilogue(slope=slope))
        return out, sums

    def linear_gate(
        self, x: Array, kernel: Array, bias: Array | None, kind: Activation, mode: Mode, saves: bool
    ) -> tuple[Array, Array]:
        both = self.linear(x, kernel, None, mode)
        return pointwise.gate(both, bias, kind), both

    def gate_input_grad(
        self,
        grad: Array,
        kernel: Array,
        both: Array,
        bias: Array | None,
        kind: Activation,
        mode: Mode,
    ) -> tuple[Array, Array, Array | None]:
        return pointwise.gate_grad(both, bias, kind, self.input_grad(grad, kernel, mode))
