"""Calls a function on one shard as if there were no mesh, which is all that a kernel can take."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Primitive, jaxprs_in_params
from jax.interpreters import mlir
from jax.sharding import AbstractMesh

from ..runtime.ahead import compiling_ahead

Lower = Callable[..., Any]


def no_mesh() -> Any:
    return jax.sharding.use_abstract_mesh(AbstractMesh((), ()))


def _bare(avals: Sequence[Any]) -> list[Any]:
    return [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in avals]


def lower_locally(function: Callable[..., Any], ctx: mlir.LoweringRuleContext, *values: Any) -> Any:
    """Lowers `function`, which returns a list, on arrays whose types name no mesh."""
    with no_mesh(), compiling_ahead(ctx):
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


def keep_callback(module: mlir.ModuleContext, callbacks: Sequence[JaxprEqn]) -> Lower:
    """How to lower shards, during compilation, that make a `buffer_callback` as cuBLAS's do.

    A program finds its callbacks by their index in a list that is closed before XLA partitions it.
    And after a hit in JAX's persistent cache, no shard is lowered at all. So the callback of the
    unsplit call is listed beforehand, and serves every shard: it must read its sizes from its
    buffers.

    Args:
        module: the whole program's.
        callbacks: `callbacks_in` the unsplit call, which may make one at most.
    """
    if not callbacks:
        return lower_locally
    (params,), index = (eqn.params for eqn in callbacks), len(module.host_callbacks)

    def call_back(context: Any, *buffers: Any) -> tuple[()]:
        count = params["in_tree"].num_leaves
        args, options = params["in_tree"].unflatten(buffers[:count])
        params["callback"](context, params["out_tree"].unflatten(buffers[count:]), *args, **options)
        return ()

    def lower(function: Callable[..., Any], ctx: mlir.LoweringRuleContext, *values: Any) -> Any:
        # JAX drops a shard's own list. It serves only to give the shard's call that index.
        ctx.module_context.host_callbacks[:] = [None] * index
        return lower_locally(function, ctx, *values)

    module.add_host_callback(call_back)
    return lower
