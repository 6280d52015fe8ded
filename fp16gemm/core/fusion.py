"""Lets fused kernels stand in for a plain JAX function, under every transform.

`custom_vjp` would lose `jvp`, `hessian` and `linear_transpose`. Here each kernel call carries its
reference as a jaxpr. The kernels serve the value and the first reverse derivative on a GPU, and the
reference serves all else. Which kernels is settled at lowering, when the card is known.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, ClassVar, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir, xla

from ..backends import tuning
from ..backends.card import (
    PLATFORMS,
    Card,
    card_being_lowered_for,
    compiling_for,
    local_cards,
    show_devices_to,
)
from ..backends.choice import Request
from ..backends.gemm import is_symbolic
from ..backends.implementations import REFERENCE, Implementation, Table, select
from ..backends.local import lower_locally
from ..backends.sharded import split_axes
from .primitive import vary_alike
from .unfused import mark_unfused


class FusedOp:
    """An operation that has kernels. Subclasses are frozen dataclasses of its static arguments.

    `inputs` is a pytree of float arrays, and `context` one of arrays that have no gradient.
    `reference` and `forward` return `(output, saved)`. `saved` is what `backward` wants kept, or
    `()` unless `saves`. It means the same in every implementation, so that each pass can take its
    own.
    """

    backend: ClassVar[str] = "fused"

    table: ClassVar[Table]

    @property
    def request(self) -> Request:
        raise NotImplementedError

    def describe(self, inputs: Any, context: Any) -> Any:
        """The call as the table's entries want to see it. It may read only shapes and dtypes."""
        raise NotImplementedError

    def reference(self, inputs: Any, context: Any, saves: bool) -> tuple[Any, Any]:
        """The operation in plain JAX."""
        raise NotImplementedError

    def forward(
        self, kernels: ModuleType, inputs: Any, context: Any, saves: bool
    ) -> tuple[Any, Any]:
        raise NotImplementedError

    def backward(
        self, kernels: ModuleType, inputs: Any, context: Any, saved: Any, cotangent: Any
    ) -> Any:
        """The gradients of `inputs`, in their structure and dtypes."""
        raise NotImplementedError


class Stage(enum.StrEnum):
    """The part of an operation that one equation is."""

    FORWARD = "forward"
    TANGENT = "tangent"  # It has no kernel, but its transpose is the backward stage.
    BACKWARD = "backward"
    REWRITTEN = "plain"  # Its reference was changed, so no kernel computes the same.


# Its parameters are the `op`, the `stage`, whether that `saves` anything, the `tree` of its
# arguments, and the `twin`: the stage's reference.
fused_p = Primitive("fp16gemm_fused")
fused_p.multiple_results = True
fused_p.def_impl(functools.partial(xla.apply_primitive, fused_p))
fused_p.def_abstract_eval(lambda *_, twin, **__: twin.out_avals)


def _reference_stage(op: FusedOp, stage: Stage, saves: bool, *args: Any) -> Any:
    inputs, context, *rest = args
    if stage == Stage.FORWARD:
        return op.reference(inputs, context, saves)

    def output(inputs: Any) -> Any:
        return op.reference(inputs, context, False)[0]

    _saved, direction = rest
    if stage == Stage.TANGENT:
        return jax.jvp(output, (inputs,), (direction,))[1]
    return jax.vjp(output, inputs)[1](direction)[0]


def _run_stage(entry: Implementation, op: FusedOp, stage: Stage, saves: bool, *args: Any) -> Any:
    if not entry.is_fused:
        return _reference_stage(op, stage, saves, *args)
    if stage == Stage.FORWARD:
        return op.forward(entry.kernels, args[0], args[1], saves)
    return op.backward(entry.kernels, *args)


@functools.lru_cache(maxsize=512)
def _trace_reference(
    op: FusedOp, stage: Stage, saves: bool, tree: Any, *types: Any
) -> tuple[ClosedJaxpr, Any]:
    function = functools.partial(_reference_stage, op, stage, saves)
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*tree.unflatten(types))
    return jaxpr, jax.tree.structure(shapes)


def _call(op: FusedOp, stage: Stage, *args: Any, saves: bool = False) -> Any:
    leaves, tree = jax.tree.flatten(args)
    twin, out_tree = _trace_reference(op, stage, saves, tree, *map(jax.typeof, leaves))
    outputs = fused_p.bind(*leaves, op=op, stage=stage, saves=saves, tree=tree, twin=twin)
    return out_tree.unflatten(outputs)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _apply(op: FusedOp, inputs: Any, context: Any) -> Any:
    return _call(op, Stage.FORWARD, inputs, context)[0]


@_apply.defjvp
def _apply_jvp(op: FusedOp, primals: Any, tangents: Any) -> tuple[Any, Any]:
    output, saved = _call(op, Stage.FORWARD, *primals, saves=True)
    return output, _call(op, Stage.TANGENT, *primals, saved, tangents[0])


def _why_no_kernel(op: FusedOp, inputs: Any, context: Any) -> str | None:
    """None if kernels would run on some card of this host."""
    leaves = jax.tree.leaves((inputs, context))
    if any(is_symbolic(x.shape) or x.size == 0 for x in leaves):
        return "an array is empty, or has a symbolic size"
    call = op.describe(inputs, context)
    selections = [select(op.table, call, op.request, card) for card in local_cards()]
    if not any(selection.candidates[0].is_fused for selection in selections):
        return selections[0].reason
    if any(any(jax.typeof(x).sharding.spec.partitions) for x in leaves):
        return "its arrays are sharded; call it inside shard_map"
    return None


def run(op: FusedOp, inputs: Any, context: Any = ()) -> Any:
    """The output of `op`, by the best implementation in its table."""
    if reason := _why_no_kernel(op, inputs, context):
        return mark_unfused(op.reference(inputs, context, False)[0], op.table.operation, reason)
    show_devices_to(fused_p)
    leaves, tree = jax.tree.flatten((inputs, context))
    return _apply(op, *jax.tree.unflatten(tree, vary_alike(*leaves)))


class Decision(NamedTuple):
    implementation: Implementation
    reason: str


def decide(params: dict[str, Any], types: Sequence[Any], card: Card) -> Decision:
    """What runs an equation of `fused_p` on a card. Rival implementations are timed, once."""
    op, stage = params["op"], params["stage"]
    if stage == Stage.TANGENT:
        return Decision(REFERENCE, "forward-mode derivatives have no kernel")
    if stage == Stage.REWRITTEN:
        return Decision(REFERENCE, "with_precision changed only some of its products")
    args = params["tree"].unflatten(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in types)
    call = op.describe(*args[:2])
    candidates, reason = select(op.table, call, op.request, card)
    if len(candidates) == 1:
        return Decision(candidates[0], reason)
    by_name = {entry.name: entry for entry in candidates}
    jobs = {
        name: functools.partial(_run_stage, entry, op, stage, params["saves"])
        for name, entry in by_name.items()
    }
    question = f"{stage} of {op.table.operation}, saves={params['saves']}, {call}, {args}"
    winner = tuning.fastest(
        question, jobs, args, card.limited_to(op.request.capability), call.flops
    )
    return Decision(by_name[winner], f"the fastest on this card of {', '.join(by_name)}")


def _transpose(
    cotangents: list[Any],
    *leaves: Any,
    op: FusedOp,
    stage: Stage,
    tree: Any,
    twin: ClosedJaxpr,
    **_: Any,
) -> list[Any]:
    cotangents = list(map(ad.instantiate_zeros, cotangents))
    unknown = [i for i, leaf in enumerate(leaves) if ad.is_undefined_primal(leaf)]
    if stage == Stage.TANGENT:
        *known, _direction = tree.unflatten(leaves)
        types = jax.tree.map(jax.typeof, tuple(known[:2]))
        out_tree = _trace_reference(
            op, Stage.FORWARD, True, jax.tree.structure(types), *jax.tree.leaves(types)
        )[1]
        cotangent = out_tree.children()[0].unflatten(cotangents)
        gradients = jax.tree.leaves(_call(op, Stage.BACKWARD, *known, cotangent))
        by_position = dict(enumerate(gradients, start=len(leaves) - len(gradients)))
    else:
        linear = _holding(twin, leaves, unknown)
        transposed = jax.linear_transpose(linear, *(leaves[i].aval for i in unknown))
        by_position = dict(zip(unknown, transposed(cotangents), strict=True))
    return [by_position[i] if i in unknown else None for i in range(len(leaves))]


def _holding(twin: ClosedJaxpr, leaves: Any, free: list[int]) -> Callable[..., list[Any]]:
    """The reference as a function of the arguments at the `free` positions alone."""

    def function(*values: Any) -> list[Any]:
        given = dict(zip(free, values, strict=True))
        return jaxpr_as_fun(twin)(*(given.get(i, leaf) for i, leaf in enumerate(leaves)))

    return function


def _jvp(primals: Any, tangents: Any, *, twin: ClosedJaxpr, **_: Any) -> Any:
    moving = [i for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]
    function = _holding(twin, primals, moving)
    return jax.jvp(function, [primals[i] for i in moving], [tangents[i] for i in moving])


def _batch(leaves: Any, axes: Any, *, op: FusedOp, twin: ClosedJaxpr, **_: Any) -> Any:
    outputs = jax.vmap(jaxpr_as_fun(twin), in_axes=tuple(axes))(*leaves)
    reason = "it is under vmap; give it a batch axis instead"
    return mark_unfused(outputs, op.table.operation, reason), [0] * len(outputs)


def _lower(platform: str, ctx: mlir.LoweringRuleContext, *values: Any, **params: Any) -> Any:
    op = params["op"]
    card = card_being_lowered_for(platform, ctx).limited_to(op.request.capability)
    # XLA cannot split these kernels among devices. The reference's GEMMs still run per shard.
    entry = REFERENCE if split_axes(ctx) else decide(params, ctx.avals_in, card).implementation
    if not entry.is_fused:
        return mlir.lower_fun(jaxpr_as_fun(params["twin"]))(ctx, *values)

    def kernels(*leaves: jax.Array) -> list[jax.Array]:
        args = params["tree"].unflatten(leaves)
        with compiling_for(card):
            return jax.tree.leaves(_run_stage(entry, op, params["stage"], params["saves"], *args))

    # cuDNN's attention asks for the devices, if only to count them.
    one_device = mlir.ShardingContext(1, device_assignment=tuple(jax.local_devices()[:1]))
    alone = ctx.module_context.replace(axis_context=one_device)
    return lower_locally(kernels, ctx.replace(module_context=alone), *values)


ad.primitive_jvps[fused_p] = _jvp
ad.primitive_transposes[fused_p] = _transpose
batching.primitive_batchers[fused_p] = _batch
mlir.register_lowering(fused_p, functools.partial(_lower, "this device"))
for _platform in PLATFORMS:
    mlir.register_lowering(fused_p, functools.partial(_lower, _platform), platform=_platform)
