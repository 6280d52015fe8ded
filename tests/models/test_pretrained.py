import json
import math
from types import SimpleNamespace

import jax
import ml_dtypes
import numpy as np
import pytest
from fp16gemm.models.commands import fill_mask, train
from fp16gemm.models.data.vocabulary import SPECIAL_TOKENS
from fp16gemm.models.encoders.bert import TENSORS, Bert
from fp16gemm.models.errors import InputError
from fp16gemm.models.pretrained import load_pretrained, save_pretrained
from safetensors.numpy import load_file, save_file

VOCABULARY = [*SPECIAL_TOKENS, *"abcdefg"]
CONFIG = {
    "model_type": "bert",
    "vocab_size": 12,
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
    "max_position_embeddings": 10,
}
IDS = np.array([2, 5, 4, 7, 3], np.int32)
LAYER = "bert.encoder.layer.0"
MLM = "cls.predictions"
CLASSIFIER = {
    "architectures": ["BertForSequenceClassification"],
    "id2label": {"0": "no", "1": "yes", "2": "maybe"},
}


def tensors_with(head):
    """Random tensors under the names that transformers gives them."""
    linear = {f"{LAYER}.attention.self.{name}": (8, 8) for name in ("query", "key", "value")}
    linear[f"{LAYER}.attention.output.dense"] = (8, 8)
    linear |= {f"{LAYER}.intermediate.dense": (16, 8), f"{LAYER}.output.dense": (8, 16)}
    norms = ["bert.embeddings", f"{LAYER}.attention.output", f"{LAYER}.output"]
    tables = {"word": 12, "position": 10, "token_type": 2}
    shapes = {f"bert.embeddings.{k}_embeddings.weight": (rows, 8) for k, rows in tables.items()}
    if head == "mlm":
        linear[f"{MLM}.transform.dense"] = (8, 8)
        norms.append(f"{MLM}.transform")
        shapes[f"{MLM}.bias"] = (12,)
    elif head == "classifier":
        linear |= {"bert.pooler.dense": (8, 8), "classifier": (3, 8)}
    for name, shape in (linear | {f"{name}.LayerNorm": (8,) for name in norms}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    random = np.random.default_rng(0)
    return {name: random.normal(0, 0.5, shape).astype(np.float32) for name, shape in shapes.items()}


def write_model(folder, tensors, **options):
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG | options))
    (folder / "vocab.txt").write_text("\n".join(VOCABULARY))
    return folder


def reference(tensors):
    """BERT in NumPy, straight from the tensors as PyTorch lays them out."""

    def linear(name, x):
        return x @ tensors[f"{name}.weight"].T + tensors[f"{name}.bias"]

    def norm(name, x):
        x = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)
        return x * tensors[f"{name}.LayerNorm.weight"] + tensors[f"{name}.LayerNorm.bias"]

    def gelu(x):
        return x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2

    words, places, types = (
        tensors[f"bert.embeddings.{name}_embeddings.weight"].astype(float)
        for name in ("word", "position", "token_type")
    )
    x = norm("bert.embeddings", words[IDS] + places[: len(IDS)] + types[0])
    q, k, v = (
        linear(f"{LAYER}.attention.self.{name}", x).reshape(-1, 2, 4)
        for name in ("query", "key", "value")
    )
    weights = np.exp(np.einsum("qhd,khd->hqk", q, k) / 2)
    mixed = np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v).reshape(-1, 8)
    x = norm(f"{LAYER}.attention.output", x + linear(f"{LAYER}.attention.output.dense", mixed))
    inner = gelu(linear(f"{LAYER}.intermediate.dense", x))
    x = norm(f"{LAYER}.output", x + linear(f"{LAYER}.output.dense", inner))
    if f"{MLM}.bias" in tensors:
        x = norm(f"{MLM}.transform", gelu(linear(f"{MLM}.transform.dense", x)))
        return x @ words.T + tensors[f"{MLM}.bias"]
    if "classifier.bias" in tensors:
        return linear("classifier", np.tanh(linear("bert.pooler.dense", x[0])))
    return x


def output(pretrained):
    apply = jax.jit(pretrained.model.apply)
    return apply({"params": pretrained.params}, {"token_ids": IDS[None]})[0]


@pytest.mark.parametrize("head", ["mlm", "classifier", None])
def test_a_checkpoint_computes_what_its_tensors_say_and_is_saved_unchanged(tmp_path, head, caplog):
    tensors = tensors_with(head)
    options = CLASSIFIER if head == "classifier" else {}
    loaded = load_pretrained(write_model(tmp_path / "in", tensors, **options), "fp32")
    np.testing.assert_allclose(output(loaded), reference(tensors), atol=1e-4)
    assert "tensor(s)" not in caplog.text

    save_pretrained(tmp_path / "out", loaded)
    np.testing.assert_equal(load_file(tmp_path / "out" / "model.safetensors"), tensors)
    again = load_pretrained(tmp_path / "out", "fp32")
    assert (again.model, again.labels) == (loaded.model, loaded.labels)
    with pytest.raises(FileExistsError):
        save_pretrained(tmp_path / "in", loaded)


def test_old_names_no_prefix_and_bfloat16(tmp_path):
    tensors = {name.removeprefix("bert."): value for name, value in tensors_with(None).items()}
    del tensors["embeddings.LayerNorm.weight"], tensors["embeddings.LayerNorm.bias"]
    tensors["embeddings.LayerNorm.gamma"] = np.full(8, 2, ml_dtypes.bfloat16)
    tensors["embeddings.LayerNorm.beta"] = np.full(8, 3, np.float16)
    tensors["embeddings.position_ids"] = np.arange(10)[None]
    loaded = load_pretrained(write_model(tmp_path, tensors))
    assert isinstance(loaded.model, Bert)
    np.testing.assert_equal(loaded.params["embeddings"]["norm"], {"scale": 2, "bias": 3})
    assert TENSORS.current("adapter.gamma") == "adapter.gamma"
    assert TENSORS.current("gamma_proj.LayerNorm.beta") == "gamma_proj.LayerNorm.bias"


def test_a_new_head_and_an_unused_one_are_reported(tmp_path, caplog):
    loaded = load_pretrained(write_model(tmp_path, tensors_with("mlm")), labels=["x", "y"])
    assert loaded.params["classifier"]["kernel"].shape == (8, 2)
    assert "lacks 4 tensor(s)" in caplog.text and "classifier.weight" in caplog.text
    assert "has 5 tensor(s) (cls.predictions.bias" in caplog.text


def test_a_saved_head_that_is_not_whole_gives_no_predictions(tmp_path):
    tensors = {name: x for name, x in tensors_with("classifier").items() if "pooler" not in name}
    with pytest.raises(InputError, match=r"lacks 2 tensor.*pooler.*fine-tune it"):
        load_pretrained(write_model(tmp_path, tensors, **CLASSIFIER))
    assert load_pretrained(tmp_path, task="classify").labels == ("no", "yes", "maybe")


def test_a_classifier_is_kept_for_its_own_labels_only(tmp_path, caplog):
    tensors = tensors_with("classifier")
    write_model(tmp_path, tensors, **CLASSIFIER)
    same = load_pretrained(tmp_path, labels=["maybe", "no", "yes"]).params["classifier"]
    np.testing.assert_equal(same["bias"], tensors["classifier.bias"][[2, 0, 1]])
    assert not load_pretrained(tmp_path, labels=["a", "b", "c"]).params["classifier"]["bias"].any()
    (warning,) = caplog.messages
    assert "a head for other labels" in warning


def test_a_head_is_kept_for_its_labels_in_another_case(tmp_path):
    tensors, names = tensors_with("classifier"), ["CONTRADICTION", "NEUTRAL", "ENTAILMENT"]
    write_model(tmp_path, tensors, **CLASSIFIER | {"id2label": dict(enumerate(names))})
    loaded = load_pretrained(tmp_path, "fp32", labels=["contradiction", "entailment", "neutral"])
    np.testing.assert_allclose(output(loaded), reference(tensors)[[0, 2, 1]], atol=1e-4)


def test_a_head_that_repeats_a_name_is_kept(tmp_path):
    tensors, names = tensors_with("classifier"), ["other", "yes", "other"]
    write_model(tmp_path, tensors, **CLASSIFIER | {"id2label": dict(enumerate(names))})
    loaded = load_pretrained(tmp_path, "fp32")
    np.testing.assert_allclose(output(loaded), reference(tensors), atol=1e-4)


def test_what_is_no_model_is_refused_by_cause(tmp_path):
    (tmp_path / "metrics.jsonl").touch()
    for source, cause in {"": "is empty", "~no-one/a": "not found", tmp_path: "--resume"}.items():
        with pytest.raises(InputError, match=cause):
            load_pretrained(source)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model_type": "xlnet"}, "is a xlnet model"),
        ({"hidden_act": "mish"}, "hidden_act='mish'"),
        ({"num_hidden_layers": 2}, r"lacks 16 tensor\(s\) \(bert.encoder.layer.1"),
        ({"intermediate_size": 32}, r"intermediate.dense.\w+ has shape"),
        ({"vocab_size": 11}, "the tokenizer has 12 tokens"),
    ],
)
def test_what_is_not_this_bert_is_refused_by_name(tmp_path, options, cause):
    with pytest.raises(InputError, match=cause):
        load_pretrained(write_model(tmp_path, tensors_with("mlm"), **options))


@pytest.mark.parametrize(
    ("kind", "status", "cause"),
    [
        ("GatedRepoError", 401, "is gated: accept its terms"),
        ("RepositoryNotFoundError", 401, "check the spelling or, if it is private, log in"),
        ("RevisionNotFoundError", 404, "no revision 'v2'"),
        ("RemoteEntryNotFoundError", 404, "holds a PEFT adapter"),
    ],
)
def test_the_hubs_refusal_is_explained(tmp_path, monkeypatch, kind, status, cause):
    from huggingface_hub import errors

    def download(name, file, revision):
        if file == "config.json":
            response = SimpleNamespace(status_code=status, headers={}, request=None)
            raise getattr(errors, kind)(f"{status} Client Error", response=response)
        return tmp_path / file

    (tmp_path / "adapter_config.json").write_text("{}")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    with pytest.raises(InputError, match=cause):
        load_pretrained("someone/model@v2")


def test_a_folder_with_only_an_adapter_is_named_as_one(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(InputError, match="PEFT adapter such as LoRA"):
        load_pretrained(tmp_path)


def test_a_head_with_one_output_is_kept_for_two_classes(workshop, tmp_path):
    tensors = tensors_with("classifier")
    tensors |= {name: x[:1] for name, x in tensors.items() if name.startswith("classifier")}
    model = write_model(tmp_path / "in", tensors, **CLASSIFIER | {"id2label": {"0": "LABEL_0"}})
    (tmp_path / "a.csv").write_text("text,label\na b,1\nc,0\nd,0\n")
    flags = (
        f"--task classify --init-from {model} --data {tmp_path}/a.csv --eval-data {tmp_path}/a.csv"
    )
    flags += " --steps 1 --learning-rate 0 --seq-len 8 --devices 1 --precision fp32"
    assert train.main([*flags.split(), "--out", str(tmp_path / "run")]) == 0
    run, texts = workshop.run(tmp_path / "run"), ["a b", "c", "d"]
    np.testing.assert_equal(run.weights, tensors)

    logits = np.array([x["value"] for x in load_pretrained(model, "fp32").predict(texts)])
    loss = pytest.approx(np.logaddexp(0, logits * [-1, 1, 1]).mean(), rel=1e-4)
    trained = load_pretrained(run.path, "fp32")
    assert run.summary["eval_loss"] == loss and trained.evaluate(tmp_path / "a.csv")["loss"] == loss
    chances = [x["scores"]["1"] for x in trained.predict(texts)]
    assert chances == pytest.approx(1 / (1 + np.exp(-logits)), rel=1e-4)


def test_pickles_and_cut_files_are_refused(tmp_path):
    weights = write_model(tmp_path, tensors_with("mlm")) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(InputError, match="is damaged"):
        load_pretrained(tmp_path)
    weights.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="never read"):
        load_pretrained(tmp_path)


def test_fill_mask(tmp_path, capsys):
    tensors = tensors_with("mlm")
    flags = ["--model", str(write_model(tmp_path, tensors)), "--precision", "fp32", "--json"]
    assert fill_mask.main([*flags, "A [MASK] c"]) == 0
    logits = reference(tensors)[2]
    assert json.loads(capsys.readouterr().out) == [
        {"token": VOCABULARY[i], "id": i, "logit": pytest.approx(logits[i], abs=1e-4)}
        for i in np.argsort(-logits)[:5]
    ]
    assert fill_mask.main([*flags, "no mask"]) == 2
    assert "needs one [MASK]" in capsys.readouterr().err


def test_published_bert_gives_transformers_logits(capsys):
    import huggingface_hub

    name = "google-bert/bert-base-uncased"
    if not isinstance(huggingface_hub.try_to_load_from_cache(name, "model.safetensors"), str):
        pytest.skip(f"440 MB: fetch it first with `fp16gemm fill-mask --model {name} [MASK]`")
    text = "The capital of France is [MASK]."
    assert fill_mask.main(["--model", name, "--precision", "fp32", "--json", text]) == 0
    guesses = {guess["token"]: guess["logit"] for guess in json.loads(capsys.readouterr().out)}
    # From transformers 5.27 in fp32.
    expected = dict(paris=12.3461, lille=10.5820, lyon=10.4628, marseille=10.1078, tours=9.7246)
    assert guesses == pytest.approx(expected, abs=1e-3)
