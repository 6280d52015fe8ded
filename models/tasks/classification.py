"""One class for each text, or pair of texts."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..data.list_cells import list_in_cell
from ..data.table import Value
from ..errors import InputError
from .labelled import ClassNumbers, LabelledTable, LabelledTask
from .multi_label import MultiLabel
from .scoring import f1_score, softmax
from .task import DataOptions, Prediction, Scores, Task, shown


class Classification(LabelledTask):
    name = "classify"
    problem_type = "single_label_classification"
    main_score = "accuracy"

    def for_data(self, options: DataOptions) -> Task:
        """Labels that are lists, as the first row shows, make it multi-label."""
        file = LabelledTable(options.data or "", options)
        for row in file.table.rows(file.columns, lists=file.columns[-1:]):
            if (label := row.values[-1]) != "":
                with contextlib.suppress(InputError):  # "[unsure]" is a class
                    if list_in_cell(label, row.place) is not None:
                        return MultiLabel()
                break
        return self

    def target(self, label: Value, classes: ClassNumbers) -> int:
        return classes.number(str(label))

    def baseline(
        self, targets: np.ndarray, train: np.ndarray, held_out: np.ndarray
    ) -> dict[str, float]:
        majority = np.bincount(targets[train]).argmax()
        return {"majority_accuracy": float((targets[held_out] == majority).mean())}

    def metrics(self, guesses: np.ndarray, labels: np.ndarray, names: Sequence[str]) -> Scores:
        """F1 is the second class's where there are two, and else the mean over the classes."""
        guesses, labels = guesses[labels >= 0], labels[labels >= 0]
        right, guessed, true = (
            np.bincount(x, minlength=len(names)).astype(float)
            for x in (labels[guesses == labels], guesses, labels)
        )
        f1 = f1_score(right, guessed, true)
        # Matthews' correlation in Gorodkin's form for any number of classes.
        count = len(labels)
        spread = (count**2 - guessed @ guessed) * (count**2 - true @ true)
        covariance = count * right.sum() - guessed @ true
        return {
            "accuracy": float(right.sum() / count),
            "f1": float(f1[1] if len(names) == 2 else f1[guessed + true > 0].mean()),
            "matthews": float(covariance / math.sqrt(spread)) if spread else 0.0,
        }

    def describe(self, summary: Mapping[str, Any]) -> str:
        return (
            f"accuracy {shown(summary['accuracy'], '.2%')} "
            f"(majority class {summary['majority_accuracy']:.2%}), "
            f"held-out loss {shown(summary['eval_loss'])}"
        )

    def prediction_keys(self, names: Sequence[str]) -> Sequence[str]:
        return "label", "score"

    def predictions(self, logits: np.ndarray, names: Sequence[str]) -> list[Prediction]:
        best, scores = logits.argmax(axis=1).tolist(), softmax(logits).max(axis=1).tolist()
        return [{"label": names[i], "score": score} for i, score in zip(best, scores, strict=True)]
