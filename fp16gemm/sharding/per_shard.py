"""Lowers code that knows nothing of meshes, such as a kernel, so that it runs per shard.

Each device works on its own blocks. Where a summed axis is split, the devices' results are added
in fp32.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import JaxprEqn
from jax.interpreters import mlir
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from ..numerics.shapes import DimensionNumbers
from ..precision import widen
from ..runtime.card import is_for_export
from .meshless import Lower, call_locally, callbacks_in, keep_callback, lower_locally, no_mesh
from .rule import MeshAxes, Split, SplitRule, axes_in_type

# `product(lhs, rhs, dtype)`, on whole arrays.
Product: TypeAlias = Callable[[jax.Array, jax.Array, DTypeLike], jax.Array]


@dataclasses.dataclass(frozen=True)
class Sharded:
    """A computation to run per shard.

    Attributes:
        rule: how its arrays may be split.
        compute: `compute(split, lower, *shards)` gives one device's results, before any sum across
            devices. It runs its kernels by `call_locally`, with that `lower`.
        narrow: drops from a split what `compute` cannot take, given the mesh axes' sizes.
        callbacks: the `buffer_callback` that it makes on whole arrays, if any.
    """

    rule: SplitRule
    compute: Callable[..., list[jax.Array]]
    narrow: Callable[[Split, Mapping[str, int]], Split] = lambda split, mesh_shape: split
    callbacks: Sequence[JaxprEqn] = ()

    def plan(self, found: Iterable[list[MeshAxes]], mesh_shape: Mapping[str, int]) -> Split:
        return self.narrow(self.rule.plan(found, mesh_shape), mesh_shape)

    def on_shards(
        self, split: Split, lower: Lower, dtypes: list[np.dtype], *shards: jax.Array
    ) -> tuple[jax.Array, ...]:
        results = self.compute(split, lower, *shards)
        sums = (self.rule.summed(split, term) for term in self.rule.results)
        return tuple(
            (lax.psum(widen(x), axes) if axes else x).astype(dtype)
            for x, axes, dtype in zip(results, sums, dtypes, strict=True)
        )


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
    summed = (axes_in_type(operands[i])[axis] for i in (0, 1) for axis in dims[0][i])
    return bool(automatic) or any(summed)


def _by_types(work: Sharded, mesh: Any, outs: Any, *operands: jax.Array) -> tuple[jax.Array, ...]:
    """Under explicit axes, the arrays' types say how they are split."""
    split = work.plan(map(axes_in_type, (*map(jax.typeof, operands), *outs)), mesh.shape)
    in_specs, out_specs = work.rule.specs(split)
    local = jax.shard_map(
        functools.partial(work.on_shards, split, lower_locally, [out.dtype for out in outs]),
        mesh=mesh,
        in_specs=in_specs,
        out_specs=out_specs,
        axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
        check_vma=False,
    )
    with jax.sharding.use_abstract_mesh(mesh):
        if not mesh.explicit_axes:
            return local(*operands)
        results = local(*jax.reshard(operands, in_specs))
        return jax.reshard(results, tuple(out.sharding.spec for out in outs))


def unreduced_product(
    product: Callable[..., jax.Array], dims: DimensionNumbers, out: Any, *operands: jax.Array
) -> jax.Array:
    """A result of the unreduced type `out`: each device's own sum, for the caller to add up."""
    lhs, rhs, mesh = *map(jax.typeof, operands), out.sharding.mesh
    rule = SplitRule.of_product(lhs.shape, rhs.shape, out.shape, dims)
    split = rule.plan(map(axes_in_type, (lhs, rhs, out)), mesh.shape)
    (in_specs, (out_spec,)), summed = rule.specs(split), rule.summed(split, *rule.results)
    local = jax.shard_map(
        lambda *shards: lax.pcast(product(*shards), summed, to="unreduced"),
        mesh=mesh,
        out_specs=PartitionSpec(*out_spec, unreduced=frozenset(summed)),
    )
    return jax.reshard(local(*jax.reshard(operands, in_specs)), out.sharding)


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


def _by_propagation(work: Sharded, mesh: Mesh, ctx: mlir.LoweringRuleContext, *values: Any) -> Any:
    """Under automatic axes, only XLA knows how the arrays are split, so it calls back to ask."""
    module: Any = ctx.module_context
    outs: Any = ctx.avals_out
    dtypes = [out.dtype for out in outs]

    def unsplit(*operands: jax.Array) -> tuple[jax.Array, ...]:
        return work.on_shards({}, lower_locally, dtypes, *operands)

    lower = keep_callback(module, work.callbacks)

    def partition(_: Any, operands: Any, results: Any) -> Any:
        split = work.plan((_axes_in_sharding(x, mesh) for x in (*operands, *results)), mesh.shape)
        ins, outs = jax.tree.map(lambda spec: NamedSharding(mesh, spec), work.rule.specs(split))

        def local(*shards: jax.Array) -> tuple[jax.Array, ...]:
            with no_mesh():
                return work.on_shards(split, lower, dtypes, *shards)

        return mesh, local, outs, ins

    whole = custom_partitioning(unsplit)
    whole.def_partition(partition, decode_shardings=False, sharding_rule=work.rule.sharding_rule())
    context = dataclasses.replace(module.axis_context, device_assignment=tuple(mesh.devices.flat))
    ctx = ctx.replace(module_context=module.replace(axis_context=context))
    return lower_locally(lambda *operands: list(whole(*operands)), ctx, *values)


def is_split_by_types(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether all that splits this program is explicit mesh axes, which the arrays' types name."""
    return split_axes(ctx).keys() <= set(ctx.avals_out[0].sharding.mesh.explicit_axes)


def lower_sharded(work: Sharded, ctx: mlir.LoweringRuleContext, *values: Any) -> Any:
    """Lowers `work` in a program that has `split_axes`."""
    outs: Any = ctx.avals_out
    mesh = outs[0].sharding.mesh
    # XLA cannot call back from inside a partial shard_map, so there automatic axes are gathered.
    if mesh.manual_axes or is_split_by_types(ctx):
        return mlir.lower_fun(functools.partial(_by_types, work, mesh, outs))(ctx, *values)
    stand_in = _stand_in_mesh(split_axes(ctx).values(), ctx.module_context.backend)
    if stand_in and not is_for_export(ctx):  # An exported program has nobody to ask either.
        return _by_propagation(work, stand_in, ctx, *values)
    unsplit = functools.partial(work.on_shards, {}, lower_locally, [out.dtype for out in outs])
    return lower_locally(unsplit, ctx, *values)


def lower_per_shard(
    product: Product, dims: DimensionNumbers, ctx: mlir.LoweringRuleContext, *values: Any
) -> Any:
    """Lowers a product, with or without a mesh."""
    avals: Any = *ctx.avals_in, *ctx.avals_out
    lhs, rhs, out = avals

    def multiply(dtype: DTypeLike, lhs: jax.Array, rhs: jax.Array) -> list[jax.Array]:
        return [product(lhs, rhs, dtype)]

    whole = functools.partial(multiply, out.dtype)
    if not split_axes(ctx) or 0 in (lhs.size, rhs.size):
        return lower_locally(whole, ctx, *values)
    rule = SplitRule.of_product(lhs.shape, rhs.shape, out.shape, dims)

    def compute(split: Split, lower: Lower, *shards: jax.Array) -> list[jax.Array]:
        is_partial = rule.summed(split, *rule.results)
        dtype = jnp.promote_types(out.dtype, jnp.float32) if is_partial else out.dtype
        return call_locally(functools.partial(multiply, dtype), *shards, lower=lower)

    work = Sharded(rule, compute, callbacks=callbacks_in(whole, (lhs, rhs)))
    return lower_sharded(work, ctx, *values)
