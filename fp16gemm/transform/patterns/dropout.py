"""Dropout, as a condition that `jax.random.bernoulli` or `uniform` made."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ..graph.algebra import Condition, Term, is_close
from ..graph.indices import Axis, flat
from ..graph.run import Run
from ..graph.view import View


class Dropout(NamedTuple):
    """Its mask is drawn anew along `indices`."""

    rate: float
    keys: View
    indices: Axis

    def key(self, run: Run) -> jax.Array:
        """The code's key. Under `vmap` it has one for each example, and all of them count."""
        keys = run.value(self.keys.wire)
        if not keys.ndim:
            return keys
        words = jax.random.key_data(keys)
        mixed = words.reshape(-1, words.shape[-1]).sum(axis=0, dtype=jnp.uint32)
        return jax.random.wrap_key_data(mixed, impl=jax.random.key_impl(keys))


def as_dropout(condition: Condition) -> Dropout | None:
    view, truth = condition
    if view.op not in ("lt", "le", "gt", "ge") or view.is_shared:
        return None
    draw, threshold = view.operands()
    if draw.op != "uniform" or draw.is_shared or threshold.number is None:
        return None
    if draw.indices != flat(*draw.subscripts):  # One key would give every part the same mask.
        return None
    keys, low, high = draw.node.inputs
    if (low.number, high.number) != (0, 1) or not 0 < threshold.number < 1:
        return None
    keeps_low = (view.op in ("lt", "le")) == truth
    rate = round(1 - threshold.number if keeps_low else threshold.number, 7)
    return Dropout(rate, View.of(keys), draw.indices)


def take_dropout(term: Term, dtype: jnp.dtype) -> Dropout | None:
    """Removes a dropout from a product: its condition, and the gain that makes up for it."""
    for i, condition in enumerate(term.conditions):
        if dropout := as_dropout(condition):
            del term.conditions[i]
            term.coefficient *= 1 - dropout.rate
            if is_close(term.coefficient, 1, dtype):
                term.coefficient = 1.0
            return dropout
    return None
