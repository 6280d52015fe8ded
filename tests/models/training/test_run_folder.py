"""A run removes only what a run wrote, and never weights that have no replacement."""

import contextlib
import json
import os
import random
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from fp16gemm.models.commands import compare, train
from fp16gemm.models.errors import InputError
from fp16gemm.models.training import checkpoint, ledger
from fp16gemm.models.training.run_folder import RunFolder

from fp16gemm.models import storage

ARCHIVE = Path(__file__).parents[2] / "data" / "run_format_1.tar.gz"
FP32 = ("--precision", "fp32")


def unpack_released_run(folder):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    return folder / "run"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def plant(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"my {name}")
    return {folder / name: f"my {name}".encode() for name in names}


class Killed(BaseException):
    pass


def kill(*_, **__):
    raise Killed


@pytest.fixture(scope="module")
def finished(workshop, tmp_path_factory):
    return workshop.train(tmp_path_factory.mktemp("finished"), *FP32, "--save-every", 10)


@pytest.fixture
def run(workshop, finished, tmp_path):
    return workshop.run(shutil.copytree(finished.path, tmp_path / "run"))


@pytest.mark.thorough
def test_a_users_files_outlive_resume_and_overwrite(workshop, run, capsys):
    mine = plant(run.path, "model/README.md", "model/.git/HEAD", "checkpoints/step_10/notes.txt")
    (run.path / "model" / "config.json").write_text("my edit")
    workshop.train(run.path, "--resume")
    assert "config.json was not as a run wrote it" in capsys.readouterr().err
    workshop.train(run.path, *FP32, "--overwrite", "--seed", 1)
    assert contents(run.path).items() >= mine.items()
    assert (run.path / "model" / "config.json.kept-1").read_text() == "my edit"
    assert os.listdir(run.path / "checkpoints" / "step_10") == ["notes.txt"]
    assert json.loads((run.path / "model" / "config.json").read_text())["hidden_size"] == 16


def test_overwriting_the_model_that_a_run_starts_from(workshop, run, monkeypatch, capsys):
    weights = contents(run.path / "model") | contents(run.path / "checkpoints")
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(checkpoint.Checkpoints, "save", kill)
        workshop.train(run.path, *FP32, "--init-from", run.path, "--overwrite")
    assert contents(run.path).items() >= weights.items()

    first_losses = run.column("loss")
    workshop.train(run.path, "--resume")  # the new run, and not the checkpoints of the old one
    assert "starts at its first step" in capsys.readouterr().err
    assert run.column("loss")[: len(first_losses)] == first_losses


def test_the_lock_is_taken_before_anything_is_read(workshop, run, monkeypatch, capsys):
    with RunFolder(run.path).claimed():
        for reader in ("saved_settings", "check_free"):
            monkeypatch.setattr(RunFolder, reader, kill)
        monkeypatch.setattr(checkpoint.Checkpoints, "newest", kill)
        workshop.train(run.path, "--resume", "--steps", 12, status=2)
    assert "another run is writing" in capsys.readouterr().err


@pytest.mark.parametrize("released", [False, True])
def test_a_finished_run_without_checkpoints_is_not_resumed(workshop, run, capsys, released):
    out = unpack_released_run(run.path / "old") if released else run.path
    shutil.rmtree(out / "checkpoints")
    before = contents(out)
    workshop.train(out, "--resume", status=2)
    assert "has a finished model but no checkpoint" in capsys.readouterr().err
    assert contents(out).items() >= before.items()


def test_folders_that_are_links(workshop, run, finished, tmp_path):
    for name in ("checkpoints", "model"):
        (run.path / name).rename(tmp_path / name)
        (run.path / name).symlink_to(tmp_path / name)
    workshop.train(run.path, *FP32, "--overwrite", "--seed", 1)
    assert (run.path / "model").is_symlink() and (run.path / "checkpoints").is_symlink()
    assert os.listdir(tmp_path / "checkpoints") == ["step_20"]
    assert (run.weights["cls.predictions.bias"] != finished.weights["cls.predictions.bias"]).any()


def test_links_made_before_the_first_run(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "_orbax", QuickOrbax)
    (tmp_path / "run").mkdir()
    for name in ("checkpoints", "model"):
        (tmp_path / name).mkdir()
        (tmp_path / "run" / name).symlink_to(tmp_path / name)
    pretend_to_train(tmp_path / "run", "train", 2, 7)
    assert os.listdir(tmp_path / "checkpoints") == ["step_2"]
    assert (tmp_path / "model" / "model.safetensors").read_text() == "7"


@pytest.mark.parametrize("out", ["file/run", "run"])
def test_an_out_that_cannot_be_written_is_refused_at_once(
    workshop, tmp_path, monkeypatch, capsys, out
):
    plant(tmp_path, "file", "run/notes.txt")
    (tmp_path / "run" / "checkpoints").symlink_to("unmounted")
    monkeypatch.setattr(train, "Experiment", kill)
    workshop.train(tmp_path / out, status=2)
    assert "error: cannot write to" in capsys.readouterr().err
    assert sorted(os.listdir(tmp_path / "run")) == ["checkpoints", "notes.txt"]


def test_compare_replaces_no_plot_but_its_own(workshop, tmp_path, capsys):
    plant(tmp_path, "loss.png")
    assert compare.main(["fp32", *workshop.flags(tmp_path), "--overwrite"]) == 2
    assert "loss.png is in the way" in capsys.readouterr().err


def test_a_ledger_cannot_reach_outside_its_folder(tmp_path):
    mine = plant(tmp_path, "outside.txt", "run/model/a")
    files = {"model/../../outside.txt": None}
    (tmp_path / "run" / ledger.FILE_NAME).write_text(json.dumps({"files": files}))
    ledger.Ledger(tmp_path / "run").remove(tmp_path / "run" / "model")
    assert contents(tmp_path).items() >= mine.items()


class QuickOrbax(contextlib.nullcontext):
    def __enter__(self):
        return self

    def save(self, path, args):
        plant(path, "_METADATA", f"d/{args.item['w']}")


def pretend_to_train(out, action, steps, number):
    """What `train` and its loop do to a folder, with `number` for the weights."""
    folder = RunFolder(out)
    with folder.claimed():
        saved = folder.checkpoints.newest() if action == "resume" else None
        if not saved:
            folder.check_free(replace_run=action != "train")
            if action == "resume" and folder.has_export():
                return
        first = saved.step if saved else 0
        folder.begin(first, {}, overwrite=action == "overwrite")
        for step in range(first + 2, first + steps + 1, 2):
            folder.checkpoints.save(step, {"w": np.array(number)}, {}, lambda _: None)

        def export(path):
            for name in ("config.json", "model.safetensors", f"extra_{number % 2}.json"):
                (path / name).write_text(str(number))

        folder.finish(export, {})


@contextlib.contextmanager
def killed_after(changes):
    """As SIGKILL does: after so many changes to the disk, none is made, not even to clean up."""
    left = [changes]

    def guarded(function):
        def call(*args, **options):
            left[0] -= 1
            return function(*args, **options) if left[0] >= 0 else kill()

        return call

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Killed):
        for name in ("unlink", "rename", "replace", "rmdir", "mkdir"):
            patch.setattr(os, name, guarded(getattr(os, name)))
        patch.setattr("filelock.FileLock.acquire", lambda *_, **__: contextlib.nullcontext())
        yield


USERS_FILES = [
    "notes.txt",
    ".partial-thoughts",
    "model/README.md",
    "model/.git/HEAD",
    "model/extra_0.json",
    "tensorboard/notes.txt",
    "checkpoints/best/state/_METADATA",
    *(f"checkpoints/step_{n}/{name}" for n in (2, 4) for name in ("notes.txt", "state/d/mine")),
]


@pytest.mark.parametrize("start", ["empty", pytest.param("released", marks=pytest.mark.thorough)])
@pytest.mark.thorough
def test_no_sequence_of_runs_and_kills_loses_a_file(tmp_path, monkeypatch, start):
    monkeypatch.setattr(checkpoint, "_orbax", QuickOrbax)
    for module in (storage, ledger):
        monkeypatch.setattr(module, "sync", lambda *_: None)
    rng = random.Random(start)
    for sequence in range(25):
        home = tmp_path / str(sequence)
        out = unpack_released_run(home) if start == "released" else home / "run"
        mine, had_weights, had_model = {}, start == "released", start == "released"
        for number in range(8):
            name = rng.choice(USERS_FILES)
            if (out / "settings.json").exists() and not (out / name).exists():
                (out / name).parent.mkdir(parents=True, exist_ok=True)
                (out / name).write_text(text := f"mine {number}")
                mine[text] = out / name
            action = rng.choice(["train", "resume", "resume", "overwrite", "overwrite"])
            with killed_after(rng.randrange(90)), contextlib.suppress(InputError):
                pretend_to_train(out, action, rng.choice([2, 4, 6]), number)

            for text, path in mine.items():
                copies = [path, *path.parent.glob(f"{path.name}.kept-*")]
                assert text in [copy.read_text() for copy in copies if copy.exists()]
            if rng.random() < 0.5:  # or else the next kill may hit the recovery
                folder = RunFolder(out)
                with folder.claimed():
                    has_checkpoint = folder.checkpoints.newest() is not None
                has_model = (out / "model" / "model.safetensors").exists()
                has_weights = has_model or has_checkpoint or any(out.glob("checkpoints/*/*.json"))
                assert has_model >= had_model and has_weights >= had_weights
                had_model, had_weights = has_model, has_weights

        pretend_to_train(out, "overwrite", 6, 9)
        left = {path for path, text in contents(out).items() if not text.startswith(b"mine")}
        steps = {path.relative_to(out).parts[1] for path in left if "checkpoints" in path.parts}
        assert steps == {"step_4", "step_6"}
        exported = {path.name: path.read_text() for path in left if path.parent.name == "model"}
        assert exported == dict.fromkeys(["config.json", "model.safetensors", "extra_1.json"], "9")


def test_a_copy_without_the_hidden_list_keeps_an_edited_export(run):
    (run.path / ledger.FILE_NAME).unlink()
    (run.path / "model" / "config.json").write_text("my edit")
    with (folder := RunFolder(run.path)).claimed():
        folder.finish(lambda stage: (stage / "config.json").write_text("new"), {})
    assert (run.path / "model" / "config.json.kept-1").read_text() == "my edit"


def test_a_checkpoint_that_was_moved_away_and_linked_is_not_removed(run, tmp_path):
    link = run.path / "checkpoints" / "step_10"
    link.symlink_to(archive := link.rename(tmp_path / "archive"))
    before = contents(archive)
    ledger.Ledger(run.path).remove(link)
    assert contents(archive) == before != {}


def test_a_users_lines_among_the_metrics_stay(run):
    metrics, notes = run.path / "metrics.jsonl", '{"note": "x"}\n# rate halved here\n'
    metrics.write_text(metrics.read_text() + notes + '{"step": 21, "lo')
    with (folder := RunFolder(run.path)).claimed():
        folder.begin(10, folder.saved_settings())
        assert [row["step"] for row in folder.metrics()] == list(range(1, 11))
    assert metrics.read_text().endswith(notes)
