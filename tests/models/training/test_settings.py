import argparse
import math

import pytest
from fp16gemm.models.errors import InputError
from fp16gemm.models.training.settings import (
    Settings,
    add_flags,
    apply_values,
    given_flags,
    load_settings,
    to_values,
)


def load(tmp_path, content, **flags):
    (tmp_path / "run.toml").write_bytes(content.encode() if isinstance(content, str) else content)
    return load_settings({"config": str(tmp_path / "run.toml"), **flags})


@pytest.mark.parametrize(
    ("name", "layers", "width"),
    [("tiny", 2, 128), ("small", 4, 512), ("base", 12, 768), ("large", 24, 1024)],
)
def test_shipped_configs_have_berts_shapes_and_leave_the_precision_open(name, layers, width):
    settings = load_settings({"config": name})
    assert (settings.model.num_layers, settings.model.hidden_size) == (layers, width)
    assert settings.model.num_heads == width // 64
    assert settings.precision is None


def test_flags_beat_the_file_and_the_file_what_it_extends(tmp_path):
    content = 'extends = "base"\nseed = 3\nbatch-size = 8\n[model]\nnum_layers = 1\n'
    settings = load(tmp_path, content, seed=4, epochs=2.0)
    assert (settings.seed, settings.batch_size, settings.epochs, settings.steps) == (4, 8, 2, None)
    assert (settings.model.num_layers, settings.model.hidden_size) == (1, 768)


def test_a_pretrained_model_is_not_given_the_tiny_learning_rate(tmp_path):
    assert load_settings({"init_from": "some/bert"}).learning_rate == 5e-5
    assert load(tmp_path, 'init_from = "some/bert"').learning_rate == 5e-5


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(tmp_path, encoding):
    assert load(tmp_path, "# é\r\nsteps = 1e3\r\n".encode(encoding)).steps == 1000


def test_a_path_in_a_config_is_as_typed_but_for_a_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    settings = load(tmp_path, 'text = ["cafe\u0301\xa0menu.txt", "~/a.txt"]\ncache_dir = "~/c"')
    assert settings.text == ("cafe\u0301\xa0menu.txt", "/home/me/a.txt")
    assert settings.cache_dir == "/home/me/c"


def test_a_tilde_that_names_no_user_is_part_of_the_path():
    with pytest.raises(InputError, match="neither a file nor a shipped config"):
        load_settings({"config": "~configs/a.toml"})


def test_lists_from_flags_and_from_a_config(tmp_path):
    parser = argparse.ArgumentParser()
    add_flags(parser)
    flags = [
        "--task",
        "classify",
        "--data",
        "a.tsv",
        "--columns",
        ",label,text",
        "--ignore-label",
        "-1",
        "-",
    ]
    typed = load_settings(given_flags(parser.parse_args(flags)))
    assert (typed.read_options.header, typed.ignore_label) == (("", "label", "text"), ("-1", "-"))
    content = 'columns = ["", "label", "text"]\nignore_label = [-1, "-"]'
    assert load(tmp_path, content, task="classify", data="a.tsv") == typed


def test_clipping_can_be_turned_off():
    assert load_settings({"clip_norm": math.inf}).clip_norm == math.inf


def test_saved_values_give_the_same_settings(tmp_path):
    settings = load_settings({"config": "small", "text": [str(tmp_path)], "epochs": 1.5})
    assert apply_values(Settings(), to_values(settings), "saved") == settings


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("learning_rte = 1", "unknown key 'learning_rte'; did you mean 'learning_rate'"),
        ("hidden_size = 64", r"belongs in the \[model\] table"),
        ("[model]\nsteps = 3", r"belongs above the \[model\] table"),
        ('steps = "many"', "steps must be a whole number, not 'many'"),
        ("steps = true", "steps must be a whole number"),
        ("steps = 0", "steps must be between 1 and"),
        ("learning_rate = nan", "learning_rate must be between"),
        ("steps = 1\nepochs = 1", "both steps and epochs"),
        ("steps = ", "not valid TOML"),
        ('extends = "bse"', "did you mean 'base'"),
        ('encoding = "klingon"', "unknown encoding"),
        ('encoding = "hex"', "unknown encoding"),
        ("weight_decay = inf", "weight_decay must be finite"),
        ("weight_decay = 1e30", "shrink the weights past zero"),
        ("warmup = 1" + "0" * 400, "warmup must be between 0 and 1"),
        ("steps\xa0= 3", "no-break spaces"),
        ("text = " + "[" * 100_000, "not valid TOML"),
        ('quoting = "some"', "must be csv or none"),
        ('task = "classify"', "needs --data FILE, with texts and labels$"),
        ("[model]\nnum_heads = 3", "128 is not a multiple of num_heads 3"),
        ("[model]\nnum_layers = 1000000", "between 1 and 1,000"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_configs_are_refused_by_cause(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        load(tmp_path, content)
