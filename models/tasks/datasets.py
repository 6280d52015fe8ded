"""A run's batches, for the tasks that learn from separate examples."""

import abc
import hashlib
import logging
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Protocol

import numpy as np

from ..encoders.inputs import Batch
from .examples import Examples
from .task import DataOptions, draw

log = logging.getLogger(__name__)

_ROWS_AT_ONCE = 256  # whose targets may have a number for each of many classes


class _Labelling(Protocol):
    """What batches need of a `LabelledTask`."""

    no_label: ClassVar[float]

    def balanced_weights(self, labels: np.ndarray, counts: np.ndarray, rows: int) -> np.ndarray: ...

    def baseline(
        self, targets: Any, train: np.ndarray, held_out: np.ndarray
    ) -> dict[str, float]: ...

    def describe_labels(self, names: Sequence[str]) -> str: ...


class _Source(Protocol):
    """What batches need of `LabelledFiles`, whose module imports this one."""

    options: DataOptions
    labels: tuple[str, ...]
    class_counts: np.ndarray
    in_training_file: int

    @property
    def task(self) -> _Labelling: ...

    def split(self) -> tuple[np.ndarray, np.ndarray]: ...


class ExampleDataset(abc.ABC):
    """Batches of examples that are short enough to be packed, several to a row.

    Args:
        examples: the tokens of each sequence.
        training: the indices of the sequences to train on. With a second axis, each example has
            several sequences, which a batch always takes together.
        held_out: the indices of those to evaluate on.
        options: the run's.
    """

    digest: str

    def __init__(
        self, examples: Examples, training: np.ndarray, held_out: np.ndarray, options: DataOptions
    ) -> None:
        self._examples, self._options = examples, options
        self.training, self.held_out = training, held_out
        self.lengths, self.size = examples.lengths, len(training)
        used = np.concatenate([training.ravel(), held_out.ravel()])
        if truncated := int((examples.lengths < examples.full_lengths)[used].sum()):
            message = "truncated %d of %d examples to --seq-len %d; the longest has %d tokens"
            log.warning(message, truncated, len(used), options.seq_len, examples.full_lengths.max())
        self.facts: dict[str, float] = {"truncated": truncated}

    def chosen(self, step: int) -> np.ndarray:
        """The indices of a step's sequences."""
        drawn = draw(self.size, self._options.batch_size, self._options.seed, step)
        return self.training[drawn].ravel()

    def batch(self, step: int) -> Batch:
        return self.lay_out(self.chosen(step)[:, None], self._options.seq_len)

    def eval_batches(self) -> Iterator[Batch]:
        size = self._options.batch_size
        slots = np.pad(self.held_out.ravel(), (0, -self.held_out.size % size), constant_values=-1)
        for part in slots.reshape(-1, size, 1):
            yield self.lay_out(part, self._options.seq_len)

    @abc.abstractmethod
    def lay_out(self, slots: np.ndarray, row_length: int) -> Batch:
        """A batch with its `labels`. `slots` is (rows, slots), as for `Examples.lay_out`."""


class LabelledDataset(ExampleDataset):
    """Batches of labelled examples.

    Args:
        source: the files.
        examples: their tokens.
        labels: a target for each example.
        tokens_digest: changes when the tokens do.
        parts: the indices to train on and to hold out, if they are not the files' rows.
    """

    def __init__(
        self,
        source: _Source,
        examples: Examples,
        labels: Any,
        tokens_digest: str,
        parts: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> None:
        super().__init__(examples, *(parts or source.split()), source.options)
        self._task, self._names, self._labels = source.task, source.labels, labels
        self._counts = source.class_counts, source.in_training_file
        digest = hashlib.sha256(tokens_digest.encode())
        for start in range(0, len(labels), _ROWS_AT_ONCE):
            digest.update(labels[np.arange(start, min(start + _ROWS_AT_ONCE, len(labels)))])
        self.digest = digest.hexdigest()
        self.facts |= self._task.baseline(labels, self.training, self.held_out)

    def __str__(self) -> str:
        labels = self._task.describe_labels(self._names)
        return f"{self.size:,} examples and {len(self.held_out):,} held out, {labels}"

    def lay_out(self, slots: np.ndarray, row_length: int) -> Batch:
        batch = self._with_labels(slots, row_length)
        if self._options.class_weights == "balanced":
            weights = self._task.balanced_weights(batch["labels"], *self._counts)
            batch["label_weights"] = weights.astype(np.float32)
        return batch

    def _with_labels(self, slots: np.ndarray, row_length: int) -> Batch:
        labels = self._labels[slots]
        labels[slots < 0] = self._task.no_label
        return self._examples.lay_out(slots, row_length) | {"labels": labels}
