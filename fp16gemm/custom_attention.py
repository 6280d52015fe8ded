"""Holds a user's `attention_fn` to its layer's mode, which it may know nothing of."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
from flax import linen

from .dot import Arithmetic
from .precision import AUTO, use_precision
from .retarget import with_precision
from .tracing import is_stateful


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


def held_to_the_mode(function: Any, ours: Callable[..., jax.Array], *, is_linen: bool) -> Any:
    """A module is left alone: it has variables, and so must stay where Flax can find it."""
    inner = function.func if isinstance(function, functools.partial) else function
    if inner is ours or isinstance(function, _InMode | linen.Module) or is_stateful(function):
        return function
    return _InMode(function, is_linen)
