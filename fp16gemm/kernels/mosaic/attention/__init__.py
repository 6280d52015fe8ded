"""Attention on `wgmma`."""

from ....precision import Mode
from ....runtime.card import Card
from ...implementation import Implementation, any_value_of
from ...protocols import AttentionKernels
from ...specs import ATTENTION_SIZES, AttentionCall
from .. import HOPPER


def _load() -> AttentionKernels:
    from . import attention

    return attention


def _refusal(call: AttentionCall, card: Card) -> str | None:
    shape = call.shape
    if shape.dtype != call.spec.forward.dtype:
        return f"it takes only {call.spec.forward.dtype} arrays"
    if (widest := max(shape.dim, shape.value_dim)) > 256:
        return f"it needs head sizes up to 256; got {widest}"
    return None


_SUPPORTS = {
    **dict.fromkeys(("forward", "backward"), (Mode.TRUE_FP16, Mode.FP16_ACC32, Mode.BF16)),
    **any_value_of(*ATTENTION_SIZES, "window", "rows_may_be_empty", "dropout_rate", "dropout"),
    **any_value_of("dtype", "mask", "query_ids", "key_ids", "bias", "row_bias", "soft_cap"),
}
ATTENTION = Implementation("hopper", _load, _SUPPORTS, _refusal, **HOPPER)
