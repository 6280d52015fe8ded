"""How the arrays of one computation may be split among devices, told by naming their axes."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, TypeAlias

import jax
from jax.core import ShapedArray
from jax.experimental.custom_partitioning import ArrayMapping, CompoundFactor, SdyShardingRule
from jax.sharding import PartitionSpec

from ..numerics.shapes import DimensionNumbers, free_axes

MeshAxes: TypeAlias = tuple[str, ...]
Shape: TypeAlias = tuple[int, ...]
# A label for each axis of an array, as in an einsum. An axis with None is never split.
Term: TypeAlias = tuple[str | None, ...]
# The mesh axes along which each label is split.
Split: TypeAlias = Mapping[str, MeshAxes]


def axes_in_type(aval: ShapedArray) -> list[MeshAxes]:
    """The explicit mesh axes that split each of an array's axes."""
    entries = (*aval.sharding.spec.partitions, *[None] * aval.ndim)[: aval.ndim]
    return [(entry,) if isinstance(entry, str) else tuple(entry or ()) for entry in entries]


def shape_of_shard(x: jax.Array) -> Shape:
    """As far as explicit mesh axes split it. JAX's `shard_shape` raises inside `shard_map`."""
    aval = jax.typeof(x)
    sizes = aval.sharding.mesh.shape
    pieces = (math.prod(sizes[axis] for axis in axes) for axes in axes_in_type(aval))
    return tuple(size // count for size, count in zip(x.shape, pieces, strict=True))


@dataclasses.dataclass(frozen=True)
class SplitRule:
    """Axes with one label are split alike. A result that lacks a label is a sum over it.

    Attributes:
        operands: the labels of each operand.
        results: those of each result.
        shapes: of the operands and then the results. Axes with one label may differ in size by a
            whole factor, as query heads and key heads do.
        first: a label that keeps its split whatever else must then be gathered, such as the batch.
    """

    operands: tuple[Term, ...]
    results: tuple[Term, ...]
    shapes: tuple[Shape, ...]
    first: str | None = None

    @classmethod
    def of_product(cls, lhs: Shape, rhs: Shape, out: Shape, dims: DimensionNumbers) -> Self:
        (lhs_sum, rhs_sum), (lhs_batch, rhs_batch) = dims
        shared = dict(zip(rhs_sum + rhs_batch, lhs_sum + lhs_batch, strict=True))
        left = tuple(f"l{axis}" for axis in range(len(lhs)))
        right = tuple(left[shared[i]] if i in shared else f"r{i}" for i in range(len(rhs)))
        from_left = lhs_batch + free_axes(len(lhs), lhs_sum, lhs_batch)
        from_right = free_axes(len(rhs), rhs_sum, rhs_batch)
        result = (*(left[i] for i in from_left), *(right[i] for i in from_right))
        return cls((left, right), (result,), (lhs, rhs, out))

    @property
    def terms(self) -> tuple[Term, ...]:
        return self.operands + self.results

    def size(self, label: str) -> int:
        """Into how many pieces at most all axes with this label divide."""
        pairs = zip(sum(self.terms, ()), sum(self.shapes, ()), strict=True)
        return math.gcd(*(size for own, size in pairs if own == label))

    def plan(self, found: Iterable[Sequence[MeshAxes]], mesh_shape: Mapping[str, int]) -> Split:
        """The split to compute in, given how the operands and the results are split now.

        After `first`, a sum that its operands split alike stays split, as in a data-parallel weight
        gradient. The results decide next, and then the operands.
        """
        now = [dict(zip(*pair, strict=True)) for pair in zip(self.terms, found, strict=False)]
        operands, results = now[: len(self.operands)], now[len(self.operands) :]
        wishes = [(self.first, own[self.first]) for own in now if self.first in own]
        for label in sorted({label for term in self.operands for label in term if label}):
            splits = {own[label] for own in operands if label in own}
            if len(splits) == 1 and any(label not in term for term in self.results):
                wishes.append((label, splits.pop()))
        wishes += [wish for own in results + operands for wish in own.items()]
        split: dict[str, MeshAxes] = {}
        for name, axes in wishes:
            free = tuple(axis for axis in axes if axis not in sum(split.values(), ()))
            if (
                name
                and free
                and self.size(name) % math.prod(map(mesh_shape.__getitem__, free)) == 0
            ):
                split.setdefault(name, free)
        return split

    def specs(self, split: Split) -> tuple[tuple[PartitionSpec, ...], tuple[PartitionSpec, ...]]:
        """Of the operands, and of the results."""
        specs = tuple(PartitionSpec(*(split.get(x or "") for x in term)) for term in self.terms)
        return specs[: len(self.operands)], specs[len(self.operands) :]

    @staticmethod
    def summed(split: Split, result: Term) -> MeshAxes:
        """The mesh axes along which the devices' results must be added."""
        return sum((axes for label, axes in split.items() if label not in result), ())

    def shard_shapes(self, pieces: Mapping[str, int]) -> list[Shape]:
        """The operands' shapes on one device, with each label cut into that many pieces."""
        return [
            tuple(size // pieces.get(label or "", 1) for label, size in zip(*pair, strict=True))
            for pair in zip(self.operands, self.shapes, strict=False)
        ]

    def sharding_rule(self) -> SdyShardingRule:
        """What lets XLA carry shardings from the operands to the results, and back."""
        mappings = []
        sizes: dict[str, Any] = {}
        for i, (term, shape) in enumerate(zip(self.terms, self.shapes, strict=True)):
            factors: list[str | CompoundFactor] = []
            for axis, (label, size) in enumerate(zip(term, shape, strict=True)):
                if label is None:
                    factors.append(f"own{i}_{axis}")
                elif size == self.size(label):
                    factors.append(label)
                else:
                    group = f"{label}_times{size // self.size(label)}"
                    sizes[group] = size // self.size(label)
                    factors.append(CompoundFactor(label, group))
            mappings.append(ArrayMapping(*factors))
        count = len(self.operands)
        return SdyShardingRule(tuple(mappings[:count]), tuple(mappings[count:]), **sizes)
