"""One number for each text, or pair of texts, learned by the mean squared error."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from ..data.head_labels import HeadLabels
from ..data.table import Value
from ..encoders.inputs import Batch
from ..encoders.modules import Model, SequenceClassifier
from ..errors import InputError
from .labelled import ClassNumbers, LabelledFile, LabelledTask
from .runner import Runner
from .scoring import correlation, rank_correlation
from .task import DataOptions, Prediction, Scores, Tally, shown

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_DECIMAL_COMMA = re.compile(r"[+-]?\d+,\d+", re.ASCII)
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}", re.ASCII)
_WORDS = {"false": 0.0, "true": 1.0, "no": 0.0, "yes": 1.0}
_LARGEST = 1e15  # so that a batch's squared errors fit in fp32


class Regression(LabelledTask):
    name = "regress"
    problem_type: ClassVar[str | None] = "regression"
    fixed_labels = ("LABEL_0",)  # transformers' name for the one output
    no_label = np.nan
    target_dtype = np.float32

    def fits(self, model: Model) -> bool:
        if not isinstance(model, SequenceClassifier):
            return False
        has_one_number = model.num_labels == 1 and "multi" not in (model.problem_type or "")
        return has_one_number or model.problem_type == "regression"

    def classes_in(self, label: Value) -> Iterable[str]:
        number_in(str(label))
        return ()

    def classes(
        self, counts: Counter[str], first_seen: dict[str, str], file: LabelledFile
    ) -> ClassNumbers:
        return HeadLabels(self.fixed_labels)

    def target(self, label: Value, classes: ClassNumbers) -> float:
        return number_in(str(label))

    def baseline(
        self, targets: np.ndarray, train: np.ndarray, held_out: np.ndarray
    ) -> dict[str, float]:
        errors = targets[held_out] - targets[train].mean(dtype=float)
        return {"mean_loss": float(np.square(errors).mean())}

    def describe_labels(self, names: Sequence[str]) -> str:
        return "with a number for each"

    def losses(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        return jnp.square(jnp.where(jnp.isnan(labels), 0, logits[..., 0] - labels))

    def has_label(self, labels: jax.Array) -> jax.Array:
        return ~jnp.isnan(labels)

    def guesses(self, logits: jax.Array, batch: Batch) -> dict[str, jax.Array]:
        return {"guesses": logits[..., 0], "labels": batch["labels"]}

    def metrics(self, tally: Tally, names: Sequence[str]) -> Scores:
        both = [tally[key][~np.isnan(tally["labels"])] for key in ("guesses", "labels")]
        return {"pearson": correlation(*both), "spearman": rank_correlation(*both)}

    def describe(self, summary: Mapping[str, Any]) -> str:
        correlations = [
            f"{name.title()} {summary[name]:.3f}, "
            for name in ("pearson", "spearman")
            if summary[name] is not None
        ]
        return (
            f"{''.join(correlations)}held-out squared error {shown(summary['eval_loss'])} "
            f"(of the mean label: {summary['mean_loss']:.3f})"
        )

    def evaluate(
        self, runner: Runner, options: DataOptions, names: Sequence[str]
    ) -> tuple[int, Scores]:
        if len(names) > 1:
            raise InputError(f"the model predicts {len(names)} numbers, and a label is one")
        return super().evaluate(runner, options, names)

    def prediction_keys(self, names: Sequence[str]) -> Sequence[str]:
        return ("values",) if len(names) > 1 else ("value",)

    def predictions(self, logits: np.ndarray, names: Sequence[str]) -> list[Prediction]:
        if len(names) > 1:  # a model from elsewhere that predicts several numbers
            return [{"values": dict(zip(names, row, strict=True))} for row in logits.tolist()]
        return [{"value": value} for value in logits[:, 0].tolist()]


def grade_in(label: str) -> float:
    """How well two texts go together: a number, or yes or no."""
    return _WORDS[label.casefold()] if label.casefold() in _WORDS else number_in(label)


def number_in(label: str) -> float:
    text = label.replace("\u2212", "-")  # a typeset minus
    if _MAYBE_THOUSANDS.fullmatch(text):
        raise InputError(
            f"the comma in the label {label!r} may mark decimals or thousands; use '.'"
        )
    if _DECIMAL_COMMA.fullmatch(text):
        text = text.replace(",", ".")
    if not _NUMBER.fullmatch(text):
        raise InputError(
            f"the label {label[:60]!r} is not a number, which this task needs; "
            "--ignore-label leaves such rows out"
        )
    if abs(value := float(text)) > _LARGEST:
        raise InputError(f"the label {label[:60]} is past {_LARGEST:g}; scale the labels down")
    return value
