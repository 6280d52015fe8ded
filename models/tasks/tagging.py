"""A tag for each word, such as B-PER or NOUN. A word's first token carries it."""

from __future__ import annotations

import itertools
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from ..data.corpus import Piece, split_document
from ..data.head_labels import HeadLabels
from ..data.labels import label_key
from ..data.table import Row, Value
from ..data.tag_schemes import check_scheme, entities, marks_entities
from ..data.tagged import open_tagged
from ..data.token_cache import TokenStream
from ..data.tokenizer import Tokenizer
from ..data.words import find_words, spaced, spaced_as_found
from ..encoders.inputs import Batch
from ..encoders.modules import TokenClassifier
from ..errors import InputError
from .datasets import LabelledDataset
from .examples import FIRST_TOKEN, NO_LABEL, Examples
from .labelled import ClassNumbers, LabelledFile, LabelledFiles, LabelledTask
from .runner import Pending, Runner
from .scoring import class_counts, class_scores, detection_scores, softmax
from .task import DataOptions, Prediction, Scores, Tally, shown

log = logging.getLogger(__name__)

_ONE_TEXT = "a tagger reads one text, not a pair"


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
        starts, ends = bounds[:-1], bounds[1:]
        # Held-out sentences are read whole, in consecutive windows, as `evaluate` reads them.
        (training, held_out), room = self.split(), self.options.seq_len - 2
        windows = np.array(
            [
                (start, min(start + room, ends[row]), start > starts[row])
                for row in held_out
                for start in range(starts[row], max(ends[row], starts[row] + 1), room)
            ]
        )
        parts = training, len(starts) + np.arange(len(windows))
        goes_on = np.append(np.zeros(len(starts), bool), windows[:, 2] > 0)
        starts, ends = np.append(starts, windows[:, 0]), np.append(ends, windows[:, 1])
        examples = Examples(
            tokens, starts[:, None], (ends - starts)[:, None], tokenizer, self.options.seq_len
        )
        dataset = _TaggedDataset(self, examples, labels, stream.digest, parts)
        dataset.goes_on = goes_on
        return dataset


class _TaggedDataset(LabelledDataset):
    """It has a label for each token, and under "label_places" the example that a token is in."""

    goes_on: np.ndarray  # which examples continue the sentence of the one before

    def _with_labels(self, slots: np.ndarray, row_length: int) -> Batch:
        batch = self._examples.lay_out(slots, row_length, self._labels)
        places = np.take_along_axis(slots, np.maximum(batch["segment_ids"] - 1, 0), axis=1)
        batch["labels"][(batch["labels"] == FIRST_TOKEN) & self.goes_on[places]] = NO_LABEL
        return batch | {"label_places": places.astype(np.int32)}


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
    flags = ("label_column", "ignore_label", "label_names", "class_weights")
    main_scores = ("f1", "accuracy")

    def open(self, path: str, options: DataOptions) -> LabelledFile:
        columns = [options.text_column, options.label_column]
        file = open_tagged(Path(path), options.read_options, columns)
        return _WithoutIgnoredTags(file, options.ignore_label) if options.ignore_label else file

    def read(self, options: DataOptions) -> LabelledFiles:
        files = _TaggedFiles(self, options)
        check_scheme(files.labels, list(itertools.compress(files.labels, files.class_counts)))
        return files

    def classes_in(self, label: Value) -> Iterable[str]:
        return filter(None, label)

    def target(self, label: Value, classes: ClassNumbers) -> np.ndarray:
        return np.array([classes.number(tag) if tag else NO_LABEL for tag in label], np.int32)

    def guesses(self, logits: jax.Array, batch: Batch) -> dict[str, jax.Array]:
        places = {"places": batch["label_places"]} if "label_places" in batch else {}
        return super().guesses(logits, batch) | places

    def metrics(self, tally: Tally, names: Sequence[str]) -> Scores:
        """As in CoNLL's evaluation, an entity is right if its type and both ends are."""
        kept = np.flatnonzero(tally["labels"] != NO_LABEL)
        if "places" in tally:  # packing has moved the windows of a sentence apart
            kept = kept[np.argsort(tally["places"][kept], kind="stable")]
        guesses, labels = tally["guesses"][kept], tally["labels"][kept]
        is_word = labels != FIRST_TOKEN
        if marks_entities(names):
            # An "O" between two sentences ends any entity.
            guessed, true = (
                set(entities(np.where(is_word, x, NO_LABEL).tolist(), names))
                for x in (guesses, labels)
            )
            found = [Counter(x.kind for x in some) for some in (guessed & true, guessed, true)]
            names = sorted({*found[1], *found[2]})
            counts = np.array([[some[kind] for kind in names] for some in found])
            overall = detection_scores(*counts.sum(axis=1))
        else:
            counts = class_counts(guesses[is_word], labels[is_word], len(names))
            overall = detection_scores(0, 0, 0)
        return {
            "f1": overall["f1"],
            "entity_precision": overall["precision"],
            "entity_recall": overall["recall"],
            "accuracy": float((guesses == labels)[is_word].mean()) if is_word.any() else None,
            "classes": class_scores(names, *counts),
        }

    def describe(self, summary: Mapping[str, Any]) -> str:
        found = "no entity score (the tags mark none; --label-names names numbered ones)"
        if summary["f1"] is not None:
            found = f"entity F1 {summary['f1']:.2%}"
        return (
            f"{found}, word accuracy {shown(summary['accuracy'], '.2%')}, "
            f"held-out loss {shown(summary['eval_loss'])}"
        )

    def evaluate(
        self, runner: Runner, options: DataOptions, names: Sequence[str]
    ) -> tuple[int, Scores]:
        file = self.open_named(options.data or "", options)
        tags = {tag for row in file.rows() for tag in self.classes_in(row.values[-1])}
        numbers = map(HeadLabels(names, file.stored_names()).find, tags)
        check_scheme(names, [names[number] for number in numbers if number is not None])
        if not marks_entities(names):
            log.info("the tags mark no entities; --label-names names numbered ones")
        return super().evaluate(runner, options, names)

    def prediction_keys(self, names: Sequence[str]) -> Sequence[str]:
        return ("entities",)

    def predict(
        self, runner: Runner, rows: Sequence[Sequence[str]], names: Sequence[str]
    ) -> Pending[list[Prediction]]:
        """Each text's entities, with their characters and their words' mean probability."""
        if len(rows[0]) > 1:
            raise InputError(_ONE_TEXT)
        # A head may have spare outputs, such as X or [PAD], which are in no scheme.
        check_scheme(names, [name for name in names if re.match(r".[-_].", name)])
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
        self, runner: Runner, rows: Sequence[Sequence[Any]], targets: Sequence[ArrayLike]
    ) -> tuple[np.ndarray, Pending[np.ndarray]]:
        has_token, logits = runner.start_words([spaced(words) for (words,) in rows])
        # As in a batch, a place labelled FIRST_TOKEN stands before each sentence.
        word_starts = np.cumsum([0, *(len(words) for (words,) in rows[:-1])])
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
