"""The paths that cards other than Hopper take, cuBLAS and cuDNN, and the driver itself."""

import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

from fp16gemm import dot_product_attention, matmul, use_backend
from fp16gemm.runtime import cuda_driver
from tests.support import oracle
from tests.support.oracle import assert_close, in_fp32, normal, value_and_grads

pytestmark = pytest.mark.gpu


def on_cublas(a, b):
    with use_backend("cublas"):
        return matmul(a, b, precision="true_fp16")


def test_cublas_from_several_threads_and_devices():
    def work(seed):
        a, b = (np.round(normal(seed + i, 96, 96)) for i in (0, 100))
        device = jax.devices()[seed % jax.device_count()]
        results = [on_cublas(*jax.device_put((a, b), device)) for _ in range(20)]
        return all(np.array_equal(result, a @ b) for result in results)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))


def test_cublas_batch_beyond_16_bits():
    a, b = np.round(normal(0, 70000, 2, 3)), np.round(normal(1, 70000, 3, 2))
    assert np.array_equal(on_cublas(a, b), a @ b)


@pytest.mark.cudnn
def test_cudnn_attention(monkeypatch):
    monkeypatch.setenv("FP16GEMM_CAPABILITY", "8.9")
    args = [normal(i, 2, 128, 2, 64, dtype=np.float16) for i in range(3)]
    ours = functools.partial(dot_product_attention, precision="fp16_acc32", is_causal=True)
    assert "cudnn" in jax.jit(ours).lower(*args).as_text()
    reference = functools.partial(oracle.attention, allowed=np.tri(128, dtype=bool))
    assert_close(value_and_grads(ours, *args), in_fp32(reference, *args), 1.5e-3)


@pytest.mark.mma
def test_the_driver_compiles_ptx_ahead_of_time():
    ptx = ".version 7.0\n.target sm_75\n.address_size 64\n.visible .entry empty() { ret; }"
    cuda_driver.cache_machine_code(ptx, 0)
    with pytest.raises(RuntimeError, match="cuModuleLoadDataEx"):
        cuda_driver.cache_machine_code(ptx.replace("ret", "nonsense"), 0)
