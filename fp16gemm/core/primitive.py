"""The JAX primitive behind every product that has a mode.

A dot ties three arrays together: its result and its two operands. Each has a `Slot` that gives the
mode of the GEMM which computes that array or its gradient. A transpose only swaps two slots, so
derivatives of any order keep their modes. The back end is chosen at lowering, when the platform
is known.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla
from jax.typing import DTypeLike

from ..dispatch.products import is_partitioned_by_xla, select_product
from ..dispatch.request import Request
from ..numerics.shapes import Axes, DimensionNumbers, Gemm, free_axes
from ..precision import Mode, wide_dtype
from ..runtime.card import PLATFORMS, card_being_lowered_for, compiling_for, show_devices_to
from ..sharding.per_shard import (
    lower_per_shard,
    may_sum_across_devices,
    split_axes,
    unreduced_product,
)


class Slot(NamedTuple):
    role: str
    mode: Mode


dot_p = Primitive("fp16gemm_dot")
dot_p.def_impl(functools.partial(xla.apply_primitive, dot_p))


def _vary(x: jax.Array, axes: tuple[str, ...]) -> jax.Array:
    if not axes:
        return x
    # The gradient of this cast is a sum across devices, which must not be done in 16 bits.
    is_narrow = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4
    wide = x.astype(jnp.float32) if is_narrow else x
    return lax.pcast(wide, axes, to="varying").astype(x.dtype)


def _varying(x: jax.Array) -> frozenset[str]:
    return jax.typeof(x).manual_axis_type.varying


def vary_like(tree: Any, others: Any) -> Any:
    """Under `shard_map`, makes `tree` vary over each mesh axis that any array in `others` does."""
    union = frozenset().union(*map(_varying, jax.tree.leaves(others)))
    return jax.tree.map(lambda x: _vary(x, tuple(union - _varying(x))), tree)


def vary_alike(*arrays: jax.Array) -> list[jax.Array]:
    """Under `shard_map`, makes every array vary over each mesh axis that any of them does."""
    return vary_like(list(arrays), arrays)


def bind_dot(lhs: jax.Array, rhs: jax.Array, *, out_sharding: Any, **params: Any) -> jax.Array:
    show_devices_to(dot_p)
    if out_sharding is None or not out_sharding.spec.unreduced:
        return dot_p.bind(lhs, rhs, out_sharding=out_sharding, **params)

    def local(*shards: jax.Array) -> jax.Array:
        return dot_p.bind(*vary_alike(*shards), out_sharding=None, **params)

    out = _abstract_eval(jax.typeof(lhs), jax.typeof(rhs), out_sharding=out_sharding, **params)
    return unreduced_product(local, params["dims"], out, lhs, rhs)


def _abstract_eval(
    lhs: Any, rhs: Any, *, dims: DimensionNumbers, dtype: np.dtype, out_sharding: Any, **_: Any
) -> Any:
    # Naming an algorithm lifts lax's rule against a result narrower than the operands.
    return lax.dot_general_p.abstract_eval(
        lhs,
        rhs,
        dimension_numbers=dims,
        precision=lax.DotAlgorithmPreset.F32_F32_F32,
        preferred_element_type=dtype,
        out_sharding=out_sharding,
    )[0]


dot_p.def_abstract_eval(_abstract_eval)


def _lower(
    platform: str,
    ctx: mlir.LoweringRuleContext,
    *operands: Any,
    dims: DimensionNumbers,
    dtype: np.dtype,
    out_sharding: Any,
    slots: tuple[Slot, Slot, Slot],
    request: Request,
    source: str,
) -> Any:
    card = card_being_lowered_for(platform, ctx).limited_to(request.capability)
    gemm = Gemm.of(*(aval.shape for aval in ctx.avals_in), dims)  # type: ignore[attr-defined, call-arg]
    # Only XLA knows the shards' shapes, and nothing can be timed while it compiles.
    selection, mode = select_product(
        slots[0].mode, request, card, None if split_axes(ctx) else gemm
    )
    backend, dot = selection.implementation.name, selection.implementation.load()

    def on_shards(lhs: jax.Array, rhs: jax.Array, dtype: DTypeLike) -> jax.Array:
        with compiling_for(target):
            return dot(lhs, rhs, dims, mode, dtype, None)

    if not is_partitioned_by_xla(backend, mode):
        target = dataclasses.replace(card, device=None) if split_axes(ctx) else card
        return lower_per_shard(on_shards, dims, ctx, *operands)
    # XLA sums across devices in the dtype of the dot's result.
    wide = wide_dtype(dtype) if may_sum_across_devices(dims, ctx) else dtype

    def whole(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        return dot(lhs, rhs, dims, mode, wide, out_sharding).astype(dtype)

    return mlir.lower_fun(whole, multiple_results=False)(ctx, *operands)


mlir.register_lowering(dot_p, functools.partial(_lower, "this device"))
for _platform in PLATFORMS:
    mlir.register_lowering(dot_p, functools.partial(_lower, _platform), platform=_platform)


def _transpose(
    side: int,
    cotangent: jax.Array,
    *operands: Any,
    dims: DimensionNumbers,
    slots: tuple[Slot, Slot, Slot],
    **params: Any,
) -> jax.Array:
    """The gradient of the operand on `side`: 0 is the left one, 1 the right."""
    target, other = operands[side].aval, operands[1 - side]
    target_sum, target_batch = dims[0][side], dims[1][side]
    other_sum, other_batch = dims[0][1 - side], dims[1][1 - side]
    target_free = free_axes(target.ndim, target_sum, target_batch)
    other_free = free_axes(other.ndim, other_sum, other_batch)
    # The target's summed axes, in the order in which the other operand holds them.
    target_sum = tuple(axis for _, axis in sorted(zip(other_sum, target_sum, strict=True)))

    start = len(target_batch) + (len(target_free) if side == 0 else 0)
    shared = tuple(range(start, start + len(other_free)))
    factors = [
        (cotangent, shared, tuple(range(len(target_batch))), slots[0], target_free),
        (other, other_free, other_batch, slots[2 - side], target_sum),
    ]
    if target_sum < target_free:  # This order needs no transpose of the result.
        factors.reverse()
    arrays, summed, batch, operand_slots, kept = zip(*factors, strict=True)
    axes = target_batch + kept[0] + kept[1]

    spec = target.sharding.spec
    spec = spec.update(partitions=tuple(spec.partitions[axis] for axis in axes))
    # An operand that was never placed, such as a NumPy array, has no mesh in its type.
    sharding = (jax.typeof(cotangent) if target.sharding.mesh.empty else target).sharding
    params["out_sharding"] = sharding.update(spec=spec) if sharding.mesh.explicit_axes else None
    params["dtype"] = target.dtype
    params["slots"] = (slots[1 + side], *operand_slots)
    gradient = bind_dot(*arrays, dims=(summed, batch), **params)
    return lax.transpose(gradient, tuple(map(int, np.argsort(axes))))


ad.defbilinear(dot_p, functools.partial(_transpose, 0), functools.partial(_transpose, 1))


def _batch(
    axis_data: Any,
    operands: tuple[jax.Array, jax.Array],
    mapped: tuple[int | None, int | None],
    *,
    dims: DimensionNumbers,
    out_sharding: Any,
    **params: Any,
) -> tuple[jax.Array, int | None]:
    def shifted(axes: tuple[Axes, Axes]) -> tuple[Axes, Axes]:
        left, right = (
            tuple(axis + (new is not None and axis >= new) for axis in own)
            for own, new in zip(axes, mapped, strict=True)
        )
        return left, right

    summed, batch = map(shifted, dims)
    position = None
    if mapped[0] is not None and mapped[1] is not None:
        batch, position = ((mapped[0], *batch[0]), (mapped[1], *batch[1])), 0
    elif mapped != (None, None):
        free = [(i, a) for i in (0, 1) for a in free_axes(operands[i].ndim, summed[i], batch[i])]
        position = len(batch[0]) + [axis == mapped[i] for i, axis in free].index(True)
    if out_sharding is not None and position is not None:
        partitions = [*out_sharding.spec.partitions]
        partitions += [None] * (position - len(partitions))
        partitions.insert(position, axis_data.explicit_mesh_axis)
        out_sharding = out_sharding.update(spec=out_sharding.spec.update(partitions=partitions))
    out = bind_dot(*operands, dims=(summed, batch), out_sharding=out_sharding, **params)
    return out, position


batching.fancy_primitive_batchers[dot_p] = _batch
