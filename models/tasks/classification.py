"""Batches for classifying a text, `[CLS] a [SEP]`, or a pair, `[CLS] a [SEP] b [SEP]`."""

import hashlib
import logging
from collections.abc import Iterator

import numpy as np

from ..data.labelled import LabelledTexts
from ..data.token_cache import TokenStream
from ..data.tokenizer import Tokenizer
from ..training.settings import Settings
from .task import Batch, draw, in_batches, split

log = logging.getLogger(__name__)


class Classification:
    def __init__(
        self, texts: LabelledTexts, stream: TokenStream, tokenizer: Tokenizer, settings: Settings
    ) -> None:
        self._tokens = stream.tokens
        self._tokenizer = tokenizer
        self._settings = settings
        self._classes = texts.labels
        self.labels = texts.names
        self.digest = hashlib.sha256(stream.digest.encode() + texts.labels.tobytes()).hexdigest()

        count = len(texts.labels)
        starts = np.concatenate([[0], stream.ends[:-1] + 2])
        self._starts = starts.reshape(count, texts.texts_per_example)
        lengths = (stream.ends - starts).reshape(self._starts.shape)
        self._lengths = _truncate(lengths, settings.seq_len - 1 - texts.texts_per_example)
        truncated = int((self._lengths < lengths).any(axis=1).sum())
        if truncated:
            longest = lengths.sum(axis=1).max() + 1 + texts.texts_per_example
            message = "truncated %d of %d examples to --seq-len %d; the longest has %d tokens"
            log.warning(message, truncated, count, settings.seq_len, longest)

        if settings.eval_data:
            self._train, self._held_out = np.split(np.arange(count), [texts.in_training_file])
        else:
            self._train, self._held_out = split(count, max(round(count * settings.held_out), 1))
        self.size = len(self._train)
        majority = np.bincount(self._classes[self._train]).argmax()
        hits = self._classes[self._held_out] == majority
        self.facts = {"majority_accuracy": float(hits.mean()), "truncated": truncated}

    def __str__(self) -> str:
        names = ", ".join(self.labels[:8]) + (", ..." if len(self.labels) > 8 else "")
        return (
            f"{self.size:,} examples and {len(self._held_out):,} held out, "
            f"in {len(self.labels):,} classes ({names})"
        )

    def batch(self, step: int) -> Batch:
        settings = self._settings
        return self._examples(
            self._train[draw(self.size, settings.batch_size, settings.seed, step)]
        )

    def eval_batches(self) -> Iterator[Batch]:
        size = self._settings.batch_size
        for start in range(0, len(self._held_out), size):
            yield from in_batches(self._examples(self._held_out[start : start + size]), size)

    def _examples(self, indices: np.ndarray) -> Batch:
        special, columns = self._tokenizer, np.arange(self._settings.seq_len)
        token_ids = np.full((len(indices), len(columns)), special.pad_id, np.int32)
        token_ids[:, 0] = special.cls_id
        token_types = np.zeros_like(token_ids)
        filled = np.ones((len(indices), 1), np.int64)
        for part in range(self._starts.shape[1]):
            start, length = self._starts[indices, part, None], self._lengths[indices, part, None]
            offsets = columns - filled
            inside = (offsets >= 0) & (offsets < length)
            token_ids[inside] = self._tokens[(start + offsets)[inside]]
            token_ids[offsets == length] = special.sep_id
            token_types[inside | (offsets == length)] = part
            filled += length + 1
        return {
            "token_ids": token_ids,
            "segment_ids": (columns < filled).astype(np.int32),
            "token_types": token_types,
            "labels": self._classes[indices],
        }


def _truncate(lengths: np.ndarray, room: int) -> np.ndarray:
    """Fit each row of `lengths` into `room`, cutting the longer text of a pair first."""
    if lengths.shape[1] == 1:
        return np.minimum(lengths, room)
    first, second = lengths.T
    share = room // 2 + (first > second) * (room % 2)
    first = np.minimum(first, np.maximum(room - second, share))
    return np.stack([first, np.minimum(second, room - first)], axis=1)
