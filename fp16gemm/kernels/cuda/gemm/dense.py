"""A dense layer's products on the GEMM kernel, with the bias and the activation fused in.

Arrays are matrices in the mode's dtype: `x` is (rows, inputs), `kernel` (inputs, outputs) and
`cotangent` (rows, outputs). Both widths are multiples of 8.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ....numerics.shapes import Gemm
from ....precision import Mode
from ...specs import Activation
from ..activation import pointwise
from ..activation.epilogue import Epilogue, Finished
from .matmul import PLAIN, multiply


def _product(
    a: jax.Array, b: jax.Array, summed: tuple[int, int], mode: Mode, epilogue: Epilogue = PLAIN
) -> Finished:
    gemm = Gemm.of(a.shape, b.shape, (((summed[0],), (summed[1],)), ((), ())))
    result = multiply(a[None], b[None], gemm, mode, a.dtype, epilogue)
    return result._replace(out=result.out[0])


def linear(x: jax.Array, kernel: jax.Array, bias: jax.Array | None, mode: Mode) -> jax.Array:
    return _product(x, kernel, (1, 0), mode, Epilogue(bias)).out


def linear_activation(
    x: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None,
    activation: Activation,
    mode: Mode,
    with_slope: bool,
) -> tuple[jax.Array, jax.Array | None]:
    return _product(x, kernel, (1, 0), mode, Epilogue(bias, activation, with_slope))[:2]


def input_grad(cotangent: jax.Array, kernel: jax.Array, mode: Mode) -> jax.Array:
    return _product(cotangent, kernel, (1, 1), mode).out


def activation_input_grad(
    cotangent: jax.Array, kernel: jax.Array, slope: jax.Array, mode: Mode
) -> tuple[jax.Array, Any]:
    out, _, sums = _product(cotangent, kernel, (1, 1), mode, Epilogue(slope=slope))
    return out, sums


def linear_gate(
    x: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None,
    activation: Activation,
    mode: Mode,
    saves: bool,
) -> tuple[jax.Array, jax.Array]:
    both = linear(x, kernel, None, mode)
    return pointwise.gate(both, bias, activation), both


def gate_input_grad(
    cotangent: jax.Array,
    kernel: jax.Array,
    both: jax.Array,
    bias: jax.Array | None,
    activation: Activation,
    mode: Mode,
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    return pointwise.gate_grad(both, bias, activation, input_grad(cotangent, kernel, mode))


def weight_grads(pairs: Sequence[tuple[jax.Array, jax.Array]], mode: Mode) -> list[jax.Array]:
    return [_product(x, cotangent, (0, 0), mode).out for x, cotangent in pairs]


def weight_and_bias_grads(
    x: jax.Array, cotangent: jax.Array, mode: Mode
) -> tuple[jax.Array, jax.Array]:
    return weight_grads([(x, cotangent)], mode)[0], cotangent.sum(axis=0, dtype=jnp.float32)
