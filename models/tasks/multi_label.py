"""Any number of classes for each text or pair, each with a sigmoid of its own."""

import functools
import itertools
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
from ..encoders.inputs import Batch
from ..encoders.modules import Model
from ..errors import InputError
from .labelled import ClassNumbers, LabelledFile, LabelledFiles, LabelledTable, LabelledTask
from .runner import Runner
from .scoring import class_scores, detection_scores, macro_f1
from .task import DataOptions, Prediction, Scores, Tally, shown

log = logging.getLogger(__name__)

_FLAGS = {"0": False, "1": True, "false": False, "true": True, "no": False, "yes": True}


class _LabelLists(LabelledTable):
    """A label is a list, or names between commas, semicolons or bars. It may name no class."""

    def cells(self) -> Iterator[Value]:
        return (row.values[-1] for row in self.table.rows(self.columns, lists=self.columns[-1:]))

    @functools.cached_property
    def flag_count(self) -> int:
        return flag_count(self.cells())

    def stored_names(self) -> Sequence[str]:
        names = [str(n) for n in range(self.flag_count) if str(n) not in self.options.ignore_label]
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
            names = classes_in_cell(cell, f"{self}, {row.place}", self.flag_count > 0)
            names = tuple(name for name in names if not ignored or label_key(name) not in ignored)
            yield row._replace(values=(*texts, names))
        if not kept:
            raise InputError(f"{self} holds no data: every row has an empty text")
        if without_text:
            log.warning("%s: left out %d row(s) with an empty text", self, without_text)
        if without_label:
            log.warning("%s: %d row(s) with an empty label are in no class", self, without_label)


class _ClassColumns(LabelledTable):
    """Each class has a column, with a 1 where it applies."""

    def __init__(self, path: str, options: DataOptions) -> None:
        super().__init__(path, options)
        self.columns = [*options.text_columns, *options.class_columns]

    def stored_names(self) -> Sequence[str]:
        return self.options.class_columns

    def rows(self) -> Iterator[Row]:
        names, ignored = self.options.class_columns, set(map(label_key, self.options.ignore_label))
        left_out, kept = 0, 0
        for row in self.table.complete_rows(self.columns):
            cells = [label_key(str(cell)) for cell in row.values[-len(names) :]]
            if ignored.intersection(cells):
                left_out += 1
                continue
            for name, cell in zip(names, cells, strict=True):
                if cell.casefold() not in _FLAGS:
                    raise InputError(
                        f"{self}, {row.place}: {name!r} is {cell[:60]!r}, not 0 or 1; "
                        "--ignore-label leaves such rows out"
                    )
            applying = (x for x, cell in zip(names, cells, strict=True) if _FLAGS[cell.casefold()])
            kept += 1
            yield row._replace(values=(*row.values[: -len(names)], tuple(applying)))
        if not kept:
            raise InputError(f"{self}: --ignore-label leaves no rows")
        if left_out:
            log.warning("%s: left out %d row(s) for --ignore-label", self, left_out)


def _check_covers(path: str, options: DataOptions, names: Sequence[str]) -> None:
    """A class that a file of 0s and 1s leaves out would be scored as if it never applied."""
    if not (count := len(options.class_columns)):
        file = _LabelLists(path, options)
        # All rows of such a file have as many, so a first row with enough spares reading the rest.
        if flag_count(itertools.islice(file.cells(), 1)) >= len(names):
            return
        count = file.flag_count
    if 0 < count < len(names):
        raise InputError(
            f"{path} has a 0 or 1 for each of {count} classes, and the model has {len(names)}; "
            "give one for every class"
        )


class _Targets:
    """Is indexed like an array of (rows, classes), which could be far larger than the file."""

    def __init__(self, files: LabelledFiles) -> None:
        self._files = files

    def __len__(self) -> int:
        return len(self._files.row_labels)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        task, labels, classes = self._files.task, self._files.row_labels, self._files.classes
        targets = [task.target(labels[row], classes) for row in rows.ravel().tolist()]
        return np.array(targets).reshape(*rows.shape, -1)


class _MultiLabelFiles(LabelledFiles):
    def targets(self) -> _Targets:
        return _Targets(self)


class MultiLabel(LabelledTask):
    name = "multilabel"
    problem_type = "multi_label_classification"
    flags = (*LabelledTask.flags, "label_names", "class_weights", "class_columns")
    main_scores = ("f1",)
    target_dtype = np.int8

    def open(self, path: str, options: DataOptions) -> LabelledFile:
        if options.class_columns and options.label_names:
            raise InputError("the columns name the classes, so leave out --label-names")
        return (_ClassColumns if options.class_columns else _LabelLists)(path, options)

    def read(self, options: DataOptions) -> LabelledFiles:
        files = _MultiLabelFiles(self, options)
        if options.eval_data:
            _check_covers(options.eval_data, options, files.labels)
        return files

    def evaluate(
        self, runner: Runner, options: DataOptions, names: Sequence[str]
    ) -> tuple[int, Scores]:
        _check_covers(options.data or "", options, names)
        return super().evaluate(runner, options, names)

    def fits(self, model: Model) -> bool:
        return getattr(model, "problem_type", None) == self.problem_type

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

    def balanced_weights(self, labels: np.ndarray, counts: np.ndarray, rows: int) -> np.ndarray:
        """For each class, the rows that have it weigh as much as those that do not."""
        return rows / 2 / np.maximum(np.where(labels > 0, counts, rows - counts), 1)

    def losses(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        terms = optax.sigmoid_binary_cross_entropy(logits, labels.astype(logits.dtype))
        return jnp.where(labels >= 0, terms, 0)

    def guesses(self, logits: jax.Array, batch: Batch) -> dict[str, jax.Array]:
        labels = batch["labels"].reshape(-1, logits.shape[-1])
        is_row = labels[:, :1] >= 0
        guessed, true = (logits.reshape(labels.shape) > 0) & is_row, labels > 0
        return {
            "classes_sum": jnp.stack([guessed & true, guessed, true]).sum(axis=1),
            "right_rows_sum": ((guessed == true) & is_row).all(axis=1).sum(),
            "rows_sum": is_row.sum(),
        }

    def metrics(self, tally: Tally, names: Sequence[str]) -> Scores:
        """Accuracy counts the rows with every class right. `f1` pools the classes' counts."""
        counts = tally["classes_sum"]
        return {
            "accuracy": float(tally["right_rows_sum"] / tally["rows_sum"]),
            "f1": detection_scores(*counts.sum(axis=1))["f1"],
            "macro_f1": macro_f1(*counts),
            "classes": class_scores(names, *counts),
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
