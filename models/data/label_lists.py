"""A cell that names any number of classes: as a list of them, or with a 0 or 1 for each."""

import itertools
import re
from collections.abc import Iterable, Sequence

from ..errors import InputError
from .labels import label_key
from .list_cells import list_in_cell
from .table import Value

_SEPARATORS = re.compile("[,;|]")
_SPACED_FLAGS = re.compile(r"[01]( +[01])+")
_FLAGS = {"0": False, "1": True, "false": False, "true": True}


def flag_count(cells: Iterable[Value]) -> int:
    """The number of classes if every filled cell has a 0 or 1 for each, and otherwise 0."""
    count = 0
    for cell in cells:
        try:
            flags = _flags(_items(cell, ""))
        except InputError:  # which `classes_in_cell` reports with its place
            return 0
        if flags is None or len(flags) == 1 or (flags and count and len(flags) != count):
            return 0
        count = count or len(flags)
    return count


def classes_in_cell(cell: Value, where: str, has_flags: bool) -> tuple[str, ...]:
    """The classes that apply. In a file that `has_flags`, they are named by their place, from 0."""
    items = _items(cell, where)
    if has_flags:
        return tuple(map(str, itertools.compress(itertools.count(), _flags(items) or ())))
    if len(set(items)) < len(items) and _flags(items):
        raise InputError(
            f"{where}: the label has a 0 or 1 for each of {len(items)} classes, and another row's "
            'does not; write all rows alike, or list the classes that apply, as in ["sport"]'
        )
    return items


def _items(cell: Value, where: str) -> tuple[str, ...]:
    items: Sequence[str] | None = list_in_cell(cell, where)
    if items is None:
        text = str(cell)
        items = text.split() if _SPACED_FLAGS.fullmatch(text) else _SEPARATORS.split(text)
    return tuple(item.strip() for item in items if item.strip())


def _flags(items: Sequence[str]) -> list[bool] | None:
    keys = [label_key(item).lower() for item in items]
    return [_FLAGS[key] for key in keys] if _FLAGS.keys() >= set(keys) else None
