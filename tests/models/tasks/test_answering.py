"""`--task answer`, against transformers' recorded logits and a search over every span."""

import itertools
import json
import shutil

import jax
import numpy as np
import pytest
import scipy.special
from fp16gemm.models.commands import evaluate, predict, train
from fp16gemm.models.data.token_cache import tokenize
from fp16gemm.models.data.tokenizer import Tokenizer
from fp16gemm.models.data.vocabulary import SPECIAL_TOKENS
from fp16gemm.models.data.windows import Windows
from fp16gemm.models.errors import InputError
from fp16gemm.models.pretrained import load_pretrained, save_pretrained
from fp16gemm.models.tasks import TASKS
from fp16gemm.models.tasks.answering import marks
from fp16gemm.models.tasks.examples import Examples
from fp16gemm.models.tasks.runner import Runner
from fp16gemm.models.tasks.task import DataOptions
from safetensors.numpy import load_file

from tests.models.recorded import RECORDED, changed, names_in, read

BERT = RECORDED / "models" / "bert" / "answer"
LETTERS = Tokenizer.from_vocabulary([*SPECIAL_TOKENS, *"abcxyz?"])
QUICK = ("bert", "modernbert", "distilbert")


def write_rows(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def dataset(tmp_path, tokenizer, rows, **options):
    path = str(write_rows(tmp_path / "a.jsonl", rows))
    settings = {**TASKS["answer"].usual_columns, "data": path, **options}
    files = TASKS["answer"].read(DataOptions.of(settings))
    return files.dataset(tokenize(files, tokenizer, tmp_path), tokenizer)


@pytest.mark.parametrize(
    "variant",
    [pytest.param(x, marks=() if x in QUICK else pytest.mark.thorough) for x in names_in("models")],
)
def test_each_familys_logits_and_export_are_transformers(tmp_path, variant):
    folder = RECORDED / "models" / variant / "answer"
    pretrained, expected = load_pretrained(folder, "fp32"), read(folder / "expected.json")
    texts = [
        text for pair in zip(expected["texts"], expected["pairs"], strict=True) for text in pair
    ]
    examples = Examples.from_ids(pretrained.tokenizer.encode(texts), 2, pretrained.tokenizer, 64)
    logits = Runner(*pretrained[:3], max_length=64).start_examples(examples)()
    real = np.array(expected["attention_mask"]) > 0
    np.testing.assert_allclose(
        np.concatenate(logits), np.array(expected["logits"])[real], atol=2e-4
    )
    save_pretrained(tmp_path / "out", pretrained)
    np.testing.assert_equal(
        *(load_file(x / "model.safetensors") for x in (tmp_path / "out", folder))
    )


def test_the_answer_is_the_likeliest_of_all_spans(tmp_path):
    folder = changed(BERT, tmp_path, fp16gemm_answers={"may_be_empty": False})
    model, expected = load_pretrained(folder, "fp32"), read(BERT / "expected.json")
    answers = model.predict(expected["texts"], expected["pairs"])
    for row, answer in enumerate(answers):
        tokens = np.flatnonzero(expected["token_type_ids"][row])[:-1]
        starts, ends = scipy.special.softmax(np.array(expected["logits"][row])[[0, *tokens]], 0)[
            1:
        ].T
        chances = np.triu(np.outer(starts, ends))
        first, last = np.unravel_index(chances.argmax(), chances.shape)
        assert answer["score"] == pytest.approx(chances.max(), abs=1e-4)
        context = expected["pairs"][row]
        assert answer["answer"] == context[answer["start"] : answer["end"]]
        before, through = model.tokenizer.encode([context[: answer[x]] for x in ("start", "end")])
        assert (len(before), len(through)) == (first, last + 1)
    with pytest.raises(InputError, match="give those as the pairs"):
        model.predict(["Where?"])


def test_the_loss_of_a_packed_batch_is_that_of_each_window_alone(tmp_path):
    (model, params, tokenizer, _), expected = (
        load_pretrained(BERT, "fp32"),
        read(BERT / "expected.json"),
    )
    rows = [
        {"question": expected["texts"][0], "context": expected["pairs"][0], "answers": "de"},
        {"question": expected["texts"][3], "context": expected["pairs"][3], "answers": ""},
    ]
    batch = dataset(tmp_path, tokenizer, rows, seq_len=64).lay_out(np.array([[1, 0, -1]]), 66)
    task = TASKS["answer"]
    loss = jax.jit(lambda params: task.loss(model, params, batch) / task.count(batch))(params)

    def chances(row):
        return scipy.special.log_softmax(
            expected["logits"][row][: sum(expected["attention_mask"][row])], 0
        )

    before, through = map(len, tokenizer.encode(["abc", "abc de"]))
    lead = expected["token_type_ids"][0].index(1)
    terms = [chances(0)[lead + before, 0], chances(0)[lead + through - 1, 1], *chances(3)[0]]
    assert loss == pytest.approx(-np.mean(terms), abs=2e-4)


@pytest.mark.parametrize("length", [8, 13, 400])
@pytest.mark.parametrize("count", [0, 1, 9, 1000])
def test_windows_overlap_and_hold_the_whole_context(length, count):
    windows = Windows([("a ? b", "\u200b" + "x " * count)], LETTERS, length)
    held = [set(window.offsets[:, 0]) for window in windows]
    assert set().union(*held) == set(range(1, 2 * count, 2))
    assert all(a & b and b - a for a, b in itertools.pairwise(held))
    assert (windows.lengths.sum(axis=1) + 3 <= length).all()


def test_a_window_points_at_its_answer_only_if_it_holds_all_of_it(tmp_path, caplog):
    contexts = ["x x x a b x x x", "x a b c a b c x", "a"]
    rows = [
        {"question": "?", "context": context, "answers": answer}
        for context, answer in zip(contexts, ["a b", "a b c a b", "a"], strict=True)
    ]
    other = str(write_rows(tmp_path / "b.jsonl", rows[2:]))
    data = dataset(tmp_path, LETTERS, rows[:2], seq_len=8, eval_data=other)
    batch = data.lay_out(data.training[:, None], 8)
    pointed = np.take_along_axis(batch["token_ids"], batch["labels"][:, 0], axis=1)
    assert [[LETTERS.tokens[x] for x in row] for row in pointed] == [
        ["[CLS]", "[CLS]"],
        ["a", "b"],
        ["[CLS]", "[CLS]"],
    ]
    assert "left out 1 question(s) whose answer fits in no window" in caplog.text
    assert "a.jsonl, line 2" in caplog.text


@pytest.mark.parametrize(
    ("guess", "answers", "expected"),
    [
        ("The  Eiffel tower!", ["eiffel Tower"], (1, 1)),
        ("in old Quito", ["Lima", "Quito city"], (0, 0.4)),
        ("b b c", ["b c c"], (0, 2 / 3)),
        ("", [], (1, 1)),
        ("Quito", [], (0, 0)),
        ("", ["Quito"], (0, 0)),
    ],
)
def test_squads_marks(guess, answers, expected):
    assert marks(guess, answers) == pytest.approx(expected)


def questions(count, random):
    """The answer is the "b c" among x, y and z. One context in four has none."""
    for _ in range(count):
        words, has_answer = (
            list(random.choice([*"xyz"], random.integers(1, 24))),
            random.random() > 0.25,
        )
        words.insert(random.integers(len(words) + 1), "b c" if has_answer else "z")
        yield {"q": "where ?", "context": " ".join(words), "gold": "b c" * has_answer}


@pytest.fixture(scope="module")
def trained(workshop, tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("answer"), np.random.default_rng(0)
    for name, count in ("train", 200), ("eval", 40):
        write_rows(folder / f"{name}.jsonl", questions(count, random))
    sizes = ("vocab_size", "hidden_size", "intermediate_size", "max_positions")
    shape = "".join(f"{size} = 32\n" for size in sizes)
    (folder / "a.toml").write_text(f"[model]\nnum_layers = 1\n{shape}")
    flags = (
        f"--task answer --config {folder}/a.toml --out {folder}/run --data {folder}/train.jsonl "
        f"--eval-data {folder}/eval.jsonl --text-column q --label-column gold --steps 250 "
        "--save-every 240 --batch-size 16 --seq-len 16 --learning-rate 5e-3 --devices 1 "
        "--precision fp32"
    )
    assert train.main(flags.split()) == 0
    return workshop.run(folder / "run")


def printed(capsys, command, run, data):
    capsys.readouterr()
    flags = ["--model", run.path, "--data", data, "--precision", "fp32", "--json"]
    assert command.main(list(map(str, flags))) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


@pytest.mark.thorough
def test_a_run_learns_and_evaluate_with_no_flags_gives_its_scores(trained, capsys):
    summary = trained.summary
    assert summary["exact_match"] > 0.9 > summary["start"]["exact_match"]
    (scores,) = printed(capsys, evaluate, trained, trained.path.parent / "eval.jsonl")
    own = {"rows": 40, "loss": summary["eval_loss"]} | {
        x: summary[x] for x in ("exact_match", "f1")
    }
    assert scores == pytest.approx(own, abs=1e-4)


def test_predict_counts_the_characters_of_a_long_context_as_the_file_has_it(
    trained, tmp_path, capsys
):
    context = "x\r\n  y\u0301 " * 20 + "B\r\nc\u0301 z"
    (tmp_path / "a.csv").write_bytes(
        f'question,context\r\nwhere ?,"{context}"\r\nwhere ?,x y'.encode()
    )
    found, none = printed(capsys, predict, trained, tmp_path / "a.csv")
    assert found["answer"] == context[found["start"] : found["end"]] == "B\r\nc\u0301"
    assert (none["answer"], none["start"], none["end"]) == ("", 0, 0)


def test_a_killed_run_resumes_bit_for_bit(workshop, trained, tmp_path):
    killed = workshop.run(shutil.copytree(trained.path, tmp_path / "run"))
    for folder in "checkpoints/step_250", "model":
        shutil.rmtree(killed.path / folder)
    assert train.main(["--resume", "--out", str(killed.path)]) == 0
    np.testing.assert_equal(killed.weights, trained.weights)
    assert read(killed.path / "model/config.json") == read(trained.path / "model/config.json")


@pytest.mark.thorough
def test_four_devices_in_fp16_score_as_evaluate_does(trained, tmp_path):
    data = trained.path.parent / "eval.jsonl"
    flags = (
        f"--task answer --init-from {trained.path} --data {data} --eval-data {data} --steps 4 "
        f"--devices 4 --batch-size 16 --keep-best --precision true_fp16 --out {tmp_path}"
    )
    assert train.main(flags.split()) == 0
    summary, scores = (
        read(tmp_path / "summary.json"),
        load_pretrained(tmp_path, "true_fp16").evaluate(data),
    )
    assert summary["start"]["f1"] == trained.summary["f1"]
    assert (scores["f1"], scores["loss"]) == pytest.approx(
        (summary["f1"], summary["eval_loss"]), abs=2e-3
    )
