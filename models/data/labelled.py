"""Labelled texts, or pairs of texts, from a training file and an optional evaluation file."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ..errors import InputError
from ..training.settings import Settings
from .corpus import Piece, file_identity, split_document
from .table import read_rows
from .textfile import TextFile

log = logging.getLogger(__name__)

_MAX_CLASSES = 100_000
_WHOLE_NUMBER = re.compile(r"(-?\d{1,18})(?:[.,]0{1,2})?")
_NO_VALUE = {"n/a", "#n/a", "na", "nan", "null", "?"}


class LabelledTexts:
    """The training file's examples followed by the evaluation file's."""

    def __init__(self, settings: Settings) -> None:
        names = [name for name in (settings.data, settings.eval_data) if name]
        self._files = [TextFile(Path(name), settings.encoding) for name in names]
        texts = [name for name in (settings.text_column, settings.pair_column) if name]
        self._columns = [*texts, settings.label_column]
        self.texts_per_example = len(texts)

        first_seen: dict[str, str] = {}
        labels_by_file: list[list[str]] = []
        for file in self._files:
            labels_by_file.append([])
            for row in read_rows(file, self._columns):
                label = _plain_label(row.values[-1])
                labels_by_file[-1].append(label)
                if label not in first_seen:
                    first_seen[label] = f"{file.path}, {row.place}"
        _check_spelling(first_seen)

        self.names = _class_names(labels_by_file[0], self._files[0].path)
        numbers = {name: number for number, name in enumerate(self.names)}
        for label, where in first_seen.items():
            if label not in numbers:
                raise InputError(f"{where}: the label {label!r} is not in the training file")
        self.labels = np.array([numbers[x] for file in labels_by_file for x in file], np.int32)
        self.in_training_file = len(labels_by_file[0])

    def __str__(self) -> str:
        return str(self._files[0].path)

    def identity(self) -> object:
        return [[(file_identity(file.path), file.encoding) for file in self._files], self._columns]

    def pieces(self) -> Iterator[Piece]:
        for file in self._files:
            for row in read_rows(file, self._columns):
                for text in row.values[:-1]:
                    yield from split_document(text)


def _plain_label(label: str) -> str:
    """One spelling for what differs only in how it was saved: 1 and 1.0, or odd spaces."""
    label = " ".join(unicodedata.normalize("NFKC", label).split())
    number = _WHOLE_NUMBER.fullmatch(label)
    return number[1] if number else label


def _check_spelling(first_seen: dict[str, str]) -> None:
    """Refuse labels that are probably slips, since each would quietly become a class."""
    spellings: dict[str, str] = {}
    for label, where in first_seen.items():
        other = spellings.setdefault(label.casefold().rstrip(".") or label, label)
        if other != label:
            raise InputError(
                f"{where}: the label {label!r} is nearly {other!r} ({first_seen[other]}); "
                "spell them alike, or clearly apart"
            )
    words = [label for label in first_seen if not _WHOLE_NUMBER.fullmatch(label)]
    if words and len(words) < len(first_seen) and {w.casefold() for w in words} <= _NO_VALUE:
        raise InputError(
            f"{first_seen[words[0]]}: the label {words[0]!r} among numbers looks like a missing "
            "value; label the row or leave its label empty"
        )


def _class_names(labels: list[str], path: Path) -> tuple[str, ...]:
    counts = Counter(labels)
    if len(counts) == 1:
        raise InputError(f"{path}: every row has the label {labels[0]!r}; two classes are needed")
    if len(counts) > _MAX_CLASSES:
        raise InputError(
            f"{path} has {len(counts):,} different labels, past the limit of {_MAX_CLASSES:,}; "
            "check --label-column"
        )
    if singles := [label for label, count in counts.items() if count == 1]:
        message = "%s: %d label(s) have only one example, such as %r"
        log.warning(message, path, len(singles), singles[0][:60])
    numeric = all(_WHOLE_NUMBER.fullmatch(label) for label in counts)
    return tuple(sorted(counts, key=int) if numeric else sorted(counts))
