"""An output layer with its softmax cross-entropy, so that no fp32 logits exist."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ...ops.cross_entropy import softmax_terms
from ...precision import widen
from ..graph.algebra import as_product, choice, summands
from ..graph.indices import Axis, Index, Subscripts, flat, new_axis, only, size, without
from ..graph.run import Match, Results, Run
from ..graph.view import Miss, View
from .dense import Layer, as_layer, operand_dtype
from .softmax import Softmax, as_capped, as_log_softmax, take_log_total


class Pick(NamedTuple):
    """`gain * values[label] + floor * values.sum()` along `classes`, as smoothed labels give.

    Attributes:
        mode: what a gather does with a label that is no class. None if that picks nothing.
        summed: the rows that the same step sums over.
        fill: what a gather that fills gives for such a label.
    """

    values: View
    classes: Axis
    labels: View
    mode: lax.GatherScatterMode | None = None
    gain: float = 1.0
    floor: float = 0.0
    summed: Axis = ()
    fill: float = math.nan


def _is_count(view: View, axis: Axis) -> bool:
    """Whether a value is its own index along an axis, as `arange` is."""
    if not jnp.issubdtype(view.dtype, jnp.integer) or jnp.iinfo(view.dtype).max < size(axis) - 1:
        return False
    if view.op == "convert_element_type":
        return _is_count(view.operand(0), axis)
    if view.op == "select_n" and view.operand(0).op == "lt":  # It wraps negative indices.
        number, zero = view.operand(0).operands()
        return zero.number == 0 and _is_count(number, axis) and _is_count(view.operand(1), axis)
    if view.wire.is_arange:
        return flat(*view.subscripts) == flat(axis)
    return view.op == "iota" and flat(view.subscripts[view.node.params["dimension"]]) == flat(axis)


def _as_gathered(view: View) -> Pick | None:
    """As by `take_along_axis`, or by `values[arange(n), labels]`."""
    node, numbers = view.node, view.node.params["dimension_numbers"]
    shape, columns = node.inputs[0].aval.shape, numbers.start_index_map
    if set(node.params["slice_sizes"]) != {1}:
        return None
    rows = tuple(axis for i, axis in enumerate(view.subscripts) if i not in numbers.offset_dims)
    batches = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    axes, labels = {own: rows[theirs] for own, theirs in batches}, []
    for i, dimension in enumerate(columns):
        column = view.input(1, (*rows, (Index(len(columns), value=i),) if len(columns) > 1 else ()))
        counted = [x for x in rows if size(x) == shape[dimension] and _is_count(column, x)]
        axes[dimension] = counted[0] if counted else new_axis(shape[dimension], is_bound=True)
        labels += [] if counted else [(column, axes[dimension])]
    if len(labels) != 1 or any(n > 1 for i, n in enumerate(shape) if i not in axes):
        return None
    if len(set(named := flat(*axes.values()))) < len(named):  # It takes a diagonal of the rows.
        return None
    values = view.input(0, tuple(axes.get(i, ()) for i in range(len(shape))))
    pick, fill = (
        Pick(values, labels[0][1], labels[0][0], node.params["mode"]),
        node.params["fill_value"],
    )
    return pick if fill is None else pick._replace(fill=float(fill))


def _as_one_hot_sum(view: View) -> Pick | None:
    inner, summed = view.reduced()
    term = as_product(inner)
    weights = [(own.view, float(not own.truth), float(own.truth)) for own in term.conditions]
    for own, power in term.powers[:]:
        if power == 1 and (found := choice(own)):
            term.powers.remove((own, power))
            weights.append((found.condition, float(found.if_false), float(found.if_true)))
    if len(weights) != 1 or [power for _, power in term.powers] != [1]:
        return None
    is_label, off, on = weights[0]
    if is_label.op != "eq":
        return None
    gain, floor = term.coefficient * (on - off), term.coefficient * off
    for count, labels in itertools.permutations(is_label.operands()):
        classes = without(count.indices, labels.indices)
        for axis in [(index,) for index in only(summed, classes)]:
            if _is_count(count, axis) and jnp.issubdtype(labels.dtype, jnp.integer):
                rows = without(summed, axis)
                return Pick(term.powers[0][0], axis, labels, None, gain, floor, rows)
    return None


def _as_pick(view: View) -> Pick | None:
    if view.op == "gather":
        return _as_gathered(view)
    return _as_one_hot_sum(view) if view.op == "reduce_sum" else None


class _Window(NamedTuple):
    """An axis of which a slice keeps the `part` from `start` on."""

    whole: Axis
    start: int
    part: Axis


@dataclasses.dataclass
class _Logits:
    """`cap(scale * layer)`, of which a slice may keep some rows, as in `logits[:, :-1]`."""

    layer: Layer
    scale: float
    soft_cap: float | None
    windows: list[_Window]

    def row_axes(self) -> list[_Window]:
        """All of the layer's, cut or not, in their stored order."""
        rows = flat(self.layer.rows)
        uncut = without(rows, *(window.whole for window in self.windows))
        axes = [*self.windows, *(_Window((index,), 0, (index,)) for index in uncut)]
        return sorted(axes, key=lambda axis: rows.index(flat(axis.whole)[0]))


def _is_window(view: View) -> bool:
    return view.op == "slice" and set(view.node.params["strides"] or [1]) == {1}


def _before_slice(view: View) -> tuple[View, list[_Window]]:
    shape, starts = view.node.inputs[0].aval.shape, view.node.params["start_indices"]
    axes = [x if size(x) == n else new_axis(n) for x, n in zip(view.subscripts, shape, strict=True)]
    windows = map(_Window, axes, starts, view.subscripts)
    return view.input(0, tuple(axes)), [own for own in windows if own.whole is not own.part]


def _read_logits(view: View, classes: Axis, later: Sequence[_Window]) -> _Logits:
    scale, soft_cap, windows = 1.0, None, [*later]
    while (layer := as_layer(view)) is None:
        inner: View | None
        term = as_product(view)
        if _is_window(view):
            inner, cuts = _before_slice(view)
            windows += cuts
        elif soft_cap is None and scale > 0 and (capped := as_capped(term)):
            soft_cap, term = capped[0] * scale, capped[1]
            scale, inner = scale * term.coefficient, term.sole()
        elif view.op == "tanh" or (inner := term.sole()) is view:
            inner = None
        else:
            scale *= term.coefficient
        if inner is None:
            raise Miss(f"its logits come from {view.op or 'an input'}, and not from a dense layer")
        view = inner
    if only(flat(*(own.part for own in windows)), flat(*(own.whole for own in windows))):
        raise Miss("its logits are sliced twice along one axis")
    if set(flat(layer.features)) != set(flat(classes)):
        raise Miss("its classes are not the features of the layer before it")
    if without(flat(*(own.whole for own in windows)), layer.rows):
        raise Miss("its logits are repeated and then sliced")
    return _Logits(layer, scale, soft_cap, windows)


def _gathered(values: jax.Array, is_class: jax.Array, pick: Pick) -> jax.Array:
    """What the code's gather gives for each row, given the values at the nearest classes."""
    if pick.mode == lax.GatherScatterMode.FILL_OR_DROP:
        return jnp.where(is_class, values, pick.fill)
    if pick.mode == lax.GatherScatterMode.CLIP:
        return values
    # Plain indexing clips a label too, but the scatter that is its gradient drops it.
    return jnp.where(is_class, values, lax.stop_gradient(values))


def _terms(
    run: Run, logits: _Logits, pick: Pick, is_of_log_softmax: bool
) -> tuple[Any, Any, Subscripts]:
    """For each row its log-sum-exp, and the pick of its logits or of their log-softmax."""
    layer, count = logits.layer, size(pick.classes)
    # A slice's rows are computed with the rest, since leaving them out would copy `x`.
    windows = logits.row_axes()
    axes, kept = tuple(own.whole for own in windows), tuple(own.part for own in windows)
    labels = run.read(pick.labels, kept).astype(jnp.int32)
    is_class = (labels >= 0) & (labels < count)
    if pick.mode is not None:
        labels = jnp.clip(labels, 0, count - 1)
    if logits.windows:
        padding = [(start, size(whole) - size(part) - start, 0) for whole, start, part in windows]
        labels = lax.pad(labels, jnp.int32(0), padding)

    dtype = operand_dtype(run, [layer.product])
    if dtype != run.dtype:  # Then the logits keep the code's type, which may be wider.
        dtype = jnp.promote_types(dtype, layer.product.outputs[0].aval.dtype)
    x = run.read(layer.x, (*axes, layer.depth))
    kernel = run.read(layer.weight, (layer.depth, flat(pick.classes)))
    bias = run.read_vector(layer.bias, flat(pick.classes))
    if logits.scale != 1:
        x, bias = widen(x) * logits.scale, None if bias is None else widen(bias) * logits.scale
    terms = softmax_terms(
        x.astype(dtype),
        kernel.astype(dtype),
        labels,
        bias,
        precision=layer.arithmetic,
        soft_cap=logits.soft_cap,
        with_mean=bool(pick.floor),
        dtype=dtype,
    )
    rows = tuple(slice(own.start, own.start + size(own.part)) for own in windows)
    log_total, picked, mean = jax.tree.map(lambda own: own[rows], terms)

    if pick.mode is not None:
        picked = picked - log_total if is_of_log_softmax else picked
        return log_total, _gathered(picked, is_class, pick), kept
    picked, weight = pick.gain * picked, pick.gain * is_class.astype(picked.dtype)
    if mean is not None:
        picked, weight = picked + pick.floor * count * mean, weight + pick.floor * count
    return log_total, picked - weight * log_total if is_of_log_softmax else picked, kept


def _match(
    view: View,
    pick: Pick,
    softmax: Softmax,
    sign: float | None,
    log_total: View | None = None,
    windows: Sequence[_Window] = (),
) -> Match:
    """`sign * (log-sum-exp - pick of the logits)` or, with no sign, a pick of their log-softmax.

    `windows` cut the rows after the softmax.
    """
    try:
        if softmax.conditions or flat(softmax.indices) != flat(pick.classes):
            raise Miss(
                "its softmax is masked, or runs along another axis than its labels pick from"
            )
        logits = _read_logits(softmax.scores, pick.classes, windows)
        rows = [own.part for own in logits.row_axes()]
        if without(flat(pick.labels.indices, pick.summed), *rows):
            raise Miss("it picks several labels from one row of logits")
    except Miss as miss:
        raise Miss(str(miss), softmax.exp) from None

    def compute(run: Run) -> Results:
        total, picked, axes = _terms(run, logits, pick, is_of_log_softmax=sign is None)
        loss = picked if sign is None else sign * (total - picked)
        left = tuple(without(axis, pick.summed) for axis in axes)
        if pick.summed:
            shape = [index.size for index in flat(*axes)]
            summed = [i for i, index in enumerate(flat(*axes)) if index in flat(pick.summed)]
            loss = loss.reshape(shape).sum(summed)
        return [(loss, left), *([(total, axes)] if log_total else [])]

    results, layer = [view, *filter(None, [log_total])], logits.layer
    try:
        operands = [*layer.operands, pick.labels]
        return Match("softmax", results, operands, [layer.product], compute, [[layer.product]])
    except Miss:
        raise Miss("its logits are used elsewhere too", softmax.exp) from None


def _cancels(maximum: View, pick: Pick) -> bool:
    """Whether it does, when it was taken off both the picked logits and the summed ones.

    Just one logit must be picked from every row, for the value and for the gradient.
    """
    if pick.mode == lax.GatherScatterMode.PROMISE_IN_BOUNDS:
        return maximum.op == "stop_gradient"
    return pick.mode is not None and math.isnan(pick.fill)


def find(view: View) -> Match | None:
    if (pick := _as_pick(view)) is not None:
        values, windows = (
            _before_slice(pick.values) if _is_window(pick.values) else (pick.values, [])
        )
        softmax = as_log_softmax(values)
        return softmax and _match(view, pick, softmax, None, windows=windows)
    if view.op not in ("add", "sub"):
        return None
    sides = zip(view.operands(), (1, 1 if view.op == "add" else -1), strict=True)
    for (total, total_sign), (other, other_sign) in itertools.permutations(sides):
        terms = summands(total, sign=total_sign)
        if (found := take_log_total(terms)) is None or terms:
            continue
        sign, argument, softmax = found
        picks = summands(other, False, other_sign)
        pick = _as_pick(picks[0][1]) if len(picks) == 1 and picks[0][0] == -sign else None
        if pick and not pick.summed and argument.binds_to(pick.values):
            # A z-loss squares the same log-sum-exp.
            is_result = total.is_shared and total.op == "add" and sign == total_sign
            if argument.is_same(softmax.scores) or (
                not total.is_shared and _cancels(argument.operand(1), pick)
            ):
                return _match(view, pick, softmax, sign, total if is_result else None)
    return None
