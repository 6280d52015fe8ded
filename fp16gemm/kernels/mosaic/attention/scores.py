"""How one tile's products become scores and weights, in the registers that hold it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ....numerics import dropout
from ...bias import halved, masked_score
from ...specs import Statistics
from ...tile_spans import WORD
from .. import common
from ..common import Index, Ref
from .layout import LONG, ROWS, Head, Problem, ScoreInputs

Arrays = TypeVar("Arrays")
_EMPTY_BELOW = -1e20  # Without a bias, the `log_total` of a query that sees no key.


def where(condition: jax.Array | None, value: jax.Array, otherwise: float = 0.0) -> jax.Array:
    """`jnp.where`, for a condition that is None if it holds everywhere."""
    return value if condition is None else jnp.where(condition, value, otherwise)


def sees_no_key(statistics: Statistics) -> jax.Array:
    """For each query, whether the masks hide all its keys."""
    if statistics.peak is not None:
        return statistics.peak == masked_score()
    return statistics.log_total < _EMPTY_BELOW


class Units(NamedTuple):
    """What a kernel's scores mean. With a bias they are halved, and without one left unscaled."""

    has_bias: bool
    to_log2: float  # Takes a score to units of log 2.
    # A masked score. It is finite, so a row with no other still has a softmax. Without a bias it is
    # a power of two, so scaling it rounds nothing and it cancels exactly against itself.
    masked: float

    @classmethod
    def of(cls, problem: Problem, inputs: ScoreInputs) -> "Units":
        if inputs.bias is not None or {"bias", "row_bias"} & {*inputs.per_row, *inputs.per_column}:
            return cls(True, 2 / math.log(2), masked_score())
        return cls(False, problem.spec.score_unit / math.log(2), -(2.0**100))


class Gradients(NamedTuple):
    """A tile's left operands for the backward products, in the operands' dtype."""

    of_products: jax.Array | None
    weights: jax.Array  # After dropout.
    of_scores: jax.Array | None  # It differs from `of_products` only under a cap.


@dataclasses.dataclass(kw_only=True)
class ScoreTile:
    """A warpgroup's tile of one head's scores, which starts at (`row`, `column`)."""

    problem: Problem
    inputs: ScoreInputs  # In global memory.
    head: Head
    shape: tuple[int, int]
    row: Index
    column: Index
    rows_are_queries: bool
    per_row: dict[str, jax.Array]  # The tile's part of `inputs`, in registers,
    per_column: dict[str, Ref]  # and in shared memory.
    bias: Ref | None = None  # In shared memory.

    def __post_init__(self) -> None:
        self.units = Units.of(self.problem, self.inputs)
        self.edges = list(self._edges())  # Early, so that a load has time to arrive.

    def _along(self, axis: int, name: str) -> jax.Array:
        if axis == 0:
            return common.spread(self.per_row[name], 0, self.shape)
        return common.spread(common.load(self.per_column[name], common.PER_COLUMN), 1, self.shape)

    def per_query(self, name: str) -> jax.Array:
        """One of the queries' vectors, broadcast to the tile."""
        return self._along(0 if self.rows_are_queries else 1, name)

    def _offsets(self, axis: int) -> jax.Array:
        return plgpu.broadcasted_iota(jnp.int32, self.shape, axis, layout=common.TILE)

    def _column_beside_row(self, ahead: int) -> jax.Array:
        """For each row, the tile's column whose token is so far ahead of the row's own.

        A thread holds 2 rows and 16 columns, so the rows take all the additions.
        """
        return self._offsets(0) + (self.row - self.column + ahead)

    def _real_keys(self) -> tuple[int, Index] | None:
        """The keys' axis, and how far along it they are no padding."""
        if self.problem.real_keys == self.problem.keys:
            return None
        axis, first = (1, self.column) if self.rows_are_queries else (0, self.row)
        return axis, self.problem.real_keys - first

    def _dense_mask(self) -> jax.Array:
        bits, columns = self.head.of(self.inputs.bits), self._offsets(1)
        first = common.divide(self.column, WORD)[0]
        words = [
            common.spread(
                common.load(bits.at[first + i, pl.ds(self.row, ROWS)], common.PER_ROW),
                0,
                self.shape,
            )
            for i in range(self.shape[1] // WORD)
        ]
        word = words[0]
        for i, later in enumerate(words[1:], start=1):
            word = jnp.where(columns < WORD * i, word, later)
        return lax.shift_right_logical(word, columns & (WORD - 1)) & 1 != 0

    def _conditions(self) -> Iterator[jax.Array]:
        if "ids" in self.per_row:
            yield self._along(0, "ids") == self._along(1, "ids")
        before, after = self.problem.window(self.rows_are_queries)
        if before is not None:
            yield self._offsets(1) >= self._column_beside_row(-before)
        if after is not None:
            yield self._offsets(1) <= self._column_beside_row(after)
        if self.inputs.bits is not None:
            yield self._dense_mask()

    def _edges(self) -> Iterator[jax.Array | bool]:
        """For each mask but the ids, whether it hides any score of this tile."""
        before, after = self.problem.window(self.rows_are_queries)
        if before is not None:
            yield self.column < self.row + (ROWS - 1 - before)
        if after is not None:
            yield self.column + (self.shape[1] - 1 - after) > self.row
        if self.inputs.partial is not None:
            down, across = (common.divide(first, ROWS)[0] for first in (self.row, self.column))
            for i in range(self.shape[1] // ROWS):
                yield self.head.of(self.inputs.partial)[down, across + i] != 0
        if real := self._real_keys():
            yield real[1] < self.shape[real[0]]

    def _on_edges(self, change: Callable[[Arrays], Arrays], x: Arrays, branches: bool) -> Arrays:
        """`change(x)`. But if it `branches`, a tile that lies inside every mask keeps `x`."""
        if "ids" in self.per_row or not (branches and self.edges):
            return change(x)
        return lax.cond(functools.reduce(lax.bitwise_or, self.edges), lambda: change(x), lambda: x)

    def hide(self, x: jax.Array, masked: float, padding: float, branches: bool) -> jax.Array:
        """Puts one value where the query may not see the key, and another where that is padding."""

        def hidden(x: jax.Array) -> jax.Array:
            conditions, real = list(self._conditions()), self._real_keys()
            is_real = None if real is None else self._offsets(real[0]) < real[1]
            allowed = functools.reduce(lax.bitwise_and, conditions) if conditions else None
            return where(is_real, where(allowed, x, masked), padding)

        return self._on_edges(hidden, x, branches)

    def capped(self, products: jax.Array) -> jax.Array:
        """Their tanh, under a cap. The card's own has 11 bits, which would show in the weights."""
        if self.problem.spec.soft_cap is None:
            return products
        total = 1 + jnp.exp2(products * self.problem.spec.cap_scale)
        return 1 - 2 * lax.rsqrt(total * total)  # Mosaic has no quick reciprocal.

    def biased(self, capped: jax.Array) -> jax.Array:
        """The scores, before any mask."""
        if not self.units.has_bias:
            return capped
        scores = capped * (self.problem.spec.score_unit / 2)
        if self.bias is not None:
            bias = plgpu.load(self.bias, layout=common.TILE)
            scores += halved(bias) if bias.dtype == jnp.float16 else bias.astype(jnp.float32)
        for name in "bias", "row_bias":
            for axis, vectors in enumerate((self.per_row, self.per_column)):
                if name in vectors:
                    scores += self._along(axis, name)
        return scores

    def weights(self, capped: jax.Array) -> jax.Array:
        """The softmax before masks and dropout, from the forward pass's statistics."""
        scores = self.biased(capped)
        if self.units.has_bias:  # Both may be huge, so they must cancel before they are scaled.
            scores -= self.per_query("peak")
        return jnp.exp2(scores * self.units.to_log2 - self.per_query("log_total"))

    def kept(self) -> jax.Array | None:
        """Where dropout keeps the weight."""
        if "seeds" not in self.per_row:
            return None
        threshold = dropout.threshold(self.problem.spec.dropout_rate)
        return self._along(0, "seeds") * self._along(1, "seeds") > threshold

    def _is_empty(self) -> jax.Array:
        peak = self.per_query("peak") if self.units.has_bias else None
        return sees_no_key(Statistics(self.per_query("log_total"), peak))

    def uniform_where_empty(self, weights: jax.Array) -> jax.Array:
        """A query that sees no key took the values' mean."""
        uniform = dropout.gain(self.problem.spec.dropout_rate) / self.problem.real_keys
        return jnp.where(self._is_empty(), uniform, weights)

    def _masked_factors(self, factors: list[jax.Array]) -> list[jax.Array]:
        """The weights, and any gradient of theirs, as the masks leave them."""
        weights, *weight_grads = factors
        weights = self.hide(weights, 0.0, 0.0, branches=False)
        if self.rows_are_queries or not self.problem.spec.rows_may_be_empty:
            return [weights, *weight_grads]
        # A query that sees no key passes a gradient only to the values. So the launcher has
        # also made its `mean_grad` 0.
        weight_grads = [jnp.where(self._is_empty(), 0.0, x) for x in weight_grads]
        return [self.uniform_where_empty(weights), *weight_grads]

    def through_cap(self, score_grads: jax.Array, capped: jax.Array) -> jax.Array:
        has_cap = self.problem.spec.soft_cap is not None
        return score_grads * (1 - capped * capped) if has_cap else score_grads

    def gradients(self, rows: Sequence[Ref], columns: Sequence[Ref]) -> Gradients:
        """One side is (query, cotangent) and the other (key, value), or just their first halves.

        So the product of their first arrays gives the scores, and that of their second is the
        weights' gradient. Without the second there are only the weights.
        """
        spec, dtype = self.problem.spec, self.problem.dtype

        def products(*accumulators: Ref) -> list[jax.Array]:
            for accumulator, left, right in zip(accumulators, rows, columns, strict=True):
                plgpu.wgmma(accumulator, left, common.transposed(right))
            # The exponentials run while the tensor cores work on the second product.
            first = plgpu.wgmma_accumulator_load(accumulators[0], wait_n=len(rows) - 1)
            capped = self.capped(first.astype(jnp.float32))
            weights = lax.optimization_barrier(self.weights(capped))
            return [capped, weights, *(x[...].astype(jnp.float32) for x in accumulators[1:])]

        sums = (spec.forward.sum_dtype, spec.backward.sum_dtype)[: len(rows)]
        capped, *factors = common.from_zero(products, *(plgpu.ACC(self.shape, x) for x in sums))
        # A branch repays its cost if it saves a load, or if few tiles are on an edge.
        branches = self.inputs.bits is not None or self.problem.keys >= LONG
        # One branch takes all that the masks do. With a second, ptxas runs short of registers.
        weights, *weight_grads = self._on_edges(self._masked_factors, factors, branches)
        kept = self.kept()
        kept_weights = where(kept, weights)
        if not weight_grads:
            return Gradients(None, kept_weights.astype(dtype), None)
        # The softmax's gradient. `mean_grad` is the row's sum of weights · weight_grads.
        if kept is None:
            grads = weights * (weight_grads[0] - self.per_query("mean_grad"))
        else:  # The values' gradient needs `kept_weights` too, so one select serves both.
            grads = kept_weights * weight_grads[0] - weights * self.per_query("mean_grad")
        of_products = self.through_cap(grads, capped).astype(dtype)
        return Gradients(of_products, kept_weights.astype(dtype), grads.astype(dtype))
