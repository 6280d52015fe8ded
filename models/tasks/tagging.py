"""A tag for each word, such as B-PER or NOUN. A word's first token carries it."""

from __future__ import annotations

import functools
import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..data.corpus import Piece, split_document
from ..data.labels import label_key
from ..data.table import Row, Value
from ..data.tagged import open_tagged
from ..data.token_cache import TokenStream
from ..data.tokenizer import Tokenizer
from ..data.words import find_words, spaced, spaced_as_found
from ..encoders.inputs import Batch
from ..encoders.modules import TokenClassifier
from ..errors import InputError
from .examples import FIRST_TOKEN, NO_LABEL, Examples
from .labelled import (
    ClassNumbers,
    LabelledDataset,
    LabelledFile,
    LabelledFiles,
    LabelledTask,
)
from .runner import Pending, Runner
from .scoring import f1_score, softmax
from .task import DataOptions, Prediction, Scores, shown

log = logging.getLogger(__name__)

OUTSIDE = "O"
_ONE_TEXT = "a tagger reads one text, not a pair"
_PREFIXED = re.compile(r"([BIESLU])-(.+)")  # IOB, IOBES and BILOU


class _TaggedFiles(LabelledFiles):
    """Each word is a document of the token stream, which so tells where its tokens are."""

    def pieces(self) -> Iterator[Piece]:
        for file in self.files:
            for row in file.rows():
                for word in spaced(row.values[0]):
                    yield from split_document(word)

    def targets(self) -> np.ndarray:
        """The tags of all words, end to end."""
        return np.concatenate([self.task.target(tags, self.classes) for tags in self.row_labels])

    def dataset(self, stream: TokenStream, tokenizer: Tokenizer) -> LabelledDataset:
        if max(map(len, self.row_labels)) == 1:
            log.warning("%s: every example is one word; a sentence should have several", self)
        tags = self.targets()
        word_lengths = np.diff(stream.ends, prepend=-2) - 2
        tokens = np.delete(stream.tokens, np.concatenate([stream.ends, stream.ends + 1]))
        word_starts = np.concatenate([[0], np.cumsum(word_lengths)])
        labels = np.full(len(tokens), NO_LABEL, np.int32)
        labels[word_starts[:-1][word_lengths > 0]] = tags[word_lengths > 0]

        bounds = word_starts[np.cumsum([0, *map(len, self.row_labels)])]
        starts, lengths = bounds[:-1, None], np.diff(bounds)[:, None]
        examples = Examples(tokens, starts, lengths, tokenizer, self.options.seq_len)
        return _TaggedDataset(self, examples, labels, stream.digest)


class _TaggedDataset(LabelledDataset):
    """It has a label for each token."""

    def lay_out(self, slots: np.ndarray, row_length: int) -> Batch:
        return self._examples.lay_out(slots, row_length, self._labels)


class _WithoutIgnoredTags:
    """A file whose words with an `--ignore-label` tag stay as context, but have no tag."""

    def __init__(self, file: LabelledFile, ignore: Iterable[str]) -> None:
        self._file, self._ignored = file, set(map(label_key, ignore))
        self.identity = file.identity

    def __str__(self) -> str:
        return str(self._file)

    def stored_names(self) -> Sequence[str]:
        return [name for name in self._file.stored_names() if label_key(name) not in self._ignored]

    def rows(self) -> Iterator[Row]:
        for row in self._file.rows():
            words, tags = row.values
            tags = tuple("" if label_key(tag) in self._ignored else tag for tag in tags)
            yield row._replace(values=(words, tags))


class Tagging(LabelledTask):
    name = "tag"
    head = TokenClassifier
    verbatim = True  # its offsets count the text's own characters
    main_score = "f1"

    def open(self, path: str, options: DataOptions) -> LabelledFile:
        if options.pair_column:
            raise InputError(_ONE_TEXT)
        columns = [options.text_column, options.label_column]
        file = open_tagged(Path(path), options.read_options, columns)
        return _WithoutIgnoredTags(file, options.ignore_label) if options.ignore_label else file

    def read(self, options: DataOptions) -> LabelledFiles:
        return _TaggedFiles(self, options)

    def classes_in(self, label: Value) -> Iterable[str]:
        return filter(None, label)

    def target(self, label: Value, classes: ClassNumbers) -> np.ndarray:
        return np.array([classes.number(tag) if tag else NO_LABEL for tag in label], np.int32)

    def metrics(self, guesses: np.ndarray, labels: np.ndarray, names: Sequence[str]) -> Scores:
        """As in CoNLL's evaluation, an entity is right if its type and both ends are."""
        guesses, labels = guesses[labels != NO_LABEL], labels[labels != NO_LABEL]
        is_word = labels != FIRST_TOKEN
        # An "O" between two sentences ends any entity.
        guessed, true = (
            set(entities(np.where(is_word, x, NO_LABEL).tolist(), names)) for x in (guesses, labels)
        )
        right = len(guessed & true)
        return {
            "f1": float(f1_score(*np.array([right, len(guessed), len(true)]))),
            "entity_precision": right / max(len(guessed), 1),
            "entity_recall": right / max(len(true), 1),
            "accuracy": float((guesses == labels).sum() / max(is_word.sum(), 1)),
        }

    def describe(self, summary: Mapping[str, Any]) -> str:
        return (
            f"entity F1 {shown(summary['f1'], '.2%')}, "
            f"word accuracy {shown(summary['accuracy'], '.2%')}, "
            f"held-out loss {shown(summary['eval_loss'])}"
        )

    def prediction_keys(self, names: Sequence[str]) -> Sequence[str]:
        return ("entities",)

    def predict(
        self, runner: Runner, rows: Sequence[Sequence[str]], names: Sequence[str]
    ) -> Pending[list[Prediction]]:
        """Each text's entities, with their characters and their words' mean probability."""
        if len(rows[0]) > 1:
            raise InputError(_ONE_TEXT)
        matches = [find_words(text) for (text,) in rows]
        has_token, logits = runner.start_words([spaced_as_found(found) for found in matches])

        def finish() -> list[Prediction]:
            probabilities, is_tagged = softmax(logits()), iter(has_token.tolist())
            tags, scores = probabilities.argmax(axis=1).tolist(), probabilities.max(axis=1).tolist()
            predictions, done = [], 0
            for found in matches:
                words = [word for word in found if next(is_tagged)]
                own, done = slice(done, done + len(words)), done + len(words)
                predictions.append({"entities": _located(words, tags[own], scores[own], names)})
            return predictions

        return finish

    def score_rows(
        self, runner: Runner, rows: Sequence[Row], targets: Sequence[ArrayLike]
    ) -> tuple[np.ndarray, Pending[np.ndarray]]:
        has_token, logits = runner.start_words([spaced(row.values[0]) for row in rows])
        # As in a batch, a place labelled FIRST_TOKEN stands before each sentence.
        word_starts = np.cumsum([0, *(len(row.values[0]) for row in rows[:-1])])
        starts = np.concatenate([[0], np.cumsum(has_token)])[word_starts]
        labels = np.insert(np.concatenate(targets)[has_token], starts, FIRST_TOKEN)
        return labels, lambda: np.insert(logits(), starts, 0, axis=0)


def _located(
    words: Sequence[re.Match[str]], tags: list[int], scores: list[float], names: Sequence[str]
) -> list[Prediction]:
    return [
        {
            "label": kind,
            "start": words[first].start(),
            "end": words[last].end(),
            "score": sum(scores[first : last + 1]) / (last + 1 - first),
        }
        for kind, first, last in entities(tags, names)
    ]


class Entity(NamedTuple):
    kind: str
    first: int  # word
    last: int


def entities(tags: Sequence[int], names: Sequence[str]) -> list[Entity]:
    """The entities in a sequence of tags, which are indices into `names`, or -1 for none."""
    parts = _prefixes_and_kinds(tuple(names))
    found: list[Entity] = []
    open_kind = None
    for index, tag in enumerate(tags):
        prefix, kind = parts[tag]
        if kind is not None and kind == open_kind and prefix in "IEL":
            found[-1] = found[-1]._replace(last=index)
        elif kind is not None:
            found.append(Entity(kind, index, index))
        open_kind = kind if prefix in "BI" else None
    return found


@functools.cache
def _prefixes_and_kinds(names: tuple[str, ...]) -> list[tuple[str, str | None]]:
    """For each tag, and last for -1. Without an "O", as in parts of speech, words stand alone."""
    bare = "I" if OUTSIDE in names else "S"
    parts: list[tuple[str, str | None]] = []
    for name in (*names, OUTSIDE):
        if name == OUTSIDE:
            parts.append((OUTSIDE, None))
        elif match := _PREFIXED.fullmatch(name):
            parts.append((match[1], match[2]))
        else:
            parts.append((name, "") if name in ("B", "I") else (bare, name))
    return parts
