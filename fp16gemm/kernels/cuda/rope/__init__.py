"""Rotary position embeddings, and QK-norm."""

from ....runtime.card import Card
from ...implementation import Implementation, any_value_of
from ...protocols import RopeKernels
from ...specs import RopeCall
from .. import EVERY_CARD, FLOATS
from . import rope


def _refusal(call: RopeCall, card: Card) -> str | None:
    if call.spec.dim % 16:
        return "it needs a head size that is a multiple of 16"
    if call.rotated % 16:
        return "it needs a multiple of 8 frequencies"
    if call.has_norm and call.spec.dim > 512:
        return "its norm needs a head size of at most 512"
    return None


_OPTIONS = any_value_of(
    "dim", "epsilon", "query_heads", "turned_heads", "interleaved", "rotated", "has_norm"
)
ROPE = Implementation[RopeCall, RopeKernels](
    "mma", lambda: rope, {"dtype": FLOATS, **_OPTIONS}, _refusal, **EVERY_CARD
)
