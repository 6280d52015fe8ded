"""The softmax cross-entropy."""

from ...implementation import Implementation
from ...protocols import LossKernels
from ...specs import LossCall
from .. import EVERY_CARD, FLOATS
from . import cross_entropy

CROSS_ENTROPY = Implementation[LossCall, LossKernels](
    "mma", lambda: cross_entropy, {"dtype": FLOATS}, **EVERY_CARD
)
