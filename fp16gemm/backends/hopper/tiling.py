"""How a GEMM is cut into tiles, chosen by its shape."""

from __future__ import annotations

import dataclasses

from ...precision import Mode
from ..gemm import Gemm

STEP = 64  # Elements of K in one stage: 128 bytes, the widest swizzle.
CHUNK = 64  # The side of the squares in which a tile is stored.


@dataclasses.dataclass(frozen=True)
class Tiling:
    """One warpgroup accumulates an `m` by `n` tile.

    With `take_turns`, the two warpgroups of a block work on tiles of their own, so that one's
    epilogue hides behind the other's products. Otherwise they share a tile of `2·m` rows, which
    reads less. With a `pair`, two blocks next to each other along that axis load their common
    operand once.
    """

    m: int
    n: int
    take_turns: bool = True
    pair: str = ""
    band: int = 16

    @property
    def block_m(self) -> int:
        return self.m if self.take_turns else 2 * self.m

    @property
    def span(self) -> tuple[int, int]:
        """The rows and columns that a block, or a pair, covers at once."""
        return self.block_m * (1 + (self.pair == "m")), self.n * (1 + (self.pair == "n"))

    @property
    def chunks(self) -> list[tuple[int, int]]:
        return [(i, j) for j in range(0, self.n, CHUNK) for i in range(0, self.m, CHUNK)]

    def grid(self, gemm: Gemm) -> tuple[int, int]:
        return -(-gemm.m // self.span[0]), -(-gemm.n // self.span[1])


def choose_tiling(gemm: Gemm, mode: Mode, epilogue: str, cores: int) -> Tiling:
    big = (
        Tiling(64, 128, False, "m")
        if mode == Mode.FP16X3
        else Tiling(
            128, 256 if mode == Mode.TRUE_FP16 and gemm.n > 768 and gemm.m > 3072 else 128, pair="m"
        )
    )
    for tiling in (big, Tiling(64, 128), Tiling(64, 64)):
        if tiling.span[0] <= gemm.m and tiling.span[1] <= gemm.n:
            break
    return tiling
