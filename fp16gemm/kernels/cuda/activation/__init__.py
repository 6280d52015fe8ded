"""Activations, gates and their gradients, alone and as a GEMM's epilogue."""

from ...implementation import Implementation, any_value_of
from ...protocols import ActivationKernels
from ...specs import ActivationCall
from .. import ACTIVATIONS, EVERY_CARD, FLOATS
from . import pointwise

ACTIVATION = Implementation[ActivationCall, ActivationKernels](
    "mma",
    lambda: pointwise,
    {"activation": ACTIVATIONS, "dtype": FLOATS[:2], **any_value_of("rows", "width")},
    lambda call, card: "it needs a width that is a multiple of 8" if call.width % 8 else None,
    **EVERY_CARD,
)
