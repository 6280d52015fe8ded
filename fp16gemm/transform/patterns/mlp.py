"""MLPs: a dense layer whose input is an activation of another, or a gate of two."""

import dataclasses

from ...ops.mlp import mlp
from ..graph.indices import Axis
from ..graph.run import Match, Results, Run
from ..graph.view import Miss, View
from .activation import Formula, identify
from .dense import as_layer, can_join, is_widened, operand_dtype, read_side_by_side, with_bias


def find(view: View) -> Match | None:
    if (down := as_layer(view)) is None or down.has_doubtful_bias:
        return None
    found = identify(Formula(down.x, lambda own: as_layer(own) is not None))
    if found is None:
        return None
    ups = [up for own in (found.gate, found.value) if own and (up := as_layer(own))]
    first, layers = ups[0], [*ups, down]
    for up in ups:
        is_between = up.has_indices(down.rows, down.depth)
        if not (is_between and up.shares_input(first, (first.rows,), (first.rows,))):
            return None
    if len({own.arithmetic.policy for own in layers}) > 1 or any(
        is_widened(own.product) for own in layers
    ):
        return None
    hidden: Axis = first.features

    def compute(run: Run) -> Results:
        dtype, rows = operand_dtype(run, [own.product for own in layers]), first.rows
        x = run.read(first.x, (rows, first.depth)).astype(dtype)
        # Stacked, a gate's two halves can be split by a mesh.
        parts, is_stacked = [(up, hidden) for up in ups], not can_join(first)
        kernel, bias = read_side_by_side(run, parts, dtype, is_stacked)
        down_kernel, down_bias = dataclasses.replace(down, depth=hidden).read_weights(run, dtype)
        options = {"activation": found.activation, "gated": len(ups) > 1}
        out = mlp(x, kernel, bias, down_kernel, precision=down.arithmetic, **options)  # type: ignore[arg-type]
        return [(with_bias(run, view, out, down_bias), (rows, down.features))]

    products = list(dict.fromkeys(up.product for up in ups))
    operands = [first.x, *(own for layer in layers for own in layer.operands[1:])]
    try:
        return Match("product", [view], operands, products, compute, [products, [down.product]])
    except Miss:
        return None  # Its hidden layer is used elsewhere, so it runs as dense layers.
