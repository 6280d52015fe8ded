"""Checkpoint policies that know our dots, which JAX's own policies do not."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from .fusion import fused_p
from .primitive import dot_p


@dataclasses.dataclass(frozen=True)
class SeeingOurDots:
    """A policy that decides about our dots as `policy` does about `lax.dot_general`."""

    policy: Callable[..., Any]

    def __call__(self, primitive: Any, *operands: Any, **params: Any) -> Any:
        if primitive is not dot_p:
            return self.policy(primitive, *operands, **params)
        return self.policy(
            lax.dot_general_p,
            *operands,
            dimension_numbers=params["dims"],
            precision=None,
            preferred_element_type=params["dtype"],
            out_sharding=params["out_sharding"],
        )


def dots_saveable(primitive: Any, *operands: Any, **params: Any) -> bool:
    """A `policy` for `jax.checkpoint` that saves the result of every matmul, ours or JAX's."""
    if primitive is fused_p:
        return any(eqn.primitive is dot_p for eqn in params["reference"].eqns)
    return SeeingOurDots(jax.checkpoint_policies.dots_saveable)(primitive, *operands, **params)
