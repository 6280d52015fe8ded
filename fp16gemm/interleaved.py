"""MXNet's four interleaved attention matmuls, under MXNet's names and with its layouts.

T is the query length, S the key length, B the batch, H the heads and D the head size. A last axis
of H·3·D holds q, k and v for each head in turn, and one of H·2·D holds k and v. Scores have one
axis for batch and heads, indexed ``b·H + h``. There is no mask, softmax or dropout here.
"""

import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from .core.dot import Arithmetic
from .core.einsum import einsum
from .precision import Mode, PrecisionLike

__all__ = [
    "interleaved_matmul_encdec_qk",
    "interleaved_matmul_encdec_valatt",
    "interleaved_matmul_selfatt_qk",
    "interleaved_matmul_selfatt_valatt",
]


def _floats(name: str, x: ArrayLike) -> jax.Array:
    x = jnp.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"{name} must hold floats; got {x.dtype} of shape {x.shape}")
    return x


def _unpack(name: str, packed: ArrayLike, heads: int, parts: int) -> tuple[jax.Array, ...]:
    """Each of the interleaved parts, as (length, B, H, D)."""
    x = _floats(name, packed)
    if heads < 1 or x.ndim != 3 or x.shape[2] == 0 or x.shape[2] % (heads * parts):
        raise ValueError(
            f"{name} must be (length, batch, {heads} heads * {parts} * dim): {x.shape}"
        )
    return jnp.unstack(x.reshape(*x.shape[:2], heads, parts, x.shape[2] // (heads * parts)), axis=3)


def _scores(query: jax.Array, key: jax.Array, precision: PrecisionLike) -> jax.Array:
    if query.shape[1:] != key.shape[1:]:
        raise ValueError(
            "queries and keys must agree in batch and dim; as (length, batch, heads, dim) "
            f"they are {query.shape} and {key.shape}"
        )
    arithmetic, dtype = Arithmetic.of(precision, query, key), jnp.result_type(query, key)
    length, batch, heads, dim = query.shape
    # Unscaled scores can overflow an fp16 accumulator. A power of two rounds nothing.
    is_narrow = arithmetic.policy.forward == Mode.TRUE_FP16
    early = 2.0 ** -math.ceil(math.log2(dim) / 2) if is_narrow else 1.0
    scores = einsum(
        "tbhd,sbhd->bhts",
        query * early,
        key,
        precision=arithmetic.without_weight(),
        preferred_element_type=jnp.promote_types(dtype, jnp.float32),
    )
    scores = (scores * (dim**-0.5 / early)).astype(dtype)
    return scores.reshape(batch * heads, length, len(key))


def _mix(
    value: jax.Array, attention: ArrayLike, length: int | None, precision: PrecisionLike
) -> jax.Array:
    weights, (keys, batch, heads, dim) = _floats("attention", attention), value.shape
    if length is None and weights.ndim == 3:
        length = weights.shape[1]
    if weights.shape != (batch * heads, length, keys):
        expected = f"({batch * heads}, {'T' if length is None else length}, {keys})"
        raise ValueError(f"attention must be (batch * heads, T, S) = {expected}: {weights.shape}")
    weights = weights.reshape(batch, heads, length, keys)
    arithmetic = Arithmetic.of(precision, weights, value).without_weight()
    out = einsum("bhts,sbhd->tbhd", weights, value, precision=arithmetic)
    return out.reshape(length, batch, heads * dim)


def interleaved_matmul_selfatt_qk(
    queries_keys_values: ArrayLike, heads: int, *, precision: PrecisionLike = None
) -> jax.Array:
    """The scores q·kᵀ/√D of self-attention: (T, B, H·3·D) to (B·H, T, T)."""
    query, key, _ = _unpack("queries_keys_values", queries_keys_values, heads, 3)
    return _scores(query, key, precision)


def interleaved_matmul_selfatt_valatt(
    queries_keys_values: ArrayLike,
    attention: ArrayLike,
    heads: int,
    *,
    precision: PrecisionLike = None,
) -> jax.Array:
    """The values weighted by `attention`: (T, B, H·3·D) and (B·H, T, T) to (T, B, H·D)."""
    *_, value = _unpack("queries_keys_values", queries_keys_values, heads, 3)
    return _mix(value, attention, len(value), precision)


def interleaved_matmul_encdec_qk(
    queries: ArrayLike, keys_values: ArrayLike, heads: int, *, precision: PrecisionLike = None
) -> jax.Array:
    """The scores q·kᵀ/√D of cross-attention: (T, B, H·D) and (S, B, H·2·D) to (B·H, T, S)."""
    (query,) = _unpack("queries", queries, heads, 1)
    key, _ = _unpack("keys_values", keys_values, heads, 2)
    return _scores(query, key, precision)


def interleaved_matmul_encdec_valatt(
    keys_values: ArrayLike, attention: ArrayLike, heads: int, *, precision: PrecisionLike = None
) -> jax.Array:
    """The values weighted by `attention`: (S, B, H·2·D) and (B·H, T, S) to (T, B, H·D)."""
    _, value = _unpack("keys_values", keys_values, heads, 2)
    return _mix(value, attention, None, precision)
