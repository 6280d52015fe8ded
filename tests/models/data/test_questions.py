import json

import pytest
from fp16gemm.models.data.questions import read_questions
from fp16gemm.models.data.table import ReadOptions
from fp16gemm.models.errors import InputError

CONTEXT = " Ana's\r\nQuito, not old Quito."
ROWS = [
    {"question": "Where?", "answers": {"text": ["Quito", "old Quito"], "answer_start": [23, 19]}},
    {"question": "Why?", "answers": {"text": [], "answer_start": []}},
]
EXPECTED = [("Where?", CONTEXT, ("Quito", "old Quito"), (23, 28)), ("Why?", CONTEXT, (), None)]


def read(path):
    questions = read_questions(str(path), ReadOptions(), ["question", "context", "answers"])
    return [question[1:] for question in questions]


def read_rows(tmp_path, *rows):
    usual = {"question": "Where?", "context": CONTEXT}
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps(usual | row) for row in rows))
    return read(tmp_path / "a.jsonl")


@pytest.mark.parametrize("indent", [None, 2])
def test_squads_json(tmp_path, caplog, indent):
    answers = [{"text": "Quito", "answer_start": 23}, {"text": " old Quito", "answer_start": 18}]
    questions = [
        {"id": "a", "question": " Where?", "answers": answers},
        {"id": "b", "question": "Why?", "is_impossible": True, "plausible_answers": answers},
    ]
    squad = {"data": [{"title": "A", "paragraphs": [{"context": CONTEXT, "qas": questions}]}]}
    (tmp_path / "a.json").write_text(json.dumps({"version": "v2.0"} | squad, indent=indent))
    assert read(tmp_path / "a.json") == EXPECTED
    assert not caplog.text


@pytest.mark.parametrize("after", ['"v1.1",', '"data": [', '"data": [{'])
def test_squads_json_whose_first_line_holds_more_than_a_brace(tmp_path, after):
    squad = json.dumps({"version": "v1.1", "data": [row | {"context": CONTEXT} for row in ROWS]})
    (tmp_path / "a.json").write_text(squad.replace(after, f"{after}\n"))
    assert read(tmp_path / "a.json") == EXPECTED


def test_squads_table_in_each_format(tmp_path, caplog):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(ROWS).assign(context=CONTEXT)
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    frame.to_json(tmp_path / "a.json", orient="records", indent=1)
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_csv(tmp_path / "a.csv")
    pandas.read_parquet(tmp_path / "a.parquet").to_csv(tmp_path / "arrays.tsv", sep="\t")
    frame.assign(answers=frame.answers.map(json.dumps)).to_csv(tmp_path / "json.csv")
    for path in tmp_path.iterdir():
        assert read(path) == EXPECTED, path.name
    assert not caplog.text


@pytest.mark.parametrize(
    ("row", "span"),
    [
        ({"answer": "Quito"}, (8, 13)),
        ({"answer": "Quito", "answer_start": "23.0"}, (23, 28)),
        ({"answers": "['Lima', 'old']"}, (19, 22)),
        ({"answers": " ['old'] "}, (19, 22)),
        ({"answers": "[] or {}", "context": "Use [] or {}."}, (4, 12)),
        ({"answers": 4, "context": "14 or 4"}, (6, 7)),
        ({"answers": None}, None),
        ({"answers": "Quito", "is_impossible": 1.0}, None),
    ],
)
def test_an_answer_may_be_just_its_text(tmp_path, row, span):
    assert read_rows(tmp_path, row)[0][-1] == span


def test_a_flattened_table_keeps_its_offsets(tmp_path):
    (path := tmp_path / "a.csv").write_text(
        "q,c,answers.text,answers.answer_start\nw,a a,['a'],[2]"
    )
    (question,) = read_questions(str(path), ReadOptions(), ["q", "c", "answers.text"])
    assert question.span == (2, 3)


def test_each_doubtful_row_is_counted_with_its_line(tmp_path, caplog):
    rows = [
        {"answers": {"text": ["Quito"], "answer_start": [20]}},
        {"answers": "Lima"},
        {"answers": "Quito", "question": " "},
    ]
    assert [question[-1] for question in read_rows(tmp_path, *rows)] == [(23, 28)]
    for message, (cause, line) in zip(
        caplog.messages, [("empty", 3), ("not in the context", 2), ("answer_start", 1)], strict=True
    ):
        assert cause in message and f"line {line})" in message


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"answers": {"text": ["Quito"], "answer_start": [8, 23]}}, "line 1: the answers must be"),
        ({"answers": "{'text': open('a')}"}, "line 1: the answers must be"),
        ({"answers": "Lima"}, "holds no question with its answer"),
        ({"label": "Quito"}, "no column 'answers'"),
        ({"data": [{"paragraphs": [{"qas": [{}]}]}]}, "article 1: in SQuAD's JSON"),
    ],
)
def test_bad_rows_are_refused_by_cause(tmp_path, row, cause):
    with pytest.raises(InputError, match=cause):
        read_rows(tmp_path, row)
