"""Mosaic kernels are compiled while their program is being lowered."""

import functools
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import jax.numpy as jnp
import pytest

from fp16gemm import matmul
from fp16gemm.runtime import ahead
from fp16gemm.runtime.card import H100
from tests.support.cards import absent_gpus, for_cuda, needs_hopper_jax

pytestmark = needs_hopper_jax
SQUARE = jax.ShapeDtypeStruct((64, 64), jnp.float16)


@pytest.fixture
def started(monkeypatch, pretend):
    """The compiles that were started, for an H100 that need not be here."""
    device, futures = absent_gpus()[0], list[Future]()
    submit = ahead._worker.submit
    pretend(H100)
    monkeypatch.setattr(ahead, "_hopper_at_hand", lambda: device)
    monkeypatch.setattr(ahead._worker, "submit", lambda *job: futures.append(submit(*job)))
    return futures


def test_a_kernel_that_is_used_twice_is_compiled_once(started):
    product = functools.partial(matmul, precision="true_fp16")
    for_cuda(lambda x: product(product(x, x), x), SQUARE)
    assert [future.exception() for future in started] == [None]


def test_lowering_outlives_the_worker(started, monkeypatch):
    """Python stops every pool when the main thread ends, though other threads may go on."""
    stopped = ThreadPoolExecutor(1)
    stopped.shutdown()
    monkeypatch.setattr(ahead, "_worker", stopped)
    assert "mosaic_gpu_v2" in for_cuda(lambda x: matmul(x, x.T, precision="true_fp16"), SQUARE)


def test_xla_compiles_a_kernel_with_its_program():
    """Were it to put that off until a program runs, compiling ahead would gain nothing."""
    options = {"use_custom_barrier": False, "uses_xla_collective_metadata": False}
    kernel = {"kernel_hash": bytes(32), "module": b"no kernel", **options}
    with pytest.raises(jax.errors.JaxRuntimeError, match="Mosaic GPU module"):
        ahead._compile(kernel, absent_gpus()[0])


def test_an_export_compiles_nothing(started):
    exporter = jax.export.export(
        jax.jit(lambda x: matmul(x, x, precision="true_fp16")),
        platforms=["cuda"],
        disabled_checks=[jax.export.DisabledSafetyCheck.custom_call("mosaic_gpu_v2")],
    )
    assert "mosaic_gpu_v2" in exporter(SQUARE).mlir_module() and not started
