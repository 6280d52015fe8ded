import io
import os
import shutil
import signal
from pathlib import Path

import jax
import numpy as np
import pytest
from fp16gemm.models.commands import train
from fp16gemm.models.errors import InputError
from fp16gemm.models.pretrained import load_pretrained
from fp16gemm.models.tasks import TASKS
from fp16gemm.models.tasks.masked_lm import MaskFilling
from fp16gemm.models.training.best import Best, is_better
from fp16gemm.models.training.checkpoint import Checkpoint, import_orbax
from fp16gemm.models.training.experiment import Experiment
from fp16gemm.models.training.loop import Loop
from fp16gemm.models.training.settings import load_settings
from safetensors.numpy import save_file

from fp16gemm import LossScale, Policy

FP16 = ("--precision", "true_fp16")


def start_with_overflows(patch):
    """So that the loss scale has a history that a resumed run could forget."""
    patch.setattr(LossScale, "for_precision", lambda _: LossScale(scale=np.float32(2**23)))


@pytest.fixture(scope="module")
def unbroken(workshop, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        start_with_overflows(patch)
        return workshop.train(tmp_path_factory.mktemp("unbroken"), *FP16, "--save-every", 11)


@pytest.fixture
def stopped(workshop, unbroken, tmp_path):
    """What a kill after the checkpoint at step 11 leaves behind."""
    out = shutil.copytree(unbroken.path, tmp_path / "runs" / "stopped")
    (out / "checkpoints" / "step_20").rename(out / "checkpoints" / ".partial-0123abcd-step_20")
    shutil.rmtree(out / "model")
    with (out / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 2')
    return workshop.run(out)


def signal_before_step(patch, last, signal_number):
    make_batch = Loop.batch

    def batch(self, step):
        if step == last:
            signal.raise_signal(signal_number)
        return make_batch(self, step)

    patch.setattr(Loop, "batch", batch)


def assert_same_run(run, other):
    for name in ("step", "loss", "loss_scale", "skipped"):
        assert run.column(name) == other.column(name)
    np.testing.assert_equal(run.weights, other.weights)


@pytest.mark.thorough
def test_nothing_compiles_once_training_has_begun(workshop, tmp_path, monkeypatch, caplog):
    train = Loop._train

    def watched(*args):
        with jax.log_compiles():
            return train(*args)

    monkeypatch.setattr(Loop, "_train", watched)
    assert workshop.train(tmp_path, "--steps", 3).column("step") == [1, 2, 3]
    assert "Compiling" not in caplog.text


def test_11_steps_a_kill_and_9_more_are_20_steps(stopped, unbroken, tmp_path, monkeypatch):
    assert unbroken.column("loss_scale")[11] not in (2**23, LossScale().scale)
    monkeypatch.chdir(tmp_path)
    assert train.main(["--resume"]) == 0
    assert_same_run(stopped, unbroken)
    assert not list(stopped.path.rglob(".partial-*"))


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.thorough
def test_a_signal_saves_and_exits(workshop, unbroken, tmp_path, monkeypatch, signal_number):
    with monkeypatch.context() as patch:
        start_with_overflows(patch)
        signal_before_step(patch, 9, signal_number)
        run = workshop.train(tmp_path, *FP16, status=128 + signal_number)
    assert len(run.metrics) < 20
    assert (tmp_path / "checkpoints" / f"step_{len(run.metrics)}").exists()
    assert_same_run(workshop.train(tmp_path, "--resume"), unbroken)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGHUP])
@pytest.mark.sampled(1)
def test_a_stop_is_saved_though_the_outputs_reader_is_gone(
    workshop, tmp_path, monkeypatch, signal_number
):
    """Ctrl-C reaches `tee` too, and a launcher may pass it on a second time."""
    reader, writer = os.pipe()
    make_batch = Loop.batch

    def batch(self, step):
        if step == 4:
            os.close(reader)
            signal.raise_signal(signal_number)
            signal.raise_signal(signal_number)
        return make_batch(self, step)

    monkeypatch.setattr(Loop, "batch", batch)
    with io.TextIOWrapper(io.FileIO(writer, "w")) as pipe, monkeypatch.context() as patch:
        patch.setattr("sys.stdout", pipe)
        patch.setattr("sys.stderr", pipe)
        workshop.train(tmp_path, *FP16, "--eval-every", 5, status=128 + signal_number)
    assert (tmp_path / "checkpoints" / "step_5").exists()


def test_a_run_whose_every_step_overflows_fails_and_names_the_mode(
    workshop, unbroken, tmp_path, capsys
):
    model = shutil.copytree(unbroken.path / "model", tmp_path / "model")
    name = "bert.encoder.layer.0.intermediate.dense.bias"
    save_file(unbroken.weights | {name: unbroken.weights[name] + 1e5}, model / "model.safetensors")
    run = workshop.train(tmp_path / "run", *FP16, "--init-from", model, status=1)
    assert "in all 20 step(s) in true_fp16" in (error := capsys.readouterr().err)
    assert "--precision bf16" in error and not (run.path / "model").exists()


def with_losses(patch, *losses):
    remaining = iter(losses)
    patch.setattr(MaskFilling, "scores", lambda *_: {"eval_loss": next(remaining)})


def test_keeping_the_best_on_resuming_counts_the_finished_run(
    workshop, unbroken, tmp_path, monkeypatch
):
    out = shutil.copytree(unbroken.path, tmp_path / "run")
    with_losses(monkeypatch, 2.0, 2.0, *[3.0] * 4)
    run = workshop.train(out, "--resume", "--keep-best", "--steps", 30)
    assert [row["step"] for row in run.metrics if "eval_loss" in row] == [20, 21, 24, 27, 30]
    assert run.summary["best_step"] == 20 and run.column("step")[-1] == 30
    np.testing.assert_equal(run.weights, unbroken.weights)


@pytest.mark.thorough
def test_patience_counts_on_across_a_stop(workshop, tmp_path, monkeypatch):
    with_losses(monkeypatch, 3.0, 3.5, 2.0, 2.5, 2.0)
    with monkeypatch.context() as patch:
        signal_before_step(patch, 8, signal.SIGTERM)
        workshop.train(tmp_path, *FP16, "--patience", 2, status=143)
    run = workshop.train(tmp_path, "--resume")
    assert (run.summary["steps"], run.summary["best_step"], len(run.metrics)) == (10, 6, 10)


@pytest.mark.thorough
def test_resuming_in_another_precision(workshop, stopped, unbroken):
    run = workshop.train(stopped.path, "--resume", "--precision", "fp32")
    assert run.summary["precision"] == "fp32"
    assert run.column("loss_scale") == unbroken.column("loss_scale")[:11] + [1] * 9
    assert run.column("loss")[11] == pytest.approx(unbroken.column("loss")[11], rel=2e-3)


def test_what_cannot_go_on_exactly_is_refused(workshop, stopped, tmp_path, capsys):
    (tmp_path / "other.txt").write_text("the dog sat " * 100)
    for flags, cause in {
        ("--seed", 1): "cannot change seed from 0 to 1",
        ("--text", tmp_path / "other.txt"): "the data has changed",
        ("--steps", 5): "already at step 11",
    }.items():
        workshop.train(stopped.path, "--resume", *flags, status=2)
        assert cause in capsys.readouterr().err
    assert train.main(["--resume", "--out", str(tmp_path / "absent")]) == 2
    assert "no run to resume" in capsys.readouterr().err


def test_a_dead_run_ends_with_its_cause(workshop, unbroken, tmp_path, capsys):
    model = shutil.copytree(unbroken.path / "model", tmp_path / "model")
    broken = unbroken.weights | {"cls.predictions.bias": np.full(64, np.nan, np.float32)}
    save_file(broken, model / "model.safetensors")
    run = workshop.train(tmp_path / "run", "--precision", "fp32", "--init-from", model, status=1)
    assert "error: gradients were inf or NaN" in capsys.readouterr().err
    assert set(run.column("loss")) == {None} and set(run.column("skipped")) == {True}


@pytest.mark.thorough
def test_the_best_weights_are_exported_and_outlive_a_stop(
    workshop, unbroken, tmp_path, monkeypatch
):
    with_losses(monkeypatch, 2.0, 2.5)
    start_with_overflows(monkeypatch)
    with monkeypatch.context() as patch:
        signal_before_step(patch, 18, signal.SIGTERM)
        flags = ("--keep-best", "--eval-every", 11, "--save-every", 11)
        workshop.train(tmp_path, *FP16, *flags, status=143)
    run = workshop.train(tmp_path, "--resume")
    assert (run.summary["best_step"], run.summary["eval_loss"]) == (11, 2.0)
    assert run.metrics[-1]["eval_loss"] == 2.5

    exported = load_pretrained(run.path).params
    with import_orbax().PyTreeCheckpointer() as orbax:
        at_11 = orbax.restore(unbroken.path / "checkpoints" / "step_11" / "state")
    for path, leaf in jax.tree.leaves_with_path(exported):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        np.testing.assert_array_equal(leaf, at_11[f"params.{name}"])


def test_the_best_is_by_the_tasks_score_and_then_by_the_loss():
    best = Best(1, {"accuracy": 0.5, "eval_loss": 1.0}, {})
    for accuracy, loss, wins in [(0.6, 2.0, True), (0.4, 0.1, False), (0.5, 0.9, True)]:
        assert is_better(TASKS["classify"], {"accuracy": accuracy, "eval_loss": loss}, best) == wins
    assert not is_better(TASKS["classify"], {"accuracy": None, "eval_loss": None}, None)


def test_an_export_that_its_run_has_outgrown_gets_a_warning(
    workshop, unbroken, tmp_path, monkeypatch, caplog
):
    out = shutil.copytree(unbroken.path, tmp_path / "run")
    load_pretrained(out)
    assert "older" not in caplog.text
    signal_before_step(monkeypatch, 26, signal.SIGTERM)
    workshop.train(out, "--resume", "--steps", 40, status=143)
    for source in (out, out / "model"):
        caplog.clear()
        load_pretrained(source)
        assert "is older than the run in its folder" in caplog.text


def test_rows_may_not_move_from_training_to_evaluation(workshop, tmp_path):
    rows = [f"a {word},{word}\n" for word in ("cat", "dog") * 6]
    flags = {"task": "classify", "devices": 1, "cache_dir": str(tmp_path / "cache")}

    def experiment(cut, checkpoint):
        for name, part in {"data": rows[:cut], "eval_data": rows[cut:]}.items():
            flags[name] = str(tmp_path / f"{name}.csv")
            Path(flags[name]).write_text("".join(["text,label\n", *part]))
        return Experiment(load_settings(flags), Policy("fp32"), checkpoint)

    first = experiment(10, None)
    first.tokenizer.save(tmp_path, 512)
    checkpoint = Checkpoint(tmp_path, 1, first.metadata())
    experiment(10, checkpoint)
    with pytest.raises(InputError, match="the data has changed"):
        experiment(8, checkpoint)
