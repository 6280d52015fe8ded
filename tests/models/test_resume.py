import shutil
import signal

import jax
import numpy as np
import pytest
from fp16gemm.models.commands import train
from fp16gemm.models.training.loop import Loop
from safetensors.numpy import save_file

from fp16gemm import LossScale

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


def assert_same_run(run, other):
    for name in ("step", "loss", "loss_scale", "skipped"):
        assert run.column(name) == other.column(name)
    np.testing.assert_equal(run.weights, other.weights)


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
def test_a_signal_saves_and_exits(workshop, unbroken, tmp_path, monkeypatch, signal_number):
    make_batch = Loop.batch

    def batch(self, step):
        if step == 9:
            signal.raise_signal(signal_number)
        return make_batch(self, step)

    with monkeypatch.context() as patch:
        start_with_overflows(patch)
        patch.setattr(Loop, "batch", batch)
        run = workshop.train(tmp_path, *FP16, status=128 + signal_number)
    assert len(run.metrics) < 20
    assert (tmp_path / "checkpoints" / f"step_{len(run.metrics)}").exists()
    assert_same_run(workshop.train(tmp_path, "--resume"), unbroken)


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
