"""One class for each text, or pair of texts."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ..data.labels import label_key
from ..data.list_cells import list_in_cell
from ..data.table import Value
from ..encoders.inputs import Batch
from ..encoders.modules import Model, SequenceClassifier
from ..errors import InputError
from .labelled import ClassNumbers, LabelledTable, LabelledTask
from .multi_label import MultiLabel
from .runner import Runner
from .scoring import class_counts, class_scores, macro_f1, softmax
from .task import DataOptions, Prediction, Scores, Tally, Task, shown

_MOST_LISTED = 20  # classes whose every score a prediction holds
_NO_AND_YES = (("0", "1"), ("false", "true"), ("no", "yes"))


class Classification(LabelledTask):
    name = "classify"
    problem_type: ClassVar[str | None] = "single_label_classification"
    flags = (*LabelledTask.flags, "label_names", "class_weights")
    main_scores: tuple[str, ...] = ("accuracy",)

    def for_data(self, options: DataOptions) -> Task:
        """Several columns, or labels that are lists as the first row shows, make it multi-label."""
        if options.class_columns:
            return MultiLabel()
        file = LabelledTable(options.data or "", options)
        for row in file.table.rows(file.columns, lists=file.columns[-1:]):
            if (label := row.values[-1]) != "":
                with contextlib.suppress(InputError):  # "[unsure]" is a class
                    if list_in_cell(label, row.place) is not None:
                        return MultiLabel()
                break
        return _Balanced() if options.class_weights == "balanced" else self

    def for_head(self, head: Sequence[str], labels: Sequence[str]) -> tuple[Task, tuple[str, ...]]:
        if len(head) == 1 and tuple(map(str.casefold, labels)) in _NO_AND_YES:
            return OneOutput(tuple(labels), self.main_scores), tuple(head)
        return super().for_head(head, labels)

    def fits(self, model: Model) -> bool:
        """By transformers' rule. The softmax of one logit would always be 1."""
        is_one = isinstance(model, SequenceClassifier) and model.num_labels > 1
        return is_one and getattr(model, "problem_type", None) in (None, self.problem_type)

    def target(self, label: Value, classes: ClassNumbers) -> int:
        return classes.number(str(label))

    def baseline(
        self, targets: np.ndarray, train: np.ndarray, held_out: np.ndarray
    ) -> dict[str, float]:
        counts = np.bincount(targets[train])
        commonest = np.flatnonzero(counts == counts.max())  # a tie is not settled by the names
        share = np.isin(targets[held_out], commonest).mean() / len(commonest)
        return {"majority_accuracy": float(share)}

    def metrics(self, tally: Tally, names: Sequence[str]) -> Scores:
        guesses, labels = (tally[key][tally["labels"] >= 0] for key in ("guesses", "labels"))
        right, guessed, true = class_counts(guesses, labels, len(names))
        # Matthews' correlation in Gorodkin's form for any number of classes.
        count = len(labels)
        spread = (count**2 - guessed @ guessed) * (count**2 - true @ true)
        covariance = count * right.sum() - guessed @ true
        matthews = float(covariance / math.sqrt(spread)) if spread else 0.0
        return {
            "accuracy": float(right.sum() / count),
            "f1": macro_f1(right, guessed, true),
            "matthews": matthews if np.count_nonzero(true) > 1 else None,
            "classes": class_scores(names, right, guessed, true),
        }

    def describe(self, summary: Mapping[str, Any]) -> str:
        return (
            f"accuracy {shown(summary['accuracy'], '.2%')} "
            f"(majority class {summary['majority_accuracy']:.2%}), "
            f"macro F1 {shown(summary['f1'], '.2%')}, "
            f"held-out loss {shown(summary['eval_loss'])}"
        )

    def prediction_keys(self, names: Sequence[str]) -> Sequence[str]:
        return ("label", "score", "scores")[: 3 if len(names) <= _MOST_LISTED else 2]

    def predictions(self, logits: np.ndarray, names: Sequence[str]) -> list[Prediction]:
        scores = softmax(logits)
        best = zip(logits.argmax(axis=1).tolist(), scores.max(axis=1).tolist(), strict=True)
        predictions: list[Prediction] = [{"label": names[i], "score": score} for i, score in best]
        if len(names) <= _MOST_LISTED:
            for prediction, row in zip(predictions, scores.tolist(), strict=True):
                prediction["scores"] = dict(zip(names, row, strict=True))
        return predictions


class _Balanced(Classification):
    """Accuracy would pick the weights that favour the large classes most."""

    main_scores = ("f1",)


@dataclasses.dataclass(frozen=True)
class OneOutput(Classification):
    """Two classes on a saved head with one logit, such as a reranker's: binary cross-entropy.

    Attributes:
        two_classes: the names of no and yes, which stand in for the one name of the head's.
        main_scores: those of the task that it stands in for.
    """

    two_classes: tuple[str, ...]
    main_scores: tuple[str, ...] = Classification.main_scores
    problem_type = None

    def fits(self, model: Model) -> bool:
        return isinstance(model, SequenceClassifier) and model.num_labels == 1

    def for_names(self, names: Sequence[str]) -> Task:
        if len(names) not in (0, 2):
            raise InputError("the model has one output, so --label-names takes two: no and yes")
        return dataclasses.replace(self, two_classes=tuple(names) or self.two_classes)

    def target(self, label: Value, classes: ClassNumbers) -> int:
        """The head names no class, so any spelling of no and yes will do."""
        key = label_key(str(label)).casefold()
        found = [pair.index(key) for pair in _NO_AND_YES if key in pair]
        return found[0] if found and label not in classes.names else super().target(label, classes)

    def losses(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        terms = optax.sigmoid_binary_cross_entropy(logits[..., 0], labels.astype(logits.dtype))
        return jnp.where(labels >= 0, terms, 0)

    def guesses(self, logits: jax.Array, batch: Batch) -> dict[str, jax.Array]:
        return {"guesses": (logits[..., 0] > 0).astype(jnp.int32), "labels": batch["labels"]}

    def metrics(self, tally: Tally, names: Sequence[str]) -> Scores:
        return super().metrics(tally, self.two_classes)

    def evaluate(
        self, runner: Runner, options: DataOptions, names: Sequence[str]
    ) -> tuple[int, Scores]:
        return super().evaluate(runner, options, self.two_classes)

    def predictions(self, logits: np.ndarray, names: Sequence[str]) -> list[Prediction]:
        return super().predictions(np.pad(logits, ((0, 0), (1, 0))), self.two_classes)
