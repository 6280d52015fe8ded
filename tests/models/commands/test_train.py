import json
import shutil

import jax
import numpy as np
import pytest
from fp16gemm.models.commands import compare, train
from fp16gemm.models.pretrained import load_pretrained
from fp16gemm.models.training.devices import explaining_out_of_memory
from fp16gemm.models.training.experiment import choose_precision
from fp16gemm.models.training.run_folder import RunFolder

import fp16gemm
from fp16gemm.runtime.card import H100
from tests.support.cards import needs_hopper_jax


@pytest.fixture(scope="module")
def finished(workshop, tmp_path_factory):
    return workshop.train(tmp_path_factory.mktemp("run"), "--precision", "fp32")


def test_a_run_learns_and_writes_its_results(finished):
    summary, losses = finished.summary, finished.column("loss")
    assert finished.column("step") == list(range(1, 21))
    assert finished.metrics[0].keys() >= {"loss_scale", "skipped", "tokens_per_s"}
    assert losses[0] == pytest.approx(np.log(64), abs=0.1)
    assert summary["eval_loss"] < losses[0] - 1
    assert 1.7 < summary["unigram_loss"] < 2.3  # the words' entropy is 1.97
    assert (summary["precision"], summary["backend"]) == ("fp32", "xla")
    assert summary["step_ms"] == np.median(finished.column("step_ms")[10:])


@pytest.mark.thorough
def test_fp8_learns_as_fp32_does_without_a_loss_scale(workshop, finished, tmp_path):
    run = workshop.train(tmp_path, "--precision", "fp8")
    assert (run.summary["precision"], set(run.column("loss_scale"))) == ("fp8", {1})
    assert run.summary["eval_loss"] == pytest.approx(finished.summary["eval_loss"], rel=0.01)


def test_a_run_is_replaced_only_when_asked(workshop, finished, tmp_path, capsys):
    out = shutil.copytree(finished.path, tmp_path / "run")
    (out / "notes.txt").write_text("mine")
    assert workshop.train(out, status=2).metrics == finished.metrics
    assert "--resume or --overwrite" in capsys.readouterr().err
    assert workshop.train(out, "--overwrite", "--seq-len", 99, status=2).metrics == finished.metrics
    with RunFolder(out).claimed():
        workshop.train(out, "--precision", "fp32", "--overwrite", status=2)
    assert "another run is writing" in capsys.readouterr().err

    again = workshop.train(out, "--precision", "fp32", "--overwrite", "--json")
    assert json.loads(capsys.readouterr().out) == again.summary
    assert again.column("step_ms") != finished.column("step_ms")
    np.testing.assert_equal(again.weights, finished.weights)
    assert (out / "notes.txt").read_text() == "mine"


def test_profile_and_audit_change_no_result(workshop, finished, tmp_path, capsys, monkeypatch):
    # The audit has its own tests and is slow to compile, so only trace what it is given.
    monkeypatch.setattr(fp16gemm, "audit", jax.eval_shape)
    run = workshop.train(tmp_path, "--precision", "fp32", "--profile", "--audit")
    assert "'decoder_bias': ShapeDtypeStruct(shape=(64,)" in capsys.readouterr().out
    assert any(path.is_file() for path in (tmp_path / "profile").rglob("*"))
    np.testing.assert_equal(run.weights, finished.weights)


@pytest.mark.parametrize("flag", ["--overwrite", "--resume"])
def test_a_users_own_model_folder_is_never_replaced(workshop, tmp_path, capsys, flag):
    (tmp_path / "model").mkdir()
    (weights := tmp_path / "model" / "model.safetensors").write_text("mine")
    workshop.train(tmp_path, flag, status=2)
    assert "model is in the way" in capsys.readouterr().err
    assert weights.read_text() == "mine"


@pytest.mark.parametrize(
    ("environment", "flag", "expected"),
    [
        ({}, None, ("fp16_acc32", "the default")),
        ({"MXNET_FC_TRUE_FP16": "1"}, None, ("true_fp16", "MXNET_FC_TRUE_FP16")),
        ({"FP16GEMM_PRECISION": "true_fp16"}, None, ("true_fp16", "FP16GEMM_PRECISION")),
        ({"FP16GEMM_PRECISION": "true_fp16"}, "TF32", ("tf32", "the argument")),
    ],
)
def test_where_the_precision_comes_from(monkeypatch, environment, flag, expected):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    policy, source = choose_precision(flag)
    assert (str(policy), source) == expected


@pytest.mark.parametrize(
    ("flags", "environment", "cause"),
    [
        ("--precision true_fp61", {}, "did you mean 'true_fp16'"),
        ("", {"FP16GEMM_PRECISION": "half-ish"}, "FP16GEMM_PRECISION"),
        ("", {"MXNET_FC_TRUE_FP16": "maybe"}, "MXNET_FC_TRUE_FP16"),
        ("", {"FP16GEMM_BACKEND": "abacus"}, "abacus"),
        ("--step 3", {}, "unknown flag --step; did you mean '--steps'"),
        ("--steps three", {}, "--steps: invalid int value"),
        ("--batch-size 0", {}, "--batch-size must be between 1"),
        ("--accumulation 3", {}, "not a multiple"),
        ("--devices 99", {}, "more than the 4"),
        ("--seq-len 17", {}, "16 positions"),
        ("--config tinny", {}, "did you mean 'tiny'"),
        ("--config huge.toml", {}, "GiB for weights and optimizer"),
        ("--text absent.txt", {}, "absent.txt: no such file"),
        ("--text empty.txt", {}, "empty.txt is empty"),
        ("--data a.csv", {}, "needs --task classify"),
        ("--init-from ./absent", {}, "./absent not found"),
        ("--epochs 1e6 --batch-size 1 --seq-len 8 --text long.txt", {}, "limit"),
        ("--encoding hex", {}, "unknown encoding"),
        ("--weight-decay inf", {}, "must be finite"),
        ("--process-id 0", {}, "go together"),
    ],
)
def test_bad_input_gets_one_line_before_anything_compiles(
    workshop, tmp_path, monkeypatch, capsys, flags, environment, cause
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(train, "Programs", lambda *_: pytest.fail("got as far as compiling"))
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "empty.txt").touch()
    (tmp_path / "long.txt").write_text("a " * 20_000)
    (tmp_path / "huge.toml").write_text("[model]\nhidden_size = 32768\nnum_layers = 1000")
    workshop.train(tmp_path / "run", *flags.split(), status=2)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and cause in line
    assert not (tmp_path / "run").exists()


@needs_hopper_jax
@pytest.mark.parametrize(
    ("width", "length", "on_hopper"), [(12, 9, False), (128, 128, True), (128, 64, False)]
)
def test_the_first_line_names_hopper_only_if_the_step_reaches_its_kernels(
    workshop, tmp_path, monkeypatch, capsys, pretend, width, length, on_hopper
):
    def stop(*_):
        raise KeyboardInterrupt

    pretend(H100)
    monkeypatch.setattr(train, "Loop", stop)
    config = workshop.config.read_text().replace("hidden_size = 16", f"hidden_size = {width}")
    (tmp_path / "a.toml").write_text(config.replace("max_positions = 16", "max_positions = 128"))
    flags = ("--config", tmp_path / "a.toml", "--seq-len", length, "--precision", "bf16")
    workshop.train(tmp_path / "run", *flags, "--batch-size", 128, status=130)
    first = capsys.readouterr().out.splitlines()[0]
    assert first.startswith("precision: bf16 (from --precision), back end: ")
    assert ("hopper" in first) == on_hopper, first


@needs_hopper_jax
def test_the_first_lines_count_what_is_not_fused(pretend):
    def layers(x, kernel):
        for rows in 256, 256, 3:
            x = fp16gemm.dense(x[:rows], kernel, precision="bf16")
        return x

    pretend(H100)
    operands = np.ones((256, 64), "bfloat16"), np.ones((64, 64), "bfloat16")
    (line,) = train._unfused_lines(fp16gemm.explain(layers, *operands))
    assert line.startswith("not fused: dense, 1 of 3 times (3 rows")


def test_running_out_of_memory_names_the_flags():
    with pytest.raises(MemoryError, match=r"--accumulation.*--remat"), explaining_out_of_memory():
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 9 bytes")


@pytest.mark.thorough
def test_fine_tuning_a_finished_run(finished, workshop, tmp_path, capsys):
    rows = ["the cat sat,feline", "a cat ran,feline", "the dog sat,canine", "a dog ran,canine"]
    (tmp_path / "train.csv").write_text("\n".join(["Sentence,kind", *rows * 8, rows[0]]))
    (tmp_path / "test.tsv").write_text("\n".join(["sentence,kind", *rows[1:]]).replace(",", "\t"))
    flags = (
        f"--task classify --init-from {finished.path} --precision fp32 --devices 1 --seq-len 8 "
        f"--data {tmp_path}/train.csv --eval-data {tmp_path}/test.tsv --text-column sentence "
        f"--label-column kind --steps 150 --learning-rate 1e-2 --out {tmp_path}/run "
        f"--cache-dir {tmp_path}/cache"
    )
    assert train.main(flags.split()) == 0
    assert "accuracy 100.00% (majority class 33.33%)" in capsys.readouterr().out
    assert load_pretrained(tmp_path / "run").labels == ("canine", "feline")


@pytest.mark.thorough
def test_compare_gives_each_mode_the_same_batches(workshop, finished, tmp_path, capsys):
    assert compare.main(["fp32", "true_fp16", *workshop.flags(tmp_path)]) == 0
    exact, rounded = (workshop.run(tmp_path / name) for name in ("fp32", "true_fp16"))
    assert exact.column("loss") == finished.column("loss") != rounded.column("loss")
    np.testing.assert_allclose(rounded.column("loss")[:5], exact.column("loss")[:5], rtol=5e-3)

    printed = capsys.readouterr().out
    assert "precision: true_fp16 (from --precision), back end: emulate" in printed
    row = next(line for line in printed.splitlines() if line.startswith("true_fp16  "))
    assert f" {rounded.summary['eval_loss']:.3f} " in row
    results = json.loads((tmp_path / "compare.json").read_text())
    assert [result["precision"] for result in results] == ["fp32", "true_fp16"]
    assert results[0]["memory_bytes"] > 12 * sum(x.size for x in exact.weights.values())
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


def test_compare_checks_every_mode_before_the_first_run(workshop, tmp_path):
    assert compare.main(["fp32", "fp15", *workshop.flags(tmp_path)]) == 2
    assert not list(tmp_path.iterdir())


def test_tensorboard_gets_the_losses(workshop, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    from tensorboard.util.tensor_util import make_ndarray

    run = workshop.train(tmp_path, "--precision", "fp32", "--tensorboard")
    log = events.EventAccumulator(str(tmp_path / "tensorboard"), {"tensors": 0}).Reload()
    assert [make_ndarray(x.tensor_proto).item() for x in log.Tensors("loss")] == run.column("loss")
