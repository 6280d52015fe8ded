"""fp16_staged: runs of 128 in an fp16 accumulator, added in fp32."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fp16gemm
from fp16gemm import dense, explain, linear_cross_entropy, matmul, use_backend
from fp16gemm.runtime.card import default_card
from tests.support.families import family  # noqa: F401
from tests.support.oracle import normal

pytestmark = pytest.mark.needs_mode("fp16_staged")


def defined(a, b):
    """With the accumulator rounded after every 16 products."""
    a, b, total = np.float64(a), np.float64(b), np.float32(0)
    for run in range(0, len(b), 128):
        sums = np.float16(0)
        for k in range(run, min(run + 128, len(b)), 16):
            sums = np.float16(sums + a[:, k : k + 16] @ b[k : k + 16])
        total = total + np.float32(sums)
    return total


def operands(m, k, n):
    """So coarse that 16 products sum exactly, and so fine that 128 do not."""
    return (np.round(8 * normal(i, *shape)) / 8 for i, shape in enumerate([(m, k), (k, n)]))


def test_it_is_its_definition_to_the_bit(family):
    a, b = operands(70, 440, 136)
    a, b = np.abs(a), np.abs(b)
    found = jax.jit(lambda a, b: matmul(a, b, precision="fp16_staged"))(a, b)
    assert np.array_equal(found, defined(a, b)) and not np.array_equal(found, a @ b)


def test_a_weight_gradient_can_pass_fp16s_range_on_the_way(family):
    """In true_fp16 the first half of the rows would overflow the accumulator."""
    x, kernel = np.ones((512, 64), np.float16), np.ones((64, 64), np.float16)
    cotangent = np.repeat(np.float16([400, -396]), 256)[:, None] * x

    def gradient(kernel, bias):
        layer = functools.partial(dense, x, precision="true_fp16,weight_grad=fp16_staged")
        return jax.vjp(layer, kernel, bias)[1](cotangent)

    for grad in family.run(gradient, kernel, np.zeros(64, np.float32)):
        np.testing.assert_allclose(grad, 1024, rtol=0.05)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "backend", [pytest.param(n, marks=getattr(pytest.mark, n)) for n in ("hopper", "mma")]
)
def test_kernels_have_the_bits_of_the_emulator(backend):
    if not default_card().is_hopper:
        pytest.skip("needs a GPU of compute capability 9.0")
    a, b = normal(0, 1100, 950), normal(1, 950, 2100)

    def product(backend, a):
        with use_backend(backend):
            return jax.jit(lambda a, b: matmul(a, b, precision="fp16_staged"))(a, b)

    np.testing.assert_array_equal(product(backend, a)[::11], product("emulate:h100", a[::11]))


def test_it_keeps_the_unlikely_words_share_of_an_output_layers_gradient(on_cpu):
    """All words are alike, so many small terms should cancel the label's large one."""
    x, table, label = np.zeros((1, 8), np.float32), np.ones((8, 2**17), np.float32), np.int32([0])

    def gradient(precision):
        loss = functools.partial(
            linear_cross_entropy, kernel=table, labels=label, precision=precision
        )
        return np.abs(jax.jit(jax.grad(lambda x: 1024 * loss(x).sum()))(x)).max() / 1024

    assert gradient("true_fp16") > 0.9 and gradient("true_fp16,input_grad=fp16_staged") < 0.01


def test_attention_runs_fp16_acc32_and_explain_says_so(on_cpu):
    q = jnp.ones((1, 8, 2, 8), jnp.float16)
    rows = explain(fp16gemm.dot_product_attention, q, q, q, precision="fp16_staged")
    assert [row.mode for row in rows] == ["fp16_acc32"] * 2
    assert "with fp16_acc32 for fp16_staged in attention" in rows[0].why
