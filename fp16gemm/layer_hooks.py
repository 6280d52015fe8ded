"""What the linen and NNX layers share. No Flax here."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from .attention import dot_product_attention
from .dot import Arithmetic, left_to_jax
from .precision import AUTO, PrecisionLike, is_unset, parse_policy


def check_precision(precision: PrecisionLike) -> None:
    """Rejects a bad name where the layer is built, rather than where it is first called."""
    if not is_unset(precision):
        parse_policy(precision)


def look_up(table: jax.Array, ids: jax.Array, out_sharding: Any = None) -> jax.Array:
    """Rows of `table` in at least fp32, so that the gradients of repeated ids add up in fp32."""
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ValueError(f"Embed takes integer ids; got {ids.dtype} of shape {ids.shape}")
    table = jnp.asarray(table)
    if jnp.issubdtype(table.dtype, jnp.floating) and table.dtype.itemsize < 4:
        table = table.astype(jnp.float32)
    if len(table) == 1:
        return jnp.broadcast_to(table[0], ids.shape + table.shape[1:])
    return table.at[ids].get(mode="fill", out_sharding=out_sharding)


def attend(
    flax_attention: Callable[[], jax.Array],
    operands: tuple[jax.Array, jax.Array, jax.Array],
    precision: PrecisionLike,
    *,
    deterministic: bool,
    dropout_rate: float,
    sow: Callable[[jax.Array], object] | None,
    weights_dtype: DTypeLike,
    **options: Any,
) -> jax.Array:
    """Our attention in a mode. With none, Flax's own, whose dropout masks then stay the same."""
    arithmetic = Arithmetic.of(precision, *operands)
    if arithmetic.policy == AUTO:
        with left_to_jax(arithmetic):
            return flax_attention()
    return dot_product_attention(
        *operands,
        precision=arithmetic,
        dropout_rate=0.0 if deterministic else dropout_rate,
        on_weights=None if sow is None else lambda weights: sow(weights.astype(weights_dtype)),
        **options,
    )
