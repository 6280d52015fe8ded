"""Tells which operand of a stock matmul is the weight, from where each operand comes from.

A policy gives the weight's gradient, which sums over the batch, a mode of its own. Flax writes
`x @ W` and Equinox `W @ x`, so the side says little. This follows every value through the jaxpr,
and takes for the weight the operand that is nearer to being a parameter.
"""

import dataclasses
import enum
import re
from collections.abc import Sequence

from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from ..core.primitive import dot_p
from .scopes import Location, Roles

INPUT_GRAD, WEIGHT_GRAD = "input_grad", "weight_grad"
# The words that mark an argument as a parameter, in its name or on its path through a pytree.
# Names such as `model_inputs`, `sample_weights` and `batch['weight']` hold one, and yet are data.
_PARAMETER = re.compile(
    r"^(?!(batch|data|inputs?|examples?)[\[.]).*(?<![a-z])(?<!sample_)"
    r"(param(eter)?s?|variables|model(?!_(in|out)put|_(kw)?args|_batch|_data|_feat)|weights?|kernel"
    r"|w[qkvo]?)(?![a-z])",
    re.IGNORECASE,
)
_SAME_VALUES = {"convert_element_type", "transpose", "reshape", "copy", "name", "reshard", "pvary"}


class _Origin(enum.IntEnum):
    """Where a value comes from. What is made of several values has the highest of their origins."""

    CONSTANT = 0  # Made by the program, like `jnp.ones`.
    PARAMETER = 1
    INPUT = 2  # An argument or a closed-over array, which may be data or a parameter.
    ACTIVATION = 3  # It follows from a product with something other than a parameter.


@dataclasses.dataclass(eq=False)
class _Value:
    origin: _Origin
    # By module path, the gradients that multiply this value by a cotangent.
    gradients: dict[str, set[str]] = dataclasses.field(default_factory=dict)


def roles_by_side(eqn: JaxprEqn, place: Location) -> Roles:
    """The convention, for want of better: the weight is the operand that was written second."""
    (summed, _), (batch, _) = eqn.params["dimension_numbers"]
    # A batched product is taken for one of attention's, which have no weight.
    left, right = INPUT_GRAD, INPUT_GRAD if batch else WEIGHT_GRAD
    if place.operands_swapped:
        left, right = right, left
    if not place.backward:
        return Roles("forward", left, right)
    # JAX puts the cotangent first. Its last axes are the right operand's, and the gradient of
    # the left operand sums over them.
    is_left = eqn.invars[0].aval.ndim - 1 in summed  # type: ignore[attr-defined]
    return Roles(left, "forward", right) if is_left else Roles(right, "forward", left)


def _weight_by_shape(eqn: JaxprEqn, place: Location) -> int | None:
    """The weight's side, 0 or 1, where the axes show which operand holds the batch."""
    (left_summed, right_summed), _ = eqn.params["dimension_numbers"]
    left, right = (v.aval.ndim for v in eqn.invars)  # type: ignore[attr-defined]
    # `@` sums over the right operand's last axis only if that is a vector, so vmap added the rest.
    if place.mapped and not place.in_einsum and right > 1 and right_summed == (right - 1,):
        return 0
    if left > 2 and right == 2 and len(left_summed) == 1 and not place.in_einsum:
        return 1
    return None


class _Finder:
    def __init__(self, knows_parameters: bool) -> None:
        self.knows_parameters = knows_parameters
        self.found: dict[tuple[Var, Location], Roles] = {}

    def walk(
        self, jaxpr: Jaxpr | ClosedJaxpr, inputs: Sequence[_Value], outer: Location
    ) -> list[_Value]:
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        # A cond or a while has operands of its own, before those that its body takes.
        values = dict(zip(reversed(jaxpr.invars), reversed(inputs), strict=False))

        def read(v: Var | Literal) -> _Value:
            if isinstance(v, Literal):
                return _Value(_Origin.CONSTANT)
            return values.setdefault(v, _Value(_Origin.INPUT))

        for eqn in jaxpr.eqns:
            results = self._equation(eqn, list(map(read, eqn.invars)), outer)
            values.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _equation(self, eqn: JaxprEqn, operands: list[_Value], outer: Location) -> list[_Value]:
        if eqn.primitive in (lax.dot_general_p, dot_p):
            if eqn.primitive is lax.dot_general_p:
                left, right = operands
                self._record(eqn, left, right, outer.enter(eqn))
            of_parameters = all(x.origin == _Origin.PARAMETER for x in operands)
            return [_Value(_Origin.PARAMETER if of_parameters else _Origin.ACTIVATION)]
        if eqn.primitive.name in _SAME_VALUES and len(operands) == len(eqn.outvars):
            return operands
        results = [self.walk(j, operands, outer.enter(eqn)) for j in jaxprs_in_params(eqn.params)]
        if results and len(results[-1]) == len(eqn.outvars) and "scatter" not in eqn.primitive.name:
            return results[-1]
        shapes = [getattr(v.aval, "shape", ()) for v in eqn.invars]
        origins = [x.origin for x, shape in zip(operands, shapes, strict=True) if shape]
        origin = max(origins, default=_Origin.CONSTANT)
        # A matrix that is updated or masked, as in `w - rate * gradient`, is still a parameter.
        if (
            eqn.primitive.name in ("add", "sub", "mul")
            and operands[0].origin == _Origin.PARAMETER
            and shapes[0] == shapes[1]
            and sum(size != 1 for size in shapes[0]) > 1
        ):
            origin = _Origin.PARAMETER
        return [_Value(origin) for _ in eqn.outvars]

    def _record(self, eqn: JaxprEqn, left: _Value, right: _Value, place: Location) -> None:
        if place.backward:
            roles = self._backward(eqn, left, right, place)
        else:
            roles = self._forward(eqn, left.origin, right.origin, place)
            left.gradients.setdefault(place.path, set()).add(roles.right_grad)
            right.gradients.setdefault(place.path, set()).add(roles.left_grad)
        key = eqn.outvars[0], place
        if self.found.setdefault(key, roles) != roles:  # One jitted function, called both ways.
            self.found[key] = roles_by_side(eqn, place)._replace(is_guess=True)

    def _forward(self, eqn: JaxprEqn, left: _Origin, right: _Origin, place: Location) -> Roles:
        left, right = (_Origin.INPUT if x == _Origin.CONSTANT else x for x in (left, right))
        has_batch_axes = bool(eqn.params["dimension_numbers"][1][0])
        side: int | None = None
        if left != right and (not has_batch_axes or _Origin.PARAMETER in (left, right)):
            side = int(right < left)
        elif has_batch_axes or (left == _Origin.ACTIVATION and self.knows_parameters):
            # An argument may be attention's keys, or the weights of a mixture of experts.
            is_guess = _Origin.INPUT in (left, right) and not self.knows_parameters
            return Roles("forward", INPUT_GRAD, INPUT_GRAD, is_guess)
        elif (side := _weight_by_shape(eqn, place)) is None:
            return roles_by_side(eqn, place)._replace(is_guess=left != _Origin.PARAMETER)
        if side == 0:
            return Roles("forward", WEIGHT_GRAD, INPUT_GRAD)
        return Roles("forward", INPUT_GRAD, WEIGHT_GRAD)

    def _backward(self, eqn: JaxprEqn, left: _Value, right: _Value, place: Location) -> Roles:
        """One operand is a cotangent, and the other was an operand of the forward product."""
        known = right.gradients.get(place.path) or left.gradients.get(place.path) or set()
        by_side = roles_by_side(eqn, place)
        has_batch_axes = bool(eqn.params["dimension_numbers"][1][0])
        if len(known) == 1:
            (role,) = known
        elif known or has_batch_axes:
            return by_side
        elif _Origin.PARAMETER in (left.origin, right.origin):
            role = INPUT_GRAD
        elif right.origin == _Origin.ACTIVATION:  # Recomputed by remat, so not seen before.
            role = WEIGHT_GRAD
        else:
            return by_side
        if role == by_side.result:
            return by_side
        return Roles(role, "forward", WEIGHT_GRAD if role == INPUT_GRAD else INPUT_GRAD)


def top_of(jaxpr: ClosedJaxpr) -> Location:
    """The location at which a walk over `jaxpr` starts. It holds the roles of every stock dot."""
    names = jaxpr.jaxpr.debug_info.arg_names or [""] * len(jaxpr.in_avals)
    origins = [_Origin.PARAMETER if _PARAMETER.search(name) else _Origin.INPUT for name in names]
    finder = _Finder(knows_parameters=_Origin.PARAMETER in origins)
    finder.walk(jaxpr, list(map(_Value, origins)), Location())
    return Location(roles=finder.found)
