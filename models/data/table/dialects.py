"""Tables that are nearly CSV: Markdown's, and those of R's `write.table`."""

import csv
import re
from collections.abc import Sequence
from typing import NamedTuple

R_HEADER = re.compile(r'"[^"]+"( "[^"]+")+\s*')  # with R's default separator, a space

_MARKDOWN_RULE = re.compile(r"[\s|:+]*-[\s|:+-]*")
_MARKDOWN_BAR = re.compile(r"(?<!\\)\|")


class Dialect(NamedTuple):
    is_markdown: bool = False  # a rule of dashes lies under the header, and quotes are text
    has_row_names: bool = False  # each row starts with a field that the header has no name for
    escapes_quotes: bool = False  # as \" in place of ""


def find_dialect(lines: Sequence[str], separator: str, width: int, quoted_header: bool) -> Dialect:
    """The dialect of a table, from the first `lines` under its header of `width` names."""
    if separator == "|" and lines and _MARKDOWN_RULE.fullmatch(lines[0]):
        return Dialect(is_markdown=True)
    # R quotes its header unless told to quote nothing. A text with a stray comma looks just like
    # a row with a name, so bare row names are believed only beside tabs.
    if not (quoted_header or separator == "\t"):
        return Dialect()
    reader = csv.reader(
        map(with_doubled_quotes, lines),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quoted_header else csv.QUOTE_NONE,
    )
    rows = list(filter(None, reader))
    whole = rows[:-1] or rows  # the last may go on past these lines
    first_as_csv = next(filter(None, csv.reader(lines, delimiter=separator)), [])
    has_row_names = (
        len(first_as_csv) != width
        and all(len(row) == width + 1 for row in whole)
        and any(row[-1].strip() for row in whole)  # and not a separator at each line's end
        and len({row[0] for row in whole}) == len(whole)
        and (lines[0][0] == '"' if quoted_header else all(row[0].isdecimal() for row in whole))
    )
    is_from_r = quoted_header and (has_row_names or separator == " ")
    return Dialect(has_row_names=has_row_names, escapes_quotes=is_from_r)


def with_doubled_quotes(line: str) -> str:
    return line.replace('\\"', '""')


def markdown_cells(line: str) -> list[str]:
    """A row's cells, without the spaces that align them. `\\|` is a bar in a text."""
    return [cell.strip().replace("\\|", "|") for cell in _MARKDOWN_BAR.split(line)]
