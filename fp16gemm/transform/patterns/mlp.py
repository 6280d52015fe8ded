"""MLPs: a dense layer whose input is an activation of another, or a gate of two."""

import dataclasses

from ...ops.mlp import mlp
from ..graph.algebra import Condition
from ..graph.indices import Axis
from ..graph.program import ELEMENTWISE
from ..graph.run import Match, Results, Run
from ..graph.view import Apart, Miss, View
from .activation import Formula, identify
from .dense import as_layer, can_join, is_widened, operand_dtype, read_side_by_side, with_bias
from .dropout import as_dropout

_LINEAR = {"add", "sub", "mul", "div", "neg", "select_n", "rounding", "convert_element_type"}
_CURVED = {"relu", "logistic", "erf", "erfc", "integer_pow", "abs", "expm1", "log1p"}
_CURVED |= ELEMENTWISE.keys() - _LINEAR


def _why_unknown(hidden: View) -> str | None:
    """None unless a value is some activation of layers' outputs alone, with or without dropout."""
    waiting, seen, steps = [hidden], set(), set[str | None]()
    while waiting:
        view = waiting.pop()
        if view.wire in seen or view.number is not None:
            continue
        seen.add(view.wire)
        if as_layer(view):
            continue
        if as_dropout(Condition(view)):
            steps.add("dropout")
        elif view.op in _LINEAR | _CURVED:
            steps.add(view.op)
            waiting += view.operands()
        else:
            return None
    if steps.isdisjoint(_CURVED):
        return None
    if "dropout" in steps:
        return "it has dropout between its layers"
    return "its activation is no GELU, ReLU or SiLU that we can read"


def find(view: View) -> Match | None:
    if (down := as_layer(view)) is None or down.has_doubtful_bias:
        return None
    found = identify(Formula(down.x, lambda own: as_layer(own) is not None))
    if found is None:
        if reason := _why_unknown(down.x):
            raise Apart(reason, down.product)
        return None
    ups = [up for own in (found.gate, found.value) if own and (up := as_layer(own))]
    ups[0] = dataclasses.replace(ups[0], gain=found.gain)
    first, layers = ups[0], [*ups, down]
    for up in ups:
        is_between = up.has_indices(down.rows, down.depth)
        if not (is_between and up.shares_input(first, (first.rows,), (first.rows,))):
            return None
    if len({own.arithmetic.policy for own in layers}) > 1:
        raise Apart("its layers have different modes", down.product)
    if any(is_widened(own.product) for own in layers):
        return None
    hidden: Axis = first.features

    def compute(run: Run) -> Results:
        dtype, rows = operand_dtype(run, [own.product for own in layers]), first.rows
        x = run.read(first.x, (rows, first.depth)).astype(dtype)
        # Stacked, a gate's two halves can be split by a mesh.
        parts, is_stacked = [(up, hidden) for up in ups], not can_join(first)
        kernel, bias = read_side_by_side(run, parts, dtype, is_stacked)
        last = dataclasses.replace(down, bias=None, depth=hidden, gain=1 / found.gain)
        down_kernel, _ = last.read_weights(run, dtype)
        down_bias = run.read_vector(down.bias, down.features)
        options = {"activation": found.activation, "gated": len(ups) > 1}
        out = mlp(x, kernel, bias, down_kernel, precision=down.arithmetic, **options)  # type: ignore[arg-type]
        return [(with_bias(run, view, out, down_bias), (rows, down.features))]

    products = list(dict.fromkeys(up.product for up in ups))
    operands = [first.x, *(own for layer in layers for own in layer.operands[1:])]
    try:
        return Match("product", [view], operands, products, compute, [products, [down.product]])
    except Miss:
        raise Apart("its hidden layer is used elsewhere too", down.product) from None
