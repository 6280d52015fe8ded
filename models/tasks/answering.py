"""Extractive question answering: the stretch of a context that answers a question, or none.

The model gives each token a logit for starting the answer and one for ending it. In a window that
does not hold the whole answer, both should be highest at its first token, `[CLS]`.
"""

import dataclasses
import hashlib
import itertools
import json
import logging
import re
import string
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..data.corpus import Piece
from ..data.questions import Question, read_questions
from ..data.table import Table
from ..data.token_cache import TokenStream
from ..data.tokenizer import Tokenizer
from ..data.windows import Window, Windows, distinct_texts
from ..encoders.config import EncoderConfig
from ..encoders.inputs import Batch, example_tokens
from ..encoders.modules import Model, SpanFinder
from ..encoders.tensor_names import Params
from ..errors import InputError
from .datasets import ExampleDataset
from .examples import NO_LABEL, Examples, by_example, example_of_each_token
from .runner import Pending, Runner, check_pairs
from .task import (
    DataOptions,
    Dataset,
    Prediction,
    Scores,
    Tally,
    Task,
    run_model,
    shown,
    split_groups,
    with_start,
)

log = logging.getLogger(__name__)

_FIELD = "fp16gemm_answers"  # of config.json
_LONGEST_TOKENS = 30  # of an answer, unless the training file had longer ones
_CANDIDATES = 20  # for each end of an answer
_PUNCTUATION = str.maketrans("", "", string.punctuation)


class _Limits(NamedTuple):
    """What the training file showed of its answers. A model from elsewhere has the defaults."""

    may_be_empty: bool = True
    longest: int = 0  # in characters


@dataclasses.dataclass(frozen=True)
class Answering(Task):
    """In a run, it holds the files that its limits are from, and then their windows."""

    _limits: _Limits = dataclasses.field(default_factory=_Limits)
    _files: "_Files | None" = None
    _data: "_Dataset | None" = None

    name = "answer"
    head = SpanFinder
    fixed_labels = ("LABEL_0", "LABEL_1")  # transformers' names for the start and the end
    flags = ("pair_column", "label_column")
    usual_columns: ClassVar[Mapping[str, Any]] = {
        "text_column": "question",
        "pair_column": "context",
        "label_column": ["answers"],
    }
    verbatim = True  # its offsets count the context's own characters
    main_scores = ("f1",)
    refines = True

    def for_data(self, options: DataOptions) -> Task:
        files = _Files(options)
        spans = [question.span for question in files.questions[: files.in_training_file]]
        longest = max((span[1] - span[0] for span in spans if span), default=0)
        return Answering(_Limits(None in spans, longest), files)

    def exported(self, config: EncoderConfig, options: DataOptions) -> EncoderConfig:
        fields = json.loads(config.other_fields) | {_FIELD: self._limits._asdict()}
        return dataclasses.replace(config, other_fields=json.dumps(fields))

    def for_model(self, config: EncoderConfig) -> Task:
        stored = json.loads(config.other_fields).get(_FIELD, {})
        try:
            limits = _Limits(**stored)
            return Answering(_Limits(bool(limits.may_be_empty), int(limits.longest)), self._files)
        except (TypeError, ValueError):
            raise InputError(f"config.json has {_FIELD}={stored!r}; remove that field") from None

    def for_head(self, head: Sequence[str], labels: Sequence[str]) -> tuple[Task, tuple[str, ...]]:
        """A saved head is kept, whatever it calls its two outputs."""
        return self, tuple(head) if len(head) == 2 else self.fixed_labels

    def for_dataset(self, data: Dataset) -> Task:
        assert isinstance(data, _Dataset)
        return Answering(self._limits, self._files, data)

    def read(self, options: DataOptions) -> "_Files":
        return self._files or _Files(options)

    def outputs(
        self, model: Model, params: Params, batch: Batch, key: jax.Array | None
    ) -> jax.Array:
        """(rows, slots, 2, length): each window's logits over its own tokens alone."""
        logits = run_model(model, params, batch, key)
        return jnp.where(example_tokens(batch)[:, :, None], logits.mT[:, None], -1e30)

    def guesses(self, logits: jax.Array, batch: Batch) -> dict[str, jax.Array]:
        return {"logits": logits.max(axis=1).mT, "windows": batch["label_windows"]}

    def metrics(self, tally: Tally, names: Sequence[str]) -> Scores:
        assert self._data
        logits = by_example(tally["logits"].reshape(-1, 2), tally["windows"])
        windows = [self._data.windows[number] for number in self._data.held_out]
        right = _marks(self._data.questions, self._best_spans(windows, logits))
        return _means(right)

    def describe(self, summary: Mapping[str, Any]) -> str:
        return (
            f"F1 {with_start(summary, 'f1')}, exact match {with_start(summary, 'exact_match')}, "
            f"held-out loss {shown(summary['eval_loss'])}"
        )

    def prediction_keys(self, names: Sequence[str]) -> Sequence[str]:
        return "answer", "start", "end", "score"

    def predict(
        self, runner: Runner, rows: Sequence[Sequence[str]], names: Sequence[str]
    ) -> Pending[list[Prediction]]:
        if len(rows[0]) != 2:
            raise InputError("the model answers a question from a context; give those as the pairs")
        windows, logits = _start(
            runner, [(question.strip(), context) for question, context in rows]
        )
        return lambda: [
            {"answer": rows[number][1][span.start : span.end], **span._asdict()}
            for number, span in self._best_spans(windows, logits()).items()
        ]

    def evaluate(
        self, runner: Runner, options: DataOptions, names: Sequence[str]
    ) -> tuple[int, Scores]:
        count = sum(1 for _ in _read(options.data, options))  # a bad last row must not wait

        def start(chunk: list[Question]) -> Pending[tuple[list[float], list[tuple[float, float]]]]:
            windows, pending = _start(runner, [(x.text, x.context) for x in chunk])

            def finish() -> tuple[list[float], list[tuple[float, float]]]:
                logits = pending()
                losses = [
                    -_log_softmax(own)[_target(window, chunk[window.question]), [0, 1]].mean()
                    for window, own in zip(windows, logits, strict=True)
                ]
                return losses, _marks(chunk, self._best_spans(windows, logits))

            return finish

        questions = _read(options.data, options)
        results = runner.in_chunks(questions, lambda x: len(x.text) + len(x.context), start, count)
        losses, marks = ([*itertools.chain(*parts)] for parts in zip(*results, strict=True))
        return count, {"eval_loss": float(np.mean(losses)), **_means(marks)}

    def _best_spans(
        self, windows: Sequence[Window], logits: Iterable[np.ndarray]
    ) -> dict[int, "_Span"]:
        """Each question's likeliest answer. It has none if every window thinks that likelier."""
        best: dict[int, _Span] = {}
        none: dict[int, float] = {}
        for window, own in zip(windows, logits, strict=True):
            number, context = window.question, own[window.lead :][: len(window.offsets)]
            chances = np.exp(_log_softmax(np.concatenate([own[:1], context])))
            none[number] = min(none.get(number, 1.0), float(chances[0].prod()))
            span = _best_span(chances[1:], window.offsets, self._limits.longest)
            best[number] = max(best.get(number, span), span, key=lambda x: x.score)
        if not self._limits.may_be_empty:
            return best
        return {n: x if x.score >= none[n] else _Span(0, 0, none[n]) for n, x in best.items()}


class _Span(NamedTuple):
    start: int  # characters
    end: int
    score: float


def _best_span(chances: np.ndarray, offsets: np.ndarray, longest: int) -> _Span:
    """From each token's chances to start and to end the answer, (tokens, 2)."""
    tokens = np.unique(np.argsort(-chances, axis=0, kind="stable")[:_CANDIDATES])
    first, last = tokens[:, None], tokens[None]
    characters = offsets[last, 1] - offsets[first, 0]
    is_short = (last - first < _LONGEST_TOKENS) | (characters <= longest)
    is_possible = (first <= last) & (characters > 0) & is_short
    if not is_possible.any():
        return _Span(0, 0, 0.0)
    scores = np.where(is_possible, chances[first, 0] * chances[last, 1], -1)
    i, j = np.unravel_index(scores.argmax(), scores.shape)
    return _Span(int(offsets[tokens[i], 0]), int(offsets[tokens[j], 1]), float(scores[i, j]))


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    return logits - np.logaddexp.reduce(logits.astype(float), axis=0)


def _read(path: str | None, options: DataOptions) -> Iterator[Question]:
    columns = [*options.text_columns, options.label_column]
    if len(columns) < 3:
        raise InputError("--task answer needs --pair-column, the column with the contexts")
    return read_questions(path or "", options.read_options, columns)


def _start(
    runner: Runner, rows: Sequence[Sequence[str]]
) -> tuple[Windows, Pending[list[np.ndarray]]]:
    check_pairs(runner.model, runner.tokenizer)
    windows = Windows(rows, runner.tokenizer, runner.max_length)
    return windows, runner.start_examples(_examples(windows, runner.tokenizer, runner.max_length))


def _examples(windows: Windows, tokenizer: Tokenizer, max_length: int) -> Examples:
    return Examples(windows.tokens, windows.starts, windows.lengths, tokenizer, max_length)


def _target(window: Window, question: Question) -> tuple[int, int]:
    """The answer's first and last token in the window, or `[CLS]` if it is not wholly there."""
    if question.span is None or not len(window.offsets):
        return 0, 0
    (start, end), (starts, ends) = question.span, window.offsets.T
    inside = np.flatnonzero((ends > start) & (starts < end))
    if not len(inside) or starts[0] > start or ends[-1] < end:
        return 0, 0
    return window.lead + int(inside[0]), window.lead + int(inside[-1])


def _marks(questions: Sequence[Question], spans: Mapping[int, _Span]) -> list[tuple[float, float]]:
    return [
        marks(questions[number].context[span.start : span.end], questions[number].answers)
        for number, span in spans.items()
    ]


def _means(marks: Sequence[tuple[float, float]]) -> Scores:
    return dict(zip(("exact_match", "f1"), np.mean(marks, axis=0).tolist(), strict=True))


def marks(guess: str, answers: Sequence[str]) -> tuple[float, float]:
    """SQuAD's exact match and F1 over words, each against the answer that is nearest."""
    guessed, right = _words(guess), [words for answer in answers if (words := _words(answer))]
    if not (guessed and right):
        return (float(not guessed and not right),) * 2
    shared = [(Counter(guessed) & Counter(words)).total() for words in right]
    f1 = max(2 * n / (len(guessed) + len(words)) for n, words in zip(shared, right, strict=True))
    return float(guessed in right), f1


def _words(text: str) -> list[str]:
    """Without case, punctuation and English articles."""
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_PUNCTUATION)).split()


class _Files:
    """The training file's questions followed by the evaluation file's."""

    labels: tuple[str, ...] = Answering.fixed_labels

    def __init__(self, options: DataOptions) -> None:
        self.options, self.questions = options, list(_read(options.data, options))
        self.in_training_file = len(self.questions)
        if options.eval_data:
            self.questions += _read(options.eval_data, options)
        self.rows = [(question.text, question.context) for question in self.questions]

    def __str__(self) -> str:
        return str(self.options.data)

    def identity(self) -> object:
        options = self.options
        paths = filter(None, (options.data, options.eval_data))
        tables = [Table(path, options.read_options).identity() for path in paths]
        return ["whole questions", options.text_columns, options.label_column, tables]

    def pieces(self) -> Iterator[Piece]:
        """No text is cut apart, so that its tokens are those that `predict` gives it."""
        return (Piece(text, ends_document=True) for text in distinct_texts(self.rows))

    def dataset(self, stream: TokenStream, tokenizer: Tokenizer) -> Dataset:
        return _Dataset(self, stream, tokenizer)

    def held_out(self) -> np.ndarray:
        """The questions to evaluate on. Those on one context stay together, unless all are."""
        numbers = np.arange(len(self.questions))
        if self.options.eval_data:
            return numbers[self.in_training_file :]
        contexts: dict[str, int] = {}
        groups = [contexts.setdefault(x.context, len(contexts)) for x in self.questions]
        chosen = np.array(groups) if len(contexts) > 1 else numbers
        return split_groups(chosen, self.options.held_out, "question")[1]


class _Dataset(ExampleDataset):
    """Its examples are windows."""

    def __init__(self, files: _Files, stream: TokenStream, tokenizer: Tokenizer) -> None:
        self.questions, length = files.questions, files.options.seq_len
        ids = [x[:-2] for x in np.split(np.asarray(stream.tokens), stream.ends[:-1] + 2)]
        self.windows = Windows(files.rows, tokenizer, length, ids)
        self._targets = np.array([_target(x, self.questions[x.question]) for x in self.windows])
        owners = np.array([window.question for window in self.windows])
        is_held_out = np.isin(owners, files.held_out())

        # Otherwise such a question would teach that it has no answer.
        has_span = np.array([question.span is not None for question in self.questions])
        is_lost = (has_span & (np.bincount(owners, self._targets[:, 0]) == 0))[
            owners
        ] & ~is_held_out
        if len(lost := np.unique(owners[is_lost])):
            log.warning(
                "left out %d question(s) whose answer fits in no window of --seq-len %d "
                "(the first: %s)",
                *(len(lost), length, self.questions[lost[0]].place),
            )
        if not len(training := np.flatnonzero(~is_held_out & ~is_lost)):
            raise InputError(f"no answer fits in a window of {length} tokens; raise --seq-len")
        examples = _examples(self.windows, tokenizer, length)
        super().__init__(examples, training, np.flatnonzero(is_held_out), files.options)
        self.facts["truncated"] = self.windows.truncated
        self._counts = [len(np.unique(owners[own])) for own in (self.training, self.held_out)]
        parts = self.windows.tokens, self.windows.starts, self._targets, self.held_out
        self.digest = hashlib.sha256(b"".join(x.tobytes() for x in parts)).hexdigest()

    def __str__(self) -> str:
        training, held_out = self._counts
        return f"{training:,} questions in {self.size:,} windows, and {held_out:,} held out"

    def lay_out(self, slots: np.ndarray, row_length: int) -> Batch:
        """`labels` are (rows, slots, 2) columns, and `label_windows` has each token's window."""
        batch = self._examples.lay_out(slots, row_length)
        columns = self._targets[slots] + batch["example_starts"][..., None]
        return batch | {
            "labels": np.where(slots[..., None] >= 0, columns, NO_LABEL).astype(np.int32),
            "label_windows": example_of_each_token(batch, slots).astype(np.int32),
        }
