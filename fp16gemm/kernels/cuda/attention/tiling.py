"""How attention is cut into tiles. The fields are those of `TileLoop` in `cuda/attention.cuh`."""

from typing import NamedTuple

from ....numerics.shapes import round_up
from ....precision import Mode
from ....runtime.card import AMPERE, Card
from ...specs import AttentionShape, AttentionSpec, Masks
from ..gemm.tiling import tile_bytes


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

    def shared_bytes(self, warps: int, shape: AttentionShape, masks: Masks, residents: int) -> int:
        width, fields = round_up(max(shape.dim, shape.value_dim), 16), 6 if masks.has_bias else 4
        stage = 2 * tile_bytes(self.step, width) + 4 * fields * self.step
        return residents * tile_bytes(self.rows(warps), width) + 2 * stage

    def constants(self, prefix: str = "") -> dict[str, int]:
        return {prefix + name.upper(): value for name, value in self._asdict().items()}


class Forward(NamedTuple):
    warps: int
    queries: Loop


class Backward(NamedTuple):
    warps: int
    queries: Loop
    keys: Loop


class Tilings(NamedTuple):
    """The tilings that are worth timing, best first on an H100. None spills a register.

    A second one has one slab to a warp and more warps, which suits short rows, and cards whose
    tensor cores are slower than their shared memory.
    """

    forward: tuple[Forward, ...]
    backward: tuple[Backward, ...]


_THIN_FORWARD = Forward(4, Loop(1, 64, 64, 1))
_THIN_BACKWARD = Backward(4, Loop(1, 64, 32, 2), Loop(1, 64, 32, 2))
# By the widest head that they take, and whether all accumulators are fp16.
_TILINGS = {
    (64, True): Tilings(
        (Forward(4, Loop(2, 64, 64, 0)), _THIN_FORWARD),
        (Backward(4, Loop(2, 64, 32, 2), Loop(2, 64, 32, 2)), _THIN_BACKWARD),
    ),
    (64, False): Tilings(
        (Forward(4, Loop(2, 64, 64, 0)), _THIN_FORWARD),
        (Backward(4, Loop(2, 64, 32, 0), Loop(2, 64, 16, 0)), _THIN_BACKWARD),
    ),
    (128, True): Tilings(
        (Forward(4, Loop(2, 64, 64, 0)), _THIN_FORWARD),
        (
            Backward(4, Loop(2, 32, 32, 0), Loop(2, 32, 32, 0)),
            Backward(8, Loop(1, 32, 32, 1), Loop(1, 32, 32, 1)),
        ),
    ),
    (128, False): Tilings(
        (Forward(4, Loop(2, 32, 32, 0)), _THIN_FORWARD),
        (
            Backward(4, Loop(2, 32, 32, 0), Loop(1, 32, 32, 1)),
            Backward(8, Loop(1, 32, 32, 1), Loop(1, 32, 32, 0)),
        ),
    ),
}
_WIDE_TILINGS = Tilings(
    (Forward(4, Loop(1, 32, 32, 0)),), (Backward(4, Loop(1, 16, 16, 0), Loop(1, 16, 16, 0)),)
)
# Turing has 64 KB of shared memory for a whole core.
_TURING_TILINGS = {
    64: Tilings(
        (Forward(8, Loop(1, 64, 64, 1)),), (Backward(8, Loop(1, 32, 32, 2), Loop(1, 32, 32, 2)),)
    ),
    128: Tilings(
        (Forward(4, Loop(1, 32, 32, 1)),), (Backward(4, Loop(1, 16, 16, 1), Loop(1, 16, 16, 0)),)
    ),
}
_LONGEST_SHORT_ROW = 128


def tilings(spec: AttentionSpec, shape: AttentionShape, masks: Masks, card: Card) -> Tilings:
    """The most promising come first."""
    if (widest := max(shape.dim, shape.value_dim)) > 128:
        return _WIDE_TILINGS
    width = 64 if widest <= 64 else 128
    if card.capability < AMPERE:
        return _TURING_TILINGS[width]
    is_narrow = spec.forward == spec.backward == Mode.TRUE_FP16
    forward, backward = _TILINGS[width, is_narrow]
    if masks.has_bias or spec.soft_cap:  # These need the registers.
        return Tilings(forward[1:], backward[1:])
    # And so do a mask's bits and dropout's seeds, beside fp32 gradients.
    if not is_narrow and (masks.mask is not None or masks.dropout is not None):
        backward = backward[1:]
    if shape.queries <= _LONGEST_SHORT_ROW:
        return Tilings(forward[::-1], backward[::-1])
    return Tilings(forward, backward)
