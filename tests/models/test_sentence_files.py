"""What sentence-transformers' files say is followed or refused, and outlives further training."""

import json
import shutil

import jax
import numpy as np
import pytest
from fp16gemm.models.errors import InputError
from fp16gemm.models.pretrained import load_pretrained, save_pretrained
from fp16gemm.models.saved_model import SavedModel
from fp16gemm.models.sentence_files import Embedding, as_trained
from fp16gemm.models.tasks import TASKS
from fp16gemm.models.tasks.task import DataOptions
from fp16gemm.models.training.experiment import Experiment
from fp16gemm.models.training.settings import load_settings
from safetensors.numpy import load_file, save_file

from fp16gemm import Policy
from tests.models.recorded import RECORDED, changed

GENERAL, TEXT = "config_sentence_transformers.json", "sentence_roberta_config.json"


@pytest.fixture
def embedder(tmp_path, on_cpu):
    """A RoBERTa that pools by its first token and normalizes."""
    source = RECORDED / "models" / "roberta" / "mlm"
    folder = changed(source, tmp_path / "in", architectures=["RobertaModel"])
    weights = load_file(folder / "model.safetensors")
    save_file(
        {k: x for k, x in weights.items() if "lm_head" not in k}, folder / "model.safetensors"
    )
    steps = [{"type": f"st.{kind}", "path": f"1_{kind}"} for kind in ("Pooling", "Normalize")]
    (folder / "modules.json").write_text(json.dumps(steps))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling" / "config.json").write_text('{"pooling_mode": "cls"}')
    return folder


def embed(folder, text, **options):
    return load_pretrained(folder, "fp32").predict([text], **options)[0]["embedding"]


def by_hand(folder, text, most=99):
    model, params, tokenizer, _ = load_pretrained(folder, "fp32")
    ids = np.array([[tokenizer.cls_id, *tokenizer.encode([text])[0][:most], tokenizer.sep_id]])
    first = np.asarray(jax.jit(model.apply)({"params": params}, {"token_ids": ids})[0, 0])
    return first / np.linalg.norm(first)


def test_texts_are_read_as_they_are_and_cut_as_the_files_say(embedder):
    text = " e\u0301 the cat sat on the mat"
    assert embed(embedder, text) == pytest.approx(by_hand(embedder, text), abs=1e-5)
    (embedder / TEXT).write_text('{"max_seq_length": 8, "do_lower_case": true}')
    (embedder / GENERAL).write_text('{"truncate_dim": 5, "prompts": {"query": "q: "}}')
    expected = by_hand(embedder, f"q: {text}", most=6)[:5]
    assert embed(embedder, text.upper(), prompt="query") == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        (TEXT, {"query_length": 8}, "set query_length to 8"),
        (TEXT, {"tokenizer_args": {"add_prefix_space": True}}, "set tokenizer_args"),
        (TEXT, {"transformer_task": "fill-mask"}, "set transformer_task"),
        (GENERAL, {"truncate_dim": -1}, "truncate_dim is -1"),
        (GENERAL, {"default_prompt_name": "absent"}, "incomplete"),
    ],
)
def test_a_field_that_is_not_followed_is_refused(embedder, file, content, cause):
    (embedder / file).write_text(json.dumps(content))
    with pytest.raises(InputError, match=cause):
        embed(embedder, "a")


def test_a_masked_lm_keeps_the_pooling_and_a_classifier_drops_it(workshop, embedder, tmp_path):
    flags = {"init_from": str(embedder), "text": str(workshop.folder / "text.txt"), "seq_len": 8}
    run = Experiment(load_settings(flags | {"devices": 1}), Policy("fp32"), None)
    save_pretrained(tmp_path / "mlm", run.trained(run.starting_state().params, 0))
    text = "the cat sat on the mat, which is longer than that run's rows"
    assert embed(tmp_path / "mlm", text) == pytest.approx(embed(embedder, text), abs=1e-5)
    save_pretrained(tmp_path / "classifier", load_pretrained(embedder, labels=["x", "y"]))
    assert not (tmp_path / "classifier" / "modules.json").exists()


def test_offline_a_cache_that_may_lack_the_files_gives_no_vector(embedder, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    home, commit = tmp_path / "hub" / "models--some--model", "0" * 40
    shutil.copytree(
        embedder, home / "snapshots" / commit, ignore=shutil.ignore_patterns("1_*", "modules*")
    )
    (home / "refs").mkdir()
    (home / "refs" / "main").write_text(commit)
    with pytest.raises(InputError, match="say how it pools, but they are not cached"):
        load_pretrained("some/model")
    assert load_pretrained("some/model", labels=["x", "y"]).labels == ("x", "y")
    (absent := home / ".no_exist" / commit).mkdir(parents=True)
    (absent / "modules.json").touch()
    assert load_pretrained("some/model").model.suffix == "Model"
    with pytest.raises(InputError, match="cannot be reached"):
        load_pretrained("other/model")


def test_a_prompt_that_a_run_left_out_does_not_come_back(embedder):
    (embedder / GENERAL).write_text('{"prompts": {"query": "q: ", "passage": "p: "}}')
    trained = Embedding.of(as_trained(SavedModel(embedder).config, 8, "q: ", ""))
    assert (trained.prompt(None, "query"), trained.prompt(None, "document")) == ("q: ", "")


def test_a_cross_encoders_files_hold_its_last_runs_prompt():
    config = SavedModel(RECORDED / "models" / "bert" / "mlm").config
    assert TASKS["rerank"].exported(config, DataOptions()).sentence_files == "{}"
    for task, prompt in ("rerank", "q: "), ("classify", ""):
        config = TASKS[task].exported(config, DataOptions(prompt=prompt))
        assert Embedding.of(config).prompt(None) == prompt
