"""Attention scores that depend on how far apart two tokens are, for MPNet and DeBERTa.

A packed example's tokens lie side by side, so their columns are as far apart as their positions.
"""

import jax
import numpy as np


def offsets(length: int) -> np.ndarray:
    """Every `column - row` of a square of this length, in order, and one more for an even count."""
    return np.arange(1 - length, length + 1)


def by_column(values: jax.Array) -> jax.Array:
    """From each row's value at each of `offsets`, (..., length, 2 * length), to the square.

    Each row starts one place earlier than the last, which a reshape does. A look-up would do it
    too, but its gradient is a scatter, which is slow and sums in no fixed order.
    """
    *leading, length, _ = values.shape
    flat = values.reshape(*leading, -1)[..., length - 1 : -1]
    return flat.reshape(*leading, length, 2 * length - 1)[..., :length]
