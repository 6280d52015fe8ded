"""Small programs take the kernels that compile fastest, and compile them side by side."""

import functools

import jax
import numpy as np
import pytest

from fp16gemm import Policy, dense, explain, matmul, use_backend
from fp16gemm.dispatch import quick_compile
from fp16gemm.runtime import disk_cache, nvrtc
from fp16gemm.runtime.card import H100, Card
from tests.support.cards import T4, for_cuda, needs_hopper_jax, needs_nvrtc

pytestmark = needs_nvrtc


def test_it_suits_only_small_steps_that_mma_can_run(pretend):
    half = Policy("true_fp16")
    pretend(H100)
    assert quick_compile.suits(half, 896, 768)
    assert not quick_compile.suits(half, 4096, 512)
    assert not quick_compile.suits(Policy("true_fp16", weight_grad="tf32"), 896, 768)
    with use_backend("hopper"):
        assert not quick_compile.suits(half, 896, 768)
    for card in T4, Card("cpu"):
        pretend(card)
        assert not quick_compile.suits(half, 896, 768)


def test_kernels_compiled_side_by_side_leave_no_gap(pretend, monkeypatch, tmp_path):
    pretend(H100)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    layer, x = jax.jit(functools.partial(dense, precision="bf16")), np.ones((128, 128), "bfloat16")
    texts = []

    def lower():
        with quick_compile.tracing():
            texts.append(for_cuda(lambda x: layer(x, x), x))
        return texts[-1]

    cold = quick_compile.lowered(lower)
    assert ["mma.sync" in text for text in texts] == [False, True]

    # A later process finds them on disk, and lowers once.
    with monkeypatch.context() as patch:
        patch.setattr(nvrtc, "_compile", lambda *_: pytest.fail("compiled again"))
        assert (quick_compile.lowered(lower), len(texts)) == (cold, 3)
    (file,) = disk_cache.folder().iterdir()
    file.write_bytes(file.read_bytes()[:-9])
    assert quick_compile.lowered(lower) == cold


@needs_hopper_jax
@pytest.mark.parametrize("mode, backend", [("fp8", "hopper"), ("true_fp16", "mma")])
def test_it_keeps_the_fast_kernel_if_that_compiles_quickly_too(pretend, mode, backend):
    pretend(H100)
    x = np.ones((128, 128), Policy(mode).forward.activation_dtype)
    with quick_compile.tracing():
        layer, product = (explain(f, x, x, precision=mode) for f in (dense, matmul))
    assert layer.backend == product.backend == backend
    assert layer.operations[0].why == "the quickest to compile"
    assert "by name" not in product[0].why
