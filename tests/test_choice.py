import warnings

import jax
import numpy as np
import pytest

from fp16gemm import Mode, matmul, use_backend
from fp16gemm.backends import hopper
from fp16gemm.backends.card import H100, Card
from fp16gemm.backends.choice import Request, route


@pytest.mark.parametrize(
    "mode, card, backend",
    [
        (Mode.TRUE_FP16, Card("cuda", (8, 9)), "cublas"),
        (Mode.TRUE_FP16, Card("cuda", (5, 3)), "cublas"),
        (Mode.TRUE_FP16, Card("cpu"), "emulate"),
        (Mode.TF32, Card("cuda", (8, 0)), "xla"),
        (Mode.TF32, Card("cpu"), "emulate"),
        (Mode.FP32, Card("cpu"), "xla"),
    ],
)
def test_default_backend(mode, card, backend):
    assert route(mode, Request(), card)[:2] == (backend, mode)


def test_untested_jax_gets_cublas(monkeypatch):
    monkeypatch.setattr(hopper, "JAX_VERSIONS", (jax.__version_info__,))
    assert route(Mode.TRUE_FP16, Request(), H100).backend == "hopper"
    monkeypatch.setattr(hopper, "JAX_VERSIONS", ((0, 1, 0),))
    assert route(Mode.TRUE_FP16, Request(), H100).backend == "cublas"


@pytest.mark.parametrize(
    "mode, capability, substitute",
    [
        (Mode.TRUE_FP16, (5, 2), "fp16_acc32"),
        (Mode.TF32, (7, 5), "fp32"),
        (Mode.BF16, (7, 0), "fp32"),
    ],
)
def test_old_card_warns_once_or_raises(mode, capability, substitute):
    card = Card("cuda", capability)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [route(mode, Request(), card).mode for _ in range(2)] == [substitute] * 2
    assert len(caught) == 1
    assert f"running {substitute}" in str(caught[0].message)
    with pytest.raises(ValueError, match="FP16GEMM_STRICT"):
        route(mode, Request(strict=True), card)


def test_named_backend_runs_or_raises_despite_the_jit_cache():
    jitted, ones = jax.jit(lambda x: matmul(x, x, precision="true_fp16")), np.ones(3, np.float32)
    assert jitted(ones) == 3
    with use_backend("xla"), pytest.raises(ValueError, match="'xla' cannot run true_fp16"):
        jitted(ones)
    with pytest.raises(ValueError, match="did you mean 'cublas'"):
        use_backend("cubals")
