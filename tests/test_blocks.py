"""On a Hopper GPU these run the fused kernels, and elsewhere the plain path."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fp16gemm import Mode, Policy, add_layer_norm, dense, feed_forward
from tests import oracle
from tests.oracle import TOLERANCE, assert_close, in_fp32, normal, value_and_grads


def test_dense():
    args = normal(0, 3, 67, 128, dtype=np.float16), normal(1, 128, 320), normal(2, 320)
    ours = value_and_grads(functools.partial(dense, precision="true_fp16"), *args)
    assert_close(ours, in_fp32(lambda x, w, b: x @ w + b, *args), TOLERANCE["true_fp16"])


@pytest.mark.parametrize("precision", [Mode.TRUE_FP16, Mode.FP16_ACC32, Mode.BF16, Mode.FP32])
def test_feed_forward(precision):
    x = normal(0, 3, 107, 128, dtype=precision.dtype)
    args = x, normal(1, 128, 576) / 8, normal(2, 576), normal(3, 576, 128) / 24

    def reference(x, up, bias, down):
        return jax.nn.gelu(x @ up + bias, approximate=False) @ down

    ours = value_and_grads(functools.partial(feed_forward, precision=precision), *args)
    assert_close(ours, in_fp32(reference, *args), 1.5 * TOLERANCE[precision])


@pytest.mark.parametrize("forward", ["true_fp16", "fp16_acc32"])
@pytest.mark.parametrize("backward", ["true_fp16", "fp16_acc32"])
def test_accumulators_of_the_fused_gemms(forward, backward):
    # Sums land far out on GELU's straight part, and one entry of a kernel reads them off.
    terms, policy = np.tile(np.float16([2048] + [1 / 32] * 63), (128, 1)), Policy(forward, backward)
    ones, pick, zeros = np.ones((64, 64), np.float32), np.eye(64, dtype=np.float32), np.zeros(64)

    @jax.jit
    def sums(x, cotangent):
        pullback = jax.vjp(lambda x: feed_forward(x, pick, zeros + 99, ones, precision=policy), x)[
            1
        ]
        outs = (
            dense(x, ones, zeros, precision=policy),
            feed_forward(x, ones, zeros, pick, precision=policy),
        )
        return *outs, pullback(cotangent)[0]

    expected = [2048 if mode == "true_fp16" else 2050 for mode in (forward, forward, backward)]
    assert [set(np.unique(x)) for x in sums(terms, terms)] == [{value} for value in expected]


def test_kernels_take_slices_of_stacked_weights():
    args = normal(0, 130, 64, dtype=np.float16), normal(1, 3, 64, 64) / 8, normal(2, 3, 68)

    def stack(layer, x, kernels, biases):
        return jax.lax.scan(lambda x, w: (layer(x, w[0], w[1][4:]), x), x, (kernels, biases))

    ours = functools.partial(stack, functools.partial(dense, precision="fp16_acc32"))
    reference = functools.partial(stack, lambda x, kernel, bias: x @ kernel + bias)
    assert_close(value_and_grads(ours, *args), in_fp32(reference, *args), 2e-3)


def test_gelu_is_exact():
    one = jnp.ones((1, 1))
    gelu = feed_forward(one, one, None, one, precision="fp32")
    assert gelu[0, 0] == pytest.approx(0.841345, abs=1e-6)


@pytest.mark.parametrize("dtype, tolerance", [(jnp.float16, 1e-3), (jnp.float32, 1e-5)])
@pytest.mark.parametrize("rate", [0.0, 0.3])
def test_add_layer_norm(dtype, tolerance, rate):
    shape, key = (4, 301, 384), jax.random.key(0)
    args = [normal(i, *shape, dtype=dtype) for i in (0, 1)] + [normal(i, 384) for i in (2, 3, 4)]
    dropped = oracle.dropout_factors(key, rate, shape) if rate else 1

    def ours(x, residual, scale, bias, input_bias):
        options = dict(input_bias=input_bias, dropout_rate=rate, dropout_rng=key, fork=True)
        return add_layer_norm(x, residual, scale, bias, **options)

    def reference(x, residual, scale, bias, input_bias):
        return (oracle.layer_norm((x + input_bias) * dropped + residual, scale, bias),) * 2

    assert_close(value_and_grads(ours, *args), in_fp32(reference, *args), tolerance)


def normalize(x, **options):
    return add_layer_norm(x, None, jnp.ones(x.shape[-1]), None, **options)


def test_tiny_epsilon_survives_fp16():
    np.testing.assert_array_equal(normalize(jnp.zeros((128, 128), jnp.float16), epsilon=1e-12), 0)


def test_variance_does_not_cancel():
    out = normalize(jnp.tile(jnp.arange(10000.0, 10004), (128, 32)))
    np.testing.assert_allclose(out[0, :4], [-1.3416, -0.4472, 0.4472, 1.3416], atol=1e-4)


def test_bad_shapes_are_named():
    with pytest.raises(ValueError, match=r"up_bias must be \(8,\): \(4,\)"):
        feed_forward(jnp.ones((2, 4)), jnp.ones((4, 8)), jnp.ones(4), jnp.ones((8, 4)))
