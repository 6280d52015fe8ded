"""What the attention kernels share: the operands' layout, the tile stream and the masks.

A warpgroup keeps 64 tokens of one side resident, queries or keys, and streams the other side
past them. Scores live only in registers, with the resident tokens as rows.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from .. import dropout
from ..gemm import pad_to, round_up
from ..specs import AttentionSpec, Masks
from . import mosaic

ROWS = 64


class Tuning(NamedTuple):
    warpgroups: int
    block: int  # Streamed tokens in a stage.
    stages: int


@dataclasses.dataclass(frozen=True)
class Problem:
    op: AttentionSpec
    batch: int
    queries: int  # Padded, like `keys`.
    keys: int
    real_keys: int
    dim: int
    packed: bool
    dtype: Any

    @classmethod
    def of(cls, op: AttentionSpec, inputs: tuple[jax.Array, ...]) -> Problem:
        query, key, _ = jax.eval_shape(op.unpack, inputs)
        (batch, queries, _, dim), keys = query.shape, key.shape[1]
        padded = round_up(queries, ROWS), round_up(keys, ROWS)
        return cls(op, batch, *padded, keys, dim, len(inputs) == 1, query.dtype)

    @property
    def log2_scale(self) -> float:
        """Takes a product of a query and a key, one of them scaled early, to units of log 2."""
        return self.op.scale / self.op.early_scale / math.log(2)

    def evenly_if_empty(self, weights: jax.Array, log_total: jax.Array) -> jax.Array:
        """A query that may attend to nothing takes the mean of the values."""
        uniform = dropout.gain(self.op.dropout_rate) / self.real_keys
        return jnp.where(log_total < -1e20, uniform, weights)

    def fitted(self, tuning: Tuning) -> Tuning:
        """Smaller tiles, if the lengths are no multiple of these."""
        fits = self.queries % 128 == self.keys % 128 == 0
        warpgroups, block = tuning[:2] if fits else (1, ROWS)
        return Tuning(warpgroups, block, min(tuning.stages, max(self.queries, self.keys) // block))

    def flatten(self, x: jax.Array, length: int) -> jax.Array:
        """As (batch, length, heads · dim), with grouped heads repeated."""
        if x.ndim == 4:
            x = self.op.per_query_head(x).reshape(*x.shape[:2], -1)
        return pad_to(x, (self.batch, length, x.shape[2]))

    def operands(self, inputs: tuple[jax.Array, ...]) -> list[jax.Array]:
        lengths = self.queries, self.keys, self.keys
        return [self.flatten(x, length) for x, length in zip(inputs, lengths, strict=False)]

    def heads_of(self, refs: Any, batch: jax.Array, head: jax.Array) -> list[Any]:
        """One head's (length, dim) view of each array; three views of a packed one."""
        width = self.op.heads * self.dim
        return [
            ref.at[batch, :, pl.ds(start + head * self.dim, self.dim)]
            for ref in refs
            for start in range(0, ref.shape[2], width)
        ]

    def vectors(self, masks: Masks) -> tuple[dict[str, jax.Array], dict[str, jax.Array]]:
        """Values for each query and each key, as (batch or 1, heads or 1, length)."""
        queries, keys = {}, {}
        if masks.query_ids is not None and masks.key_ids is not None:
            queries["ids"], keys["ids"] = masks.query_ids[:, None], masks.key_ids[:, None]
        if masks.dropout is not None:
            queries["words"], keys["words"] = masks.dropout.rows, masks.dropout.columns[None, None]
        return (
            {name: pad_to(x, (*x.shape[:2], self.queries)) for name, x in queries.items()},
            {name: pad_to(x, (*x.shape[:2], self.keys)) for name, x in keys.items()},
        )

    def dense_mask(self, masks: Masks) -> jax.Array | None:
        if masks.allowed is None:
            return None
        outer, (queries, keys) = masks.allowed.shape[:2], masks.allowed.shape[2:]
        full = self.queries if queries == 1 else queries, self.keys if keys == 1 else keys
        mask = jnp.broadcast_to(masks.allowed, outer + full).astype(jnp.int8)
        return pad_to(mask, (*outer, self.queries, self.keys))

    def tiles(self, *shape: int) -> Any:
        """Shared memory with the swizzle of a head's rows, which a wgmma's operands share."""
        return mosaic.shared_tiles(shape, self.dtype, min(2 * self.dim, 128))

    def scratch(self, tuning: Tuning, residents: int, vectors: dict[str, Any]) -> dict[str, Any]:
        groups, block, stages = tuning
        return {
            "resident": self.tiles(groups, residents, ROWS, self.dim),
            "streamed": self.tiles(stages, 2, block, self.dim),
            "vectors": {name: plgpu.SMEM((stages, block), x.dtype) for name, x in vectors.items()},
            "loaded": plgpu.Barrier(num_arrivals=residents, num_barriers=groups),
            "free": plgpu.Barrier(num_arrivals=groups, num_barriers=stages),
        }


def stage_barriers(tuning: Tuning, vectors: dict[str, Any]) -> Any:
    return plgpu.Barrier(num_arrivals=2 + len(vectors), num_barriers=tuning.stages)


@dataclasses.dataclass
class Walk:
    """One warpgroup's pass: its resident tokens against all streamed ones."""

    problem: Problem
    tuning: Tuning
    shared: Any
    full: Any
    batch: jax.Array
    head: jax.Array
    block: Any
    rows_are_queries: bool
    row_vectors: dict[str, Any]
    column_vectors: dict[str, Any]
    dense_mask: Any

    def __post_init__(self) -> None:
        self.warpgroup = lax.axis_index("warpgroup")
        self.row = (self.block * self.tuning.warpgroups + self.warpgroup) * ROWS
        self.tokens, self.shape = pl.ds(self.row, ROWS), (ROWS, self.tuning.block)

    @property
    def resident(self) -> Any:
        return self.shared["resident"].at[self.warpgroup]

    def of_head(self, ref: Any) -> Any:
        return ref.at[self.batch if ref.shape[0] > 1 else 0, self.head if ref.shape[1] > 1 else 0]

    def _span(self) -> tuple[Any, Any]:
        """The first streamed block and how many follow, less those that a causal mask hides."""
        problem, size = self.problem, self.tuning.block
        blocks = (problem.keys if self.rows_are_queries else problem.queries) // size
        if problem.op.window != (None, 0) or problem.op.rows_may_be_empty:
            return 0, blocks
        rows = ROWS * self.tuning.warpgroups
        if self.rows_are_queries:
            return 0, jnp.minimum(
                mosaic.divide((self.block + 1) * rows + size - 1, size)[0], blocks
            )
        first = jnp.minimum(mosaic.divide(self.block * rows, size)[0], blocks)
        return first, blocks - first

    def run(self, resident: list[Any], streamed: list[Any], body: Callable, carry: Any) -> Any:
        """Folds `body(Stage, carry)` over the streamed blocks. It must await its wgmmas."""
        shared, (_, size, stages) = self.shared, self.tuning
        (first, count), leader = self._span(), self.warpgroup == self.tuning.warpgroups - 1

        def fetch(step: Any, slot: Any) -> None:
            tokens, barrier = pl.ds((first + step) * size, size), self.full.at[slot]
            for i, source in enumerate(streamed):
                plgpu.copy_gmem_to_smem(source.at[tokens], shared["streamed"].at[slot, i], barrier)
            for name, source in self.column_vectors.items():
                buffer = shared["vectors"][name].at[slot]
                plgpu.copy_gmem_to_smem(self.of_head(source).at[tokens], buffer, barrier)

        loaded = shared["loaded"].at[self.warpgroup]
        for i, source in enumerate(resident):
            plgpu.copy_gmem_to_smem(source.at[self.tokens], self.resident.at[i], loaded)
        for step in range(min(stages, streamed[0].shape[0] // size)):
            pl.when(leader & (step < count))(functools.partial(fetch, step, step))
        rows = {
            name: mosaic.load(self.of_head(ref).at[self.tokens], mosaic.PER_ROW)
            for name, ref in self.row_vectors.items()
        }
        plgpu.barrier_wait(loaded)
        if (scale := self.problem.op.early_scale) != 1:
            self.resident[0] = plgpu.load(self.resident.at[0], layout=mosaic.TILE) * scale
            plgpu.commit_smem()

        def visit(step: jax.Array, carry: Any) -> Any:
            slot, wanted = lax.rem(step, stages), step + stages - 1

            @pl.when(leader & (step > 0) & (wanted < count))
            def _refill() -> None:
                plgpu.barrier_wait(shared["free"].at[lax.rem(wanted, stages)])
                fetch(wanted, lax.rem(wanted, stages))

            plgpu.barrier_wait(self.full.at[slot])
            carry = body(Stage(self, slot, (first + step) * size, rows), carry)
            pl.when(step + stages < count)(lambda: plgpu.barrier_arrive(shared["free"].at[slot]))
            return carry

        return lax.fori_loop(jnp.int32(0), jnp.int32(count), visit, carry)

    def store(self, *results: tuple[jax.Array, Any]) -> None:
        """Writes each (value, destination), through the resident tiles, which are done with."""
        for i, (value, _) in enumerate(results):
            self.resident[i] = value.astype(self.problem.dtype)
        plgpu.commit_smem()
        for i, (_, destination) in enumerate(results):
            plgpu.copy_smem_to_gmem(self.resident.at[i], destination.at[self.tokens])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)


@dataclasses.dataclass
class Stage:
    """One streamed block, and the masks of its scores."""

    walk: Walk
    slot: jax.Array
    column: jax.Array | int
    rows: dict[str, jax.Array]

    def tile(self, index: int) -> Any:
        return self.walk.shared["streamed"].at[self.slot, index]

    def product(self, accumulator: Any, index: int) -> None:
        """Starts resident[index] · streamed[index]ᵀ."""
        plgpu.wgmma(accumulator, self.walk.resident.at[index], mosaic.transposed(self.tile(index)))

    def _along(self, axis: int, name: str) -> jax.Array:
        if axis == 0:
            return mosaic.spread(self.rows[name], 0, self.walk.shape)
        vector = mosaic.load(self.walk.shared["vectors"][name].at[self.slot], mosaic.PER_COLUMN)
        return mosaic.spread(vector, 1, self.walk.shape)

    def per_query(self, name: str) -> jax.Array:
        return self._along(0 if self.walk.rows_are_queries else 1, name)

    def positions(self, of_queries: bool) -> jax.Array:
        axis = int(of_queries != self.walk.rows_are_queries)
        offsets = plgpu.broadcasted_iota(jnp.int32, self.walk.shape, axis, layout=mosaic.TILE)
        return offsets + (self.column if axis else self.walk.row)

    def real_keys(self) -> jax.Array | None:
        problem = self.walk.problem
        ragged = problem.real_keys < problem.keys
        return self.positions(of_queries=False) < problem.real_keys if ragged else None

    def _conditions(self) -> Iterator[jax.Array]:
        walk = self.walk
        if "ids" in self.rows:
            yield self._along(0, "ids") == self._along(1, "ids")
        if walk.problem.op.window == (None, 0):
            yield self.positions(of_queries=False) <= self.positions(of_queries=True)
        if walk.dense_mask is not None:
            part = walk.of_head(walk.dense_mask).at[walk.tokens, pl.ds(self.column, walk.shape[1])]
            yield mosaic.load(part, mosaic.TILE).astype(jnp.int32) != 0
        if (real := self.real_keys()) is not None:
            yield real

    def allowed(self) -> jax.Array | None:
        conditions = list(self._conditions())
        return functools.reduce(lax.bitwise_and, conditions) if conditions else None

    def kept(self) -> jax.Array | None:
        if "words" not in self.rows:
            return None
        threshold = dropout.threshold(self.walk.problem.op.dropout_rate)
        return self._along(0, "words") * self._along(1, "words") > threshold


def where(condition: jax.Array | None, value: jax.Array, otherwise: Any = 0.0) -> jax.Array:
    return value if condition is None else jnp.where(condition, value, otherwise)
