"""What happens to the scores before the softmax: a cap, a bias, and masks that are added."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fp16gemm import Mode, dot_product_attention, packed_attention
from fp16gemm.ops.attention import AddedMask
from tests.support import oracle
from tests.support.families import HOPPER, MMA, MMA_ON_CPU, on
from tests.support.oracle import TOLERANCE, assert_close, in_fp32, normal

QUERIES, KEYS = 70, 150
LOWEST = [float(jnp.finfo(dtype).min) for dtype in (jnp.float32, jnp.bfloat16, jnp.float16)]


def operands(mode, queries=QUERIES, keys=KEYS, dim=32):
    shapes = [(2, queries, 2, dim), (2, keys, 1, dim), (2, keys, 1, dim)]
    return [normal(i, *shape, dtype=mode.dtype) for i, shape in enumerate(shapes)]


def as_written(query, key, value, bias):
    """With no mask of its own, which would outrank the lowest biases."""
    scores = jnp.einsum("bthd,bsd->bhts", query, key[:, :, 0]) / np.sqrt(query.shape[-1])
    return jnp.einsum("bhts,bsd->bthd", jax.nn.softmax(scores + bias), value[:, :, 0])


def added_masks():
    """Two masks for each constant, which together rule out whole rows, and hide some keys twice."""
    constants = np.resize(np.float32([*LOWEST, -1e9, -1e4]), QUERIES)[:, None]
    first, second = (normal(i, 2, 1, QUERIES, KEYS) > 0 for i in (5, 6))
    first[:, :, :20], second[:, :, :10], first[1, :, 20:, 60:] = True, False, True
    with np.errstate(over="ignore"):
        return np.where(first, constants, 0) + np.where(second, constants, 0)


def test_a_bias_of_any_size_is_added_as_in_fp32(family):
    mode = Mode.FP16_ACC32
    args = *operands(mode), added_masks() + normal(3, 2, 1, QUERIES, KEYS)
    ours = family.value_and_grads(functools.partial(dot_product_attention, precision=mode), *args)
    assert_close(ours, in_fp32(as_written, *args), 2 * TOLERANCE[mode])


@pytest.mark.parametrize("learned", [False, True])
def test_an_added_mask_equals_that_bias(family, learned):
    mode, added = Mode.TRUE_FP16, added_masks()
    args = *operands(mode), *[normal(3, 2, QUERIES, KEYS)] * learned
    ours = functools.partial(dot_product_attention, mask=AddedMask(added), precision=mode)

    def reference(query, key, value, bias=0.0):
        return as_written(query, key, value, bias + added)

    assert_close(family.value_and_grads(ours, *args), in_fp32(reference, *args), 4e-3)


def test_a_mask_outranks_any_bias_and_a_row_of_minus_infinity_is_uniform(family):
    zeros, value = np.zeros((20, 1, 32), np.float16), np.ones((20, 1, 32), np.float16)
    value[:, 0, 0] = np.arange(20)
    bias = np.resize(np.float32([-np.inf, LOWEST[0]]), (20, 1))
    attend = functools.partial(dot_product_attention, is_causal=True, precision="fp16_acc32")
    out, grads = family.value_and_grads(attend, zeros, zeros, value, bias)
    np.testing.assert_allclose(out[:, 0, 0], np.arange(20) / 2, rtol=2e-3)
    assert all(np.isfinite(grad).all() for grad in grads)


@pytest.mark.parametrize(
    "mode, shape",
    [
        (Mode.BF16, (1, 2, QUERIES, KEYS)),
        (Mode.TRUE_FP16, (2, 2, QUERIES, KEYS)),
        (Mode.FP16_ACC32, (1, 1, QUERIES, KEYS)),
        (Mode.FP16_ACC32, (1, 2, 1, KEYS)),
    ],
)
@pytest.mark.sampled(1)
def test_a_learned_bias_with_padding_a_cap_and_dropout(family, mode, shape):
    family.need(mode)
    args, key = (*operands(mode), normal(3, *shape, dtype=mode.dtype)), jax.random.key(0)
    mask = np.arange(KEYS) < np.array([60, 0 if shape[0] > 1 else 140])[:, None, None, None]
    options = dict(mask=mask, soft_cap=1.5, dropout_rate=0.25, dropout_rng=key, precision=mode)
    dropped = oracle.dropout_factors(key, 0.25, (2, 2, QUERIES, KEYS))

    def reference(query, key, value, bias):
        return oracle.attention(query, key, value, mask, bias, dropped, soft_cap=1.5)

    ours = family.value_and_grads(functools.partial(dot_product_attention, **options), *args)
    assert_close(ours, in_fp32(reference, *args), 2 * TOLERANCE[mode])


@pytest.mark.parametrize("cap", [2.0, 50.0])
@pytest.mark.sampled(1)
def test_packed_with_a_cap_and_a_scale(family, cap):
    qkv, causal = normal(0, 1, 130, 3 * 32, dtype=np.float16), np.tri(130, dtype=bool)
    options = dict(heads=1, scale=2 * 32**-0.5, soft_cap=cap, mask=causal, precision="fp16_acc32")

    def reference(qkv):
        query, key, value = jnp.split(qkv[:, :, None], 3, axis=-1)
        return oracle.attention(2 * query, key, value, causal, soft_cap=cap)[:, :, 0]

    ours = family.value_and_grads(functools.partial(packed_attention, **options), qkv)
    assert_close(ours, in_fp32(reference, qkv), 2e-3)


@pytest.mark.parametrize("implementation", [None, "xla", "cudnn"])
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.sampled(1)
def test_the_residual_is_that_of_jax_nn(family, implementation, has_bias):
    args = operands(Mode.FP16_ACC32, 64, 64)
    options = dict(is_causal=True, return_residual=True, query_seq_lengths=np.int32([64, 64]))
    options["bias"] = normal(3, 1, 2, 64, 64) if has_bias else None
    ours = functools.partial(dot_product_attention, implementation=implementation, **options)
    found = oracle.value_and_grads(functools.partial(ours, precision="fp16_acc32"), *args)
    expected = in_fp32(functools.partial(jax.nn.dot_product_attention, **options), *args)
    assert found[0][1].dtype == np.float16
    assert_close(found, expected, 2e-3)


@on(MMA_ON_CPU, MMA, HOPPER)
def test_a_frozen_bias_costs_no_gradient(family):
    def loss(*args):
        return dot_product_attention(*args, precision="true_fp16").sum()

    args = *operands(Mode.TRUE_FP16, 256, 256), normal(3, 256, 256)
    frozen, learned = (jax.jit(jax.grad(loss, own)).lower(*args).as_text() for own in (0, (0, 3)))
    assert "2x2x256x256xf16" in learned
    assert "2x2x256x256" not in frozen


def test_a_bias_in_fp64_is_added_in_fp32(family):
    """Under x64, NumPy's arrays keep that type."""
    mode = Mode.FP16_ACC32
    args = *operands(mode), normal(3, QUERIES, KEYS, dtype=np.float64)
    attend = functools.partial(dot_product_attention, precision=mode)
    with jax.enable_x64():
        ours = jax.device_get(family.value_and_grads(attend, *args))
    assert ours[1][3].dtype == np.float64
    assert_close(ours, in_fp32(as_written, *args), 2 * TOLERANCE[mode])
