"""What the tasks that learn from a labelled file share: its rows and its classes."""

from __future__ import annotations

import abc
import dataclasses
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, Protocol

import jax
import numpy as np
from numpy.typing import ArrayLike

from ..data.corpus import Piece, split_document
from ..data.head_labels import HeadLabels
from ..data.labels import MAX_CLASSES, Classes, label_key, without_labels
from ..data.table import Row, Table, Value
from ..data.token_cache import TokenStream
from ..data.tokenizer import Tokenizer
from ..encoders.config import EncoderConfig
from ..encoders.modules import Model, SequenceClassifier
from ..errors import InputError
from ..sentence_files import with_prompt
from .datasets import LabelledDataset
from .examples import NO_LABEL, Examples
from .runner import Pending, Runner
from .task import DataOptions, Prediction, Scores, Tally, Task, split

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


class _NamedNumbers:
    """A file whose labels 0, 1, 2 and so on stand for `--label-names`."""

    def __init__(self, file: LabelledFile, options: DataOptions, kept: Sequence[str]) -> None:
        self._file, self._options, self._kept = file, options, kept
        self._names = {name.casefold(): name for name in options.label_names}

    def __str__(self) -> str:
        return str(self._file)

    def identity(self) -> object:
        return self._file.identity()

    def stored_names(self) -> Sequence[str]:
        return self._kept

    def rows(self) -> Iterator[Row]:
        for row in self._file.rows():
            yield row._replace(values=(*row.values[:-1], at_row(self, row, self._named)))

    def _named(self, label: Value) -> Value:
        return tuple(map(self._name, label)) if isinstance(label, tuple) else self._name(label)

    def _name(self, label: str) -> str:
        names, number = self._options.label_names, class_number(label)
        if number is not None and 0 <= number < len(names):
            return names[number]
        if label and label.casefold() not in self._names:
            raise InputError(
                f"the label {label[:60]!r} is none of the numbers 0 to {len(names) - 1} that "
                "--label-names names; give a name for each from 0 on, or add --ignore-label"
            )
        return self._names.get(label.casefold(), label)


def class_number(label: str) -> int | None:
    """The whole number that a label spells, if it does."""
    key = label_key(label)
    return int(key) if key.isascii() and key.removeprefix("-").isdecimal() else None


class LabelledTask(Task):
    """A task whose every row has a label. By default, that is one for the row's text or pair."""

    head: ClassVar[type[Model]] = SequenceClassifier
    flags: ClassVar[tuple[str, ...]] = ("pair_column", "label_column", "ignore_label", "prompt")
    no_label: ClassVar[float] = NO_LABEL  # the target of a slot that holds no example
    target_dtype: ClassVar[type[np.generic]] = np.int32

    def open(self, path: str, options: DataOptions) -> LabelledFile:
        return LabelledTable(path, options)

    def open_named(self, path: str, options: DataOptions) -> LabelledFile:
        """As `open`, with `--label-names` in place of numbers."""
        if not options.label_names:
            return self.open(path, options)
        # --ignore-label may give a label's number or its name. As in a file, numbers come first.
        names = options.label_names
        numbers = {name.casefold(): number for number, name in enumerate(names)}
        numbers |= {str(number): number for number in range(len(names))}

        def number_of(label: str) -> int | None:
            return numbers.get(label_key(label), numbers.get(label.casefold()))

        left_out = set(map(number_of, options.ignore_label)) - {None}
        spellings = [x for x in (*map(str, range(len(names))), *names) if number_of(x) in left_out]
        ignored = tuple(dict.fromkeys([*options.ignore_label, *spellings]))
        file = self.open(path, dataclasses.replace(options, ignore_label=ignored))
        return _NamedNumbers(file, options, [x for n, x in enumerate(names) if n not in left_out])

    def suits_labels(self, options: DataOptions) -> bool:
        names = options.label_names
        if not names or options.class_columns:
            return not names
        known = {*map(str.casefold, names), *map(str, range(len(names)))}
        known |= {label_key(label).casefold() for label in options.ignore_label}
        rows = self.open(options.data or "", options).rows()
        labels = {label for row in rows for label in self.classes_in(row.values[-1])}
        return all(x.casefold() in known or label_key(x).casefold() in known for x in labels)

    def exported(self, config: EncoderConfig, options: DataOptions) -> EncoderConfig:
        return with_prompt(config, options.prompt)

    def read(self, options: DataOptions) -> LabelledFiles:
        return LabelledFiles(self, options)

    def for_head(self, head: Sequence[str], labels: Sequence[str]) -> tuple[Task, tuple[str, ...]]:
        """A file that only numbers a saved head's classes takes over their names."""
        has_names = all(class_number(name.removeprefix("LABEL_")) is None for name in head)
        is_numbered = list(labels) == list(map(str, range(len(head))))
        return self, tuple(head if has_names and is_numbered else labels)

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

    def balanced_weights(self, labels: np.ndarray, counts: np.ndarray, rows: int) -> np.ndarray:
        """Each label's weight, so that all classes weigh the same.

        Args:
            labels: a batch's targets.
            counts: how often the training file has each class.
            rows: the rows of that file.
        """
        return (counts.sum() / np.count_nonzero(counts) / np.maximum(counts, 1))[labels.clip(0)]

    def baseline(self, targets: Any, train: np.ndarray, held_out: np.ndarray) -> dict[str, float]:
        """The held-out score of a model that reads no text, given the two sets' indices."""
        return {}

    def describe_labels(self, names: Sequence[str]) -> str:
        listed = ", ".join(names[:8]) + (", ..." if len(names) > 8 else "")
        return f"in {len(names):,} classes ({listed})"

    def predictions(self, logits: np.ndarray, names: Sequence[str]) -> list[Prediction]:
        """What `predict` says of each row of `logits`, (examples, labels)."""
        raise NotImplementedError

    def predict(
        self, runner: Runner, rows: Sequence[Sequence[str]], names: Sequence[str]
    ) -> Pending[list[Prediction]]:
        logits = runner.start_texts(rows)
        return lambda: self.predictions(logits(), names)

    def evaluate(
        self, runner: Runner, options: DataOptions, names: Sequence[str]
    ) -> tuple[int, Scores]:
        file = self.open_named(options.data or "", options)
        classes = HeadLabels(names, file.stored_names())
        count = 0
        for row in file.rows():  # a bad last row must not wait for all the others
            at_row(file, row, self.target, classes)
            count += 1
        if classes.by_number:
            pairs = [f"{n} as {names[n]}" for n in sorted(classes.by_number)]
            log.info("reading %s%s", ", ".join(pairs[:6]), ", ..." if len(pairs) > 6 else "")
        tally = jax.jit(self.tally)

        def start(chunk: list[Row]) -> Pending[Tally]:
            targets = [self.target(row.values[-1], classes) for row in chunk]
            texts = [options.prompted(row.values[:-1]) for row in chunk]  # type: ignore[arg-type]
            labels, logits = self.score_rows(runner, texts, targets)
            return lambda: jax.device_get(tally(logits(), {"labels": labels}))

        def size(row: Row) -> int:
            return sum(len(v) if isinstance(v, str) else 5 * len(v) for v in row.values[:-1])

        return count, self.scores(runner.in_chunks(file.rows(), size, start, count), names)

    def score_rows(
        self, runner: Runner, rows: Sequence[Sequence[Any]], targets: Sequence[ArrayLike]
    ) -> tuple[np.ndarray, Pending[np.ndarray]]:
        """The labels and the logits that `tally` takes, for rows' texts and their targets."""
        return np.array(targets, self.target_dtype), runner.start_texts(rows)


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
            task.open_named(path, options) for path in (options.data, options.eval_data) if path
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
        self.class_counts = np.zeros(len(self.labels))
        for name, count in counts.items():
            self.class_counts[self.classes.number(name)] += count
        if len(self.row_labels) < 2:
            raise InputError(f"{self} has one row; training and evaluation need one each")

    def __str__(self) -> str:
        return str(self.files[0])

    def identity(self) -> object:
        return [self.options.prompt, *(file.identity() for file in self.files)]

    def pieces(self) -> Iterator[Piece]:
        for file in self.files:
            for row in file.rows():
                for text in self.options.prompted(list(map(str, row.values[:-1]))):
                    yield from split_document(text)

    def targets(self) -> Any:
        """Each row's label as the loss takes it, in an array or what is indexed like one."""
        known = {label: self.task.target(label, self.classes) for label in set(self.row_labels)}
        return np.array([known[label] for label in self.row_labels], self.task.target_dtype)

    def split(self) -> tuple[np.ndarray, np.ndarray]:
        """The indices of the rows to train on, and of those that are held out."""
        count = len(self.row_labels)
        if self.options.eval_data:
            return np.arange(self.in_training_file), np.arange(self.in_training_file, count)
        return split(count, max(round(count * self.options.held_out), 1))

    def dataset(self, stream: TokenStream, tokenizer: Tokenizer) -> LabelledDataset:
        texts_each, max_length = len(self.options.text_columns), self.options.seq_len
        examples = Examples.from_stream(stream, texts_each, tokenizer, max_length)
        return LabelledDataset(self, examples, self.targets(), stream.digest)
