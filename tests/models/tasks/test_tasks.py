"""The regress, multilabel and tag tasks: their files, their losses and metrics, and whole runs."""

import json
import math

import numpy as np
import pytest
import scipy.stats
from fp16gemm.models.data.tag_schemes import entities
from fp16gemm.models.data.token_cache import tokenize
from fp16gemm.models.data.tokenizer import Tokenizer
from fp16gemm.models.data.vocabulary import SPECIAL_TOKENS
from fp16gemm.models.errors import InputError
from fp16gemm.models.tasks import TASKS
from fp16gemm.models.tasks.examples import FIRST_TOKEN
from fp16gemm.models.tasks.task import DataOptions
from fp16gemm.models.training.experiment import Experiment
from fp16gemm.models.training.settings import load_settings

from fp16gemm import Policy
from tests.models.recorded import RECORDED, changed

CONLL = "-DOCSTART- -X- O\n\n# id = 1\nAnn NNP B-PER\nLee NNP I-PER\n# SYM O\n\n\nRome NNP B-LOC\n"
TAGS = [("B-PER", "I-PER", "O"), ("B-LOC",)]


def files(tmp_path, task, name, text, **options):
    (tmp_path / name).write_text(text, "utf-8")
    options = DataOptions(data=str(tmp_path / name), **options)
    return TASKS[task].for_data(options).read(options)


def scores(task, logits, labels, names=()):
    tally = TASKS[task].tally(np.float32(logits), {"labels": np.array(labels)})
    return TASKS[task].scores([{key: np.asarray(x) for key, x in tally.items()}], names)


def test_classification_metrics():
    logits = np.eye(2)[[1, 1, 1, 0, 0, 0, 0, 1]]
    result = scores("classify", logits, [1, 1, 0, 1, 1, 0, 0, -1], "ab")
    # 2 true positives, 1 false positive, 2 false negatives and 2 true negatives.
    expected = {"accuracy": 4 / 7, "f1": 4 / 7, "matthews": (2 * 2 - 1 * 2) / math.sqrt(144)}
    assert {key: result[key] for key in expected} == pytest.approx(expected)
    # With more classes, F1 is the mean of 2/3, 1/2 and 0; the fourth class never occurs.
    result = scores("classify", np.eye(4)[[0, 1, 1, 1]], [0, 0, 1, 2], "abcd")
    assert result["f1"] == pytest.approx((2 / 3 + 1 / 2) / 3)


def test_regression_metrics_are_scipys():
    random = np.random.default_rng(0)
    labels = random.integers(5, size=40).astype(float)
    guesses = np.round(labels + random.normal(size=40))
    expected = {
        "eval_loss": np.mean((guesses - labels) ** 2),
        "pearson": scipy.stats.pearsonr(guesses, labels)[0],
        "spearman": scipy.stats.spearmanr(guesses, labels)[0],
    }
    assert scores("regress", np.c_[[*guesses, 9]], [*labels, np.nan]) == pytest.approx(expected)
    assert scores("regress", [[1], [1]], [0.0, 1.0])["pearson"] is None


def test_multi_label_metrics():
    result = scores("multilabel", [[1, -1], [1, 1], [5, 5]], [[1, 0], [0, 1], [-1, -1]], "ab")
    loss = (3 * math.log(1 + math.exp(-1)) + math.log(1 + math.e)) / 4
    expected = {"eval_loss": loss, "accuracy": 1 / 2, "f1": 4 / 5, "macro_f1": (2 / 3 + 1) / 2}
    assert result.pop("classes")["b"] == {"precision": 1, "recall": 1, "f1": 1, "count": 1}
    assert result == pytest.approx(expected)


def test_an_entity_is_right_only_as_a_whole_and_ends_with_its_sentence():
    names = ["O", "B-PER", "I-PER"]
    labels = [FIRST_TOKEN, 1, -1, 2, 0, 1, FIRST_TOKEN, 2, 0]
    result = scores("tag", np.eye(3)[[0, 1, 2, 0, 0, 1, 2, 2, 0]], labels, names)
    assert (result["f1"], result["accuracy"]) == pytest.approx((2 / 3, 5 / 6))


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("B-X I-X B-X O I-X I-Y", [("X", 0, 1), ("X", 2, 2), ("X", 4, 4), ("Y", 5, 5)]),
        ("S-X B-X E-X I-X O U-X", [("X", 0, 0), ("X", 1, 2), ("X", 3, 3), ("X", 5, 5)]),
        ("b i o b", [("", 0, 1), ("", 3, 3)]),
        ("START_DAY END_DAY END_DAY O", [("START_DAY", 0, 0), ("END_DAY", 1, 2)]),
        ("FIRST_NAME LAST_NAME O", [("FIRST_NAME", 0, 0), ("LAST_NAME", 1, 1)]),
        ("BEGIN_DAY INSIDE_DAY O", [("DAY", 0, 1)]),
        ("X X O X", [("X", 0, 1), ("X", 3, 3)]),
        ("O V N N", [("O", 0, 0), ("V", 1, 1), ("N", 2, 2), ("N", 3, 3)]),
        ("N N O", [("N", 0, 1)]),
        ("B-NOUN I-NOUN O B-VERB", [("NOUN", 0, 1), ("VERB", 3, 3)]),
        ("NOUN NOUN", [("NOUN", 0, 0), ("NOUN", 1, 1)]),
    ],
)
def test_tagging_schemes(tags, expected):
    names = sorted(set(tags.split()))
    assert entities([names.index(tag) for tag in tags.split()], names) == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.conll", CONLL),
        ("a.txt", CONLL.replace("\n", "\r\n")),
        ("a.tsv", "text\tlabel\nAnn\tB-PER\nLee\tI-PER\n#\tO\n\nRome\tB-LOC"),
        ("a.tsv", "text\tlabel\nAnn Lee #\tB-PER I-PER O\nRome\tB-LOC\n"),
        ("a.csv", "text,label\n\"['Ann', 'Lee', '#']\",\"['B-PER', 'I-PER', 'O']\"\nRome,B-LOC\n"),
        (
            "a.jsonl",
            '{"text": ["Ann", "Lee", "#"], "label": ["B-PER", "I-PER", "O"]}\n'
            '{"text": ["Rome"], "label": ["B-LOC"]}',
        ),
    ],
)
def test_tagged_sentences_in_each_format(tmp_path, name, text):
    source = files(tmp_path, "tag", name, text)
    assert source.row_labels == TAGS
    assert "".join(piece.text for piece in source.pieces()) == "Ann Lee #Rome"


def test_a_words_first_token_has_its_tag_unless_that_is_ignored(tmp_path):
    tokenizer = Tokenizer.from_vocabulary([*SPECIAL_TOKENS, "a", "##a"])
    text = "aaa X\n\u200b X\na ?\naa Y\n\na Y\n"
    source = files(tmp_path, "tag", "a.conll", text, ignore_label=("?",), seq_len=8)
    dataset = source.dataset(tokenize(source, tokenizer, tmp_path), tokenizer)
    batch = dataset.lay_out(np.array([[0, 1]]), 12)
    assert batch["token_ids"][0].tolist() == [2, 5, 6, 6, 5, 5, 6, 3, 2, 5, 3, 0]
    assert batch["labels"][0].tolist() == [-2, 0, -1, -1, -1, 1, -1, -1, -2, 1, -1, -1]


@pytest.mark.parametrize(
    ("task", "name", "text"),
    [
        ("multilabel", "a.csv", 'text,label\nx,"b, a"\nx,\nx,b\n'),
        ("multilabel", "a.csv", "text,label\nx,a|b\nx,[]\nx,b;\n"),
        ("classify", "a.csv", "text,label\nx,\"['a', 'b']\"\nx,[]\nx,['b']\n"),
        ("classify", "a.json", json.dumps([{"text": "x", "label": [*x]} for x in ("ab", "", "b")])),
    ],
)
def test_several_labels_in_each_format(tmp_path, task, name, text):
    source = files(tmp_path, task, name, text)
    assert (source.labels, source.targets()[np.arange(3)].tolist()) == (
        ("a", "b"),
        [[1, 1], [0, 0], [0, 1]],
    )


def test_numbers_as_people_write_them(tmp_path):
    source = files(tmp_path, "regress", "a.csv", "text;label\nx;3,25\nx;−1\nx;1e-1\nx;0,125\n")
    assert source.targets().tolist() == pytest.approx([3.25, -1, 0.1, 0.125])


@pytest.mark.parametrize(
    ("task", "name", "text", "cause"),
    [
        ("regress", "a.csv", "text,label\nx,1\nx,high\n", "line 3: the label 'high' is not a num"),
        ("regress", "a.csv", "text,label\nx,1\nx,inf\n", "'inf' is not a number"),
        ("regress", "a.csv", "text;label\nx;1\nx;1,250\n", "decimals or thousands"),
        ("regress", "a.csv", "text,label\nx,1\nx,1e30\n", "scale the labels down"),
        ("regress", "a.csv", "text,label\nx,1\n", "has one row"),
        ("tag", "a.jsonl", '{"text": ["a", "b"], "label": ["O"]}', r"line 1: 2 word\(s\) but 1"),
        ("tag", "a.conll", "a O\nb\n", r"line 2: 1 column\(s\) where 2"),
        ("tag", "a.conll", "\n\n", "holds no sentences"),
        ("multilabel", "a.csv", "text,label\nx,[a b]\n", "is not a list like"),
    ],
)
def test_bad_labels_are_refused_with_their_line(tmp_path, task, name, text, cause):
    with pytest.raises(InputError, match=cause):
        files(tmp_path, task, name, text)


@pytest.mark.parametrize(("table", "rate"), [("", 0), ("[model]\nhidden_dropout = 0.3", 0.3)])
def test_a_saved_models_dropout_holds_unless_the_user_sets_it(workshop, tmp_path, table, rate):
    rates = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    source = changed(RECORDED / "models" / "bert" / "mlm", tmp_path / "in", **rates)
    (tmp_path / "a.toml").write_text(f"seq_len = 8\n{table}")
    paths = {
        "init_from": source,
        "text": workshop.folder / "text.txt",
        "config": tmp_path / "a.toml",
    }
    settings = load_settings({key: str(path) for key, path in paths.items()})
    saved = Experiment(settings, Policy("fp32"), None).model.config.to_transformers()
    assert [saved[key] for key in rates] == [rate, 0]


def test_a_file_to_score_needs_a_0_or_1_for_every_class(tmp_path):
    (other := tmp_path / "b.csv").write_text("text,label,p,q\nx,1 0,1,0\n")
    with pytest.raises(InputError, match="each of 2 classes, and the model has 3"):
        files(tmp_path, "multilabel", "a.csv", "text,label\nx,1 0 1\n", eval_data=str(other))
    options = DataOptions(data=str(other), class_columns=("p", "q"))
    with pytest.raises(InputError, match="each of 2 classes, and the model has 3"):
        TASKS["multilabel"].evaluate(None, options, "pqr")


def test_modernberts_dropout_inside_the_mlp_is_refused_for_training(workshop, tmp_path):
    source = changed(RECORDED / "models" / "modernbert" / "mlm", tmp_path / "in", mlp_dropout=0.1)
    flags = {"init_from": str(source), "text": str(workshop.folder / "text.txt"), "seq_len": 8}
    with pytest.raises(InputError, match=r"mlp_dropout=0\.1.*set hidden_dropout"):
        Experiment(load_settings(flags), Policy("fp32"), None)
    chosen = load_settings(flags | {"model": {"hidden_dropout": 0}})
    assert Experiment(chosen, Policy("fp32"), None).model.config.hidden_dropout == 0


def test_a_shape_beside_a_saved_model_is_not_passed_over(workshop, caplog):
    flags = {"init_from": str(RECORDED / "models" / "bert" / "mlm"), "seq_len": 8}
    flags |= {"text": str(workshop.folder / "text.txt"), "model": {"num_layers": 7}}
    Experiment(load_settings(flags), Policy("fp32"), None)
    assert "unused in [model]: num_layers" in caplog.text
