"""Using a trained model: a prediction for each text, or its scores on a labelled file."""

import logging
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import jax
import numpy as np

from .data.head_labels import HeadLabels
from .data.table import Row
from .data.tokenizer import Tokenizer
from .encoders.modules import Classifier, MaskedLM, Model, SequenceClassifier
from .encoders.tensor_names import Params
from .errors import InputError
from .progress import progress_bar
from .tasks import TASKS
from .tasks.embedding import Embedding
from .tasks.labelled import LabelledTask, at_row
from .tasks.runner import Pending, Runner
from .tasks.task import DataOptions, Prediction, Scores

log = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")

# Rows are read, packed and answered in chunks, so memory does not grow with the file.
_CHUNK_CHARACTERS = 2**19
_CHUNK_OUTPUTS = 2**19
_SHORTEST_LIMIT = 8


def task_of(model: Model) -> LabelledTask | None:
    """The task that a model's head is for, by transformers' rule. None without a classifier."""
    if not isinstance(model, Classifier):
        return None
    problem_type = model.problem_type
    if isinstance(model, SequenceClassifier):
        problem_type = problem_type or "single_label_classification"
        if model.num_labels == 1 and problem_type == "single_label_classification":
            problem_type = "regression"  # the softmax of one logit would always be 1
    tasks = (task for task in TASKS.values() if isinstance(task, LabelledTask))
    return next(t for t in tasks if isinstance(model, t.head) and t.problem_type == problem_type)


class Predictor:
    """A model that is ready to answer. The first four arguments are a `Pretrained`'s fields.

    Args:
        max_length: cut texts to this many tokens; by default, to the most that the model takes.
    """

    def __init__(
        self,
        model: Model,
        params: Params,
        tokenizer: Tokenizer,
        labels: Sequence[str],
        max_length: int | None = None,
    ) -> None:
        self.task, self.labels = task_of(model), labels
        positions = model.config.max_positions
        limit, embedding = tokenizer.max_length(positions), None
        if self.task is None:
            embedding = Embedding.from_files(model.config.sentence_files)
            limit = min(embedding.max_length or limit, positions)
        if isinstance(model, MaskedLM):
            params = params[model.encoder_class.key]
            model = model.encoder_class(model.config, model.policy)
        if max_length is not None and not _SHORTEST_LIMIT <= max_length <= positions:
            raise InputError(
                f"a length of {max_length} tokens is not between {_SHORTEST_LIMIT} and the "
                f"model's {positions} positions"
            )
        self._runner = Runner(model, params, tokenizer, max_length or limit, embedding)
        answers = self.task or embedding or Embedding()
        self._predict, self.prediction_keys = answers.predict, answers.prediction_keys(labels)
        self._chunk_rows = max(
            _CHUNK_OUTPUTS // max(len(labels) or model.config.hidden_size, 64), 1
        )

    def predict(
        self, rows: Iterable[T], texts_of: Callable[[T], Sequence[str]], total: int | None = None
    ) -> Iterator[tuple[T, Prediction]]:
        """Each row with its prediction, in order. `texts_of` gives a row's text, or its two."""
        verbatim = self.task is not None and self.task.verbatim

        def start(chunk: list[T]) -> Pending[list[tuple[T, Prediction]]]:
            texts = [texts_of(row) for row in chunk]
            present = [all(text.strip() for text in row) for row in texts]
            usable = [row for row, has_text in zip(texts, present, strict=True) if has_text]
            if not verbatim:
                usable = [[unicodedata.normalize("NFC", x).strip() for x in row] for row in usable]
            pending = self._predict(self._runner, usable, self.labels) if usable else list

            def finish() -> list[tuple[T, Prediction]]:
                predictions = iter(pending())
                return [
                    (row, next(predictions) if has_text else {"error": "the text is empty"})
                    for row, has_text in zip(chunk, present, strict=True)
                ]

            return finish

        def size(row: T) -> int:
            return sum(map(len, texts_of(row)))

        for answered in self._in_chunks(rows, size, start, total):
            yield from answered

    def evaluate(self, path: str, options: DataOptions) -> Scores:
        """The number of rows, the loss and the task's metrics on the labelled file `path`."""
        if (task := self.task) is None:
            raise InputError(
                "the model has no classifier to evaluate; fine-tune one with `fp16gemm train`"
            )
        if task.problem_type == "regression" and len(self.labels) > 1:
            raise InputError(f"the model predicts {len(self.labels)} numbers, and a label is one")
        file = task.open(path, options)
        classes = HeadLabels(self.labels, file.stored_names())
        count = 0
        for row in file.rows():  # a bad last row must not wait for all the others
            at_row(file, row, task.target, classes)
            count += 1
        if classes.by_number:
            pairs = [f"{n} as {self.labels[n]}" for n in sorted(classes.by_number)]
            log.info("reading %s%s", ", ".join(pairs[:6]), ", ..." if len(pairs) > 6 else "")
        tally = jax.jit(task.tally)

        def start(chunk: list[Row]) -> Pending[dict[str, np.ndarray]]:
            targets = [task.target(row.values[-1], classes) for row in chunk]
            labels, logits = task.score_rows(self._runner, chunk, targets)
            return lambda: jax.device_get(tally(logits(), labels))

        def size(row: Row) -> int:
            return sum(len(v) if isinstance(v, str) else 5 * len(v) for v in row.values[:-1])

        scores = task.scores(list(self._in_chunks(file.rows(), size, start, count)), self.labels)
        return {"rows": count, "loss": scores.pop("eval_loss"), **scores}

    def _in_chunks(
        self,
        rows: Iterable[T],
        size: Callable[[T], int],
        start: Callable[[list[T]], Pending[R]],
        total: int | None = None,
    ) -> Iterator[R]:
        """Each chunk's result. The host prepares the next chunk while the device works on one."""
        waiting: list[tuple[int, Pending[R]]] = []
        with progress_bar(total=total, unit="row", delay=1) as bar:
            for chunk in _chunks(rows, size, self._chunk_rows):
                waiting.append((len(chunk), start(chunk)))
                if len(waiting) > 1:
                    count, finish = waiting.pop(0)
                    yield finish()
                    bar.update(count)
            for count, finish in waiting:
                yield finish()
                bar.update(count)
        if truncated := self._runner.truncated:
            log.warning("truncated %d row(s) to %d tokens", truncated, self._runner.max_length)


def _chunks(rows: Iterable[T], size: Callable[[T], int], most_rows: int) -> Iterator[list[T]]:
    chunk: list[T] = []
    characters = 0
    for row in rows:
        chunk.append(row)
        characters += size(row)
        if len(chunk) == most_rows or characters >= _CHUNK_CHARACTERS:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk
