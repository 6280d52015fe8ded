"""The `family` fixture: one test runs on every implementation, and checks that it is what ran."""

import contextlib
import dataclasses

import jax
import pytest

from fp16gemm import Mode, explain, use_backend
from fp16gemm.runtime.card import default_card
from tests.support import oracle
from tests.support.cards import run_mma_on_cpu

REFERENCE = pytest.param("reference", marks=pytest.mark.cpu)
MMA_ON_CPU = pytest.param("mma-on-cpu", marks=[pytest.mark.cpu, pytest.mark.stands_in_for("mma")])
MMA = pytest.param("mma", marks=pytest.mark.mma)
HOPPER = pytest.param("hopper", marks=pytest.mark.hopper)


def on(*families):
    """Narrows a test to some of the families."""
    return pytest.mark.parametrize("family", families, indirect=True)


@dataclasses.dataclass
class Family:
    backend: str | None  # As `explain` names it.

    def need(self, *modes):
        """Skips the test if this card would run a substitute for a mode."""
        for mode in modes:
            if self.backend and (lack := default_card().lacks(Mode(mode).info.capability)):
                pytest.skip(f"no {mode}: {lack}")

    def assert_runs(self, function, *args):
        operations = explain(function, *args).operations
        assert {op.backend for op in operations} == {self.backend}, operations

    def run(self, function, *args):
        self.assert_runs(function, *args)
        return jax.jit(lambda *args: function(*args))(*args)

    def value_and_grads(self, function, *args):
        self.assert_runs(function, *args)
        return oracle.value_and_grads(function, *args)


@pytest.fixture(params=[REFERENCE, MMA_ON_CPU, MMA, HOPPER])
def family(request, monkeypatch):
    backend = None if request.param == "reference" else request.param.removesuffix("-on-cpu")
    with contextlib.ExitStack() as stack:
        if request.param in ("reference", "mma-on-cpu"):
            stack.enter_context(jax.default_device(jax.devices("cpu")[0]))
        if request.param == "mma-on-cpu":
            run_mma_on_cpu(monkeypatch)
        # Turing has no GEMM kernel, and nothing else that could take `mma`'s operations.
        if default_card().capability >= (8, 0):
            stack.enter_context(use_backend(backend))
        yield Family(backend)
