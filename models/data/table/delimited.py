"""The rows of a CSV or TSV file. Each line ends up in a row, a warning's count or an error."""

import csv
import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...errors import InputError
from ..textfile import MAX_LINE_CHARACTERS, TextFile, file_type
from .dialects import R_HEADER, Dialect, find_dialect, markdown_cells, with_doubled_quotes
from .quoting import Shape, choose_quoting, is_doubtful, quoted_rows
from .row import CODE_FENCE, Row, locate, plain_name, raw_row

log = logging.getLogger(__name__)

_SEPARATORS = ",\t;|"
_HEADER_SEARCH_LINES = 50
_MAX_HEADER_CHARACTERS = 2**18
_MAX_SAMPLE_CHARACTERS = 2**16  # of a line that is parsed to tell the dialect
_DOUBTFUL_TEXT = (
    "%s: lines %d to %d are read as one quoted text; if each is a row, add --quoting none"
)
_NO_HEADER_HINT = ", or, if the file has no header, name all its columns with --columns"


class _Header(NamedTuple):
    line: int  # 0 where the names are the user's
    separator: str
    names: list[str]
    quoted: bool = False
    more_lines: int = 0  # that a name with a line break takes

    @property
    def last_line(self) -> int:
        return self.line + self.more_lines


class DelimitedFile:
    """A file's header, separator and quoting, settled once for the columns that are wanted.

    Args:
        file: The text.
        columns: The columns wanted, with texts first and any label last.
        header: The names of all columns, used if the file has no header with `columns`.
        quoting: One of `QUOTINGS`, or None to tell from the file.
    """

    def __init__(
        self, file: TextFile, columns: Sequence[str], header: Sequence[str], quoting: str | None
    ) -> None:
        csv.field_size_limit(MAX_LINE_CHARACTERS)
        self._file = file
        found = _find_header(file, columns, header)
        self._dialect = _dialect_of(file, found) if found.line else Dialect()
        if self._dialect.has_row_names:
            found = found._replace(names=["", *found.names])
        self._header = found
        if found.line:
            where = f"{file.path}, line {found.line}"
            self._indices = locate(found.names, columns, where, _NO_HEADER_HINT)
            named = max(i for i, name in enumerate(found.names) if name) + 1
        else:
            self._indices = locate(found.names, columns, "--columns")
            named = len(found.names)
        self._shape = Shape(found.separator, named, len(found.names))
        if found.more_lines:
            message = "%s: lines %d to %d are read as the header, since a quoted name spans them"
            log.warning(message, file.path, found.line, found.last_line)
        # Fields after a text's own can only be the rest of it. Before a label, they displace it.
        self._may_spill = named - 1 in (self._indices[:-1] or self._indices)

        self._doubts_quotes = quoting is None
        if quoting is None and found.separator == "\t":
            body, first = self._body(), found.last_line + 1
            quoting = choose_quoting(body, first, self._shape, file.path, found.quoted)
        self._quoting = quoting or "csv"

    def rows(self, verbatim: bool = False) -> Iterator[Row]:
        """Each row. Only with `verbatim` does a bare field keep the spaces that start it."""
        names, shape = self._header.names, self._shape
        passed_over, spilled = _Tally(), _Tally()
        above = itertools.islice(self._file.lines(), max(self._header.line - 1, 0))
        for number, line in enumerate(above, 1):
            if line.strip():
                passed_over.add(number)

        blanks = range(0)
        for number, fields in self._split_body(verbatim):
            is_whole = len(fields) == shape.named == shape.width
            if is_whole and not blanks and fields[0].strip() not in ("", names[0]):
                yield raw_row(f"line {number}", names, fields, self._indices)  # nearly every row
                continue
            if len(fields) <= 1 and not (fields and fields[0].strip()):
                # With one column, that is an empty value, unless it only ends the file.
                blanks = range(blanks.start if blanks else number, number + 1)
                if not (shape.width == 1 and fields == [""] and self._quoting == "csv"):
                    continue
                fields, blanks = [""], blanks[:-1]
            if shape.width == 1:
                yield from (raw_row(f"line {n}", names, [""], self._indices) for n in blanks)
            blanks = range(0)

            if self._is_no_row(fields):
                passed_over.add(number)
                continue
            if not "".join(fields).strip():
                fields = [""] * shape.width
            overflow = "".join(fields[shape.named :]).strip()
            if not shape.fits(fields) or (overflow and not self._may_spill):
                raise self._misfit(number, fields)
            if overflow:
                spilled.add(number)
                text = shape.separator.join(fields[shape.named - 1 :]).rstrip(shape.separator)
                fields = [*fields[: shape.named - 1], text]
            yield raw_row(
                f"line {number}", names[: shape.named], fields[: shape.named], self._indices
            )

        passed_over.warn(self._file, "passed over %d line(s) of titles or repeated headers")
        spilled.warn(self._file, "%d text(s) run on into unnamed columns, and were joined up")

    def _body(self) -> Iterator[str]:
        lines = itertools.islice(self._file.lines(verbatim=True), self._header.last_line, None)
        return map(with_doubled_quotes, lines) if self._dialect.escapes_quotes else lines

    def _split_body(self, verbatim: bool) -> Iterator[tuple[int, list[str]]]:
        first, path = self._header.last_line + 1, self._file.path
        if self._dialect.is_markdown:
            below_rule = itertools.islice(self._body(), 1, None)
            yield from enumerate(map(markdown_cells, below_rule), first + 1)
            return
        if self._quoting == "none":
            yield from enumerate(map(self._shape.split, self._body()), first)
            return
        has_warned, more = False, _Tally()
        for row in quoted_rows(self._body(), first, self._shape, path):
            if row.lines > 1 and self._doubts_quotes and is_doubtful(row, self._shape, path):
                if has_warned:
                    more.add(row.first_line)
                else:  # At once, since it may explain an error in a later row.
                    log.warning(_DOUBTFUL_TEXT, path, row.first_line, row.last_line)
                    has_warned = True
            yield row.first_line, row.with_spaces(self._shape) if verbatim else row.fields
        more.warn(self._file, "%d more such span(s) are read as quoted texts")

    def _is_no_row(self, fields: list[str]) -> bool:
        """Joined files repeat their header, and pasted ones end in a Markdown fence."""
        names = self._header.names
        if len(fields) == 1:
            return len(names) > 1 and bool(CODE_FENCE.fullmatch(fields[0]))
        return fields[0].strip() == names[0] and [field.strip() for field in fields] == names

    def _misfit(self, number: int, fields: list[str]) -> InputError:
        shape = self._shape
        source = "the header has" if self._header.line else "--columns names"
        fix = f"a text that holds {shape.separator!r} or a line break needs double quotes around it"
        if self._quoting == "none":
            fix = "mend that row, or add --quoting csv if quotes enclose this file's fields"
        if len(fields) == shape.width + 1 and fields[0].isdecimal():
            fix += "; if the rows start with their numbers, the header needs a name for those too"
        return InputError(
            f"{self._file.path}, line {number}: {len(fields)} field(s) where {source} "
            f"{shape.named}; {fix}"
        )


class _Tally:
    """Counts lines of one kind for a warning."""

    def __init__(self) -> None:
        self._count = self._first = 0

    def add(self, line: int) -> None:
        self._count += 1
        self._first = self._first or line

    def warn(self, file: TextFile, message: str) -> None:
        if self._count:
            log.warning(f"%s: {message} (the first: line %d)", file.path, self._count, self._first)


def _dialect_of(file: TextFile, header: _Header) -> Dialect:
    below = itertools.islice(file.lines(verbatim=True), header.last_line, None)
    short = itertools.takewhile(lambda line: len(line) < _MAX_SAMPLE_CHARACTERS, below)
    lines = list(itertools.islice(short, _HEADER_SEARCH_LINES))
    return find_dialect(lines, header.separator, len(header.names), header.quoted)


def _find_header(file: TextFile, columns: Sequence[str], given: Sequence[str]) -> _Header:
    """The line that best fits the wanted columns, or the `given` names if it lacks some."""
    separators = "\t,;|" if file_type(file.path) == ".tsv" else _SEPARATORS
    candidates = []
    starts = [
        line[:_MAX_HEADER_CHARACTERS]
        for line in itertools.islice(file.lines(verbatim=True), _HEADER_SEARCH_LINES)
    ]
    for number, start in enumerate(starts, 1):
        for separator in " " if R_HEADER.fullmatch(start) else separators:
            fields, more_lines = _first_row(starts[number - 1 :], separator)
            if any(names := [field.strip() for field in fields]):
                quoted = more_lines > 0 or start.rstrip().endswith('"')
                candidates.append(_Header(number, separator, names, quoted, more_lines))
    if not candidates:
        raise InputError(f"{file.path}: no header in the first {_HEADER_SEARCH_LINES} lines")
    wanted = set(map(plain_name, columns))

    def matches(header: _Header) -> int:
        return len(wanted & {plain_name(name) for name in header.names if len(name) < 256})

    first_line = [header for header in candidates if header.line == candidates[0].line]
    if given and max(map(matches, first_line)) < len(wanted):
        separator = _separator_without_header(file, starts, candidates, len(given))
        (first,) = [x for x in first_line if x.separator == separator] or first_line[:1]
        if any(
            a and plain_name(a) == plain_name(b) for a, b in zip(given, first.names, strict=False)
        ):
            log.warning(
                "%s: line %d looks like a header, but --columns makes it a row; "
                "to use the header, choose from it with --text-column and --label-column",
                *(file.path, first.line),
            )
        return _Header(0, separator, [*given])

    def rank(header: _Header) -> tuple[int, bool]:
        # Under a header of one column, a text such as "text, and more" is no better header.
        alone = header.line == candidates[0].line and matches(header) == len(header.names)
        return matches(header), alone or len(header.names) > 1

    return max(candidates, key=rank)  # the first of equals


def _separator_without_header(
    file: TextFile, starts: list[str], readings: list[_Header], width: int
) -> str:
    """The one that gives most of the first lines `width` fields."""
    rows = {
        x: sum(r.separator == x and len(r.names) == width for r in readings) for x in _SEPARATORS
    }
    # Tabs in most lines are not there by chance, as commas in texts may be.
    filled = [start for start in starts if start.strip()]
    has_tabs = sum("\t" in start for start in filled) > len(filled) / 2
    kind = file_type(file.path)
    if has_tabs and (kind != ".csv" or rows[","] < rows["\t"]):
        return "\t"
    best = [x for x in _SEPARATORS if rows[x] == max(rows.values())]
    if kind == ".tsv" and "\t" in best:
        return "\t"
    if len(best) > 1 and width > 1 and rows[best[0]]:
        raise InputError(
            f"{file.path}: both {best[0]!r} and {best[1]!r} cut its lines into the {width} fields "
            "that --columns names; add a header line with the one that separates them"
        )
    return best[0]


def _first_row(lines: list[str], separator: str) -> tuple[list[str], int]:
    """The fields that start in the first line, and how many more lines they take."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        return next(reader), reader.line_num - 1
    except csv.Error:  # a stray quote, which ends with its line
        return next(csv.reader(lines[:1], delimiter=separator, skipinitialspace=True)), 0
