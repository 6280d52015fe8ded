"""CoNLL files: a word a line with its tag in a later column, and a blank line after a sentence."""

import itertools
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..errors import InputError
from .table import ReadOptions, Row, locate, plain_name
from .textfile import TextFile, file_identity, file_type

log = logging.getLogger(__name__)

_CONLLU_COLUMNS = tuple("id text lemma label xpos feats head deprel deps misc".split())  # noqa: SIM905
WORD_NAMES = ("text", "word", "words", "token", "tokens", "form")
_TAG_NAMES = ("label", "labels", "tag", "tags", "ner", "ner_tag", "ner_tags", "pos")
TAG = re.compile(r"O|[BIESLUM][-_].+")
_DOCUMENT_START = "-DOCSTART-"
_SAMPLE_LINES = 200


def first_lines(file: TextFile) -> list[str]:
    """The first lines that are surely words, and the blank lines between them as ""."""
    lines = (line for line in file.lines() if not line.startswith(("#", _DOCUMENT_START)))
    return [line.strip() for line in itertools.islice(lines, _SAMPLE_LINES)]


def split_line(line: str) -> list[str]:
    """A line's columns: between its tabs if it has any, and else between its spaces."""
    line = line.strip(" \t\r\n")
    if not line.strip():
        return []
    return [field.strip(" ") for field in line.split("\t" if "\t" in line else " ") if field]


def is_numbered(sample: Sequence[list[str]]) -> bool:
    """Whether the first column counts each sentence's words, from 0 or 1."""
    numbers = [int(fields[0]) for fields in sample if fields[0].isdecimal() and len(fields[0]) < 9]
    steps = all(after in (0, 1, before + 1) for before, after in itertools.pairwise([0, *numbers]))
    return steps and len(numbers) > max(len(sample) / 2, 1)


class ConllFile:
    """The word is the first column and the tag the last, unless a header or the options say.

    A column of the words' numbers may come first, or tags such as B-PER. In CoNLL-U, the two are
    the word's form and its universal part of speech.

    Args:
        path: The file.
        options: How to read it.
        columns: The names of the words' column and of the tags'.
        with_tags: Whether the tags are wanted. If not, the file may have none.
    """

    def __init__(
        self, path: Path, options: ReadOptions, columns: Sequence[str], with_tags: bool = True
    ) -> None:
        self._file = TextFile(path, options.encoding)
        lines = list(filter(None, first_lines(self._file)))
        self._has_tabs = any("\t" in line for line in lines)
        sample = list(map(split_line, lines))
        first = sample[0] if sample else []
        self._is_conllu = file_type(path) == ".conllu" or (
            len(first) == len(_CONLLU_COLUMNS) and is_numbered(sample) and not options.header
        )
        in_header = _indices_in_header(first, columns)
        self._header = first if in_header else None

        wanted = columns if with_tags else columns[:1]
        names = options.header or (_CONLLU_COLUMNS if self._is_conllu else ())
        if names and not (in_header and set(columns) <= set(first)):
            self._indices, self._width = locate(names, wanted, str(path)), len(names)
        else:
            self._indices = (in_header or self._usual_indices(sample, with_tags))[: len(wanted)]
            self._width = max(len(first), len(wanted))
            named = {"text", "label", *map(plain_name, self._header or ())}
            for column, index in zip(wanted, self._indices, strict=True):
                if plain_name(column) not in named:
                    log.warning(
                        "%s names no column %r, so column %d is read; --columns names them all",
                        *(self, column, index % self._width + 1),
                    )

    def _usual_indices(self, sample: Sequence[list[str]], with_tags: bool) -> list[int]:
        width = len(sample[0]) if sample else 0
        if width > 2 and is_numbered(sample):
            if width > 3 and with_tags:
                names = ",".join(["id", "text", "label", *[""] * (width - 3)])
                raise InputError(
                    f"{self} numbers its words, and has {width - 2} columns after them; "
                    f"say which holds the tags, as in --columns {names}"
                )
            return [1, -1]
        are_tags = [all(TAG.fullmatch(fields[end]) for fields in sample) for end in (0, -1)]
        return [-1, 0] if width == 2 and are_tags == [True, False] else [0, -1]

    def __str__(self) -> str:
        return str(self._file.path)

    def identity(self) -> object:
        file = self._file
        return ["conll", file_identity(file.path), file.encoding, self._indices, self._width]

    def stored_names(self) -> Sequence[str]:
        return ()

    def rows(self) -> Iterator[Row]:
        """Each sentence. Its values are its words and, if they are wanted, its tags."""
        words: list[list[str]] = []
        start, header = 0, self._header
        for number, line in enumerate(itertools.chain(self._file.lines(), [""]), 1):
            fields = split_line(line)
            if not fields or fields[0] == _DOCUMENT_START:
                if words:
                    yield Row(f"line {start}", tuple(zip(*words, strict=True)), (), ())
                    words = []
            elif fields == header:
                header = None
            elif not self._is_no_word(line, fields):
                if len(fields) != self._width:
                    raise InputError(
                        f"{self}, line {number}: {len(fields)} column(s) where {self._width} are "
                        "expected; each line needs a word and its tag, with tabs if words hold "
                        "spaces"
                    )
                start = start if words else number
                words.append([fields[index] for index in self._indices])
        if not start:
            raise InputError(f"{self} holds no sentences")

    def _is_no_word(self, line: str, fields: list[str]) -> bool:
        if self._is_conllu:  # comments, and lines for contractions (1-2) and empty nodes (1.1)
            return not fields[0].isdecimal()
        if not line.startswith("#"):
            return False
        # "# id = 7" is a comment, but "# O" and "#tbt O" are words with their tags.
        has_other_shape = len(fields) != self._width or ("\t" in line.strip()) != self._has_tabs
        return has_other_shape or " " in fields[0] or (fields[0] == "#" and "=" in line)


def _indices_in_header(fields: Sequence[str], columns: Sequence[str]) -> list[int]:
    """Where a header such as `Word POS Tag` has the words and the tags. Empty for `text O`."""
    names = list(map(plain_name, fields))
    found = [
        next((names.index(name) for name in (plain_name(column), *usual) if name in names), -1)
        for column, usual in zip(columns, (WORD_NAMES, _TAG_NAMES), strict=True)
    ]
    is_header = -1 not in found or list(fields) == [columns[0]]
    return found if is_header else []
