"""Scores say what they seem to say, whatever the classes are called."""

import tracemalloc

import numpy as np
import pytest
import scipy.special
from fp16gemm.models.data.tag_schemes import check_scheme, entities
from fp16gemm.models.data.token_cache import tokenize
from fp16gemm.models.data.tokenizer import Tokenizer
from fp16gemm.models.data.vocabulary import SPECIAL_TOKENS
from fp16gemm.models.errors import InputError
from fp16gemm.models.tasks import TASKS
from fp16gemm.models.tasks.examples import FIRST_TOKEN
from fp16gemm.models.tasks.task import DataOptions

pytestmark = pytest.mark.usefixtures("on_cpu")

TOKENIZER = Tokenizer.from_vocabulary([*SPECIAL_TOKENS, "a", "b"])


def scores(task, logits, labels, names=()):
    tally = TASKS[task].tally(np.float32(logits), {"labels": np.array(labels)})
    return TASKS[task].scores([tally], names)


def read(tmp_path, task, text, name="a.csv", **settings):
    (tmp_path / name).write_text(text, "utf-8")
    options = DataOptions.of(
        {**TASKS[task].usual_columns, "data": str(tmp_path / name), "seq_len": 8, **settings}
    )
    task = TASKS[task].for_data(options)
    task.check(options)
    return task, task.read(options)


def dataset(tmp_path, files):
    return files.dataset(tokenize(files, TOKENIZER, tmp_path), TOKENIZER)


def test_a_model_that_never_finds_the_rare_class():
    result = scores("classify", np.eye(2)[[1] * 100], [1] * 97 + [0] * 3, ["fraud", "ok"])
    assert result["f1"] == pytest.approx(0.4924, abs=1e-4)
    assert result["classes"] == {
        "fraud": {"precision": None, "recall": 0, "f1": 0, "count": 3},
        "ok": {"precision": 0.97, "recall": 1, "f1": 194 / 197, "count": 97},
    }
    assert scores("classify", np.eye(2), [1, 1], "ab")["matthews"] is None


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("task", ["classify", "multilabel", "tag"])
def test_no_headline_score_depends_on_the_classes_names_or_order(task, seed):
    random = np.random.default_rng(seed)
    names = ["O", "B-a", "I-a", "B-b", "I-b"] if task == "tag" else [*"abcde"][: 2 + seed % 2 * 3]
    logits = random.normal(size=(40, len(names)))
    labels = random.integers(len(names), size=40)
    order = np.roll(np.arange(len(names)), 1 + seed // 2 * 2)
    moved = np.argsort(order)[labels]
    if task == "multilabel":
        labels = np.int8(random.random(logits.shape) < 0.3)
        moved = labels[:, order]
    renamed = [names[i].replace("a", "z") for i in order]
    first, second = (
        scores(task, logits, labels, names),
        scores(task, logits[:, order], moved, renamed),
    )
    assert first.pop("classes")["a"] == second.pop("classes")["z"]
    assert first == pytest.approx(second)


def test_the_majority_baseline_breaks_no_tie_by_name():
    targets, train, held_out = np.array([0, 1, 1, 1]), np.arange(2), np.arange(2, 4)
    assert TASKS["classify"].baseline(targets, train, held_out) == {"majority_accuracy": 0.5}


def test_a_class_that_never_occurs_is_in_no_mean():
    result = scores("multilabel", [[1, -1]], [[1, 0]], "ab")
    assert (result["macro_f1"], list(result["classes"])) == (1, ["a"])
    assert scores("multilabel", [[-1, -1]], [[0, 0]], "ab")["f1"] is None


@pytest.mark.parametrize(
    "names", ["012", ["LABEL_0", "LABEL_1", "LABEL_2"], ["N", "V", "S-CONJ"], "NOV", "nov"]
)
def test_tags_that_mark_no_entities_get_no_entity_score(names):
    result = scores("tag", np.eye(3)[[0] * 6], [FIRST_TOKEN, 0, 0, 0, 0, 1], names)
    assert [result[key] for key in ("f1", "entity_precision", "entity_recall")] == [None] * 3
    assert (result["accuracy"], result["classes"][names[1]]["recall"]) == (0.8, 0)


@pytest.mark.parametrize(
    "tags",
    [
        "B-ORG M-ORG M-ORG E-ORG S-ORG O",
        "B-ORG M-ORG M-ORG E-ORG W-ORG 0",
        "B-ORG I-ORG I-ORG L-ORG U-ORG O",
        "I-ORG I-ORG I-ORG E-ORG I-ORG O",
        "B_ORG I_ORG I_ORG I_ORG B_ORG O",
        "b-ORG i-ORG i-ORG i-ORG b-ORG o",
        "ORG-B ORG-I ORG-I ORG-I ORG-B O",
        "B-ORG M-ORG M-ORG E-ORG S-ORG",
    ],
)
def test_each_scheme_gives_the_same_entities(tags):
    names = sorted(set(tags.split()))
    check_scheme(names, names)
    assert entities(list(map(names.index, tags.split())), names) == [("ORG", 0, 3), ("ORG", 4, 4)]


@pytest.mark.parametrize(
    ("tags", "odd"), [("O B-X Q-X", "Q-X"), ("OTHER B-X I-X", "OTHER"), ("O P-X Q-X", "P-X")]
)
def test_an_unknown_scheme_is_refused_by_name(tmp_path, tags, odd):
    with pytest.raises(InputError, match=f"the tag '{odd}' fits no tagging scheme"):
        read(tmp_path, "tag", "text,label\n" + f"a b c,{tags}\n" * 2)


def test_label_names_name_numbers_and_refuse_others(tmp_path):
    text = "text,label\na b,2 0\nb a,1.0 0\n"
    _, files = read(tmp_path, "tag", text, label_names=["O", "B-X", "I-X", "B-Y"])
    assert (files.labels, files.targets().tolist()) == (("O", "B-X", "I-X", "B-Y"), [2, 0, 1, 0])
    with pytest.raises(InputError, match="line 2: the label '2' is none of the numbers 0 to 1"):
        read(tmp_path, "tag", text, label_names=["O", "B-X"])
    text = "text,label\na,0\na,1\na,2\n"
    _, files = read(tmp_path, "classify", text, label_names=[*"zyx"], ignore_label=["y"])
    assert (files.labels, files.targets().tolist()) == (("z", "x"), [0, 1])


@pytest.mark.parametrize(
    ("task", "setting", "cause"),
    [
        ("regress", {"label_names": ["x"]}, "has no --label-names"),
        ("regress", {"class_weights": "balanced"}, "has no --class-weights"),
        ("regress", {"label_column": ["label", "text"]}, "takes one --label-column"),
        ("classify", {"negative_column": ["text"]}, "has no --negative-column"),
        ("tag", {"prompt": "x: "}, "has no --prompt"),
    ],
)
def test_a_flag_that_a_task_would_ignore_is_refused(tmp_path, task, setting, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, task, "text,label\na,0\nb,1\n", **setting)


def test_a_column_for_each_class(tmp_path):
    text, columns = "text,p,q\na,1,0\nb,TRUE,1.0\na,0,0\nb,-1,-1\n", ["q", "p"]
    task, files = read(tmp_path, "classify", text, label_column=columns, ignore_label=["-1"])
    assert (task.name, files.labels) == ("multilabel", ("q", "p"))
    assert files.targets()[np.arange(len(files.row_labels))].tolist() == [[0, 1], [1, 1], [0, 0]]
    with pytest.raises(InputError, match="line 5: 'q' is '-1', not 0 or 1"):
        read(tmp_path, "classify", text, label_column=columns)


def test_balanced_classes_weigh_the_same(tmp_path, monkeypatch):
    text = "text,label\n" + "a,x\n" * 6 + "b,y\n" * 2
    task, files = read(tmp_path, "classify", text, class_weights="balanced")
    batch = dataset(tmp_path, files).lay_out(np.array([[0], [6], [7], [-1]]), 8)
    logits = np.random.default_rng(0).normal(size=(4, 1, 2))
    monkeypatch.setattr(type(task), "outputs", lambda *_: logits)
    losses = -scipy.special.log_softmax(logits[:3, 0], axis=1)[range(3), [0, 1, 1]]
    expected = np.average(losses, weights=[1 / 6, 1 / 2, 1 / 2])
    assert task.loss(None, None, batch) / task.count(batch) == pytest.approx(expected, rel=1e-5)

    text = "text,label\n" + "a,x\n" * 3 + "b,y\n"
    _, files = read(tmp_path, "multilabel", text, class_weights="balanced")
    batch = dataset(tmp_path, files).lay_out(np.arange(4)[:, None], 8)
    for applies in 0, 1:
        weights = batch["label_weights"] * (batch["labels"] == applies)
        assert weights.sum(axis=(0, 1)) == pytest.approx([2, 2])


def test_memory_follows_the_file_and_not_rows_times_labels(tmp_path):
    chosen = np.random.default_rng(0).integers(5000, size=(4000, 3))
    text = "text,label\n" + "".join(f"a,c{x}|c{y}|c{z}\n" for x, y, z in chosen)
    _, files = read(tmp_path, "multilabel", text)
    stream = tokenize(files, TOKENIZER, tmp_path)
    tracemalloc.start()
    try:
        labels = files.dataset(stream, TOKENIZER).batch(0)["labels"]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert labels.sum() >= 90 and peak < len(chosen) * len(files.labels) / 3


def test_ranking_scores_by_hand():
    # The first query's gains come as 0, 1, 1/2. The second's tie, and the third has no order.
    logits = [[3], [2], [1], [0], [0], [5], [6], [9]]
    labels = [[0, 0], [1, 0], [0.5, 0], [1, 7], [0, 7], [0, 2], [0, 2], [np.nan, np.nan]]
    result = scores("rerank", logits, labels)
    second = 1 / np.log2(3)
    ndcg = np.mean([(second + 0.5 / 2) / (1 + 0.5 * second), second])
    assert (result["ndcg@10"], result["mrr"], result["queries"]) == pytest.approx((ndcg, 0.5, 2))
    targets, x = np.array(labels)[:7, 0], np.ravel(logits)[:7]
    assert result["eval_loss"] == pytest.approx(np.mean(np.logaddexp(0, x) - targets * x))
    deep = scores("rerank", np.c_[-np.arange(12)], [[i == 11, 0.0] for i in range(12)])
    assert (deep["ndcg@10"], deep["mrr"]) == (0, 1 / 12)


def test_a_rerankers_queries_are_held_out_whole_and_bad_ones_counted(tmp_path, caplog):
    lines = [f"q{i % 20},p{i},{2 * (i < 19)}" for i in range(60)]
    text = "\n".join(["text,passage,label", *lines])
    _, files = read(tmp_path, "rerank", text, pair_column="passage", held_out=0.2)
    assert "1 of 20 queries have no relevant passage (the first: line 21)" in caplog.text
    training, held_out = files.split()
    assert len(held_out) == 12 and not set(training % 20) & set(held_out % 20)
    assert files.targets()[[0, 20], 0].tolist() == [1, 0]
    with pytest.raises(InputError, match="line 62: the relevance -1 is below 0"):
        read(tmp_path, "rerank", text + "\nq,p,-1", pair_column="passage")
    with pytest.raises(InputError, match="every passage is equally relevant"):
        read(tmp_path, "rerank", "text,passage,label\na,b,1\nc,d,yes", pair_column="passage")


def test_pairs_may_be_scored_true_or_false_but_in_both_files_alike(tmp_path):
    _, files = read(tmp_path, "embed", "text,b,label\na,b,True\nb,b,false", pair_column="b")
    assert files.keys[:, 0].tolist() == [1, 0]
    scored = str(tmp_path / "a.csv")
    with pytest.raises(InputError, match=r"a.csv have a 'label' and those of .*b.csv none"):
        read(tmp_path, "embed", "text,b\na,b", "b.csv", pair_column="b", eval_data=scored)
    with pytest.raises(InputError, match="2 columns are named 'score'"):
        read(tmp_path, "embed", "text,b,score,score\na,b,1,2", pair_column="b")


@pytest.mark.parametrize("head", [["LABEL_0"], ["0", "1"]])
def test_balanced_classes_keep_the_best_f1_whatever_the_head(tmp_path, head):
    task, files = read(tmp_path, "classify", "text,label\na,0\nb,1", class_weights="balanced")
    assert task.for_head(head, files.labels)[0].main_scores == ("f1",)


def test_ignoring_a_label_leaves_out_one_class_where_the_names_are_numbers_too(tmp_path):
    text = "text,label\na,0\na,1\na,2\na,3\na,4\n"
    _, files = read(tmp_path, "classify", text, label_names=[*"12345"], ignore_label=["2"])
    assert (files.labels, files.targets().tolist()) == (tuple("1245"), [0, 1, 2, 3])


@pytest.mark.parametrize("first", ["1 0", ""])
def test_held_out_flags_must_cover_every_class(tmp_path, first):
    text, held_out = "text,label\na,1 0 1\nb,0 1 0\n", tmp_path / "b.csv"
    held_out.write_text(text)
    read(tmp_path, "multilabel", text, eval_data=str(held_out))
    held_out.write_text(f"text,label\na,{first}\nb,0 1\n")
    with pytest.raises(InputError, match="each of 2 classes, and the model has 3"):
        read(tmp_path, "multilabel", text, eval_data=str(held_out))
