"""What a `"` means in a delimited file.

`csv`, pandas and spreadsheets put quotes around a field that holds a separator, a line break or a
quote. GLUE's TSV files have one row a line, and their quotes are part of the text. Read the wrong
way, a file can lose most of its rows and still parse, so the whole file is weighed first.
"""

import csv
import dataclasses
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ...errors import InputError

log = logging.getLogger(__name__)

QUOTINGS = ("csv", "none")

# No text has this many lines that each hold, by chance, just the tabs of a row.
_SURELY_ROWS_WITH_TABS = 4
# Commas are common in prose, so it takes more.
_SURELY_ROWS_WITH_COMMAS = 10


class Shape(NamedTuple):
    """The fields that a row has."""

    separator: str
    named: int  # up to the header's last name
    width: int  # with the unnamed columns after it

    def fits(self, fields: list[str]) -> bool:
        return len(fields) >= self.named and not "".join(fields[self.width :]).strip()

    def is_row(self, line: str) -> bool:
        """Whether a line has a row's separators. Tabs at its end are empty fields, or to spare."""
        most, fewest = (x.count(self.separator) + 1 for x in (line, line.rstrip()))
        return most >= self.named and fewest <= self.width

    def split(self, line: str) -> list[str]:
        return line.rstrip("\r\n").split(self.separator)


class QuotedRow(NamedTuple):
    fields: list[str]
    first_line: int
    last_line: int
    last_text: str
    lines: int  # that are not blank
    whole_rows: int  # how many of those would be a row by themselves, if there are several

    @property
    def may_be_rows(self) -> bool:
        """Whether this looks like several rows between two stray quotes."""
        return self.whole_rows >= 2 and self.whole_rows > self.lines / 2

    def with_spaces(self, shape: Shape) -> list[str]:
        """The fields with the leading spaces that are skipped so that `a, "b, c"` has two."""
        has_spaces = self.last_text.startswith(" ") or f"{shape.separator} " in self.last_text
        if self.first_line != self.last_line or not self.lines or not has_spaces:
            return self.fields
        spaced = next(csv.reader([self.last_text], delimiter=shape.separator))
        same = [x.lstrip(" ") for x in spaced] == [x.lstrip(" ") for x in self.fields]
        return spaced if same else self.fields


class UnbalancedQuotes(InputError):
    pass


def quoted_rows(
    lines: Iterable[str], first_line: int, shape: Shape, path: Path
) -> Iterator[QuotedRow]:
    """Parse `lines` by the rules of CSV, and note how each row would read without them."""
    last_text, filled, whole = "", 0, 0

    def watched() -> Iterator[str]:
        nonlocal last_text, filled, whole
        first_text = ""
        for last_text in lines:
            if not last_text.isspace():
                filled += 1
                if filled == 1:  # most rows end here, and are not looked at
                    first_text = last_text
                else:
                    whole += shape.is_row(last_text) + (filled == 2 and shape.is_row(first_text))
            yield last_text

    reader = csv.reader(watched(), delimiter=shape.separator, skipinitialspace=True, strict=True)
    start = first_line
    try:
        for fields in reader:
            end = first_line + reader.line_num
            yield QuotedRow(fields, start, end - 1, last_text, filled, whole)
            start, filled, whole = end, 0, 0
    except csv.Error as error:
        raise UnbalancedQuotes(
            f"{path}, line {start}: unbalanced quotes ({error}); "
            'a " inside a quoted text is written as "", and --quoting none reads quotes as text'
        ) from None


def is_doubtful(row: QuotedRow, shape: Shape, path: Path) -> bool:
    """Whether a quoted text may have swallowed the rows after it. Raises if that is likely."""
    is_long = row.lines >= _SURELY_ROWS_WITH_COMMAS
    all_like_rows = row.lines >= 3 and row.whole_rows >= 0.9 * row.lines
    if is_long and all_like_rows and shape.width > 1:
        raise _two_readings(row, path)
    return all_like_rows or (is_long and row.may_be_rows)


def choose_quoting(
    lines: Iterable[str], first_line: int, shape: Shape, path: Path, quoted_header: bool
) -> str:
    """Which of `QUOTINGS` the body of a tab-separated file has."""
    if quoted_header:
        return "csv"
    signs = _Signs()
    try:
        for row in quoted_rows(lines, first_line, shape, path):
            signs.add(row, shape)
    except UnbalancedQuotes:
        signs.parses = False

    if not signs.parses or signs.of_text:
        # If the file is broken either way, its likelier reading reports the right line.
        if signs.of_csv > signs.of_text + 1:
            return "csv"
        if signs.parses and signs.first_quoted:
            _say_quotes_are_text(path, signs.first_quoted)
        return "none"
    if span := signs.longest_span:
        if span.whole_rows >= _SURELY_ROWS_WITH_TABS and not signs.of_csv:
            _say_quotes_are_text(path, span.first_line)
            return "none"
        if not signs.of_csv:
            raise _two_readings(span, path)
    elif signs.quoted & signs.bare and not signs.of_csv:
        _say_quotes_are_text(path, signs.first_quoted)
        return "none"
    return "csv"


@dataclasses.dataclass
class _Signs:
    """Evidence on who wrote a file, gathered while it is parsed as CSV."""

    parses: bool = True
    of_csv: int = 0  # fields that only a CSV writer would produce
    of_text: int = 0  # fields that no CSV writer would produce
    first_quoted: int = 0  # the line of the first quoted field
    longest_span: QuotedRow | None = None
    # A writer quotes by rule, so like fields of one column are all quoted or all bare.
    quoted: set[tuple[int, str]] = dataclasses.field(default_factory=set)
    bare: set[tuple[int, str]] = dataclasses.field(default_factory=set)

    def add(self, row: QuotedRow, shape: Shape) -> None:
        # Counted first, since splitting a huge text that is full of tabs takes far more memory.
        pieces = row.last_text.count(shape.separator) + 1
        if row.last_line == row.first_line and pieces == len(row.fields):
            written = shape.split(row.last_text)
            for column, (raw, field) in enumerate(zip(written, row.fields, strict=True)):
                self._add_field(column, raw.strip(), field.strip(), row.first_line)
            return
        if not row.lines:
            return
        self.first_quoted = self.first_quoted or row.first_line
        if not shape.fits(row.fields):
            self.parses = False
        elif shape.width == 1:  # any line is a row here, so the span itself says nothing
            self.of_csv += '"' in row.fields[0]
        elif not row.may_be_rows:
            self.of_csv += 1
        elif not self.longest_span or row.whole_rows > self.longest_span.whole_rows:
            self.longest_span = row._replace(fields=[], last_text="")

    def _add_field(self, column: int, raw: str, field: str, line: int) -> None:
        is_quoted = raw.startswith('"')
        if is_quoted:
            self.first_quoted = self.first_quoted or line
        if '"' in field:
            self.of_csv += is_quoted
            self.of_text += not is_quoted
        elif field:
            # Excel also quotes commas, and some writers quote all but numbers.
            kind = "comma" if "," in field else "number" if _is_number(field) else "words"
            (self.quoted if is_quoted else self.bare).add((column, kind))


def _is_number(field: str) -> bool:
    return field.lstrip("+-").replace(".", "", 1).isdigit()


def _say_quotes_are_text(path: Path, line: int) -> None:
    log.warning(
        "%s: quotes, such as those on line %d, are read as part of the text, with one row a line; "
        "if they enclose fields, add --quoting csv",
        *(path, line),
    )


def _two_readings(row: QuotedRow, path: Path) -> InputError:
    return InputError(
        f"{path}, lines {row.first_line} to {row.last_line}: these are either one quoted text or "
        f"{row.lines} rows with stray quotes; say which with --quoting csv or --quoting none"
    )
