"""A dense layer's products in fp8, as `RoundingKernels`.

Arrays are bf16 matrices whose widths are multiples of 128. Each is rounded by rows and by columns
in one pass, which the forward and the backward pass both ask for. XLA runs like calls once, so a
weight is cast once a step, and an input is kept in fp8 alone.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp

from ....numerics.fp8 import RUN
from ....numerics.shapes import pad_to, round_up
from ....precision import Mode
from ...specs import Activation
from ..activation import pointwise
from ..activation.epilogue import Epilogue
from . import fp8_gate
from .fp8_matmul import Launch, multiply, weight_gradient
from .fp8_tiles import Operand, Results, Side, Wanted, cast

_BF16 = Wanted(jnp.bfloat16)
# What the three products need: x · kernel, cotangent · kernelᵀ and xᵀ · cotangent.
_INPUT = Wanted(by_rows=Side.LEFT, by_columns=Side.LEFT)
_KERNEL = Wanted(by_rows=Side.RIGHT, by_columns=Side.RIGHT)
_COTANGENT = Wanted(by_rows=Side.LEFT, by_columns=Side.RIGHT, column_sums=True)
# What the first needs, where no backward pass follows.
_FORWARD_INPUT, _FORWARD_KERNEL = Wanted(by_rows=Side.LEFT), Wanted(by_columns=Side.RIGHT)


class Rounded(NamedTuple):
    """A matrix of `rows` rows that a kernel has left in fp8. It goes wherever an array does."""

    rows: int
    by_rows: Operand
    by_columns: Operand

    @classmethod
    def of(cls, rows: int, results: Results) -> Self:
        return cls(rows, results.by_rows, results.by_columns)


Matrix: TypeAlias = jax.Array | Rounded


def _in_whole_tiles(x: jax.Array) -> jax.Array:
    return pad_to(x, (round_up(len(x), RUN), x.shape[1]))


def _rounded(x: Matrix, wanted: Wanted) -> Rounded:
    return x if isinstance(x, Rounded) else Rounded.of(len(x), cast(_in_whole_tiles(x), wanted))


def _backward_operands(cotangent: Matrix, kernel: jax.Array) -> tuple[int, Operand, Operand]:
    left = _rounded(cotangent, _COTANGENT)
    return left.rows, left.by_rows, _rounded(kernel, _KERNEL).by_rows


@dataclasses.dataclass(frozen=True)
class Layers:
    """On one GEMM kernel. `mode` is always fp8."""

    launch: Launch
    saves: bool = True  # Whether a backward pass follows.
    rounds_gate_grads: bool = True  # Or leaves them in bf16, for a reader other than a GEMM.

    def _forward_operands(self, x: Matrix, kernel: jax.Array) -> tuple[int, Operand, Operand]:
        x = _rounded(x, _INPUT if self.saves else _FORWARD_INPUT)
        right = _rounded(kernel, _KERNEL if self.saves else _FORWARD_KERNEL)
        return x.rows, x.by_rows, right.by_columns

    def _forward(
        self, x: Matrix, kernel: jax.Array, wanted: Wanted, epilogue: Epilogue
    ) -> tuple[int, Results]:
        rows, left, right = self._forward_operands(x, kernel)
        return rows, multiply(self.launch, left, right, wanted, epilogue)

    def _backward(
        self, cotangent: Matrix, kernel: jax.Array, wanted: Wanted, epilogue: Epilogue
    ) -> tuple[int, Results]:
        rows, left, right = _backward_operands(cotangent, kernel)
        return rows, multiply(self.launch, left, right, wanted, epilogue)

    def linear(self, x: Matrix, kernel: jax.Array, bias: jax.Array | None, mode: Mode) -> jax.Array:
        rows, results = self._forward(x, kernel, _BF16, Epilogue(bias))
        return results.out[0, :rows]

    def linear_activation(
        self,
        x: jax.Array,
        kernel: jax.Array,
        bias: jax.Array | None,
        activation: Activation,
        mode: Mode,
        with_slope: bool,
    ) -> tuple[jax.Array, jax.Array | None]:
        epilogue = Epilogue(bias, activation, with_slope)
        rows, results = self._forward(x, kernel, _BF16, epilogue)
        return results.out[0, :rows], results.slope[:rows] if with_slope else None

    def rounded_activation(
        self, x: jax.Array, kernel: jax.Array, bias: jax.Array | None, activation: Activation
    ) -> tuple[Rounded, jax.Array]:
        wanted = _INPUT if self.saves else _FORWARD_INPUT
        rows, results = self._forward(x, kernel, wanted, Epilogue(bias, activation, self.saves))
        return Rounded.of(rows, results), results.slope

    def input_grad(self, cotangent: Matrix, kernel: jax.Array, mode: Mode) -> jax.Array:
        rows, results = self._backward(cotangent, kernel, _BF16, Epilogue())
        return results.out[0, :rows]

    def activation_input_grad(
        self, cotangent: jax.Array, kernel: jax.Array, slope: jax.Array, mode: Mode
    ) -> tuple[Rounded, jax.Array]:
        epilogue = Epilogue(slope=_in_whole_tiles(slope))
        rows, results = self._backward(cotangent, kernel, _COTANGENT, epilogue)
        return Rounded.of(rows, results), results.column_sums

    def linear_gate(
        self,
        x: jax.Array,
        kernel: jax.Array,
        bias: jax.Array | None,
        activation: Activation,
        mode: Mode,
        saves: bool,
    ) -> tuple[Matrix, jax.Array | None]:
        """Gated models seldom have a bias. With one, the hidden layer passes through bf16."""
        if bias is not None:
            both = self.linear(x, kernel, None, mode)
            return pointwise.gate(both, bias, activation), both
        rows, left, right = self._forward_operands(x, kernel)
        results = fp8_gate.gate(self.launch, left, right, activation, saves)
        return Rounded.of(rows, results), results.out[0, :rows] if saves else None

    def gate_input_grad(
        self,
        cotangent: jax.Array,
        kernel: jax.Array,
        both: jax.Array,
        bias: jax.Array | None,
        activation: Activation,
        mode: Mode,
    ) -> tuple[jax.Array | Operand, Matrix, jax.Array | None]:
        if bias is not None or not self.rounds_gate_grads:
            hidden_grad = self.input_grad(cotangent, kernel, mode)
            return pointwise.gate_grad(both, bias, activation, hidden_grad)
        rows, left, right = _backward_operands(cotangent, kernel)
        both = _in_whole_tiles(both)
        hidden, grad = fp8_gate.gate_grad(self.launch, left, right, both, activation)
        return hidden, Rounded.of(rows, grad), None

    def weight_grads(
        self, pairs: Sequence[tuple[jax.Array | Operand, Matrix]], mode: Mode
    ) -> list[jax.Array]:
        """An input may already be an operand by columns."""
        grads = []
        for x, cotangent in pairs:
            left = x if isinstance(x, Operand) else _rounded(x, _INPUT).by_columns
            right = _rounded(cotangent, _COTANGENT).by_columns
            grads.append(weight_gradient(self.launch, left, right))
        return grads

    def weight_and_bias_grads(
        self, x: jax.Array, cotangent: jax.Array, mode: Mode
    ) -> tuple[jax.Array, jax.Array]:
        sums = cast(_in_whole_tiles(cotangent), _COTANGENT).column_sums
        return self.weight_grads([(x, cotangent)], mode)[0], sums
