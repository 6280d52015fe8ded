"""What the tasks that learn from a labelled file share: its rows, its classes and its batches."""

from __future__ import annotations

import abc
import hashlib
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, Protocol

import numpy as np
from numpy.typing import ArrayLike

from ..data.corpus import Piece, split_document
from ..data.labels import MAX_CLASSES, Classes, without_labels
from ..data.table import Row, Table, Value
from ..data.token_cache import TokenStream
from ..data.tokenizer import Tokenizer
from ..encoders.inputs import Batch
from ..encoders.modules import Model, SequenceClassifier
from ..errors import InputError
from .examples import NO_LABEL, Examples
from .runner import Pending, Runner
from .task import DataOptions, Prediction, Task, draw, split

log = logging.getLogger(__name__)


class ClassNumbers(Protocol):
    """A training file's classes, or a trained head's."""

    names: tuple[str, ...]

    def number(self, label: str) -> int: ...


class LabelledFile(Protocol):
    def identity(self) -> object:
        """A value for JSON that changes when the rows may have."""

    def stored_names(self) -> Sequence[str]:
        """The classes that the file itself lists, if it does."""

    def rows(self) -> Iterator[Row]:
        """The rows to learn from. Their values are the texts, and then the label."""


class LabelledTable:
    """The text and label columns of a table."""

    def __init__(self, path: str, options: DataOptions) -> None:
        self.table = Table(path, options.read_options)
        self.options = options
        self.columns = [*options.text_columns, options.label_column]

    def __str__(self) -> str:
        return str(self.table)

    def identity(self) -> object:
        return [type(self).__name__, self.table.identity(), self.columns, self.options.ignore_label]

    def stored_names(self) -> Sequence[str]:
        names = self.table.class_names(self.columns[-1])
        return [name for name in names if name not in self.options.ignore_label]

    def rows(self) -> Iterator[Row]:
        rows = self.table.complete_rows(self.columns)
        return without_labels(rows, self.options.ignore_label, self.table)


class LabelledTask(Task):
    """A task whose every row has a label. By default, that is one for the row's text or pair."""

    head: ClassVar[type[Model]] = SequenceClassifier
    verbatim: ClassVar[bool] = False  # whether `predict` keeps spaces and separate accents
    no_label: ClassVar[float] = NO_LABEL  # the target of a slot that holds no example
    target_dtype: ClassVar[type[np.generic]] = np.int32

    def open(self, path: str, options: DataOptions) -> LabelledFile:
        return LabelledTable(path, options)

    def read(self, options: DataOptions) -> LabelledFiles:
        return LabelledFiles(self, options)

    def classes_in(self, label: Value) -> Iterable[str]:
        """The classes that a row's label names. A malformed label is an InputError."""
        return [str(label)]

    def classes(
        self, counts: Counter[str], first_seen: dict[str, str], file: LabelledFile
    ) -> ClassNumbers:
        """The head's outputs, given each class's count in the training file and its first place."""
        return Classes(counts, first_seen, file, file.stored_names())

    @abc.abstractmethod
    def target(self, label: Value, classes: ClassNumbers) -> ArrayLike:
        """A row's label as `losses` takes it."""

    def baseline(
        self, targets: np.ndarray, train: np.ndarray, held_out: np.ndarray
    ) -> dict[str, float]:
        """The held-out score of a model that reads no text, given the two sets' indices."""
        return {}

    def describe_labels(self, names: Sequence[str]) -> str:
        listed = ", ".join(names[:8]) + (", ..." if len(names) > 8 else "")
        return f"in {len(names):,} classes ({listed})"

    @abc.abstractmethod
    def prediction_keys(self, names: Sequence[str]) -> Sequence[str]:
        """The keys of each prediction that `predict` gives for a head with these labels."""

    def predictions(self, logits: np.ndarray, names: Sequence[str]) -> list[Prediction]:
        """What `predict` says of each row of `logits`, (examples, labels)."""
        raise NotImplementedError

    def predict(
        self, runner: Runner, rows: Sequence[Sequence[str]], names: Sequence[str]
    ) -> Pending[list[Prediction]]:
        """A prediction for each row of one text or two."""
        logits = runner.start_texts(rows)
        return lambda: self.predictions(logits(), names)

    def score_rows(
        self, runner: Runner, rows: Sequence[Row], targets: Sequence[ArrayLike]
    ) -> tuple[np.ndarray, Pending[np.ndarray]]:
        """The labels and the logits that `tally` takes, for a file's rows and their targets."""
        logits = runner.start_texts([list(map(str, row.values[:-1])) for row in rows])
        return np.array(targets, self.target_dtype), logits


def at_row(file: object, row: Row, parse: Callable[..., Any], *arguments: object) -> Any:
    """`parse(label, *arguments)`, with the row's place in any InputError."""
    try:
        return parse(row.values[-1], *arguments)
    except InputError as error:
        raise InputError(f"{file}, {row.place}: {error}") from None


class LabelledFiles:
    """The training file's examples followed by the evaluation file's."""

    def __init__(self, task: LabelledTask, options: DataOptions) -> None:
        self.task, self.options = task, options
        self.files = [
            task.open(path, options) for path in (options.data, options.eval_data) if path
        ]
        self.row_labels: list[Value] = []
        counts: Counter[str] = Counter()
        first_seen: dict[str, str] = {}
        for file in self.files:
            is_training = file is self.files[0]
            for row in file.rows():
                self.row_labels.append(row.values[-1])
                for name in at_row(file, row, task.classes_in):
                    if is_training:
                        counts[name] += 1
                    if name not in first_seen:
                        first_seen[name] = f"{file}, {row.place}"
                if len(first_seen) > MAX_CLASSES:  # which is refused below
                    break
            if is_training:
                self.in_training_file = len(self.row_labels)
        self.classes = task.classes(counts, first_seen, self.files[0])
        self.labels = self.classes.names
        if len(self.row_labels) < 2:
            raise InputError(f"{self} has one row; training and evaluation need one each")

    def __str__(self) -> str:
        return str(self.files[0])

    def identity(self) -> object:
        return [file.identity() for file in self.files]

    def pieces(self) -> Iterator[Piece]:
        for file in self.files:
            for row in file.rows():
                for text in row.values[:-1]:
                    yield from split_document(str(text))

    def targets(self) -> np.ndarray:
        """Each row's label as the loss takes it."""
        known = {label: self.task.target(label, self.classes) for label in set(self.row_labels)}
        return np.array([known[label] for label in self.row_labels], self.task.target_dtype)

    def dataset(self, stream: TokenStream, tokenizer: Tokenizer) -> LabelledDataset:
        texts_each, max_length = len(self.options.text_columns), self.options.seq_len
        examples = Examples.from_stream(stream, texts_each, tokenizer, max_length)
        return LabelledDataset(self, examples, self.targets(), stream.digest)


class LabelledDataset:
    """Batches of labelled examples.

    Args:
        source: the files.
        examples: their tokens.
        labels: a target for each example.
        tokens_digest: changes when the tokens do.
    """

    def __init__(
        self, source: LabelledFiles, examples: Examples, labels: np.ndarray, tokens_digest: str
    ) -> None:
        self._task, self._options, self._names = source.task, source.options, source.labels
        self._examples, self._labels = examples, labels
        self.lengths = examples.lengths
        self.digest = hashlib.sha256(tokens_digest.encode() + labels.tobytes()).hexdigest()

        count, options = len(examples), source.options
        if truncated := int((examples.lengths < examples.full_lengths).sum()):
            message = "truncated %d of %d examples to --seq-len %d; the longest has %d tokens"
            log.warning(message, truncated, count, options.seq_len, examples.full_lengths.max())
        if options.eval_data:
            self.training, self.held_out = np.split(np.arange(count), [source.in_training_file])
        else:
            self.training, self.held_out = split(count, max(round(count * options.held_out), 1))
        self.size = len(self.training)
        self.facts = self._task.baseline(labels, self.training, self.held_out)
        self.facts["truncated"] = truncated

    def __str__(self) -> str:
        labels = self._task.describe_labels(self._names)
        return f"{self.size:,} examples and {len(self.held_out):,} held out, {labels}"

    def chosen(self, step: int) -> np.ndarray:
        """The indices of a step's examples."""
        return self.training[draw(self.size, self._options.batch_size, self._options.seed, step)]

    def batch(self, step: int) -> Batch:
        return self.lay_out(self.chosen(step)[:, None], self._options.seq_len)

    def eval_batches(self) -> Iterator[Batch]:
        size = self._options.batch_size
        slots = np.pad(self.held_out, (0, -len(self.held_out) % size), constant_values=-1)
        for part in slots.reshape(-1, size, 1):
            yield self.lay_out(part, self._options.seq_len)

    def lay_out(self, slots: np.ndarray, row_length: int) -> Batch:
        """A batch with its `labels`. `slots` is (rows, slots), as for `Examples.lay_out`."""
        labels = self._labels[slots]
        labels[slots < 0] = self._task.no_label
        return self._examples.lay_out(slots, row_length) | {"labels": labels}
