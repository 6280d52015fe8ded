import pytest
from fp16gemm.models.data.head_labels import HeadLabels
from fp16gemm.models.data.token_cache import tokenize
from fp16gemm.models.data.tokenizer import Tokenizer
from fp16gemm.models.data.vocabulary import SPECIAL_TOKENS
from fp16gemm.models.errors import InputError
from fp16gemm.models.tasks import TASKS
from fp16gemm.models.tasks.task import DataOptions

TOKENIZER = Tokenizer.from_vocabulary([*SPECIAL_TOKENS, "a", "b"])
PAD, _, CLS, SEP, _, A, B = range(7)


def make_task(tmp_path, train, test, **options):
    header = "text,second,label\n" if "pair_column" in options else "text,label\n"
    files = {"data": tmp_path / "train.csv", "eval_data": tmp_path / "test.csv"}
    for path, rows in zip(files.values(), (train, test), strict=True):
        path.write_text(header + rows, "utf-8")
    paths = {key: str(path) for key, path in files.items()}
    source = TASKS["classify"].read(DataOptions(**paths, seq_len=8, batch_size=4, **options))
    return source.labels, source.dataset(tokenize(source, TOKENIZER, tmp_path), TOKENIZER)


def test_pairs_are_laid_out_and_cut_longest_first(tmp_path, caplog):
    test = "a,b b,x\na a a a a a,b,y\na a a a,b b b b b,y\n"
    _, task = make_task(tmp_path, "a,b,x\nb,a,y\nb,a,y\n", test, pair_column="second")
    (batch,) = task.eval_batches()
    assert batch["token_ids"][:3].tolist() == [
        [CLS, A, SEP, B, B, SEP, PAD, PAD],
        [CLS, A, A, A, A, SEP, B, SEP],
        [CLS, A, A, SEP, B, B, B, SEP],
    ]
    assert batch["token_types"][0].tolist() == [0, 0, 0, 1, 1, 1, 0, 0]
    assert batch["segment_ids"][0].tolist() == [1, 1, 1, 1, 1, 1, 0, 0]
    assert batch["labels"][:, 0].tolist() == [0, 1, 1, -1]
    assert task.facts == {"majority_accuracy": 2 / 3, "truncated": 2}
    assert "truncated 2 of 6 examples to --seq-len 8; the longest has 12 tokens" in caplog.text


def test_a_tokenizer_may_cut_from_the_left(tmp_path, monkeypatch):
    monkeypatch.setattr(TOKENIZER, "truncates_left", True)
    _, task = make_task(tmp_path, "a,x\nb,y\n", "a a b b b b b a,x\n")
    assert next(task.eval_batches())["token_ids"][0].tolist() == [CLS, B, B, B, B, B, A, SEP]


def test_numeric_labels_sort_as_numbers_whatever_their_spelling(tmp_path):
    labels, task = make_task(tmp_path, "a,10\nb,2.0\nb, 2\na,-1\n", "a,10.0\n")
    assert labels == ("-1", "2", "10")
    assert next(task.eval_batches())["labels"][0] == 2


@pytest.mark.parametrize(
    ("train", "test", "cause"),
    [
        ("a,good\nb,bad\na,Good\n", "a,good\n", "line 4: the label 'Good' is nearly 'good'"),
        ("a,good\nb,bad\n", "a,fine\n", "test.csv, line 2: the label 'fine' is not in the train"),
        ("a,0\nb,1\na,n/a\n", "a,0\n", "'n/a'.* looks like a missing value"),
        ("a,good\nb,good\n", "a,good\n", "two classes are needed"),
    ],
)
def test_doubtful_labels_are_refused(tmp_path, train, test, cause):
    with pytest.raises(InputError, match=cause):
        make_task(tmp_path, train, test)


def test_a_head_with_one_output_takes_any_spelling_of_no_and_yes():
    task, _ = TASKS["classify"].for_head(["LABEL_0"], ["0", "1"])
    labels = ["False", "TRUE", "no", "Yes", "0", "1.0"]
    assert [task.target(label, HeadLabels("01")) for label in labels] == [0, 1] * 3
    with pytest.raises(InputError, match="no label 'maybe'"):
        task.target("maybe", HeadLabels("01"))
