"""Named columns out of a table, whatever its format, with every row accounted for."""

import dataclasses
import itertools
import logging
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from ...errors import InputError
from ..textfile import TextFile, file_identity, file_type
from .arrow_rows import ARROW_TYPES, arrow_rows, find_shards, stored_class_names
from .delimited import DelimitedFile
from .json_rows import JSON_TYPES, json_rows
from .row import NoSuchColumn, Row, Value, cell_text

log = logging.getLogger(__name__)

TABLE_TYPES = (".csv", ".tsv", *JSON_TYPES, *ARROW_TYPES)


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """What a user can say about a file that does not say it itself."""

    encoding: str | None = None
    header: tuple[str, ...] = ()  # the columns' names, for a file that has no header
    quoting: str | None = None  # "csv" if quotes enclose fields, "none" if they are text


class Table:
    """Rows that are streamed, and can be read many times.

    Args:
        path: A CSV, TSV, JSON Lines, Parquet or Arrow file, or a folder or a `*` pattern of
            Parquet or Arrow shards.
        options: How to read a text file.
        keeps_line_ends: Leave a "\\r\\n" inside a quoted text as it is, so that offsets count it.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        options: ReadOptions | None = None,
        keeps_line_ends: bool = False,
    ) -> None:
        self.path = Path(path)
        self._options = options or ReadOptions()
        self._shards = find_shards(self.path)
        self._file = (
            None if self._shards else TextFile(self.path, self._options.encoding, keeps_line_ends)
        )
        self._delimited: dict[tuple[str, ...], DelimitedFile] = {}

    def __str__(self) -> str:
        return str(self.path)

    def identity(self) -> object:
        """A value for JSON that changes when the rows may have."""
        return [
            *map(file_identity, self._shards or [self.path]),
            dataclasses.astuple(self._options),
        ]

    def is_blank(self) -> bool:
        return self._file is not None and not _start(self._file)

    def has_columns(self, columns: Sequence[str]) -> bool:
        """Whether a first row can be read with these columns, whatever it holds in them."""
        try:
            return any(self._raw_rows(columns, verbatim=False, wide=False))
        except NoSuchColumn:
            return False

    def column_names(self, columns: Sequence[str]) -> set[str]:
        """Every name that some row has, in a table with at least these `columns`."""
        rows: Iterable[Row] = self.rows(columns, verbatim=True)
        if not self._is_json():  # Only there can one file's rows differ in their names.
            others = (arrow_rows(shard, columns, "", wide=True) for shard in self._shards[1:])
            parts = itertools.chain([rows], others)
            rows = (row for part in parts for row in itertools.islice(part, 1))
        return {name for row in rows for name in row.names}

    def class_names(self, column: str) -> tuple[str, ...]:
        """The classes that the file itself lists for `column`, in its order, if it does."""
        listed = {stored_class_names(shard, column) for shard in self._shards}
        return listed.pop() if len(listed) == 1 else ()

    def rows(
        self, columns: Sequence[str], lists: Collection[str] = (), verbatim: bool = False
    ) -> Iterator[Row]:
        """Yield every row, in order. A missing value is "".

        Args:
            columns: The columns whose values are wanted, with texts first and any label last.
            lists: Those of them that may hold a list, whose value is then a tuple.
            verbatim: Keep the spaces around each value, and its separate accents.
        """
        return self._rows(columns, lists, verbatim, wide=True)

    def complete_rows(self, columns: Sequence[str], lists: Collection[str] = ()) -> Iterator[Row]:
        """As `rows`, but those that lack a value are left out, with a warning that counts them.

        Of a Parquet or Arrow file, only `columns` are read into a row's `cells`.
        """
        rows = self._rows(columns, lists, verbatim=False, wide=False)
        return self.without_gaps(rows, dict(enumerate(columns)))

    def without_gaps(self, rows: Iterable[Row], needed: Mapping[int, str]) -> Iterator[Row]:
        """Leaves out this table's rows that lack a value, with a warning that counts them.

        `needed` has the names of the columns that must be filled, by their places in a row.
        """
        kept, left_out, first = 0, 0, ""
        for row in rows:
            if missing := [name for place, name in needed.items() if row.values[place] == ""]:
                left_out += 1
                first = first or f"{row.place}, {missing[0]!r}"
            else:
                kept += 1
                yield row
        if not kept:
            raise InputError(f"{self} holds no data: every row has an empty value ({first})")
        if left_out:
            message = "%s: left out %d row(s) with an empty value (the first: %s)"
            log.warning(message, self, left_out, first)

    def _rows(
        self, columns: Sequence[str], lists: Collection[str], verbatim: bool, wide: bool
    ) -> Iterator[Row]:
        empty = True
        for row in self._raw_rows(columns, verbatim, wide):
            values: list[Value] = []
            for column, cell in zip(columns, row.values, strict=True):
                try:
                    if isinstance(cell, list) and column in lists:
                        values.append(tuple(cell_text(item, verbatim) for item in cell))
                    else:
                        text = cell_text(cell, verbatim)
                        values.append("" if text.isspace() else text)
                except ValueError as error:
                    raise InputError(f"{self}, {row.place}: {column!r} {error}") from None
            empty = False
            yield Row(row.place, tuple(values), row.names, row.cells)
        if empty:
            raise InputError(f"{self} holds no data: it has no rows")

    def _is_json(self) -> bool:
        return self._file is not None and (
            file_type(self.path) in JSON_TYPES
            or (_start(self._file) in ('{"', "{\n", "{\r") and not self._options.header)
        )

    def _raw_rows(self, columns: Sequence[str], verbatim: bool, wide: bool) -> Iterator[Row]:
        file, options, key = self._file, self._options, tuple(columns)
        if file is None:
            for shard in self._shards:
                prefix = "" if shard == self.path else f"{shard.name}, "
                yield from arrow_rows(shard, columns, prefix, wide)
        elif not _start(file):
            raise InputError(f"{self} is empty")
        elif self._is_json():
            yield from json_rows(file, columns)
        else:
            if key not in self._delimited:
                self._delimited[key] = DelimitedFile(file, columns, options.header, options.quoting)
            yield from self._delimited[key].rows(verbatim)


def _start(file: TextFile) -> str:
    """The file's first two characters after any spaces."""
    return next(filter(None, (line.lstrip()[:2] for line in file.lines(verbatim=True))), "")
