"""One vector for each text, trained so that texts that belong together lie close.

A batch's `labels` are (rows, slots, 3): the column that a text is from, its row in the files, and
its key. For pairs the key is the same for equal texts, and for scored pairs it is the score's rank.
All three are -1 in an empty slot, and the key alone for a row's missing negative.
"""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..data.corpus import Piece, split_document
from ..data.labels import without_labels
from ..data.table import Row, Table, plain_name
from ..data.token_cache import TokenStream
from ..data.tokenizer import Tokenizer
from ..encoders.config import EncoderConfig
from ..encoders.inputs import Batch
from ..encoders.modules import Encoder, MaskedLM, Model
from ..encoders.tensor_names import Params
from ..errors import InputError
from ..sentence_files import Embedding, as_trained, unit_length
from .datasets import ExampleDataset
from .examples import Examples
from .labelled import at_row
from .regression import grade_in
from .runner import Pending, Runner
from .similarity import in_batch_losses, ranking_loss, retrieval_scores, scored_pair_scores
from .task import (
    ANY_COLUMN,
    NO_COLUMN,
    DataOptions,
    Prediction,
    Scores,
    Tally,
    Task,
    merged,
    run_model,
    shown,
    split_groups,
    with_start,
)

_MOST_HELD_OUT = 10_000  # each is compared with all the others, on the host


@dataclasses.dataclass(frozen=True)
class Embed(Task):
    """In-batch negatives for pairs, or CoSENT for scored pairs.

    Attributes:
        embedding: how the model prepares texts and pools.
        shape: a batch's columns of texts, and its rows of the file.
        score_column: the column with each pair's score, if the pairs have one.
    """

    embedding: Embedding = dataclasses.field(default_factory=Embedding)
    shape: tuple[int, int] = (2, 1)
    score_column: str | None = None

    name = "embed"
    head = Encoder
    flags = (
        *("pair_column", "negative_column", "label_column"),
        *("ignore_label", "prompt", "pair_prompt"),
    )
    usual_columns: ClassVar[Mapping[str, Any]] = {"label_column": ANY_COLUMN}
    verbatim = True  # as sentence-transformers reads them
    main_scores = ("mrr", "spearman")
    refines = True
    compares_examples = True

    def predicts_with(self, setting: str) -> bool:
        return setting in ("text_column", "columns", "quoting", "encoding")

    def prompts(
        self, model: Embedding, given: Mapping[str, Any], has_roles: bool
    ) -> dict[str, str]:
        if not has_roles:
            return super().prompts(model, given, has_roles)
        roles = {"prompt": "query", "pair_prompt": "document"}
        return {key: model.prompt(given.get(key), role) for key, role in roles.items()}

    def fits(self, model: Model) -> bool:
        return isinstance(model, Encoder | MaskedLM)

    def for_data(self, options: DataOptions) -> Task:
        """As in sentence-transformers, a column named label or score holds the pairs' scores."""
        if not options.pair_column:
            raise InputError(
                "--task embed needs --pair-column, the column with the text that belongs to each "
                f"{options.text_column!r}; a classifier is trained with --task classify"
            )
        score_column = None if options.label_column == NO_COLUMN else options.label_column
        if score_column == ANY_COLUMN:
            score_column = _usual_score_column(options.data, options)
            if not score_column and (other := _usual_score_column(options.eval_data, options)):
                raise InputError(
                    f"the pairs of {options.eval_data} have a {other!r} and those of "
                    f"{options.data} none; if all belong together, add --label-column "
                    f"{NO_COLUMN}, or else score that file with `fp16gemm evaluate`"
                )
        if score_column and options.negative_column:
            raise InputError(
                f"pairs with a score (the column {score_column!r}) take no --negative-column; "
                f"leave that out, or add --label-column {NO_COLUMN}"
            )
        if options.ignore_label and not score_column:
            raise InputError("--ignore-label needs a --label-column, and these pairs have none")
        shape = 2 + len(options.negative_column), options.batch_size
        return dataclasses.replace(self, shape=shape, score_column=score_column)

    def for_evaluation(self, options: DataOptions) -> Task:
        return self.for_data(options)

    def for_model(self, config: EncoderConfig) -> Task:
        embedding = Embedding.of(config)
        if not embedding.modes:
            raise InputError("the model's modules.json has no Pooling step, so it gives no vector")
        return dataclasses.replace(self, embedding=embedding)

    def suits_labels(self, options: DataOptions) -> bool:
        return bool(self.score_column)

    def exported(self, config: EncoderConfig, options: DataOptions) -> EncoderConfig:
        return as_trained(config, options.seq_len, options.prompt, options.pair_prompt)

    def read(self, options: DataOptions) -> _PairFiles:
        if options.batch_size < 2 and not options.negative_column:
            raise InputError("--task embed compares a batch's pairs; give a --batch-size above 1")
        return _PairFiles(self, options)

    def outputs(
        self, model: Model, params: Params, batch: Batch, key: jax.Array | None
    ) -> jax.Array:
        """(rows, slots, width), of unit length."""
        return unit_length(self.embedding(run_model(model, params, batch, key), batch))

    def has_label(self, labels: jax.Array) -> jax.Array:
        return labels[..., 0] == 0

    def losses(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        """Each pair's loss, from the vectors and labels of a whole batch."""
        column, row, keys = jnp.asarray(labels).reshape(-1, 3).T
        # Packing has shuffled the texts. This puts them back as (columns, pairs).
        order = jnp.lexsort((row, column, column < 0))[: np.prod(self.shape)].reshape(self.shape)
        vectors, keys = logits.reshape(len(keys), -1)[order], keys[order]
        if self.score_column:
            loss = ranking_loss((vectors[0] * vectors[1]).sum(axis=-1), keys[0])
            return lax.broadcast(loss, self.shape[1:])
        return in_batch_losses(vectors, keys)

    def tally(self, logits: jax.Array, batch: Batch) -> dict[str, jax.Array]:
        return {"vectors": logits, "labels": batch["labels"]}

    def scores(self, tallies: Iterable[Tally], names: Sequence[str]) -> Scores:
        """All held-out pairs are one batch here, so no score depends on the batch's size."""
        tally = merged(tallies)
        column, row, keys = tally["labels"].reshape(-1, 3).T
        order = np.lexsort((row, column))[(column < 0).sum() :].reshape(self.shape[0], -1)
        return self._scores(tally["vectors"].reshape(len(keys), -1)[order], keys[order])

    def _scores(self, vectors: np.ndarray, keys: np.ndarray) -> Scores:
        score = scored_pair_scores if self.score_column else retrieval_scores
        scores = score(np.nan_to_num(vectors), keys)
        return scores if np.isfinite(vectors).all() else dict.fromkeys(scores)

    def describe(self, summary: Mapping[str, Any]) -> str:
        titles = {
            "recall@1": "recall@1",
            "recall@10": "recall@10",
            "mrr": "MRR",
            "spearman": "Spearman",
        }
        parts = [
            f"{title} {with_start(summary, name)}"
            for name, title in titles.items()
            if summary.get(name) is not None
        ]
        return ", ".join([*parts, f"held-out loss {shown(summary['eval_loss'])}"])

    @property
    def pool(self) -> Embedding:
        return self.embedding

    def evaluate(
        self, runner: Runner, options: DataOptions, names: Sequence[str]
    ) -> tuple[int, Scores]:
        files = _PairFiles(self, options)
        texts = ([text] for row in files.texts() for text in row)
        chunks = runner.in_chunks(texts, lambda x: len(x[0]), runner.start_texts, files.keys.size)
        vectors = np.concatenate(list(chunks)).reshape(*files.keys.shape, -1)
        vectors /= np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
        return len(vectors), self._scores(vectors.swapaxes(0, 1), files.keys.T)

    def prediction_keys(self, names: Sequence[str]) -> Sequence[str]:
        return ("embedding",)

    def predict(
        self, runner: Runner, rows: Sequence[Sequence[str]], names: Sequence[str]
    ) -> Pending[list[Prediction]]:
        vectors = runner.start_texts(list(map(self.cased, rows)))
        # fp32 has no more digits than these, and JSON would write twice as many.
        return lambda: [{"embedding": row} for row in vectors().astype(float).round(8).tolist()]

    def cased(self, texts: Sequence[str]) -> Sequence[str]:
        return [text.lower() for text in texts] if self.embedding.lowercase else texts


def _usual_score_column(path: str | None, options: DataOptions) -> str | None:
    if not path:
        return None
    others = [*options.text_columns, *options.negative_column]
    names = set(map(plain_name, Table(path, options.read_options).column_names(others)))
    return next((name for name in ("label", "score") if name in names - {*others}), None)


class _PairFiles:
    """The training file's rows followed by the evaluation file's.

    Attributes:
        keys: (rows, columns), as in a batch's labels.
        anchors: for each row, a number that is the same for equal first texts.
    """

    labels: tuple[str, ...] = ()

    def __init__(self, task: Embed, options: DataOptions) -> None:
        self._task, self.options = task, options
        paths = filter(None, (options.data, options.eval_data))
        self._tables = [Table(path, options.read_options) for path in paths]
        self._columns = [*options.text_columns, *options.negative_column]
        self._columns += [task.score_column] if task.score_column else []
        keys, scores, self.in_training_file = [], [], 0
        for table in self._tables:
            for row in self._rows(table):
                keys.append([_text_key(str(text)) for text in row.values[: task.shape[0]]])
                scores.append(at_row(table, row, _score) if task.score_column else 0.0)
            self.in_training_file = self.in_training_file or len(keys)
        hashes = np.array(keys, np.uint64)
        self.keys = np.unique(hashes, return_inverse=True)[1].reshape(hashes.shape)
        self.keys[hashes == _text_key("")] = -1
        self.anchors = self.keys[:, 0].copy()
        if task.score_column:
            if len(set(scores[: self.in_training_file])) < 2:
                raise InputError(
                    f"{self}: every pair has the same {task.score_column!r}, so there is no order "
                    f"to learn; if all pairs belong together, add --label-column {NO_COLUMN}"
                )
            self.keys[:] = np.unique(scores, return_inverse=True)[1][:, None]

    def __str__(self) -> str:
        return str(self._tables[0])

    def identity(self) -> object:
        options = self.options
        reading = [options.prompt, options.pair_prompt, options.ignore_label, self._columns]
        return [
            "pairs",
            self._task.embedding.lowercase,
            reading,
            *map(Table.identity, self._tables),
        ]

    def _rows(self, table: Table) -> Iterator[Row]:
        """A row may lack a negative, and nothing else."""
        needed = [0, 1, *([-1] if self._task.score_column else [])]
        rows = table.rows(self._columns, verbatim=True)
        rows = without_labels(rows, self.options.ignore_label, table)
        return table.without_gaps(rows, {place: self._columns[place] for place in needed})

    def texts(self) -> Iterator[Sequence[str]]:
        """Each row's texts, as the model reads them."""
        prompts = [self.options.prompt, *[self.options.pair_prompt] * (self._task.shape[0] - 1)]
        for row in itertools.chain.from_iterable(map(self._rows, self._tables)):
            yield self._task.cased([f"{a}{b}" for a, b in zip(prompts, row.values, strict=False)])

    def pieces(self) -> Iterator[Piece]:
        for text in itertools.chain.from_iterable(self.texts()):
            yield from split_document(text)

    def dataset(self, stream: TokenStream, tokenizer: Tokenizer) -> _Pairs:
        rows = np.arange(len(self.keys))
        if self.options.eval_data:
            parts = rows[: self.in_training_file], rows[self.in_training_file :]
        else:  # by the first text, so that none is both learned and scored
            share = min(self.options.held_out, _MOST_HELD_OUT / len(rows))
            share = max(share, min(2 / len(set(self.anchors)), 0.5))  # One pair has no score.
            parts = split_groups(self.anchors, share, f"different {self.options.text_column!r}")
        examples = Examples.from_stream(stream, 1, tokenizer, self.options.seq_len)
        return _Pairs(
            examples, self.keys, parts, self.options, stream.digest, self._task.score_column
        )


def _text_key(text: str) -> int:
    """The same for texts that differ only in case and spaces."""
    plain = " ".join(text.casefold().split()).encode()
    return int.from_bytes(hashlib.blake2b(plain, digest_size=8).digest())


def _score(label: str) -> float:
    try:
        return grade_in(label.strip())
    except InputError as error:
        hint = f"if all pairs belong together, add --label-column {NO_COLUMN}"
        raise InputError(f"{error}; {hint}") from None


class _Pairs(ExampleDataset):
    """Each text is a sequence of its own, and a batch takes all of a row's."""

    def __init__(
        self,
        examples: Examples,
        keys: np.ndarray,
        parts: tuple[np.ndarray, np.ndarray],
        options: DataOptions,
        tokens_digest: str,
        score_column: str | None,
    ) -> None:
        sequences = np.arange(keys.size).reshape(keys.shape)
        super().__init__(examples, sequences[parts[0]], sequences[parts[1]], options)
        rows, columns = np.indices(keys.shape)
        self._labels = np.stack([columns, rows, keys], axis=-1).reshape(-1, 3).astype(np.int32)
        self.digest = hashlib.sha256(tokens_digest.encode() + self._labels.tobytes()).hexdigest()
        self._kind = f"scored by {score_column!r}" if score_column else "with in-batch negatives"
        if keys.shape[1] > 2:
            self._kind += f" and {np.count_nonzero(keys[parts[0], 2:] >= 0):,} hard ones"

    def __str__(self) -> str:
        return f"{self.size:,} pairs and {len(self.held_out):,} held out, {self._kind}"

    def lay_out(self, slots: np.ndarray, row_length: int) -> Batch:
        labels = self._labels[slots]
        labels[slots < 0] = -1
        return self._examples.lay_out(slots, row_length) | {"labels": labels}
