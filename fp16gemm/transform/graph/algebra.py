"""Reads a value as a sum of products, or as a choice, however the code spelled that.

Reading stops at a value that has other uses, so that a match never computes anything twice.
"""

import dataclasses
import itertools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from .indices import Axis, flat
from .program import compute, is_float
from .view import View

_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "square": 2}
_DEEPEST = 8  # Of a choice's formula. Beyond it lies the rest of the model.


class Condition(NamedTuple):
    """It holds where the booleans of `view` equal `truth`."""

    view: View
    truth: bool = True

    def parts(self) -> list["Condition"]:
        """Conditions that all hold just where this one does. Each may be smaller than the whole."""
        view, truth = self
        if view.number is not None and bool(view.number) == truth:
            return []
        if view.op == "not":
            return Condition(view.operand(0), not truth).parts()
        if view.op == ("and" if truth else "or"):
            return [part for own in view.operands() for part in Condition(own, truth).parts()]
        return [self]


class Choice(NamedTuple):
    """A value that is one of two numbers."""

    condition: View
    if_false: Any
    if_true: Any


@dataclasses.dataclass
class Term:
    """`coefficient` times each view to its power, and zero where a condition fails."""

    coefficient: float = 1.0
    powers: list[tuple[View, float]] = dataclasses.field(default_factory=list)
    conditions: list[Condition] = dataclasses.field(default_factory=list)

    @property
    def indices(self) -> Axis:
        views = [view for view, _ in (*self.powers, *self.conditions)]
        return tuple(dict.fromkeys(flat(*(view.indices for view in views))))

    @property
    def is_constant(self) -> bool:
        return not (self.powers or self.conditions)

    def sole(self, power: float = 1) -> View | None:
        """The view, if this is a constant times one view to that power."""
        is_sole = len(self.powers) == 1 and self.powers[0][1] == power and not self.conditions
        return self.powers[0][0] if is_sole else None

    def take(self, op: str, power: float) -> View | None:
        """Removes and returns the first factor that such a step computed."""
        for i, (view, own) in enumerate(self.powers):
            if view.op == op and own == power:
                return self.powers.pop(i)[0]
        return None

    def include(self, view: View, power: float = 1, is_forced: bool = False) -> None:
        """Multiplies it by a view to a whole power, taken apart into its own factors."""
        op = view.op if is_forced or not view.is_shared else None
        if view.number is not None and (view.number or power > 0):
            self.coefficient *= view.number**power
        elif op in ("mul", "div") and is_float(view.dtype):
            self.include(view.operand(0), power)
            self.include(view.operand(1), power if op == "mul" else -power)
        elif op == "neg":
            self.coefficient *= -1 if power % 2 else 1
            self.include(view.operand(0), power)
        elif op == "dot_general" and not (operands := view.multiplied())[2]:  # It sums nothing.
            self.include(operands[0], power)
            self.include(operands[1], power)
        elif op and (exponent := _exponent(view)) is not None:
            self._include_power(view.operand(0), exponent, power)
        elif power == 1 and (found := choice(view)) and 0 in (found.if_false, found.if_true):
            truth = bool(found.if_false == 0)
            self.coefficient *= float(found.if_true if truth else found.if_false)
            self.conditions.append(Condition(found.condition, truth))
        elif power == 1 and op == "select_n" and (kept := _unless_zeroed(view)):
            self.conditions.append(kept[0])
            self.include(kept[1])
        else:
            self._include_whole(view, power)

    def _include_power(self, base: View, exponent: float, power: float) -> None:
        if base.op == "abs" and exponent == 2 and is_float(base.operand(0).dtype):
            base = base.operand(0)
        if exponent in range(-4, 5):  # A higher power could overflow the coefficient.
            self.include(base, exponent * power)
        else:  # A root of a product is not the product of the roots, for negative factors.
            self._include_whole(base, exponent * power)

    def _include_whole(self, view: View, power: float) -> None:
        for i, (own, before) in enumerate(self.powers):
            if own.is_same(view):
                self.powers[i] = own, before + power
                return
        self.powers.append((view, power))


def _exponent(view: View) -> float | None:
    if view.op == "integer_pow":
        return float(view.node.params["y"])
    return view.operand(1).number if view.op == "pow" else _POWERS.get(view.op or "")


def _unless_zeroed(view: View) -> tuple[Condition, View] | None:
    if len(view.node.inputs) != 3 or view.node.inputs[0].aval.dtype != bool:
        return None
    which, if_false, if_true = view.operands()
    if if_false.number == 0:
        return Condition(which), if_true
    return (Condition(which, False), if_false) if if_true.number == 0 else None


def as_product(view: View, is_forced: bool = True) -> Term:
    """With `is_forced`, the view's own step is taken apart even if its value has other uses."""
    term = Term()
    term.include(view, 1, is_forced)
    return term


def summands(view: View, is_forced: bool = True, sign: float = 1) -> list[tuple[float, View]]:
    """The views that add up to this one, each with its sign."""
    op = view.op if is_forced or not view.is_shared else None
    if op in ("add", "sub") and is_float(view.dtype):
        left, right = view.operands()
        return summands(left, False, sign) + summands(right, False, sign if op == "add" else -sign)
    if op == "neg":
        return summands(view.operand(0), False, -sign)
    return [] if view.number == 0 else [(sign, view)]


def as_sum(view: View) -> list[Term]:
    terms = []
    for sign, own in summands(view):
        terms.append(as_product(own, is_forced=own is view))
        terms[-1].coefficient *= sign
    return terms


def _other_factor(view: View | None, number: complex) -> View | None:
    """Reads a value as that number times another."""
    pairs = itertools.permutations(view.operands() if view and view.op == "mul" else (), 2)
    return next((other for own, other in pairs if own.wire.number == number), None)


def _part(view: View) -> View | None:
    """Reads a value as a part of a complex number that was made of its two parts."""
    is_part = view.op in ("real", "imag") and view.operand(0).op == "complex"
    return view.operand(0).operand(int(view.op == "imag")) if is_part else None


def _before_complex(view: View | None) -> View | None:
    is_real = view and view.op == "convert_element_type" and is_float(view.operand(0).dtype)
    return view.operand(0) if view and is_real else None


def as_complex(view: View) -> tuple[View, View] | None:
    """The real and the imaginary part of `lax.complex(a, b)`, or of `a + 1j * b`."""
    if view.op == "complex":
        real, imag = view.operands()
        # JAX 0.12 spells the sum out part by part, as `a + 0 * b` and `1 * b`.
        for a, zero in itertools.permutations(real.operands() if real.op == "add" else (), 2):
            if _other_factor(_part(zero), 0) and (b := _other_factor(_part(imag), 1)):
                return a, b
        return real, imag
    for first, second in itertools.permutations(view.operands() if view.op == "add" else (), 2):
        parts = _before_complex(first), _before_complex(_other_factor(second, 1j))
        if parts[0] and parts[1]:
            return parts[0], parts[1]
    return None


def choice(view: View, depth: int = 0) -> Choice | None:
    """A value that one array of booleans decides, as `where(m, 0, -1e9)` or `(1 - m) * -1e9`."""
    if view.dtype == bool and view.number is None:
        return Choice(view, np.False_, np.True_)
    if view.op is None or depth > _DEEPEST:
        return None
    node, condition, cases = view.node, None, []
    if compute(node, *(np.ones((), wire.aval.dtype) for wire in node.inputs[:3])) is None:
        return None
    for operand in view.operands():
        if operand.wire.number is not None:
            cases.append((operand.wire.number,) * 2)
            continue
        found = choice(operand, depth + 1)
        if found is None or not (condition is None or condition.is_same(found.condition)):
            return None
        condition = found.condition
        cases.append(found[1:])
    results = [compute(node, *case) for case in zip(*cases, strict=True)]
    if condition is None:
        return None
    is_shared = condition.is_shared or view.is_shared  # A mask of numbers is a use of its booleans.
    return Choice(dataclasses.replace(condition, is_shared=is_shared), *results)


def is_close(found: float, expected: float, dtype: Any) -> bool:
    """Whether a constant is another, but for the rounding to `dtype` or to fp32."""
    return math.isclose(found, expected, rel_tol=max(float(jnp.finfo(dtype).eps), 5e-7))
