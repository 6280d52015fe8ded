"""Named columns out of a table: `reader` picks the format, and each format has a module."""

from .quoting import QUOTINGS
from .reader import TABLE_TYPES, ReadOptions, Table
from .row import NoSuchColumn, Row, Value, locate, plain_name

__all__ = [
    "QUOTINGS",
    "TABLE_TYPES",
    "NoSuchColumn",
    "ReadOptions",
    "Row",
    "Table",
    "Value",
    "locate",
    "plain_name",
]
