"""How attention is cut into tiles. The fields are those of `TileLoop` in `cuda/attention.cuh`."""

from __future__ import annotations

from typing import NamedTuple

from ...precision import Mode
from ..card import Card
from ..gemm import round_up
from . import AMPERE
from .gemm_tiling import tile_bytes


class Loop(NamedTuple):
    """One kind of block.

    Attributes:
        slabs: how many times 16 resident tokens a warp has. With 2, each fragment that it reads
            from shared memory feeds twice the products, but its results take twice the registers.
        step: the streamed tokens in a stage of shared memory.
        chunk: how many of those a warp scores at a time.
        held: how many of the resident operands stay in registers.
    """

    slabs: int
    step: int
    chunk: int
    held: int

    def rows(self, warps: int) -> int:
        return 16 * self.slabs * warps

    def shared_bytes(self, warps: int, dim: int, residents: int) -> int:
        width = round_up(dim, 16)
        stage = 2 * tile_bytes(self.step, width) + 16 * self.step
        return residents * tile_bytes(self.rows(warps), width) + 2 * stage

    def constants(self, prefix: str = "") -> dict[str, int]:
        return {prefix + name.upper(): value for name, value in self._asdict().items()}


class Forward(NamedTuple):
    warps: int
    queries: Loop
    blocks_per_core: int = 1


class Backward(NamedTuple):
    warps: int
    queries: Loop
    keys: Loop
    blocks_per_core: int = 1


def forward_tilings(dim: int, mode: Mode, card: Card) -> list[Forward]:
    """The tilings that are worth timing, the most promising first."""
    if card.capability < AMPERE:
        return [Forward(4, Loop(1, 32, 32, 1))]
    return [Forward(4, Loop(2, 64, 64, 0)), Forward(4, Loop(1, 64, 64, 1))]


def backward_tilings(dim: int, mode: Mode, card: Card) -> list[Backward]:
    if card.capability < AMPERE:
        return [Backward(4, Loop(1, 16, 16, 0), Loop(1, 16, 16, 0))]
    return [Backward(4, Loop(1, 32, 32, 0), Loop(1, 32, 32, 0))]
