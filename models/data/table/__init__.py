"""Named columns out of a table: `reader` picks the format, and each format has a module."""

from .arrow_rows import find_shards
from .quoting import QUOTINGS
from .reader import TABLE_TYPES, ReadOptions, Table
from .row import NoSuchColumn, Row, Value, as_text, cell_text, locate, plain_name

__all__ = [
    "QUOTINGS",
    "TABLE_TYPES",
    "NoSuchColumn",
    "ReadOptions",
    "Row",
    "Table",
    "Value",
    "as_text",
    "cell_text",
    "find_shards",
    "locate",
    "plain_name",
]
