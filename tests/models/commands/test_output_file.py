"""`predict --output`: what is written stays what it was, and nothing else is touched."""

import csv
import datetime
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow.parquet
import pytest
from fp16gemm.models.commands.output_file import OutputFile, numbered
from fp16gemm.models.data.table import Row
from fp16gemm.models.errors import InputError

LINE = '{"label": "+"}\n'
posix = pytest.mark.skipif(os.name != "posix", reason="needs links, pipes and signals")


def write(path, rows=(["a"],), names=("text",), overwrite=True, data=Path("absent.csv")):
    answers = ((Row("", (), names, cells), {"label": "+"}) for cells in rows)
    OutputFile(path, data, overwrite).write(answers, numbered(tuple(names)), ["label"])
    return path


def test_only_what_a_spreadsheet_would_run_is_guarded(tmp_path, caplog):
    kept = [
        "-5%",
        "-1,234.50",
        "+44",
        "-",
        "+",
        "--",
        "=",
        "-1e-5",
        "-$5",
        "-5 €",
        "+44 20 79",
        "a=b",
    ]
    run = ["=1+1", " =A1", "\t=A1", "+SUM(A1)", "-2+3", "@SUM(1)", "-1+cmd|' /C x'!A0", "＝A1"]
    with write(tmp_path / "a.csv", [[cell] for cell in kept + run]).open(encoding="utf-8") as file:
        _, *written = csv.reader(file)
    assert written == [[cell, "+", ""] for cell in kept + [f"'{cell}" for cell in run]]
    assert f"before {len(run)} cell(s)" in caplog.text


def test_json_is_one_array(tmp_path):
    assert json.loads(write(tmp_path / "a.json", ["a", "b"]).read_text()) == [{"label": "+"}] * 2


def test_parquet_keeps_every_cell(tmp_path):
    day, count = datetime.date(2024, 1, 2), 2000  # more than are held at once
    columns = {
        "text": ["=A1"] * count + ["007"],
        "late": [None] * count + [day],
        "number": [1] * count + [2.5],
        "lists": [[]] * count + [[{"start": 1}]],
        "mixed": [1] * count + ["x"],
        "long": [2**60 + 1] * count + [0.5],
        "empty": [{}] * (count + 1),
    }
    path = write(tmp_path / "a.parquet", zip(*columns.values(), strict=True), list(columns))
    as_text = {name: list(map(str, columns[name])) for name in ("mixed", "long", "empty")}
    added = {"label": ["+"] * (count + 1), "error": [None] * (count + 1)}
    assert pyarrow.parquet.read_table(path).to_pydict() == columns | as_text | added


@posix
@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_replaced_file_keeps_its_mode_and_its_link(tmp_path, mode):
    (tmp_path / "real").write_text("old")
    (tmp_path / "real").chmod(mode)
    (tmp_path / "a.jsonl").symlink_to("real")
    assert write(tmp_path / "a.jsonl").is_symlink()
    assert (tmp_path / "real").read_text() == LINE
    assert (tmp_path / "real").stat().st_mode & 0o777 == mode


@posix
def test_another_hard_link_keeps_the_old_content(tmp_path):
    (tmp_path / "backup").write_text("old")
    (tmp_path / "a.jsonl").hardlink_to(tmp_path / "backup")
    assert write(tmp_path / "a.jsonl").read_text() == LINE
    assert (tmp_path / "backup").read_text() == "old"


@posix
def test_a_named_pipe_is_written_and_stays_one(tmp_path):
    os.mkfifo(pipe := tmp_path / "a.jsonl")
    with ThreadPoolExecutor() as pool:
        received = pool.submit(pipe.read_text)
        assert write(pipe, overwrite=False).is_fifo()
        assert received.result() == LINE


def test_a_file_that_appears_meanwhile_is_kept(tmp_path):
    def rows():
        (tmp_path / "a.csv").write_text("another program's")
        yield ["a"]

    with pytest.raises(InputError, match="--overwrite"):
        write(tmp_path / "a.csv", rows(), overwrite=False)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["another program's"]


@pytest.mark.parametrize("data", ["", "*.parquet"])
@pytest.mark.parametrize(("name", "cause"), [("a", "is the --data file"), ("b", "become a shard")])
def test_the_inputs_shards_stay_as_they_are(tmp_path, data, name, cause):
    write(tmp_path / "a.parquet")
    with pytest.raises(InputError, match=cause):
        write(tmp_path / f"{name}.parquet", data=tmp_path / data)


def test_the_longest_name_can_be_written(tmp_path):
    assert write(tmp_path / f"{'a' * 249}.jsonl").read_text() == LINE


def test_no_row_has_a_name_on_the_disk_before_the_last(tmp_path):
    def rows():
        yield from [["a" * 100]] * 1000
        assert not any(tmp_path.iterdir())  # so even SIGKILL leaves nothing

    assert len(write(tmp_path / "a.csv", rows()).read_text().splitlines()) == 1001


@posix
@pytest.mark.parametrize(("name", "kind"), [("SIGTERM", "new_file"), ("SIGHUP", "new_folder")])
@pytest.mark.thorough
def test_a_signal_during_the_last_copy_leaves_nothing(tmp_path, name, kind):
    program = f"""
import pathlib, signal
from fp16gemm.models import storage
signal.signal(signal.{name}, signal.SIG_DFL)
with storage.{kind}(pathlib.Path({str(tmp_path / "a")!r})):
    signal.raise_signal(signal.{name})
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[3])
    assert done.returncode == -getattr(signal, name)
    assert not any(tmp_path.iterdir())
