"""Attention: a product with the softmax of another product."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ...ops.attention import AddedMask, dot_product_attention, packed_attention
from ...precision import widen
from ..graph.algebra import Condition, Term, as_product
from ..graph.indices import Axis, Subscripts, flat, only, size, without
from ..graph.program import Node, is_float
from ..graph.run import Match, Results, Run
from ..graph.view import Miss, View
from .dense import arithmetic_of, operand_dtype
from .dropout import Dropout, take_dropout
from .packing import Heads, find_packing
from .scores import Scores, read_scores
from .softmax import Softmax, take_softmax


class Operands(NamedTuple):
    query: View
    key: View
    value: View


def _unscaled(view: View, scores: Scores) -> View:
    """A query or a key before its constant scale, which moves to the scores."""
    term = as_product(view, is_forced=False)
    if (inner := term.sole()) is None or view.note:
        return view
    scores.scale *= term.coefficient
    return inner


def _sort_indices(
    out: View, operands: Operands, keys: Axis, dim: Axis, value_dim: Axis, scores: Scores
) -> Heads:
    """Any split of the indices gives the right result. This one moves and repeats the least."""
    query, key, value = (view.indices for view in operands)
    rest = without(flat(query, out.indices), dim, value_dim)
    rest = tuple(dict.fromkeys(rest))
    own = without(rest, key, value)  # Of the queries alone: their positions, and their groups.
    masked = flat(*(view.indices for view in scores.side_inputs))
    queries = sorted(own, key=lambda i: (i in masked, i.size == size(keys), i.size))[-1:]
    # Heads in a group come last. Before the positions, such indices are the batch or more of them.
    shared = without(rest, own)
    before = rest[: rest.index(queries[0])] if queries else rest[:1]
    batch, key_heads = only(shared, before), without(shared, before)
    if len(shared) > 1 and not (batch and key_heads):
        batch, key_heads = (shared[:-1], shared[-1:]) if batch else (shared[:1], shared[1:])
    groups = without(own, queries)
    return Heads(batch, tuple(queries), only(key, keys) or keys, key_heads, groups, dim, value_dim)


def _check_dropout(dropout: Dropout, heads: Heads) -> bool:
    """Whether one mask serves all heads and examples."""
    drawn = set(flat(dropout.indices))
    if drawn not in (set(flat(*heads.of_scores)), set(flat(heads.queries, heads.keys))):
        raise Miss("its dropout mask is shared along some axes in a way that the kernels' is not")
    return drawn != set(flat(*heads.of_scores))


def _zeroes_empty_rows(softmax: Softmax, weights: Term, scores: Scores) -> bool:
    """Whether the weights are masked again, which changes only the rows that have no key."""

    def are_among(some: Sequence[Condition], others: Sequence[Condition]) -> bool:
        return all(any(a.truth == b.truth and a.view.is_same(b.view) for b in others) for a in some)

    def is_masked(conditions: Sequence[Condition]) -> bool:
        own = [part for condition in conditions for part in condition.parts()]
        if own and not (are_among(own, scores.conditions) and are_among(scores.conditions, own)):
            raise Miss("its weights are masked in another way than its scores")
        return bool(own)

    is_masked(softmax.conditions)
    return is_masked(weights.conditions)


def _product_of(run: Run, powers: Sequence[tuple[View, float]], axes: Subscripts) -> Any:
    total: Any = 1
    for view, power in powers:
        own = widen(run.read(view, axes, lean=True))
        total = total * (own if power == 1 else own**power)
    return total


@dataclasses.dataclass
class _Attention:
    """`weights` holds what else multiplies the softmax, none of which differs among the keys."""

    out: View
    second: Node
    operands: Operands
    scores: Scores
    weights: Term
    dropout: Dropout | None
    heads: Heads
    zeroes_empty_rows: bool

    def __post_init__(self) -> None:
        self.is_dropout_shared = bool(self.dropout and _check_dropout(self.dropout, self.heads))
        can_pack = not self.scores.factors
        self.packing = find_packing(self.operands, self.heads) if can_pack else None

    def match(self) -> Match:
        first, second = self.scores.product.node, self.second
        operands = [*self.scores.side_inputs, *([self.dropout.keys] if self.dropout else [])]
        operands += [view for view, _ in (*self.scores.factors, *self.weights.powers)]
        found = functools.partial(
            Match, "softmax", [self.out], compute=self.compute, products=[[first], [second]]
        )
        if self.packing:
            with contextlib.suppress(Miss):  # A projection is used elsewhere too, as by a cache.
                return found([*operands, *self.packing.operands], [first, *self.packing.products])
        self.packing = None
        return found([*operands, *self.operands], [first])

    def options(self, run: Run) -> dict[str, Any]:
        scores, axes = self.scores, self.heads.of_scores
        mask: Any = scores.read_allowed(run, axes)
        if (added := scores.read_added(run, axes)) is not None:
            mask = AddedMask(added, mask)
        options = {
            "mask": mask,
            "bias": scores.read_bias(run, axes),
            "scale": scores.scale,
            "soft_cap": scores.soft_cap,
            "precision": arithmetic_of(scores.product.node),
        }
        if self.dropout:
            options |= {"dropout_rate": self.dropout.rate, "dropout_rng": self.dropout.key(run)}
            options["broadcast_dropout"] = self.is_dropout_shared
        return options

    def dtype(self, run: Run) -> np.dtype:
        """One type for the queries, keys, values and result, which narrows none of them.

        The weights do not count. Code often widens the values only to multiply them by those.
        """
        value = self.operands.value.dtype
        handed = jnp.result_type(*(wire.aval.dtype for wire in self.second.inputs))
        value = value if value.itemsize < handed.itemsize else handed
        result = [] if run.dtype else [run.result_dtype(self.out)]
        return operand_dtype(run, [self.scores.product.node], value, *result)

    def compute(self, run: Run) -> Results:
        heads, dtype = self.heads, self.dtype(run)
        if self.packing:
            qkv, key_heads = self.packing.read(run, dtype).astype(dtype), size(heads.key_heads)
            count = key_heads * size(heads.groups)
            out = packed_attention(qkv, count, key_heads=key_heads, **self.options(run))
            out = out.reshape([size(axis) for axis in heads.of_output])
        else:
            axes = heads.of_query, heads.of_key, heads.of_value
            query, key, value = (run.read(*own) for own in zip(self.operands, axes, strict=True))
            if self.scores.factors:
                query = query * _product_of(run, self.scores.factors, heads.of_query)
            query, key, value = (x.astype(dtype) for x in (query, key, value))
            out = dot_product_attention(query, key, value, **self.options(run))
        if self.weights.powers or self.weights.coefficient != 1:
            out = out * _product_of(run, self.weights.powers, heads.of_output)
            out = out * self.weights.coefficient
        if self.zeroes_empty_rows:
            allowed: Any = self.scores.read_allowed(run, heads.of_scores)
            out = jnp.where(allowed.any(axis=-1).swapaxes(1, 2)[..., None], out, 0)
        return [(out.astype(run.result_dtype(self.out)), heads.of_output)]


def _read(
    out: View, second: Node, softmax: Softmax, weights: Term, value: View, keys: Axis, dtype: Any
) -> Match:
    if set(flat(softmax.indices)) != set(flat(keys)):
        raise Miss("the product after it sums over other axes than it does")
    dropout = take_dropout(weights, dtype)
    if only(flat(*(view.indices for view, _ in weights.powers)), keys):
        raise Miss("its weights are multiplied by something that differs among the keys")
    scores = read_scores(softmax.scores, keys)
    first = scores.product.node
    if not all(is_float(wire.aval.dtype) for node in (first, second) for wire in node.inputs):
        raise Miss("its products do not take floats")
    modes = [arithmetic_of(node).without_weight().policy for node in (first, second)]
    if modes[0] != modes[1]:
        raise Miss("its two products have different modes")
    left, right, dim = scores.product.multiplied()
    query, key = (right, left) if only(left.indices, keys) else (left, right)
    if only(query.indices, keys):
        raise Miss("both operands of its first product differ among the keys")
    operands = Operands(_unscaled(query, scores), _unscaled(key, scores), value)
    used = flat(scores.product.indices, weights.indices, *(v.indices for v in scores.side_inputs))
    value_dim = without(value.indices, used, keys, *(view.indices for view, _ in scores.factors))
    heads = _sort_indices(
        out, operands, keys, only(operands.query.indices, dim) or dim, value_dim, scores
    )
    if without(flat(dim, keys), heads.dim, heads.keys):
        raise Miss("an operand is repeated along an axis that is summed")
    zeroes = _zeroes_empty_rows(softmax, weights, scores)
    attention = _Attention(out, second, operands, scores, weights, dropout, heads, zeroes)
    try:
        return attention.match()
    except Miss:
        raise Miss("its scores or its weights are used elsewhere too") from None


def _as_divided_product(view: View) -> tuple[View, Term] | None:
    """Some code divides by the softmax's total only after the product with the values."""
    if view.op == "product":
        return view, Term()
    rest = as_product(view) if view.op in ("mul", "div") else Term()
    product = rest.take("product", 1)
    if product is None or product.is_shared or rest.sole(-1) is None:
        return None
    is_whole = set(flat(*product.subscripts)) == set(view.indices)
    return (product, rest) if is_whole else None


def find(view: View) -> Match | None:
    if (found := _as_divided_product(view)) is None:
        return None
    product, rest = found
    *sides, keys = product.multiplied()
    for side, (probabilities, value) in enumerate((sides, sides[::-1])):
        weights = as_product(probabilities)
        weights.coefficient *= rest.coefficient
        weights.powers += rest.powers
        # Any other divisor is no part of the attention.
        if (softmax := take_softmax(weights)) and not any(x in weights.powers for x in rest.powers):
            try:
                dtype = product.node.inputs[side].aval.dtype
                return _read(view, product.node, softmax, weights, value, keys, dtype)
            except Miss as miss:
                raise Miss(str(miss), softmax.exp) from None
    return None
