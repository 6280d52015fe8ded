"""The rows of a JSON Lines file, of one JSON array of objects, or of SQuAD's JSON."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from ...errors import InputError
from ..textfile import TextFile
from .row import CODE_FENCE, Row, locate, raw_row

JSON_TYPES = (".jsonl", ".ndjson", ".json")

_ARRAY_START = re.compile(r"\s*\[\s*(\{|$)")
_PANDAS_HINT = 'pandas writes that with to_json(orient="records")'


def json_rows(file: TextFile, columns: Sequence[str]) -> Iterator[Row]:
    names: list[str] = []
    indices: list[int] = []
    for place, value in _values(file):
        if not isinstance(value, dict):
            raise InputError(
                f"{file.path}, {place}: expected a JSON object with the key {columns[0]!r}"
            )
        if not names or list(value) != names:
            names = list(value)
            if _is_whole_frame(value):
                raise InputError(f"{file.path}, {place}: expected one object a row; {_PANDAS_HINT}")
            indices = locate(names, columns, f"{file.path}, {place}")
        yield raw_row(place, names, list(value.values()), indices)


def _is_whole_frame(value: dict[str, object]) -> bool:
    """Whether this is a table as pandas' `to_json` lays it out by default, or in another way."""
    by_name = bool(value) and all(isinstance(cell, dict) for cell in value.values())
    return by_name or value.keys() in ({"columns", "index", "data"}, {"schema", "data"})


def _values(file: TextFile) -> Iterator[tuple[str, object]]:
    lines, is_first = enumerate(file.lines(verbatim=True), 1), True
    for number, line in lines:
        if not line.strip() or CODE_FENCE.fullmatch(line):
            continue
        is_open = is_first and line.rstrip().endswith(("{", "[", ","))
        if is_open or _ARRAY_START.match(line):  # one value, on all the lines left
            line += "".join(text for _, text in lines if not CODE_FENCE.fullmatch(text))
        value, is_first = _parse(line.strip(), file, number), False
        if isinstance(value, list) and _ARRAY_START.match(line):
            yield from ((f"record {i}", row) for i, row in enumerate(value, 1))
        elif _is_squad(value):
            yield from ((f"question {i}", row) for i, row in enumerate(_questions(value, file), 1))
        else:
            yield f"line {number}", value


def _is_squad(value: Any) -> bool:
    items = value.get("data") if isinstance(value, dict) else None
    first = items[0] if isinstance(items, list) and items else None
    return isinstance(first, dict) and (
        "paragraphs" in first or {"question", "context"} <= {*first}
    )


def _questions(squad: Any, file: TextFile) -> Iterator[object]:
    """A row for each question, with its paragraph's context and its article's title."""
    for number, article in enumerate(squad["data"], 1):
        try:
            if "paragraphs" not in article:  # rows already, as transformers' examples take them
                yield article
                continue
            title = {"title": article["title"]} if "title" in article else {}
            for paragraph in article["paragraphs"]:
                for question in paragraph["qas"]:
                    yield title | question | {"context": paragraph["context"]}
        except (KeyError, TypeError):
            raise InputError(
                f"{file.path}, article {number}: in SQuAD's JSON, each of the paragraphs has a "
                "context and a list qas of its questions"
            ) from None


def _parse(text: str, file: TextFile, first_line: int) -> object:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{file.path}, line {first_line + error.lineno - 1}: not valid JSON Lines, "
            f"which is one object a line ({error.msg}, column {error.colno})"
        ) from None
    except (RecursionError, ValueError) as error:
        cause = "a number is too long" if isinstance(error, ValueError) else "it nests too deeply"
        raise InputError(f"{file.path}, line {first_line}: cannot read the JSON: {cause}") from None
