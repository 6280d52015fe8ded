"""What the trainer and the commands need from a task, and the order of a run's examples."""

from __future__ import annotations

import abc
import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Protocol, Self, TypeAlias

import jax
import numpy as np

from ..data.table import ReadOptions
from ..data.token_cache import Documents, TokenStream
from ..data.tokenizer import Tokenizer
from ..encoders.config import EncoderConfig
from ..encoders.inputs import Batch
from ..encoders.modules import Model
from ..encoders.tensor_names import Params
from ..errors import InputError
from ..sentence_files import Embedding
from .runner import Pending, Pool, Runner
from .scoring import cross_entropy

Prediction: TypeAlias = dict[str, Any]  # for one row, ready for JSON
# Numbers, with None for one that has no meaning here. Under "classes", each class has its own.
Scores: TypeAlias = dict[str, Any]
# What is known of a batch. Over batches, values named "..._sum" are added and the others joined.
Tally: TypeAlias = Mapping[str, Any]

# Independent random streams. The split ignores the run's seed, so that seeds can be compared.
SPLIT_STREAM, ORDER_STREAM, MASK_STREAM, EVAL_MASK_STREAM = range(4)
NO_COLUMN = "none"  # as a column's name, for a column that a model or a file would bring in
ANY_COLUMN = "auto"  # as an embedder's label column: one with a usual name, if the file has it
# A task that does not name one of these in `flags` refuses it.
OPTIONAL_FLAGS = (
    *("pair_column", "negative_column", "label_column", "class_columns"),
    *("ignore_label", "label_names", "class_weights", "prompt", "pair_prompt"),
)


@dataclasses.dataclass(frozen=True)
class DataOptions:
    """The settings that decide a task's rows and batches, under their names in `Settings`."""

    text: tuple[str, ...] = ()
    data: str | None = None
    eval_data: str | None = None
    text_column: str = "text"
    pair_column: str | None = None
    negative_column: tuple[str, ...] = ()
    label_column: str = "label"
    class_columns: tuple[str, ...] = ()  # a --label-column with several names
    ignore_label: tuple[str, ...] = ()
    label_names: tuple[str, ...] = ()
    class_weights: str = "none"
    prompt: str = ""
    pair_prompt: str = ""
    read_options: ReadOptions = dataclasses.field(default_factory=ReadOptions)
    held_out: float = 0.05
    batch_size: int = 32
    seq_len: int = 128
    seed: int = 0

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        """From settings by name. Those that are missing or None keep their defaults."""
        values: dict[str, Any] = {
            k: tuple(x) if isinstance(x, list) else x for k, x in settings.items() if x is not None
        }
        values["read_options"] = ReadOptions(
            values.get("encoding"), values.get("columns", ()), values.get("quoting")
        )
        if isinstance(names := values.get("label_column"), tuple):
            values |= {"label_column": names[0], "class_columns": names if names[1:] else ()}
        for key in "pair_column", "negative_column":
            if values.get(key) in (NO_COLUMN, (NO_COLUMN,)):
                del values[key]
        return cls(**{x.name: values[x.name] for x in dataclasses.fields(cls) if x.name in values})

    @property
    def text_columns(self) -> list[str]:
        return [self.text_column, *filter(None, [self.pair_column])]

    def prompted(self, texts: Sequence[str]) -> Sequence[str]:
        """A row's texts, with the prompt before the first."""
        return [self.prompt + texts[0], *texts[1:]] if self.prompt else texts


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
    """Something to train for. It never changes, so one instance may serve many runs.

    Logits and labels may have any leading axes. By default a label is a class number, and a
    negative one marks a place that holds no example.
    """

    name: ClassVar[str]  # for --task
    head: ClassVar[type[Model]]  # what it puts on the encoder
    problem_type: ClassVar[str | None] = None  # for the exported config.json
    fixed_labels: ClassVar[tuple[str, ...]] = ()  # its outputs' names, if no file decides them
    flags: ClassVar[tuple[str, ...]] = ()  # those of OPTIONAL_FLAGS that it takes
    usual_columns: ClassVar[Mapping[str, Any]] = {}  # defaults of its own, by their settings' names
    reads_text: ClassVar[bool] = False  # whether it reads --text, or else --data
    verbatim: ClassVar[bool] = False  # whether `predict` keeps spaces and separate accents
    main_scores: tuple[str, ...] = ()  # what --keep-best maximizes, before the loss
    # Published models can do it already: a run keeps their length, and scores them as they came.
    refines: ClassVar[bool] = False
    compares_examples: ClassVar[bool] = False  # whether `losses` needs the whole batch at once

    # Fitting it to the files and the model.

    def takes(self, setting: str) -> bool:
        return setting in self.flags or setting not in OPTIONAL_FLAGS

    def predicts_with(self, setting: str) -> bool:
        """Whether `predict` follows this setting of the model's run, as `evaluate` does."""
        return setting not in ("label_column", "ignore_label", "label_names")

    def check(self, options: DataOptions, predicting: bool = False) -> None:
        """Raises for an option that this task would ignore."""
        for key in OPTIONAL_FLAGS:
            if not self.takes(key) and getattr(options, key) != getattr(DataOptions, key):
                flag = "--" + key.replace("_", "-")
                what = "takes one --label-column" if key == "class_columns" else f"has no {flag}"
                raise InputError(f"--task {self.name} {what}; leave it out, or choose another task")

    def prompts(
        self, model: Embedding, given: Mapping[str, Any], has_roles: bool
    ) -> dict[str, str]:
        """The prompts' texts, by their settings' names, from the user's choice or the model's."""
        takes_one = self.takes("prompt")
        return {"prompt": model.prompt(given.get("prompt"))} if takes_one else {}

    def for_data(self, options: DataOptions) -> Task:
        """This task, unless the files show that a related one is meant."""
        return self

    def for_evaluation(self, options: DataOptions) -> Task:
        """As `for_data`, for a model whose head is settled."""
        return self

    def for_names(self, names: Sequence[str]) -> Task:
        """This task, with `--label-names` for any classes that its head does not name."""
        return self

    def for_model(self, config: EncoderConfig) -> Task:
        """This task, with what it needs to know of the model."""
        return self

    def for_dataset(self, data: Dataset) -> Task:
        """This task, with what its `metrics` need to know of a run's data."""
        return self

    def suits_labels(self, options: DataOptions) -> bool:
        """Whether the training file has labels, and any `label_names` cover them all."""
        return False

    def for_head(self, head: Sequence[str], labels: Sequence[str]) -> tuple[Task, tuple[str, ...]]:
        """The task and its outputs' names, given a saved head's labels and a file's."""
        return self, tuple(labels)

    def fits(self, model: Model) -> bool:
        """Whether a trained model's head can do this task."""
        return isinstance(model, self.head)

    def exported(self, config: EncoderConfig, options: DataOptions) -> EncoderConfig:
        """The config of the model that a run trains and exports."""
        return config

    @abc.abstractmethod
    def read(self, options: DataOptions) -> TaskFiles:
        """Open the files and refuse bad ones."""

    # Training.

    def loss(
        self, model: Model, params: Params, batch: Batch, key: jax.Array | None = None
    ) -> jax.Array:
        """The batch's summed loss. With a `key` for dropout, the model is in training."""
        losses = self.losses(self.outputs(model, params, batch, key), batch["labels"])
        return (losses * batch["label_weights"] if "label_weights" in batch else losses).sum()

    def count(self, batch: Batch) -> jax.Array:
        """What that sum is divided by: the number of its terms, or their weight."""
        return (self.has_label(batch["labels"]) * batch.get("label_weights", 1)).sum()

    def has_label(self, labels: jax.Array) -> jax.Array:
        return labels >= 0

    def outputs(
        self, model: Model, params: Params, batch: Batch, key: jax.Array | None
    ) -> jax.Array:
        """What `losses` and `tally` take: by default, the model's logits."""
        return run_model(model, params, batch, key)

    def losses(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        """Each label's loss, and 0 where there is none."""
        return cross_entropy(logits, labels)

    # Scoring.

    def tally(self, logits: jax.Array, batch: Batch) -> dict[str, jax.Array]:
        """What `scores` needs to know of one batch. Its loss gives every class the same weight."""
        labels = batch["labels"]
        loss, count = self.losses(logits, labels).sum(), self.has_label(labels).sum()
        return {"loss_sum": loss, "count_sum": count, **self.guesses(logits, batch)}

    def guesses(self, logits: jax.Array, batch: Batch) -> dict[str, jax.Array]:
        """The part of a tally that `metrics` takes."""
        return {"guesses": logits.argmax(axis=-1), "labels": batch["labels"]}

    def metrics(self, tally: Tally, names: Sequence[str]) -> Scores:
        """Scores beside the loss, from all batches' tally, whose joined values are flat."""
        return {}

    def scores(self, tallies: Iterable[Tally], names: Sequence[str]) -> Scores:
        """`eval_loss` and the metrics of all batches. None are given if the loss is not finite."""
        tally = merged(tallies)
        scores = {"eval_loss": float(tally["loss_sum"] / max(tally["count_sum"], 1))}
        scores |= self.metrics(tally, names)
        return scores if math.isfinite(scores["eval_loss"]) else dict.fromkeys(scores)

    @abc.abstractmethod
    def describe(self, summary: Mapping[str, Any]) -> str:
        """A line that sums up a finished run, from its scores and its dataset's facts."""

    # Using a trained model. `names` are its head's labels.

    @property
    def pool(self) -> Pool | None:
        """What makes the output of a model that has no head into one vector for each text."""
        return None

    @abc.abstractmethod
    def evaluate(
        self, runner: Runner, options: DataOptions, names: Sequence[str]
    ) -> tuple[int, Scores]:
        """The number of rows in the file `options.data`, and the scores that a run gives them."""

    def prediction_keys(self, names: Sequence[str]) -> Sequence[str]:
        """The keys of each prediction."""
        return ()

    def predict(
        self, runner: Runner, rows: Sequence[Sequence[str]], names: Sequence[str]
    ) -> Pending[list[Prediction]]:
        """A prediction for each row of one text or two."""
        raise NotImplementedError


def run_model(
    model: Model, params: Params, batch: Batch, key: jax.Array | None, **options: Any
) -> Any:
    """The model's output. It does not see the keys of `batch` that start with "label"."""
    inputs = {name: x for name, x in batch.items() if not name.startswith("label")}
    rngs = {} if key is None else {"dropout": key}
    return model.apply({"params": params}, inputs, train=key is not None, rngs=rngs, **options)


def merged(tallies: Iterable[Tally]) -> Tally:
    """Many batches' tallies as one. Sums are added as they come, in 64 bits."""
    sums: dict[str, Any] = {}
    parts: dict[str, list[np.ndarray]] = {}
    for tally in tallies:
        for name, value in tally.items():
            if name.endswith("_sum"):
                sums[name] = sums.get(name, 0) + np.asarray(value, float)
            else:
                parts.setdefault(name, []).append(np.ravel(value))
    return sums | {name: np.concatenate(values) for name, values in parts.items()}


def shown(value: float | None, form: str = ".3f") -> str:
    return "undefined" if value is None else format(value, form)


def with_start(summary: Mapping[str, Any], name: str) -> str:
    """A run's score, beside that of the model that it started from."""
    start = summary.get("start", {}).get(name)
    return shown(summary[name]) + ("" if start is None else f" (from {shown(start)})")


def split(count: int, held_out: int) -> tuple[np.ndarray, np.ndarray]:
    """Sorted indices of training and of held-out examples."""
    chosen = np.zeros(count, bool)
    chosen[np.random.default_rng([SPLIT_STREAM]).choice(count, held_out, replace=False)] = True
    return np.flatnonzero(~chosen), np.flatnonzero(chosen)


def split_groups(groups: np.ndarray, share: float, what: str) -> tuple[np.ndarray, np.ndarray]:
    """As `split`, holding out a `share` of the groups, each whole. `what` names one, for errors."""
    distinct, groups = np.unique(groups, return_inverse=True)
    if len(distinct) < 2:
        raise InputError(f"the data has one {what}; training and evaluation need one each")
    _, held_out = split(len(distinct), max(round(len(distinct) * share), 1))
    is_held_out = np.isin(groups, held_out)
    return np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)


def draw(count: int, batch_size: int, seed: int, step: int) -> np.ndarray:
    """The indices for `step`: each epoch is a fresh shuffle, and a batch may span several."""
    epochs, places = np.divmod(step * batch_size + np.arange(batch_size, dtype=np.int64), count)
    return np.concatenate(
        [_shuffle(count, seed, int(epoch))[places[epochs == epoch]] for epoch in np.unique(epochs)]
    )


@functools.lru_cache(maxsize=2)
def _shuffle(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([ORDER_STREAM, seed, epoch]).permutation(count)
