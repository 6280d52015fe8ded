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
from jax.experimental.pallas import mosaic_gpu as plgpu

from ....numerics.shapes import pad_to, round_up, sum_slices
from ...bias import halved
from ...specs import AttentionInputs, AttentionSpec, Masks
from ...tile_spans import WORD, mask_bits, tile_spans
from .. import common
from ..common import Allocation, Index, Ref

ROWS = 64  # The tokens that one warpgroup owns: the height of a wgmma.
SHORT = 128  # Rows of up to this many tokens have too few tiles to be worth looking up.
LONG = 1024  # And rows of at least this many repay the start of a large block.
_TILE_ROWS = 8  # Of the tiles in which a wgmma reads shared memory.


class Head(NamedTuple):
    """One query head of one batch entry."""

    batch: jax.Array
    number: jax.Array

    def of(self, ref: Ref) -> Ref:
        """This head's part of an array of shape (batch or 1, heads or 1, ...)."""
        return ref.at[self.batch if ref.shape[0] > 1 else 0, self.number if ref.shape[1] > 1 else 0]


class ScoreInputs(NamedTuple):
    """What a kernel reads beside its operands. Each array starts (batch or 1, heads or 1).

    Rows are the tokens that a warpgroup owns, queries or keys. A vector is `ids` for segments,
    `seeds` for dropout, the queries' `row_bias`, or a `bias` that varies along one side only.
    Backward passes add the queries' `log_total`, `peak` and `mean_grad`.
    """

    per_row: dict[str, jax.Array]  # (..., rows)
    per_column: dict[str, jax.Array]  # (..., columns)
    bits: jax.Array | None  # (..., columns / 32, rows): a dense mask.
    partial: jax.Array | None  # (..., rows / 64, columns / 64): 1 where that hides any score.
    bias: jax.Array | None  # (..., rows, columns). It is halved, unless it is in fp16.
    spans: jax.Array | None = None  # (..., blocks, 2): each block's first tile, and how many.

    @property
    def streamed_copies(self) -> int:
        """How many arrays come with each tile of columns, its two operands included."""
        return 2 + len(self.per_column) + (self.bias is not None)


def untiled(buffer: Ref) -> Ref:
    """The same shared memory as plain rows, if it is one swizzle wide, so that the two lie alike.

    A copy then counts global memory in rows, and not in tiles, and so can end at any row.
    """
    unswizzle, untile, *indexers = buffer.transforms
    rows = buffer.ref.reshape(untile.transform_type(jax.typeof(buffer.ref)).shape)
    return dataclasses.replace(rows, transforms=(*rows.transforms, unswizzle, *indexers))


def copy_in(view: Ref, tokens: pl.Slice, buffer: Ref, barrier: Ref) -> None:
    """Starts loading some tokens of a (length, dim) view. Those past its end become zeros."""
    buffer = untiled(buffer) if view.shape[0] % _TILE_ROWS else buffer
    plgpu.copy_gmem_to_smem(view.at[tokens], buffer, barrier)


def copy_out(buffer: Ref, view: Ref, tokens: pl.Slice) -> None:
    """Starts storing some tokens of a (length, dim) view. Those past its end are dropped."""
    buffer = untiled(buffer) if view.shape[0] % _TILE_ROWS else buffer
    plgpu.copy_smem_to_gmem(buffer, view.at[tokens])


@dataclasses.dataclass(frozen=True)
class Problem:
    """The static sizes of one call. Kernels see each operand as (batch, length, heads · dim)."""

    spec: AttentionSpec
    batch: int
    real_queries: int
    real_keys: int
    dim: int
    dtype: np.dtype
    tile: tuple[int, int] = (ROWS, ROWS)  # The queries and the keys come in whole tiles of these.

    @classmethod
    def of(cls, spec: AttentionSpec, inputs: AttentionInputs) -> Problem:
        shape = spec.shape(inputs)
        return cls(spec, shape.batch, shape.queries, shape.keys, shape.dim, shape.dtype)

    @property
    def queries(self) -> int:
        """With padding, like `keys`."""
        return round_up(self.real_queries, self.tile[0])

    @property
    def keys(self) -> int:
        return round_up(self.real_keys, self.tile[1])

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

    def window_span(
        self, first: jax.Array, count: int, of_queries: bool, step: int = ROWS
    ) -> tuple[Index, Index]:
        """The first of the other side's tiles that these tokens reach, and how many."""
        tiles = (self.keys if of_queries else self.queries) // step
        if self.spec.rows_may_be_empty:  # Such a row takes the mean of all values.
            return 0, tiles

        def tile_of(token: jax.Array) -> jax.Array:
            return jnp.minimum(common.divide(jnp.maximum(token, 0), step)[0], tiles)

        before, after = self.window(of_queries)
        start = 0 if before is None else tile_of(first - before)
        end = tiles if after is None else tile_of(first + count + after + step - 1)
        return start, end - start

    def spans(
        self, masks: Masks, tile: tuple[int, int]
    ) -> tuple[jax.Array | None, jax.Array | None]:
        """For tiles of so many queries by so many keys, those that each of either side visits.

        None where `window_span` has the answer.
        """
        if max(self.queries, self.keys) <= SHORT:
            return None, None
        return tile_spans(self.spec, masks, self.real_queries, self.real_keys, tile) or (None, None)

    @property
    def has_window(self) -> bool:
        return self.window(of_queries=True) != (None, None)

    def is_uneven(self, inputs: ScoreInputs) -> bool:
        """Whether a mask may give some blocks of a long row far more work than others."""
        return (inputs.spans is not None or self.has_window) and self.keys >= LONG

    def has_room_for_two_sums(self) -> bool:
        """Whether a warpgroup's registers hold the keys' gradient and the values' at once."""
        return self.dim * self.spec.backward.sum_dtype.itemsize <= 512

    def head(self, index: jax.Array) -> Head:
        """One of all the batch's heads."""
        return Head(*common.divide(index, self.spec.heads))

    def tiles(self, *shape: int) -> Allocation:
        """Shared memory with the swizzle of a head's rows, which a wgmma's operands share."""
        return common.shared_tiles(shape, self.dtype, math.gcd(2 * self.dim, 128))

    def stored(self, length: int) -> int:
        """A length in global memory. Copies stop at an array's end, so most need no padding."""
        if length < max(self.tile):
            return max(self.tile)
        # `untiled` needs a Ref that lists its transforms, which those of JAX 0.12 do not.
        can_untile = hasattr(self.tiles(ROWS, self.dim).get_ref_aval(), "transforms")
        return length if self.dim <= 64 and can_untile else round_up(length, _TILE_ROWS)

    def flatten(self, x: jax.Array) -> jax.Array:
        x = x.reshape(*x.shape[:2], -1)
        return pad_to(x, (self.batch, self.stored(x.shape[1]), x.shape[2]))

    def score_inputs(self, masks: Masks, of_queries: bool, **per_query: jax.Array) -> ScoreInputs:
        """With queries or keys as rows.

        `per_query` are a backward pass's vectors. Infinite ones give a padded query no weights.
        """
        per_key, bias = {}, masks.bias
        if masks.query_ids is not None and masks.key_ids is not None:
            per_query["ids"], per_key["ids"] = masks.query_ids[:, None], masks.key_ids[:, None]
        if masks.dropout is not None:
            per_query["seeds"] = masks.dropout.rows
            per_key["seeds"] = masks.dropout.columns[None, None]
        if masks.row_bias is not None:
            per_query["row_bias"] = masks.row_bias / 2
        if bias is not None and 1 in bias.shape[2:]:
            side = per_query if bias.shape[3] == 1 else per_key
            length = self.real_queries if side is per_query else self.real_keys
            vector = halved(bias.astype(jnp.float32)).reshape(*bias.shape[:2], -1)
            side["bias"], bias = jnp.broadcast_to(vector, (*bias.shape[:2], length)), None

        def padded(vectors: dict[str, jax.Array], length: int) -> dict[str, jax.Array]:
            fills = {"log_total": math.inf, "peak": math.inf}
            return {
                name: pad_to(x, (*x.shape[:2], length), fills.get(name, 0))
                for name, x in vectors.items()
            }

        per_row, per_column = padded(per_query, self.queries), padded(per_key, self.keys)
        rows, columns = self.queries, self.keys
        if not of_queries:
            per_row, per_column, rows, columns = per_column, per_row, columns, rows
        bits = partial = None
        if masks.mask is not None:
            bits = mask_bits(masks.mask, of_queries, rows, columns)
            tiles = bits.reshape(*bits.shape[:2], -1, ROWS // WORD, rows // ROWS, ROWS)
            partial = (tiles != -1).any(axis=(3, 5)).mT.astype(jnp.int32)
        if bias is not None:  # Halving one in fp16 would double its size.
            bias = bias if bias.dtype == jnp.float16 else halved(bias)
            bias = pad_to(bias if of_queries else bias.mT, (*bias.shape[:2], rows, columns))
        return ScoreInputs(per_row, per_column, bits, partial, bias)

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
        shape = self.batch, operands[-1].shape[1], self.spec.heads * self.dim
        return [types[0], *[jax.ShapeDtypeStruct(shape, self.dtype)] * 2]

    @property
    def score_grad_type(self) -> jax.ShapeDtypeStruct | None:
        """What a backward kernel writes for a learned bias, with keys as rows."""
        shape = self.batch, self.spec.heads, self.keys, self.queries
        return jax.ShapeDtypeStruct(shape, self.dtype) if self.spec.bias_is_learned else None

    def input_grads(self, inputs: AttentionInputs, grads: Sequence[jax.Array]) -> AttentionInputs:
        """Takes arrays of `grad_types` to the inputs' shapes, summing each group in fp32."""
        if self.group > 1:
            groups = self.batch, -1, self.spec.key_heads, self.group, self.dim
            sums = [sum_slices(x.reshape(groups), axis=3) for x in grads[1:]]
            grads = [grads[0], *(self.flatten(x.astype(self.dtype)) for x in sums)]
            if len(inputs) == 1:  # The kernel left room for them after the queries' gradient.
                rest, start = jnp.concatenate(grads[1:], axis=2), self.spec.heads * self.dim
                grads = [jax.lax.dynamic_update_slice_in_dim(grads[0], rest, start, axis=2)]
        return tuple(
            grad[:, : x.shape[1]].reshape(x.shape) for x, grad in zip(inputs, grads, strict=True)
        )
