"""Masked-LM training: packed documents with BERT's 80/10/10 masking."""

from __future__ import annotations

import hashlib
import logging
import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ..data.corpus import Corpus
from ..data.token_cache import TokenStream, tokenize
from ..data.tokenizer import Tokenizer
from ..encoders.inputs import Batch
from ..encoders.modules import MaskedLM, Model
from ..encoders.tensor_names import Params
from ..errors import InputError
from .runner import Runner, not_finite
from .task import (
    EVAL_MASK_STREAM,
    MASK_STREAM,
    DataOptions,
    Scores,
    Tally,
    Task,
    draw,
    run_model,
    shown,
    split,
)

log = logging.getLogger(__name__)

_PREDICTED_SHARE = 0.15
_MAX_HELD_OUT_TOKENS = 2**19  # more would slow evaluation and barely sharpen it


class MaskFilling(Task):
    name = "mlm"
    head = MaskedLM
    reads_text = True

    def read(self, options: DataOptions) -> _Text:
        return _Text(options)

    def outputs(
        self, model: Model, params: Params, batch: Batch, key: jax.Array | None
    ) -> jax.Array:
        return run_model(model, params, batch, key, padded=True)

    def guesses(self, logits: jax.Array, batch: Batch) -> dict[str, jax.Array]:
        return {"right_sum": (logits.argmax(axis=-1) == batch["labels"]).sum()}

    def metrics(self, tally: Tally, names: Sequence[str]) -> Scores:
        return {"accuracy": float(tally["right_sum"] / max(tally["count_sum"], 1))}

    def evaluate(
        self, runner: Runner, options: DataOptions, names: Sequence[str]
    ) -> tuple[int, Scores]:
        held_out = _masked_file(options.data or "", runner.tokenizer, runner.max_length, options)
        count = len(held_out["labels"])
        size = min(max(runner.batch_tokens // runner.max_length, 1), count)

        @jax.jit
        def tally(params: Params, batch: Batch) -> Tally:
            return self.tally(self.outputs(runner.model, params, batch, None), batch)

        scores = self.scores((tally(runner.params, x) for x in _in_batches(held_out, size)), names)
        if scores["eval_loss"] is None:
            raise not_finite(runner.model)
        return count, scores

    def describe(self, summary: Mapping[str, Any]) -> str:
        loss, baseline = shown(summary["eval_loss"]), summary["unigram_loss"]
        return f"held-out loss {loss} (unigram baseline {baseline:.3f})"


class _Text(Corpus):
    labels: tuple[str, ...] = ()

    def __init__(self, options: DataOptions) -> None:
        super().__init__(options.text, options.text_column, options.read_options)
        self._data_options = options

    def dataset(self, stream: TokenStream, tokenizer: Tokenizer) -> MaskedWindows:
        return MaskedWindows(stream, tokenizer, self._data_options)


class _Windows:
    """A token stream in rows of `length`, each a window on it, so short documents share a row."""

    def __init__(self, stream: TokenStream, tokenizer: Tokenizer, length: int) -> None:
        if tokenizer.mask_id is None:
            raise InputError("the tokenizer has no mask_token, which --task mlm needs")
        self._mask_id, self._tokenizer, self._length = tokenizer.mask_id, tokenizer, length
        self._tokens = stream.tokens[:-2]  # every row brings its own last [SEP]
        self._replacements = np.flatnonzero(stream.counts)
        self.count = math.ceil(len(self._tokens) / (length - 2))

    def for_evaluation(self, windows: np.ndarray) -> Batch:
        """These windows, with masks that no seed changes."""
        return self.masked(self.rows(windows), np.random.default_rng([EVAL_MASK_STREAM]))

    def is_text(self, rows: np.ndarray) -> np.ndarray:
        special = self._tokenizer
        return (rows != special.cls_id) & (rows != special.sep_id) & (rows != special.pad_id)

    def rows(self, windows: np.ndarray) -> np.ndarray:
        """`[CLS] text [SEP]`, once for each document that a window touches."""
        special, width = self._tokenizer, self._length - 2
        places = windows[:, None] * width + np.arange(-1, width + 1)
        rows = self._tokens[np.clip(places, 0, len(self._tokens) - 1)].astype(np.int32)
        rows[places >= len(self._tokens)] = special.sep_id
        rows[:, 0], rows[:, -1] = special.cls_id, special.sep_id
        # A window's edge, or the end of the stream, can leave a marker with no text to mark.
        text = self.is_text(rows)
        rows[(rows == special.cls_id) & ~np.roll(text, -1, axis=1)] = special.pad_id
        rows[(rows == special.sep_id) & ~np.roll(text, 1, axis=1)] = special.pad_id
        return rows

    def masked(self, rows: np.ndarray, random: np.random.Generator) -> Batch:
        special, length = self._tokenizer, rows.shape[1]
        starts, real, text = rows == special.cls_id, rows != special.pad_id, self.is_text(rows)
        columns = np.arange(length, dtype=np.int32)
        positions = columns - np.maximum.accumulate(starts * columns, axis=1)

        slots = math.ceil(_PREDICTED_SHARE * length)
        available = text.sum(axis=1, keepdims=True)
        wanted = np.minimum(np.maximum(np.rint(_PREDICTED_SHARE * available), 1), available)
        used = np.arange(slots) < wanted
        # Random high bits over the column: sorting these shuffles each row, text first, no ties.
        keys = random.integers(2**40, size=rows.shape) + np.where(text, 0, 2**40)
        chosen = np.sort(keys * length + columns, axis=1)[:, :slots] % length
        originals = np.take_along_axis(rows, chosen, axis=1)

        dice = random.random(chosen.shape)
        visible = np.where(dice < 0.8, self._mask_id, random.choice(self._replacements, dice.shape))
        token_ids = rows.copy()
        np.put_along_axis(token_ids, chosen, np.where(used & (dice < 0.9), visible, originals), 1)
        batch = {
            "token_ids": token_ids,
            "segment_ids": np.cumsum(starts, axis=1) * real,
            "positions": positions * real,
            "masked_positions": chosen,
            "labels": np.where(used, originals, -1),
        }
        return {key: value.astype(np.int32) for key, value in batch.items()}


class MaskedWindows:
    """A run's batches, with fresh masks for each step."""

    def __init__(self, stream: TokenStream, tokenizer: Tokenizer, options: DataOptions) -> None:
        self._windows = windows = _Windows(stream, tokenizer, options.seq_len)
        self._options = options
        self._total_tokens = int(stream.counts.sum())
        self.digest, counts = stream.digest, stream.counts
        if options.eval_data:
            self._train = np.arange(windows.count)
            self._held_out = _masked_file(options.eval_data, tokenizer, options.seq_len, options)
            both = self.digest.encode() + self._held_out["token_ids"].tobytes()
            self.digest = hashlib.sha256(both).hexdigest()
        elif windows.count < 2:
            raise InputError(
                f"the text has only {self._total_tokens} tokens, too few for a training and a "
                f"held-out sequence of {options.seq_len}; add text or lower --seq-len"
            )
        else:
            most = _MAX_HELD_OUT_TOKENS // options.seq_len
            wanted = min(round(windows.count * options.held_out), most)
            self._train, held_out = split(windows.count, max(wanted, 1))
            self._held_out, rows = windows.for_evaluation(held_out), windows.rows(held_out)
            counts = counts - np.bincount(rows[windows.is_text(rows)], minlength=len(counts))
        self.size = len(self._train)
        self.facts = {"unigram_loss": self._unigram_loss(counts + 1)}

    def __str__(self) -> str:
        held_out = len(self._held_out["labels"])
        return f"{self._total_tokens:,} tokens in {self.size:,} sequences and {held_out:,} held out"

    def batch(self, step: int) -> Batch:
        seed = self._options.seed
        rows = self._windows.rows(
            self._train[draw(self.size, self._options.batch_size, seed, step)]
        )
        return self._windows.masked(rows, np.random.default_rng([MASK_STREAM, seed, step]))

    def eval_batches(self) -> Iterator[Batch]:
        return _in_batches(self._held_out, self._options.batch_size)

    def _unigram_loss(self, counts: np.ndarray) -> float:
        """The loss, on the same predictions, of the training text's add-one token frequencies."""
        labels = self._held_out["labels"]
        if (labels < 0).all():
            raise InputError("the held-out part of the text has no words; add text")
        return float(-np.log(counts[labels[labels >= 0]] / counts.sum()).mean())


def _masked_file(path: str, tokenizer: Tokenizer, length: int, options: DataOptions) -> Batch:
    """The text at `path` to evaluate on: all of it, or a fixed sample of a long one."""
    corpus = Corpus([path], options.text_column, options.read_options)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        windows = _Windows(tokenize(corpus, tokenizer, Path(folder)), tokenizer, length)
        wanted = min(windows.count, max(_MAX_HELD_OUT_TOKENS // length, 1))
        if wanted < windows.count:
            log.info("%s: scoring a sample of %d of its %d sequences", path, wanted, windows.count)
        return windows.for_evaluation(split(windows.count, wanted)[1])


def _in_batches(whole: Batch, size: int) -> Iterator[Batch]:
    """The last is filled up with rows that have nothing to predict."""
    count = len(whole["labels"])
    for start in range(0, count, size):
        rows = np.arange(start, start + size)
        batch = {key: x[np.minimum(rows, count - 1)] for key, x in whole.items()}
        batch["labels"][rows >= count] = -1
        yield batch
