"""Chooses the kernels of a fused operation when it is lowered, and runs them on each shard."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import jaxpr_as_fun
from jax.interpreters import mlir

from ..dispatch.select import REFERENCE, Entry, Selection, is_reference, select
from ..runtime import tuning
from ..runtime.card import PLATFORMS, Card, card_being_lowered_for, compiling_for
from ..sharding.meshless import Lower, call_locally, callbacks_in, lower_locally
from ..sharding.per_shard import Sharded, is_split_by_types, lower_sharded, split_axes
from ..sharding.rule import Split, SplitRule, axes_in_type
from .axes import BATCH, as_term
from .fusion import Call, Stage, fused_p


def _split_rule(call: Call) -> SplitRule:
    operands, results = call.labels()
    shapes = tuple(x.shape for x in (*call.types, *call.trace()[0].out_avals))
    terms = tuple(map(as_term, operands + results, shapes))
    return SplitRule(terms[: len(operands)], terms[len(operands) :], shapes, first=BATCH)


def _pieces(split: Split, mesh_shape: Mapping[str, int]) -> dict[str, int]:
    return {label: math.prod(mesh_shape[axis] for axis in axes) for label, axes in split.items()}


def _shard_types(call: Call, pieces: Mapping[str, int]) -> list[jax.ShapeDtypeStruct]:
    shapes = _split_rule(call).shard_shapes(pieces)
    return list(map(jax.ShapeDtypeStruct, shapes, (x.dtype for x in call.types)))


def _describe(call: Call, pieces: Mapping[str, int]) -> Any:
    """One shard of the call, as its table sees it."""
    inputs, context, *_ = call.tree.unflatten(_shard_types(call, pieces))
    return call.op.for_shard(inputs).describe(inputs, context)


def select_fused(call: Call, card: Card, pieces: Mapping[str, int] | None = None) -> Selection:
    """`select` for one shard of a fused operation.

    Args:
        call: an equation of `fused_p`.
        card: what it will run on.
        pieces: into how many a mesh cuts each label. By default, as the operands' types say.
    """
    if call.stage == Stage.TANGENT:
        return Selection(REFERENCE, "forward-mode derivatives have no kernel")
    if call.stage == Stage.REWRITTEN:
        return Selection(REFERENCE, "its products were rewritten one by one")
    if pieces is None:
        mesh_shape = max((x.sharding.mesh.shape for x in call.types), key=len)
        pieces = _pieces(
            _split_rule(call).plan(map(axes_in_type, call.types), mesh_shape), mesh_shape
        )
    types, table = _shard_types(call, pieces), call.op.table

    def race(described: Any, rivals: Mapping[str, Entry], card: Card) -> str:
        jobs = {name: functools.partial(call.run, entry) for name, entry in rivals.items()}
        question = f"{call.stage} of {table.operation}, saves={call.saves}, {described}, {types}"
        return tuning.fastest(question, jobs, tuple(types), card, described.flops)

    return select(table, _describe(call, pieces), call.op.request, card, race)


def _run_kernels(call: Call, entry: Entry, card: Card, *leaves: jax.Array) -> list[jax.Array]:
    with compiling_for(card):
        return call.run(entry, *leaves)


def _lower_alone(
    function: Callable[..., list[jax.Array]], ctx: mlir.LoweringRuleContext, *values: Any
) -> Any:
    # cuDNN's attention asks for the devices, if only to count them.
    one_device = mlir.ShardingContext(1, device_assignment=tuple(jax.local_devices()[:1]))
    alone = ctx.module_context.replace(axis_context=one_device)
    return lower_locally(function, ctx.replace(module_context=alone), *values)


def _per_shard(call: Call, entry: Entry, card: Card) -> Sharded:
    rule, (operands, results) = _split_rule(call), call.labels()
    output = tuple(str(call.op.axes(call.tree.unflatten(call.types)[0]).output))

    def once(split: Split, label: str, x: jax.Array) -> jax.Array:
        """Of the devices that hold parts of one sum, only the first has its addend."""
        axes = rule.summed(split, output) if label.startswith("+") else ()
        return jnp.where(lax.axis_index(axes) == 0, x, 0) if axes else x

    def compute(split: Split, lower: Lower, *shards: jax.Array) -> list[jax.Array]:
        shards = tuple(map(functools.partial(once, split), operands, shards))
        kernels = functools.partial(_run_kernels, call, entry, card)
        found = call_locally(kernels, *shards, lower=_lower_alone)
        return list(map(functools.partial(once, split), results, found))

    def narrow(split: Split, mesh_shape: Mapping[str, int]) -> Split:
        """If the kernels refuse a shard's shape, arrays are gathered along all but the batch."""
        for fewer in split, {label: axes for label, axes in split.items() if label == BATCH}:
            if not entry.refusal(_describe(call, _pieces(fewer, mesh_shape)), card):
                return fewer
        return {}

    return Sharded(rule, compute, narrow)


def _select_under_mesh(call: Call, card: Card, ctx: mlir.LoweringRuleContext) -> Entry:
    if is_split_by_types(ctx) or call.stage not in (Stage.FORWARD, Stage.BACKWARD):
        return select_fused(call, card).implementation
    # In a partial shard_map or an export, XLA cannot say how it splits arrays. It can still split
    # the reference.
    if ctx.avals_out[0].sharding.mesh.manual_axes or card.is_for_export:
        return REFERENCE
    # Otherwise it says so only later. The choice is made for the likeliest split, of the batch.
    pieces = {BATCH: math.gcd(math.prod(split_axes(ctx).values()), _split_rule(call).size(BATCH))}
    entry = select_fused(call, card, pieces).implementation
    kernels = functools.partial(_run_kernels, call, entry, card)
    # By then, a program's list of callbacks is closed.
    has_callbacks = not is_reference(entry) and callbacks_in(kernels, _shard_types(call, pieces))
    return REFERENCE if has_callbacks else entry


def _lower(platform: str, ctx: mlir.LoweringRuleContext, *values: Any, **params: Any) -> Any:
    call = Call.of(params, ctx.avals_in)
    card = card_being_lowered_for(platform, ctx).limited_to(call.op.request.capability)
    entry = _select_under_mesh(call, card, ctx)
    if is_reference(entry):
        return mlir.lower_fun(jaxpr_as_fun(params["reference"]))(ctx, *values)
    if split_axes(ctx):
        return lower_sharded(_per_shard(call, entry, card), ctx, *values)
    return _lower_alone(functools.partial(_run_kernels, call, entry, card), ctx, *values)


mlir.register_lowering(fused_p, functools.partial(_lower, "this device"))
for _platform in PLATFORMS:
    mlir.register_lowering(fused_p, functools.partial(_lower, _platform), platform=_platform)
