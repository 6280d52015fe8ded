"""The fp8 mode against its definition in docs/precision.md, written out in NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import fp16gemm
from fp16gemm import Mode, dot_general, explain, matmul, with_precision
from tests.support import stock_models
from tests.support.cards import RTX_4090
from tests.support.fp8_oracle import defined, in_bf16
from tests.support.oracle import assert_close, normal

pytestmark = pytest.mark.optimized

E4M3, E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2
# A tensor core's 14-bit sums err by less. Another rounding of the operands errs by 3e-2.
TOLERANCE = 1e-3
ON_THE_CARD = pytest.param("xla", marks=[pytest.mark.gpu, pytest.mark.needs_mode("fp8")])


@pytest.fixture(params=["emulate", ON_THE_CARD])
def backend(request):
    with fp16gemm.use_backend(request.param):
        yield request.param


def fp8_matmul(a, b):
    return matmul(np.float32(a), np.float32(b), precision="fp8")


@pytest.mark.parametrize("weight_grad", ["fp8", "bf16"])
def test_each_gemm_scales_along_its_own_sum(backend, weight_grad):
    x, w, cotangent = normal(0, 2, 200, 300), normal(1, 2, 300, 130), normal(2, 2, 200, 130)
    x[:, 128:] *= 2**-16
    product = functools.partial(matmul, precision=f"fp8,weight_grad={weight_grad}")
    out, pullback = jax.vjp(product, x, w)
    w_grad = (
        defined(x.mT, cotangent) if weight_grad == "fp8" else in_bf16(x).mT @ in_bf16(cotangent)
    )
    expected = defined(x, w), (defined(cotangent, w.mT), w_grad)
    assert_close((out, pullback(cotangent)), expected, TOLERANCE)


def test_rows_runs_and_groups_of_columns_of_very_different_size(backend):
    rows, columns = 10.0 ** np.linspace(-18, 18, 32)[:, None], np.repeat([1e-6, 1e9], [128, 32])
    a, b = np.float32(normal(3, 32, 256) * rows), np.float32(normal(4, 256, 160) * columns)
    a[:, :128] *= 2**-20
    b[:128] *= 2**20
    assert_close(fp8_matmul(a, b) / (rows * columns), defined(a, b) / (rows * columns), TOLERANCE)


def test_operands_round_to_nearest_even(backend):
    cases = {
        1.0625: 1.0,
        1.0625 + 2**-20: 1.125,
        1.1875 - 2**-20: 1.125,
        1.1875: 1.25,
        448.0: 448.0,
        500.0: 512.0,  # Over E4M3's largest, so the scale doubles.
        2.0**127: 2.0**127,
        2.0**-100: 2.0**-100,
    }
    column = np.float32(list(cases))[:, None]
    assert fp8_matmul(column, [[1]]).ravel().tolist() == list(cases.values())
    assert fp8_matmul(np.ones((8, 1, 1)), column[..., None]).ravel().tolist() == [*cases.values()]


def test_a_value_vanishes_only_beside_a_far_larger_one_in_its_run(backend):
    a, b = np.zeros((3, 129)), np.ones((129, 1))
    a[:, 0], b[0] = 448, 0
    a[0, 1], a[1, 1], a[2, 128] = 2.0**-9, 2.0**-10, 2.0**-60
    assert fp8_matmul(a, b).ravel().tolist() == [2.0**-9, 0, 2.0**-60]


def test_columns_share_a_scale_in_groups_of_128(backend):
    b = np.zeros((1, 129))
    b[0, [0, 1, 2, 128]] = 448, 2.0**-9, 2.0**-10, 2.0**-60
    assert fp8_matmul([[1]], b)[0, [1, 2, 128]].tolist() == [2.0**-9, 0, 2.0**-60]


def test_the_range_of_products(backend):
    assert fp8_matmul([[2.0**-55]], [[2.0**-55]]) == 2.0**-110
    assert fp8_matmul([[2.0**-56]], [[2.0**-55]]) == 0
    assert fp8_matmul([[2.0**71, 0]], [[0], [2.0**72]]) == 0


def test_zeros_inf_and_nan(backend):
    a, b = np.ones((5, 300)), np.ones((300, 3))
    a[0], a[1, 7], a[2, 299], a[3, 130] = 0, np.inf, -np.inf, np.nan
    b[:, 1], b[:, 2] = -2, 0
    with np.errstate(invalid="ignore"):
        expected = a @ b
    np.testing.assert_array_equal(fp8_matmul(a, b), expected)
    # On the right an infinity becomes NaN, and leaves the columns that share its scale alone.
    np.testing.assert_array_equal(
        fp8_matmul(b.T, a.T), np.where(np.isinf(expected), np.nan, expected).T
    )


def test_fp8_operands_are_used_as_they_are(backend):
    # E4M3 cannot span these two at any scale.
    a, b = np.float32([[57344, 2**-16]]).astype(E5M2), np.float32([[0], [448]]).astype(E4M3)
    out = dot_general(a, b, (((1,), (0,)), ((), ())), "fp8", jnp.float32)
    assert out == 448 * 2**-16


@pytest.mark.parametrize("m, k, n", [(0, 3, 4), (2, 0, 4)])
def test_empty_shapes(backend, m, k, n):
    out = fp8_matmul(np.ones((m, k)), np.ones((k, n)))
    np.testing.assert_array_equal(out, np.zeros((m, n), np.float32), strict=True)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_split_batch_gives_the_whole_ones_gradient(on_cpu, kind):
    mesh = Mesh(jax.devices("cpu"), ("data",), axis_types=(kind,))
    x, w = normal(5, 512, 40), normal(6, 40, 24)
    with jax.set_mesh(mesh):
        split = jax.device_put(x, NamedSharding(mesh, P("data")))
        loss = jax.grad(lambda w, x: (matmul(x, w, precision="fp8") * x[:, :24]).sum())
        assert_close(jax.jit(loss)(w, split), defined(x.T, x[:, :24]), 1e-5)


def test_attention_and_the_output_layer_run_bf16_and_explain_says_so(on_cpu):
    block, x = fp16gemm.linen.TransformerBlock(2, 16, precision="fp8"), jnp.ones((1, 5, 8))
    params = jax.eval_shape(block.init, jax.random.key(0), x)
    assert jax.eval_shape(block.apply, params, x).dtype == jnp.bfloat16

    def loss(params, head):
        labels = jnp.zeros((1, 5), int)
        hidden = block.apply(params, x)
        return fp16gemm.linear_cross_entropy(hidden, head, labels, precision="fp8").sum()

    rows = [row for row in explain(loss, params, jnp.ones((8, 7))) if row.role == "forward"]
    assert [row.mode for row in rows] == ["fp8", "bf16", "bf16", "fp8", "fp8", "fp8", "bf16"]
    assert "bf16 for fp8 in attention" in rows[1].why
    assert "bf16 for fp8 in the output layer" in rows[-1].why


def test_with_precision_keeps_stock_attention_in_bf16(on_cpu):
    wrapped = with_precision(stock_models.nnx_loss, "fp8")
    rows = explain(wrapped, stock_models.nnx_transformer())
    assert sum(row.count for row in rows) == stock_models.MATMULS
    assert {(row.shape[0] > 1, row.mode) for row in rows} == {(True, "bf16"), (False, "fp8")}


def test_with_precision_keeps_fused_attention_in_bf16(pretend):
    pretend(RTX_4090)
    q = jax.ShapeDtypeStruct((2, 64, 2, 64), jnp.float16)
    attend = functools.partial(fp16gemm.dot_product_attention, precision="true_fp16")
    assert {row.mode for row in explain(with_precision(attend, "fp8"), q, q, q)} == {"bf16"}


def test_audit_counts_only_what_the_scales_cannot_save(on_cpu):
    x, w = np.full((4, 128), 1e-12, np.float32), normal(7, 128, 16) ** 2 + 1
    x[0, 0] = 1
    (row,) = fp16gemm.audit(functools.partial(matmul, precision="fp8"), x, w)
    assert (row.mode, row.underflow) == ("fp8", 127 / 512)
    assert 5e-3 < row.error < 2**-4


def test_it_needs_no_loss_scale():
    assert fp16gemm.LossScale.for_precision(Mode.FP8) == fp16gemm.LossScale.for_precision("bf16")
