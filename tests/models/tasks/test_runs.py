"""A whole run of each task: it learns, resumes, and its export remembers how it was made."""

import json
import shutil

import numpy as np
import pytest
from fp16gemm.models.commands import evaluate, predict, train
from fp16gemm.models.errors import InputError
from fp16gemm.models.pretrained import load_pretrained, save_pretrained
from fp16gemm.models.training.experiment import Experiment
from fp16gemm.models.training.settings import load_settings

from fp16gemm import Policy

LETTERS = "abcdefghijkl"
# No column has its usual name, and many texts are longer than the run's 8 tokens.
RUNS = {
    "classify": (
        "bert",
        "accuracy",
        "--pair-column other --label-column odd --label-names even odd",
    ),
    "tag": (
        "modernbert",
        "f1",
        "--label-column tags --label-names O B-X I-X --class-weights balanced",
    ),
    "embed": ("bert", "mrr", "--pair-column same --negative-column wrong --prompt ?"),
    "rerank": ("roberta", "ndcg@10", "--pair-column other --label-column grade"),
    "multilabel": ("modernbert", "f1", "--label-column odd high --class-weights balanced"),
    "regress": ("distilbert", "pearson", "--label-column size"),
    "embed-scored": ("distilbert", "spearman", "--pair-column other --label-column grade"),
    "mlm": ("bert", None, ""),
}
QUICK = ("classify", "tag", "embed")
CASES = [pytest.param(x, marks=() if x in QUICK else pytest.mark.thorough) for x in RUNS]


def rows(name, count, random):
    for own, other in random.integers(12, size=(count, 2)).tolist():
        words = [LETTERS[own], *"x" * (own * 5 % 11)]
        if name == "tag":
            words = random.choice([*"abx"], random.integers(2, 15)).tolist()
        tags = []
        if name == "tag":  # an entity is "a b", and may cross the end of a window
            words = [x for word in words for x in (["a", "b"] if word == "a" else ["x"])]
            tags = ["xab".index(word) for word in words]
        yield {
            "words": words if name == "tag" else " ".join(words),
            "tags": tags,
            "other": LETTERS[other],
            "same": f"y {LETTERS[own]}",
            "wrong": f"y {LETTERS[other]}" if other % 3 else "",
            "odd": (other if name == "classify" else own) % 2,
            "high": own in (0, 3, 9),
            "size": own / 6,
            "grade": other % 3,
        }


@pytest.fixture(scope="module")
def trained(workshop, tmp_path_factory):
    runs = {}

    def run(name):
        if name not in runs:
            folder, (family, _, own) = tmp_path_factory.mktemp(name), RUNS[name]
            random = np.random.default_rng(0)
            for part, count in ("train", 200), ("eval", 60):
                lines = map(json.dumps, rows(name, count, random))
                (folder / f"{part}.jsonl").write_text("\n".join(lines))
            sizes = ("vocab_size", "hidden_size", "intermediate_size", "max_positions")
            shape = "".join(f"{size} = 48\n" for size in sizes) + "num_layers = 1\n"
            (folder / "a.toml").write_text(f'[model]\nfamily = "{family}"\n{shape}')
            flags = (
                f"--task {name.partition('-')[0]} --config {folder}/a.toml --out {folder}/run "
                f"--{'text' if name == 'mlm' else 'data'} {folder}/train.jsonl --text-column words "
                f"--eval-data {folder}/eval.jsonl --steps 150 --save-every 140 --batch-size 16 "
                f"--seq-len 8 --learning-rate 3e-3 --devices 1 --precision fp32 {own}"
            )
            assert train.main(flags.split()) == 0
            runs[name] = workshop.run(folder / "run")
        return runs[name]

    return run


def flat(scores):
    classes = scores.get("classes", {})
    own = {(name, key): x for name, values in classes.items() for key, x in values.items()}
    return own | {key: x for key, x in scores.items() if key != "classes"}


def printed(capsys, command, model, data, *flags, status=0):
    capsys.readouterr()
    flags = ["--model", model, "--data", data, "--precision", "fp32", "--json", *flags]
    assert command.main(list(map(str, flags))) == status
    out, err = capsys.readouterr()
    return err if status else [json.loads(line) for line in out.splitlines()]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(1)
def test_a_run_learns_and_evaluate_with_no_flags_gives_its_scores(trained, name, tmp_path, capsys):
    run, score = trained(name), RUNS[name][1]
    summary = run.summary
    assert summary[score] > 0.8 if score else summary["eval_loss"] < summary["unigram_loss"]
    if name in ("embed", "rerank", "embed-scored"):
        assert summary["start"][score] < summary[score] - 0.1

    save_pretrained(tmp_path / "copy", load_pretrained(run.path))  # away from the run's settings
    (scores,) = printed(capsys, evaluate, tmp_path / "copy", run.path.parent / "eval.jsonl")
    assert scores.pop("rows") == 60 or name == "mlm"
    scores["eval_loss"] = scores.pop("loss")
    assert flat(scores) == pytest.approx(flat({key: summary[key] for key in scores}), abs=1e-4)


@pytest.mark.parametrize("name", [x for x in CASES if x.values[0].startswith(("embed", "rerank"))])
def test_a_killed_run_resumes_bit_for_bit(workshop, trained, name, tmp_path):
    whole = trained(name)
    killed = workshop.run(shutil.copytree(whole.path, tmp_path / "run"))
    for folder in "checkpoints/step_150", "model":
        shutil.rmtree(killed.path / folder)
    assert train.main(["--resume", "--out", str(killed.path)]) == 0
    np.testing.assert_equal(killed.weights, whole.weights)
    assert killed.summary["start"] == whole.summary["start"]
    for file in "config.json", "tokenizer_config.json":
        assert (killed.path / "model" / file).read_text() == (
            whole.path / "model" / file
        ).read_text()


def test_another_file_may_have_the_usual_names_but_not_lack_the_pair(trained, tmp_path, capsys):
    model = trained("classify").path
    (tmp_path / "a.csv").write_text("text,other,label\na,b,odd\na,c,0\n")
    assert printed(capsys, evaluate, model, tmp_path / "a.csv")[0]["accuracy"] == 1
    answers = printed(capsys, predict, model, tmp_path / "a.csv")
    assert [answer["label"] for answer in answers] == ["odd", "even"]

    (tmp_path / "b.csv").write_text("words,second\na,b\n")
    assert "no column 'other'" in printed(capsys, predict, model, tmp_path / "b.csv", status=2)
    assert printed(capsys, predict, model, tmp_path / "b.csv", "--pair-column", "second") == [
        {
            "label": "odd",
            "score": pytest.approx(1, abs=0.1),
            "scores": pytest.approx(answers[0]["scores"]),
        }
    ]
    assert len(printed(capsys, predict, model, tmp_path / "b.csv", "--pair-column", "none")) == 1
    with pytest.raises(InputError, match="trained on pairs"):
        load_pretrained(model).predict(["a"])


def test_an_older_export_takes_its_columns_from_its_runs_folder(trained, tmp_path):
    run = trained("classify")
    config = shutil.copytree(run.path, tmp_path / "run") / "model" / "config.json"
    config.write_text(config.read_text().replace('"fp16gemm"', '"other"'))
    scores = load_pretrained(tmp_path / "run", "fp32").evaluate(run.path.parent / "eval.jsonl")
    assert scores["loss"] == pytest.approx(run.summary["eval_loss"], abs=1e-4)


def test_further_training_keeps_the_columns_length_and_names(trained):
    run = trained("classify")
    flags = {"task": "classify", "init_from": str(run.path), "devices": 1}
    flags["data"] = str(run.path.parent / "eval.jsonl")
    further = Experiment(load_settings(flags), Policy("fp32"), None)
    settings = further.settings
    assert (settings.text_column, settings.pair_column, settings.seq_len) == ("words", "other", 8)
    assert further.labels == ("even", "odd")
    chosen = load_settings(flags | {"seq_len": 16, "label_column": "grade"})
    other = Experiment(chosen, Policy("fp32"), None)
    assert (other.settings.seq_len, other.labels) == (16, ("0", "1", "2"))


def test_an_embedder_reads_plain_lines_with_its_prompt(trained, tmp_path, capsys):
    model = trained("embed").path
    (tmp_path / "a.txt").write_text("a\n?a\n")
    prompted, _ = printed(capsys, predict, model, tmp_path / "a.txt")
    bare, by_hand = printed(capsys, predict, model, tmp_path / "a.txt", "--prompt", "document")
    assert prompted["embedding"] == pytest.approx(by_hand["embedding"], abs=1e-5)
    assert prompted["embedding"] != pytest.approx(bare["embedding"], abs=1e-3)
    error = printed(capsys, predict, model, tmp_path / "a.txt", "--prompt", "qeury", status=2)
    assert "did you mean 'query'" in error


@pytest.mark.parametrize("seed", range(3))
def test_offsets_cut_a_predictions_own_words_out_of_the_text(trained, seed):
    random = np.random.default_rng(seed)
    gaps = [" ", "  ", "\n", "\t ", "\xa0", " \u200b ", "\r\n"]
    texts = [
        "".join(random.choice(gaps) + word for word in random.choice(["a b", "x", "x"], 3))
        for _ in range(20)
    ]
    for text, answer in zip(
        texts, load_pretrained(trained("tag").path, "fp32").predict(texts), strict=True
    ):
        assert [text[x["start"] : x["end"]] for x in answer["entities"]] == ["a b"] * text.count(
            "a"
        )
