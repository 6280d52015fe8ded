"""Activations and their slopes, in few instructions, for a GEMM's epilogue. All take fp32."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from ...specs import Activation

# A minimax fit of log2 P(Z > a) for a standard normal Z, highest power first. The exact GELU
# and its slope follow from it within 1e-6, in a third of the instructions of `erf`.
_LOG2_TAIL = (-5.05114788e-4, 7.31051276e-3, -5.23976625e-2, -0.459371627, -1.15106601, -1.0)


def _gelu(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    distance = jnp.abs(x)
    exponent = distance * _LOG2_TAIL[0] + _LOG2_TAIL[1]
    for coefficient in _LOG2_TAIL[2:]:
        exponent = distance * exponent + coefficient
    tail = jnp.exp2(exponent)
    cdf = jnp.where(x > 0, 1 - tail, tail)
    density = jnp.exp2(x * x * (-0.5 / math.log(2)) - 0.5 * math.log2(2 * math.pi))
    return x * cdf, x * density + cdf


def _sigmoid(x: jax.Array) -> jax.Array:
    # Mosaic's division is a subroutine, and its tanh has 11 bits. This is one instruction with 22.
    root = lax.rsqrt(1 + jnp.exp2(x * (-1 / math.log(2))))
    return root * root


def _silu(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    gate = _sigmoid(x)
    value = x * gate
    return value, gate + value * (1 - gate)


def _gelu_tanh(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    # (1 + tanh(u)) / 2 is sigmoid(2u).
    linear = 2 * math.sqrt(2 / math.pi)
    cubic, square = 0.044715 * linear, x * x
    gate = _sigmoid(x * (square * cubic + linear))
    value = x * gate
    return value, gate + value * (1 - gate) * (square * (3 * cubic) + linear)


def _relu(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    slope = jnp.where(x > 0, jnp.float32(1), jnp.float32(0))
    return jnp.where(x < 0, 0.0, x), slope  # A NaN stays, so that loss scaling sees it.


def _maximum(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    value, slope = _relu(x)
    return value, jnp.where(x == 0, 0.5, slope)


VALUE_AND_SLOPE: dict[Activation, Callable[[jax.Array], tuple[jax.Array, jax.Array]]] = {
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "relu": _relu,
    "maximum": _maximum,
    "silu": _silu,
}
