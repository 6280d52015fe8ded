"""A softmax and its logarithm, and the scaled and capped product that goes into one."""

from typing import NamedTuple

from ..graph.algebra import Condition, Term, as_product, summands
from ..graph.indices import Axis, only
from ..graph.program import Node
from ..graph.view import View


class Softmax(NamedTuple):
    """Of `scores` along `indices`. `conditions` say which of those count, as `where=` does."""

    scores: View
    indices: Axis
    exp: Node
    conditions: list[Condition]


def _is_maximum(view: View, depth: int = 4) -> bool:
    if view.op in ("stop_gradient", "max", "select_n") and depth:
        return any(_is_maximum(own, depth - 1) for own in view.operands())
    return view.op == "reduce_max"


def _unshifted(view: View, indices: Axis) -> tuple[View, View | None]:
    """Scores, and the maximum that was taken off them to keep `exp` finite. It changes nothing."""
    if view.op == "sub":
        scores, shift = view.operands()
        if _is_maximum(shift) and not only(shift.indices, indices):
            return scores, shift
    return view, None


def _as_total(view: View) -> tuple[View, Axis, list[Condition]] | None:
    """Reads a value as a sum of exponentials, and returns those."""
    view = view.operand(0) if view.op == "abs" else view
    if view.op != "reduce_sum":
        return None
    inner, indices = view.reduced()
    term = as_product(inner)
    exp = term.take("exp", 1)
    is_plain = not term.powers and term.coefficient == 1
    return (exp, indices, term.conditions) if exp and indices and is_plain else None


def take_log_total(terms: list[tuple[float, View]]) -> tuple[float, View, Softmax] | None:
    """Removes a log-sum-exp from a sum. Returns its sign, and what it is taken of."""
    for i, (sign, view) in enumerate(terms):
        if view.op == "log" and (total := _as_total(view.operand(0))):
            exp, indices, conditions = total
            scores, shift = _unshifted(argument := exp.operand(0), indices)
            del terms[i]
            for j, (own_sign, own) in enumerate(terms):
                if shift and own_sign == sign and own.is_same(shift):  # It is put back.
                    del terms[j]
                    argument = scores
                    break
            return sign, argument, Softmax(scores, indices, exp.node, conditions)
    return None


def as_log_softmax(view: View) -> Softmax | None:
    terms = summands(view) if view.op in ("add", "sub") else []
    if (found := take_log_total(terms)) is None:
        return None
    sign, argument, softmax = found
    is_difference = sign == -1 and len(terms) == 1 and terms[0][0] == 1
    return softmax if is_difference and argument.binds_to(terms[0][1]) else None


def take_softmax(term: Term) -> Softmax | None:
    """Removes a softmax from a product."""
    if (exp := term.take("exp", 1)) is None:
        return None
    if softmax := as_log_softmax(exp.operand(0)):
        return softmax
    for i, (view, power) in enumerate(term.powers):
        if power == -1 and (total := _as_total(view)) and total[0].binds_to(exp):
            del term.powers[i]
            _, indices, conditions = total
            return Softmax(_unshifted(exp.operand(0), indices)[0], indices, exp.node, conditions)
    return None


def as_capped(term: Term) -> tuple[float, Term] | None:
    """Reads a product as `cap * tanh(inner / cap)`, and returns the cap and the inner product."""
    tanh = term.sole()
    if tanh is None or tanh.op != "tanh" or term.coefficient <= 0:
        return None
    inner = as_product(tanh.operand(0), is_forced=False)
    inner.coefficient *= term.coefficient
    return term.coefficient, inner
