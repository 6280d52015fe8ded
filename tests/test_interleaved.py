import itertools

import jax
import numpy as np
import pytest

from fp16gemm import explain
from fp16gemm.interleaved import interleaved_matmul_encdec_qk as encdec_qk
from fp16gemm.interleaved import interleaved_matmul_encdec_valatt as encdec_valatt
from fp16gemm.interleaved import interleaved_matmul_selfatt_qk as selfatt_qk
from fp16gemm.interleaved import interleaved_matmul_selfatt_valatt as selfatt_valatt
from tests.support.swamping import ALONG_ROWS, EXACT, ONES, SWAMPED, N

T, S, B, H, D = 3, 5, 2, 3, 6
PAIRS = list(itertools.product(range(B), range(H)))


def part(packed, b, h, index, parts):
    start = (h * parts + index) * D
    return packed[:, b, start : start + D]


def scores(query, key):
    return np.stack([query(b, h) @ key(b, h).T / np.sqrt(D) for b, h in PAIRS])


def mixed(weights, value):
    out = np.zeros((T, B, H * D))
    for b, h in PAIRS:
        out[:, b, h * D : (h + 1) * D] = weights[b * H + h] @ value(b, h)
    return out


# Each operation, its input shapes, and the same one head at a time in NumPy.
CASES = {
    selfatt_qk: (
        [(T, B, H * 3 * D)],
        lambda x: scores(lambda b, h: part(x, b, h, 0, 3), lambda b, h: part(x, b, h, 1, 3)),
    ),
    selfatt_valatt: (
        [(T, B, H * 3 * D), (B * H, T, T)],
        lambda x, weights: mixed(weights, lambda b, h: part(x, b, h, 2, 3)),
    ),
    encdec_qk: (
        [(T, B, H * D), (S, B, H * 2 * D)],
        lambda q, kv: scores(lambda b, h: part(q, b, h, 0, 1), lambda b, h: part(kv, b, h, 0, 2)),
    ),
    encdec_valatt: (
        [(S, B, H * 2 * D), (B * H, T, S)],
        lambda kv, weights: mixed(weights, lambda b, h: part(kv, b, h, 1, 2)),
    ),
}


@pytest.mark.parametrize("operation", CASES)
@pytest.mark.parametrize(("precision", "dtype"), [("true_fp16", np.float16), (None, np.float32)])
def test_values_and_gradients_within_mxnets_tolerance(operation, precision, dtype):
    shapes, reference = CASES[operation]
    rng = np.random.default_rng(0)
    inputs = [rng.uniform(size=shape).astype(dtype) for shape in shapes]
    exact = [x.astype(np.float64) for x in inputs]
    cotangent = rng.uniform(size=reference(*exact).shape).astype(dtype)

    @jax.jit
    def results(*inputs):
        out, pull = jax.vjp(lambda *xs: operation(*xs, heads=H, precision=precision), *inputs)
        return out, *pull(cotangent)

    def gradient(x):
        """The operations are linear in each single element, so a difference is exact."""
        base, slopes = np.vdot(reference(*exact), cotangent), np.zeros_like(x)
        for index in np.ndindex(x.shape):
            x[index] += 1
            slopes[index] = np.vdot(reference(*exact), cotangent) - base
            x[index] -= 1
        return slopes

    expected = reference(*exact), *map(gradient, exact)
    for ours, right in zip(results(*inputs), expected, strict=True):
        assert (ours.dtype, ours.shape) == (dtype, right.shape)
        np.testing.assert_allclose(ours, right, rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize(("precision", "expected"), [("true_fp16", SWAMPED), ("fp32", EXACT)])
def test_all_four_accumulate_in_the_mode(precision, expected):
    qkv, options = np.hstack([ALONG_ROWS, ONES, ONES])[:, None], {"precision": precision}
    q, kv, weights = qkv[..., :N], qkv[..., N:], ALONG_ROWS[None]
    for out in (selfatt_qk(qkv, 1, **options), encdec_qk(q, kv, 1, **options)):
        np.testing.assert_allclose(out, expected / np.sqrt(N), rtol=1e-6)
    for out in (
        selfatt_valatt(qkv, weights, 1, **options),
        encdec_valatt(kv, weights, 1, **options),
    ):
        np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("operation", CASES)
@pytest.mark.needs_mode("bf16")
def test_both_gradients_are_input_gradients(operation):
    def total(*inputs):
        return operation(*inputs, H, precision="fp32,input_grad=bf16,weight_grad=tf32").sum()

    inputs = [np.ones(shape, np.float32) for shape in CASES[operation][0]]
    rows = explain(jax.grad(total, range(len(inputs))), *inputs)
    assert [row.mode for row in rows] == ["fp32", "bf16", "bf16"]


@pytest.mark.parametrize("precision", ["true_fp16", "fp16_acc32", None])
def test_scores_are_scaled_before_they_can_overflow(precision):
    out = selfatt_qk(np.full((2, 1, 3 * 64), 40, np.float16), 1, precision=precision)
    np.testing.assert_array_equal(out, 12_800)


@pytest.mark.parametrize(
    ("operation", "shapes", "message"),
    [
        (selfatt_qk, [(3, 2, 16)], r"2 heads \* 3 \* dim\): \(3, 2, 16\)"),
        (selfatt_qk, [(3, 12)], r"\(3, 12\)"),
        (selfatt_valatt, [(3, 2, 12), (4, 5, 3)], r"\(4, 3, 3\): \(4, 5, 3\)"),
        (encdec_qk, [(3, 2, 4), (5, 1, 8)], r"\(3, 2, 2, 2\) and \(5, 1, 2, 2\)"),
        (encdec_valatt, [(5, 2, 8), (4, 5)], r"\(4, T, 5\): \(4, 5\)"),
    ],
)
def test_a_wrong_shape_raises(operation, shapes, message):
    with pytest.raises(ValueError, match=message):
        operation(*map(np.ones, shapes), heads=2)


def test_integers_raise():
    with pytest.raises(TypeError, match="must hold floats; got int32"):
        selfatt_qk(np.ones((3, 2, 12), np.int32), heads=2)
