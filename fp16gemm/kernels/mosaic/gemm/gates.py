"""A gated activation, `activation(gate) * value`, and its gradients, as the GEMM's epilogues.

`both` is the product that feeds it, (1, rows, 2 · inner): all gates, and then all values.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from ....numerics.shapes import Gemm
from ...specs import Activation
from .. import common
from ..common import Allocation, Ref
from .activations import VALUE_AND_SLOPE
from .epilogues import Epilogue, OutputTile, chunk_of
from .tiling import CHUNK, Tiling


def interleave(kernel: jax.Array) -> jax.Array:
    """Puts each chunk of a kernel's gates beside its values, so that one tile gets both."""
    return kernel.reshape(len(kernel), 2, -1, CHUNK).swapaxes(1, 2).reshape(kernel.shape)


def _gate_and_value(
    tile: OutputTile, both: Ref, row: jax.Array, column: jax.Array
) -> tuple[Ref, Ref]:
    """A chunk's two squares in `both`. One past the last gate must not land among the values."""
    inner = both.shape[-1] // 2
    gate_column = jnp.where(column < inner, column, 2 * inner + column)
    return tile.square(both, row, gate_column), tile.square(both, row, inner + column)


class Gate(Epilogue):
    """For a kernel from `interleave`, in tiles whose width is a multiple of 128.

    Its outputs are the hidden layer and, for a backward pass, `both`.
    """

    def __init__(self, dtype: DTypeLike, activation: Activation, keeps_both: bool) -> None:
        super().__init__(dtype)
        self.name = f"gemm_gated_{activation}"
        self.activation, self.keeps_both = activation, keeps_both

    def out_types(self, gemm: Gemm, tiling: Tiling) -> list[jax.ShapeDtypeStruct]:
        hidden = jax.ShapeDtypeStruct((1, gemm.m, gemm.n // 2), self.dtype)
        return [hidden, *super().out_types(gemm, tiling)] if self.keeps_both else [hidden]

    def finish(self, product: jax.Array, tile: OutputTile) -> None:
        for row, column in tile.tiling.chunks:
            if column % (2 * CHUNK):
                continue
            # Rounded first, so that the backward pass finds the same hidden layer from `both`.
            gate, value = (
                chunk_of(product, row, column + i).astype(self.dtype) for i in (0, CHUNK)
            )
            place = tile.row + row, common.divide(tile.column + column, 2)[0]
            if self.keeps_both:
                gate_place, value_place = _gate_and_value(tile, tile.outputs[1], *place)
                tile.store(gate, gate_place)
                tile.store(value, value_place)
            activated, _ = VALUE_AND_SLOPE[self.activation](gate.astype(jnp.float32))
            tile.store(activated * value.astype(jnp.float32), tile.square(tile.outputs[0], *place))


class GateGradient(Epilogue):
    """Takes the hidden layer's gradient to that of `both`, and makes the hidden layer again.

    `both` streams through a pair of chunks of shared memory for each warpgroup. A second pair would
    cost the operands a stage, which is slower.
    """

    shared_bytes = 2 * CHUNK**2 * 2

    def __init__(self, both: jax.Array, activation: Activation) -> None:
        super().__init__(both.dtype)
        self.name = f"gemm_gated_{activation}_grad"
        self.operand, self.activation = both, activation

    def out_types(self, gemm: Gemm, tiling: Tiling) -> list[jax.ShapeDtypeStruct]:
        both_grad = jax.ShapeDtypeStruct((1, gemm.m, 2 * gemm.n), self.dtype)
        return [*super().out_types(gemm, tiling), both_grad]

    def scratch(self, tiling: Tiling) -> Sequence[Allocation]:
        pairs = common.shared_tiles((tiling.warpgroups, 2, CHUNK, CHUNK), self.dtype)
        return pairs, plgpu.Barrier(num_arrivals=2, num_barriers=tiling.warpgroups)

    def _fetch(self, tile: OutputTile, index: int) -> None:
        if index < len(tile.tiling.chunks):
            row, column = tile.tiling.chunks[index]
            pair, loaded = (ref.at[tile.warpgroup] for ref in tile.scratch)
            sources = _gate_and_value(tile, tile.operand, tile.row + row, tile.column + column)
            for i, source in enumerate(sources):
                plgpu.copy_gmem_to_smem(source, pair.at[i], loaded)

    def prefetch(self, tile: OutputTile) -> None:
        self._fetch(tile, 0)

    def finish(self, product: jax.Array, tile: OutputTile) -> None:
        hidden, both_grad = tile.outputs
        pair, loaded = (ref.at[tile.warpgroup] for ref in tile.scratch)
        product = lax.optimization_barrier(product.astype(self.dtype))  # It frees registers.
        for index, (row, column) in enumerate(tile.tiling.chunks):
            plgpu.barrier_wait(loaded)
            narrow = lax.optimization_barrier(
                [plgpu.load(pair.at[i], layout=common.TILE) for i in (0, 1)]
            )
            plgpu.commit_smem()  # Every thread has read the pair.
            self._fetch(tile, index + 1)
            gate, value = (x.astype(jnp.float32) for x in narrow)
            activated, slope = VALUE_AND_SLOPE[self.activation](gate)
            cotangent = chunk_of(product, row, column).astype(jnp.float32)
            # All three are rounded at once, since their fp32 factors would not stay in registers.
            results = activated * value, cotangent * value * slope, cotangent * activated
            rounded = [result.astype(self.dtype) for result in results]
            of_both = _gate_and_value(tile, both_grad, tile.row + row, tile.column + column)
            places = tile.chunk(hidden, row, column), *of_both
            for result, place in zip(rounded, places, strict=True):
                tile.store(result, place)
