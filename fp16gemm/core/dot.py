"""`dot_general` with a precision that is carried out."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from ..dispatch.request import Request
from ..numerics.shapes import DimensionNumbers
from ..precision import AUTO, ROLES, Mode, Policy, PrecisionLike, resolve
from .primitive import Slot, bind_dot, vary_alike

ShardingLike: TypeAlias = NamedSharding | PartitionSpec | None


@dataclasses.dataclass(frozen=True)
class Arithmetic:
    """Everything that settings decide about a call, so that later retracing cannot change it."""

    policy: Policy
    source: str
    request: Request
    roles: tuple[str, str, str] = ROLES

    @classmethod
    def of(cls, precision: PrecisionLike | Arithmetic, *operands: jax.Array) -> Arithmetic:
        if isinstance(precision, Arithmetic):
            return precision
        return cls.resolve(precision, all(x.dtype == jnp.float16 for x in operands))

    @classmethod
    def resolve(cls, precision: PrecisionLike, fp16_operands: bool) -> Arithmetic:
        policy, source = resolve(precision, fp16_operands=fp16_operands)
        if Mode.FP64 in policy.modes and jax.dtypes.canonicalize_dtype(float) != np.float64:
            raise ValueError("fp64 needs JAX's 64-bit types: set JAX_ENABLE_X64=1")
        return cls(policy, source, Request.current())

    def without_weight(self) -> Arithmetic:
        """For one of attention's products, whose gradients are both input gradients.

        They meet a softmax, which would magnify fp8's errors.
        """
        policy = Policy(self.policy.forward, self.policy.input_grad, self.policy.input_grad)
        roles = "forward", "input_grad", "input_grad"
        return dataclasses.replace(self, policy=policy, roles=roles).without(Mode.FP8, "attention")

    def for_attention(self) -> Arithmetic:
        """For our own attention, whose kernels do not stage their sums."""
        return self.without_weight().without(Mode.FP16_STAGED, "attention")

    def without(self, mode: Mode, place: str) -> Arithmetic:
        """With that mode's substitute in its place, and a source that says so."""
        if mode not in self.policy.modes:
            return self
        source = f"{self.source}, with {mode.info.substitute} for {mode} in {place}"
        return dataclasses.replace(self, policy=self.policy.without(mode), source=source)


AUTO_SCOPE = "fp16gemm.auto:"


def auto_precision_scope(arithmetic: Arithmetic) -> AbstractContextManager[None]:
    """Marks JAX's own dots as our choice, so that `explain` can tell them from a bypass."""
    return jax.named_scope(AUTO_SCOPE + arithmetic.source)


def _is_float(x: jax.Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def _result_dtype(lhs: jax.Array, rhs: jax.Array, preferred: DTypeLike | None) -> np.dtype:
    if preferred is not None:
        return jax.dtypes.canonicalize_dtype(preferred)
    # As in lax.dot_general: the wider range wins, then the longer fraction.
    floats = [x.dtype for x in (lhs, rhs) if _is_float(x)]
    return max(floats, key=lambda dtype: (jnp.finfo(dtype).maxexp, jnp.finfo(dtype).nmant))


def _canonical_dims(dims: Sequence[Sequence[Sequence[int]]]) -> DimensionNumbers:
    summed, batch = ((tuple(map(int, lhs)), tuple(map(int, rhs))) for lhs, rhs in dims)
    return summed, batch


def _check_shapes(lhs: tuple[int, ...], rhs: tuple[int, ...], dims: DimensionNumbers) -> None:
    """lax names only the sizes that differ, which says little from inside a layer."""
    for kind, (lhs_axes, rhs_axes) in zip(("summed", "batch"), dims, strict=True):
        if [lhs[i : i + 1] for i in lhs_axes] != [rhs[i : i + 1] for i in rhs_axes]:
            raise TypeError(
                f"dot_general cannot multiply shapes {lhs} and {rhs}: "
                f"their {kind} axes {lhs_axes} and {rhs_axes} must have the same sizes"
            )


def canonical_sharding(sharding: ShardingLike) -> NamedSharding | None:
    if isinstance(sharding, PartitionSpec):
        return NamedSharding(jax.sharding.get_abstract_mesh(), sharding)
    return None if sharding is None else NamedSharding(sharding.mesh.abstract_mesh, sharding.spec)


def order_option(reduction_order: object, policy: Policy) -> dict[str, Any]:
    """The keyword for JAX's own function, which before 0.12 does not know it."""
    if reduction_order is None:
        return {}
    if policy != AUTO:
        raise ValueError(
            f"{policy} sets the order of its sums, so it cannot take reduction_order="
            f"{reduction_order!r}; drop that, or pass precision='auto'"
        )
    return {"reduction_order": reduction_order}


def dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: PrecisionLike | Arithmetic = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: ShardingLike = None,
    reduction_order: object = None,
) -> jax.Array:
    """`lax.dot_general` in a mode or a policy. Integer, bool and complex dots pass through.

    Args:
        lhs: the left operand.
        rhs: the right one. For a policy, this is the weight.
        dimension_numbers: `((lhs_summed, rhs_summed), (lhs_batch, rhs_batch))`, as in lax.
        precision: a mode or a policy. It never changes the result's dtype.
        preferred_element_type: the result's dtype. It does not change the arithmetic.
        out_sharding: the result's sharding under an explicit mesh.
        reduction_order: from JAX 0.12. It is refused in a mode, which sets the order itself.
    """
    lhs, rhs = jnp.asarray(lhs), jnp.asarray(rhs)
    dims = _canonical_dims(dimension_numbers)
    _check_shapes(lhs.shape, rhs.shape, dims)
    arithmetic = Arithmetic.of(precision, lhs, rhs)
    policy = arithmetic.policy
    is_real = (_is_float(lhs) or _is_float(rhs)) and not any(map(jnp.iscomplexobj, (lhs, rhs)))
    order = order_option(reduction_order, policy if is_real else AUTO)
    if policy == AUTO or not is_real:
        # A complex dot that asks for full precision must not drop to TF32.
        native = lax.Precision.HIGHEST if policy.forward in (Mode.FP32, Mode.FP64) else None
        options = dimension_numbers, native, preferred_element_type
        with auto_precision_scope(arithmetic):
            return lax.dot_general(lhs, rhs, *options, out_sharding=out_sharding, **order)
    return bind_dot(
        *vary_alike(lhs, rhs),
        dims=dims,
        dtype=_result_dtype(lhs, rhs, preferred_element_type),
        out_sharding=canonical_sharding(out_sharding),
        slots=tuple(map(Slot, arithmetic.roles, policy.modes)),
        request=arithmetic.request,
        source=arithmetic.source,
    )
