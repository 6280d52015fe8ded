"""Dropout masks that a kernel can rebuild with one multiplication for each element.

A JAX key gives each row and each column a random odd 32-bit word, and an element is kept if the
product of its two words, modulo 2³², reaches a threshold. Multiplying by an odd number permutes
the odd words, so the elements of any row, and of any column, are independent and uniform. The mask
is never stored, and is the same on every back end.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike


class DropoutSeeds(NamedTuple):
    """For an array of shape (..., n): `rows` is (...) and `columns` is (n,), both int32."""

    rows: jax.Array
    columns: jax.Array


class Words(NamedTuple):
    """Random words that were drawn from a key ahead of time, and go wherever it would."""

    values: jax.Array  # int32, at least as many as `count_words` asks for.


KeyOrWords: TypeAlias = jax.Array | Words


def check_rate(rate: ArrayLike) -> float:
    """The rate as a Python number, which kernels are compiled for."""
    if isinstance(rate, jax.core.Tracer):
        raise TypeError("dropout_rate cannot be traced; make it a static argument of jit")
    value = float(rate)  # type: ignore[arg-type]
    if not 0 <= value <= 1:
        raise ValueError(f"dropout_rate must lie between 0 and 1; got {rate}")
    return value


def count_words(shape: Sequence[int]) -> int:
    return math.prod(shape[:-1]) + shape[-1]


def _words(key: jax.Array, count: int) -> jax.Array:
    return jax.random.bits(key, (count,), jnp.uint32).view(jnp.int32)


def draw_ahead(keys: jax.Array, shape: Sequence[int]) -> list[Words]:
    """For each key, enough words for an array of this shape or a smaller one.

    XLA compiles a copy of the generator for each draw, which for a draw in every layer is a third
    of its work on a training step. This is one draw.
    """
    return list(map(Words, jnp.unstack(jax.vmap(lambda k: _words(k, count_words(shape)))(keys))))


def draw(key: KeyOrWords | None, rate: float, shape: Sequence[int]) -> DropoutSeeds | None:
    """The seeds for an array of this shape, or None if nothing is dropped."""
    if check_rate(rate) == 0:
        return None
    if key is None:
        raise ValueError(f"dropout_rate={rate} needs a key: pass dropout_rng")
    rows, count = math.prod(shape[:-1]), count_words(shape)
    words = key.values if isinstance(key, Words) else _words(key, count)
    return DropoutSeeds(words[:rows].reshape(shape[:-1]) | 1, words[rows:count] | 1)


def threshold(rate: float) -> np.int32:
    """An element is kept if its signed product is above this."""
    return np.int32(min(round(float(rate) * 2**32), 2**32 - 1) - 2**31)


def gain(rate: float) -> float:
    """The factor on the kept elements."""
    return 1 / (1 - rate) if rate < 1 else 0.0


def apply(x: jax.Array, seeds: DropoutSeeds | None, rate: float) -> jax.Array:
    if seeds is None:
        return x
    rows = seeds.rows[..., None]
    keep = rows * seeds.columns.reshape(*[1] * seeds.rows.ndim, -1) > threshold(rate)
    return jnp.where(keep, x * gain(float(rate)), 0)


def dropout(x: jax.Array, rate: float, key: KeyOrWords | None) -> jax.Array:
    """Zeroes that share of `x`, as the fused kernels would, and scales up the rest."""
    return apply(x, draw(key, rate, x.shape), rate)
