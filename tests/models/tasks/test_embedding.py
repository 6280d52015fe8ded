"""The embedder's losses, gradients and scores, against plain loops over the texts."""

import itertools
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special
from fp16gemm.models.errors import InputError
from fp16gemm.models.origin import SETTINGS, Origin
from fp16gemm.models.tasks import similarity
from fp16gemm.models.training.experiment import Experiment
from fp16gemm.models.training.settings import load_settings
from fp16gemm.models.training.step import (
    OptimizerConfig,
    init_state,
    make_train_step,
    outputs_in_pieces,
)

from fp16gemm import Policy
from tests.models.recorded import RECORDED, changed
from tests.support.oracle import assert_close

WORDS = ["the", "a", "in", "and of", "to the", "of a in the", "and", "to"]
RANDOM = np.random.default_rng(0)
# Texts repeat within and across the columns, and some rows have no negative.
ROWS = [
    {"text": a, "match": b, "miss": c if i % 3 else "", "grade": i % 4}
    for i, (a, b, c) in enumerate(RANDOM.choice(WORDS, (16, 3)).tolist())
]


@pytest.fixture
def experiment(workshop, tmp_path):
    def make(dropout=0, rows=ROWS, **settings):
        rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
        model = changed(RECORDED / "models" / "bert" / "mlm", tmp_path / "model", **rates)
        (data := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
        flags = {"task": "embed", "init_from": str(model), "pair_column": "match", "devices": 1}
        flags |= {"data": str(data), "eval_data": str(data), "batch_size": len(ROWS)}
        return Experiment(load_settings(flags | settings), Policy("fp32"), None)

    return make


def rivals(row, rows):
    """The texts that are negatives for a row."""
    belonging = {row["text"], *(x["match"] for x in rows if x["text"] == row["text"]), ""}
    return [x[key] for key in ("match", "miss") for x in rows if x[key] not in belonging]


def reference_loss(run, params, is_scored):
    special = run.tokenizer
    ids = [[special.cls_id, *x, special.sep_id] for x in special.encode(WORDS)]
    mask = np.arange(max(map(len, ids))) < np.c_[list(map(len, ids))]
    padded = np.zeros(mask.shape, np.int32)
    padded[mask] = np.concatenate(ids)
    hidden = run.model.apply({"params": params}, {"token_ids": padded, "attention_mask": mask})
    vectors = (hidden * mask[..., None]).sum(axis=1)
    vectors /= jnp.linalg.norm(vectors, axis=1, keepdims=True)
    logits = 20 * vectors @ vectors.T
    own = logits[
        tuple(np.array([[WORDS.index(x[key]) for x in ROWS] for key in ("text", "match")]))
    ]
    if is_scored:
        grades = np.array([row["grade"] for row in ROWS])
        return jnp.log1p((jnp.exp(own - own[:, None]) * (grades < grades[:, None])).sum())
    counts = np.array([list(map(rivals(row, ROWS).count, WORDS)) for row in ROWS])
    others = (jnp.exp(logits[np.array([WORDS.index(x["text"]) for x in ROWS])]) * counts).sum(
        axis=1
    )
    return (jnp.log(jnp.exp(own) + others) - own).mean()


@pytest.mark.parametrize(
    "settings",
    [
        {"negative_column": ["miss"]},
        {"negative_column": ["miss"], "devices": 4, "accumulation": 2},
        pytest.param({"label_column": "grade"}, marks=pytest.mark.thorough),
        pytest.param(
            {"label_column": "grade", "devices": 4, "pack": False}, marks=pytest.mark.thorough
        ),
    ],
    ids=["whole", "devices-and-pieces", "scored", "scored-devices"],
)
@pytest.mark.sampled(1)
def test_a_steps_loss_and_gradients(experiment, settings):
    run, recipe = experiment(**settings), OptimizerConfig(clip_norm=np.inf)
    params = jax.device_get(run.starting_state().params)
    reference = jax.value_and_grad(lambda x: reference_loss(run, x, "label_column" in settings))
    loss, grads = jax.jit(reference)(params)
    step = make_train_step(run.model, recipe, run.devices.mesh, run.settings.accumulation, run.task)
    state, metrics = step(init_state(run.model, recipe, 0, params), run.batches.train(0))
    assert float(metrics["loss"]) == pytest.approx(float(loss), rel=1e-5)
    # After one step, Adam's first moment is a tenth of the gradient.
    ours = optax.tree.scale(10, optax.tree.get(state.opt_state, "mu"))
    assert optax.tree.norm(optax.tree.sub(jax.device_get(ours), grads)) < 1e-4 * optax.tree.norm(
        grads
    )


@pytest.mark.thorough
def test_both_passes_over_a_piece_drop_the_same(experiment):
    run, key = experiment(dropout=0.3, pack=False, seq_len=16), jax.random.key(1)
    params, batch = run.starting_state().params, run.batches.train(0)

    def cached(params):
        return outputs_in_pieces(run.task, run.model, params, batch, key, 2)

    def kept(params):
        halves = jax.tree.map(lambda x: x.reshape(2, -1, *x.shape[1:]), batch)
        both = jax.lax.map(
            lambda x: run.task.outputs(run.model, params, *x), (halves, jax.random.split(key))
        )
        return jax.lax.collapse(both, 0, 2)

    def gradient(outputs):
        grads = jax.jit(jax.grad(lambda x: run.task.losses(outputs(x), batch["labels"]).sum()))(
            params
        )
        return grads["embeddings"]

    assert_close(gradient(cached), gradient(kept), 1e-4)


def test_a_large_batch_is_cut_into_pieces_by_itself(experiment):
    run = experiment(batch_size=256)
    batch, state = run.batches.train(0), run.state_shapes

    def has_pieces(piece_tokens):
        step = make_train_step(run.model, run.optimizer, task=run.task, piece_tokens=piece_tokens)
        return any(x.primitive.name == "scan" for x in step.trace(state, batch).jaxpr.eqns)

    assert [has_pieces(x) for x in (run.piece_tokens, batch["token_ids"].size - 1)] == [False, True]


@pytest.mark.parametrize("seed", range(3))
def test_losses_and_scores_on_random_texts(on_cpu, monkeypatch, seed):
    monkeypatch.setattr(similarity, "_ANCHORS_AT_ONCE", 8)
    monkeypatch.setattr(similarity, "_SCORES_AT_ONCE", 200)
    random = np.random.default_rng(seed)
    table = np.float32(random.normal(size=(30, 4)))
    table /= np.linalg.norm(table, axis=1, keepdims=True)
    keys = random.integers(30, size=(3, 21))
    keys[2, ::4] = -1
    rows = [
        dict(zip(("text", "match", "miss"), (a, b, "" if c < 0 else c), strict=True))
        for a, b, c in keys.T
    ]

    def logits(row, others):
        return 20 * table[[row["match"], *others]] @ table[row["text"]]

    expected = [-scipy.special.log_softmax(logits(row, rivals(row, rows)))[0] for row in rows]
    losses = jax.jit(similarity.in_batch_losses)(table[keys], keys)
    np.testing.assert_allclose(losses, expected, atol=1e-4)

    lists = [logits(row, set(rivals(row, rows))) for row in rows]
    ranks = np.array([(x >= x[0]).sum() for x in lists])
    assert similarity.retrieval_scores(table[keys], keys) == pytest.approx(
        {
            "eval_loss": np.mean([-scipy.special.log_softmax(x)[0] for x in lists]),
            "recall@1": np.mean(ranks == 1),
            "recall@10": np.mean(ranks <= 10),
            "mrr": np.mean(1 / ranks),
        },
        rel=1e-5,
    )

    cosines, grades = table[keys[0], 0], keys[1] % 4
    pairs = itertools.permutations(range(21), 2)
    gaps = [20 * (cosines[j] - cosines[i]) for i, j in pairs if grades[i] > grades[j]]
    loss = jax.jit(similarity.ranking_loss)(cosines, grades)
    assert loss == pytest.approx(scipy.special.logsumexp([0, *gaps]), rel=1e-5)


def test_a_model_that_maps_every_text_to_one_vector_finds_nothing():
    keys = np.arange(8).reshape(2, 4)
    scores = similarity.retrieval_scores(np.ones((2, 4, 1)), keys)
    assert (scores["recall@1"], scores["recall@10"], scores["mrr"]) == (0, None, 1 / 4)


@pytest.mark.parametrize(
    ("extra", "settings", "cause"),
    [
        ({"label": "contradiction"}, {}, "line 1: the label 'contradiction' is not a number.*none"),
        ({"score": 1}, {}, "every pair has the same 'score'"),
        ({"label": 1}, {"negative_column": ["miss"]}, "take no --negative-column"),
        ({}, {"pair_column": "none"}, "needs --pair-column"),
        ({}, {"label_column": "label"}, "no column 'label'"),
        ({}, {"batch_size": 1}, "--batch-size above 1"),
        ({"match": " "}, {}, "every row has an empty value"),
    ],
)
def test_pairs_that_may_not_belong_together_are_refused(experiment, extra, settings, cause):
    with pytest.raises(InputError, match=cause):
        experiment(rows=[row | extra for row in ROWS], **settings)


def test_scores_that_the_first_row_lacks_are_not_passed_over(experiment):
    with pytest.raises(InputError, match="line 1: no column 'score'"):
        experiment(rows=[ROWS[0], *(row | {"score": row["grade"]} for row in ROWS)])


def test_a_column_of_scores_that_the_run_ignored_stays_ignored(tmp_path):
    (data := tmp_path / "a.csv").write_text("text,match,label\na,b,1\n")
    settings = {"pair_column": "match", "label_column": ["none"]}
    origin = Origin("embed", settings=settings)
    assert origin.settings_for({"data": str(data)}, SETTINGS, {}) == settings


def test_a_share_to_hold_out_beside_a_file_for_that_is_not_passed_over(experiment, caplog):
    experiment(held_out=0.2)
    assert "--held-out does nothing" in caplog.text
