import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from fp16gemm import Policy, dot_general, einsum, matmul
from tests.support.oracle import (
    SWAMPED,
    SWAMPING,
    TOLERANCE,
    UNSWAMPED,
    assert_close,
    in_fp32,
    normal,
    swamping_sum,
    value_and_grads,
)

pytestmark = pytest.mark.optimized


@functools.partial(jax.jit, static_argnums=0)
def three_sums(precision):
    """The swamping sum as the forward GEMM, the input's gradient and the weight's gradient."""
    product, ones = functools.partial(matmul, precision=precision), jnp.ones((768, 768))
    rows = lax.optimization_barrier(jnp.tile(SWAMPING, (768, 1)))
    pullback = jax.vjp(product, ones, ones)[1]
    return product(rows, ones), pullback(rows)[0], pullback(rows.T)[1]


def test_accumulator_forward_and_backward(mode):
    for sums in three_sums(mode):
        np.testing.assert_array_equal(sums, swamping_sum(mode))


def test_accumulator_of_vectors(mode):
    assert matmul(SWAMPING, np.ones(768, np.float32), precision=mode) == swamping_sum(mode)


@pytest.mark.parametrize("precision", ["fp16_acc32", "bf16"])
def test_one_row_in_16_bits(precision):
    dtype = Policy(precision).forward.dtype
    row, ones = SWAMPING[None].astype(dtype), np.ones((768, 2304), dtype)
    out = matmul(row, ones, precision=precision)
    np.testing.assert_array_equal(out, np.full((1, 2304), UNSWAMPED).astype(dtype), strict=True)


def test_long_sums_are_not_split(fp16_backend):
    a = np.full((64, 16384), 1 / 32, np.float32)
    a[:, 0] = 2048
    np.testing.assert_array_equal(matmul(a, np.ones((16384, 64)), precision="true_fp16"), SWAMPED)


@pytest.mark.parametrize("role", range(3))
def test_policy_gives_each_gemm_its_mode(role):
    modes = ["true_fp16" if i == role else "fp16_acc32" for i in range(3)]
    assert [x[0, 0] for x in three_sums(Policy(*modes))] == list(map(swamping_sum, modes))


@pytest.mark.parametrize("size", [1, 64])
def test_operands_are_rounded(mode, size):
    values = np.float32([1 + 2**-12, 1 + 2**-9, 1 + 3 * 2**-12])
    rounded = {"bf16": [1, 1, 1], "fp32": values, "tf32x3": values, "fp16x3": values}
    for value, expected in zip(values, rounded.get(mode, [1, values[1], 1 + 2**-10]), strict=True):
        eye = np.eye(size, dtype=np.float32)
        assert matmul(value * eye, eye, precision=mode)[0, 0] == expected
        assert matmul(eye, value * eye, precision=mode)[0, 0] == expected


def test_range_of_operands(mode):
    def times_one(x):
        return matmul(np.float32([x]), np.float32([1]), precision=mode)

    assert times_one(2.0**-20) == 2.0**-20  # An fp16 subnormal.
    assert times_one(2.0**17) == (np.inf if mode.dtype == jnp.float16 else 2.0**17)
    assert np.isnan(times_one(np.nan))


def random_dot(seed):
    random = np.random.default_rng(seed)
    batch, summed, left, right = (
        list(random.choice([1, 2, 3, 5, 7], random.integers(3))) for _ in range(4)
    )
    shapes, dims = [], []
    for sizes in (batch + summed + left, batch + summed + right):
        places = random.permutation(len(sizes))
        shapes.append([sizes[i] for i in np.argsort(places)])
        dims.append((places[len(batch) : len(batch) + len(summed)], places[: len(batch)]))
    dims = tuple((tuple(lhs), tuple(rhs)) for lhs, rhs in zip(*dims, strict=True))
    return normal(seed, *shapes[0]), normal(seed + 1, *shapes[1]), dims


@pytest.mark.parametrize("seed", range(8))
def test_any_dimension_numbers(fp16_backend, seed):
    # Small whole numbers are exact in every mode, so any difference is a misplaced axis.
    lhs, rhs, dims = random_dot(seed)
    lhs, rhs = np.round(lhs), np.round(rhs)
    ours = value_and_grads(lambda a, b: dot_general(a, b, dims, "true_fp16"), lhs, rhs)
    assert_close(ours, in_fp32(lambda a, b: lax.dot_general(a, b, dims), lhs, rhs), 1e-3)


def test_odd_batched_shapes(mode):
    a, b = normal(0, 3, 77, 250), normal(1, 3, 250, 33)
    ours = value_and_grads(functools.partial(matmul, precision=mode), a, b)
    assert_close(ours, in_fp32(jnp.matmul, a, b), TOLERANCE[mode])


@pytest.mark.parametrize("m, k, n", [(0, 3, 4), (2, 0, 4)])
def test_empty_shapes(mode, m, k, n):
    out = matmul(np.ones((m, k), np.float32), np.ones((k, n), np.float32), precision=mode)
    np.testing.assert_array_equal(out, np.zeros((m, n), np.float32), strict=True)


@pytest.mark.parametrize(
    "subscripts, shapes",
    [
        ("ij,jk", [(2, 3), (3, 4)]),
        ("...ij,...jk->...ki", [(5, 1, 2, 3), (4, 3, 2)]),
        ("iij,kj->k", [(2, 2, 3), (4, 3)]),
        ("ij,ij->", [(2, 1), (2, 3)]),
        ("i,j->ji", [(2,), (3,)]),
        ("ab,bc,cd->da", [(2, 3), (3, 4), (4, 5)]),
        ("ba", [(2, 3)]),
    ],
)
def test_einsum(subscripts, shapes):
    operands = [normal(i, *shape) for i, shape in enumerate(shapes)]
    ours = jax.jit(functools.partial(einsum, subscripts, precision="fp32"))(*operands)
    assert_close(ours, np.einsum(subscripts, *operands), 1e-5)


@pytest.mark.parametrize("dtype, rows", [(bool, 5), (np.int8, 200), (np.float16, 2**17)])
def test_einsum_sums_within_an_operand_in_the_results_dtype(dtype, rows):
    assert einsum("ij,jk->k", np.ones((rows, 1), dtype), np.ones((1, 1), np.float32)) == rows


def test_python_numbers_take_the_other_operands_dtype():
    assert einsum(",i->i", 2.0, np.ones(2, np.float16)).dtype == np.float16
    assert matmul(jnp.full((2, 2), 1.0), jnp.ones((2, 2), jnp.bfloat16)).dtype == jnp.bfloat16


def test_einsum_keeps_the_weight_on_the_right():
    policy = Policy("fp16_acc32", weight_grad="true_fp16")
    product = functools.partial(einsum, "bi,oi->ob", precision=policy)
    assert jax.vjp(product, jnp.ones((768, 1)), jnp.ones((1, 1)))[1](SWAMPING[None])[1] == SWAMPED
    pullback = jax.vjp(product, jnp.ones((1, 1)), jnp.ones((768, 1)))[1]
    assert pullback(SWAMPING[:, None])[0] == UNSWAMPED


@pytest.mark.parametrize("a, b", [((3,), (2, 3, 4)), ((2, 1, 4, 3), (5, 3, 2)), ((2, 4, 3), (3,))])
def test_matmul_broadcasts(a, b):
    a, b = normal(0, *a), normal(1, *b)
    assert_close(matmul(a, b, precision="fp32"), a @ b, 1e-5)


def test_matmul_names_bad_shapes():
    with pytest.raises(ValueError, match=r"\(2, 1\) and \(3, 4\)"):
        matmul(np.ones((2, 1)), np.ones((3, 4)))
    with pytest.raises(ValueError, match=r"matmul.*\(2, 2, 2\) and \(3, 2, 2\)"):
        matmul(np.ones((2, 2, 2)), np.ones((3, 2, 2)))


@pytest.mark.parametrize("left", [jnp.float16, jnp.bfloat16, jnp.float32, jnp.int8])
@pytest.mark.parametrize("right", [jnp.float16, jnp.bfloat16, jnp.float32])
def test_result_dtype_is_laxs(left, right):
    args, dims = (np.ones(2, left), np.ones(2, right)), (((0,), (0,)), ((), ()))
    ours = jax.eval_shape(lambda a, b: dot_general(a, b, dims, "true_fp16"), *args)
    assert ours.dtype == jax.eval_shape(lambda a, b: lax.dot_general(a, b, dims), *args).dtype


def test_integers_and_complex_numbers_pass_through(monkeypatch):
    monkeypatch.setenv("FP16GEMM_PRECISION", "true_fp16")
    whole = np.full((2, 2), 3001, np.int32)
    np.testing.assert_array_equal(matmul(whole, whole), np.full_like(whole, 18012002), strict=True)
    assert matmul(np.complex64([2**20 * 1j]), np.complex64([1j])) == -(2**20)


def test_fp64():
    with pytest.raises(ValueError, match="JAX_ENABLE_X64"):
        matmul(np.ones(1), np.ones(1), precision="fp64")
    with jax.enable_x64():
        assert matmul(np.array([1, 2.0**-40]), np.ones(2), precision="fp64") == 1 + 2.0**-40
        assert matmul(np.float64(SWAMPING), np.ones(768), precision="true_fp16") == SWAMPED
