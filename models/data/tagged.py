"""Sentences as words and their tags, from CoNLL or from a table. Every command reads them here."""

import contextlib
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..errors import InputError
from .conll import TAG, WORD_NAMES, ConllFile, first_lines, is_numbered, split_line
from .head_labels import HeadLabels
from .list_cells import list_in_cell
from .table import TABLE_TYPES, ReadOptions, Row, Table, Value, plain_name
from .textfile import TextFile, file_type

# The plain name of a column that says which sentence a word is in.
_SENTENCE_COLUMN = re.compile(
    r"(sentence|sent|utterance|document|doc)[_.]?(#|id|idx|index|no|nr|num|number)?\.?"
)
_LIST_OF_WORDS = ('["', "['")
_SAMPLE_ROWS = 200


def open_tagged(
    path: Path, options: ReadOptions, columns: Sequence[str], with_tags: bool = True
) -> "ConllFile | TaggedTable":
    """A file whose rows are sentences, with the values (words, tags), or (words,) `with_tags` off.

    Args:
        path: A CoNLL file or a table.
        options: How to read it.
        columns: The names of the words' column and of the tags'.
        with_tags: Whether the tags are wanted. If not, the file may have none.
    """
    kind = ConllFile if _is_conll(path, options, columns[0]) else TaggedTable
    return kind(path, options, columns, with_tags)


def has_a_word_a_line(file: TextFile, tags: Sequence[str]) -> bool:
    """Whether a `.txt` file is CoNLL, with or without tags, and not a text on each line."""
    lines = first_lines(file)
    rows = [fields for line in lines if (fields := split_line(line))]
    if not rows or not _mostly([len(fields) == len(rows[0]) for fields in rows]):
        return False
    # A list of single words, or of numbered texts, has no blank lines between its items.
    has_sentences = "\n\n" in "\n".join(lines).strip()
    if len(rows[0]) == 1 or (has_sentences and is_numbered(rows)):
        return has_sentences
    known, rows = HeadLabels(tags), rows[1:] or rows  # the first line may be a header
    is_last = [known.find(x[-1]) is not None or bool(TAG.fullmatch(x[-1])) for x in rows]
    return _mostly(is_last) or (len(rows[0]) == 2 and all(TAG.fullmatch(x[0]) for x in rows))


def _is_conll(path: Path, options: ReadOptions, word_column: str) -> bool:
    kind = file_type(path)
    if not path.is_file() or (kind in TABLE_TYPES and kind != ".tsv"):
        return False
    lines = list(filter(None, first_lines(TextFile(path, options.encoding))))
    if not lines:
        return True
    names = [plain_name(x.strip('"')) for x in options.header or re.split("[\t,;]", lines[0])]
    names_words = any(name in (plain_name(word_column), *WORD_NAMES) for name in names)
    if lines[0].startswith('{"') or (names_words and any(map(_SENTENCE_COLUMN.fullmatch, names))):
        return False
    if kind != ".tsv":  # where spaces may stand between the columns
        lines = [line.rpartition("\t")[2] for line in lines if "\t" in line]
    return _mostly([" " not in line and not line.endswith(('"]', "']", ']"')) for line in lines])


class TaggedTable:
    """A table with a sentence in each row, or with a word in each and a column of sentence ids.

    A sentence's words and tags are two lists, or two texts to split at their spaces. Without the
    tags, a text stays as the file has it, and a list may hold spaces, so that offsets are right.
    """

    def __init__(
        self, path: Path, options: ReadOptions, columns: Sequence[str], with_tags: bool
    ) -> None:
        self._table = Table(path, options, keeps_line_ends=not with_tags)
        self._with_tags = with_tags
        self._columns = list(columns if with_tags else columns[:1])
        sample = list(itertools.islice(self._rows(self._columns), _SAMPLE_ROWS))
        self._is_word_a_row = _mostly([_is_one_word(row.values[0]) for row in sample])
        self._id_columns = [
            name
            for name, cell in zip(sample[0].names, sample[0].cells, strict=False)
            if _SENTENCE_COLUMN.fullmatch(plain_name(name))
            and plain_name(name) not in map(plain_name, columns)
            and cell not in (None, "")
        ]
        if self._is_word_a_row and not self._id_columns:
            words = [row for row in sample if any(row.values)]
            self._is_word_a_row = False
            has_one_tag_each = with_tags and all(_is_one_word(row.values[-1]) for row in words)
            if has_one_tag_each and len(words) > 1:
                raise InputError(
                    f"{self}: each row is one word, and nothing says where a sentence ends; "
                    "add a column sentence_id, or save it with tabs as a .conll file"
                )

    def __str__(self) -> str:
        return str(self._table)

    def identity(self) -> object:
        return ["tagged", self._table.identity(), self._columns]

    def stored_names(self) -> Sequence[str]:
        return self._table.class_names(self._columns[-1])

    def rows(self) -> Iterator[Row]:
        if self._is_word_a_row:
            return self._joined_rows()
        if self._with_tags:
            return map(self._split, self._table.complete_rows(self._columns, lists=self._columns))
        return map(self._with_list_read, self._rows(self._columns))

    def _rows(self, columns: Sequence[str]) -> Iterator[Row]:
        return self._table.rows(columns, lists=self._columns, verbatim=not self._with_tags)

    def _split(self, row: Row) -> Row:
        where = f"{self}, {row.place}"
        tags = list_in_cell(row.values[1], where)
        # Beside tags that are no list, "[ a ]" is three words.
        words = row.values[0] if tags is None else list_in_cell(row.values[0], where)
        words = words if isinstance(words, tuple) else tuple(str(row.values[0]).split())
        tags = tuple(str(row.values[1]).split()) if tags is None else tags
        if len(words) != len(tags) or "" in tags:
            raise InputError(
                f"{where}: {len(words)} word(s) but {sum(map(bool, tags))} tag(s); "
                "each word needs one"
            )
        return row._replace(values=(words, tags))

    def _with_list_read(self, row: Row) -> Row:
        (cell,) = row.values
        if isinstance(cell, str) and cell.startswith(_LIST_OF_WORDS):
            with contextlib.suppress(InputError):  # a text may start and end so too
                cell = list_in_cell(cell, row.place, verbatim=True) or cell
        return row._replace(values=(cell,))

    def _joined_rows(self) -> Iterator[Row]:
        """A sentence ends at a new id, which may stand on its first word alone."""
        count = len(self._id_columns)
        ids: Sequence[Value] = [""] * count
        held: list[Row] = []
        for row in self._rows([*self._id_columns, *self._columns]):
            own_ids = [new or old for new, old in zip(row.values, ids, strict=False)]
            if held and (own_ids != ids):
                yield self._sentence(held, ids)
                held = []
            ids = own_ids
            if any(row.values[count:]):
                held.append(row._replace(values=row.values[count:]))
        if held:
            yield self._sentence(held, ids)

    def _sentence(self, words: Sequence[Row], ids: Sequence[Value]) -> Row:
        for word in words:
            if not all(isinstance(value, str) for value in word.values) or not word.values[-1]:
                raise InputError(f"{self}, {word.place}: a row needs one word and its tag")
        values = tuple(tuple(map(str, x)) for x in zip(*(w.values for w in words), strict=True))
        return Row(words[0].place, values, [*self._id_columns, "text"], [*ids, " ".join(values[0])])


def _is_one_word(cell: Value) -> bool:
    return isinstance(cell, str) and len(cell.split()) <= 1 and not cell.startswith(_LIST_OF_WORDS)


def _mostly(truths: Sequence[bool]) -> bool:
    """A few words of any real file have a space in them, as "New York" does."""
    return sum(truths) >= 0.8 * len(truths)
