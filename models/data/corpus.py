"""Documents for masked-LM training: a user's files and folders, or Python's own English."""

import ast
import collections
import contextlib
import dataclasses
import functools
import logging
import os
import sys
import sysconfig
import warnings
from collections.abc import Container, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..errors import InputError
from ..storage import read_json
from .table import TABLE_TYPES, NoSuchColumn, ReadOptions, Table
from .textfile import NotText, TextFile, file_identity, file_type

log = logging.getLogger(__name__)

_FOLDER_TYPES = ("", ".txt", ".text", ".md", ".rst", *TABLE_TYPES)
_PIECE_CHARACTERS = 2**14

CACHE_TAG = "CACHEDIR.TAG"  # marks a folder as a cache, for backup programs too
_RUN_FILES = (
    "settings.json",
    "metrics.jsonl",
    "summary.json",
    "model",
    "checkpoints",
    "tensorboard",
)


class Piece(NamedTuple):
    """A document, or a stretch of a long one: memory use must not grow with its length."""

    text: str
    ends_document: bool


class Corpus:
    """The documents in `paths`, or in Python's documentation if there are none.

    Args:
        paths: Files and folders. A file that they reach in several ways is read once.
        text_column: The column that holds a table's documents.
        options: How to read the files.
    """

    def __init__(
        self, paths: Sequence[str], text_column: str, options: ReadOptions | None = None
    ) -> None:
        self._text_column = text_column
        self._options = options or ReadOptions()
        # A file that the user named must be read. One that lay in a folder may be something else.
        self._named = {path for path in map(Path, paths) if not path.is_dir()}
        found = [file for path in paths for file in _expand(Path(path))]
        self._paths = _each_once(found, self._named)

    def __str__(self) -> str:
        if not self._paths:
            return "Python's own documentation"
        return str(self._paths[0]) if len(self._paths) == 1 else f"{len(self._paths):,} files"

    def identity(self) -> object:
        """A value that changes when the documents may have."""
        options = [self._text_column, dataclasses.astuple(self._options)]
        return [list(map(file_identity, self._paths)) or sys.version, options]

    def pieces(self) -> Iterator[Piece]:
        if not self._paths:
            for document in _python_documentation():
                yield from split_document(document)
        others: list[InputError] = []
        for path in self._paths:
            empty = True
            try:
                for piece in self._read(path):
                    empty = False
                    yield piece
            except InputError as error:
                if not (empty and self._holds_no_documents(path, error)):
                    raise
                others.append(error)
                continue
            if empty and len(self._paths) == 1:
                raise InputError(f"{path} is empty")
            if empty:
                log.warning("%s is empty", path)
        if others and len(others) == len(self._paths):
            raise others[0]
        if others:
            message = "left out %d file(s) that hold no documents (the first: %s)"
            log.warning(message, len(others), others[0])

    def _holds_no_documents(self, path: Path, error: InputError) -> bool:
        """Whether `path` is a folder's metadata or a program, and not a broken part of its text."""
        if path in self._named:
            return False
        kind = file_type(path)
        return kind == ".json" or isinstance(error, NotText if not kind else NoSuchColumn)

    def _read(self, path: Path) -> Iterator[Piece]:
        if file_type(path) not in TABLE_TYPES:
            yield from _paragraphs(TextFile(path, self._options.encoding).lines())
            return
        table = Table(path, self._options)
        if not table.is_blank():
            for row in table.complete_rows([self._text_column]):
                yield from split_document(str(row.values[0]))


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
    found = _walk(path)
    files = sorted(file for file in found if file_type(file) in _FOLDER_TYPES and file.is_file())
    if not files:
        raise InputError(f"{path} holds no text files ({' '.join(_FOLDER_TYPES).strip()})")
    if others := sorted(set(found) - set(files)):
        message = "%s: left out %d file(s) of other types, such as %s; name them to include them"
        log.warning(message, path, len(others), others[0].name)
    return files


def _walk(root: Path) -> list[Path]:
    """The user's files under `root`, but for hidden ones. Links lead to each folder once."""
    found: list[Path] = []
    # A link to a folder above would bring in all that lies beside the corpus.
    seen = set(root.resolve().parents)
    waiting = collections.deque([root])
    while waiting:
        folder = waiting.popleft()
        if (real := folder.resolve()) in seen:
            continue
        seen.add(real)
        own = _own_files(folder)
        for entry in sorted(folder.iterdir()):
            if entry.name.startswith(".") or entry.name in own or os.path.exists(entry / CACHE_TAG):
                continue
            if not entry.is_dir():
                found.append(entry)
            elif entry.is_symlink():  # last, so that a folder keeps its own name and place
                waiting.append(entry)
            else:
                waiting.appendleft(entry)
    return found


def _own_files(folder: Path) -> Container[str]:
    """The names of what a run has written in `folder`, which `--text .` must not train on."""
    with contextlib.suppress(OSError, InputError):
        if "run_settings" in read_json(folder / "settings.json"):
            return _RUN_FILES
    return ("compiled",) if os.path.exists(folder / "tokens" / CACHE_TAG) else ()


def _each_once(paths: Sequence[Path], named: Container[Path]) -> list[Path]:
    """Drop second ways to a file, unless the user typed them to give that file more weight."""
    seen: set[Path] = set()
    kept = []
    for path in paths:
        real = path.resolve()
        if real not in seen or path in named:
            kept.append(path)
        seen.add(real)
    return kept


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
