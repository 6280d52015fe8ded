"""How attention's arrays lie in global memory, and how a kernel finds one head in them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from ....numerics.shapes import pad_to, round_up
from ...specs import AttentionInputs, AttentionSpec, Masks
from .. import common
from ..common import Allocation, Index, Ref

ROWS = 64  # The tokens that one warpgroup owns: the height of a wgmma.


class Head(NamedTuple):
    """One query head of one batch entry."""

    batch: jax.Array
    number: jax.Array

    def of(self, ref: Ref) -> Ref:
        """This head's part of an array of shape (batch or 1, heads or 1, ...)."""
        return ref.at[self.batch if ref.shape[0] > 1 else 0, self.number if ref.shape[1] > 1 else 0]


class ScoreInputs(NamedTuple):
    """What a kernel reads beside its operands. Each array starts (batch or 1, heads or 1).

    Rows are queries and columns are keys, until it is transposed. A vector is named `ids` for
    segments or `seeds` for dropout; backward passes add the queries' `log_total` and `mean_grad`.
    """

    per_row: dict[str, jax.Array]  # (..., rows)
    per_column: dict[str, jax.Array]  # (..., columns)
    allowed: jax.Array | None  # (..., rows, columns), in int8.
    spans: jax.Array | None = None  # (..., blocks, 2): each block's first tile, and how many.

    def transposed(self, spans: jax.Array | None) -> ScoreInputs:
        allowed = None if self.allowed is None else self.allowed.mT
        return ScoreInputs(self.per_column, self.per_row, allowed, spans)


@dataclasses.dataclass(frozen=True)
class Problem:
    """The static sizes of one call. Kernels see each operand as (batch, length, heads · dim)."""

    spec: AttentionSpec
    batch: int
    real_queries: int
    real_keys: int
    dim: int
    dtype: np.dtype

    @classmethod
    def of(cls, spec: AttentionSpec, inputs: AttentionInputs) -> Problem:
        shape = spec.shape(inputs)
        return cls(spec, shape.batch, shape.queries, shape.keys, shape.dim, shape.dtype)

    @property
    def queries(self) -> int:
        """With padding, like `keys`."""
        return round_up(self.real_queries, ROWS)

    @property
    def keys(self) -> int:
        return round_up(self.real_keys, ROWS)

    @property
    def group(self) -> int:
        """How many query heads share a head of keys and values."""
        return self.spec.heads // self.spec.key_heads

    def window(self, of_queries: bool) -> tuple[int | None, int | None]:
        """How far before and after a token the other side reaches. None where nothing is hidden."""
        left, right = self.spec.window
        left = None if left is None or left >= self.real_queries - 1 else left
        right = None if right is None or right >= self.real_keys - 1 else right
        # A key is seen by the queries in its window's mirror image.
        return (left, right) if of_queries else (right, left)

    def window_span(self, first: jax.Array, count: int, of_queries: bool) -> tuple[Index, Index]:
        """The first of the other side's tiles of 64 that these tokens reach, and how many."""
        tiles = (self.keys if of_queries else self.queries) // ROWS
        if self.spec.rows_may_be_empty:  # Such a row takes the mean of all values.
            return 0, tiles

        def tile_of(token: jax.Array) -> jax.Array:
            return jnp.minimum(common.divide(jnp.maximum(token, 0), ROWS)[0], tiles)

        before, after = self.window(of_queries)
        start = 0 if before is None else tile_of(first - before)
        end = tiles if after is None else tile_of(first + count + after + ROWS - 1)
        return start, end - start

    @property
    def log2_scale(self) -> float:
        """Takes a product of a query and a key, one of them scaled early, to units of log 2."""
        return self.spec.scale / self.spec.early_scale / math.log(2)

    def tiles(self, *shape: int) -> Allocation:
        """Shared memory with the swizzle of a head's rows, which a wgmma's operands share."""
        return common.shared_tiles(shape, self.dtype, min(2 * self.dim, 128))

    def flatten(self, x: jax.Array, length: int) -> jax.Array:
        x = x.reshape(*x.shape[:2], -1)
        return pad_to(x, (self.batch, length, x.shape[2]))

    def operands(self, inputs: AttentionInputs) -> list[jax.Array]:
        lengths = self.queries, self.keys, self.keys
        return [self.flatten(x, length) for x, length in zip(inputs, lengths, strict=False)]

    def score_inputs(self, masks: Masks) -> ScoreInputs:
        per_query, per_key, allowed = {}, {}, masks.mask
        if masks.query_ids is not None and masks.key_ids is not None:
            per_query["ids"], per_key["ids"] = masks.query_ids[:, None], masks.key_ids[:, None]
        if masks.dropout is not None:
            per_query["seeds"] = masks.dropout.rows
            per_key["seeds"] = masks.dropout.columns[None, None]
        if allowed is not None:
            outer = allowed.shape[:2]
            allowed = jnp.broadcast_to(allowed, (*outer, self.real_queries, self.real_keys))
            allowed = pad_to(allowed.astype(jnp.int8), (*outer, self.queries, self.keys))
        return ScoreInputs(
            {name: pad_to(x, (*x.shape[:2], self.queries)) for name, x in per_query.items()},
            {name: pad_to(x, (*x.shape[:2], self.keys)) for name, x in per_key.items()},
            allowed,
        )

    def view(self, ref: Ref, head: Head, heads_before: int = 0) -> Ref:
        """One head's (length, dim) part of an array."""
        return ref.at[head.batch, :, pl.ds((heads_before + head.number) * self.dim, self.dim)]

    def _qkv_views(self, refs: Sequence[Ref], head: Head, key_head: Head) -> list[Ref]:
        heads, key_heads = self.spec.heads, self.spec.key_heads
        before_keys, before_values = (heads, heads + key_heads) if len(refs) == 1 else (0, 0)
        query, key, value = [*refs] * 3 if len(refs) == 1 else refs
        return [
            self.view(query, head),
            self.view(key, key_head, before_keys),
            self.view(value, key_head, before_values),
        ]

    def operand_views(self, operands: Sequence[Ref], head: Head) -> list[Ref]:
        """A head's query, key and value. Packed and grouped heads are read where they lie."""
        shared = head.number if self.group == 1 else common.divide(head.number, self.group)[0]
        return self._qkv_views(operands, head, Head(head.batch, shared))

    def grad_views(self, grads: Sequence[Ref], head: Head) -> list[Ref]:
        """Where a head's three gradients go, in arrays of `grad_types`."""
        return self._qkv_views(grads, head, head)

    def grad_types(self, operands: Sequence[jax.Array]) -> list[jax.ShapeDtypeStruct]:
        """Like the operands, but grouped keys and values get a gradient for each query head.

        So heads need no atomic sums, and a model with one key head still fills the card.
        """
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands]
        if self.group == 1:
            return types
        shape = self.batch, self.keys, self.spec.heads * self.dim
        return [types[0], *[jax.ShapeDtypeStruct(shape, self.dtype)] * 2]

    def input_grads(self, inputs: AttentionInputs, grads: Sequence[jax.Array]) -> AttentionInputs:
        """Takes arrays of `grad_types` to the inputs' shapes, summing each group in fp32."""
        if self.group > 1:
            groups = self.batch, self.keys, self.spec.key_heads, self.group, self.dim
            sums = [x.reshape(groups).sum(axis=3, dtype=jnp.float32) for x in grads[1:]]
            grads = [grads[0], *(self.flatten(x.astype(self.dtype), self.keys) for x in sums)]
            if len(inputs) == 1:  # The kernel left room for them after the queries' gradient.
                rest, start = jnp.concatenate(grads[1:], axis=2), self.spec.heads * self.dim
                grads = [jax.lax.dynamic_update_slice_in_dim(grads[0], rest, start, axis=2)]
        return tuple(
            grad[:, : x.shape[1]].reshape(x.shape) for x, grad in zip(inputs, grads, strict=True)
        )
