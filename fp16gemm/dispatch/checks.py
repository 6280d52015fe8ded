"""The sets of kernels that stand or fall together, and whether each can be trusted here.

Kernels rest on parts of JAX and XLA that change between releases. So where we have not tested a
set, it must first reproduce some known answers. One that fails is turned off, with a warning.
"""

import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple

from ..kernels import cuda, mosaic
from ..kernels.cuda import attention, fp8, gemm, norm
from ..kernels.mosaic import attention as hopper_attention
from ..kernels.mosaic import gemm as hopper_gemm
from ..kernels.vendor import cudnn
from ..precision import Mode
from ..runtime import measurements
from ..runtime.card import ADA, AMPERE, Card, card_of
from ..runtime.software import Software, software
from . import known_answers


class KernelSet(NamedTuple):
    """Kernels that reach the card in one way.

    Attributes:
        refusal: why they cannot run on a card.
        check: raises if they run wrongly on it.
        can_be_exported: whether JAX promises to keep the call that launches them.
    """

    refusal: Callable[[Card], str | None]
    check: Callable[[Card], None]
    can_be_exported: bool = False


def _check_hopper(card: Card) -> None:
    known_answers.check_linear(hopper_gemm.LINEAR.load())
    for length in 100, 200:  # Short rows have a backward kernel of their own.
        known_answers.check_attention(hopper_attention.ATTENTION.load(), Mode.TRUE_FP16, length)


def _check_mma(card: Card) -> None:
    known_answers.check_norm(norm.NORM.load())
    known_answers.check_attention(attention.ATTENTION.load(), Mode.TRUE_FP16, length=200)
    if card.capability >= AMPERE:
        known_answers.check_linear(gemm.LINEAR.load())


def _check_fp8(card: Card) -> None:
    on_wgmma, on_mma_sync = fp8.LINEARS
    known_answers.check_fp8((on_mma_sync if mosaic.refusal(card) else on_wgmma).kernels(True))


def _check_cudnn(card: Card) -> None:
    known_answers.check_attention(cudnn.ATTENTION.load(), Mode.BF16, length=128)


SETS = {
    "hopper": KernelSet(mosaic.refusal, _check_hopper, can_be_exported=True),
    "mma": KernelSet(cuda.refusal, _check_mma),
    # The other two's kernels for fp8. They ask more of the driver, and must not fail the rest.
    "fp8": KernelSet(lambda card: cuda.refusal(card, ADA), _check_fp8),
    "cudnn": KernelSet(lambda card: card.lacks(AMPERE), _check_cudnn),
}
# The compute capabilities, and the software with each, on which the whole test suite has passed.
TESTED = {
    ((9, 0), Software("0.11.2", "0.11.2", driver=13000, nvrtc=13000, cublas=130100, cudnn=91900)),
}


def run_check(name: str, card: Card) -> str | None:
    """What goes wrong in a set's known-answer check, or None if it passes."""
    try:
        measurements.run_aside(card, functools.partial(SETS[name].check, card))
    except Exception as error:  # A changed interface can fail in any way.
        cause = str(error).strip().partition("\n")[0][:300]
        return f"it failed its known-answer check ({type(error).__name__}: {cause})"
    return None


@functools.cache
def distrust(name: str, card: Card) -> str | None:
    """Why a set that should run on this card must not. Only a pass is kept on disk."""
    if card.device is None or (card_of(card.device).capability, software()) in TESTED:
        return None
    question = f"does {name} give the known answers"
    if measurements.recall(card, question) == "yes":
        return None
    if failure := run_check(name, card):
        message = f"the {name} kernels are off, and others run in their place: {failure}"
        warnings.warn(f"{message}. `fp16gemm doctor` shows what runs", RuntimeWarning, stacklevel=2)
    else:
        measurements.remember(card, question, "yes")
    return failure
