"""How a GEMM is cut into tiles, chosen by its shape."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from ...precision import Mode
from ..gemm import Gemm

STEP = 64  # Elements of K in one stage: 128 bytes, the widest swizzle.
CHUNK = 64  # The side of the squares in which a tile is stored.


@dataclasses.dataclass(frozen=True)
class Tiling:
    """One warpgroup accumulates an `m` by `n` tile.

    A block stacks the tiles of `stack` warpgroups, which then read the right operand once. With a
    stack of one it has two warpgroups that take turns, so that one's epilogue hides behind the
    other's products. With a `pair`, two blocks next to each other along that axis, "m" or "n",
    load their common operand once.
    """

    m: int
    n: int
    stack: int = 1
    pair: str = ""

    @property
    def take_turns(self) -> bool:
        return self.stack == 1

    @property
    def warpgroups(self) -> int:
        return max(self.stack, 2)

    @property
    def block_m(self) -> int:
        return self.m * self.stack

    @property
    def pair_size(self) -> int:
        return 2 if self.pair else 1

    @property
    def span(self) -> tuple[int, int]:
        """The rows and columns that a block, or a pair, covers at once."""
        return self.block_m * (1 + (self.pair == "m")), self.n * (1 + (self.pair == "n"))

    @property
    def chunks(self) -> list[tuple[int, int]]:
        return [(i, j) for j in range(0, self.n, CHUNK) for i in range(0, self.m, CHUNK)]

    def grid(self, gemm: Gemm) -> tuple[int, int]:
        return -(-gemm.m // self.span[0]), -(-gemm.n // self.span[1])

    def spans(self, gemm: Gemm) -> int:
        rows, columns = self.grid(gemm)
        return gemm.batch * rows * columns


_SMALL = (Tiling(64, 128, 2), Tiling(64, 64, 2), Tiling(64, 64))
_FP32_TILINGS = (Tiling(128, 192), Tiling(64, 192, 3), Tiling(64, 192, 2, "m"), *_SMALL)
# An fp16 accumulator takes half the registers, so its tiles can be larger.
_TILINGS = {Mode.TRUE_FP16: (Tiling(128, 256), *_FP32_TILINGS), Mode.FP16X3: _SMALL}


def _microseconds(tiling: Tiling, gemms: Sequence[Gemm], cores: int) -> float:
    """A model fitted to an H100: a step pays for its products and for its loads."""
    area, loaded = tiling.block_m * tiling.n, tiling.block_m + tiling.n
    products = max(gemm.k for gemm in gemms) // STEP * (1.65e-5 * area + 3.5e-4 * loaded)
    waves = -(-sum(map(tiling.spans, gemms)) // (cores // tiling.pair_size))
    exposed_epilogues = 2 if tiling.take_turns else waves
    return waves * products + exposed_epilogues * 5e-5 * area


def choose_tiling(gemms: Sequence[Gemm], mode: Mode, cores: int, widest: int = 256) -> Tiling:
    """The fastest tiling for these GEMMs to share in one launch."""
    rows, columns = min(gemm.m for gemm in gemms), min(widest, *(gemm.n for gemm in gemms))
    tilings = _TILINGS.get(mode, _FP32_TILINGS)
    fitting = [t for t in tilings if t.span[0] <= rows and t.span[1] <= columns]
    return min(fitting, key=lambda tiling: _microseconds(tiling, gemms, cores))


def faster_together(gemms: Sequence[Gemm], mode: Mode, cores: int) -> bool:
    """Whether the GEMMs all fit on the card at once, and gain from it."""

    def best(*gemms: Gemm) -> float:
        return _microseconds(choose_tiling(gemms, mode, cores), gemms, cores)

    tiling = choose_tiling(gemms, mode, cores)
    fits = sum(map(tiling.spans, gemms)) * tiling.pair_size <= cores
    return fits and best(*gemms) < sum(map(best, gemms))
