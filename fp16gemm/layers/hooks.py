"""The hooks that turn Flax's own layers, in linen and in NNX, into ours."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen
from jax.typing import DTypeLike

from ..core.dot import Arithmetic, auto_precision_scope
from ..ops.attention import dot_product_attention
from ..precision import AUTO, PrecisionLike, use_precision
from ..transform.retarget import with_precision
from ..transform.tracing import is_stateful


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
        with auto_precision_scope(arithmetic):
            return flax_attention()
    return dot_product_attention(
        *operands,
        precision=arithmetic,
        dropout_rate=0.0 if deterministic else dropout_rate,
        on_weights=None if sow is None else lambda weights: sow(weights.astype(weights_dtype)),
        **options,
    )


class _Sower:
    """Stands in for a linen module, which may not be changed from inside a trace."""

    def __init__(self) -> None:
        self.calls: list[tuple[Any, ...]] = []

    def sow(self, *args: Any) -> None:
        self.calls.append(args)


@dataclasses.dataclass(frozen=True)
class _InMode:
    function: Callable[..., jax.Array]
    is_linen: bool

    @property
    def __signature__(self) -> inspect.Signature:
        """Linen passes only the keywords that it finds here."""
        return inspect.signature(linen.dot_product_attention)

    def __call__(self, *operands: jax.Array, **options: Any) -> jax.Array:
        policy = Arithmetic.of(options["precision"], *operands).policy
        options["precision"] = None  # JAX would reject our names.
        if self.is_linen:
            accepted = {"module", *inspect.signature(self.function).parameters}
            options = {name: value for name, value in options.items() if name in accepted}
        with use_precision(policy):
            if policy == AUTO:
                return self.function(*operands, **options)
            if not (self.is_linen and "module" in options):
                return with_precision(self.function, policy)(*operands, **options)
            module, sower = options.pop("module"), _Sower()
            out, sown = with_precision(
                lambda: (self.function(*operands, module=sower, **options), sower.calls), policy
            )()
        for args in sown:
            module.sow(*args)
        return out


def wrap_attention_fn(function: Any, ours: Callable[..., jax.Array], *, is_linen: bool) -> Any:
    """Holds a user's `attention_fn` to its layer's mode, which it may know nothing of.

    A module is left alone: it has variables, and so must stay where Flax can find it.
    """
    inner = function.func if isinstance(function, functools.partial) else function
    if inner is ours or isinstance(function, _InMode | linen.Module) or is_stateful(function):
        return function
    return _InMode(function, is_linen)
