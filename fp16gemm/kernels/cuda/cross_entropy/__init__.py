"""The softmax cross-entropy."""

from ...implementation import Implementation, any_value_of
from ...protocols import LossKernels
from ...specs import LossCall
from .. import EVERY_CARD, FLOATS
from . import cross_entropy

CROSS_ENTROPY = Implementation[LossCall, LossKernels](
    "mma",
    lambda: cross_entropy,
    {"dtype": FLOATS, **any_value_of("soft_cap", "sums_logits")},
    **EVERY_CARD,
)
