"""Rotary position embeddings, in either pairing: two features at a time turn by tables."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from ...ops.rope import turn
from ...precision import widen
from ..graph.algebra import Term, as_complex, as_sum
from ..graph.indices import Axis, Index, Subscripts, arrange, flat, only, regroup, size, without
from ..graph.program import Node, Wire, is_float, is_recomputed
from ..graph.run import Match, Results, Run
from ..graph.view import Miss, View


class _Table(NamedTuple):
    """`sign * view` or, of a complex view, `sign` times one of its parts."""

    sign: float
    view: View
    is_imaginary: bool = False

    def read(self, run: Run, axes: Subscripts) -> jax.Array:
        table = run.read(self.view, axes)
        return self.sign * widen(table.imag if self.is_imaginary else table.real)


# The ways to read a product as a value times a table.
_Factorings: TypeAlias = list[tuple[View, _Table]]


class _Reading(NamedTuple):
    x: View
    half: Index
    table: _Table


@dataclasses.dataclass(frozen=True)
class Rotation:
    """`y0 = x0 * cos[0] - x1 * sin[0]` and `y1 = x1 * cos[1] + x0 * sin[1]`, for each pair.

    Attributes:
        x: with both halves of each pair.
        dim: the indices of a head's features, and `pairs` the one that counts its pairs.
        cosines, sines: for each half. Nothing is assumed of their values.
        steps: the products with them.
    """

    x: View
    dim: Axis
    pairs: Axis
    is_interleaved: bool
    cosines: Sequence[_Table]
    sines: Sequence[_Table]
    steps: Sequence[Node]

    @property
    def tables(self) -> list[View]:
        return [table.view for table in (*self.cosines, *self.sines)]

    @property
    def positions(self) -> Axis:
        """The indices, other than the pair's, along which the angles differ."""
        found = flat(*(view.indices for view in self.tables))
        return without(only(self.x.indices, found), self.dim)

    def read_tables(self, run: Run, batch: Axis, length: Axis) -> list[jax.Array]:
        """The cosines and the sines, each (batch or 1, length, 2, pairs)."""
        axes = batch if only(batch, self.positions) else (), length, self.pairs
        return [
            jnp.stack([table.read(run, axes) for table in halves], axis=2)
            for halves in (self.cosines, self.sines)
        ]

    def turns_like(self, other: "Rotation", tokens: Subscripts, others: Subscripts) -> bool:
        """Whether both have the same tables, each at its own indices of the tokens."""
        pairs = zip((*self.cosines, *self.sines), (*other.cosines, *other.sines), strict=True)
        return self.is_interleaved == other.is_interleaved and all(
            (a.sign, a.is_imaginary) == (b.sign, b.is_imaginary)
            and is_recomputed(a.view.wire, b.view.wire)
            and a.view.footprint((*tokens, self.pairs)) == b.view.footprint((*others, other.pairs))
            for a, b in pairs
        )


def _with(view: View, old: Index, new: Index) -> View:
    subscripts = tuple(
        tuple(new if i is old else i for i in flat(axis)) for axis in view.subscripts
    )
    return dataclasses.replace(view, subscripts=subscripts)


def _half_of(x: View, pairs: Axis, is_interleaved: bool) -> Index | None:
    """The index beside the pairs' that says which half of a pair a view of `x` is."""
    stored = flat(*x.subscripts)
    if pairs[0] not in stored:
        return None
    place = stored.index(pairs[-1]) + 1 if is_interleaved else stored.index(pairs[0]) - 1
    half = stored[place] if 0 <= place < len(stored) else None
    if half is None or half.value is None or half.size % 2:
        return None
    if half.size == 2:
        return half
    # A slice took one of more than two parts. The halves are neighbours among those.
    return half.cut(2)[0] if is_interleaved else half.cut(half.size // 2)[1]


def _factorings(term: Term) -> _Factorings:
    if len(term.powers) != 2 or term.conditions or any(power != 1 for _, power in term.powers):
        return []
    views = [view for view, _ in term.powers]
    return [(x, _Table(term.coefficient, table)) for x, table in (views, views[::-1])]


def _terms(view: View) -> list[_Factorings]:
    """The products that add up to a value. A part of a complex product has two."""
    if view.op in ("add", "sub"):
        return list(map(_factorings, as_sum(view)))
    if view.op not in ("real", "imag") or (product := view.operand(0)).op != "mul":
        return []
    terms: list[_Factorings] = [[], []]
    is_imaginary = view.op == "imag"
    for x, table in itertools.permutations(product.operands()):
        if parts := as_complex(x):
            terms[0].append((parts[0], _Table(1, table, is_imaginary)))
            terms[1].append((parts[1], _Table(1 if is_imaginary else -1, table, not is_imaginary)))
    return terms


def _readings(term: _Factorings, rows: Axis, pairs: Axis, is_interleaved: bool) -> list[_Reading]:
    """The ways to read a product as one half of `x` times a table."""
    return [
        _Reading(x, half, table)
        for x, table in term
        if not without(rows, x.indices) and (half := _half_of(x, pairs, is_interleaved))
    ]


def _read(view: View, half: Index, pairs: Axis, is_interleaved: bool) -> Rotation | None:
    """Reads the formula once for each half of the pairs, with `half` held at that value."""
    cosines, sines, steps, inputs = [], [], [], []
    for own_half in 0, 1:
        result = _with(view, half, Index(2, value=own_half)).source()
        rows = without(view.indices, [half])
        readings = [_readings(term, rows, flat(pairs), is_interleaved) for term in _terms(result)]
        for both in itertools.product(*readings):
            if sorted(own.half.value or 0 for own in both) == [0, 1]:
                break
        else:
            return None
        by_half = {own.half.value: own.table for own in both}
        inputs += [_with(own.x, own.half, half) for own in both]
        sine = by_half[1 - own_half]
        cosines.append(by_half[own_half])
        sines.append(sine if own_half else sine._replace(sign=-sine.sign))
        steps.append(result.node)
    if not all(x.is_same(inputs[0]) for x in inputs):
        return None
    x = inputs[0]
    if any(own.note for own in inputs):  # Then `x` is read from there, and it must be one note.
        halves = [own.note and _half_of(own.note, flat(pairs), is_interleaved) for own in inputs]
        if not all(halves) or len({own.note.wire for own in inputs if own.note}) > 1:
            return None
        x = dataclasses.replace(x, note=_with(x.note, halves[0], half))  # type: ignore[arg-type]
    dim = (*pairs, half) if is_interleaved else (half, *pairs)
    return Rotation(x, dim, pairs, is_interleaved, cosines, sines, steps)


def as_rotation(view: View, dim: Axis) -> Rotation | None:
    """Reads a value as a rotation along `dim`."""
    if view.op not in ("add", "sub", "concatenate", "stack") or not is_float(view.dtype):
        return None
    if size(dim) % 2 or size(dim) < 4:
        return None
    # Trying a pairing cuts the indices for good, so each is first tried on new ones.
    for is_interleaved in False, True:
        shape = (size(dim) // 2, 2) if is_interleaved else (2, size(dim) // 2)
        stored = flat(*view.subscripts)
        copies = {index: Index(index.size, value=index.value) for index in stored}
        trial = View(view.wire, tuple(tuple(copies[i] for i in flat(x)) for x in view.subscripts))
        found = None
        for own, axis in (trial, tuple(copies[i] for i in flat(dim))), (view, dim):
            cut = regroup((axis,), shape)
            halves, pairs = (cut or ((), ()))[:: -1 if is_interleaved else 1]
            if not (found := cut and _read(own, halves[0], pairs, is_interleaved)):
                break
        if found:
            return found
    return None


def _without_last_part(view: View) -> View:
    """Partial RoPE may join both halves and the features that do not turn in one step."""
    parts = view.node.inputs if view.op == "concatenate" else []
    last = len(view.subscripts) - 1
    if len(parts) != 3 or view.node.params["dimension"] != last:
        return view
    *rows, half = parts[0].aval.shape
    if parts[1].aval.shape[-1] != half:
        return view
    node = dataclasses.replace(view.node, inputs=parts[:2])
    node.outputs = [Wire(view.wire.aval.update(shape=(*rows, 2 * half)), node)]
    return View.of(node.outputs[0])


def find(whole: View) -> Match | None:
    view = _without_last_part(whole)
    kept = [] if view is whole else [View.of(whole.node.inputs[2])]
    # The features come last: one axis, or two if the halves of the pairs were stacked.
    found = as_rotation(view, flat(*view.subscripts[-1:]))
    if found is None and 2 in view.wire.aval.shape[-2:]:
        found = as_rotation(view, flat(*view.subscripts[-2:]))
    if found is None:
        return None
    rest = without(found.x.indices, found.dim)
    length = found.positions[-1:]
    before = rest[: rest.index(length[0])] if length else ()
    axes = before, length, without(rest, before, length), found.dim

    def compute(run: Run) -> Results:
        tables = found.read_tables(run, *axes[:2])
        x = run.read(found.x, axes)
        x = x.astype(jnp.promote_types(x.dtype, run.result_dtype(whole)))
        out = turn(x, *tables, interleaved=found.is_interleaved)
        if not kept:
            return [(out, axes)]
        parts = arrange(out, axes, view.subscripts), run.uncast(kept[0].wire)
        return [(jnp.concatenate(parts, axis=-1), whole.subscripts)]

    try:
        return Match("rope", [whole], [found.x, *found.tables, *kept], found.steps, compute)
    except Miss:
        return None
