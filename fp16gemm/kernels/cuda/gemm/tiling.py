"""How a GEMM is cut into tiles. A rough model of the card makes a short list, to be timed."""

import math
from typing import NamedTuple

from ....numerics.shapes import Gemm
from ....precision import Mode


def tile_bytes(rows: int, columns: int) -> int:
    """The size of `Tile<rows, columns>` in `cuda/tiles.cuh`."""
    is_swizzled = columns >= 32 and columns.bit_count() == 1
    return 2 * rows * (columns if is_swizzled else columns + 8)


class Tiling(NamedTuple):
    """A block makes an `m` by `n` tile in steps of `k`, with `stages` steps in shared memory."""

    m: int
    n: int
    k: int
    stages: int
    warps_m: int
    warps_n: int

    @property
    def threads(self) -> int:
        return 32 * self.warps_m * self.warps_n

    def blocks(self, gemm: Gemm) -> int:
        return gemm.batch * -(-gemm.m // self.m) * -(-gemm.n // self.n)

    def shared_bytes(self, gemm: Gemm) -> int:
        left = tile_bytes(self.k, self.m) if gemm.a_transposed else tile_bytes(self.m, self.k)
        right = tile_bytes(self.n, self.k) if gemm.b_transposed else tile_bytes(self.k, self.n)
        return max(self.stages * (left + right), tile_bytes(self.m, self.n))


# Widths of 64 and its multiples load whole lines of the cache. The smaller tiles are for weight
# gradients, which have about as many tiles as a card has cores.
TILINGS = (
    Tiling(128, 256, 32, 4, 2, 4),
    Tiling(128, 128, 64, 3, 2, 2),
    Tiling(128, 192, 32, 4, 2, 4),
    Tiling(64, 128, 64, 4, 2, 2),
    Tiling(64, 64, 64, 4, 2, 2),
)
# An fp16 accumulator takes half the registers, so a warp can have twice the results.
NARROW_TILINGS = (Tiling(128, 256, 32, 4, 2, 2),)
# Beside fp32 totals it has room for half.
STAGED_TILINGS = (Tiling(128, 128, 64, 3, 2, 4), *TILINGS[-2:])
_TILINGS = {Mode.TRUE_FP16: (*NARROW_TILINGS, *TILINGS), Mode.FP16_STAGED: STAGED_TILINGS}
_TIMED = 3


def _cost(tiling: Tiling, gemm: Gemm, cores: int) -> float:
    """The busiest core's products, and the loads from L2 that all share. The two mostly overlap."""
    products = math.ceil(tiling.blocks(gemm) / cores) * tiling.m * tiling.n
    loads = 64 * (tiling.m + tiling.n) * tiling.blocks(gemm) / cores
    return max(products, loads) + 0.3 * min(products, loads)


def short_list(gemm: Gemm, mode: Mode, cores: int) -> list[Tiling]:
    """The tilings that are worth timing, the most promising first. All give the same bits."""
    tilings = _TILINGS.get(mode, TILINGS)
    return sorted(tilings, key=lambda tiling: _cost(tiling, gemm, cores))[:_TIMED]
