"""Rows of a 16-bit table, whose gradient XLA would sum in 16 bits: wrongly, and very slowly."""

import jax.numpy as jnp

from ...precision import widen
from ..graph.program import COPIES, Wire
from ..graph.run import Match, Results, Run
from ..graph.view import View


def _is_table(wire: Wire) -> bool:
    """Whether it is an input as it came. A copy of an activation in fp32 would cost more."""
    maker = wire.maker
    return maker is None or (maker.name in {*COPIES, "rounding"} and _is_table(maker.inputs[0]))


def find(view: View) -> Match | None:
    if view.op != "gather" or view.dtype not in (jnp.float16, jnp.bfloat16):
        return None
    node, (table, ids) = view.node, view.node.inputs
    if node.params["unique_indices"] or not _is_table(table):
        return None
    if table.maker and table.maker.name == "rounding":  # Its rows can be rounded instead.
        (table,) = table.maker.inputs

    def compute(run: Run) -> Results:
        rows = node.eqn.primitive.bind(widen(run.uncast(table)), run.value(ids), **node.params)
        return [(rows.astype(view.dtype), view.subscripts)]

    return Match("look-up", [view], [View.of(table), View.of(ids)], [node], compute)
