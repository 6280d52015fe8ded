"""Tokenizes a corpus once, in bounded memory, into files that later runs memory-map."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import logging
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Protocol

import filelock
import numpy as np

from fp16gemm.toolkit import cache_folder

from ..errors import InputError
from ..progress import progress_bar
from ..storage import checksums, new_folder, read_json, remove_leftovers, write_json
from .corpus import CACHE_TAG, Piece
from .tokenizer import Tokenizer
from .vocabulary import learn_vocabulary

log = logging.getLogger(__name__)

# Part of every entry's key: raise it when the files, the readers or the vocabulary change.
_FORMAT_VERSION = 3
_BATCH_CHARACTERS = 2**19
_CHECKSUMS = "checksums.json"


class Documents(Protocol):
    def identity(self) -> object: ...
    def pieces(self) -> Iterator[Piece]: ...


@dataclasses.dataclass(frozen=True)
class TokenStream:
    """Every document's tokens end to end, each followed by `[SEP] [CLS]`."""

    tokens: np.ndarray
    ends: np.ndarray  # where each document's [SEP] is
    counts: np.ndarray  # of each token id, separators left out
    digest: str


def cache_root(chosen: str | None) -> Path:
    return Path(chosen) if chosen else cache_folder()


def learn_tokenizer(documents: Documents, size: int, root: Path, pad_id: int = 0) -> Tokenizer:
    def build(folder: Path) -> dict[str, object]:
        texts = (piece.text for piece in _with_progress(documents.pieces(), "vocabulary"))
        return {"vocabulary": learn_vocabulary(texts, size)}

    folder = _entry(root / "vocabularies", [documents.identity(), size], build)
    padding, *vocabulary = read_json(folder / "entry.json")["vocabulary"]
    vocabulary.insert(pad_id, padding)
    return Tokenizer.from_vocabulary(vocabulary)


def tokenize(documents: Documents, tokenizer: Tokenizer, root: Path) -> TokenStream:
    dtype = np.dtype("<u2" if tokenizer.size <= 2**16 else "<u4")
    key = [documents.identity(), tokenizer.definition, tokenizer.options]
    folder = _entry(root / "tokens", key, lambda new: _write(new, documents, tokenizer, dtype))
    entry = read_json(folder / "entry.json")
    counts = np.array(entry["counts"])
    if tokenizer.unknown_id is not None and (unknown := counts[tokenizer.unknown_id]):
        message = "%d of %d tokens are outside the vocabulary and become %s"
        log.warning(message, unknown, counts.sum(), tokenizer.tokens[tokenizer.unknown_id])
    return TokenStream(
        tokens=np.memmap(folder / "tokens.bin", dtype, "r"),
        ends=np.memmap(folder / "ends.bin", "<i8", "r"),
        counts=counts,
        digest=entry["digest"],
    )


def _write(
    folder: Path, documents: Documents, tokenizer: Tokenizer, dtype: np.dtype
) -> dict[str, object]:
    separator = [tokenizer.sep_id, tokenizer.cls_id]
    counts = np.zeros(tokenizer.size, np.int64)
    digest = hashlib.sha256()
    length = 0
    with (folder / "tokens.bin").open("wb") as tokens, (folder / "ends.bin").open("wb") as ends:
        for pieces in _batched(_with_progress(documents.pieces(), "tokenizing")):
            encoded = tokenizer.encode([piece.text for piece in pieces])
            offsets = []
            for piece, ids in zip(pieces, encoded, strict=True):
                if piece.ends_document:
                    offsets.append(length + len(ids))
                    ids += separator
                length += len(ids)
            block = np.fromiter(itertools.chain.from_iterable(encoded), dtype)
            counts += np.bincount(block, minlength=tokenizer.size)
            digest.update(block.tobytes())
            tokens.write(block.tobytes())
            ends.write(np.array(offsets, "<i8").tobytes())
    counts[separator] = 0
    if not counts.any():
        raise InputError(f"{documents}: no text to train on")
    return {"counts": counts.tolist(), "digest": digest.hexdigest()}


def _batched(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.text) + 64  # an encoding costs memory even when its text is short
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _with_progress(pieces: Iterable[Piece], title: str) -> Iterator[Piece]:
    with progress_bar(desc=title, unit="char", unit_scale=True, delay=0.5) as bar:
        for piece in pieces:
            bar.update(len(piece.text))
            yield piece


def _entry(root: Path, key: object, build: Callable[[Path], dict[str, object]]) -> Path:
    """The folder for `key`, built unless it is there and whole. Concurrent runs build it once."""
    name = hashlib.sha256(json.dumps([_FORMAT_VERSION, key], sort_keys=True).encode()).hexdigest()
    home = root / name[:24]
    folder = home / "data"
    try:
        if not _is_whole(folder):  # a whole one never changes, so a read-only cache will do
            home.mkdir(parents=True, exist_ok=True)
            (root / CACHE_TAG).write_text("Signature: 8a477f597d28d172789f06886806bc55\n")
            with filelock.FileLock(home / "lock"):
                if not _is_whole(folder):
                    _build_entry(folder, build)
                    return folder
    except OSError as error:
        failed = Path(error.filename or home)
        if not (failed.is_relative_to(home) or home.is_relative_to(failed)):
            raise  # it is about the user's text
        raise InputError(f"cannot write to {root} ({error.strerror}); set --cache-dir") from None
    for warning in read_json(folder / "entry.json")["warnings"]:
        log.warning("%s", warning)
    return folder


def _build_entry(folder: Path, build: Callable[[Path], dict[str, object]]) -> None:
    remove_leftovers(folder.parent)
    shutil.rmtree(folder, ignore_errors=True)
    with new_folder(folder) as partial, _recorded_warnings() as warnings:
        write_json(partial / "entry.json", build(partial) | {"warnings": warnings})
        write_json(partial / _CHECKSUMS, checksums(partial))


def _is_whole(folder: Path) -> bool:
    """Whether the files hold what was written. A crash can leave zeros of the right size."""
    try:
        written = read_json(folder / _CHECKSUMS)
        return "entry.json" in written and written.items() <= checksums(folder).items()
    except (OSError, InputError):
        return False


@contextlib.contextmanager
def _recorded_warnings() -> Iterator[list[str]]:
    """Collect the readers' warnings, so that a run that finds the cache still hears them."""
    messages: list[str] = []

    class Recorder(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            messages.append(record.getMessage())

    recorder, logger = Recorder(logging.WARNING), logging.getLogger(__package__)
    logger.addHandler(recorder)
    try:
        yield messages
    finally:
        logger.removeHandler(recorder)
