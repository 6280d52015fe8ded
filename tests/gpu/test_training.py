"""Whole models train on the GPU, step for step as they do in fp32 on the CPU.

Every size is large enough for the fused kernels, whichever family the card gets.
"""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental.compilation_cache import compilation_cache

import fp16gemm
from fp16gemm import cli
from fp16gemm.dispatch import quick_compile

pytestmark = pytest.mark.gpu

MODES = ["true_fp16", "fp16_acc32", pytest.param("bf16", marks=pytest.mark.needs_mode("bf16"))]
CONFIG = """
text = ["text.txt"]
steps = 12
batch_size = 4
seq_len = 192
learning_rate = 2e-3
devices = 1

[model]
vocab_size = 64
hidden_size = 128
num_layers = 2
num_heads = 2
intermediate_size = 256
max_positions = 192
"""


def on_the_cpu():
    return jax.default_device(jax.devices("cpu")[0])


def check_losses(losses, exact):
    assert exact[-1] < 0.8 * exact[0]
    np.testing.assert_allclose(losses, exact, rtol=5e-3)
    assert not np.array_equal(losses, exact)


@pytest.fixture
def train(tmp_path, monkeypatch):
    """`train(precision)` runs `fp16gemm train`, and returns its losses and its summary."""
    monkeypatch.chdir(tmp_path)
    words = np.random.default_rng(0).choice(["the"] * 6 + ["cat", "dog", "sat", "ran"], (300, 40))
    (tmp_path / "text.txt").write_text("\n\n".join(map(" ".join, words)))
    (tmp_path / "config.toml").write_text(CONFIG)

    def train(precision):
        flags = ["--config", "config.toml", "--precision", precision, "--out", precision]
        assert cli.main(["train", *flags]) == 0
        rows = map(json.loads, (tmp_path / precision / "metrics.jsonl").read_text().splitlines())
        summary = json.loads((tmp_path / precision / "summary.json").read_text())
        return [row["loss"] for row in rows], summary

    # On a GPU the trainer turns on JAX's compilation cache, for the whole process.
    before = {name: value for name, value in jax.config.values.items() if "_cache" in name}
    yield train
    for name, value in before.items():
        if jax.config.values[name] != value:
            jax.config.update(name, value)
    compilation_cache.reset_cache()


@pytest.mark.parametrize(
    "precision, is_small",
    [
        ("true_fp16", True),
        ("true_fp16", False),
        ("fp16_acc32", False),
        pytest.param("bf16", True, marks=pytest.mark.needs_mode("bf16")),
    ],
)
def test_the_trainer_on_packed_documents_with_dropout(train, monkeypatch, precision, is_small):
    if not is_small:  # It then gets the kernels of a large step.
        monkeypatch.setattr(quick_compile, "suits", lambda *_: False)
    losses, summary = train(precision)
    assert (summary["precision"], summary["skipped"]) == (precision, 0)
    assert "emulate" not in summary["backend"]
    with on_the_cpu():
        check_losses(losses, train("fp32")[0])


def decoder_losses(precision):
    """A small decoder learns a fixed batch, with grouped heads, RoPE, a window and SwiGLU."""
    model = fp16gemm.linen.Transformer(
        num_layers=2,
        num_heads=2,
        mlp_features=256,
        num_kv_heads=1,
        norm="rms",
        norm_first=True,
        use_bias=False,
        activation="silu",
        gated=True,
        rope_theta=10000,
        causal=True,
        window=(100, 0),
        precision=precision,
    )
    random = np.random.default_rng(0)
    tokens = np.int32(np.minimum(random.geometric(0.3, (2, 257)), 63))
    embedding = np.float32(random.normal(0, 0.1, (64, 128)))
    optimizer = fp16gemm.with_loss_scale(optax.sgd(0.01), fp16gemm.LossScale(2**10))

    def loss_of(params):
        table = params["embedding"]
        hidden = model.apply(params["decoder"], table[tokens[:, :-1]])
        losses = fp16gemm.linear_cross_entropy(hidden, table.T, tokens[:, 1:], precision=precision)
        return losses.mean()

    @jax.jit
    def start():
        decoder = model.init(jax.random.key(0), jnp.zeros((1, 1, 128)))
        params = {"embedding": jnp.asarray(embedding), "decoder": decoder}
        return params, optimizer.init(params)

    @jax.jit
    def step(params, state):
        def scaled(params):
            loss = loss_of(params)
            return fp16gemm.scale_loss(loss, state), loss

        grads, loss = jax.grad(scaled, has_aux=True)(params)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    (params, state), losses = start(), []
    for _ in range(8):
        params, state, loss = step(params, state)
        losses.append(float(loss))
    return losses


@pytest.mark.parametrize("precision", MODES)
def test_a_decoder(precision):
    losses = decoder_losses(precision)
    with on_the_cpu():
        check_losses(losses, decoder_losses("fp32"))
