"""Cards that are not here, for tests of what would be chosen and lowered for them."""

import jax
import pytest

from fp16gemm.backends import card as card_module
from fp16gemm.backends import cuda_libraries, families
from fp16gemm.backends.card import H100, Card

T4, RTX_4090 = Card("cuda", (7, 5), 40), Card("cuda", (8, 9), 128)
needs_hopper_jax = pytest.mark.skipif(
    (_reason := families.FAMILIES["hopper"].refusal(H100)) is not None, reason=f"hopper: {_reason}"
)
needs_nvrtc = pytest.mark.skipif(cuda_libraries.load("nvrtc") is None, reason="needs NVRTC")


@pytest.fixture
def pretend(monkeypatch):
    """`pretend(card)` makes every device pass for that card. Trace and lower then; do not run."""

    def pretend(card):
        monkeypatch.delenv("FP16GEMM_CAPABILITY", raising=False)
        monkeypatch.setattr(card_module, "card_of", lambda device: card)

    return pretend


def for_cuda(function, *args):
    """The StableHLO of a call, as text."""
    return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
