"""Attention on `mma.sync`."""

from ....precision import Mode
from ....runtime.card import AMPERE, Card
from ...implementation import Implementation, any_value_of
from ...protocols import AttentionKernels
from ...specs import ATTENTION_SIZES, AttentionCall
from .. import FLOATS, MMA
from . import attention

WIDEST_HEAD = 128


def _refusal(call: AttentionCall, card: Card) -> str | None:
    shape = call.shape
    if call.spec.forward == Mode.BF16 and (lack := card.lacks(AMPERE)):
        return f"in bf16 {lack}"
    if shape.dim != shape.value_dim or shape.dim % 8 or shape.dim > WIDEST_HEAD:
        sizes = f"{shape.dim} and {shape.value_dim}"
        return f"it needs one head size, a multiple of 8 up to {WIDEST_HEAD}; got {sizes}"
    return None


_SUPPORTS = {
    **dict.fromkeys(("forward", "backward"), (Mode.TRUE_FP16, Mode.FP16_ACC32, Mode.BF16)),
    **any_value_of(*ATTENTION_SIZES, "window", "rows_may_be_empty", "dropout_rate", "dropout"),
    **any_value_of("mask", "query_ids", "key_ids"),
    "dtype": FLOATS,
}
ATTENTION = Implementation[AttentionCall, AttentionKernels](
    "mma", lambda: attention, _SUPPORTS, _refusal, **MMA
)
