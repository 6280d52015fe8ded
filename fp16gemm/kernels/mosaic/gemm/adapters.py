"""The gradients of LoRA's adapters, for `x @ a @ b`.

They take four thin products, two of `x` and two of the cotangent, and each is as slow as reading
that array. The kernel here makes both of the wider array's in one reading. A block takes a strip
of columns and a part of the rows, and the blocks' sums are added in fp32.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ....numerics.shapes import pad_to, round_up
from ....precision import Mode
from ...vendor import xla
from .. import common
from ..common import Ref
from .tiling import CHUNK

_STRIP = 8 * CHUNK
_STAGES = 3


class _Operands(NamedTuple):
    """Shared memory holds a block's share of each, and of the first two in stages."""

    wide: Ref  # (rows, columns)
    left: Ref  # (rank, rows)
    right: Ref  # (rank, columns)


class _Sums(NamedTuple):
    along_rows: Ref  # (strips, rows, rank)
    down_columns: Ref  # (parts, columns, rank)


def _kernel(inputs: _Operands, sums: _Sums, scratch: tuple[_Operands, Ref, Ref]) -> None:
    (shared, full, right_loaded), (strips, rows, rank) = scratch, sums.along_rows.shape
    part, strip = common.divide(lax.axis_index("block"), strips)
    parts, columns = sums.down_columns.shape[0], pl.ds(strip * _STRIP, _STRIP)
    steps = common.divide(rows // CHUNK - part + parts - 1, parts)[0]

    def rows_of(step: jax.Array) -> pl.Slice:
        return pl.ds((part + step * parts) * CHUNK, CHUNK)

    def fetch(step: jax.Array) -> None:
        @pl.when(step < steps)
        def _() -> None:
            slot, own = lax.rem(step, _STAGES), rows_of(step)
            loaded = full.at[slot]
            plgpu.copy_gmem_to_smem(inputs.wide.at[own, columns], shared.wide.at[slot], loaded)
            plgpu.copy_gmem_to_smem(inputs.left.at[:, own], shared.left.at[slot], loaded)

    def multiply(slot: jax.Array, totals: tuple[Ref, ...], of_rows: Ref) -> jax.Array:
        wide, left = shared.wide.at[slot], common.transposed(shared.left.at[slot])
        for i, total in enumerate(totals):
            plgpu.wgmma(total, common.transposed(wide.at[:, pl.ds(i * CHUNK, CHUNK)]), left)
        plgpu.wgmma(of_rows, wide, common.transposed(shared.right))
        return of_rows[...]

    def accumulate(*totals: Ref) -> None:
        @pl.loop(0, steps)
        def _(step: jax.Array) -> None:
            plgpu.barrier_wait(full.at[slot := lax.rem(step, _STAGES)])
            of_rows = pl.run_scoped(functools.partial(multiply, slot, totals), accumulator)
            plgpu.commit_smem()  # Every warp has read the stage.
            fetch(step + _STAGES)
            sums.along_rows[strip, rows_of(step)] = of_rows

        for i, total in enumerate(totals):
            sums.down_columns[part, pl.ds(columns.start + i * CHUNK, CHUNK)] = total[...]

    plgpu.copy_gmem_to_smem(inputs.right.at[:, columns], shared.right, right_loaded)
    pl.loop(0, _STAGES)(fetch)
    plgpu.barrier_wait(right_loaded)
    accumulator = plgpu.ACC((CHUNK, rank), jnp.float32)
    pl.run_scoped(accumulate, *[accumulator] * (_STRIP // CHUNK))


def _both_ways(wide: jax.Array, left: jax.Array, right: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`wide @ right.T` and `wide.T @ left.T`, for the shapes in `_Operands`."""
    (rows, columns), dtype = wide.shape, wide.dtype
    rank, strips = round_up(len(left), 8), -(-columns // _STRIP)
    parts = max(1, min(common.cores() // strips, rows // CHUNK))
    shapes = (_STAGES, CHUNK, _STRIP), (_STAGES, rank, CHUNK), (rank, _STRIP)
    along_rows, down_columns = common.launch(
        _kernel,
        "adapter_grads",
        inputs=_Operands(wide, pad_to(left, (rank, rows)), pad_to(right, (rank, columns))),
        out_type=_Sums(
            jax.ShapeDtypeStruct((strips, rows, rank), jnp.float32),
            jax.ShapeDtypeStruct((parts, strips * _STRIP, rank), jnp.float32),
        ),
        scratch=(
            _Operands(*(common.shared_tiles(shape, dtype) for shape in shapes)),
            plgpu.Barrier(num_arrivals=2, num_barriers=_STAGES),
            plgpu.Barrier(),
        ),
        grid=(parts * strips,),
        grid_names=("block",),
        num_threads=1,
        thread_name="warpgroup",
    )
    return (
        along_rows.sum(axis=0)[:, : len(left)].astype(dtype),
        down_columns.sum(axis=0)[:columns, : len(left)].astype(dtype),
    )


def gradients(
    x: jax.Array, a: jax.Array, b: jax.Array, cotangent: jax.Array, mode: Mode
) -> tuple[jax.Array, jax.Array]:
    if x.shape[1] > cotangent.shape[1]:  # The same problem, read from its other end.
        b_grad, a_grad = gradients(cotangent, b.T, a.T, x, mode)
        return a_grad.T, b_grad.T
    through_a = xla.dot(a, x, (((0,), (1,)), ((), ())), mode, x.dtype)  # (rank, rows)
    through_b, b_grad = _both_ways(cotangent, through_a, b)
    return xla.dot(x, through_b, (((0,), (0,)), ((), ())), mode, x.dtype), b_grad.T
