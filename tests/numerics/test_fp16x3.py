import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fp16gemm
from fp16gemm import LossScale, Mode
from fp16gemm.dispatch.products import is_available
from fp16gemm.dispatch.request import Request
from fp16gemm.numerics import fp16x3
from fp16gemm.runtime.card import default_card

pytestmark = pytest.mark.optimized

NAMES = [
    name
    for name in ("xla", "hopper", "emulate")
    if is_available(Mode.FP16X3, Request(name), default_card())
]
# fp32's own error at these lengths. Operands of 11 bits would give 3e-4.
FP32_ERROR = 6e-7


@pytest.fixture(params=NAMES)
def matmul(request):
    with fp16gemm.use_backend(request.param):
        yield lambda a, b: fp16gemm.matmul(a, b, precision="fp16x3")


def operands(m=24, k=300, n=16):
    rng = np.random.default_rng(0)
    return rng.standard_normal((m, k), np.float32), rng.standard_normal((k, n), np.float32)


def error(found, expected, axis=None):
    difference = np.asarray(found, np.float64) - expected
    return np.max(np.linalg.norm(difference, axis=axis) / np.linalg.norm(expected, axis=axis))


@pytest.mark.parametrize(
    ("left", "right"), [(1, 1), (1e30, 1), (1e-30, 1), (1e30, 1e-30), (1e18, 1e18), (1e-16, 1e-16)]
)
def test_has_fp32_accuracy_over_fp32_range(matmul, left, right):
    a, b = operands()
    a, b = a * np.float32(left), b * np.float32(right)
    assert error(matmul(a, b), np.float64(a) @ np.float64(b)) < FP32_ERROR


def test_each_row_and_column_has_its_own_scale(matmul):
    a, b = operands()
    rows, columns = 2.0 ** np.linspace(-80, 80, 24).round(), 2.0 ** np.linspace(30, -30, 16).round()
    found = matmul(np.float32(a * rows[:, None]), np.float32(b * columns))
    assert error(found / np.outer(rows, columns), np.float64(a) @ np.float64(b), 1) < FP32_ERROR


def test_the_ends_of_the_range(matmul):
    a, b = np.zeros((24, 300), np.float32), np.zeros((300, 16), np.float32)
    a[:2, 0], b[0, 0] = (np.finfo(np.float32).max, 2.0**-126), 1
    found = np.asarray(matmul(a, b))
    np.testing.assert_array_equal(found[:2, 0], a[:2, 0])
    assert np.count_nonzero(found) == 2
    assert matmul(a, -2 * b)[0, 0] == -np.inf


def test_operands_are_two_halves_and_not_fp32(matmul):
    a, b = np.zeros((24, 300), np.float32), np.zeros((300, 16), np.float32)
    a[:2, 0], b[0, 0] = (1 + 2.0**-12, 1 + 2.0**-12 + 2.0**-23), 1
    assert matmul(a, b)[:2, 0].tolist() == [1 + 2.0**-12] * 2


def test_a_value_far_below_its_row_fades_to_zero(matmul):
    a, b = np.zeros((24, 300), np.float32), np.zeros((300, 16), np.float32)
    a[:3, 0], a[:3, 1], b[1, 0] = 1, 1.1 * 2.0 ** np.float32([-27, -40, -52]), 1.3
    full, faded, lost = matmul(a, b)[:3, 0] / (a[:3, 1] * b[1, 0])
    assert abs(full - 1) < FP32_ERROR
    assert abs(faded - 1) < 2e-3
    assert lost == 0


def test_inf_and_nan_come_out_as_in_ieee_arithmetic(matmul):
    a, b = operands()
    a[0, 0], a[1, 1], a[2, 2], a[3, :2] = np.inf, -np.inf, np.nan, np.inf
    b[0, :4] = 0, 1e-30, 1, -np.inf  # Zero, lost beside its column, no low half, and infinite.
    b[5, 5], b[6, 6] = np.inf, np.nan
    with np.errstate(invalid="ignore"):
        expected = (np.float64(a)[:, :, None] * b).sum(axis=1)
    assert {str(x) for x in expected[0]} == {"inf", "-inf", "nan"}
    np.testing.assert_allclose(matmul(a, b), expected, atol=1e-4)


def test_gradients_and_batches(matmul):
    rng = np.random.default_rng(1)
    a, b, cotangent = rng.standard_normal((3, 2, 40, 40), np.float32)
    cotangent *= np.float32(1e-20)
    a_grad, b_grad = jax.jit(lambda a, b: jax.vjp(matmul, a, b)[1](cotangent))(a, b)
    assert error(a_grad, np.float64(cotangent) @ b.mT) < FP32_ERROR
    assert error(b_grad, np.float64(a).mT @ cotangent) < FP32_ERROR


def test_an_empty_sum_is_zero(matmul):
    np.testing.assert_array_equal(matmul(jnp.ones((2, 0)), jnp.ones((0, 3))), np.zeros((2, 3)))


def test_long_sums_escape_the_truncating_accumulator():
    a, b = operands(16, 4096, 16)
    a, b = np.float32(np.float16(a)), np.float32(np.float16(b))
    expected = np.float64(a) @ np.float64(b)
    with fp16gemm.use_backend("emulate:h100"):
        assert error(fp16gemm.matmul(a, b, precision="fp16_acc32"), expected) > 4e-6
        assert error(fp16gemm.matmul(a, b, precision="fp16x3"), expected) < 1.1e-6


def test_halves_add_up_to_the_value():
    x = operands()[0]
    high, low, exponent = jax.jit(fp16x3.split)(x, np.abs(x).max(1, keepdims=True), False)
    assert (high.dtype, low.dtype, exponent.shape) == (jnp.float16, jnp.float16, (24, 1))
    whole = (np.float64(high) + np.float64(low) / 2**11) * 2.0 ** np.float64(exponent)
    np.testing.assert_allclose(whole, x, rtol=2.0**-22)


def test_needs_no_loss_scale():
    assert LossScale.for_precision("fp16x3").scale == 1
