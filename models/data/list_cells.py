"""Lists in a table's cells, which a CSV file can hold only as text."""

import ast
import json
import re
import unicodedata

from ..errors import InputError
from .table import Value

_NUMPY_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|\S+""")


def list_in_cell(cell: Value, where: str, verbatim: bool = False) -> tuple[str, ...] | None:
    """The items of a list, also as JSON, Python or NumPy writes one. None for other text.

    With `verbatim`, an item keeps its spaces and its separate accents.
    """
    if isinstance(cell, tuple):
        return cell
    if not (cell.startswith("[") and cell.endswith("]")):
        return None
    try:
        items = json.loads(cell)
    except (ValueError, RecursionError):
        items = _python_list(cell) or _numpy_list(cell)
    if items is None or not all(isinstance(item, str | int | float) for item in items):
        raise InputError(f'{where}: {cell[:60]!r} is not a list like ["a", "b"]')
    if verbatim:
        return tuple(map(str, items))
    return tuple(unicodedata.normalize("NFC", str(item)).strip() for item in items)


def _python_list(text: str) -> list[object] | None:
    """pandas writes `['a', 'b']`. NumPy's `['a' 'b']` would be read as the one item "ab"."""
    try:
        items = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None
    return (
        items
        if isinstance(items, list) and repr(items).replace(" ", "") == text.replace(" ", "")
        else None
    )


def _numpy_list(text: str) -> list[object] | None:
    """pandas writes `['a' 'b']` or `[ 8 20]` for a list that came from Parquet or `datasets`."""
    try:
        return [ast.literal_eval(item) for item in _NUMPY_ITEM.findall(text[1:-1])]
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None
