"""The texts to predict for: a table's rows, a CoNLL file's sentences, or a text file's lines."""

import itertools
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from .conll import first_lines, split_line
from .table import ReadOptions, Row, Table, plain_name
from .tagged import has_a_word_a_line, open_tagged
from .textfile import TextFile, file_type
from .words import JoinedWords

log = logging.getLogger(__name__)

_PLAIN_TEXT = (".txt", ".text")
_HEADER_SEARCH_LINES = 50


def read_texts(
    path: Path,
    options: ReadOptions,
    text_columns: Sequence[str],
    label_column: str,
    tags: Sequence[str] | None = None,
    has_columns: bool = False,
    verbatim: bool = False,
) -> Iterator[Row]:
    """Every row, with its texts as the file has them. A list of words becomes `JoinedWords`.

    Args:
        path: The file, or the shards of a table.
        options: How to read it.
        text_columns: The names of the text's column, and of its pair's if it has one.
        label_column: The name of a column that is not read, but shows that a line is a header.
        tags: A tagger's tags, or None for another model.
        has_columns: Whether the user has said that it has these columns, even as a `.txt` file.
        verbatim: Whether a table's texts keep their line ends too.
    """
    kind, columns = file_type(path), [text_columns[0], label_column]
    rows: Iterator[Row]
    may_be_lines = len(text_columns) == 1 and kind in _PLAIN_TEXT and not has_columns
    if may_be_lines and _is_a_text_a_line(path, options, columns, tags):
        lines = enumerate(TextFile(path, options.encoding).lines(verbatim=True), 1)
        rows = (Row(f"line {number}", (line.removesuffix("\n"),), (), ()) for number, line in lines)
    elif len(text_columns) == 1 and (tags is not None or kind.startswith(".conll")):
        rows = open_tagged(path, options, columns, with_tags=False).rows()
    else:
        table = Table(path, options, keeps_line_ends=verbatim)
        rows = table.rows(text_columns, lists=text_columns[:1], verbatim=True)
    for row in rows:
        first = row.values[0] if isinstance(row.values[0], str) else JoinedWords(row.values[0])
        names, cells = (row.names, row.cells) if row.names else (["text"], [str(first)])
        yield Row(row.place, (first, *row.values[1:]), names, cells)


def _is_a_text_a_line(
    path: Path, options: ReadOptions, columns: Sequence[str], tags: Sequence[str] | None
) -> bool:
    file = TextFile(path, options.encoding)
    if _has_header(file, *columns):
        return False
    if options.header and _has_fields(file, len(options.header), tags is not None):
        return False
    if tags is not None and has_a_word_a_line(file, tags):
        return False
    if options.header:
        log.warning("%s: each line is read as one text; if it has columns, give --columns", path)
    return True


def _has_fields(file: TextFile, count: int, may_be_conll: bool) -> bool:
    """Whether the `count` columns of a model's run suit a file. Prose has spaces after commas."""
    lines = first_lines(file)
    has_sentences = may_be_conll and "" in lines[:-1]
    fitting = [
        bool(re.search(r"\t|[,;|]\S", line)) or (has_sentences and len(split_line(line)) == count)
        for line in filter(None, lines)
    ]
    return 2 * sum(fitting) > len(fitting)


def _has_header(file: TextFile, text_column: str, label_column: str) -> bool:
    """Whether a `.txt` file is a table. `id,text` is a header, and `Call, text, or email` none."""
    text, label = plain_name(text_column), plain_name(label_column)
    lines = filter(str.strip, itertools.islice(file.lines(), _HEADER_SEARCH_LINES))
    for index, line in enumerate(lines):
        names = {plain_name(name) for name in re.split(r'[\t,;|"]', line)}
        is_prose = '"' not in line[:2] and re.search("[,;] ", line)
        if text in names and (names & {label, "label", "id"} or (index == 0 and not is_prose)):
            return True
    return False
