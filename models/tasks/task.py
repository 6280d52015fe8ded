"""What the trainer and the commands need from a task, and the order of a run's examples."""

from __future__ import annotations

import abc
import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Protocol, Self, TypeAlias

import jax
import numpy as np

from ..data.table import ReadOptions
from ..data.token_cache import Documents, TokenStream
from ..data.tokenizer import Tokenizer
from ..encoders.inputs import Batch
from ..encoders.modules import Model
from ..encoders.tensor_names import Params
from .scoring import cross_entropy

Prediction: TypeAlias = dict[str, Any]  # for one row, ready for JSON
Scores: TypeAlias = dict[str, float | None]  # None where a score is undefined

# Independent random streams. The split ignores the run's seed, so that seeds can be compared.
SPLIT_STREAM, ORDER_STREAM, MASK_STREAM, EVAL_MASK_STREAM = range(4)


@dataclasses.dataclass(frozen=True)
class DataOptions:
    """The settings that decide a task's rows and batches, under their names in `Settings`."""

    text: tuple[str, ...] = ()
    data: str | None = None
    eval_data: str | None = None
    text_column: str = "text"
    pair_column: str | None = None
    label_column: str = "label"
    ignore_label: tuple[str, ...] = ()
    read_options: ReadOptions = dataclasses.field(default_factory=ReadOptions)
    held_out: float = 0.05
    batch_size: int = 32
    seq_len: int = 128
    seed: int = 0

    @classmethod
    def of(cls, settings: object) -> Self:
        return cls(*(getattr(settings, field.name) for field in dataclasses.fields(cls)))

    @property
    def text_columns(self) -> list[str]:
        return [self.text_column, *filter(None, [self.pair_column])]


class Dataset(Protocol):
    """A run's examples as batches."""

    size: int  # training examples
    digest: str  # changes when the data does
    facts: dict[str, float]  # for the summary, such as the score of a model that reads no text

    def batch(self, step: int) -> Batch:
        """A function of the seed and `step` alone, so the step is the position in the data."""

    def eval_batches(self) -> Iterator[Batch]:
        """The held-out examples, in batches of the training shape."""


class TaskFiles(Documents, Protocol):
    """A task's files, checked and ready to be tokenized."""

    labels: tuple[str, ...]  # the names of the head's outputs, if it is a classifier

    def dataset(self, stream: TokenStream, tokenizer: Tokenizer) -> Dataset:
        """The batches, given the tokens of `pieces()`."""


class Task(abc.ABC):
    """Something to train for. It has no state, so one instance serves every run.

    Logits and labels may have any leading axes. By default a label is a class number, and a
    negative one marks a place that holds no example.
    """

    name: ClassVar[str]  # for --task
    head: ClassVar[type[Model]]  # what it puts on the encoder
    problem_type: ClassVar[str | None] = None  # for the exported config.json
    fixed_labels: ClassVar[tuple[str, ...]] = ()  # its outputs' names, if no file decides them
    reads_text: ClassVar[bool] = False  # whether it reads --text, or else --data
    main_score: ClassVar[str | None] = None  # what --keep-best maximizes; None for the least loss

    def for_data(self, options: DataOptions) -> Task:
        """This task, unless the files show that a related one is meant."""
        return self

    @abc.abstractmethod
    def read(self, options: DataOptions) -> TaskFiles:
        """Open the files and refuse bad ones."""

    def loss(
        self, model: Model, params: Params, batch: Batch, key: jax.Array | None = None
    ) -> jax.Array:
        """The batch's summed loss. With a `key` for dropout, the model is in training."""
        return self.losses(self.outputs(model, params, batch, key), batch["labels"]).sum()

    def count(self, labels: jax.Array) -> jax.Array:
        """How many terms that sum has."""
        return (labels >= 0).sum()

    def outputs(
        self, model: Model, params: Params, batch: Batch, key: jax.Array | None
    ) -> jax.Array:
        """What `losses` and `tally` take: by default, the model's logits."""
        return run_model(model, params, batch, key)

    def losses(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        """Each label's loss, and 0 where there is none."""
        return cross_entropy(logits, labels)

    def guess(self, logits: jax.Array) -> jax.Array:
        """The labels that the logits predict, in the shape of the true ones."""
        return logits.argmax(axis=-1)

    def metrics(self, guesses: np.ndarray, labels: np.ndarray, names: Sequence[str]) -> Scores:
        """Scores beside the loss, from all guesses and labels, flattened."""
        return {}

    @abc.abstractmethod
    def describe(self, summary: Mapping[str, Any]) -> str:
        """A line that sums up a finished run, from its scores and its dataset's facts."""

    def tally(self, logits: jax.Array, labels: jax.Array) -> dict[str, jax.Array]:
        """What `scores` needs to know of one batch."""
        sums = {"loss_sum": self.losses(logits, labels).sum(), "count": self.count(labels)}
        return sums | {"guesses": self.guess(logits), "labels": labels}

    def scores(self, tallies: Sequence[Mapping[str, np.ndarray]], names: Sequence[str]) -> Scores:
        """`eval_loss` and the metrics of all batches. None are given if the loss is not finite."""
        loss, count = (sum(part[key].item() for part in tallies) for key in ("loss_sum", "count"))
        guesses, labels = (
            np.concatenate([part[key].ravel() for part in tallies]) for key in ("guesses", "labels")
        )
        metrics = self.metrics(guesses, labels, names)
        if not math.isfinite(loss):
            return dict.fromkeys(["eval_loss", *metrics])
        return {"eval_loss": loss / max(count, 1), **metrics}


def run_model(
    model: Model, params: Params, batch: Batch, key: jax.Array | None, **options: Any
) -> Any:
    rngs = {} if key is None else {"dropout": key}
    return model.apply({"params": params}, batch, train=key is not None, rngs=rngs, **options)


def shown(value: float | None, form: str = ".3f") -> str:
    return "not finite" if value is None else format(value, form)


def split(count: int, held_out: int) -> tuple[np.ndarray, np.ndarray]:
    """Sorted indices of training and of held-out examples."""
    chosen = np.zeros(count, bool)
    chosen[np.random.default_rng([SPLIT_STREAM]).choice(count, held_out, replace=False)] = True
    return np.flatnonzero(~chosen), np.flatnonzero(chosen)


def draw(count: int, batch_size: int, seed: int, step: int) -> np.ndarray:
    """The indices for `step`: each epoch is a fresh shuffle, and a batch may span several."""
    epochs, places = np.divmod(step * batch_size + np.arange(batch_size, dtype=np.int64), count)
    return np.concatenate(
        [_shuffle(count, seed, int(epoch))[places[epochs == epoch]] for epoch in np.unique(epochs)]
    )


@functools.lru_cache(maxsize=2)
def _shuffle(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([ORDER_STREAM, seed, epoch]).permutation(count)
