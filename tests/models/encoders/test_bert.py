import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fp16gemm.models.encoders.bert import BertConfig, BertForMaskedLM, Embeddings

from fp16gemm import Policy, explain
from tests.support import oracle
from tests.support.oracle import assert_close, in_fp32, value_and_grads

# Wide and long enough for the fused kernels, where they exist.
CONFIG = BertConfig(300, 128, 2, 2, 256, max_positions=64)
RANDOM = np.random.default_rng(0)
BATCH = {
    "token_ids": RANDOM.integers(300, size=(8, 64)),
    "segment_ids": np.int32(np.arange(64) < RANDOM.integers(20, 65, size=(8, 1))),
    "masked_positions": RANDOM.integers(20, size=(8, 16)),
}


@pytest.fixture(scope="module")
def params():
    shapes = jax.eval_shape(BertForMaskedLM(CONFIG, Policy("fp32")).init, jax.random.key(0), BATCH)
    seeds = iter(range(99))

    def draw(path, like):
        return oracle.normal(next(seeds), *like.shape) / 16 + (path[-1].key == "scale")

    return jax.tree.map_with_path(draw, shapes)


def published_bert(variables):
    def linear(x, layer):
        return x @ layer["kernel"] + layer["bias"]

    def norm(x, layer):
        return oracle.layer_norm(x, layer["scale"], layer["bias"], 1e-12)

    top = variables["params"]
    tables, real = top["bert"]["embeddings"], BATCH["segment_ids"][:, None, None] > 0
    x = tables["word"][BATCH["token_ids"]] + tables["position"] + tables["token_type"][0]
    x = norm(x, tables["norm"])
    for layer in top["bert"]["layer_0"], top["bert"]["layer_1"]:
        qkv = [y.reshape(8, 64, 2, 64) for y in jnp.split(linear(x, layer["qkv"]), 3, axis=-1)]
        attended = oracle.attention(*qkv, real).reshape(x.shape)
        x = norm(x + linear(attended, layer["attention_output"]), layer["attention_norm"])
        hidden = jax.nn.gelu(linear(x, layer["intermediate"]), approximate=False)
        x = norm(x + linear(hidden, layer["output"]), layer["output_norm"])
    x = norm(jax.nn.gelu(linear(x, top["transform"]), approximate=False), top["transform_norm"])
    logits = x @ tables["word"].T + top["decoder_bias"]
    return jnp.take_along_axis(logits, BATCH["masked_positions"][..., None], axis=1)


@pytest.mark.parametrize("precision, tolerance", [("fp32", 1e-5), ("true_fp16", 1e-2)])
def test_logits_and_gradients(params, precision, tolerance):
    model = BertForMaskedLM(
        dataclasses.replace(CONFIG, remat=precision == "fp32"), Policy(precision)
    )
    ours = value_and_grads(lambda params: model.apply(params, BATCH), params)
    assert_close(ours, in_fp32(published_bert, params), tolerance)


def test_every_gemm_obeys_the_policy(params):
    model = BertForMaskedLM(CONFIG, Policy("true_fp16"))
    gemms = explain(jax.grad(lambda params: model.apply(params, BATCH).sum()), params)
    assert len(gemms) >= 3 * (2 * 6 + 2)
    assert {gemm.mode for gemm in gemms} == {"true_fp16"}


def test_fp8_leaves_attention_and_the_decoder_in_bf16(on_cpu, params):
    model = BertForMaskedLM(CONFIG, Policy("fp8"))
    modes = [gemm.mode for gemm in explain(lambda params: model.apply(params, BATCH), params)]
    assert modes == ["fp8", "bf16", "bf16", "fp8", "fp8", "fp8"] * 2 + ["fp8", "bf16"]


def test_embedding_gradients_are_summed_in_fp32():
    embeddings = Embeddings(dataclasses.replace(CONFIG, hidden_size=8), Policy("true_fp16"))

    def word_gradient(lookups):
        batch = {"token_ids": np.zeros((lookups, 1), np.int32)}
        variables = jax.jit(embeddings.init)(jax.random.key(0), batch, None)
        total = jax.grad(lambda v: 0.01 * embeddings.apply(v, batch, None)[..., 0].sum(dtype="f"))
        return jax.jit(total)(variables)["params"]["word"][0]

    assert_close(word_gradient(12500), 12500 * word_gradient(1), 1e-3)


def test_too_many_tokens(params):
    with pytest.raises(ValueError, match="65 tokens exceed the model's 64 positions"):
        BertForMaskedLM(CONFIG, Policy("fp32")).apply(params, {"token_ids": np.zeros((1, 65), int)})
