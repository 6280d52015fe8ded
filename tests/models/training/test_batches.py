"""Packing moves a step's examples and changes nothing else. The recipe is no part of a program."""

import json

import jax
import numpy as np
import pytest
from fp16gemm.models.training import batches
from fp16gemm.models.training.experiment import Experiment
from fp16gemm.models.training.programs import Layout, Programs
from fp16gemm.models.training.settings import flag_name, load_settings

from fp16gemm import Policy
from tests.support.oracle import assert_close

LABELS = {
    "classify": lambda words: words[0],
    "regress": lambda words: len(words) / 3 - 1,
    "multilabel": lambda words: sorted(set(words)),
    "tag": lambda words: ["B-PET" if word == "cat" else "O" for word in words],
}


@pytest.fixture(scope="module")
def flags_for(workshop, tmp_path_factory):
    """Mostly short texts, and a few that fill a row."""
    folder, random = tmp_path_factory.mktemp("tables"), np.random.default_rng(0)
    lengths = random.choice([1, 2, 3, 4, 14], 300, p=[0.4, 0.3, 0.15, 0.1, 0.05])
    texts = [random.choice(["cat", "dog", "mat"], length).tolist() for length in lengths]
    config = folder / "config.toml"
    config.write_text(workshop.without_dropout.read_text().replace("text = ", "# "))

    def flags(task):
        data = folder / f"{task}.jsonl"
        rows = [
            {"text": words if task == "tag" else " ".join(words), "label": LABELS[task](words)}
            for words in texts
        ]
        data.write_text("\n".join(map(json.dumps, rows)))
        named = {"config": str(config), "task": task, "data": str(data)}
        return named | {"batch_size": 32, "held_out": 0.4, "devices": 1}

    return flags


def experiment(flags, **changes):
    return Experiment(load_settings(flags | changes), Policy("fp32"), None)


def examples_in(*some_batches):
    """Each example's tokens, positions and label, in a fixed order."""
    found = []
    for batch in some_batches:
        for row, slot in np.argwhere(batch["labels"] >= 0):
            own = batch["segment_ids"][row] == slot + 1
            assert own.argmax() == batch["example_starts"][row, slot]
            parts = (batch[name][row, own].tolist() for name in ("token_ids", "positions"))
            found.append((*parts, batch["labels"][row, slot]))
    return sorted(found)


@pytest.mark.parametrize("margin", [batches._MARGIN, -1, -4])
def test_a_packed_batch_holds_the_padded_ones_examples(flags_for, monkeypatch, margin):
    monkeypatch.setattr(batches, "_MARGIN", margin)  # the tighter, the more batches overflow
    run = experiment(flags_for("classify"), accumulation=2)
    packed = [run.batches.train(step) for step in range(60)]
    for step, batch in enumerate(packed):
        assert examples_in(batch) == examples_in(run.data.batch(step))
    assert examples_in(*run.batches.held_out()) == examples_in(*run.data.eval_batches())
    assert len({batch["labels"].shape for batch in run.batches.held_out()}) == 1

    shapes = sorted({batch["labels"].shape for batch in packed})
    assert [batch["labels"].shape for batch in run.batches.samples(range(60))] == shapes
    assert {batch["labels"].shape for batch in run.batches.samples(range(10**9))} >= set(shapes)
    assert all(rows % 2 == 0 for rows, _ in shapes)
    assert len(shapes) > 1 if margin < 0 else shapes[0][0] <= 16


@pytest.mark.parametrize("task", ["regress", "multilabel", "tag"])
def test_the_loss_is_the_padded_batchs(flags_for, task):
    run = experiment(flags_for(task))
    random = np.random.default_rng(0)  # weights large enough for every token to matter
    params = jax.tree.map(
        lambda x: random.standard_normal(x.shape, x.dtype), run.state_shapes.params
    )

    def loss(batch):
        return run.task.loss(run.model, params, batch), run.task.count(batch)

    packed, padded = run.batches.train(3), run.data.batch(3)
    assert packed["token_ids"].size <= padded["token_ids"].size / 2
    sent = jax.jit(lambda joined: loss(Layout.of(packed).split(joined)))(Layout.join(packed))
    assert_close(sent, jax.jit(loss)(padded), 1e-5)


@pytest.mark.thorough
def test_a_packed_run_on_two_devices_follows_the_padded_one(
    workshop, flags_for, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(batches, "_MARGIN", 0)  # so that the run changes between two shapes
    flags = [x for key, value in flags_for("classify").items() for x in (flag_name(key), value)]
    flags += ["--precision", "fp32", "--steps", 12]
    padded = workshop.train(tmp_path / "padded", *flags, "--no-pack")
    packed = workshop.train(tmp_path / "packed", *flags, "--devices", 2)
    assert "32 examples packed into 12 x 16 tokens" in capsys.readouterr().out
    for name in ("loss", "grad_norm"):
        np.testing.assert_allclose(packed.column(name), padded.column(name), rtol=1e-3)
    assert packed.summary["eval_loss"] == pytest.approx(padded.summary["eval_loss"], rel=1e-3)

    data = experiment(flags_for("classify")).data
    for row in packed.metrics:
        real = (data.batch(row["step"] - 1)["token_ids"] != 0).mean()
        assert row["real_tokens_per_s"] / row["tokens_per_s"] == pytest.approx(real, rel=1e-2)


def test_another_recipe_seed_and_length_give_the_same_programs(flags_for, monkeypatch):
    texts = []
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda self, _: texts.append(self.as_text()))
    monkeypatch.setattr("fp16gemm.models.training.devices.Devices.check_step_fits", lambda *_: 0)

    def programs(**changes):
        texts.clear()
        with Programs(experiment(flags_for("classify"), **changes)).compiling():
            pass
        return sorted(texts)

    usual = programs()
    recipe = {"learning_rate": 3e-4, "warmup": 0.5, "weight_decay": 0, "clip_norm": 2}
    assert len(usual) == 2 and programs(seed=5, epochs=7, **recipe) == usual
    assert programs(accumulation=2) != usual
