import dataclasses

import jax
import numpy as np
import optax
import pytest
from fp16gemm.models.encoders.bert import BertConfig, BertForMaskedLM
from fp16gemm.models.tasks import TASKS
from fp16gemm.models.tasks.scoring import cross_entropy
from fp16gemm.models.training.step import OptimizerConfig, init_state, make_train_step

from fp16gemm import Policy
from tests.support.oracle import assert_close, normal

MODEL = BertForMaskedLM(BertConfig(50, 16, 1, 2, 32, 8, 2, 0.0, 0.0), Policy("fp16_acc32"))
OPTIMIZER = OptimizerConfig(1e-2, warmup_steps=1, weight_decay=0.0)
STEP = make_train_step(MODEL, OPTIMIZER)


@pytest.fixture(scope="module")
def start():
    state = jax.device_get(init_state(MODEL, OPTIMIZER, seed=0))
    return state.replace(loss_scale=state.loss_scale.replace(scale=np.float32(128)))


def batch(real_rows, rows=3):
    """Later rows are all padding, and have no labels."""
    tokens, real = np.arange(8 * rows).reshape(rows, 8), np.arange(rows)[:, None] < real_rows
    return {
        "token_ids": tokens,
        "segment_ids": np.int32(real) * np.ones_like(tokens),
        "masked_positions": tokens[:, :2] % 8,
        "labels": np.where(real, tokens[:, :2], -1),
    }


def test_loss_is_optaxs():
    logits, labels = normal(0, 6, 11), np.array([3, -1, 0, 10, -1, 5])

    def expected(logits):
        return optax.softmax_cross_entropy_with_integer_labels(
            logits[labels >= 0], labels[labels >= 0]
        ).sum()

    ours = jax.jit(jax.value_and_grad(lambda x: cross_entropy(x, labels).sum()))(logits)
    assert_close(ours, jax.jit(jax.value_and_grad(expected))(logits), 1e-6)


@pytest.mark.parametrize("size", [0.01, 10])
def test_optimizer_is_optaxs_clipped_adamw(size):
    shapes = [(3, 4), (4,), (3, 4), (4, 3), (4,)]
    params, grads = ([normal(i + j, *shape) for i, shape in enumerate(shapes)] for j in (0, 9))
    # A decay this strong shows in every update: matrices have it, and vectors do not.
    config = dataclasses.replace(OPTIMIZER, weight_decay=0.5)
    mask = [True, False, True, True, False]
    adamw = optax.adamw(config.schedule, eps=1e-6, weight_decay=0.5, mask=mask)
    ours, theirs = (
        optimizer.update(optax.tree.scale(size, grads), optimizer.init(params), params)
        for optimizer in (config.build(), optax.chain(optax.clip_by_global_norm(1.0), adamw))
    )
    # Checkpoints name the state's arrays by their paths.
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    assert_close(ours, theirs, 1e-6)


def test_schedule():
    schedule = OptimizerConfig(1.0, warmup_steps=2, total_steps=6).schedule
    np.testing.assert_allclose(schedule(np.arange(8)), [0.5, 1, 1, 0.75, 0.5, 0.25, 0, 0])


@pytest.mark.thorough
def test_nothing_to_predict_gives_no_loss_and_no_update(start):
    state, metrics = STEP(start, batch(real_rows=0))
    assert (metrics["loss"], metrics["grad_norm"], metrics["skipped"]) == (0, 0, False)
    jax.tree.map(np.testing.assert_array_equal, state.params, start.params)


@pytest.mark.thorough
def test_a_row_of_padding_changes_no_gradient(start):
    # After one step, Adam's first moment is the gradient times a constant.
    padded, bare = (
        optax.tree.get(STEP(start, batch(2, rows))[0].opt_state, "mu") for rows in (3, 2)
    )
    assert optax.tree.norm(bare) > 0.01
    assert_close(padded, bare, 2e-3)


def test_overflow_skips_the_step(start):
    start = start.replace(loss_scale=start.loss_scale.replace(scale=np.float32(2**24)))
    state, metrics = STEP(start, batch(3))
    assert metrics["skipped"]
    assert (state.step, state.loss_scale.skipped, state.loss_scale.scale) == (1, 1, 2**23)
    before, after = ((s.params, s.opt_state) for s in (start, state))
    jax.tree.map(np.testing.assert_array_equal, after, before)


def test_each_device_draws_its_own_dropout(on_cpu, monkeypatch):
    draws = []

    def loss(self, model, params, batch, key):
        jax.debug.callback(lambda x: draws.append(float(x)), jax.random.uniform(key))
        return params["decoder_bias"].sum()

    monkeypatch.setattr(type(TASKS["mlm"]), "loss", loss)
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), ("data",))
    state = init_state(MODEL, OPTIMIZER, 0, {"decoder_bias": np.zeros(2, np.float32)})
    jax.block_until_ready(make_train_step(MODEL, OPTIMIZER, mesh, 2)(state, batch(4, rows=4)))
    jax.effects_barrier()
    assert len(set(draws)) == 4
