import pytest
from fp16gemm.models.errors import InputError
from fp16gemm.models.tasks import TASKS
from fp16gemm.models.tasks.task import DataOptions


def read(tmp_path, labels, ignore=(), task="classify"):
    rows = "".join(f'text {i},"{label}"\n' for i, label in enumerate(labels))
    (tmp_path / "a.csv").write_text("text,label\n" + rows, "utf-8")
    return TASKS[task].read(DataOptions(data=str(tmp_path / "a.csv"), ignore_label=ignore))


@pytest.mark.parametrize(
    ("classes", "slip"),
    [
        *((["ham", "spam"], slip) for slip in ["-", "NA", "null"]),
        *((["0", "1"], slip) for slip in ["-1", "-100", "None", "-"]),
    ],
)
def test_a_label_that_may_mean_none_is_named_and_can_be_left_out(tmp_path, caplog, classes, slip):
    labels = [*classes * 2, slip, slip, slip]
    assert len(read(tmp_path, labels).labels) == 3
    assert f"the label {slip!r} of 3 row(s)" in caplog.text and "--ignore-label" in caplog.text

    texts = read(tmp_path, labels, ignore=[slip])
    assert (texts.labels, texts.targets().tolist()) == (tuple(classes), [0, 1, 0, 1])
    assert [piece.text for piece in texts.pieces()] == [f"text {i}" for i in range(4)]
    assert f"3 labelled {slip!r}" in caplog.text


@pytest.mark.parametrize(
    "classes", [["Mild", "None", "Severe"], ["-1", "1"], ["+", "-"], ["-2", "-1", "0", "1", "2"]]
)
def test_real_classes_get_no_warning(tmp_path, caplog, classes):
    assert read(tmp_path, classes * 2).labels == tuple(classes)
    assert not caplog.text


def test_spellings_of_one_number_are_one_class(tmp_path):
    texts = read(tmp_path, ["1", "1.000", "01", "+1", "1,0", "1.0e+00", "0", "-0.0", "007", "007"])
    assert texts.labels == ("0", "1", "007")
    assert texts.targets().tolist() == [1] * 6 + [0, 0, 2, 2]


def test_merged_fractions_are_announced(tmp_path, caplog):
    assert read(tmp_path, ["1.1", "1.10", "2", "2"]).labels == ("1.1", "2")
    assert "'1.1' and '1.10' are read as one" in caplog.text


@pytest.mark.parametrize(
    "scores", [[f"{i / 5:.1f}" for i in range(26)] * 2, [str(i * i) for i in range(30)]]
)
def test_scores_get_a_pointer_to_regression(tmp_path, caplog, scores):
    read(tmp_path, scores)
    assert "--task regress" in caplog.text


def test_ignoring_every_row_is_refused(tmp_path):
    with pytest.raises(InputError, match="--ignore-label leaves no rows"):
        read(tmp_path, ["a", "b"], ignore=["a", "b"])


@pytest.mark.parametrize("classes", [["ham", "spam"], ["0", "1"], ["2024-01-01", "2024-02-01"]])
@pytest.mark.parametrize("slip", ["NaT", "NaN", "<NA>", "#N/A", "#DIV/0!", "\\N"])
def test_a_programs_word_for_a_missing_value_is_no_class(tmp_path, classes, slip):
    with pytest.raises(InputError, match=r"line 4: .* looks like a missing value.*--ignore-label"):
        read(tmp_path, [*classes, slip])
    assert read(tmp_path, [*classes, slip], ignore=[slip]).labels == tuple(classes)


@pytest.mark.parametrize(
    "cells",
    [
        ["[1, 0, 1, 0]", "[0, 1, 0, 0]", "[0, 0, 0, 0]"],
        ["[1. 0. 1. 0.]", "[0. 1. 0. 0.]", "[]"],
        ["[True, False, True, False]", "[False, True, False, False]", ""],
        ["1,0,1,0", "0 1 0 0", "0|0|0|0"],
    ],
)
def test_a_0_or_1_for_each_class(tmp_path, cells):
    files = read(tmp_path, cells, task="multilabel")
    assert files.labels == ("0", "1", "2", "3")
    assert files.row_labels == [("0", "2"), ("1",), ()]


def test_lists_of_the_classes_0_and_1_are_no_flags(tmp_path):
    assert read(tmp_path, ["[0, 1]", "[1]"], task="multilabel").row_labels == [("0", "1"), ("1",)]
    with pytest.raises(InputError, match=r"line 2: .* for each of 3 classes, and another row's"):
        read(tmp_path, ["[1, 0, 1]", "[0, 1]"], task="multilabel")
