"""Dense layers and MLPs against plain references, on every implementation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fp16gemm import Mode, Policy, dense, explain, feed_forward, linen, use_backend, use_precision
from fp16gemm.ops.mlp import mlp
from fp16gemm.runtime.card import default_card
from tests.support.families import MMA, MMA_ON_CPU, REFERENCE, on
from tests.support.oracle import TOLERANCE, assert_close, in_fp32, normal

ACTIVATIONS = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "maximum": lambda x: jnp.maximum(x, 0),
    "silu": jax.nn.silu,
}


def need_gemm_kernel(family):
    if family.backend and (lack := default_card().lacks((8, 0))):
        pytest.skip(f"no GEMM kernel: {lack}")


def test_dense(family):
    need_gemm_kernel(family)
    args = normal(0, 3, 67, 128, dtype=np.float16), normal(1, 128, 320), normal(2, 320)
    ours = family.value_and_grads(functools.partial(dense, precision="true_fp16"), *args)
    assert_close(ours, in_fp32(lambda x, w, b: x @ w + b, *args), TOLERANCE["true_fp16"])


@pytest.mark.parametrize("width", [64, 768])
def test_a_bias_gradient_is_summed_in_fp32(family, width):
    need_gemm_kernel(family)
    x, kernel = np.zeros((256, 64), np.float16), np.zeros((64, width), np.float32)

    def gradient(bias):
        pullback = jax.vjp(lambda bias: dense(x, kernel, bias, precision="true_fp16"), bias)[1]
        return pullback(jnp.full((256, width), 512, jnp.float16))[0]

    np.testing.assert_array_equal(family.run(gradient, kernel[0]), 131072)


def check_mlp(family, precision, activation, gated, has_bias, width=128, inner=192):
    family.need(precision)
    x, up = (
        normal(0, 3, 57, width, dtype=precision.dtype),
        normal(1, width, inner * (1 + gated)) / 8,
    )
    bias = normal(2, inner * (1 + gated)) if has_bias else None
    if activation in ("relu", "maximum"):  # Exact sums, so that no rounding flips a slope.
        x, up = np.round(x).astype(x.dtype), np.round(8 * up) / 8

    def reference(x, up, bias, down):
        before, activate = x @ up + (bias if has_bias else 0), ACTIVATIONS[activation]
        if gated:
            return activate(before[..., :inner]) * before[..., inner:] @ down
        return activate(before) @ down

    args = x, up, bias, normal(3, inner, width) / 24
    ours = functools.partial(mlp, activation=activation, gated=gated, precision=precision)
    expected, tolerance = in_fp32(reference, *args), 1.5 * TOLERANCE[precision]
    assert_close(family.value_and_grads(ours, *args), expected, tolerance)
    return ours, args


@pytest.mark.parametrize(
    "precision, activation, gated, has_bias",
    [
        (Mode.TRUE_FP16, "gelu", False, True),
        (Mode.BF16, "gelu_tanh", False, True),
        (Mode.FP16_ACC32, "relu", False, False),
        (Mode.TRUE_FP16, "silu", True, False),
        (Mode.BF16, "gelu", True, True),
        (Mode.FP16_ACC32, "maximum", False, False),
    ],
)
@pytest.mark.sampled(1)
def test_mlp(family, precision, activation, gated, has_bias):
    need_gemm_kernel(family)
    check_mlp(family, precision, activation, gated, has_bias, inner=320 if gated else 192)


@on(REFERENCE)
@pytest.mark.parametrize("gated", [False, True])
def test_a_large_hidden_layer_is_padded_to_whole_tiles(family, gated, monkeypatch):
    monkeypatch.setattr("fp16gemm.ops.mlp._REPAYS_PADDING", 100)
    ours, args = check_mlp(family, Mode.FP16_ACC32, "silu", gated, True, width=32, inner=100)
    assert "f16[128,32]" in str(jax.make_jaxpr(ours)(*args))


def test_mlp_without_gradients(family):
    need_gemm_kernel(family)
    x, eye = np.linspace(-8, 8, 128 * 64, dtype=np.float16).reshape(128, 64), np.eye(64)
    out = family.run(lambda x: feed_forward(x, eye, None, eye, precision="true_fp16"), x)
    # One rounding of the exact GELU. The tanh form would be four times as far off.
    np.testing.assert_allclose(out, ACTIVATIONS["gelu"](np.float32(x)), rtol=5e-4, atol=2e-6)


@on(REFERENCE)
def test_mlp_in_a_mode_without_kernels(family):
    check_mlp(family, Mode.FP32, "gelu", False, True)


@on(MMA_ON_CPU, MMA)
@pytest.mark.parametrize("gated", [False, True])
def test_mlp_on_a_librarys_products(family, gated):
    with use_backend(None), pytest.MonkeyPatch.context() as patch:
        patch.setenv("FP16GEMM_CAPABILITY", "7.5" if default_card().capability < (8, 0) else "8.9")
        ours, args = check_mlp(family, Mode.FP16_ACC32, "silu", gated, True, 72, 280)
        assert {row.backend for row in explain(ours, *args)} == {"xla"}


@pytest.mark.parametrize(
    "forward, backward", [("true_fp16", "fp16_acc32"), ("fp16_acc32", "true_fp16")]
)
def test_accumulators_of_the_fused_gemms(family, forward, backward):
    need_gemm_kernel(family)
    # Sums land far out on GELU's straight part, and one entry of a kernel reads them off.
    terms, policy = np.tile(np.float16([2048] + [1 / 32] * 63), (128, 1)), Policy(forward, backward)
    ones, pick, zeros = np.ones((64, 64), np.float32), np.eye(64, dtype=np.float32), np.zeros(64)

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
    assert [set(np.unique(x)) for x in family.run(sums, terms, terms)] == [
        {value} for value in expected
    ]


def test_kernels_take_slices_of_stacked_weights(family):
    need_gemm_kernel(family)
    args = normal(0, 130, 64, dtype=np.float16), normal(1, 3, 64, 64) / 8, normal(2, 3, 68)

    def stack(layer, x, kernels, biases):
        return jax.lax.scan(lambda x, w: (layer(x, w[0], w[1][4:]), x), x, (kernels, biases))

    ours = functools.partial(stack, functools.partial(dense, precision="fp16_acc32"))
    reference = functools.partial(stack, lambda x, kernel, bias: x @ kernel + bias)
    assert_close(family.value_and_grads(ours, *args), in_fp32(reference, *args), 2e-3)


@on(MMA_ON_CPU, MMA)
@pytest.mark.parametrize("name", ["gelu", "gelu_tanh"])
def test_the_stand_in_for_gelu_rounds_once_in_a_mode(family, name):
    x = np.linspace(-8, 8, 3 * 67 * 72, dtype=np.float16).reshape(3, 67, 72)
    ours = functools.partial(linen.gelu, approximate=name == "gelu_tanh")
    np.testing.assert_array_equal(ours(x), ACTIVATIONS[name](x))
    with use_precision("true_fp16"):
        found = family.value_and_grads(ours, x)
    assert_close(found, in_fp32(ACTIVATIONS[name], x), 4e-4)
    # Flax's own, in fp16 throughout, is far off in the tail.
    np.testing.assert_allclose(found[0], ACTIVATIONS[name](np.float32(x)), rtol=5e-4, atol=2e-6)


def test_gelu_is_exact():
    one = jnp.ones((1, 1))
    gelu = feed_forward(one, one, None, one, precision="fp32")
    assert gelu[0, 0] == pytest.approx(0.841345, abs=1e-6)


def test_bad_shapes_are_named():
    with pytest.raises(ValueError, match=r"up_bias must be \(8,\): \(4,\)"):
        feed_forward(jnp.ones((2, 4)), jnp.ones((4, 8)), jnp.ones(4), jnp.ones((8, 4)))
