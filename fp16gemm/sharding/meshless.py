"""Calls a function on one shard as if there were no mesh, which is all that a kernel can take."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Primitive, jaxprs_in_params
from jax.interpreters import mlir
from jax.sharding import AbstractMesh

Lower = Callable[..., Any]


def no_mesh() -> Any:
    return jax.sharding.use_abstract_mesh(AbstractMesh((), ()))


def _bare(avals: Sequence[Any]) -> list[Any]:
    return [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in avals]


def lower_locally(function: Callable[..., Any], ctx: mlir.LoweringRuleContext, *values: Any) -> Any:
    """Lowers `function`, which returns a list, on arrays whose types name no mesh."""
    with no_mesh():
        return mlir.lower_fun(function)(ctx.replace(avals_in=_bare(ctx.avals_in)), *values)


# Arrays of the types `out`, which the rule `lower` computes.
_lowered_by_p = Primitive("fp16gemm_shard")
_lowered_by_p.multiple_results = True
_lowered_by_p.def_abstract_eval(lambda *_, out, lower: out)
mlir.register_lowering(_lowered_by_p, lambda ctx, *values, out, lower: lower(ctx, *values))


def call_locally(
    function: Callable[..., list[jax.Array]], *arrays: jax.Array, lower: Lower = lower_locally
) -> list[jax.Array]:
    """`function(*arrays)` in code that is being lowered, whatever mesh the arrays' types name."""
    with no_mesh():
        results = jax.make_jaxpr(function)(*_bare(arrays)).out_avals
    like = jax.typeof(arrays[0])
    sharding = like.sharding.update(spec=jax.sharding.PartitionSpec())
    out = tuple(
        like.update(shape=x.shape, dtype=x.dtype, weak_type=False, sharding=sharding)
        for x in results
    )
    return _lowered_by_p.bind(*arrays, out=out, lower=functools.partial(lower, function))


def callbacks_in(function: Callable[..., Any], avals: Sequence[Any]) -> list[JaxprEqn]:
    """The calls back into Python, as for cuBLAS, that `function` makes on such arrays."""

    def inside(jaxpr: Any) -> Iterator[JaxprEqn]:
        for eqn in jaxpr.eqns:
            if eqn.primitive.name == "buffer_callback":
                yield eqn
            for inner in jaxprs_in_params(eqn.params):
                yield from inside(inner)

    with no_mesh():
        return list(inside(jax.make_jaxpr(function)(*_bare(avals))))


class CallbackSlot:
    """Lets code that is lowered during compilation make a `buffer_callback`, as cuBLAS's does.

    A program finds its callbacks by their index in a list that is closed before XLA partitions it,
    and JAX drops those that `custom_partitioning` adds. So a place is kept in the list beforehand.
    """

    def __init__(self, module: mlir.ModuleContext, is_needed: bool) -> None:
        self._index = len(module.host_callbacks)
        # One lowered product can serve several calls, each split in its own way.
        self._by_shapes: dict[Any, Callable[..., Any]] = {}
        if is_needed:
            module.add_host_callback(self._forward)

    def _forward(self, context: Any, *buffers: Any) -> Any:
        return self._by_shapes[tuple(tuple(buffer.shape) for buffer in buffers)](context, *buffers)

    def lower(
        self, function: Callable[..., Any], ctx: mlir.LoweringRuleContext, *values: Any
    ) -> Any:
        callbacks = ctx.module_context.host_callbacks
        callbacks[:] = [None] * self._index
        results = lower_locally(function, ctx, *values)
        if added := callbacks[self._index :]:
            (call,) = callbacks_in(function, ctx.avals_in)
            buffers: Any = (*call.invars, *call.outvars)
            shapes = tuple(buffer.aval.shape for buffer in buffers)
            (self._by_shapes[shapes],) = added
        return results
