"""The norms against plain references. One family has kernels for them, on every card."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fp16gemm import add_layer_norm
from fp16gemm.ops.norm import add_norm, norm
from tests.support import oracle
from tests.support.families import MMA, MMA_ON_CPU, REFERENCE, on
from tests.support.oracle import assert_close, in_fp32, normal

pytestmark = on(REFERENCE, MMA_ON_CPU, MMA)
TOLERANCE = {jnp.float16: 1e-3, jnp.bfloat16: 8e-3, jnp.float32: 1e-5}


def rms_norm(x, scale):
    return x / jnp.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * scale


@pytest.mark.parametrize("dtype, rate, width", [(jnp.float16, 0.3, 768), (jnp.float32, 0.0, 200)])
def test_add_layer_norm(family, dtype, rate, width):
    # More rows than the backward kernel has blocks for, and not a multiple of a block's.
    shape, key = (3, 301, width), jax.random.key(0)
    args = [normal(i, *shape, dtype=dtype) for i in (0, 1)] + [normal(i, width) for i in (2, 3, 4)]
    dropped = oracle.dropout_factors(key, rate, shape) if rate else 1

    def ours(x, residual, scale, bias, input_bias):
        options = dict(input_bias=input_bias, dropout_rate=rate, dropout_rng=key, fork=True)
        return add_layer_norm(x, residual, scale, bias, **options)

    def reference(x, residual, scale, bias, input_bias):
        return (oracle.layer_norm((x + input_bias) * dropped + residual, scale, bias),) * 2

    assert_close(family.value_and_grads(ours, *args), in_fp32(reference, *args), TOLERANCE[dtype])


@pytest.mark.parametrize(
    "dtype, residual_dtype, rate",
    [(jnp.bfloat16, jnp.bfloat16, 0.0), (jnp.float16, jnp.float32, 0.2)],
)
def test_a_pre_norm_border(family, dtype, residual_dtype, rate):
    shape, key = (130, 1024), jax.random.key(0)
    args = normal(0, *shape, dtype=dtype), normal(1, *shape, dtype=residual_dtype), normal(2, 1024)
    dropped = oracle.dropout_factors(key, rate, shape) if rate else 1

    def ours(x, residual, scale):
        options = dict(kind="rms", norm_first=True, dropout_rate=rate, dropout_rng=key)
        return add_norm(x, residual, scale, None, **options)

    def reference(x, residual, scale):
        return rms_norm(total := x * dropped + residual, scale), total

    found = family.value_and_grads(ours, *args)
    assert [x.dtype for x in found[0]] == [dtype, residual_dtype]
    assert_close(found, in_fp32(reference, *args), TOLERANCE[dtype])


@pytest.mark.parametrize("width", [3, 1027, 5000, 8192])
@pytest.mark.sampled(2)
def test_any_width(family, width):
    args = normal(0, 129, width, dtype=np.float16), normal(1, width), normal(2, width)
    assert_close(family.value_and_grads(norm, *args), in_fp32(oracle.layer_norm, *args), 1e-3)


def test_tiny_epsilon_survives_fp16(family):
    normalize = functools.partial(norm, scale=None, bias=None, epsilon=1e-12)
    np.testing.assert_array_equal(family.run(normalize, jnp.zeros((128, 128), jnp.float16)), 0)


def test_variance_does_not_cancel(family):
    x = jnp.tile(jnp.arange(10000.0, 10004), (128, 32))
    out = family.run(functools.partial(norm, scale=None, bias=None), x)
    np.testing.assert_allclose(out[0, :4], [-1.3416, -0.4472, 0.4472, 1.3416], atol=1e-4)
