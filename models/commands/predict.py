"""Write a trained model's answer for each row of a file, as JSON Lines or beside the rows."""

import argparse
import csv
import functools
import itertools
import json
import logging
import operator
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TextIO

from ..data.conll import ConllFile
from ..data.table import Row, Table, plain_name
from ..data.textfile import TextFile, file_type
from ..data.words import JoinedWords
from ..errors import InputError
from ..storage import new_text_file
from ..tasks.task import DataOptions, Prediction
from .console import Parser, run_command
from .model_flags import add_model_flags, data_options, loaded_predictor

log = logging.getLogger(__name__)

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_JSON_LINES = (".jsonl", ".ndjson", ".json")
_PLAIN_TEXT = (".txt", ".text")
# A spreadsheet runs a cell that starts so as a formula, unless it is simply a number.
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)


def main(argv: list[str]) -> int:
    parser = Parser("predict", __doc__)
    parser.set_defaults(json=True)  # messages stay out of standard output
    add_model_flags(parser)
    parser.add_argument(
        "--output", metavar="FILE", help="a .jsonl, .csv or .tsv file (default: standard output)"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the --output file")
    return run_command(parser, argv, _command)


def _command(arguments: argparse.Namespace) -> int:
    options = data_options(arguments)
    output = Path(os.path.expanduser(arguments.output)) if arguments.output else None
    if output:
        _check_output(output, Path(options.data or ""), arguments.overwrite)
    rows = functools.partial(_rows, options)
    count, names = _survey(rows())  # a bad row is found before the model loads
    with loaded_predictor(arguments) as predictor:
        answers = predictor.predict(rows(), operator.attrgetter("values"), count)
        if output is None:
            return _print(answers)
        with new_text_file(output) as file:
            if (suffix := output.suffix.lower()) in _DELIMITERS:
                _write_table(file, _DELIMITERS[suffix], names, predictor.prediction_keys, answers)
            else:
                file.writelines(_json_line(record) for _, record in answers)
    log.info("wrote %s row(s) to %s", f"{count:,}", output)
    return 0


def _check_output(output: Path, data: Path, overwrite: bool) -> None:
    if output.suffix.lower() not in (*_DELIMITERS, *_JSON_LINES):
        raise InputError(f"--output {output} must end in .jsonl, .csv or .tsv")
    if output.is_dir():
        raise InputError(f"--output {output} is a folder; name a file")
    if not (output.parent.is_dir() and os.access(output.parent, os.W_OK)):
        raise InputError(f"--output {output}: {output.parent} is no folder that can be written")
    if output.exists() and data.exists() and output.samefile(data):
        raise InputError(f"--output {output} is the --data file; name another")
    if output.exists() and not overwrite:
        raise InputError(f"{output} exists; add --overwrite to replace it")


def _rows(options: DataOptions) -> Iterator[Row]:
    """A table's rows, a CoNLL file's sentences, or the lines of a .txt file that is no table."""
    path, columns, read = Path(options.data or ""), options.text_columns, options.read_options
    if file_type(path).startswith(".conll"):
        for row in ConllFile(str(path), read, options.text_column, options.label_column).rows():
            yield _only_text(row.place, JoinedWords(" ".join(row.values[0])))
    elif _is_plain_text(path, options):
        for number, line in enumerate(TextFile(path, read.encoding).lines(verbatim=True), 1):
            yield _only_text(f"line {number}", line.removesuffix("\n"))
    else:
        for row in Table(path, read).rows(columns, lists=columns[:1], verbatim=True):
            if isinstance(words := row.values[0], tuple):
                row = row._replace(values=(JoinedWords(" ".join(words)), *row.values[1:]))
            yield row


def _only_text(place: str, text: str) -> Row:
    return Row(place, (text,), ["text"], [text])


def _is_plain_text(path: Path, options: DataOptions) -> bool:
    names_columns = options.read_options.header or options.text_columns != ["text"]
    if names_columns or file_type(path) not in _PLAIN_TEXT:
        return False
    first_line = next(TextFile(path, options.read_options.encoding).lines(), "")
    return "text" not in map(plain_name, re.split(r'[\t,;|"]', first_line))


def _survey(rows: Iterable[Row]) -> tuple[int, list[tuple[str, int]]]:
    """The number of rows, and every column that any of them has."""
    count, names = 0, None
    columns: dict[tuple[str, int], None] = {}
    for row in rows:
        count += 1
        if row.names != names:
            names = row.names
            columns |= dict.fromkeys(_numbered(tuple(names)))
    if not count:
        raise InputError("the --data file is empty")
    return count, list(columns)


@functools.lru_cache(maxsize=64)
def _numbered(names: tuple[str, ...]) -> list[tuple[str, int]]:
    """Each name with how often it came before, since a header may repeat one."""
    return [(name, names[:index].count(name)) for index, name in enumerate(names)]


def _json_line(record: Prediction) -> str:
    return json.dumps(record) + "\n"


def _print(answers: Iterable[tuple[Row, Prediction]]) -> int:
    lines = (_json_line(record) for _, record in answers)
    try:
        while block := "".join(itertools.islice(lines, 256)):  # each write is flushed
            sys.stdout.write(block)
    except BrokenPipeError:  # `| head` has seen enough; Python would flush again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0


def _write_table(
    file: TextIO,
    delimiter: str,
    columns: Sequence[tuple[str, int]],
    keys: Sequence[str],
    answers: Iterable[tuple[Row, Prediction]],
) -> None:
    """The input's columns, then a column for each of a record's `keys` and one for errors."""
    keys = [*keys, "error"]
    header = [name for name, _ in columns]
    for key in keys:
        while key.casefold() in map(str.casefold, header):
            key = f"predicted_{key}"
        header.append(key)
    writer = csv.writer(file, delimiter=delimiter)
    writer.writerow(map(_cell, header))
    for row, record in answers:
        cells = dict(zip(_numbered(tuple(row.names)), row.cells, strict=False))
        writer.writerow(map(_cell, [*map(cells.get, columns), *map(record.get, keys)]))


def _cell(value: object) -> str:
    if isinstance(value, list | dict | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    text = "" if value is None else str(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
