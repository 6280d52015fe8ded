"""Rotary position embeddings."""

from ...implementation import Implementation, any_value_of
from ...protocols import RopeKernels
from ...specs import RopeCall
from .. import EVERY_CARD, FLOATS
from . import rope

ROPE = Implementation[RopeCall, RopeKernels](
    "mma",
    lambda: rope,
    {"dtype": FLOATS, **any_value_of("dim")},
    lambda call, card: "it needs a head size that is a multiple of 16" if call.dim % 16 else None,
    **EVERY_CARD,
)
