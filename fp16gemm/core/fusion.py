"""Lets a pair of fused kernels stand in for a plain JAX function, under every transform.

`custom_vjp` would lose `jvp`, `hessian` and `linear_transpose`. Here each kernel call carries its
plain twin as a jaxpr. The kernels serve the value and the first reverse derivative on a GPU, and
the twin serves all else: other transforms, other platforms, and automatic partitioning.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Protocol

import jax
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir, xla

from ..backends.local import lower_locally
from ..backends.sharded import split_axes
from .primitive import vary_alike


class FusedOp(Protocol):
    """An operation with kernels. Instances are hashable, and hold its static arguments.

    `inputs` is a pytree of float arrays, and `context` one of arrays that have no gradient.
    `plain` and `forward` both return `(output, saved)`; `saved` is what `backward` wants kept.
    """

    @property
    def backend(self) -> str: ...
    def __hash__(self) -> int: ...
    def plain(self, inputs: Any, context: Any) -> tuple[Any, Any]: ...
    def forward(self, inputs: Any, context: Any) -> tuple[Any, Any]: ...
    def backward(self, inputs: Any, context: Any, saved: Any, cotangent: Any) -> Any: ...


# Its parameters are the `op`, the `stage` of it that this call is, the `tree` of its arguments
# and the plain `twin`. A tangent has no kernel, but its transpose is the backward stage. The stage
# "plain" is a twin that was rewritten, and so has no kernel either.
fused_p = Primitive("fp16gemm_fused")
fused_p.multiple_results = True
fused_p.def_impl(functools.partial(xla.apply_primitive, fused_p))
fused_p.def_abstract_eval(lambda *_, twin, **__: twin.out_avals)


def _plain_stage(op: FusedOp, stage: str, inputs: Any, context: Any, *rest: Any) -> Any:
    if stage == "forward":
        return op.plain(inputs, context)

    def output(inputs: Any) -> Any:
        return op.plain(inputs, context)[0]

    _saved, direction = rest
    if stage == "tangent":
        return jax.jvp(output, (inputs,), (direction,))[1]
    return jax.vjp(output, inputs)[1](direction)[0]


@functools.lru_cache(maxsize=512)
def _twin(op: FusedOp, stage: str, tree: Any, *types: Any) -> tuple[ClosedJaxpr, Any]:
    function = functools.partial(_plain_stage, op, stage)
    twin, shapes = jax.make_jaxpr(function, return_shape=True)(*tree.unflatten(types))
    return twin, jax.tree.structure(shapes)


def _call(op: FusedOp, stage: str, *args: Any) -> Any:
    leaves, tree = jax.tree.flatten(args)
    twin, out_tree = _twin(op, stage, tree, *map(jax.typeof, leaves))
    return out_tree.unflatten(fused_p.bind(*leaves, op=op, stage=stage, tree=tree, twin=twin))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _apply(op: FusedOp, inputs: Any, context: Any) -> Any:
    return _call(op, "forward", inputs, context)[0]


@_apply.defjvp
def _apply_jvp(op: FusedOp, primals: Any, tangents: Any) -> tuple[Any, Any]:
    output, saved = _call(op, "forward", *primals)
    return output, _call(op, "tangent", *primals, saved, tangents[0])


def run(op: FusedOp, inputs: Any, context: Any = (), *, kernels: bool) -> Any:
    """The output of `op`, by its kernels or as plain JAX."""
    leaves, tree = jax.tree.flatten((inputs, context))
    if not kernels or any(any(jax.typeof(x).sharding.spec.partitions) for x in leaves):
        return op.plain(inputs, context)[0]
    return _apply(op, *jax.tree.unflatten(tree, vary_alike(*leaves)))


def _transpose(
    cotangents: list[Any], *leaves: Any, op: FusedOp, stage: str, tree: Any, twin: ClosedJaxpr
) -> list[Any]:
    cotangents = list(map(ad.instantiate_zeros, cotangents))
    unknown = [i for i, leaf in enumerate(leaves) if ad.is_undefined_primal(leaf)]
    if stage == "tangent":
        *known, _ = tree.unflatten(leaves)
        types = jax.tree.map(jax.typeof, tuple(known[:2]))
        out_tree = _twin(op, "forward", jax.tree.structure(types), *jax.tree.leaves(types))[1]
        cotangent = out_tree.children()[0].unflatten(cotangents)
        gradients = jax.tree.leaves(_call(op, "backward", *known, cotangent))
        by_position = dict(enumerate(gradients, start=len(leaves) - len(gradients)))
    else:
        linear = _holding(twin, leaves, unknown)
        transposed = jax.linear_transpose(linear, *(leaves[i].aval for i in unknown))
        by_position = dict(zip(unknown, transposed(cotangents), strict=True))
    return [by_position[i] if i in unknown else None for i in range(len(leaves))]


def _holding(twin: ClosedJaxpr, leaves: Any, free: list[int]) -> Callable[..., list[Any]]:
    """The twin as a function of the arguments at the `free` positions alone."""

    def function(*values: Any) -> list[Any]:
        given = dict(zip(free, values, strict=True))
        return jaxpr_as_fun(twin)(*(given.get(i, leaf) for i, leaf in enumerate(leaves)))

    return function


def _jvp(primals: Any, tangents: Any, *, twin: ClosedJaxpr, **_: Any) -> Any:
    moving = [i for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]
    function = _holding(twin, primals, moving)
    return jax.jvp(function, [primals[i] for i in moving], [tangents[i] for i in moving])


def _batch(leaves: Any, axes: Any, *, twin: ClosedJaxpr, **_: Any) -> Any:
    outputs = jax.vmap(jaxpr_as_fun(twin), in_axes=tuple(axes))(*leaves)
    return outputs, [0] * len(outputs)


def _lower_twin(ctx: mlir.LoweringRuleContext, *values: Any, twin: ClosedJaxpr, **_: Any) -> Any:
    return mlir.lower_fun(jaxpr_as_fun(twin))(ctx, *values)


def _lower_kernel(
    ctx: mlir.LoweringRuleContext, *values: Any, op: FusedOp, stage: str, tree: Any, twin: Any
) -> Any:
    # XLA cannot split these kernels among devices. The twin's GEMMs still run per shard.
    if stage in ("tangent", "plain") or split_axes(ctx):
        return _lower_twin(ctx, *values, twin=twin)

    def kernel(*leaves: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(getattr(op, stage)(*tree.unflatten(leaves)))

    # cuDNN's attention asks for the devices, if only to count them.
    one_device = mlir.ShardingContext(1, device_assignment=tuple(jax.local_devices()[:1]))
    alone = ctx.module_context.replace(axis_context=one_device)
    return lower_locally(kernel, ctx.replace(module_context=alone), *values)


ad.primitive_jvps[fused_p] = _jvp
ad.primitive_transposes[fused_p] = _transpose
batching.primitive_batchers[fused_p] = _batch
mlir.register_lowering(fused_p, _lower_twin)
mlir.register_lowering(fused_p, _lower_kernel, platform="cuda")
