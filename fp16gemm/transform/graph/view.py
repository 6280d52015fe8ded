"""The one way in which patterns follow axes: from a value back to the step that computed it."""

import dataclasses
from typing import Any, Self

import numpy as np

from ...core.primitive import dot_p
from ...numerics.shapes import free_axes
from .indices import (
    Axis,
    Index,
    Subscripts,
    are_alike,
    flat,
    footprint,
    new_axis,
    regroup,
    unify,
    varying,
)
from .program import Node, Wire

# They change no value, but the code wants them kept.
NOTES = ("sharding_constraint", "reshard", "name")
_SAME_AXES = ("cast", "copy", "copy_p", "pvary", *NOTES)


class Miss(Exception):
    """A pattern saw something like its operation at `node`, and leaves it for this reason."""

    def __init__(self, reason: str, node: Node | None = None) -> None:
        super().__init__(reason)
        self.node = node


class Apart(Miss):
    """An MLP that is not fused. Its layers may still be, so no step's own miss would tell of it."""


@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """A wire, and the index that each of its axes has in the formula being read.

    Attributes:
        is_shared: whether it has other uses than the one that led here.
        note: the first constrained or named form of it that was passed on the way.
        seen: the subscripts of every wire on the way, shared by all views of one formula.
    """

    wire: Wire
    subscripts: Subscripts
    is_shared: bool = False
    note: "View | None" = None
    seen: dict[Wire, Subscripts] = dataclasses.field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, wire: Wire) -> Self:
        """The start of a formula."""
        return cls(wire, tuple(map(new_axis, wire.aval.shape)))

    @property
    def node(self) -> Node:
        assert self.wire.maker is not None
        return self.wire.maker

    @property
    def op(self) -> str | None:
        """The name of the step that computed it. None for an input or a constant."""
        if self.wire.maker is None or self.wire.number is not None or not self.node.is_readable:
            return None
        return "product" if self.node.eqn.primitive is dot_p else self.node.name

    @property
    def number(self) -> float | None:
        """The value of every element, if that is known and real."""
        number = self.wire.number
        return None if number is None or np.iscomplexobj(number) else float(number)

    @property
    def dtype(self) -> Any:
        return self.wire.aval.dtype

    @property
    def indices(self) -> Axis:
        """Those along which it varies, in the order in which it is stored."""
        return () if self.wire.number is not None else varying(*self.subscripts)

    def is_same(self, other: "View") -> bool:
        """Whether both have the same elements at the same indices."""
        return self.wire is other.wire and are_alike(self.subscripts, other.subscripts)

    def binds_to(self, other: "View") -> bool:
        """Likewise for a view from inside a reduction, which learns what that runs over."""
        return self.wire is other.wire and unify(self.subscripts, other.subscripts)

    def footprint(self, axes: Subscripts) -> tuple[object, ...]:
        return footprint(self.subscripts, axes)

    def input(self, position: int, subscripts: Subscripts) -> "View":
        """An input of its node that has those subscripts, followed back to its source."""
        wire = self.node.inputs[position]
        return View(wire, subscripts, len(wire.users) > 1, None, self.seen).source()

    def operand(self, position: int) -> "View":
        """An input of its elementwise node, which may broadcast."""
        shape = self.node.inputs[position].aval.shape
        axes = zip(self.subscripts, shape, strict=False)
        return self.input(position, tuple(axis if n > 1 else () for axis, n in axes))

    def operands(self) -> list["View"]:
        return [self.operand(position) for position in range(len(self.node.inputs))]

    def reduced(self) -> tuple["View", Axis]:
        """The input of its reduction, and the new indices that the reduction runs over."""
        shape, axes = self.node.inputs[0].aval.shape, self.node.params["axes"]
        kept = iter(self.subscripts)
        subscripts = [new_axis(n, True) if i in axes else next(kept) for i, n in enumerate(shape)]
        return self.input(0, tuple(subscripts)), flat(*(subscripts[i] for i in axes))

    def multiplied(self) -> tuple["View", "View", Axis]:
        """The operands of its `dot_general`, and the new indices that it sums over."""
        params, shapes = self.node.params, [wire.aval.shape for wire in self.node.inputs]
        summed, batch = params["dims"] if self.op == "product" else params["dimension_numbers"]
        depth = [new_axis(shapes[0][i]) for i in summed[0]]
        shared, free = self.subscripts[: len(batch[0])], iter(self.subscripts[len(batch[0]) :])
        views = []
        for side, shape in enumerate(shapes):
            axes = dict(zip((*summed[side], *batch[side]), (*depth, *shared), strict=True))
            axes |= {i: next(free) for i in free_axes(len(shape), summed[side], batch[side])}
            views.append(self.input(side, tuple(axes[i] for i in range(len(shape)))))
        return views[0], views[1], flat(*depth)

    def source(self) -> "View":
        """The same value, before the steps that only moved, repeated or cast its elements."""
        view = self
        while (step := view._step_back()) is not None:
            position, subscripts = step
            self.seen[view.wire], wire = view.subscripts, view.node.inputs[position]
            note = view.note or (view if view.op in NOTES else None)
            view = View(wire, subscripts, view.is_shared or len(wire.users) > 1, note, self.seen)
        return view

    def _step_back(self) -> tuple[int, Subscripts] | None:
        op, subscripts = self.op, self.subscripts
        if op is None:
            return None
        node = self.node
        if op in _SAME_AXES:
            return 0, subscripts
        if op == "select_n" and (which := node.inputs[0].number) is not None:
            return 1 + int(which), subscripts
        if op == "transpose":
            order = node.params["permutation"]
            return 0, tuple(subscripts[order.index(i)] for i in range(len(order)))
        if op == "broadcast_in_dim":
            pairs = zip(node.params["broadcast_dimensions"], node.inputs[0].aval.shape, strict=True)
            return 0, tuple(subscripts[i] if n > 1 else () for i, n in pairs)
        if op in ("reshape", "squeeze"):
            regrouped = regroup(subscripts, node.inputs[0].aval.shape)
            return None if regrouped is None else (0, regrouped)
        if op in ("slice", "split", "unstack"):
            whole = self._before_cut()
            return None if whole is None else (0, whole)
        if op in ("concatenate", "stack"):
            return self._part_joined()
        if op == "tile":
            shapes = zip(node.params["reps"], node.inputs[0].aval.shape, strict=True)
            regrouped = regroup(subscripts, [n for pair in shapes for n in pair])
            return None if regrouped is None else (0, regrouped[1::2])
        return None

    def _before_cut(self) -> Subscripts | None:
        """One of several equal parts is the whole, with one more index that has one value."""
        node, axes = self.node, list(self.subscripts)
        whole, part = node.inputs[0].aval.shape, self.wire.aval.shape
        position, steps = (
            node.outputs.index(self.wire),
            node.params.get("strides") or [1] * len(part),
        )
        if self.op == "unstack":
            axis = node.params["axis"]
            axes.insert(axis, (Index(whole[axis], value=position),) if whole[axis] > 1 else ())
            return tuple(axes)
        starts = node.params.get("start_indices") or [
            sum(node.params["sizes"][:position]) * (i == node.params["axis"])
            for i in range(len(part))
        ]
        for i, (length, own, start, step) in enumerate(
            zip(whole, part, starts, steps, strict=True)
        ):
            if own == length:
                continue
            if step == 1 and own and length % own == start % own == 0:
                axes[i] = (Index(length // own, value=int(start // own)), *axes[i])
            elif step * own == length and start < step:
                axes[i] = (*axes[i], Index(step, value=int(start)))
            else:
                return None
        return tuple(axes)

    def _part_joined(self) -> tuple[int, Subscripts] | None:
        """Of equal parts that were joined, the one that an index with one value picks."""
        node, axes = self.node, list(self.subscripts)
        axis = node.params["dimension" if self.op == "concatenate" else "axis"]
        if len({wire.aval.shape for wire in node.inputs}) > 1 or not axes[axis]:
            return None
        which, *rest = flat(axes[axis])
        if which.value is None or which.size != len(node.inputs):
            return None
        axes[axis : axis + 1] = [tuple(rest)] if self.op == "concatenate" else []
        return which.value, tuple(axes)
