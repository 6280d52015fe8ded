"""Cards that are not here, for tests of what would be chosen and lowered for them."""

import jax
import pytest

from fp16gemm.backends import card as card_module
from fp16gemm.backends import cuda_libraries, families
from fp16gemm.backends.card import H100, Card
from fp16gemm.backends.mma import launch
from tests import cuda_on_cpu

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


def run_mma_on_cpu(monkeypatch, card=RTX_4090):
    """Makes the CPU pass for a card, on which the `mma` kernels really run."""
    if cuda_on_cpu.COMPILER is None:
        pytest.skip("needs g++")
    monkeypatch.delenv("FP16GEMM_CAPABILITY", raising=False)
    monkeypatch.setattr(card_module, "card_of", lambda device: card)
    monkeypatch.setattr(cuda_libraries, "load", lambda name: name)
    monkeypatch.setattr(launch, "call", cuda_on_cpu.call)
