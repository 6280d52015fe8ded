import pytest
from fp16gemm.models.data.table import read_rows
from fp16gemm.models.data.textfile import TextFile
from fp16gemm.models.errors import InputError

ROWS = [("a cat", "animal"), ("red, sweet", "plant")]
CSV = 'text,label\na cat,animal\n"red, sweet",plant\n'
JSONL = '{"text": "a cat", "label": "animal"}\n{"text": "red, sweet", "label": "plant"}\n'


def read(tmp_path, name, content):
    (tmp_path / name).write_text(content, "utf-8")
    return [row.values for row in read_rows(TextFile(tmp_path / name), ["text", "label"])]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.csv", CSV),
        ("capitals.CSV", CSV.replace("text,label", " Text , LABEL ")),
        ("semicolons.csv", "text;label\na cat;animal\nred, sweet;plant\n"),
        ("excel_hint.csv", "sep=;\ntext;label\na cat;animal\nred, sweet;plant\n"),
        ("tabs.tsv", "label\ttext\nanimal\ta cat\nplant\tred, sweet\n"),
        ("quoted.tsv", '"text"\t"label"\n"a cat"\t"animal"\n"red, sweet"\t"plant"\n'),
        ("title.csv", f"Garden survey, 2024\nSource,text\n\n{CSV}"),
        ("blank_rows.csv", CSV.replace("\n", "\n  \n") + ",\n,\n"),
        ("spaces.csv", 'text, label\na cat, animal \n "red, sweet", plant'),
        ("trailing_separator.csv", CSV.replace("\n", ",\n")),
        ("index_column.csv", ',text,label\n0,a cat,animal\n1,"red, sweet",plant\n'),
        ("joined.csv", 'text,label\na cat,animal\n\ufefftext,label\n"red, sweet",plant\n'),
        ("fenced.csv", f"```csv\n{CSV}```\n"),
        ("clean.jsonl", JSONL),
        ("keys.jsonl", JSONL.replace('"text"', '"id": 1, "Text"').replace("\n", "\n\n")),
        ("array.json", "[\n" + JSONL.replace("\n", ",\n", 1) + "]"),
        ("misnamed.txt", JSONL),
    ],
)
def test_variants_give_the_clean_rows(tmp_path, name, content):
    assert read(tmp_path, name, content) == ROWS


def test_a_quote_in_a_tsv_does_not_swallow_the_next_rows(tmp_path):
    rows = read(tmp_path, "a.tsv", 'text\tlabel\n"Well\t0\nthen"\t1\n')
    assert rows == [('"Well', "0"), ('then"', "1")]


@pytest.mark.parametrize(("name", "separator"), [("a.csv", ","), ("a.tsv", "\t")])
def test_a_quoted_text_may_span_lines(tmp_path, name, separator):
    content = 'text,label\n"one\n\n""two""",0\n'.replace(",", separator)
    assert read(tmp_path, name, content) == [('one\n\n"two"', "0")]


def test_rows_with_an_empty_value_are_counted(tmp_path, caplog):
    assert read(tmp_path, "a.csv", CSV + "no label,\n,plant\n") == ROWS
    assert "left out 2 row(s) with an empty value (the first: line 4, 'label')" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "", "is empty"),
        ("a.csv", "text,label\n", "no rows"),
        ("a.csv", "sentence,label\na,b\n", "no column 'text' among 'sentence', 'label'"),
        ("a.csv", "text,text,label\na,b,c\n", "2 columns are named 'text'"),
        ("a.csv", CSV + "red, sweet,plant\n", r"line 4: 3 field\(s\) where the header has 2"),
        ("a.csv", CSV + '"never closed,plant\nb,c\n', "line 4: unbalanced quotes"),
        ("a.jsonl", JSONL + '{"text": "a",}\n', "line 3: not valid JSON"),
        ("a.jsonl", JSONL + '{"text": "a"}\n', "line 3: no column 'label'"),
        ("a.jsonl", '{"text": "a", "label": [1, 2]}\n', "'label' is a list"),
        ("a.jsonl", '{"text": "\\ud83d", "label": 1}\n', "surrogate"),
    ],
)
def test_bad_tables_are_refused_by_cause(tmp_path, name, content, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, name, content)
