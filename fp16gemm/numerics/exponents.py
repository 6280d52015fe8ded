"""Scaling by powers of two, which rounds nothing."""

import jax
import jax.numpy as jnp
from jax import lax


def power_of_two(exponent: jax.Array) -> jax.Array:
    """In fp32, for int32 exponents from -126 to 127."""
    return lax.bitcast_convert_type((exponent + 127) << 23, jnp.float32)


def rescale(x: jax.Array, exponent: jax.Array) -> jax.Array:
    """`x * 2**exponent`, in two steps because that factor may itself be out of fp32's range."""
    half = exponent >> 1
    return x * power_of_two(half) * power_of_two(exponent - half)
