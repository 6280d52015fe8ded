"""`predict` and `evaluate`, on tiny models whose logits transformers recorded."""

import csv
import itertools
import json

import jax
import numpy as np
import pytest
import scipy.special
from fp16gemm.models.commands import evaluate, predict
from fp16gemm.models.errors import InputError
from fp16gemm.models.pretrained import load_pretrained, save_pretrained
from safetensors.numpy import load_file, save_file

from fp16gemm.models import inference
from tests.models.recorded import RECORDED, changed, read

BERT = RECORDED / "models" / "bert"
EXPECTED = read(BERT / "sequence" / "expected.json")
TEXTS, PAIRS, LOGITS = EXPECTED["texts"], EXPECTED["pairs"], np.array(EXPECTED["logits"])
NAMES = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
EMPTY = {"error": "the text is empty"}


def close(value):
    return pytest.approx(value, abs=2e-4)


def write_csv(path, *rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def run(command, model, data, *flags, status=0):
    flags = ["--model", model, "--data", data, "--precision", "fp32", *flags]
    assert command.main(list(map(str, flags))) == status


def with_tensors(source, target, edit, **fields):
    weights = changed(source, target, **fields) / "model.safetensors"
    save_file({name: edit(name, x) for name, x in load_file(weights).items()}, weights)
    return target


def test_a_record_for_each_row_in_order(tmp_path, capsys):
    rows = list(zip(TEXTS, PAIRS, strict=True))
    data = write_csv(tmp_path / "a.csv", ("text", "other"), rows[0], (" ", "b"), *rows[1:])
    run(predict, BERT / "sequence", data, "--pair-column", "other")
    expected = [
        {"label": NAMES[row.argmax()], "score": close(row.max())}
        | {"scores": close(dict(zip(NAMES, row, strict=True)))}
        for row in scipy.special.softmax(LOGITS, axis=1)
    ]
    expected.insert(1, EMPTY)
    assert list(map(json.loads, capsys.readouterr().out.splitlines())) == expected
    model = load_pretrained(BERT / "sequence", "fp32")
    assert model.predict([TEXTS[0], None, *TEXTS[1:]], [PAIRS[0], "b", *PAIRS[1:]]) == expected
    assert [path.name for path in tmp_path.iterdir()] == ["a.csv"]


def test_a_multi_label_head_gives_sigmoids_and_one_output_its_value(tmp_path):
    multi = changed(BERT / "sequence", tmp_path / "a", problem_type="multi_label_classification")
    records = load_pretrained(multi, "fp32").predict(TEXTS, PAIRS)
    for record, row in zip(records, LOGITS, strict=True):
        assert record["labels"] == list(itertools.compress(NAMES, row > 0))
        assert record["scores"] == close(dict(zip(NAMES, scipy.special.expit(row), strict=True)))

    def first_output(name, x):
        return x[:1] if name.startswith("classifier") else x

    single = with_tensors(BERT / "sequence", tmp_path / "b", first_output, id2label={"0": "x"})
    records = load_pretrained(single, "fp32").predict(TEXTS, PAIRS)
    assert records == [{"value": close(value)} for value in LOGITS[:, 0]]


def test_entities_are_those_of_transformers_pipeline():
    recorded = read(BERT / "token" / "expected.json")
    records = load_pretrained(BERT / "token", "fp32").predict(recorded["texts"])
    assert sum(map(len, recorded["entities"])) > 4
    for record, entities in zip(records, recorded["entities"], strict=True):
        assert record["entities"] == [
            {"label": x["entity_group"], "start": x["start"], "end": x["end"]}
            | {"score": close(x["score"])}
            for x in entities
        ]


@pytest.mark.parametrize(
    ("name", "content", "text"),
    [
        ("a.txt", "  e\u0301 " + "ab " * 100, "  e\u0301 " + "ab " * 100),
        ("a.jsonl", '{"text": ["U.N.", "a-b"]}', "U.N. a-b"),
        ("a.conll", "U.N. B-ORG\na-b O\n", "U.N. a-b"),
        (
            "a.jsonl",
            json.dumps({"text": ["mira", "\n", " saw", "", "e\u0301"]}),
            "mira \n  saw  e\u0301",
        ),
        ("a.txt", "U.N. B-ORG\na-b O\n", "U.N. a-b"),
    ],
    ids=["long", "list", "conll", "blank words", "conll as txt"],
)
def test_a_tagger_tags_every_word_as_the_file_has_it(tmp_path, capsys, name, content, text):
    def always_a_person(name, x):
        return np.float32([0, 99, 0, 0, 0]) if name == "classifier.bias" else x

    model = with_tensors(BERT / "token", tmp_path / "model", always_a_person)
    (tmp_path / name).write_text(content, "utf-8")
    run(predict, model, tmp_path / name)
    entities = json.loads(capsys.readouterr().out)["entities"]
    assert [text[x["start"] : x["end"]] for x in entities] == text.split()


def test_embeddings_are_pooled_as_the_sentence_files_say(tmp_path):
    model, params, tokenizer, _ = load_pretrained(BERT / "mlm", "fp32")
    ids = np.array([[tokenizer.cls_id, *tokenizer.encode(TEXTS[:1])[0], tokenizer.sep_id]])
    encoder = model.encoder_class(model.config, model.policy)
    hidden = np.asarray(jax.jit(encoder.apply)({"params": params["bert"]}, {"token_ids": ids})[0])
    first, *_ = load_pretrained(BERT / "mlm", "fp32").predict(TEXTS)
    assert first["embedding"] == close(hidden.mean(axis=0))

    folder = changed(BERT / "mlm", tmp_path / "in", architectures=["BertModel"])
    weights = load_file(folder / "model.safetensors")
    save_file({k: x for k, x in weights.items() if "cls." not in k}, folder / "model.safetensors")
    steps = [{"type": f"st.{kind}", "path": f"1_{kind}"} for kind in ("Pooling", "Normalize")]
    (folder / "modules.json").write_text(json.dumps(steps))
    (folder / "1_Pooling").mkdir()
    modes = {"pooling_mode_max_tokens": True, "pooling_mode_cls_token": True}
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(modes))
    save_pretrained(tmp_path / "out", load_pretrained(folder))
    first, *_ = load_pretrained(tmp_path / "out", "fp32").predict(TEXTS)
    joined = np.concatenate([hidden[0], hidden.max(axis=0)])
    assert first["embedding"] == close(joined / np.linalg.norm(joined))

    (folder / "modules.json").write_text(json.dumps([*steps, {"type": "st.Dense", "path": "2"}]))
    with pytest.raises(InputError, match="a Dense step"):
        load_pretrained(folder).predict(TEXTS)


def test_a_csv_has_the_inputs_columns_and_its_text_stays_text(tmp_path):
    rows = [("-1.5", "=SUM(A1)", "x"), ("007", "", "@y"), ("3", 'a, "b"\nc', "-z")]
    data = write_csv(tmp_path / "a.csv", ("id", "text", "label"), *rows)
    run(predict, BERT / "sequence", data, "--output", tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(encoding="utf-8", newline="") as file:
        header, *written = csv.reader(file)
    assert header == ["id", "text", "label", "predicted_label", "score", "scores", "error"]
    assert [row[:3] for row in written] == [
        ["-1.5", "'=SUM(A1)", "x"],
        ["007", "", "'@y"],
        ["3", 'a, "b"\nc', "'-z"],
    ]
    assert written[0][3] in NAMES and written[1][3:] == ["", "", "", EMPTY["error"]]


@pytest.mark.parametrize(
    ("output", "cause"),
    [("a.csv", "is the --data file"), ("old.csv", "--overwrite"), ("b.xlsx", "must end in")],
)
def test_no_file_is_replaced_by_mistake(tmp_path, capsys, output, cause):
    data, old = (write_csv(tmp_path / name, ["text"], ["a"]) for name in ("a.csv", "old.csv"))
    run(predict, BERT / "sequence", data, "--output", tmp_path / output, status=2)
    assert cause in capsys.readouterr().err
    assert data.read_text() == old.read_text() == "text\na\n"


def test_what_is_not_finite_is_never_written(tmp_path, capsys):
    def overflowing(name, x):
        return x * np.inf if name == "classifier.bias" else x

    with np.errstate(invalid="ignore"):
        model = with_tensors(BERT / "sequence", tmp_path / "model", overflowing)
    data = write_csv(tmp_path / "a.csv", ["text"], ["a"])
    run(predict, model, data, "--output", tmp_path / "out.jsonl", status=1)
    assert "not finite" in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.csv", "model"]


def test_rows_are_streamed(monkeypatch):
    monkeypatch.setattr("fp16gemm.models.tasks.runner._CHUNK_CHARACTERS", 10)
    taken = itertools.count()
    endless = (["a b"] for _ in taken)
    predictor = inference.Predictor(*load_pretrained(BERT / "sequence", "fp32"))
    assert len(list(itertools.islice(predictor.predict(endless, list), 40))) == 40
    assert next(taken) <= 48


def test_evaluate_takes_labels_by_name_in_any_case_or_by_number(tmp_path, capsys):
    best = LOGITS.argmax(axis=1)
    truth = [*best[:3], (best[3] + 1) % 5]
    labels = [NAMES[truth[0]].lower(), f"{truth[1]}.0", NAMES[truth[2]], truth[3]]
    data = write_csv(tmp_path / "a.csv", *zip(TEXTS, PAIRS, labels, strict=True))
    flags = ["--columns", "text,other,label", "--pair-column", "other", "--json"]
    run(evaluate, BERT / "sequence", data, *flags)
    scores = json.loads(capsys.readouterr().out)
    loss = -scipy.special.log_softmax(LOGITS, axis=1)[range(4), truth].mean()
    assert (scores["rows"], scores["accuracy"], scores["loss"]) == close((4, 0.75, loss))


@pytest.mark.parametrize(
    ("head", "label", "cause"),
    [
        ("sequence", "B-PERS", "line 3: the model has no label 'B-PERS'; did you mean 'B-PER'?"),
        ("sequence", "5", "the model has no label '5'"),
        ("token", "O", "line 3: 2 word(s) but 1 tag(s)"),
    ],
)
def test_a_file_that_does_not_fit_the_head_is_refused_before_compiling(
    tmp_path, capsys, monkeypatch, head, label, cause
):
    monkeypatch.setattr("fp16gemm.models.tasks.runner._forward", None)
    data = write_csv(tmp_path / "a.csv", ("text", "label"), ("a", "O"), ("a b", label))
    run(evaluate, BERT / head, data, status=2)
    assert cause in capsys.readouterr().err


def test_python_arguments_are_checked():
    model = load_pretrained(BERT / "sequence")
    assert model.predict([]) == []
    with pytest.raises(TypeError, match=r"\['good film'\]"):
        model.predict("good film")
    with pytest.raises(InputError, match="2 texts but 1 pairs"):
        model.predict(["a", "b"], ["c"])
