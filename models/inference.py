"""Using a trained model: a prediction for each text, or its scores on a file."""

import dataclasses
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from .data.tokenizer import Tokenizer
from .encoders.modules import MaskedLM, Model
from .encoders.tensor_names import Params
from .errors import InputError, nearest_hint
from .origin import FILE_FORMAT, SETTINGS, Origin
from .sentence_files import Embedding
from .tasks import TASKS
from .tasks.labelled import class_number
from .tasks.runner import Pending, Runner
from .tasks.task import DataOptions, Prediction, Scores, Task

T = TypeVar("T")

_SHORTEST_LIMIT = 8


def task_of(model: Model, labels: Sequence[str], name: str | None = None) -> Task:
    """The task called `name`, else the one that a model was trained for, else its head's."""
    if name is not None and name not in TASKS:
        raise InputError(f"unknown task {name!r}; {nearest_hint(name, TASKS)}")
    origin = Origin.of(model.config)
    if named := TASKS.get(name or origin.task or ""):
        task, _ = named.for_head(labels, origin.classes or ("0", "1"))
        if task.fits(model):
            return task
    usual = next(task for task in TASKS.values() if task.fits(model))
    if name:
        raise InputError(
            f"the model's head is for --task {usual.name}, not {name}; "
            f"fine-tune one with `fp16gemm train --task {name}`"
        )
    return usual


class Predictor:
    """A model that is ready to answer. The first four arguments are a `Pretrained`'s fields.

    Args:
        max_length: cut texts to this many tokens; by default, as in the model's training.
        given: the user's settings by name, such as `data` and `text_column`. For the others, the
            model's own run decides.
        evaluating: whether this is for `evaluate`, or else for `predict`.

    Attributes:
        options: how to read the file.
    """

    def __init__(
        self,
        model: Model,
        params: Params,
        tokenizer: Tokenizer,
        labels: Sequence[str],
        max_length: int | None = None,
        given: Mapping[str, Any] | None = None,
        evaluating: bool = False,
    ) -> None:
        given = dict(given or {})
        origin, task = Origin.of(model.config), task_of(model, labels, given.get("task"))
        if task.reads_text and not evaluating:  # a masked LM predicts its encoder's embedding
            task = TASKS["embed"]
        if isinstance(model, MaskedLM) and not task.reads_text:
            params = params[model.encoder_class.key]
            model = model.encoder_class(model.config, model.policy)

        sentence = Embedding() if task.reads_text else Embedding.of(model.config)
        keys = {
            key for key in SETTINGS if task.takes(key) and (evaluating or task.predicts_with(key))
        }
        if origin.task == "mlm" and not task.reads_text:
            keys = {"text_column", *FILE_FORMAT}
        self.needs_pair = "pair_column" in keys & origin.settings.keys()
        if "data" in given:
            given |= origin.settings_for(given, keys, task.usual_columns)
        elif "prompt" in keys & origin.settings.keys():
            given.setdefault("prompt", origin.settings["prompt"])
        given |= task.prompts(sentence, given, has_roles=evaluating)
        self.options = DataOptions.of({**task.usual_columns, **given})
        if evaluating:
            task = task.for_evaluation(self.options)
        task.check(self.options, predicting=not evaluating)
        if not evaluating and "label_column" in origin.settings:  # its name shows a header
            label_column = DataOptions.of(origin.settings).label_column
            self.options = dataclasses.replace(self.options, label_column=label_column)
        self.task = task.for_model(model.config).for_names(self.options.label_names)
        self.labels = _named(labels, self.options.label_names, evaluating)
        self.prediction_keys = self.task.prediction_keys(self.labels)

        positions = model.config.max_positions
        if max_length is None:
            as_in_run = origin.seq_len if task.reads_text else None
            own = as_in_run or sentence.max_length or origin.max_length
            max_length = min(own or tokenizer.max_length(positions), positions)
        elif not _SHORTEST_LIMIT <= max_length <= positions:
            raise InputError(
                f"a length of {max_length} tokens is not between {_SHORTEST_LIMIT} and the "
                f"model's {positions} positions"
            )
        self._runner = Runner(model, params, tokenizer, max_length, self.task.pool)

    def predict(
        self, rows: Iterable[T], texts_of: Callable[[T], Sequence[str]], total: int | None = None
    ) -> Iterator[tuple[T, Prediction]]:
        """Each row with its prediction, in order. `texts_of` gives a row's text, or its two."""

        def start(chunk: list[T]) -> Pending[list[tuple[T, Prediction]]]:
            texts = [texts_of(row) for row in chunk]
            present = [all(text.strip() for text in row) for row in texts]
            usable = [row for row, has_text in zip(texts, present, strict=True) if has_text]
            if not self.task.verbatim:  # as a table's reader gives them to training
                usable = [[unicodedata.normalize("NFC", x).strip() for x in row] for row in usable]
            usable = list(map(self.options.prompted, usable))
            pending = self.task.predict(self._runner, usable, self.labels) if usable else list

            def finish() -> list[tuple[T, Prediction]]:
                predictions = iter(pending())
                return [
                    (row, next(predictions) if has_text else {"error": "the text is empty"})
                    for row, has_text in zip(chunk, present, strict=True)
                ]

            return finish

        def size(row: T) -> int:
            return sum(map(len, texts_of(row)))

        for answered in self._runner.in_chunks(rows, size, start, total):
            yield from answered

    def evaluate(self) -> Scores:
        """The number of rows, the loss and the task's metrics on the file `options.data`."""
        rows, scores = self.task.evaluate(self._runner, self.options, self.labels)
        return {"rows": rows, "loss": scores.pop("eval_loss"), **scores}


def _named(labels: Sequence[str], names: Sequence[str], evaluating: bool) -> Sequence[str]:
    """A head's labels, with `--label-names` in place of numbers."""
    numbers = [class_number(label.removeprefix("LABEL_")) for label in labels]
    if not names or set(labels) <= set(names) or (evaluating and None in numbers):
        return labels  # the names are for the file's numbers alone
    if None in numbers:
        raise InputError("--label-names names numbered labels, and the model's have names already")
    if not all(number is not None and 0 <= number < len(names) for number in numbers):
        raise InputError(
            f"--label-names names the labels 0 to {len(names) - 1}, "
            f"and the model's run from {labels[0]} to {labels[-1]}"
        )
    return [names[number or 0] for number in numbers]
