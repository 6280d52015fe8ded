"""The masks of one tile of attention's scores, computed in the registers that hold it."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ....numerics import dropout
from .. import common
from ..common import Index, Ref
from .layout import Problem

# A masked score. It is finite, so a row with no other still has a softmax. It is a power of two,
# so scaling it rounds nothing and it cancels exactly against itself.
MASKED = -(2.0**100)


def where(condition: jax.Array | None, value: jax.Array, otherwise: float = 0.0) -> jax.Array:
    """`jnp.where`, for a condition that is None if it holds everywhere."""
    return value if condition is None else jnp.where(condition, value, otherwise)


@dataclasses.dataclass(kw_only=True)
class ScoreTile:
    """A warpgroup's tile of one head's scores, which starts at (`row`, `column`)."""

    problem: Problem
    shape: tuple[int, int]
    row: Index
    column: Index
    rows_are_queries: bool
    per_row: dict[str, jax.Array]  # The tile's part of `ScoreInputs`, in registers,
    per_column: dict[str, Ref]  # and in shared memory.
    dense_mask: Ref | None  # The whole head's `ScoreInputs.allowed`, in global memory.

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

    def real_keys(self) -> jax.Array | None:
        """Where the key is no padding."""
        if self.problem.real_keys == self.problem.keys:
            return None
        axis, first = (1, self.column) if self.rows_are_queries else (0, self.row)
        return self._offsets(axis) < self.problem.real_keys - first

    def _conditions(self) -> Iterator[jax.Array]:
        if "ids" in self.per_row:
            yield self._along(0, "ids") == self._along(1, "ids")
        before, after = self.problem.window(self.rows_are_queries)
        if before is not None:
            yield self._offsets(1) >= self._column_beside_row(-before)
        if after is not None:
            yield self._offsets(1) <= self._column_beside_row(after)
        if self.dense_mask is not None:
            rows, columns = pl.ds(self.row, self.shape[0]), pl.ds(self.column, self.shape[1])
            yield common.load(self.dense_mask.at[rows, columns], common.TILE).astype(jnp.int32) != 0
        if (real := self.real_keys()) is not None:
            yield real

    def allowed(self) -> jax.Array | None:
        """Where the query may see the key."""
        conditions = list(self._conditions())
        return functools.reduce(lax.bitwise_and, conditions) if conditions else None

    def kept(self) -> jax.Array | None:
        """Where dropout keeps the weight."""
        if "seeds" not in self.per_row:
            return None
        threshold = dropout.threshold(self.problem.spec.dropout_rate)
        return self._along(0, "seeds") * self._along(1, "seeds") > threshold

    def uniform_where_empty(self, weights: jax.Array, log_total: jax.Array) -> jax.Array:
        """A query that sees no key took the values' mean. Its `log_total` is `MASKED`, scaled."""
        uniform = dropout.gain(self.problem.spec.dropout_rate) / self.problem.real_keys
        return jnp.where(log_total < -1e20, uniform, weights)

    def gradient_factors(self, rows: Sequence[Ref], columns: Sequence[Ref]) -> list[jax.Array]:
        """The scores' gradient, and with keys as rows the kept weights, in the operands' dtype.

        One side is (query, cotangent) and the other (key, value), so the product of their first
        arrays is the scores, and that of their second is the weights' gradient.
        """
        problem, spec = self.problem, self.problem.spec

        def products(*accumulators: Ref) -> list[jax.Array]:
            for accumulator, left, right in zip(accumulators, rows, columns, strict=True):
                plgpu.wgmma(accumulator, left, common.transposed(right))
            return [accumulator[...].astype(jnp.float32) for accumulator in accumulators]

        dtypes = spec.forward.sum_dtype, spec.backward.sum_dtype
        scores, weight_grads = pl.run_scoped(products, *(plgpu.ACC(self.shape, x) for x in dtypes))
        log_total, kept = self.per_query("log_total"), self.kept()
        weights = where(self.allowed(), jnp.exp2(scores * problem.log2_scale - log_total))
        # The softmax's gradient. `mean_grad` is the row's sum of weights · weight_grads.
        kept_weights, mean_grad = where(kept, weights), self.per_query("mean_grad")
        if kept is None:
            factors = [weights * (weight_grads - mean_grad)]
        else:  # The values' gradient needs `kept_weights` too, so one select serves both.
            factors = [kept_weights * weight_grads - weights * mean_grad]
        if not self.rows_are_queries:
            if spec.rows_may_be_empty:
                kept_weights = where(kept, self.uniform_where_empty(weights, log_total))
            factors.append(kept_weights)
        return [factor.astype(problem.dtype) for factor in factors]
