"""The kernel families, and whether each can be trusted on this card and this JAX.

Kernels rest on parts of JAX and XLA that change between releases. So where we have not tested a
family, it must first reproduce some known answers. One that fails is left out, with a warning.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax

from ..kernels import cuda, mosaic
from ..kernels.vendor import cudnn
from ..precision import Mode
from ..runtime import measurements
from ..runtime.card import Card, card_of
from . import known_answers


class Family(NamedTuple):
    """`refusal(card)` says why it cannot run, and `check(card)` raises if it runs wrongly."""

    refusal: Callable[[Card], str | None]
    check: Callable[[Card], None]


def _check_fp8(card: Card) -> None:
    from ..kernels.cuda.fp8 import fp8_dense, fp8_wgmma

    known_answers.check_fp8(fp8_dense.layers if mosaic.refusal(None, card) else fp8_wgmma.layers)


FAMILIES = {
    "hopper": Family(functools.partial(mosaic.refusal, None), mosaic.check),
    "mma": Family(functools.partial(cuda.refusal, None), cuda.check),
    # The other two's kernels for fp8. They ask more of the driver, and must not fail the rest.
    "fp8": Family(functools.partial(cuda.refusal, Mode.FP8), _check_fp8),
    "cudnn": Family(cudnn.refusal, cudnn.check),
}
# The compute capabilities and JAX versions on which the whole test suite has passed.
TESTED = {((9, 0), "0.11.2")}


def run_check(name: str, card: Card) -> str | None:
    """What goes wrong in a family's known-answer check, or None if it passes."""
    try:
        measurements.run_aside(card, functools.partial(FAMILIES[name].check, card))
    except Exception as error:  # A changed interface can fail in any way.
        cause = str(error).strip().partition("\n")[0][:300]
        return f"it failed its known-answer check ({type(error).__name__}: {cause})"
    return None


@functools.cache
def distrust(name: str, card: Card) -> str | None:
    """Why a family that should run on this card must not. Only a pass is kept on disk."""
    if card.device is None or (card_of(card.device).capability, jax.__version__) in TESTED:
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


def refusal(name: str, card: Card) -> str | None:
    """Why a family cannot or must not run on a card."""
    return FAMILIES[name].refusal(card) or distrust(name, card)
