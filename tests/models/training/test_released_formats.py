"""What a release stored must open in every later one. Add an archive for each new format."""

import tarfile
from pathlib import Path

import pytest
from fp16gemm.models.commands import train
from fp16gemm.models.pretrained import load_pretrained
from fp16gemm.models.training.run_folder import RunFolder

from tests.support.oracle import assert_close

# Eight steps in true_fp16 with dropout, less the last checkpoint, so a resumed run repeats four.
ARCHIVE = Path(__file__).parents[2] / "data" / "run_format_1.tar.gz"


@pytest.fixture
def released(workshop, tmp_path):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    return workshop.run(tmp_path / "run")


def test_a_checkpoint_resumes_to_the_result_that_its_release_got(released, tmp_path, capsys):
    losses, weights = released.column("loss"), released.weights
    flags = ["--resume", "--out", released.path, "--text", tmp_path / "text.txt", "--devices", 1]
    assert train.main([*map(str, flags), "--cache-dir", str(tmp_path / "cache")]) == 0
    assert "step_4" in capsys.readouterr().out
    assert RunFolder(released.path).saved_settings()["pack"] is False
    assert released.column("loss") == pytest.approx(losses, rel=1e-4)
    # A softmax ignores the key's bias, so its gradient is rounding noise, which Adam scales up.
    names = [name for name in weights if not name.endswith("key.bias")]
    resumed, expected = ({name: run[name] for name in names} for run in (released.weights, weights))
    assert_close(resumed, expected, 1e-2)


def test_an_export_loads(released):
    words = load_pretrained(released.path / "model").params["bert"]["embeddings"]["word"]
    assert (words == released.weights["bert.embeddings.word_embeddings.weight"]).all()


@pytest.mark.thorough
def test_a_run_with_a_list_of_its_files_resumes_and_spares_the_users(workshop, tmp_path, capsys):
    """A packed RoBERTa tagger with --keep-best, less its last checkpoint, as above."""
    with tarfile.open(ARCHIVE.with_name("run_format_1_listed.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    run = workshop.run(tmp_path / "run")
    losses, summary = run.column("loss"), run.summary
    edited = (run.path / "model" / "config.json").read_text() + " "
    (run.path / "model" / "config.json").write_text(edited)
    flags = ["--resume", "--out", run.path, "--data", tmp_path / "tags.conll", "--devices", 1]
    assert train.main([*map(str, flags), "--cache-dir", str(tmp_path / "cache")]) == 0
    assert "step_4" in capsys.readouterr().out
    assert run.column("loss") == pytest.approx(losses, rel=1e-4)
    for key in "best_step", "eval_loss", "accuracy":
        assert run.summary[key] == pytest.approx(summary[key], rel=1e-4)
    # Only the list's checksums tell the edited file from the others.
    (kept,) = run.path.rglob("*.kept-*")
    assert (kept.name, kept.read_text()) == ("config.json.kept-1", edited)
