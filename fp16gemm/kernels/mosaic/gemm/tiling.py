"""How a GEMM is cut into tiles, chosen by its shape."""

import dataclasses
from collections.abc import Sequence

from ....numerics.shapes import Gemm
from ....precision import Mode

STEP = 64  # Elements of K in one stage: 128 bytes, the widest swizzle.
CHUNK = 64  # The side of the squares in which a tile is stored.
_SHORTEST_PART = 1024  # Of a K that is cut.
_MANY_ROWS = 2048  # From here on, a tile that overhangs the last of them wastes little.


@dataclasses.dataclass(frozen=True)
class Tiling:
    """One warpgroup accumulates an `m` by `n` tile.

    A block stacks the tiles of `stack` warpgroups, which then read the right operand once. With a
    stack of one it has two warpgroups that take turns, so that one's epilogue hides behind the
    other's products. If `paired`, two blocks one above the other form a cluster, and one
    multicast load gives the right operand to both. `in_strips`, each warpgroup's part of a
    transposed left operand is loaded by itself, so that it may end anywhere. Then `m` is `CHUNK`.
    """

    m: int
    n: int
    stack: int = 1
    paired: bool = False
    in_strips: bool = False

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
        return 2 if self.paired else 1

    @property
    def span(self) -> tuple[int, int]:
        """The rows and columns that a block, or a pair, covers at once."""
        return self.block_m * self.pair_size, self.n

    @property
    def chunks(self) -> list[tuple[int, int]]:
        """The first row and column of each square of a tile, column by column."""
        return [(i, j) for j in range(0, self.n, CHUNK) for i in range(0, self.m, CHUNK)]

    def grid(self, gemm: Gemm) -> tuple[int, int]:
        """How many spans cover one matrix of the output, down and across."""
        return -(-gemm.m // self.span[0]), -(-gemm.n // self.span[1])

    def spans(self, gemm: Gemm) -> int:
        rows, columns = self.grid(gemm)
        return gemm.batch * rows * columns


_SMALL = (Tiling(64, 128, stack=2), Tiling(64, 64, stack=2), Tiling(64, 64))
_WIDE = Tiling(64, 256, stack=2)
_LARGE = (Tiling(128, 192), Tiling(64, 192, stack=3), Tiling(64, 192, stack=2, paired=True))


def tilings(mode: Mode) -> tuple[Tiling, ...]:
    """The tilings whose accumulators fit in a thread's registers."""
    if mode == Mode.FP16X3:  # It holds three fp32 tiles at once.
        return _SMALL
    if mode == Mode.FP16_STAGED:  # It holds an fp16 tile beside an fp32 one.
        return (_WIDE, _LARGE[-1], *_SMALL)
    if mode == Mode.TRUE_FP16:  # An fp16 accumulator takes half the registers.
        return (Tiling(128, 256), *_LARGE, *_SMALL)
    # A pair is no faster by the model, but it loads less, and the card is at its power limit.
    return (*_LARGE, dataclasses.replace(_WIDE, paired=True), _WIDE, *_SMALL)


def gate_tiling(mode: Mode, rows: int) -> Tiling:
    """The fastest on an H200. Warpgroups that take turns hide the epilogue."""
    if mode == Mode.FP16_STAGED:
        return _WIDE
    if mode == Mode.TRUE_FP16:
        return Tiling(128, 256)
    return Tiling(192, 128) if rows >= _MANY_ROWS else Tiling(128, 128)


def gate_gradient_tiling(mode: Mode) -> Tiling:
    """A larger tile spills."""
    return Tiling(64, 128, stack=2) if mode == Mode.FP16_STAGED else Tiling(128, 128)


def _microseconds(tiling: Tiling, gemms: Sequence[Gemm], cores: int) -> float:
    """A model fitted to an H100: a step pays for its products and for its loads."""
    area, loaded = tiling.block_m * tiling.n, tiling.block_m + tiling.n
    step = max(1.65e-5 * area + 3.5e-4 * loaded, 1.3e-3 * loaded)  # Small tiles wait for L2.
    products = max(gemm.k for gemm in gemms) // STEP * step
    waves = -(-sum(map(tiling.spans, gemms)) // (cores // tiling.pair_size))
    exposed_epilogues = 2 if tiling.take_turns else waves
    return waves * products + exposed_epilogues * 5e-5 * area


def choose_tiling(gemms: Sequence[Gemm], mode: Mode, cores: int, widest: int = 256) -> Tiling:
    """The fastest tiling for these GEMMs to share in one launch."""
    rows, columns = min(gemm.m for gemm in gemms), min(widest, *(gemm.n for gemm in gemms))
    fitting = [t for t in tilings(mode) if t.span[0] <= rows and t.span[1] <= columns]
    if any(gemm.a_transposed and gemm.m % CHUNK for gemm in gemms):
        fitting = [dataclasses.replace(t, in_strips=True) for t in fitting if t.m == CHUNK]
    return min(fitting, key=lambda tiling: _microseconds(tiling, gemms, cores))


def _best(gemms: Sequence[Gemm], mode: Mode, cores: int) -> float:
    return _microseconds(choose_tiling(gemms, mode, cores), gemms, cores)


def faster_together(gemms: Sequence[Gemm], mode: Mode, cores: int) -> bool:
    """Whether the GEMMs all fit on the card at once, and gain from it."""
    tiling = choose_tiling(gemms, mode, cores)
    fits = sum(map(tiling.spans, gemms)) * tiling.pair_size <= cores
    return fits and _best(gemms, mode, cores) < sum(_best([gemm], mode, cores) for gemm in gemms)


def in_parts(gemm: Gemm, parts: int) -> Gemm:
    """One GEMM as a batch of them, each with a part of K."""
    return dataclasses.replace(gemm, batch=parts, k=gemm.k // parts)


def choose_parts(gemm: Gemm, mode: Mode, cores: int) -> int:
    """Into how many parts to cut K, where the output has too few tiles to fill the card.

    The parts are added in fp32. So they are only for modes whose accumulator is fp32 throughout.
    """
    if mode not in (Mode.BF16, Mode.FP16_ACC32):
        return 1

    def microseconds(parts: int) -> float:
        adding = 3 + 2e-6 * parts * gemm.m * gemm.n if parts > 1 else 0  # One more kernel.
        return _best([in_parts(gemm, parts)], mode, cores) + adding

    even = (n for n in range(2, gemm.k // _SHORTEST_PART + 1) if gemm.k % (8 * n) == 0)
    return min((1, *even), key=microseconds)
