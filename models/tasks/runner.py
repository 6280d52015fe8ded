"""Runs a trained model over many texts, packed into rows of a few fixed shapes."""

import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias, TypeVar

import jax
import numpy as np

from ..data.tokenizer import Tokenizer
from ..encoders import inputs
from ..encoders.modules import Model
from ..encoders.tensor_names import Params
from ..errors import InputError
from ..progress import progress_bar
from .examples import Examples, by_example, example_of_each_token, pack

log = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")
# Work that the device has begun. Calling it waits for the result, so the host can go on meanwhile.
Pending: TypeAlias = Callable[[], T]
# From a bare encoder's hidden states and its batch to one vector for each example.
Pool: TypeAlias = Callable[[jax.Array, inputs.Batch], jax.Array]

_SHORTEST_ROW = 128
_TOKENS_PER_SLOT = 8
_TOKENS_PER_BATCH = {"cpu": 2**10}
_TOKENS_PER_GPU_BATCH = 2**14
# Rows are read, packed and answered in chunks, so memory does not grow with the file.
_CHUNK_CHARACTERS = 2**19
_CHUNK_OUTPUTS = 2**19


class Runner:
    """A model on the default device.

    Args:
        model: a classifier, a tagger, or a bare encoder with `pool`.
        params: its parameters.
        tokenizer: its tokenizer.
        max_length: the most tokens that the model sees at once, special ones included.
        pool: what makes a bare encoder's output into one vector for each example.

    Attributes:
        truncated: how many examples were cut to `max_length` so far.
        batch_tokens: how many tokens a batch should have on this device.
    """

    def __init__(
        self,
        model: Model,
        params: Params,
        tokenizer: Tokenizer,
        max_length: int,
        pool: Pool | None = None,
    ) -> None:
        self.model, self.tokenizer, self._pool = model, tokenizer, pool
        self.params = jax.device_put(params)
        self.max_length = max_length
        self.truncated = 0
        platform = next(iter(jax.tree.leaves(self.params)[0].devices())).platform
        self.batch_tokens = _TOKENS_PER_BATCH.get(platform, _TOKENS_PER_GPU_BATCH)
        self._batch_rows: dict[int, int] = {}  # for each row length

    def in_chunks(
        self,
        rows: Iterable[T],
        size: Callable[[T], int],
        start: Callable[[list[T]], Pending[R]],
        total: int | None = None,
    ) -> Iterator[R]:
        """Each chunk's result. The host prepares the next chunk while the device works on one.

        Args:
            rows: what to work on.
            size: a row's number of characters.
            start: starts the work on a chunk of rows.
            total: the number of rows, for the progress bar.
        """
        width = getattr(self.model, "num_labels", self.model.config.hidden_size)
        waiting: list[tuple[int, Pending[R]]] = []
        with progress_bar(total=total, unit="row", delay=1) as bar:
            for chunk in _chunks(rows, size, max(_CHUNK_OUTPUTS // max(width, 64), 1)):
                waiting.append((len(chunk), start(chunk)))
                if len(waiting) > 1:
                    count, finish = waiting.pop(0)
                    yield finish()
                    bar.update(count)
            for count, finish in waiting:
                yield finish()
                bar.update(count)
        if self.truncated:
            log.warning(
                "truncated %d row(s) to %d tokens (--seq-len)", self.truncated, self.max_length
            )

    def start_texts(self, rows: Sequence[Sequence[str]]) -> Pending[np.ndarray]:
        """The outputs, (rows, width), for rows of one text each or two."""
        if len(rows[0]) == 2:
            check_pairs(self.model, self.tokenizer)
        ids = self.tokenizer.encode([text for row in rows for text in row])
        examples = Examples.from_ids(ids, len(rows[0]), self.tokenizer, self.max_length)
        self.truncated += int((examples.lengths < examples.full_lengths).sum())
        batches = [
            (slots, self._start(examples.lay_out(slots, length)))
            for slots, length in self._batches(examples)
        ]

        def finish() -> np.ndarray:
            order = np.concatenate([slots[slots >= 0] for slots, _ in batches])
            outputs = np.concatenate([np.asarray(out)[slots >= 0] for slots, out in batches])
            return self._finite(outputs[np.argsort(order)])

        return finish

    def start_examples(self, examples: Examples) -> Pending[list[np.ndarray]]:
        """Each example's logits at all its tokens, the special ones too: (tokens, labels)."""
        owners, outputs = [], []
        for slots, length in self._batches(examples):
            batch = examples.lay_out(slots, length)
            owners.append(example_of_each_token(batch, slots).ravel())
            outputs.append(self._start(batch))

        def finish() -> list[np.ndarray]:
            logits = np.concatenate(
                [np.reshape(x, (-1, x.shape[-1])) for x in map(np.asarray, outputs)]
            )
            return list(map(self._finite, by_example(logits, np.concatenate(owners))))

        return finish

    def start_tokens(self, texts: Sequence[Sequence[int]]) -> Pending[np.ndarray]:
        """A tagger's logits for every token of `texts`, end to end: (tokens, labels).

        A text past `max_length` is read in consecutive windows, so that none of it is lost.
        """
        room = self.max_length - 2
        windows = [ids[i : i + room] for ids in texts for i in range(0, max(len(ids), 1), room)]
        examples = Examples.from_ids(windows, 1, self.tokenizer, self.max_length)
        numbers = np.arange(sum(map(len, windows)))  # laid out as labels, to find the tokens again
        batches = []
        for slots, length in self._batches(examples):
            batch = examples.lay_out(slots, length, numbers)
            batches.append((batch.pop("labels"), self._start(batch)))

        def finish() -> np.ndarray:
            order = np.concatenate([places[places >= 0] for places, _ in batches])
            logits = np.concatenate([np.asarray(out)[places >= 0] for places, out in batches])
            return self._finite(logits[np.argsort(order)])

        return finish

    def start_words(
        self, sentences: Sequence[Sequence[str]]
    ) -> tuple[np.ndarray, Pending[np.ndarray]]:
        """Which of all the words have a token, and a tagger's logits at those words' first."""
        ids = self.tokenizer.encode([word for words in sentences for word in words])
        lengths, remaining = np.fromiter(map(len, ids), np.int64), iter(ids)
        texts = [
            list(itertools.chain.from_iterable(itertools.islice(remaining, len(words))))
            for words in sentences
        ]
        logits, firsts = self.start_tokens(texts), (np.cumsum(lengths) - lengths)[lengths > 0]
        return lengths > 0, lambda: logits()[firsts]

    def _batches(self, examples: Examples) -> Iterator[tuple[np.ndarray, int]]:
        """Each batch's slots and row length. Each shape compiles, so there are few."""
        powers = 2 ** np.ceil(np.log2(examples.lengths)).astype(int)
        row_lengths = np.minimum(np.maximum(powers, _SHORTEST_ROW), self.model.config.max_positions)
        for length in np.unique(row_lengths).tolist():
            chosen = np.flatnonzero(row_lengths == length)
            per_row = max(min(length, _SHORTEST_ROW) // _TOKENS_PER_SLOT, 1)
            packed = pack(examples.lengths[chosen], length, per_row)
            slots = np.where(packed >= 0, chosen[packed], -1)
            # A few texts get a small batch. It never shrinks, or a file's end would compile again.
            wanted = min(1 << (len(slots) - 1).bit_length(), max(self.batch_tokens // length, 1))
            rows = self._batch_rows[length] = max(self._batch_rows.get(length, 0), wanted)
            slots = np.pad(slots, ((0, -len(slots) % rows), (0, 0)), constant_values=-1)
            for part in slots.reshape(-1, rows, per_row):
                yield part, length

    def _start(self, batch: inputs.Batch) -> jax.Array:
        outputs = _forward(self.model, self._pool, self.params, batch)
        outputs.copy_to_host_async()
        return outputs

    def _finite(self, outputs: np.ndarray) -> np.ndarray:
        if not np.isfinite(outputs).all():
            raise not_finite(self.model)
        return outputs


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


def not_finite(model: Model) -> FloatingPointError:
    """The error for outputs that are inf or NaN, which are never given as results."""
    in_fp16 = model.dtype == np.float16
    cause = "fp16 may be too narrow for it, so try bf16 or fp32" if in_fp16 else "check its weights"
    return FloatingPointError(f"the model's outputs are not finite in {model.policy}; {cause}")


def check_pairs(model: Model, tokenizer: Tokenizer) -> None:
    """Raises if the tokenizer gives a pair's second text a type that the model lacks."""
    if 0 < model.config.type_vocab_size <= tokenizer.pair_layout.second_type:
        raise InputError("pairs need a model with two token types; this one has one")


@functools.partial(jax.jit, static_argnums=(0, 1))
def _forward(model: Model, pool: Pool | None, params: Params, batch: inputs.Batch) -> jax.Array:
    outputs: jax.Array = model.apply({"params": params}, batch)  # type: ignore[assignment]
    return outputs if pool is None else pool(outputs, batch)
