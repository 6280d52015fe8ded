"""Runs a jaxpr and reports the health of each of its GEMMs and casts to fp16.

Each passes on the best result that its dtype can hold, not its own, so that one overflow does not
turn all that follows into NaN.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Primitive, jaxpr_as_fun, primitives

from ...core.fusion import fused_p
from ...core.primitive import Slot, dot_p
from ...dispatch.products import select_product
from ...dispatch.request import Request
from ...precision import Mode
from ...runtime.card import default_card
from ...transform.rewrite import Rewriter, Site, shard_map_like
from ...transform.scopes import Location
from . import health
from .health import Health


class Reading(NamedTuple):
    """The worst of a site's calls. A cast has no mode."""

    site: Site
    mode: Mode | None
    health: Health


def request_of(site: Site) -> Request:
    return site.eqn.params["request"] if site.is_ours else Request.current()


def own_mode(site: Site) -> Mode:
    if not site.is_ours:
        return Mode.AUTO
    return select_product(site.eqn.params["slots"][0].mode, request_of(site), default_card())[1]


def _product(site: Site, mode: Mode, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    eqn: Any = site.eqn
    if mode == Mode.AUTO:
        return eqn.primitive.bind(lhs, rhs, **eqn.params)
    # Roles and source are left blank, so that like GEMMs of all layers share one compilation.
    return dot_p.bind(
        lhs,
        rhs,
        dims=site.dims,
        dtype=eqn.outvars[0].aval.dtype,
        out_sharding=eqn.params["out_sharding"],
        slots=(Slot("", mode),) * 3,
        request=request_of(site),
        source="",
    )


def _judge(site: Site, mode: Mode | None, *operands: jax.Array) -> tuple[jax.Array, Health]:
    if mode is None:
        return health.judge_fp16_cast(*operands)
    found = _product(site, mode, *operands)
    # JAX's dot keeps the operands' range. What fp8 loses depends on its scales.
    operand_dtype = jnp.float64 if mode in (Mode.AUTO, Mode.FP8) else mode.dtype
    accumulator = jnp.float16 if mode.sums_in_fp16 else found.dtype
    best, state = health.judge_product(
        found,
        *operands,
        np.int32(health.vanishing_exponent(operand_dtype)),
        np.int32(health.vanishing_exponent(accumulator, found.dtype)),
        dims=site.dims,
        out_sharding=site.eqn.params["out_sharding"],
    )
    if mode == Mode.FP8:
        lost = health.fp8_underflow(*operands, dims=site.dims)
        state = state._replace(underflow=jnp.maximum(state.underflow, lost))
    return best, state


def _is_cast_to_fp16(eqn: Any) -> bool:
    return (
        eqn.primitive is lax.convert_element_type_p
        and eqn.outvars[0].aval.dtype == jnp.float16
        and eqn.invars[0].aval.dtype in (jnp.bfloat16, jnp.float32, jnp.float64)
        and not isinstance(eqn.invars[0], Literal)
    )


class _RewriterOfCasts(Rewriter):
    """A model with fp16 activations loses values at its casts, before any GEMM sees them."""

    def _equation(self, eqn: JaxprEqn, outer: Location) -> JaxprEqn:
        if _is_cast_to_fp16(eqn):
            return self._visit(Site(eqn, outer.enter(eqn))) or eqn
        if not eqn.params.get("check_vma"):
            return super()._equation(eqn, outer)
        mapped = shard_map_like(eqn, functools.partial(self.evaluate, place=outer.enter(eqn)))
        return Site(eqn, outer).calling(mapped)


def _evaluate_eagerly(*inputs: Any, jaxpr: ClosedJaxpr) -> Any:
    """Steps into calls. Like GEMMs then share one compilation, and no argument is donated."""

    def opened(eqn: JaxprEqn) -> JaxprEqn:
        body = eqn.params.get("reference" if eqn.primitive is fused_p else "call_jaxpr")
        if eqn.primitive is primitives.jit_p and (eqn.effects or any(eqn.params["donated_invars"])):
            body = eqn.params["jaxpr"]
        elif eqn.primitive is primitives.remat_p:
            body = ClosedJaxpr(eqn.params["jaxpr"], ())
        if not isinstance(body, ClosedJaxpr):
            return eqn
        return eqn.replace(primitive=_eager_call_p, params={"jaxpr": body})

    steps = jaxpr.jaxpr.replace(eqns=list(map(opened, jaxpr.eqns)))
    return jaxpr_as_fun(ClosedJaxpr(steps, jaxpr.consts))(*inputs)


_eager_call_p = Primitive("fp16gemm_eager_call")
_eager_call_p.multiple_results = True
_eager_call_p.def_impl(_evaluate_eagerly)


def watch(
    jaxpr: ClosedJaxpr,
    inputs: Sequence[Any],
    mode_of: Callable[[Site], Mode] = own_mode,
    *,
    partial_sums: bool = True,
) -> list[Reading]:
    """A reading for each site that ran, in program order, with each GEMM in `mode_of(site)`."""
    watched: list[tuple[Site, Mode | None, list[Health]]] = []

    def visit(site: Site) -> JaxprEqn | None:
        is_cast = _is_cast_to_fp16(site.eqn)
        if site.is_sealed and not is_cast:
            return None
        mode = None if is_cast else mode_of(site)
        calls: list[Health] = []
        watched.append((site, mode, calls))

        def judged(*operands: jax.Array) -> jax.Array:
            best, found = _judge(site, mode, *operands)
            if partial_sums and mode == Mode.TRUE_FP16:
                peak = health.peak_partial_sum(*operands, dims=site.dims)
                found = found._replace(peak=jnp.maximum(found.peak, peak))
            # A callback gets results out of loops, branches and shards.
            jax.debug.callback(calls.append, found)
            return best

        return site.calling(judged)

    jax.block_until_ready(_evaluate_eagerly(*inputs, jaxpr=_RewriterOfCasts(visit)(jaxpr)))
    jax.effects_barrier()
    return [
        Reading(site, mode, Health(*np.fmax.reduce(np.array(calls)).tolist()))
        for site, mode, calls in watched
        if calls
    ]
