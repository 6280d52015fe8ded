"""Queries, keys and values that one dense layer can make, for kernels to read in place.

The code may have three layers or one, in any order of features. QK-norm and RoPE may follow them.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...ops.dense import dense
from ...ops.rope import turn
from ..graph.algebra import as_product
from ..graph.indices import Axis, Subscripts, flat, size, without
from ..graph.program import Node
from ..graph.run import Run
from ..graph.view import Miss, View
from .dense import Layer, as_layer, can_join, is_widened, operand_dtype, read_side_by_side
from .norm import Normalised, as_normalised
from .rope import Rotation, as_rotation

_FEWEST_ROWS = 128  # With fewer, joining the weights takes longer than the products do.


class Heads(NamedTuple):
    """Attention's indices. Each key head serves one query head for each index of the `groups`."""

    batch: Axis
    queries: Axis
    keys: Axis
    key_heads: Axis
    groups: Axis
    dim: Axis
    value_dim: Axis

    @property
    def of_query(self) -> Subscripts:
        return self.batch, self.queries, self.key_heads + self.groups, self.dim

    @property
    def of_key(self) -> Subscripts:
        return self.batch, self.keys, self.key_heads, self.dim

    @property
    def of_value(self) -> Subscripts:
        return self.batch, self.keys, self.key_heads, self.value_dim

    @property
    def of_scores(self) -> Subscripts:
        return self.batch, self.key_heads + self.groups, self.queries, self.keys

    @property
    def of_output(self) -> Subscripts:
        return self.batch, self.queries, self.key_heads + self.groups, self.value_dim


class _Projection(NamedTuple):
    """`rotation(norm(layer))`, with the subscripts (batch, length, heads, dim)."""

    axes: Subscripts
    layer: Layer
    norm: Normalised | None
    rotation: Rotation | None


def _as_head_norm(view: View, dim: Axis) -> Normalised | None:
    try:
        found = as_normalised(as_product(view)) if view.op in ("mul", "div") else None
    except Miss:
        return None
    is_of_heads = (
        found and flat(found.features) == flat(dim) and not without(found.scale.indices, dim)
    )
    return found if found and is_of_heads and not found.spread.is_centred else None


def _as_projection(view: View, axes: Subscripts) -> _Projection | None:
    batch, length, heads, dim = axes
    passed = [view]
    if rotation := as_rotation(view, dim):
        passed.append(view := rotation.x)
        if without(rotation.positions, batch, length):
            return None
    if norm := _as_head_norm(view, dim):
        passed.append(view := norm.x)
    layer = as_layer(view)
    if layer is None or any(own.note for own in passed) or is_widened(layer.product):
        return None
    fits = layer.has_indices(batch + length, heads + dim) and size(layer.rows) >= _FEWEST_ROWS
    return _Projection(axes, layer, norm, rotation) if fits and can_join(layer) else None


@dataclasses.dataclass(frozen=True)
class Packing:
    query: _Projection
    key: _Projection
    value: _Projection

    @property
    def _all(self) -> tuple[_Projection, ...]:
        return self.query, self.key, self.value

    @property
    def products(self) -> list[Node]:
        return list(dict.fromkeys(own.layer.product for own in self._all))

    @property
    def operands(self) -> list[View]:
        weights = [view for own in self._all for view in own.layer.operands[1:]]
        scales = [view for own in self._all if own.norm for view, _ in own.norm.scale.powers]
        tables = self.query.rotation.tables if self.query.rotation else []
        return [self.query.layer.x, *weights, *scales, *tables]

    def is_possible(self) -> bool:
        query, key, value = self._all
        if not all(
            x.layer.shares_input(query.layer, x.axes[:2], query.axes[:2]) for x in self._all
        ):
            return False
        if value.norm or value.rotation:
            return False
        if query.rotation is None or key.rotation is None:
            return not any(own.rotation or own.norm for own in (query, key))
        epsilons = {own.norm and own.norm.spread.epsilon for own in (query, key)}
        turn_alike = query.rotation.turns_like(key.rotation, query.axes[:2], key.axes[:2])
        return len(epsilons) == 1 and turn_alike

    def read(self, run: Run, dtype: np.dtype) -> jax.Array:
        """(batch, length, all queries, then all keys, then all values), in `dtype` or wider."""
        dtype = operand_dtype(run, self.products, dtype)
        (batch, length, *_), first, norm, rotation = self.query
        with run.in_place_of([self.products]):
            x = run.read(first.x, (batch, length, first.depth)).astype(dtype)
            layers = [(own.layer, flat(*own.axes[2:])) for own in self._all]
            qkv = dense(x, *read_side_by_side(run, layers, dtype), precision=first.arithmetic)
        if rotation is None:
            return qkv
        with run.in_place_of([rotation.steps[:1]]):
            options: dict[str, Any] = {}
            if norm and self.key.norm:
                scales = [own.read_scale(run) for own in (norm, self.key.norm)]
                filled = [jnp.ones(size(norm.features)) if x is None else x for x in scales]
                options = {"scales": jnp.stack(filled), "epsilon": norm.spread.epsilon}
            counts = size(self.query.axes[2]), size(self.key.axes[2])
            tables = rotation.read_tables(run, batch, length)
            return turn(qkv, *tables, interleaved=rotation.is_interleaved, packed=counts, **options)


def find_packing(operands: Sequence[View], heads: Heads) -> Packing | None:
    if (size(heads.queries), size(heads.dim)) != (size(heads.keys), size(heads.value_dim)):
        return None
    layouts = heads.of_query, heads.of_key, heads.of_value
    found = list(filter(None, map(_as_projection, operands, layouts)))
    packing = Packing(*found) if len(found) == 3 else None
    return packing if packing and packing.is_possible() else None
