"""Named columns out of CSV, TSV and JSON Lines files, as spreadsheets and scripts save them."""

import csv
import itertools
import json
import logging
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ..errors import InputError
from .textfile import MAX_LINE_CHARACTERS, TextFile, file_type

log = logging.getLogger(__name__)

JSON_TYPES = (".jsonl", ".ndjson", ".json")
TABLE_TYPES = (".csv", ".tsv", *JSON_TYPES)

_SEPARATORS = ",\t;|"
_HEADER_SEARCH_LINES = 50
_COLUMN_HINT = "name columns with --text-column, --pair-column and --label-column"
_CODE_FENCE = re.compile(r"```\w*\s*")
_QUOTED_FIELD = re.compile(r'"((?:[^"]|"")*)"')


class Row(NamedTuple):
    place: str  # "line 7", for messages
    values: tuple[str, ...]


def read_rows(file: TextFile, columns: Sequence[str]) -> Iterator[Row]:
    """Yield the named columns of each row. Rows that lack a value are left out, with a warning."""
    first = next((line.strip() for line in file.lines() if line.strip()), None)
    if first is None:
        raise InputError(f"{file.path} is empty")
    is_json = file_type(file.path) in JSON_TYPES or first.startswith('{"')
    kept, left_out, first_left_out = 0, 0, ""
    for row in (_json_rows if is_json else _delimited_rows)(file, columns):
        if all(row.values):
            kept += 1
            yield row
        else:
            left_out += 1
            first_left_out = first_left_out or f"{row.place}, {columns[row.values.index('')]!r}"
    if not kept:
        cause = f"every row has an empty value ({first_left_out})" if left_out else "it has no rows"
        raise InputError(f"{file.path} holds no data: {cause}")
    if left_out:
        message = "%s: left out %d row(s) with an empty value (the first: %s)"
        log.warning(message, file.path, left_out, first_left_out)


def _plain_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def _locate(names: Sequence[str], columns: Sequence[str], where: str) -> list[int]:
    """The index in `names` of each column. An exact match wins over one in another case."""
    indices = []
    for column in columns:
        found = [i for i, name in enumerate(names) if name == column] or [
            i for i, name in enumerate(names) if _plain_name(name) == _plain_name(column)
        ]
        if len(found) > 1:
            raise InputError(f"{where}: {len(found)} columns are named {column!r}; rename one")
        if not found:
            shown = ", ".join(repr(name[:30]) for name in names[:12])
            raise InputError(f"{where}: no column {column!r} among {shown}; {_COLUMN_HINT}")
        indices.append(found[0])
    return indices


def _json_rows(file: TextFile, columns: Sequence[str]) -> Iterator[Row]:
    for place, record in _json_records(file):
        where = f"{file.path}, {place}"
        if not isinstance(record, dict):
            raise InputError(f"{where}: expected a JSON object with the key {columns[0]!r}")
        keys = list(record)
        found = [keys[index] for index in _locate(keys, columns, where)]
        yield Row(place, tuple(_json_text(record[key], key, where) for key in found))


def _json_records(file: TextFile) -> Iterator[tuple[str, object]]:
    lines = enumerate(file.lines(), 1)
    for number, line in lines:
        if not line.strip() or _CODE_FENCE.fullmatch(line):
            continue
        try:
            if re.match(r"\s*\[\s*(\{|$)", line):  # the whole file is one array
                records = json.loads(line + "".join(rest for _, rest in lines))
                yield from ((f"record {i}", record) for i, record in enumerate(records, 1))
            else:
                yield f"line {number}", json.loads(line.strip())
        except json.JSONDecodeError as error:
            raise InputError(
                f"{file.path}, line {number + error.lineno - 1}: not valid JSON Lines, "
                f"which is one object a line ({error.msg}, column {error.colno})"
            ) from None


def _json_text(value: object, key: str, where: str) -> str:
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        return ""
    if isinstance(value, list | dict):
        raise InputError(f"{where}: {key!r} is a {type(value).__name__}, not one text or number")
    if not isinstance(value, str):
        return json.dumps(value)
    if re.search("[\ud800-\udfff]", value):
        raise InputError(f"{where}: {key!r} holds half of a \\u surrogate pair")
    return unicodedata.normalize("NFC", value).strip()


def _delimited_rows(file: TextFile, columns: Sequence[str]) -> Iterator[Row]:
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    header_line, separator, header = _find_header(file, columns)
    indices = _locate(header, columns, f"{file.path}, line {header_line}")
    width = max(i for i, name in enumerate(header) if name) + 1
    for number, fields in _split_body(file, header_line, separator, len(header)):
        if not any(fields) or fields == header:  # joined files repeat their header
            continue
        if len(fields) == 1 and _CODE_FENCE.fullmatch(fields[0]):
            continue
        if len(fields) < width or any(fields[width:]):
            raise InputError(
                f"{file.path}, line {number}: {len(fields)} field(s) where the header has {width}; "
                f"a text that holds {separator!r} or a line break needs double quotes around it"
            )
        yield Row(f"line {number}", tuple(fields[index] for index in indices))


def _find_header(file: TextFile, columns: Sequence[str]) -> tuple[int, str, list[str]]:
    """The line number, separator and names of the line that best fits the wanted columns."""
    wanted = set(map(_plain_name, columns))
    candidates = []
    for number, line in enumerate(itertools.islice(file.lines(), _HEADER_SEARCH_LINES), 1):
        for separator in "\t" + _SEPARATORS if file_type(file.path) == ".tsv" else _SEPARATORS:
            fields = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            names = [field.strip() for field in fields]
            if any(names):
                candidates.append((number, separator, names))
    if not candidates:
        raise InputError(f"{file.path}: no header in the first {_HEADER_SEARCH_LINES} lines")

    def fit(candidate: tuple[int, str, list[str]]) -> tuple[int, bool]:
        names = candidate[2]
        return len(wanted & set(map(_plain_name, names))), len(names) > 1

    return max(candidates, key=fit)  # the first of equals


def _split_body(
    file: TextFile, header_line: int, separator: str, width: int
) -> Iterator[tuple[int, list[str]]]:
    def body() -> Iterable[str]:
        return itertools.islice(file.lines(), header_line, None)

    if separator == "\t" and all(x.count("\t") == width - 1 for x in body() if x.strip()):
        # One row a line, as in GLUE, where a text may open a quotation and never close it.
        for number, line in enumerate(body(), header_line + 1):
            yield number, [_unquote(field.strip()) for field in line.split("\t")]
        return
    reader = csv.reader(body(), delimiter=separator, skipinitialspace=True, strict=True)
    number = header_line + 1
    try:
        for fields in reader:
            yield number, [field.strip() for field in fields]
            number = header_line + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{file.path}, line {number}: unbalanced quotes ({error}); "
            'a " inside a quoted text is written as ""'
        ) from None


def _unquote(field: str) -> str:
    quoted = _QUOTED_FIELD.fullmatch(field)
    return quoted[1].replace('""', '"').strip() if quoted else field
