"""Lets `jax.checkpoint`'s policies see our dots and fused operations as `lax.dot_general`.

JAX's stock policies, such as `dots_saveable`, know a matmul by its primitive. So ours have a rule
of their own, which puts the question to the policy in those terms.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax import ad_checkpoint, lax
from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params
from jax.interpreters import partial_eval

from .fusion import fused_p
from .primitive import dot_p


def dots_saveable(primitive: Any, *operands: Any, **params: Any) -> bool:
    """A `policy` for `jax.checkpoint` that saves the result of every matmul, as JAX's own does."""
    return jax.checkpoint_policies.dots_saveable(primitive, *operands, **params)


def _dots(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for eqn in jaxpr.eqns:
        if eqn.primitive is dot_p:
            yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from _dots(inner)


def _ask(policy: Callable[..., Any], eqn: JaxprEqn) -> Any:
    """A fused operation's results are kept if those of any product inside it would be."""
    operands, params = [v.aval for v in eqn.invars], eqn.params
    if eqn.primitive is dot_p:
        return policy(
            lax.dot_general_p,
            *operands,
            dimension_numbers=params["dims"],
            precision=None,
            preferred_element_type=params["dtype"],
            out_sharding=params["out_sharding"],
        )
    answers = [_ask(policy, own) for own in _dots(params["reference"].jaxpr)]
    answers = answers or [policy(eqn.primitive, *operands, **params)]
    return next((a for a in answers if a and a is not ad_checkpoint.Recompute), False)


def _as_equation(function: Callable[..., Any], like: JaxprEqn, inputs: Sequence[Any]) -> JaxprEqn:
    traced = jax.make_jaxpr(jax.jit(function))(*(v.aval for v in inputs)).eqns[-1]
    return traced.replace(invars=list(inputs), source_info=like.source_info)


def _offloaded(eqn: JaxprEqn, where: Any) -> tuple[JaxprEqn, JaxprEqn, list[Var]]:
    """The equation with a copy of its results to other memory, their way back, and the copies."""

    def moved(arrays: Any, kind: str) -> list[jax.Array]:
        return jax.device_put(arrays, jax.memory.Space["Host" if "host" in kind else "Device"])

    def compute(*operands: jax.Array) -> list[jax.Array]:
        with eqn.ctx.manager:
            results = jax.tree.leaves(eqn.primitive.bind(*operands, **eqn.params))
        return results + moved(results, where.dst)

    forward = _as_equation(compute, eqn, eqn.invars)
    copies = forward.outvars[len(eqn.outvars) :]
    back = _as_equation(lambda *copies: moved(copies, where.src), eqn, copies)
    return (
        forward.replace(outvars=[*eqn.outvars, *copies]),
        back.replace(outvars=eqn.outvars),
        copies,
    )


def _split(
    policy: Callable[..., Any], unknown: Sequence[bool], at_hand: Sequence[bool], eqn: JaxprEqn
) -> tuple[JaxprEqn | None, JaxprEqn | None, list[bool], list[bool], list[Var]]:
    """Divides an equation between the forward and the backward pass.

    Args:
        policy: the checkpoint's.
        unknown: which operands exist only in the backward pass.
        at_hand: which operands the backward pass has already.
        eqn: one of ours.

    Returns:
        What each pass runs, `unknown` and `at_hand` for the results, and what must be saved.
    """
    yes, no = ([flag] * len(eqn.outvars) for flag in (True, False))
    missing = [v for v, has in zip(eqn.invars, at_hand, strict=True) if type(v) is Var and not has]
    if any(unknown):
        return None, eqn, yes, yes, missing
    answer = _ask(policy, eqn)
    if isinstance(answer, ad_checkpoint.Offloadable):
        forward, back, copies = _offloaded(eqn, answer)
        return forward, back, no, yes, copies
    if answer and answer is not ad_checkpoint.Recompute:
        return eqn, None, no, no, []
    return eqn, eqn, no, yes, missing


partial_eval.partial_eval_jaxpr_custom_rules.update({dot_p: _split, fused_p: _split})
