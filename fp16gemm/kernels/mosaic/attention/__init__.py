"""Attention on `wgmma`."""

from ....precision import Mode
from ....runtime.card import Card
from ...implementation import Implementation, any_value_of
from ...protocols import AttentionKernels
from ...specs import ATTENTION_SIZES, AttentionCall
from .. import HOPPER

_REPAYS_COPIES = 512  # Tokens.


def _load() -> AttentionKernels:
    from . import attention

    return attention


def _refusal(call: AttentionCall, card: Card) -> str | None:
    shape = call.shape
    if shape.dtype != call.spec.forward.dtype:
        return f"it takes only {call.spec.forward.dtype} arrays"
    if any(size % 8 or size > 256 for size in (shape.dim, shape.value_dim)):
        sizes = shape.dim, shape.value_dim
        return f"it needs head sizes that are multiples of 8, up to 256; got {sizes}"
    return None


def _refusal_unless_it_pays(call: AttentionCall, card: Card) -> str | None:
    shape = call.shape
    is_copied = shape.dim != shape.value_dim or shape.dim % 32
    if is_copied and (min(shape.queries, shape.keys) < _REPAYS_COPIES or shape.dim < 64):
        return "it would pad the heads, which pays only for long rows of wide heads"
    return _refusal(call, card)


_SUPPORTS = {
    **dict.fromkeys(("forward", "backward"), (Mode.TRUE_FP16, Mode.FP16_ACC32, Mode.BF16)),
    **any_value_of(*ATTENTION_SIZES, "window", "rows_may_be_empty", "dropout_rate", "dropout"),
    **any_value_of("dtype", "mask", "query_ids", "key_ids", "bias", "row_bias", "soft_cap"),
}
ATTENTION = Implementation("hopper", _load, _SUPPORTS, _refusal_unless_it_pays, **HOPPER)
# For calls that other kernels run faster, if those are not to be had.
PADDING_ATTENTION = Implementation("hopper", _load, _SUPPORTS, _refusal, **HOPPER)
