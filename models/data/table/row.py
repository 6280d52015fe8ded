"""What the readers of all table formats share: a row, and finding a column by its name."""

import json
import math
import re
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from ...errors import InputError

Value: TypeAlias = str | tuple[str, ...]

CODE_FENCE = re.compile(r"```\w*\s*")  # which a table pasted from Markdown has around it
_COLUMN_HINT = "name columns with --text-column, --pair-column and --label-column"
_SURROGATE = re.compile("[\ud800-\udfff]")


class NoSuchColumn(InputError):
    """A table lacks a column that is wanted."""


class Row(NamedTuple):
    """One example of a file."""

    place: str  # "line 7", for messages
    values: tuple[Value, ...]  # one for each column asked for; "" where it is missing
    names: Sequence[str]  # of all the file's columns
    cells: Sequence[object]  # under those names, as the file has them


def raw_row(place: str, names: Sequence[str], cells: Sequence[Any], wanted: Sequence[int]) -> Row:
    """A row as a format's reader yields it. `Table` then turns its values into text."""
    return Row(place, tuple(cells[index] for index in wanted), names, cells)


def plain_name(name: str) -> str:
    """A column's name without its case, and with one spelling for spaces, `-` and `_`."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def locate(names: Sequence[str], columns: Sequence[str], where: str, hint: str = "") -> list[int]:
    """The index in `names` of each column. An exact match wins over one in another case."""
    indices = []
    for column in columns:
        found = [i for i, name in enumerate(names) if name == column] or [
            i for i, name in enumerate(names) if plain_name(name) == plain_name(column)
        ]
        if len(found) > 1:
            raise InputError(f"{where}: {len(found)} columns are named {column!r}; rename one")
        if not found:
            shown = ", ".join(repr(name[:30]) for name in names[:12])
            raise NoSuchColumn(f"{where}: no column {column!r} among {shown}; {_COLUMN_HINT}{hint}")
        indices.append(found[0])
    return indices


def cell_text(cell: object, verbatim: bool) -> str:
    """A cell as text, which is "" for null and NaN. Raises ValueError with what else it is."""
    if isinstance(cell, bytes):  # old Parquet writers do not mark text as such
        try:
            cell = cell.decode()
        except UnicodeDecodeError:
            raise ValueError("holds bytes that are not UTF-8") from None
    if isinstance(cell, str):
        if not cell.isascii() and _SURROGATE.search(cell):
            raise ValueError("holds half of a \\u surrogate pair")
        if verbatim:
            return cell
        return unicodedata.normalize("NFC", cell).strip()
    if cell is None or (isinstance(cell, float) and not math.isfinite(cell)):
        return ""
    if isinstance(cell, list | dict):
        raise ValueError(f"is a {type(cell).__name__}, not one text or number")
    return json.dumps(cell) if isinstance(cell, bool) else str(cell)


def as_text(cell: object) -> str:
    """A cell of any kind as text to write, with lists and objects as JSON."""
    if isinstance(cell, list | dict | bool):
        return json.dumps(cell, ensure_ascii=False, default=str)
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    return "" if cell is None else str(cell)
