import json
import tracemalloc

import numpy as np
import pyarrow.parquet
import pytest
from fp16gemm.models.data.list_cells import list_in_cell
from fp16gemm.models.data.table import ReadOptions, Table
from fp16gemm.models.errors import InputError

ROWS = [("a cat", "animal"), ("red, sweet", "plant")]
CSV = 'text,label\na cat,animal\n"red, sweet",plant\n'
JSONL = '{"text": "a cat", "label": "animal"}\n{"text": "red, sweet", "label": "plant"}\n'


def read(tmp_path, name, content, columns=("text", "label"), **options):
    (tmp_path / name).write_text(content, "utf-8")
    table = Table(tmp_path / name, ReadOptions(**options))
    return [row.values for row in table.complete_rows(columns)]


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
        ("wrapped.csv", 'text,label,"a\nnote"\na cat,animal,\n"red, sweet",plant,x\n'),
        ("wrapped.tsv", 'text\t"a\nnote"\tlabel\na cat\t\tanimal\n"red, sweet"\tx\tplant\n'),
        ("fenced.csv", f"```csv\n{CSV}```\n"),
        ("a.md", "| text | label |\n|:--|--:|\n| a cat | animal |\n| red, sweet | plant |\n"),
        ("bare.md", "# Title\n\ntext | label\n--- | ---\na cat | animal\nred, sweet | plant"),
        ("r.txt", '"text" "label"\n"1" "a cat" "animal"\n"2" "red, sweet" "plant"\n'),
        ("r_no_row_names.txt", '"text" "label"\n"a cat" "animal"\n"red, sweet" "plant"\n'),
        ("r.csv", '"text","label"\n"x","a cat","animal"\n"y","red, sweet","plant"\n'),
        ("r.tsv", '"text"\t"label"\n"1"\t"a cat"\t"animal"\n"2"\t"red, sweet"\t"plant"\n'),
        ("r_bare.tsv", "text\tlabel\n7\ta cat\tanimal\n3\tred, sweet\tplant\n"),
        ("clean.jsonl", JSONL),
        ("keys.jsonl", JSONL.replace('"text"', '"id": 1, "Text"').replace("\n", "\n\n")),
        ("array.json", "[\n" + JSONL.replace("\n", ",\n", 1) + "]"),
        ("misnamed.txt", JSONL),
    ],
)
def test_variants_give_the_clean_rows(tmp_path, name, content):
    assert read(tmp_path, name, content) == ROWS


def glue_rows(count, opens, closes):
    rows = [(f"sentence {i}", str(i % 2)) for i in range(count)]
    rows[opens], rows[closes] = ('"Well, he said', "0"), ('a screen of 15"', "1")
    return rows


def joined(rows, separator="\t"):
    return "\n".join(map(separator.join, [("text", "label"), *rows]))


@pytest.mark.parametrize("end", ["", "\n", "\t", "\t\n\n"])
def test_stray_quotes_in_a_tsv_swallow_no_rows(tmp_path, caplog, end):
    rows = glue_rows(1000, 9, 899)
    assert read(tmp_path, "a.tsv", joined(rows) + end) == rows
    assert "line 11, are read as part of the text" in caplog.text


@pytest.mark.parametrize(("count", "separator"), [(2, "\t"), (100, ","), (100, ";")])
def test_where_two_readings_are_likely_the_user_chooses(tmp_path, count, separator):
    rows = [(text.replace(",", ""), label) for text, label in glue_rows(count, 0, -1)]
    content = joined(rows, separator)
    with pytest.raises(InputError, match=f"lines 2 to {count + 1}: .* --quoting none"):
        read(tmp_path, "a.csv", content)
    assert read(tmp_path, "a.csv", content, quoting="none") == rows
    assert len(read(tmp_path, "a.csv", content, quoting="csv")) == 1


@pytest.mark.parametrize("short", [3, 50, 95])
@pytest.mark.parametrize("closes", ['15"', 'a "b" c', "nothing"])
def test_the_short_row_of_a_glue_file_is_the_one_named(tmp_path, short, closes):
    rows = glue_rows(100, 9, 89)
    rows[89], rows[short] = (closes, "1"), ("no label",)
    with pytest.raises(InputError, match=rf"line {short + 2}: 1 field\(s\)"):
        read(tmp_path, "a.tsv", joined(rows))


def test_a_one_column_tsv_from_pandas_keeps_its_line_breaks(tmp_path):
    rows = read(tmp_path, "a.tsv", 'text\n"one\ntwo"\nthree\n', ["text"])
    assert rows == [("one\ntwo",), ("three",)]


@pytest.mark.parametrize("header", ["", "source\tlabel\tnote\ttext\n"])
def test_columns_names_those_of_a_file_without_a_header(tmp_path, header):
    content = header + "gj04\tanimal\t\ta cat\ngj04\tplant\t*\tred, sweet\n"
    assert read(tmp_path, "cola.tsv", content, header=("", "label", "", "text")) == ROWS


def test_one_tab_does_not_make_a_csv_without_a_header_a_tsv(tmp_path):
    rows = read(tmp_path, "a.csv", "a\tcat,0\na dog,1\n", header=("text", "label"))
    assert rows == [("a\tcat", "0"), ("a dog", "1")]


@pytest.mark.parametrize("orient", [None, "index", "split", "table"])
def test_pandas_other_json_layouts_get_the_one_that_works(tmp_path, orient):
    frame = pytest.importorskip("pandas").DataFrame(ROWS, columns=["text", "label"])
    with pytest.raises(InputError, match='orient="records"'):
        read(tmp_path, "a.json", frame.to_json(orient=orient))
    assert read(tmp_path, "a.json", frame.to_json(orient="records")) == ROWS


@pytest.mark.parametrize("items", [[8, 20, -1], ["it's", '"', "a, b", "\\", "naïve"] * 9])
def test_a_list_in_a_cell_as_json_python_and_numpy_write_it(items):
    for cell in json.dumps(items), str(items), str(np.array(items, object)), str(np.array(items)):
        assert list_in_cell(cell, "line 2") == tuple(map(str, items))
    with pytest.raises(InputError, match="is not a list"):  # NumPy leaves out its middle
        list_in_cell(str(np.array(items * 400)), "line 2")


def test_a_text_that_spills_into_unnamed_columns_is_joined_up(tmp_path, caplog):
    content = "v1,v2,,,\nanimal,a cat,,,\nplant,red,sweet,,\n"
    rows = read(tmp_path, "spam.csv", content, ["v2", "v1"])
    assert rows == [("a cat", "animal"), ("red,sweet", "plant")]
    assert "1 text(s) run on into unnamed columns" in caplog.text


def test_lines_that_are_no_rows_are_counted(tmp_path, caplog):
    assert read(tmp_path, "a.csv", f"A title\n\n{CSV}{CSV}") == ROWS * 2
    assert "passed over 2 line(s)" in caplog.text


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'text\n e\u0301 \n\n""\ntext\n\n\n'),
        ("a.csv", "id,text\n1, e\u0301 \n2,\n\n,\n4,text\n"),
        ("a.json", '[{"text": " e\u0301 "}, {"text": null}, {"text": ""}, {"text": "text"}]'),
    ],
)
def test_rows_leaves_none_out_and_can_leave_text_as_it_is(tmp_path, name, content):
    (tmp_path / name).write_text(content, "utf-8")
    table = Table(tmp_path / name)
    assert [row.values[0] for row in table.rows(["text"])] == ["\xe9", "", "", "text"]
    first = next(table.rows(["text"], verbatim=True))
    assert first.values == (" e\u0301 ",) == (first.cells[first.names.index("text")],)


def test_a_list_is_a_value_where_one_is_expected(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a", "tags": [1, "b"]}\n{"text": "b", "tags": []}')
    rows = Table(tmp_path / "a.jsonl").complete_rows(["text", "tags"], lists=["tags"])
    assert [row.values for row in rows] == [("a", ("1", "b")), ("b", ())]


@pytest.mark.parametrize("separator", [",", "\t"])
@pytest.mark.parametrize("piece", ["word ", "ab\t", 'a ""b""\n'])
def test_a_huge_quoted_field_takes_a_few_times_its_size(tmp_path, separator, piece):
    content = f'text{separator}label\n"{piece * 2**16}"{separator}0\n'
    read(tmp_path, "first.csv", "text,label\na,0\n")  # The first read imports libraries.
    tracemalloc.start()
    try:
        ((text, _),) = read(tmp_path, "a.csv", content)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert text == (piece * 2**16).replace('""', '"').strip()
    assert peak < 20 * len(content)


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
        ("a.jsonl", '{"text": ' + "[" * 100_000, "line 1: .* nests too deeply"),
        ("a.jsonl", '{"text": "a", "label": ' + "1" * 5000 + "}", "a number is too long"),
        ("a.csv", "text,label,,\nred, sweet,plant,\n", r"line 2: 4 field\(s\)"),
        ("a.tsv", "a cat\t0\na dog\t1\n", "no column 'text'.*--columns"),
        ("a.csv", "text,label\n1,a cat,0\n2,a dog,1\n", "line 2: .* the header needs a name"),
        ("a.jsonl", '{"text": "\\ud83d", "label": 1}\n', "surrogate"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_tables_are_refused_by_cause(tmp_path, name, content, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, name, content)


@pytest.mark.parametrize("columns", [("text", "label"), ("text",)])
def test_stray_quotes_swallow_no_rows_whose_last_field_is_empty(tmp_path, caplog, columns):
    texts = ["a", '"start', *["row"] * 20, '15"', "b"]
    content = "text\tlabel\tnote\n" + "".join(f"{text}\t1\t\n" for text in texts)
    assert [row[0] for row in read(tmp_path, "t.tsv", content, columns)] == texts
    assert "read as part of the text" in caplog.text


def test_a_long_quoted_text_whose_lines_are_mostly_rows_gets_a_warning(tmp_path, caplog):
    between = "ok,1\nok,0\nok, fine,1\n" * 10
    read(tmp_path, "t.csv", f'text,label\n"Best ever,1\n{between}screen 15",0\nc,1\n')
    assert "lines 2 to 33 are read as one quoted text" in caplog.text


def test_later_doubtful_quoted_texts_share_one_warning(tmp_path, caplog):
    rows = read(tmp_path, "t.csv", "text\n" + '"a\nb\nc"\nd\n' * 3, ["text"])
    assert [row[0] for row in rows] == ["a\nb\nc", "d"] * 3
    first, rest = caplog.messages
    assert "lines 2 to 4 are read as one quoted text" in first and "2 more such" in rest


@pytest.mark.parametrize(
    "content", ["ein Satz;3,5\nnoch einer;4,0\n", "good, film|1\nbad, film|0\n", "a\tb,1\nc\td,0\n"]
)
def test_two_separators_that_fit_a_file_without_a_header_are_named(tmp_path, content):
    with pytest.raises(InputError, match=r"both ',' and '.+' cut its lines.*add a header"):
        read(tmp_path, "t.csv", content, header=("text", "label"))


def test_a_tsv_without_a_header_may_have_a_comma_in_each_text(tmp_path):
    rows = read(tmp_path, "t.tsv", "a, b\t1\nc, d\t0\n", header=("text", "label"))
    assert rows == [("a, b", "1"), ("c, d", "0")]


def test_a_header_that_columns_makes_a_row_gets_a_warning(tmp_path, caplog):
    read(tmp_path, "t.csv", "review,label\ngood,pos\n", header=("text", "label"))
    assert "line 1 looks like a header" in caplog.text


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.md", '|text|label|\n|-|-|\n|"a" \\| b|0|\n'),
        ("a.txt", '"text" "label"\n"1" "\\"a\\" | b" 0\n'),
        ("a.tsv", '"text"\t"label"\n"1"\t"\\"a\\" | b"\t0\n'),
    ],
)
def test_the_escapes_of_markdown_and_of_r(tmp_path, caplog, name, content):
    assert read(tmp_path, name, content) == [('"a" | b', "0")]
    assert not caplog.text


def test_only_json_is_read_to_its_end_for_its_columns_names(tmp_path):
    (tmp_path / "a.csv").write_text(CSV + "a row,that does,not fit\n")
    assert Table(tmp_path / "a.csv").column_names(["label"]) == {"text", "label"}
    (tmp_path / "a.txt").write_text(JSONL + '{"text": "a", "score": 1}\n')
    assert Table(tmp_path / "a.txt").column_names(["text"]) == {"text", "label", "score"}


def test_each_shard_adds_its_columns_names(tmp_path):
    for name in "label", "score":
        shard = pyarrow.table({"text": ["a"], name: [1]})
        pyarrow.parquet.write_table(shard, tmp_path / f"{name}.parquet")
    assert Table(tmp_path).column_names(["text"]) == {"text", "label", "score"}
