"""Attention on `mma.sync`."""

from ....precision import Mode
from ....runtime.card import AMPERE, Card
from ...implementation import Implementation, any_value_of
from ...protocols import AttentionKernels
from ...specs import ATTENTION_SIZES, AttentionCall
from .. import EVERY_CARD, FLOATS, MMA
from . import attention, decoding


def _refusal(call: AttentionCall, card: Card) -> str | None:
    sizes = call.shape.dim, call.shape.value_dim
    if call.spec.forward == Mode.BF16 and (lack := card.lacks(AMPERE)):
        return f"in bf16 {lack}"
    widest = 128 if card.lacks(AMPERE) else 256  # Turing has too little shared memory for more.
    if any(size % 8 or size > widest for size in sizes):
        return f"it needs head sizes that are multiples of 8, up to {widest}; got {sizes}"
    return None


_SUPPORTS = {
    **dict.fromkeys(("forward", "backward"), (Mode.TRUE_FP16, Mode.FP16_ACC32, Mode.BF16)),
    **any_value_of(*ATTENTION_SIZES, "window", "rows_may_be_empty", "dropout_rate", "dropout"),
    **any_value_of("mask", "query_ids", "key_ids", "bias", "row_bias", "soft_cap"),
    "dtype": FLOATS,
}
ATTENTION = Implementation[AttentionCall, AttentionKernels](
    "mma", lambda: attention, _SUPPORTS, _refusal, **MMA
)
DECODING = Implementation[AttentionCall, AttentionKernels](
    "mma",
    lambda: decoding,
    {name: values for name, values in _SUPPORTS.items() if not name.startswith("dropout")},
    _refusal,
    **EVERY_CARD,
)
