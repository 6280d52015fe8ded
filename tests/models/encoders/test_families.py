"""Every family against transformers' recorded outputs, and its files honoured or refused."""

import dataclasses

import jax
import numpy as np
import pytest
from fp16gemm.models.encoders import FAMILIES
from fp16gemm.models.errors import InputError
from fp16gemm.models.pretrained import load_pretrained, save_pretrained
from fp16gemm.models.saved_model import SavedModel
from fp16gemm.models.tasks.runner import Runner
from safetensors.numpy import load_file, save_file

from fp16gemm import explain
from tests.models.recorded import RECORDED, changed, names_in, read

VARIANTS = names_in("models")
TOLERANCE = {"atol": 2e-4, "rtol": 0}


def test_every_family_is_recorded():
    assert set(FAMILIES) <= set(VARIANTS)


def load(variant, head, precision="fp32"):
    folder = RECORDED / "models" / variant / head
    return load_pretrained(folder, precision), read(folder / "expected.json")


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_masked_lm_on_a_padded_batch(variant, caplog):
    (model, params, *_), expected = load(variant, "mlm")
    mask = np.array(expected["attention_mask"])
    batch = {"token_ids": np.array(expected["input_ids"]), "attention_mask": mask}
    logits = np.asarray(jax.jit(model.apply)({"params": params}, batch))[..., :8]
    np.testing.assert_allclose(
        logits[mask > 0], np.array(expected["logits"])[mask > 0], **TOLERANCE
    )
    assert "tensor(s)" not in caplog.text


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_classifier_on_packed_pairs(variant):
    pretrained, expected = load(variant, "sequence")
    pairs = list(zip(expected["texts"], expected["pairs"], strict=True))
    logits = Runner(*pretrained[:3], max_length=64).start_texts(pairs)()
    np.testing.assert_allclose(logits, expected["logits"], **TOLERANCE)


@pytest.mark.parametrize("variant", ["distilbert", "roberta", "modernbert", "deberta-v3"])
def test_a_tagger_on_packed_texts(variant):
    pretrained, expected = load(variant, "token")
    ids = pretrained.tokenizer.encode(expected["texts"])
    logits = Runner(*pretrained[:3], max_length=64).start_tokens(ids)()
    rows = [row[1 : 1 + len(text)] for row, text in zip(expected["logits"], ids, strict=True)]
    np.testing.assert_allclose(logits, np.concatenate(rows), **TOLERANCE)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("head", ["mlm", "sequence", "token"])
def test_an_export_holds_transformers_own_tensors_and_fields(tmp_path, variant, head):
    source = changed(RECORDED / "models" / variant / head, tmp_path / "in", notes={"by": "me"})
    save_pretrained(tmp_path / "out", load_pretrained(source))
    before, after = (load_file(tmp_path / name / "model.safetensors") for name in ("in", "out"))
    np.testing.assert_equal(after, before)
    before, after = (read(tmp_path / name / "config.json") for name in ("in", "out"))
    before.pop("tie_word_embeddings")  # true by default
    assert {key: after.get(key) for key in before} == before | (
        {} if head == "mlm" else {"label2id": after["label2id"]}
    )


@pytest.mark.parametrize(
    "variant", ["mpnet", "deberta-v3", pytest.param("deberta-v2", marks=pytest.mark.thorough)]
)
@pytest.mark.thorough
def test_gradients_through_the_distances_bias(variant):
    (model, params, *_), expected = load(variant, "sequence")
    model = model.clone(config=dataclasses.replace(model.config, remat=variant == "deberta-v2"))
    names = {"token_ids": "input_ids", "token_types": "token_type_ids"}
    names["attention_mask"] = "attention_mask"
    batch = {ours: np.array(expected[x]) for ours, x in names.items() if x in expected}
    gradients = jax.jit(jax.grad(lambda p: model.apply({"params": p}, batch)[:, 0].sum()))(params)
    ours = FAMILIES[model.config.model_type].tensors.to_tensors(gradients, model)
    theirs = load_file(RECORDED / "models" / variant / "sequence" / "gradients.safetensors")
    assert ours.keys() == theirs.keys()
    for name, gradient in theirs.items():
        np.testing.assert_allclose(ours[name], gradient, rtol=1e-3, atol=2e-4, err_msg=name)


@pytest.mark.parametrize("variant", ["modernbert", "deberta-v3"])
def test_every_gemm_obeys_the_policy(variant):
    (model, params, *_), expected = load(variant, "sequence", "true_fp16")
    batch = {"token_ids": np.array(expected["input_ids"])}
    gemms = explain(jax.grad(lambda params: model.apply({"params": params}, batch).sum()), params)
    assert len(gemms) >= 3 * (2 * 6 + 2)
    assert {gemm.mode for gemm in gemms} == {"true_fp16"}


@pytest.mark.parametrize(
    ("variant", "fields", "cause"),
    [
        ("bert", {"quantization_config": {"load_in_8bit": True}}, "quantization_config"),
        ("bert", {"auto_map": {"AutoModel": "code.Model"}}, "auto_map"),
        ("bert", {"pruned_heads": {"0": [1]}}, "pruned_heads"),
        ("bert", {"is_decoder": True}, "is_decoder"),
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("bert", {"num_attention_heads": 3}, "no multiple of its 3 heads"),
        ("bert", {"hidden_size": "16"}, "hidden_size='16'"),
        ("bert", {"hidden_dropout_prob": 1.5}, "hidden_dropout_prob=1.5"),
        ("bert", {"problem_type": "ranking"}, "problem_type='ranking'"),
        ("bert", {"id2label": {"0": "no", "1": "yes"}}, "the classifier's 5 output"),
        ("distilbert", {"num_attention_heads": 3}, "no multiple of its 3 heads"),  # beats n_heads
        ("bert", {"per_layer_config": {"0": {"hidden_act": "relu"}}}, "per_layer_config"),
        ("roberta", {"model_type": "deberta"}, "is a deberta model"),
        ("mpnet", {"relative_attention_num_buckets": 64}, "relative_attention_num_buckets"),
        ("deberta-v2", {"conv_groups": 2}, "conv_groups"),
        ("deberta-v2", {"conv_kernel_size": 2}, "conv_kernel_size"),
        ("deberta-v3", {"embedding_size": 8}, "embedding_size"),
        ("deberta-v3", {"attention_head_size": 4}, "attention_head_size"),
        ("deberta-v3", {"pos_att_type": ["c2p", "p2p"]}, "pos_att_type"),
        ("deberta-v3", {"position_buckets": 1}, "position_buckets"),
        ("modernbert", {"rope_parameters": {"full_attention": {"type": "linear"}}}, "linear"),
        ("modernbert", {"rope_scaling": {"rope_type": "linear"}}, "rope_scaling"),
        ("modernbert", {"rope_parameters": {"full_attention": {"rope_type": "yarn"}}}, "yarn"),
        ("modernbert", {"layer_types": ["full_attention"]}, "layer_types"),
        ("modernbert", {"classifier_pooling": "max"}, "classifier_pooling"),
    ],
)
def test_a_field_that_is_not_honoured_is_refused(tmp_path, variant, fields, cause):
    with pytest.raises(InputError, match=cause):
        SavedModel(changed(RECORDED / "models" / variant / "sequence", tmp_path, **fields))


def test_other_weights_than_the_config_says_are_refused(tmp_path):
    source = RECORDED / "models" / "bert" / "mlm"
    with pytest.raises(InputError, match="tie_word_embeddings"):
        load_pretrained(changed(source, tmp_path / "untied", tie_word_embeddings=False))
    with pytest.raises(InputError, match="PEFT adapter"):
        load_pretrained(changed(source, tmp_path / "adapted", "adapter_config.json", r=8))
    weights = changed(source, tmp_path / "int8") / "model.safetensors"
    save_file({name: x.astype(np.int8) for name, x in load_file(weights).items()}, weights)
    with pytest.raises(InputError, match="is int8; quantized"):
        load_pretrained(weights.parent)


def test_modernberts_older_and_newer_fields_mean_the_same():
    fields = read(RECORDED / "models" / "modernbert" / "mlm" / "config.json")
    del fields["rope_parameters"], fields["layer_types"]
    older = {"global_rope_theta": 50.0, "local_rope_theta": 5.0, "global_attn_every_n_layers": 2}
    config = FAMILIES["modernbert"].config.from_transformers(fields | older)
    blocks = [(block.rope_theta, block.window) for block in map(config.block().for_layer, range(3))]
    assert blocks == [(50, None), (5, (3, 3)), (50, None)]


def test_a_multi_label_head_stays_one_until_it_is_replaced(tmp_path):
    kind = "multi_label_classification"
    source = changed(RECORDED / "models" / "bert" / "sequence", tmp_path / "in", problem_type=kind)
    save_pretrained(tmp_path / "same", load_pretrained(source))
    assert read(tmp_path / "same" / "config.json")["problem_type"] == kind
    save_pretrained(tmp_path / "new", load_pretrained(source, labels=["x", "y"]))
    assert "problem_type" not in read(tmp_path / "new" / "config.json")


@pytest.mark.parametrize(
    ("labels", "rows"),
    [
        (["i-loc", "o", "b-per", "i-per", "b-loc"], [4, 0, 1, 2, 3]),
        (["0", "1", "2", "4", "3"], [0, 1, 2, 4, 3]),
        (["1", "2", "3", "4", "5"], None),
    ],
)
def test_a_head_is_kept_for_its_labels_in_any_case_or_by_number(labels, rows):
    folder = RECORDED / "models" / "roberta" / "sequence"
    saved = load_file(folder / "model.safetensors")["classifier.out_proj.bias"]
    bias = load_pretrained(folder, labels=labels).params["classifier"]["bias"]
    np.testing.assert_equal(bias, saved[rows] if rows else 0)


def test_a_tagger_is_not_taken_for_a_sequence_classifier():
    folder = RECORDED / "models" / "bert" / "token"
    labels = load_pretrained(folder).labels
    assert not load_pretrained(folder, labels=labels).params["classifier"]["bias"].any()
    assert load_pretrained(folder, labels=labels, task="tag").params["classifier"]["bias"].any()


def test_a_batch_is_honoured_or_refused():
    (model, params, tokenizer, _), _ = load("bert", "token")
    apply = jax.jit(lambda batch: model.apply({"params": params}, batch))
    logits = apply({"token_ids": np.array([[2, 9, 3], [2, tokenizer.size, 3], [2, -1, 3]])})
    assert np.isnan(logits).all(axis=(1, 2)).tolist() == [False, True, True]
    ids = np.ones((1, 3), int)
    with pytest.raises(ValueError, match="did you mean 'attention_mask'"):
        apply({"token_ids": ids, "attention_masks": ids})
    with pytest.raises(ValueError, match="here it is 'token_types'"):
        apply({"token_ids": ids, "token_type_ids": ids})


def test_a_revision_is_asked_of_the_hub(monkeypatch):
    folder, asked = RECORDED / "models" / "bert" / "mlm", []

    def download(name, file="", *, revision, **_):
        asked.append((name, revision))
        return folder / file

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    SavedModel("someone/model@refs/pr/1")
    assert asked == [("someone/model", "refs/pr/1")] * 2


def test_debertas_newer_masked_lm_head_is_the_same_under_other_names(tmp_path, caplog):
    source = RECORDED / "models" / "deberta-v3" / "mlm"
    weights = changed(source, tmp_path, legacy=False) / "model.safetensors"
    renamed = {
        name.replace("cls.predictions", "lm_predictions.lm_head").replace("transform.", ""): tensor
        for name, tensor in load_file(weights).items()
    }
    save_file(renamed, weights)
    jax.tree.map(np.testing.assert_equal, *(load_pretrained(x).params for x in (source, tmp_path)))
    assert not caplog.text
