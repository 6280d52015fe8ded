"""An MLP's steps as plain products, each on its usual back end, with our kernels between them.

It has the functions of `mma.dense`, and wins where a library's GEMM is enough faster than ours to
pay for one more pass over memory.
"""

from __future__ import annotations

from collections.abc import Sequence

import jax

from ..kernels.cuda.activation import pointwise
from ..kernels.specs import Activation
from ..numerics.shapes import Gemm
from ..precision import Mode
from ..runtime.card import target_card
from .choice import BACKENDS, Request, route


def _product(a: jax.Array, b: jax.Array, summed: tuple[int, int], mode: Mode) -> jax.Array:
    dims = ((summed[0],), (summed[1],)), ((), ())
    backend, mode, _ = route(mode, Request(), target_card(), Gemm.of(a.shape, b.shape, dims))
    return BACKENDS[backend].dot(a, b, dims, mode, a.dtype)


def linear(
    x: jax.Array, kernel: jax.Array, bias: None, mode: Mode, saves: bool = False
) -> jax.Array:
    return _product(x, kernel, (1, 0), mode)


def linear_activation(
    x: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None,
    activation: Activation,
    mode: Mode,
    with_slope: bool,
) -> tuple[jax.Array, jax.Array | None]:
    return pointwise.activate(linear(x, kernel, None, mode), bias, activation, with_slope)


def input_grad(cotangent: jax.Array, kernel: jax.Array, mode: Mode) -> jax.Array:
    return _product(cotangent, kernel, (1, 1), mode)


def activation_input_grad(
    cotangent: jax.Array, kernel: jax.Array, slope: jax.Array, mode: Mode
) -> tuple[jax.Array, jax.Array]:
    return pointwise.activate_grad(input_grad(cotangent, kernel, mode), slope)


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
    return [_product(x, cotangent, (0, 0), mode) for x, cotangent in pairs]
