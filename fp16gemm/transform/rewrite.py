"""Finds every float matmul in a jaxpr, at any depth, and lets a visitor replace its equation.

This is the one place that knows the names of JAX's higher-order primitives and their parameters.
"""

import dataclasses
import functools
import re
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import linear_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxpr_as_fun, jaxprs_in_params

from ..core.fusion import Stage, fused_p
from ..core.primitive import dot_p
from ..numerics.shapes import DimensionNumbers
from ..precision import Mode, Source
from . import tracing
from .scopes import Location, Roles
from .weights import roles_by_side, top_of

# What these compute is their jaxprs, so rewriting those is enough. Any other primitive that holds
# a matmul, such as a Pallas kernel, is sealed.
_TRANSPARENT = re.compile(
    r"jit|scan|while|cond|remat2|checkpoint|shard_map|(closed_|core_)?call|eval_jaxpr"
    r"|custom_(jvp|vjp)_call|custom_linear_solve|fp16gemm_fused"
)
_OTHER_PRODUCTS = re.compile(r"dot|matmul|(^|_|wg)mma$|^conv_general")


@dataclasses.dataclass(frozen=True)
class Site:
    """One matmul: an equation of `dot_p`, of `lax.dot_general_p`, or a sealed one."""

    eqn: JaxprEqn
    place: Location

    @property
    def is_ours(self) -> bool:
        return self.eqn.primitive is dot_p

    @property
    def is_sealed(self) -> bool:
        return self.eqn.primitive not in (dot_p, lax.dot_general_p)

    @property
    def dims(self) -> DimensionNumbers:
        return self.eqn.params["dims" if self.is_ours else "dimension_numbers"]

    @property
    def sums_nothing(self) -> bool:
        """Whether it is a stock product that only multiplies, as one that makes RoPE's angles."""
        if self.is_sealed or self.is_ours:
            return False
        shape = self.eqn.invars[0].aval.shape  # type: ignore[attr-defined]
        return all(isinstance(shape[i], int) and shape[i] == 1 for i in self.dims[0][0])

    @property
    def asks_for_highest(self) -> bool:
        """Whether its own code asks for fp32's precision or more."""
        params = self.eqn.params
        if self.eqn.primitive is fused_p:
            source, mode = params["op"].arithmetic.source, params["op"].arithmetic.policy.forward
        elif self.is_ours:
            source, mode = params["source"], params["slots"][0].mode
        else:
            asked = params.get("precision")
            names = [getattr(x, "name", "") for x in (asked if type(asked) is tuple else [asked])]
            exact = (*Mode.FP32.info.aliases, *Mode.FP64.info.aliases)
            return any(name.lower() in exact for name in names)
        return source == Source.ARGUMENT and mode in (Mode.FP32, Mode.FP64)

    @property
    def roles(self) -> tuple[str, ...]:
        """Which of a layer's GEMMs give this result, its left gradient and its right one."""
        if self.is_ours:
            return tuple(slot.role for slot in self.eqn.params["slots"])
        if self.is_sealed:
            return ("gradient" if self.place.backward else "forward",)
        return self._stock_roles[:3]

    @property
    def _stock_roles(self) -> Roles:
        found = self.place.roles.get((self.eqn.outvars[0], self.place))
        if found is not None:
            return found
        # A custom derivative, which JAX traces later. Its function shows if the convention holds.
        by_side = roles_by_side(self.eqn, self.place)
        is_guess = any(
            roles.left_grad == "weight_grad" and not (place.backward or place.operands_swapped)
            for (_, place), roles in self.place.roles.items()
            if place.path == self.place.path
        )
        return by_side._replace(is_guess=is_guess)

    @property
    def weight_is_a_guess(self) -> bool:
        return not (self.is_ours or self.is_sealed) and self._stock_roles.is_guess

    @property
    def is_only_in_reference(self) -> bool:
        """The reference of a backward kernel redoes the forward pass. The kernel has it saved."""
        return self.place.fused == Stage.BACKWARD and self.roles[0] == "forward"

    def calling(self, function: Callable[..., Any]) -> JaxprEqn:
        """An equation that computes this one's results as `function` of its operands."""
        with self.eqn.ctx.manager:
            traced = jax.make_jaxpr(jax.jit(function))(*(v.aval for v in self.eqn.invars))
        (call,) = traced.eqns
        return self.eqn.replace(primitive=call.primitive, params=call.params, effects=call.effects)


# Returns the equation to use in the site's stead, or None to keep it.
Visitor: TypeAlias = Callable[[Site], JaxprEqn | None]


def _is_real_product(eqn: JaxprEqn) -> bool:
    dtypes = [getattr(v.aval, "dtype", bool) for v in eqn.invars]
    has_complex = any(jnp.issubdtype(dtype, jnp.complexfloating) for dtype in dtypes)
    return not has_complex and any(jnp.issubdtype(dtype, jnp.floating) for dtype in dtypes)


def _holds_matmul(eqn: JaxprEqn) -> bool:
    if _OTHER_PRODUCTS.search(eqn.primitive.name):
        return _is_real_product(eqn)
    inner = list(jaxprs_in_params(eqn.params))
    if expand := getattr(eqn.params.get("_prim"), "expand", None):  # A hijax primitive.
        inner.append(jax.make_jaxpr(expand)(*eqn.params["_prim"].in_avals).jaxpr)
    return any(_holds_matmul(eqn) for jaxpr in inner for eqn in jaxpr.eqns)


def shard_map_like(
    eqn: JaxprEqn, evaluate: Callable[[ClosedJaxpr, list[Any]], Sequence[Any]]
) -> Callable[..., Any]:
    """The function that a `shard_map`'s equation computes, with its body run by `evaluate`.

    Only what is traced inside a `shard_map` knows which of its values vary among devices.
    """

    def body(*inputs: Any) -> tuple[Any, ...]:
        return tuple(evaluate(ClosedJaxpr(eqn.params["jaxpr"], ()), list(inputs)))

    options = {key: eqn.params[key] for key in ("mesh", "in_specs", "out_specs", "check_vma")}
    return jax.shard_map(body, axis_names=eqn.params["newly_manual_axes"], **options)


class Rewriter:
    """Applies a visitor to a jaxpr, and later to the custom derivatives that JAX asks it for."""

    def __init__(self, visit: Visitor, visit_fused: Visitor | None = None) -> None:
        """`visit_fused` gets each fused operation whole. Without it, `visit` gets its products."""
        self._visit, self._visit_fused = visit, visit_fused
        # jit knows a program by its jaxpr's identity, so the same one must give the same result.
        self._done: Any = weakref.WeakKeyDictionary()

    def __call__(self, jaxpr: Any, place: Location | None = None) -> Any:
        place = place or top_of(jaxpr)
        done = self._done.setdefault(jaxpr, {})
        if place not in done:
            new = self._rewrite(jaxpr, place)
            done[place] = None if new is jaxpr else new  # A value must not keep its key alive.
        return done[place] or jaxpr

    def evaluate(self, jaxpr: ClosedJaxpr, inputs: list[Any], place: Location) -> Any:
        return jaxpr_as_fun(self(jaxpr, place))(*inputs)

    def _rewrite(self, jaxpr: Any, place: Location) -> Any:
        if not isinstance(jaxpr, Jaxpr):  # Before JAX 0.11, a ClosedJaxpr wraps a Jaxpr.
            inner = self._rewrite(jaxpr.jaxpr, place)
            return jaxpr if inner is jaxpr.jaxpr else jaxpr.replace(jaxpr=inner)
        eqns, effects = [], set(jaxpr.effects)
        for old in jaxpr.eqns:
            eqns.append(self._equation(old, place))
            effects |= set(eqns[-1].effects) - set(old.effects)
        if all(new is old for new, old in zip(eqns, jaxpr.eqns, strict=True)):
            return jaxpr
        return jaxpr.replace(eqns=eqns, effects=effects)

    def _equation(self, eqn: JaxprEqn, outer: Location) -> JaxprEqn:
        if not _TRANSPARENT.fullmatch(eqn.primitive.name):
            return (_holds_matmul(eqn) and self._visit(Site(eqn, outer.enter(eqn)))) or eqn
        place, effects = outer.enter(eqn), set(eqn.effects)
        if self._visit_fused and eqn.primitive is fused_p and place.fused != Stage.REWRITTEN:
            return (_holds_matmul(eqn) and self._visit_fused(Site(eqn, place))) or eqn

        def rewritten(value: Any) -> Any:
            if isinstance(value, Jaxpr | ClosedJaxpr):
                new = self(value, place)
                effects.update(set(new.effects) - set(value.effects))
                return new
            if isinstance(value, tuple):  # cond's branches, or a linear solve's functions.
                items = list(map(rewritten, value))
                if any(new is not old for new, old in zip(items, value, strict=True)):
                    return getattr(type(value), "_make", tuple)(items)
            return value

        changes = {k: new for k, old in eqn.params.items() if (new := rewritten(old)) is not old}
        if changes and eqn.primitive is fused_p:
            old, new = (sites(params["reference"], place) for params in (eqn.params, changes))
            if all(a.eqn is b.eqn for a, b in zip(old, new, strict=False)) and len(old) == len(new):
                return eqn
            changes["stage"] = Stage.REWRITTEN  # Its kernels would not follow the reference.
        changes |= self._derivative_rules(eqn, place)
        return eqn.replace(params=eqn.params | changes, effects=effects) if changes else eqn

    def _derivative_rules(self, eqn: JaxprEqn, place: Location) -> dict[str, Any]:
        """Custom derivatives are traced only when needed, so their rewriting waits too."""

        def traced_later(rule: Any, *args: Any) -> Any:
            jaxpr, *rest = rule.call_wrapped(*args)
            return self(jaxpr, place), *rest

        def backward(rule: Any, *args: Any) -> Any:
            inside = dataclasses.replace(place, backward=True)
            evaluate = functools.partial(self.evaluate, place=inside)
            return tracing.run_pure(rule.call_wrapped, args, evaluate)

        wrappers: dict[str, Any] = {
            "custom_jvp_call": {"jvp_jaxpr_fun": traced_later},
            "custom_vjp_call": {"fwd_jaxpr_thunk": traced_later, "bwd": backward},
        }
        return {
            name: linear_util.wrap_init(
                functools.partial(wrapper, eqn.params[name]), debug_info=eqn.params[name].debug_info
            )
            for name, wrapper in wrappers.get(eqn.primitive.name, {}).items()
        }


def sites(jaxpr: Any, place: Location | None = None) -> list[Site]:
    """Every float matmul of a jaxpr, in order."""
    found, place = [], place or top_of(jaxpr)
    for eqn in jaxpr.eqns:
        if _TRANSPARENT.fullmatch(eqn.primitive.name):
            for inner in jaxprs_in_params(eqn.params):
                found += sites(inner, place.enter(eqn))
        elif _holds_matmul(eqn):
            found.append(Site(eqn, place.enter(eqn)))
    return found
