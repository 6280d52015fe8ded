"""Documents for masked-LM training: a user's files and folders, or Python's own English."""

import ast
import functools
import logging
import os
import sys
import sysconfig
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..errors import InputError
from .table import TABLE_TYPES, read_rows
from .textfile import TextFile, file_type

log = logging.getLogger(__name__)

_FOLDER_TYPES = ("", ".txt", ".text", ".md", ".rst", *TABLE_TYPES)
_PIECE_CHARACTERS = 2**14


class Piece(NamedTuple):
    """A document, or a stretch of a long one: memory use must not grow with its length."""

    text: str
    ends_document: bool


class Corpus:
    """The documents in `paths`, or in Python's documentation if there are none."""

    def __init__(self, paths: Sequence[str], text_column: str, encoding: str | None) -> None:
        self._paths = [file for path in paths for file in _expand(Path(path))]
        self._text_column = text_column
        self._encoding = encoding

    def __str__(self) -> str:
        if not self._paths:
            return "Python's own documentation"
        return str(self._paths[0]) if len(self._paths) == 1 else f"{len(self._paths):,} files"

    def identity(self) -> object:
        """A value that changes when the documents may have."""
        options = [self._text_column, self._encoding]
        return [list(map(file_identity, self._paths)) or sys.version, options]

    def pieces(self) -> Iterator[Piece]:
        if not self._paths:
            for document in _python_documentation():
                yield from split_document(document)
        for file in self._files:
            empty = True
            for piece in self._read(file):
                empty = False
                yield piece
            if empty and len(self._paths) == 1:
                raise InputError(f"{file.path} is empty")
            if empty:
                log.warning("%s is empty", file.path)

    @functools.cached_property
    def _files(self) -> list[TextFile]:
        return [TextFile(path, self._encoding) for path in self._paths]

    def _read(self, file: TextFile) -> Iterator[Piece]:
        if file_type(file.path) not in TABLE_TYPES:
            yield from _paragraphs(file.lines())
        elif any(line.strip() for line in file.lines()):
            for row in read_rows(file, [self._text_column]):
                yield from split_document(row.values[0])


def file_identity(path: Path) -> tuple[str, int, int]:
    status = path.stat()
    return str(path.resolve()), status.st_size, status.st_mtime_ns


def split_document(text: str, ends_document: bool = True) -> Iterator[Piece]:
    """Cut `text` into pieces of bounded size, between words where it has any."""
    start = 0
    while len(text) - start > _PIECE_CHARACTERS:
        limit = start + _PIECE_CHARACTERS
        space = max(text.rfind(" ", start + 1, limit), text.rfind("\n", start + 1, limit))
        end = space if space > 0 else limit
        yield Piece(text[start:end], False)
        start = end
    yield Piece(text[start:], ends_document)


def _paragraphs(lines: Iterable[str]) -> Iterator[Piece]:
    """A blank line ends a document, as in the original BERT's input."""
    held: list[str] = []
    size = 0
    for line in lines:
        blank = not line.strip()
        if held and (blank or size > _PIECE_CHARACTERS):
            yield from split_document("".join(held), ends_document=blank)
            held, size = [], 0
        if not blank:
            held.append(line)
            size += len(line)
    if held:
        yield from split_document("".join(held))


def _expand(path: Path) -> list[Path]:
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    if not path.is_dir():
        return [path]

    def fail(error: OSError) -> None:
        raise error

    found = []
    for folder, folders, names in os.walk(path, onerror=fail, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += [Path(folder, name) for name in names if not name.startswith(".")]
    files = sorted(file for file in found if file_type(file) in _FOLDER_TYPES)
    if not files:
        raise InputError(f"{path} holds no text files ({' '.join(_FOLDER_TYPES).strip()})")
    if others := sorted(set(found) - set(files)):
        message = "%s: left out %d file(s) of other types, such as %s; name them to include them"
        log.warning(message, path, len(others), others[0].name)
    return files


@functools.cache
def _python_documentation() -> list[str]:
    """The `help()` topics and the standard library's docstrings, parsed and never imported."""
    from pydoc_data.topics import topics

    texts = [topics[name] for name in sorted(topics)]
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        with warnings.catch_warnings(action="ignore"):
            nodes = ast.walk(ast.parse(path.read_bytes()))
        kinds = (ast.Module, ast.ClassDef, ast.FunctionDef)
        texts += [ast.get_docstring(node) or "" for node in nodes if isinstance(node, kinds)]

    # Topics repeat whole sections, which would put held-out text into the training set.
    seen: set[str] = set()
    documents = []
    for text in texts:
        paragraphs = (" ".join(_prose(paragraph)) for paragraph in text.split("\n\n"))
        fresh = [paragraph for paragraph in dict.fromkeys(paragraphs) if paragraph not in seen]
        seen.update(fresh)
        if any(fresh):
            documents.append("\n".join(fresh))
    return documents


def _prose(paragraph: str) -> list[str]:
    """The words of a paragraph without its underlines and table rules."""
    return [word for word in paragraph.split() if len(word) < 4 or word.strip("-=*+~|")]
