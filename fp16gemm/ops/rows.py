"""What the operations on rows share: each takes (..., features), and kernels take a matrix."""

from typing import Any

import jax
import jax.numpy as jnp

from ..sharding.rule import axes_in_type


def as_rows(x: jax.Array) -> jax.Array:
    """(..., features) as (rows, features)."""
    return x[None] if x.ndim == 1 else jax.lax.collapse(x, 0, x.ndim - 1)


def can_merge(x: jax.Array, first_of_second: int) -> bool:
    """Whether `x` can become a matrix: an explicit mesh may split only each group's first axis."""
    split = axes_in_type(jax.typeof(x))
    return not any(axes for i, axes in enumerate(split) if i not in (0, first_of_second))


def check_shapes(x: jax.Array, **expected: tuple[Any, tuple[int, ...]]) -> None:
    """Checks `x`, and each named `(array, shape)` whose array is given."""
    if x.ndim == 0 or not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"x must be a float array of shape (..., features); got {jax.typeof(x)}")
    for name, (array, shape) in expected.items():
        if array is not None and array.shape != shape:
            raise ValueError(f"with x of shape {x.shape}, {name} must be {shape}: {array.shape}")
