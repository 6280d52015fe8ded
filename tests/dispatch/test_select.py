import types
import warnings

import jax
import numpy as np
import pytest

from fp16gemm import Mode, explain, matmul, use_backend
from fp16gemm.dispatch.products import select_product
from fp16gemm.dispatch.request import Request
from fp16gemm.kernels import mosaic
from fp16gemm.runtime import card as card_module
from fp16gemm.runtime.card import H100, Card
from tests.support.cards import RTX_4090, T4, for_cuda, needs_hopper_jax, needs_nvrtc


def route(mode, request, card):
    selection, mode = select_product(mode, request, card)
    return selection.implementation.name, mode


@pytest.mark.parametrize(
    "mode, card, backend",
    [
        pytest.param(Mode.TRUE_FP16, RTX_4090, "mma", marks=needs_nvrtc),
        pytest.param(Mode.TRUE_FP16, H100, "hopper", marks=needs_hopper_jax),
        (Mode.TRUE_FP16, Card("cuda", (10, 0)), "cublas"),
        (Mode.TRUE_FP16, T4, "cublas"),
        (Mode.TRUE_FP16, Card("cuda", (5, 3)), "cublas"),
        (Mode.TRUE_FP16, Card("cpu"), "emulate"),
        (Mode.TF32, Card("cuda", (8, 0)), "xla"),
        (Mode.TF32, Card("cpu"), "emulate"),
        pytest.param(Mode.FP8, RTX_4090, "mma", marks=needs_nvrtc),
        pytest.param(Mode.FP16_STAGED, Card("cuda", (10, 0)), "mma", marks=needs_nvrtc),
        (Mode.FP8, Card("cpu"), "emulate"),
        (Mode.FP32, Card("cpu"), "xla"),
    ],
)
def test_default_backend(mode, card, backend):
    assert route(mode, Request(), card) == (backend, mode)


def test_a_jax_too_old_for_hopper_gets_cublas(monkeypatch):
    monkeypatch.setattr(mosaic, "OLDEST_JAX", (99,))
    assert route(Mode.TRUE_FP16, Request(), H100)[0] == "cublas"


@pytest.mark.parametrize(("card", "mebibytes"), [(T4, 4), (H100, 32), (Card("cuda", (12, 0)), 32)])
def test_cublas_gets_the_workspace_that_it_recommends(pretend, card, mebibytes):
    pretend(card)
    with use_backend("cublas"):
        ones = np.ones((64, 64), np.float16)
        text = for_cuda(lambda x: matmul(x, x, precision="true_fp16"), ones)
    assert f"tensor<{mebibytes * 2**20}xui8>" in text


def test_the_capability_variable_makes_a_card_older_but_never_newer(pretend, monkeypatch):
    pretend(RTX_4090)
    for limit, expected in ("7.5", (7, 5)), (" 12.0 ", (8, 9)), ("", (8, 9)):
        monkeypatch.setenv("FP16GEMM_CAPABILITY", limit)
        assert card_module.default_card().capability == expected
    monkeypatch.setenv("FP16GEMM_CAPABILITY", "7.5")
    assert explain(matmul, *np.ones((2, 4, 4)), precision="true_fp16").backend == "cublas"
    monkeypatch.setenv("FP16GEMM_CAPABILITY", "89")
    with pytest.raises(ValueError, match=r"FP16GEMM_CAPABILITY='89'.*like 8\.9"):
        matmul(np.ones(2), np.ones(2), precision="fp32")


@needs_nvrtc
@pytest.mark.cpu
def test_unlike_cards_each_get_their_own_code(monkeypatch):
    devices = jax.devices("cpu")
    monkeypatch.delenv("FP16GEMM_CAPABILITY", raising=False)
    monkeypatch.setattr(jax, "local_devices", lambda backend=None: devices)
    monkeypatch.setattr(card_module, "card_of", lambda d: RTX_4090 if d == devices[1] else T4)
    # What the test switches on must not outlast it.
    shown = set(jax._src.dispatch.prim_requires_devices_during_lowering)
    monkeypatch.setattr(jax._src.dispatch, "prim_requires_devices_during_lowering", shown)

    product = jax.jit(lambda x: matmul(x, x, precision="true_fp16"))
    on_each = (jax.device_put(np.ones((64, 64), np.float16), device) for device in devices[:2])
    texts = [product.trace(x).lower().as_text() for x in on_each]
    assert ["fp16gemm_mma_gemm" in text for text in texts] == [False, True]


def test_a_program_for_the_cpu_is_never_given_a_gpus_code(monkeypatch):
    gpu, cpu = types.SimpleNamespace(platform="gpu"), jax.devices("cpu")[0]
    devices = {"cpu": [cpu], None: [gpu]}
    monkeypatch.setattr(jax, "local_devices", lambda backend=None: devices[backend])
    monkeypatch.setattr(card_module, "card_of", lambda d: H100 if d is gpu else Card("cpu"))
    context = types.SimpleNamespace(device_assignment=(gpu,))
    parameters = types.SimpleNamespace(for_export=False)
    module = types.SimpleNamespace(axis_context=context, lowering_parameters=parameters)
    lowering = types.SimpleNamespace(module_context=module)
    found = [card_module.card_being_lowered_for(name, lowering) for name in ("cpu", "cuda")]
    assert [card.platform for card in found] == ["cpu", "cuda"]


@pytest.mark.parametrize(
    "mode, capability, substitute",
    [
        (Mode.TRUE_FP16, (5, 2), "fp16_acc32"),
        (Mode.TF32, (7, 5), "fp32"),
        (Mode.BF16, (7, 0), "fp32"),
        (Mode.FP8, (8, 6), "bf16"),
        (Mode.FP16_STAGED, (7, 5), "fp16_acc32"),
    ],
)
def test_old_card_warns_once_or_raises(mode, capability, substitute):
    card = Card("cuda", capability)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [route(mode, Request(), card)[1] for _ in range(2)] == [substitute] * 2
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
