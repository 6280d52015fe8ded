"""CoNLL files: a word a line with its tag in a later column, and a blank line after a sentence."""

import itertools
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..errors import InputError
from .table import TABLE_TYPES, ReadOptions, Row
from .textfile import TextFile, file_identity, file_type

_CONLLU_COLUMNS = tuple("id text lemma label xpos feats head deprel deps misc".split())  # noqa: SIM905
_SAMPLE_LINES = 50


def is_conll(path: Path, options: ReadOptions) -> bool:
    """Whether `path` is no table, or a `.tsv` file with one word a line."""
    if path.is_dir() or file_type(path) != ".tsv":
        return not path.is_dir() and file_type(path) not in TABLE_TYPES
    lines = itertools.islice(TextFile(path, options.encoding).lines(), _SAMPLE_LINES)
    return not any(" " in line.strip() for line in lines if not line.startswith("# "))


class ConllFile:
    """The word is the first column and the tag the last, unless the options name the columns.

    In a `.conllu` file they are the word's form and its universal part of speech.
    """

    def __init__(self, path: str, options: ReadOptions, word_column: str, tag_column: str) -> None:
        self._file = TextFile(Path(path), options.encoding)
        self._is_conllu = file_type(self._file.path) == ".conllu"
        self._names = options.header or (_CONLLU_COLUMNS if self._is_conllu else ())
        self._wanted = [word_column, tag_column]
        self._indices = (
            [self._index(word_column), self._index(tag_column)] if self._names else [0, -1]
        )

    def __str__(self) -> str:
        return str(self._file.path)

    def identity(self) -> object:
        return [
            "conll",
            file_identity(self._file.path),
            self._file.encoding,
            self._names,
            self._wanted,
        ]

    def stored_names(self) -> Sequence[str]:
        return ()

    def rows(self) -> Iterator[Row]:
        """Each sentence, with its words and its tags as the two values."""
        width = len(self._names)
        sentence: list[tuple[int, str, str]] = []
        found = False
        for number, line in enumerate(itertools.chain(self._file.lines(), [""]), 1):
            fields = _fields(line)
            if not fields or fields[0] == "-DOCSTART-":
                if sentence:
                    numbers, words, tags = zip(*sentence, strict=True)
                    yield Row(f"line {numbers[0]}", (words, tags), (), ())
                    sentence, found = [], True
                continue
            if number == 1 and set(self._wanted) <= set(fields):  # a header
                self._indices, width = [fields.index(name) for name in self._wanted], len(fields)
                continue
            if self._is_no_word(line, fields, width, starts_sentence=not sentence):
                continue
            width = width or len(fields)
            if len(fields) != width or width < 2:
                raise InputError(
                    f"{self}, line {number}: {len(fields)} column(s) where {max(width, 2)} are "
                    "expected; each line needs a word and its tag, with tabs if words hold spaces"
                )
            sentence.append((number, fields[self._indices[0]], fields[self._indices[1]]))
        if not found:
            raise InputError(f"{self} holds no sentences")

    def _is_no_word(self, line: str, fields: list[str], width: int, starts_sentence: bool) -> bool:
        if self._is_conllu:  # comments, and lines for contractions (1-2) and empty nodes (1.1)
            return line.startswith("#") or not fields[0].isdecimal()
        # "# id = 7" is a comment, but "# O" is the word "#".
        is_comment = line.startswith("# ") and ("=" in line or len(fields) != (width or 2))
        return starts_sentence and is_comment

    def _index(self, column: str) -> int:
        if column not in self._names:
            raise InputError(f"{self}: no column {column!r} among {', '.join(self._names)}")
        return self._names.index(column)


def _fields(line: str) -> list[str]:
    line = unicodedata.normalize("NFC", line).strip(" \t\r\n")
    if not line.strip():
        return []
    return [field.strip(" ") for field in line.split("\t" if "\t" in line else " ") if field]
