"""GPU code still lowers for CUDA, and the kernels are really in it. No GPU is needed."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from fp16gemm.models.commands.bench import train
from fp16gemm.models.training import step
from jax import lax

from fp16gemm import Mode, Policy, dot_product_attention, matmul, use_backend
from fp16gemm.backends import choice, hopper
from fp16gemm.backends.card import H100, card_for
from fp16gemm.models import bert

needs_kernels = pytest.mark.skipif(
    (reason := hopper.refusal(None, card_for("cuda"))) is not None, reason=f"no kernels: {reason}"
)


def for_cuda(function, *args):
    return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def test_cublas_takes_transposes_without_copies():
    x, w = jnp.ones((64, 32), jnp.float16), jnp.ones((32, 48), jnp.float16)
    with use_backend("cublas"):
        loss = jax.value_and_grad(lambda x, w: matmul(x, w, precision="true_fp16").sum(), (0, 1))
        text = for_cuda(loss, x, w)
    assert text.count("gpu_callback") == 3
    assert "stablehlo.transpose" not in text
    assert "dot_general" not in text


@pytest.mark.parametrize(
    "precision, bare",
    [
        (Mode.FP16_ACC32, None),
        (Mode.BF16, None),
        (Mode.TF32, lax.DotAlgorithmPreset.TF32_TF32_F32),
        (Mode.TF32X3, lax.DotAlgorithmPreset.TF32_TF32_F32_X3),
        (Mode.FP32, "highest"),
    ],
)
def test_xlas_modes_add_nothing_to_a_bare_dot(precision, bare):
    def operations(dot, precision):
        return re.findall(r"= (stablehlo.*)", for_cuda(partial(dot, precision=precision), x, x))

    x = jax.ShapeDtypeStruct((1024, 1024), precision.dtype)
    assert operations(matmul, precision) == operations(lax.dot, bare)


@needs_kernels
@pytest.mark.parametrize(
    "precision, length, attention_grad",
    [(Mode.TRUE_FP16, 128, "attention_grad_short"), (Mode.BF16, 256, "attention_grad")],
)
def test_bert_runs_on_the_kernels(monkeypatch, precision, length, attention_grad):
    monkeypatch.setattr(choice, "default_card", lambda: H100)
    config = bert.BertConfig(1000, 256, 1, 4, 512)
    model = bert.BertForMaskedLM(config, Policy(precision))
    state = jax.eval_shape(lambda: step.init_state(model, step.OptimizerConfig(), 0))
    batch = train.random_batch(config, 16, length)
    text = for_cuda(step.make_train_step(model, step.OptimizerConfig()), state, batch)
    kernels = set(re.findall(r"fp16gemm_([a-z_]+)", text))
    fused = {
        "attention",
        attention_grad,
        "norm",
        "norm_grad",
        "gemm_bias_gelu",
        "gemm_activation_grad",
    }
    assert kernels >= fused
    assert ("dot_general" in text) == (precision != Mode.TRUE_FP16)
    assert "callback" not in text


@needs_kernels
@pytest.mark.parametrize("queries, keys", [(200, 30), (30, 200)])
def test_attention_with_one_tile_on_one_side(monkeypatch, queries, keys):
    def loss(query, key):
        return dot_product_attention(query, key, key, precision="true_fp16").sum()

    monkeypatch.setattr(choice, "default_card", lambda: H100)
    args = [jax.ShapeDtypeStruct((2, n, 2, 64), jnp.float16) for n in (queries, keys)]
    assert "fp16gemm_attention_grad" in for_cuda(jax.grad(loss), *args)


@needs_kernels
def test_kernels_gelu_is_exact():
    from fp16gemm.backends.hopper.activations import VALUE_AND_SLOPE

    x = jnp.concatenate([jnp.linspace(-8, 8, 4001), jnp.array([-6e4, 6e4])])
    expected = jax.jvp(lambda x: jax.nn.gelu(x, approximate=False), (x,), (jnp.ones_like(x),))
    for ours, exact in zip(VALUE_AND_SLOPE["gelu"](x), expected, strict=True):
        assert jnp.abs(ours - exact).max() < 2e-6
