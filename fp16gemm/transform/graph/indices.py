"""Indices as in an einsum, which keep their identity through reshapes and transposes.

An array's `Subscripts` give each axis a run of indices, outermost first. So (batch, length, width)
may be `((b,), (t,), (h, d))`. An axis of size 1 has none.
"""

import math
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp


class Index:
    """A reshape may later cut it in two. It then stands for its `parts` wherever it is used.

    Attributes:
        is_bound: whether it is summed over. It has no identity until `unify` gives it another's.
        value: its one value, where a slice has taken one of several equal parts.
    """

    def __init__(self, size: int, is_bound: bool = False, value: int | None = None) -> None:
        self.size, self.is_bound, self.value = size, is_bound, value
        self.parts: tuple[Index, ...] = ()

    def cut(self, outer: int) -> list["Index"]:
        inner = self.size // outer
        values = (None, None) if self.value is None else divmod(self.value, inner)
        self.parts = Index(outer, self.is_bound, values[0]), Index(inner, self.is_bound, values[1])
        return list(self.parts)


Axis: TypeAlias = tuple[Index, ...]
Subscripts: TypeAlias = tuple[Axis, ...]


def new_axis(length: int, is_bound: bool = False) -> Axis:
    return (Index(length, is_bound),) if length > 1 else ()


def flat(*axes: Iterable[Index]) -> Axis:
    """The indices of these axes in order, each replaced by its smallest parts."""
    return tuple(
        part for axis in axes for index in axis for part in (flat(index.parts) or (index,))
    )


def varying(*axes: Iterable[Index]) -> Axis:
    return tuple(index for index in flat(*axes) if index.value is None)


def size(axis: Iterable[Index]) -> int:
    return math.prod(index.size for index in axis)


def only(axis: Iterable[Index], wanted: Iterable[Index]) -> Axis:
    """Those of an axis's indices that are `wanted`, in the axis's order."""
    kept = set(flat(wanted))
    return tuple(index for index in flat(axis) if index in kept)


def without(axis: Iterable[Index], *unwanted: Iterable[Index]) -> Axis:
    dropped = set(flat(*unwanted))
    return tuple(index for index in flat(axis) if index not in dropped)


def regroup(subscripts: Subscripts, shape: Sequence[int]) -> Subscripts | None:
    """The subscripts after a reshape. None if it mixes indices, as from (2, 3) to (3, 2)."""
    waiting, axes = list(flat(*subscripts)), []
    for length in shape:
        axis: Axis = ()
        while (missing := length // size(axis)) > 1:
            if waiting[0].size > missing and waiting[0].size % missing == 0:
                waiting[:1] = waiting[0].cut(missing)
            if missing % waiting[0].size:
                return None
            axis += (waiting.pop(0),)
        axes.append(axis)
    return tuple(axes)


def _alike(first: Index, second: Index) -> bool:
    is_fixed_alike = first.value is not None and first.value == second.value
    return first is second or (is_fixed_alike and first.size == second.size)


def are_alike(first: Subscripts, second: Subscripts) -> bool:
    left, right = flat(*first), flat(*second)
    return len(left) == len(right) and all(map(_alike, left, right))


def unify(first: Subscripts, second: Subscripts) -> bool:
    """Whether two subscripts of one array are alike, once bound indices take on the other's."""
    left, right = list(flat(*first)), list(flat(*second))
    while left and right:
        if not _alike(left[0], right[0]):
            bound, other = (left, right) if left[0].is_bound else (right, left)
            short, long = sorted((left, right), key=lambda own: own[0].size)
            if not bound[0].is_bound or other[0].value is not None or long[0].size % short[0].size:
                return False
            if long[0].size > short[0].size:
                long[:1] = long[0].cut(short[0].size)
            if other[0] in flat(*(first if bound is left else second)):  # It would be a diagonal.
                return False
            bound[0].parts = (other[0],)
        left, right = list(flat(left[1:])), list(flat(right[1:]))
    return True


def footprint(subscripts: Subscripts, axes: Iterable[Axis]) -> tuple[object, ...]:
    """Where an array's elements at those axes lie in it. Equal footprints read the same.

    That is an offset and, for each axis, the (stride, count) of each run of it.
    """
    stored = flat(*subscripts)
    strides = {index: size(stored[i + 1 :]) for i, index in enumerate(stored)}
    found: list[object] = [sum(strides[index] * (index.value or 0) for index in stored)]
    for axis in axes:
        runs: list[tuple[int, int]] = []
        for index in flat(axis):
            stride, count = strides.get(index, 0), index.size
            if runs and runs[-1][0] == stride * count:
                count *= runs.pop()[1]
            runs.append((stride, count))
        found.append(runs)
    return tuple(found)


def arrange(x: jax.Array, have: Subscripts, want: Subscripts, lean: bool = False) -> jax.Array:
    """An array with the subscripts `have`, laid out with those that are wanted.

    It is repeated along the indices that it lacks, but with `lean` an axis that it lacks wholly has
    size 1. An index that is not wanted must have one value, or make no difference.
    """
    present, wanted = flat(*have), flat(*want)
    if lean:
        want = tuple(axis if only(axis, present) else () for axis in want)
        wanted = flat(*want)
    if present != wanted:
        x = _reshape(x, [index.size for index in present])
        if without(present, wanted):
            x = x[tuple(slice(None) if index in wanted else index.value or 0 for index in present)]
        present = only(present, wanted)
        order = only(wanted, present)
        x = x.transpose([present.index(index) for index in order])
        if order != wanted:
            x = _reshape(x, [index.size if index in order else 1 for index in wanted])
            x = jnp.broadcast_to(x, [index.size for index in wanted])
    return _reshape(x, [size(axis) for axis in want])


def _reshape(x: jax.Array, shape: list[int]) -> jax.Array:
    return x if list(x.shape) == shape else jnp.reshape(x, shape)
