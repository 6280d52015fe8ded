import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fp16gemm.models.data.corpus import Corpus
from fp16gemm.models.data.table import Table
from fp16gemm.models.errors import InputError
from fp16gemm.models.tasks import TASKS
from fp16gemm.models.tasks.task import DataOptions

CLASSES = {"names": ["world", "sports", "business"], "_type": "ClassLabel"}


def write(path, columns, label=CLASSES, kind="parquet"):
    """A file with the record of its features that the `datasets` library writes."""
    record = {"huggingface": json.dumps({"info": {"features": {"label": label}}})}
    table = pa.table(columns, metadata=record if label else None)
    path.parent.mkdir(parents=True, exist_ok=True)
    if kind == "parquet":
        pq.write_table(table, path, row_group_size=1500)
    else:
        with getattr(pa.ipc, f"new_{kind}")(path, table.schema) as writer:
            writer.write_table(table, max_chunksize=1500)
    return path


def values(path, **options):
    return [row.values for row in Table(path).rows(["text", "label"], **options)]


@pytest.mark.parametrize("name", ["a.arrow", "no_extension"])
@pytest.mark.parametrize("kind", ["parquet", "file", "stream"])
def test_each_format_gives_every_row_in_order(tmp_path, name, kind):
    columns = {"id": range(4000), "label": [1, 0] * 2000, "Text": [f"t{i}" for i in range(4000)]}
    path = write(tmp_path / name, columns, kind=kind)
    expected = list(zip(columns["Text"], ["sports", "world"] * 2000, strict=True))
    assert values(path) == expected
    assert [row.values for row in Table(path).complete_rows(["text", "label"])] == expected
    first = next(Table(path).rows(["text"]))
    assert (first.names, first.cells) == (["id", "label", "Text"], [0, 1, "t0"])


def test_stored_classes_keep_their_numbers_and_hidden_labels_are_counted(tmp_path, caplog):
    path = write(tmp_path / "a.parquet", {"text": ["a", "b", "c", None], "label": [2, 0, -1, 0]})
    texts = TASKS["classify"].read(DataOptions(data=str(path)))
    assert (texts.labels, texts.targets().tolist()) == (("world", "sports", "business"), [2, 0])
    assert "left out 2 row(s) with an empty value (the first: row 3, 'label')" in caplog.text


@pytest.mark.parametrize("feature", [[CLASSES], {"feature": CLASSES, "_type": "List"}])
def test_lists_of_classes_are_named(tmp_path, feature):
    path = write(tmp_path / "a.parquet", {"text": ["a", "b"], "label": [[2, 0], []]}, feature)
    assert values(path, lists=["label"]) == [("a", ("business", "world")), ("b", ())]


def test_a_file_from_pandas(tmp_path):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"text": [" a ", None], "label": pandas.Categorical(["x", "y"])})
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_feather(tmp_path / "a.feather")
    assert values(tmp_path / "a.parquet") == [("a", "x"), ("", "y")]
    assert values(tmp_path / "a.feather") == [("a", "x"), ("", "y")]


def test_a_folder_of_shards_is_one_table_and_one_corpus(tmp_path):
    for number in (1, 0):
        columns = {"text": [f"t{number}"], "label": [number]}
        write(tmp_path / f"data-0000{number}-of-00002.arrow", columns, kind="stream")
    (tmp_path / "state.json").write_text('{\n"_split": "train"}')
    assert [piece.text for piece in Corpus([str(tmp_path)], "text").pieces()] == ["t0", "t1"]
    write(tmp_path / "cache-1f.arrow", columns, kind="stream")
    assert values(tmp_path) == [("t0", "world"), ("t1", "sports")]


@pytest.mark.parametrize("layout", ["data/{}-00000-of-00001.parquet", "{}/0000.parquet"])
def test_splits_are_never_mixed_and_the_advice_works(tmp_path, layout):
    for split in ("train", "test"):
        write(tmp_path / layout.format(split), {"text": [split], "label": [0]})
    with pytest.raises(InputError, match=r"several splits \(test, train\)") as refusal:
        Table(tmp_path)
    assert values(str(refusal.value).split("'")[1]) == [("train", "world")]


def test_bad_files_are_refused_by_cause(tmp_path):
    path = tmp_path / "a.parquet"
    with pytest.raises(InputError, match="has no Parquet or Arrow files"):
        values(tmp_path)
    with pytest.raises(InputError, match="no column 'text' among 'sentence'"):
        values(write(path, {"sentence": ["a"], "label": [0]}))
    with pytest.raises(InputError, match="row 2: class 3 is past the 3"):
        values(write(path, {"text": ["a", "b"], "label": [0, 3]}))
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match="cannot be read as Parquet"):
        values(path)
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(InputError, match="git lfs pull"):
        values(path)
