import jax
import numpy as np
import pytest

from fp16gemm import Mode, matmul, use_backend
from fp16gemm.backends.gemm import Gemm
from tests.oracle import normal

pytestmark = pytest.mark.hopper


@pytest.mark.parametrize(
    "tile, transposed",
    [
        ((128, 256, 1, False), (False, False)),
        ((128, 256, 2, True), (False, True)),
        ((64, 192, 2, True), (True, False)),
        ((64, 192, 3, False), (True, True)),
    ],
)
def test_tilings_on_ragged_edges(tile, transposed):
    from fp16gemm.backends.hopper import gemm_kernel as kernel
    from fp16gemm.backends.hopper.tiling import Tiling

    # Enough tiles for every block to take several turns. Whole numbers keep the sums exact.
    gemm = Gemm(3, 2112, 2368, 448, *transposed)
    a, b = (np.round(normal(i, *s)) for i, s in enumerate([gemm.a_shape, gemm.b_shape]))

    @jax.jit
    def run(a, b):
        job = kernel.Job([a], [b], gemm, Mode.TRUE_FP16, kernel.Epilogue(np.float16))
        return kernel.multiply([job], Tiling(*tile))[0][0]

    expected = (a.mT if gemm.a_transposed else a) @ (b.mT if gemm.b_transposed else b)
    assert np.array_equal(run(np.float16(a), np.float16(b)), expected)


def test_kernel_and_cublas_agree_to_the_bit():
    a, b, results = normal(0, 300, 4000), normal(1, 4000, 200), []
    for backend in ("hopper", "cublas"):
        with use_backend(backend):
            results.append(matmul(a, b, precision="true_fp16"))
    np.testing.assert_array_equal(*results)


def test_weight_gradients_that_share_a_launch():
    from fp16gemm.backends.hopper import dense as products

    x, y = np.round(normal(0, 1000, 768)), np.round(normal(1, 1000, 3072))

    @jax.jit
    def run(x, y):
        both = products.weight_grads([(x, y), (y, x)], Mode.TRUE_FP16)
        return *both, *products.weight_and_bias_grads(x, y, Mode.TRUE_FP16)

    halves = np.float16(x), np.float16(y)
    assert run.lower(*halves).as_text().count("@mosaic_gpu") == 2
    for got, expected in zip(run(*halves), [x.T @ y, y.T @ x, x.T @ y, y.sum(0)], strict=True):
        assert np.array_equal(got, expected)
