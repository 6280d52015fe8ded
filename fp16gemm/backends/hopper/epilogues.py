"""GEMMs that add a bias, apply GELU, or apply its gradient, before the tile leaves registers."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ...precision import Mode
from ..gemm import Gemm, pad_to, round_up
from . import mosaic
from .gemm_kernel import Epilogue, Job, Place, Store, chunk_of, multiply
from .tiling import CHUNK, Tiling

# A minimax fit of log2 P(Z > a) for a standard normal Z, highest power first. The exact GELU
# and its slope follow from it within 1e-6, in a third of the instructions of `erf`.
_LOG2_TAIL = (-5.05114788e-4, 7.31051276e-3, -5.23976625e-2, -0.459371627, -1.15106601, -1.0)


def gelu_and_slope(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    distance, exponent = jnp.abs(x), _LOG2_TAIL[0]
    for coefficient in _LOG2_TAIL[1:]:
        exponent = distance * exponent + coefficient  # type: ignore[assignment]
    tail = jnp.exp2(exponent)
    share = jnp.where(x > 0, 1 - tail, tail)
    density = jnp.exp2(x * x * (-0.5 / math.log(2)) - 0.5 * math.log2(2 * math.pi))
    return x * share, x * density + share


class _Bias(Epilogue):
    name = "gemm_bias"
    shared_bytes = 1024

    def __init__(self, dtype: Any, bias: jax.Array) -> None:
        super().__init__(dtype)
        self.operand = bias.astype(jnp.float32)

    def scratch(self, tiling: Tiling) -> Any:
        groups = tiling.warpgroups
        return plgpu.SMEM((groups, tiling.n), jnp.float32), plgpu.Barrier(num_barriers=groups)

    def prefetch(self, place: Place, operand: Any, scratch: Any) -> None:
        buffer, barrier = (ref.at[place.warpgroup] for ref in scratch)
        plgpu.copy_gmem_to_smem(operand.at[pl.ds(place.column, place.tiling.n)], buffer, barrier)

    def results(self, chunk: jax.Array) -> tuple[jax.Array, ...]:
        return (chunk,)

    def finish(
        self, tile: jax.Array, place: Place, operand: Any, outputs: Any, scratch: Any, store: Store
    ) -> None:
        buffer, barrier = (ref.at[place.warpgroup] for ref in scratch)
        plgpu.barrier_wait(barrier)
        for row, column in place.tiling.chunks:
            bias = mosaic.load(buffer.at[pl.ds(column, CHUNK)], mosaic.PER_COLUMN)
            chunk = chunk_of(tile, row, column).astype(jnp.float32)
            results = self.results(chunk + mosaic.spread(bias, 1, chunk.shape))
            for result, output in zip(results, outputs, strict=True):
                store(result, place.chunk(output, row, column))


class _BiasGelu(_Bias):
    name = "gemm_bias_gelu"

    def out_types(self, gemm: Gemm, tiling: Tiling) -> list[jax.ShapeDtypeStruct]:
        return 2 * super().out_types(gemm, tiling)

    def results(self, chunk: jax.Array) -> tuple[jax.Array, ...]:
        return gelu_and_slope(chunk)


class _GeluGrad(Epilogue):
    """Multiplies by GELU's slope, and sums each tile's columns for the bias's gradient."""

    name = "gemm_gelu_grad"
    shared_bytes = 2 * CHUNK**2 * 2
    widest = 192  # Beside its buffers, a wider tile leaves too few stages.

    def __init__(self, slope: jax.Array) -> None:
        super().__init__(slope.dtype)
        self.operand = slope

    def out_types(self, gemm: Gemm, tiling: Tiling) -> list[jax.ShapeDtypeStruct]:
        rows, columns = map(round_up, (gemm.m, gemm.n), tiling.span)
        sums = jax.ShapeDtypeStruct((rows // tiling.m, columns), jnp.float32)
        return [*super().out_types(gemm, tiling), sums]

    def scratch(self, tiling: Tiling) -> Any:
        slots = 2 * tiling.warpgroups
        return mosaic.shared_tiles((slots, CHUNK, CHUNK), self.dtype), plgpu.Barrier(
            num_barriers=slots
        )

    def _slot(self, place: Place, scratch: Any, index: int) -> tuple[Any, Any]:
        slot = 2 * place.warpgroup + index % 2
        return scratch[0].at[slot], scratch[1].at[slot]

    def _fetch(self, place: Place, slope: Any, scratch: Any, index: int) -> None:
        if index < len(place.tiling.chunks):
            source = place.chunk(slope, *place.tiling.chunks[index])
            plgpu.copy_gmem_to_smem(source, *self._slot(place, scratch, index))

    def prefetch(self, place: Place, operand: Any, scratch: Any) -> None:
        self._fetch(place, operand, scratch, 0)
        self._fetch(place, operand, scratch, 1)

    def finish(
        self, tile: jax.Array, place: Place, operand: Any, outputs: Any, scratch: Any, store: Store
    ) -> None:
        sums: dict[int, Any] = {}
        for index, (row, column) in enumerate(place.tiling.chunks):
            buffer, barrier = self._slot(place, scratch, index)
            plgpu.barrier_wait(barrier)
            slope = plgpu.load(buffer, layout=mosaic.TILE).astype(jnp.float32)
            chunk = chunk_of(tile, row, column).astype(jnp.float32) * slope
            stored = store(chunk, place.chunk(outputs[0], row, column))
            # `store` is a barrier, so every thread has read the buffer.
            self._fetch(place, operand, scratch, index + 2)
            own = mosaic.column_sums(stored)
            sums[column] = sums[column] + own if row else own
        # These go last, because the fence in `store` would wait for them.
        tile_row = mosaic.divide(place.row, place.tiling.m)[0]
        for column, total in sums.items():
            outputs[1][tile_row, pl.ds(place.column + column, CHUNK)] = total


def _run(
    x: jax.Array, kernel: jax.Array, transposed: bool, mode: Mode, epilogue: Epilogue
) -> list[jax.Array]:
    rows, columns = round_up(x.shape[0], CHUNK), kernel.shape[0 if transposed else 1]
    gemm = Gemm(1, rows, columns, x.shape[1], b_transposed=transposed)
    return multiply([Job([pad_to(x[None], gemm.a_shape)], [kernel[None]], gemm, mode)], epilogue)[0]


def matmul_bias(x: jax.Array, kernel: jax.Array, bias: jax.Array, mode: Mode) -> jax.Array:
    return _run(x, kernel, False, mode, _Bias(x.dtype, bias))[0][0, : len(x)]


def matmul_bias_gelu(
    x: jax.Array, kernel: jax.Array, bias: jax.Array, mode: Mode
) -> tuple[jax.Array, jax.Array]:
    """GELU of `x @ kernel + bias`, and its slope there."""
    value, slope = _run(x, kernel, False, mode, _BiasGelu(x.dtype, bias))
    return value[0, : len(x)], slope[0, : len(x)]


def matmul_gelu_grad(
    cotangent: jax.Array, kernel: jax.Array, slope: jax.Array, mode: Mode
) -> tuple[jax.Array, jax.Array]:
    """`(cotangent @ kernel.T) * slope`, and the sum of its rows."""
    rows, columns = slope.shape
    epilogue = _GeluGrad(pad_to(slope[None], (1, round_up(rows, CHUNK), columns)))
    gradient, sums = _run(cotangent, kernel, True, mode, epilogue)
    return gradient[0, :rows], sums[:, :columns].sum(axis=0)
