"""Any number of classes for each text or pair, each with a sigmoid of its own."""

import functools
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ..data.label_lists import classes_in_cell, flag_count
from ..data.labels import label_key
from ..data.table import Row, Value
from ..errors import InputError
from .labelled import ClassNumbers, LabelledFile, LabelledTable, LabelledTask
from .scoring import f1_score
from .task import DataOptions, Prediction, Scores, shown

log = logging.getLogger(__name__)


class _LabelLists(LabelledTable):
    """A label is a list, or names between commas, semicolons or bars. It may name no class."""

    @functools.cached_property
    def _flag_count(self) -> int:
        rows = self.table.rows(self.columns, lists=self.columns[-1:])
        return flag_count(row.values[-1] for row in rows)

    def stored_names(self) -> Sequence[str]:
        names = [str(n) for n in range(self._flag_count) if str(n) not in self.options.ignore_label]
        return names or super().stored_names()

    def rows(self) -> Iterator[Row]:
        ignored = set(map(label_key, self.options.ignore_label))
        kept, without_text, without_label = 0, 0, 0
        for row in self.table.rows(self.columns, lists=self.columns[-1:]):
            *texts, cell = row.values
            if "" in texts:
                without_text += 1
                continue
            kept, without_label = kept + 1, without_label + (cell == "")
            names = classes_in_cell(cell, f"{self}, {row.place}", self._flag_count > 0)
            names = tuple(name for name in names if not ignored or label_key(name) not in ignored)
            yield row._replace(values=(*texts, names))
        if not kept:
            raise InputError(f"{self} holds no data: every row has an empty text")
        if without_text:
            log.warning("%s: left out %d row(s) with an empty text", self, without_text)
        if without_label:
            log.warning("%s: %d row(s) with an empty label are in no class", self, without_label)


class MultiLabel(LabelledTask):
    name = "multilabel"
    problem_type = "multi_label_classification"
    main_score = "f1"
    target_dtype = np.int8

    def open(self, path: str, options: DataOptions) -> LabelledFile:
        return _LabelLists(path, options)

    def classes_in(self, label: Value) -> Iterable[str]:
        return label

    def classes(
        self, counts: Counter[str], first_seen: dict[str, str], file: LabelledFile
    ) -> ClassNumbers:
        if len(counts) < 2:
            raise InputError(f"{file} names {len(counts)} class(es); at least two are needed")
        return super().classes(counts, first_seen, file)

    def target(self, label: Value, classes: ClassNumbers) -> np.ndarray:
        applies = np.zeros(len(classes.names), self.target_dtype)
        applies[[classes.number(name) for name in label]] = 1
        return applies

    def losses(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        terms = optax.sigmoid_binary_cross_entropy(logits, labels.astype(logits.dtype))
        return jnp.where(labels >= 0, terms, 0)

    def guess(self, logits: jax.Array) -> jax.Array:
        return logits > 0

    def metrics(self, guesses: np.ndarray, labels: np.ndarray, names: Sequence[str]) -> Scores:
        """Accuracy counts the rows with every class right. `f1` pools the classes' counts."""
        guessed, true = (x[labels >= 0].reshape(-1, len(names)) > 0 for x in (guesses, labels))
        counts = np.stack([(guessed & true).sum(axis=0), guessed.sum(axis=0), true.sum(axis=0)])
        return {
            "accuracy": float((guessed == true).all(axis=1).mean()),
            "f1": float(f1_score(*counts.sum(axis=1))),
            "macro_f1": float(f1_score(*counts).mean()),
        }

    def describe(self, summary: Mapping[str, Any]) -> str:
        return (
            f"F1 {shown(summary['f1'], '.2%')}, "
            f"all classes right in {shown(summary['accuracy'], '.2%')} of rows, "
            f"held-out loss {shown(summary['eval_loss'])}"
        )

    def prediction_keys(self, names: Sequence[str]) -> Sequence[str]:
        return "labels", "scores"

    def predictions(self, logits: np.ndarray, names: Sequence[str]) -> list[Prediction]:
        sigmoids = np.exp(-np.logaddexp(0, -logits.astype(float))).tolist()
        all_scores = [dict(zip(names, row, strict=True)) for row in sigmoids]
        return [
            {"labels": [name for name, score in scores.items() if score > 0.5], "scores": scores}
            for scores in all_scores
        ]
