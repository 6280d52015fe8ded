"""LayerNorm and RMSNorm are found however they are written, with the sum before them."""

import functools

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from fp16gemm import with_precision
from tests.support.spellings import Writer, assert_keeps_its_meaning, found, placed

SIZES = {"b": 6, "t": 6, "f": 6}  # Alike, so that a wrong axis would broadcast too.
TWISTS = (
    "epsilon outside the root",
    "mean along another axis",
    "spread of another array",
    "centred by another's mean",
    "not centred",
    "half the mean",
    "fourth powers",
    "statistics stopped",
    "statistics returned",
    "spread transposed",
    "spread clamped above zero",
)


def write(seed, twist=None):
    w = Writer(seed)
    letters, epsilon = w.shuffled("btf"), w.pick(1e-6, 0.3)
    params = {name: w.array(letters, SIZES) + 0.5 for name in ("x", "residual")}
    params |= {name: w.array("f", SIZES) for name in ("scale", "bias", "input_bias")}
    axis, detour = letters.index("f"), w.detour()
    is_centred = twist is not None or w.pick(False, True)
    has_residual, returns_sum, has_input_bias, has_bias = w.random.random(4) < 0.6
    mean = w.pick(
        lambda x, axis=axis: x.mean(axis, keepdims=True),
        lambda x, axis=axis: jnp.expand_dims(x.sum(axis) * (1 / 6), axis),
    )
    square = w.pick(jnp.square, lambda x: x * x, lambda x: x**2, lambda x: jnp.abs(x) ** 2.0)
    divide = w.pick(
        lambda x, v: x * lax.rsqrt(v), lambda x, v: x / jnp.sqrt(v), lambda x, v: v**-0.5 * x
    )
    variance = w.pick(
        lambda x, centred: mean(square(centred)),
        lambda x, centred: jnp.maximum(0, mean(square(x)) - square(mean(x))),
        lambda x, centred: x.var(axis, keepdims=True),
        lambda x, centred: x.var(axis, keepdims=True, ddof=1),
    )
    scaled = w.pick(
        lambda y, s: y, lambda y, s: s * y, lambda y, s: y * (1 + s), lambda y, s: y * s * 2
    )

    def norm(params):
        x, other = params["x"], params["residual"]
        scale, bias, input_bias = (
            placed(params[k], "f", letters) for k in ("scale", "bias", "input_bias")
        )
        if has_residual:
            x = other + (x + input_bias if has_input_bias else x)
        x = detour(x)
        centre = {
            "mean along another axis": mean(x, (axis + 1) % 3),
            "centred by another's mean": mean(other),
            "not centred": 0,
            "half the mean": mean(x) / 2,
        }.get(twist, mean(x))
        centred = x - centre if is_centred else x
        spread = variance(x, x - mean(x)) if is_centred else mean(square(x))
        spread = {
            "spread of another array": variance(other, other - mean(other)),
            "fourth powers": mean(centred**4),
            "spread clamped above zero": jnp.maximum(spread - 1, 0) + 1,
            "statistics stopped": lax.stop_gradient(spread),
            "spread transposed": spread.swapaxes((axis + 1) % 3, (axis + 2) % 3),
        }.get(twist, spread)
        y = divide(centred, spread + epsilon)
        y = centred / (jnp.sqrt(spread) + 0.3) if twist == "epsilon outside the root" else y
        y = scaled(detour(y), scale) + bias if has_bias else scaled(y, scale)
        return y, (x if returns_sum else None), (spread if twist == "statistics returned" else None)

    return norm, params


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.sampled(6)
def test_any_spelling_is_found_and_keeps_its_meaning(seed):
    assert found(*write(seed)) == ({"norm": 1}, [])
    assert_keeps_its_meaning(*write(seed))


@pytest.mark.parametrize("twist", TWISTS)
@pytest.mark.sampled(3)
def test_one_changed_step_leaves_the_code_as_written(twist):
    case = write(TWISTS.index(twist), twist)
    operations, misses = found(*case)
    assert not operations and [name for name, _ in misses] == ["norm"]
    assert_keeps_its_meaning(*case)


class Joint(flax.linen.Module):
    @flax.linen.compact
    def __call__(self, x, residual):
        total = residual + flax.linen.Dropout(0.25, deterministic=False)(x)
        return flax.linen.LayerNorm()(total), total


def test_the_residual_sum_and_its_dropout_join_the_norm():
    x, residual = np.ones((64, 64), np.float32), Writer(0).normal(64, 64)
    params = {"LayerNorm_0": {"scale": x[0], "bias": 0 * x[0]}}

    def joint(key, x=x):
        return Joint().apply({"params": params}, x, residual, rngs={"dropout": key})

    wrapped = jax.jit(functools.partial(with_precision(joint, "fp32"), x=x))
    (out, total), (_, other) = map(wrapped, jax.random.split(jax.random.key(0)))
    assert "_uniform" not in str(wrapped.trace(jax.random.key(0)).jaxpr)  # No mask is drawn.
    kept = np.abs(total - residual) > 0.5
    assert abs(kept.mean() - 0.75) < 0.02 and (total != other).any()
    np.testing.assert_allclose(total - residual, kept / 0.75, atol=1e-6)
    np.testing.assert_allclose(out, jax.nn.standardize(total, epsilon=1e-6), atol=1e-5)


def test_a_result_that_is_the_next_residual_too_gets_both_gradients():
    def two_layers(params):
        x = params["x"]
        for _ in range(2):
            x = jax.nn.standardize(x + jnp.sin(x) * params["w"]) * params["w"]
        return x

    params = {"x": Writer(0).normal(4, 8), "w": Writer(1).normal(8)}
    assert found(two_layers, params) == ({"norm": 2}, [])
    assert_keeps_its_meaning(two_layers, params)


def test_a_scale_made_from_the_sum_does_not_wait_for_itself():
    def adaptive(params):
        total = params[0] + params[1]
        return jax.nn.standardize(total) * total[0] * total.max(axis=0)

    params = Writer(0).normal(3, 8), Writer(1).normal(3, 8)
    assert found(adaptive, params) == ({"norm": 1}, [])
    assert_keeps_its_meaning(adaptive, params)


def test_two_norms_of_one_sum_are_both_found():
    def parallel_block(params):
        x, residual, scales = params
        total = x + residual
        return [jax.nn.standardize(total) * scale for scale in scales]

    params = Writer(0).normal(3, 8), Writer(1).normal(3, 8), Writer(2).normal(2, 8)
    assert found(parallel_block, params) == ({"norm": 2}, [])
    assert_keeps_its_meaning(parallel_block, params)


def mask_returned(x, key):
    mask = jax.random.bernoulli(key, 0.5, x.shape) / 0.5
    return jax.nn.standardize(x * mask + jnp.sin(x)), mask


def masks_drawn_at_once(x, key):
    for mask in jnp.unstack(jax.random.bernoulli(key, 0.5, (2, *x.shape))):
        x = jax.nn.standardize(jnp.where(mask, x / 0.5, 0) + x)
    return x


@pytest.mark.parametrize("function", [mask_returned, masks_drawn_at_once])
def test_a_dropout_mask_that_has_other_uses_is_drawn_as_written(function):
    case = Writer(0).normal(4, 6), jax.random.key(0)
    assert "_uniform" in str(jax.make_jaxpr(with_precision(function, "fp32"))(*case))


def test_a_variance_may_be_returned_in_16_bits():
    def function(x):
        variance = jnp.square(x).mean(-1, keepdims=True) + 1e-5
        return x * lax.rsqrt(variance) @ x.T, variance.astype(jnp.bfloat16)

    wrapped = with_precision(function, "bf16", dtype=jnp.bfloat16)
    assert jax.jit(wrapped)(np.ones((2, 2), np.float32))[1][0] == 1


@pytest.mark.parametrize("exponent", [200, np.inf])
def test_a_high_power_is_not_taken_apart(exponent):
    function = with_precision(lambda x: (100 * x) ** exponent * x, "fp32")
    assert not jax.jit(function)(np.zeros(2, np.float32)).any()
