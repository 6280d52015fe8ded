"""LayerNorm and RMSNorm."""

from ....runtime.card import Card
from ...implementation import Implementation, any_value_of
from ...protocols import NormKernels
from ...specs import NormCall
from .. import EVERY_CARD, FLOATS
from . import norm

WIDEST = 8192


def _refusal(call: NormCall, card: Card) -> str | None:
    if (width := call.inputs.x.shape[1]) > WIDEST:
        return f"it takes rows of at most {WIDEST}; got {width}"
    if any(x is not None and x.dtype not in FLOATS for x in call.inputs):
        return "it takes only float16, bfloat16 and float32"
    return None


_SUPPORTS = {
    **any_value_of("x", "residual", "input_bias", "scale", "bias"),
    **any_value_of("epsilon", "dropout_rate", "returns_sum"),
    "kind": ("layer", "rms"),
    "dtype": FLOATS,
}
NORM = Implementation[NormCall, NormKernels]("mma", lambda: norm, _SUPPORTS, _refusal, **EVERY_CARD)
