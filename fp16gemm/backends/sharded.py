"""Lowers a product that knows nothing of meshes, such as a kernel, so that it runs per shard.

Each device multiplies its own blocks. Where the summed axis is split, the devices' results are
added in fp32.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.custom_partitioning import (
    ArrayMapping,
    SdyShardingRule,
    custom_partitioning,
)
from jax.interpreters import mlir
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from .gemm import DimensionNumbers, free_axes
from .local import CallbackSlot, Lower, call_locally, lower_locally, no_mesh

# `product(lhs, rhs, dtype)`, on whole arrays.
Product: TypeAlias = Callable[[jax.Array, jax.Array, DTypeLike], jax.Array]
MeshAxes: TypeAlias = tuple[str, ...]


def split_axes(ctx: mlir.LoweringRuleContext) -> dict[str, int]:
    """The mesh axes that XLA, and no `shard_map`, splits this program along."""
    context: Any = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        sizes = {k: n for k, n in context.mesh.shape.items() if k not in context.manual_axes}
    elif (mesh := ctx.avals_out[0].sharding.mesh).size == context.num_devices:
        sizes = dict(mesh.shape)
    else:
        sizes = {"devices": context.num_devices}
    return {name: size for name, size in sizes.items() if size > 1}


def may_sum_across_devices(dims: DimensionNumbers, ctx: mlir.LoweringRuleContext) -> bool:
    operands: Any = ctx.avals_in
    automatic = split_axes(ctx).keys() - set(operands[0].sharding.mesh.explicit_axes)
    summed = (_axes_in_type(operands[i])[axis] for i in (0, 1) for axis in dims[0][i])
    return bool(automatic) or any(summed)


@dataclasses.dataclass(frozen=True)
class _Labels:
    """A name for each axis of the operands and the result, as in an einsum."""

    lhs: tuple[str, ...]
    rhs: tuple[str, ...]
    out: tuple[str, ...]

    @classmethod
    def of(cls, lhs_rank: int, rhs_rank: int, dims: DimensionNumbers) -> _Labels:
        (lhs_sum, rhs_sum), (lhs_batch, rhs_batch) = dims
        shared = dict(zip(rhs_sum + rhs_batch, lhs_sum + lhs_batch, strict=True))
        lhs = tuple(f"l{axis}" for axis in range(lhs_rank))
        rhs = tuple(lhs[shared[i]] if i in shared else f"r{i}" for i in range(rhs_rank))
        from_lhs = lhs_batch + free_axes(lhs_rank, lhs_sum, lhs_batch)
        from_rhs = free_axes(rhs_rank, rhs_sum, rhs_batch)
        return cls(lhs, rhs, (*(lhs[i] for i in from_lhs), *(rhs[i] for i in from_rhs)))

    def plan(
        self, shapes: Sequence[Sequence[int]], found: Iterable[Sequence[MeshAxes]], mesh: Any
    ) -> tuple[list[PartitionSpec], MeshAxes]:
        """The specs of the operands and the result, and the mesh axes to sum over.

        `found` is how the three are split now. A sum that both operands split alike stays split,
        as in a data-parallel weight gradient. The result decides next, and then the operands.
        """
        terms = self.lhs, self.rhs, self.out
        lhs, rhs, out = (dict(zip(*pair, strict=True)) for pair in zip(terms, found, strict=True))
        sizes = dict(zip(self.lhs + self.rhs, (*shapes[0], *shapes[1]), strict=True))
        alike = {label: lhs[label] for label in lhs.keys() - out if lhs[label] == rhs[label]}
        chosen: dict[str, MeshAxes] = {}
        for label, axes in (*sorted(alike.items()), *out.items(), *lhs.items(), *rhs.items()):
            axes = tuple(axis for axis in axes if axis not in sum(chosen.values(), ()))
            if axes and sizes[label] % math.prod(mesh.shape[axis] for axis in axes) == 0:
                chosen.setdefault(label, axes)
        specs = [PartitionSpec(*map(chosen.get, term)) for term in terms]
        return specs, sum((axes for label, axes in chosen.items() if label not in out), ())


def _on_shards(
    product: Product, dtype: DTypeLike, summed: MeshAxes, lower: Lower, *shards: jax.Array
) -> jax.Array:
    local_dtype = jnp.promote_types(dtype, jnp.float32) if summed else dtype
    out = call_locally(lambda lhs, rhs: product(lhs, rhs, local_dtype), *shards, lower=lower)
    return lax.psum(out, summed).astype(dtype) if summed else out


def _axes_in_type(aval: Any) -> list[MeshAxes]:
    entries = (*aval.sharding.spec.partitions, *[None] * aval.ndim)[: aval.ndim]
    return [(entry,) if isinstance(entry, str) else tuple(entry or ()) for entry in entries]


def _by_types(product: Product, labels: _Labels, mesh: Any, out: Any, *operands: Any) -> jax.Array:
    """Under explicit axes, the arrays' types say how they are split."""
    avals = [*map(jax.typeof, operands), out]
    specs, summed = labels.plan([x.shape for x in operands], map(_axes_in_type, avals), mesh)
    local = jax.shard_map(
        functools.partial(_on_shards, product, out.dtype, summed, lower_locally),
        mesh=mesh,
        in_specs=tuple(specs[:2]),
        out_specs=specs[2],
        axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
        check_vma=False,
    )
    with jax.sharding.use_abstract_mesh(mesh):
        if not mesh.explicit_axes:
            return local(*operands)
        return jax.reshard(local(*jax.reshard(operands, tuple(specs[:2]))), out.sharding.spec)


def unreduced_product(
    product: Callable[..., jax.Array], dims: DimensionNumbers, out: Any, *operands: jax.Array
) -> jax.Array:
    """A result of the unreduced type `out`: each device's own sum, for the caller to add up."""
    lhs, rhs, mesh = *map(jax.typeof, operands), out.sharding.mesh
    labels = _Labels.of(lhs.ndim, rhs.ndim, dims)
    specs, summed = labels.plan([lhs.shape, rhs.shape], map(_axes_in_type, (lhs, rhs, out)), mesh)
    local = jax.shard_map(
        lambda *shards: lax.pcast(product(*shards), summed, to="unreduced"),
        mesh=mesh,
        out_specs=PartitionSpec(*specs[2], unreduced=frozenset(summed)),
    )
    return jax.reshard(local(*jax.reshard(operands, tuple(specs[:2]))), out.sharding)


def _stand_in_mesh(sizes: Iterable[int], backend: Any) -> Mesh | None:
    """A mesh with an axis for each prime factor of `sizes`: XLA can split along part of an axis.

    Its devices only stand for positions. None if a program is exported for more than there are.
    """
    shape = []
    for size in sizes:
        for factor in range(2, size + 1):
            while size % factor == 0:
                shape.append(factor)
                size //= factor
    devices = jax.devices("cpu") if backend is None else backend.devices()
    if len(devices) < math.prod(shape):
        return None
    names = tuple(f"fp16gemm{i}" for i in range(len(shape)))
    return Mesh(np.reshape(devices[: math.prod(shape)], shape), names)


def _axes_in_sharding(array: Any, mesh: Mesh) -> list[MeshAxes]:
    """The mesh axes that split each dimension. XLA reshards any split that they cannot express."""
    rank = len(array.shape)
    slices = array.sharding.devices_indices_map((mesh.size,) * rank)
    found = []
    for dimension in range(rank):
        starts = [slices[device][dimension].start or 0 for device in mesh.devices.flat]
        grid = np.reshape(starts, mesh.devices.shape)
        strides = {}
        for i, (name, size) in enumerate(mesh.shape.items()):
            steps = np.diff(grid, axis=i)
            if size > 1 and steps.min() == steps.max() > 0:
                strides[name] = steps.max()
        found.append(tuple(sorted(strides, key=strides.__getitem__, reverse=True)))
    return found


def _by_propagation(
    product: Product, labels: _Labels, mesh: Mesh, ctx: mlir.LoweringRuleContext, *values: Any
) -> Any:
    """Under automatic axes, only XLA knows how the arrays are split, so it calls back to ask."""
    module: Any = ctx.module_context
    dtype = ctx.avals_out[0].dtype

    @custom_partitioning
    def whole(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        return product(lhs, rhs, dtype)

    slot = CallbackSlot(module, whole.fun, ctx.avals_in)

    def partition(_: Any, operands: Any, result: Any) -> Any:
        found = (_axes_in_sharding(x, mesh) for x in (*operands, result))
        specs, summed = labels.plan([x.shape for x in operands], found, mesh)
        lhs, rhs, out = (NamedSharding(mesh, spec) for spec in specs)

        def local(*shards: jax.Array) -> jax.Array:
            with no_mesh():
                return _on_shards(product, dtype, summed, slot.lower, *shards)

        return mesh, local, out, (lhs, rhs)

    lhs, rhs, out = (ArrayMapping(*term) for term in dataclasses.astuple(labels))
    rule = SdyShardingRule((lhs, rhs), (out,))
    whole.def_partition(partition, decode_shardings=False, sharding_rule=rule)
    context = dataclasses.replace(module.axis_context, device_assignment=tuple(mesh.devices.flat))
    ctx = ctx.replace(module_context=module.replace(axis_context=context))
    return lower_locally(lambda lhs, rhs: [whole(lhs, rhs)], ctx, *values)


def lower_per_shard(
    product: Product, dims: DimensionNumbers, ctx: mlir.LoweringRuleContext, *values: Any
) -> Any:
    avals: Any = *ctx.avals_in, *ctx.avals_out
    lhs, rhs, out = avals
    axes = split_axes(ctx)

    def whole(lhs: jax.Array, rhs: jax.Array) -> list[jax.Array]:
        return [product(lhs, rhs, out.dtype)]

    if not axes or 0 in (lhs.size, rhs.size):
        return lower_locally(whole, ctx, *values)
    labels, mesh = _Labels.of(lhs.ndim, rhs.ndim, dims), out.sharding.mesh
    # XLA cannot call back from inside a partial shard_map, so there automatic axes are gathered.
    if mesh.manual_axes or axes.keys() <= set(mesh.explicit_axes):
        function = functools.partial(_by_types, product, labels, mesh, out)
        return mlir.lower_fun(function, multiple_results=False)(ctx, *values)
    if (stand_in := _stand_in_mesh(axes.values(), ctx.module_context.backend)) is None:
        return lower_locally(whole, ctx, *values)
    return _by_propagation(product, labels, stand_in, ctx, *values)
