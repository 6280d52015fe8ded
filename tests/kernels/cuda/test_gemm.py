"""The GEMM kernel by itself: every tiling and layout on ragged edges, and its exact bits."""

import itertools

import jax
import numpy as np
import pytest

from fp16gemm import Mode, matmul, use_backend
from fp16gemm.kernels.cuda.activation.epilogue import Epilogue
from fp16gemm.kernels.cuda.gemm import tiling as gemm_tiling
from fp16gemm.kernels.cuda.gemm.matmul import multiply_with
from fp16gemm.numerics.shapes import Gemm
from tests.support.families import MMA, MMA_ON_CPU, on
from tests.support.oracle import normal

pytestmark = pytest.mark.needs_mode("bf16")  # Turing has no GEMM kernel.
LAYOUTS = itertools.cycle([(False, False), (False, True), (True, False), (True, True)])
MODES = itertools.cycle([Mode.TRUE_FP16, Mode.FP16_ACC32, Mode.BF16])
TILINGS = [*gemm_tiling.NARROW_TILINGS, *gemm_tiling.TILINGS]


def whole_numbers(seed, *shape):
    """So small that every sum is exact, even in bf16."""
    return np.float32(np.random.default_rng(seed).integers(-1, 2, shape))


@on(MMA_ON_CPU, MMA)
@pytest.mark.parametrize("tiling, layout, mode", list(zip(TILINGS, LAYOUTS, MODES, strict=False)))
def test_tilings_on_ragged_edges(family, tiling, layout, mode):
    # More steps than stages, and more than one tile each way.
    gemm = Gemm(1, tiling.m + 24, tiling.n + 40, (tiling.stages + 1) * tiling.k + 8, *layout)
    a, b = whole_numbers(0, *gemm.a_shape), whole_numbers(1, *gemm.b_shape)
    slope = whole_numbers(2, gemm.m, gemm.n)

    @jax.jit
    def run(a, b, slope):
        return multiply_with(tiling, a, b, gemm, mode, mode.dtype, Epilogue(slope=slope))

    out, _, sums = run(*(x.astype(mode.dtype) for x in (a, b, slope)))
    expected = (a.mT if gemm.a_transposed else a) @ (b.mT if gemm.b_transposed else b) * slope
    np.testing.assert_array_equal(np.float32(out), expected)
    np.testing.assert_array_equal(sums, expected[0].sum(axis=0))


@on(MMA_ON_CPU, MMA)
@pytest.mark.parametrize("precision", ["true_fp16", "fp16_acc32"])
def test_a_batch_of_odd_sizes_in_several_bands(family, precision):
    a, b = whole_numbers(0, 2, 5, 19), whole_numbers(1, 2, 19, 3401)
    found = jax.jit(lambda a, b: matmul(a, b, precision=precision))(a, b)
    np.testing.assert_array_equal(found, a @ b)


@pytest.mark.mma
def test_true_fp16_has_the_bits_of_the_cards_emulator():
    major, minor = map(int, jax.devices()[0].compute_capability.split("."))
    card = {(8, 0): "a100", (8, 9): "ada", (9, 0): "h100"}.get((major, minor))
    if card is None:
        pytest.skip("this card has no exact emulator")
    a, b, cotangent = normal(0, 300, 1000), normal(1, 1000, 200), normal(2, 300, 200)

    def three_products(backend):
        def products(a, b):
            out, pullback = jax.vjp(lambda a, b: matmul(a, b, precision="true_fp16"), a, b)
            return out, *pullback(cotangent)

        with use_backend(backend):
            return jax.jit(products)(a, b)

    for found, exact in zip(three_products("mma"), three_products(f"emulate:{card}"), strict=True):
        np.testing.assert_array_equal(found, exact)
