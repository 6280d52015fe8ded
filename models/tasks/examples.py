"""Tokenized texts or pairs, laid out as rows: `[CLS] a [SEP]`, or `[CLS] a [SEP] b [SEP]`."""

import bisect
import itertools
from collections.abc import Sequence
from typing import Self

import numpy as np

from ..data.token_cache import TokenStream
from ..data.tokenizer import Tokenizer
from ..encoders.inputs import Batch

NO_LABEL = -1
FIRST_TOKEN = -2  # in place of a token's label, on the [CLS] that starts an example


class Examples:
    """Examples cut to `max_length` tokens, special ones included.

    Args:
        tokens: the ids of all texts, which may be a memory map.
        starts: (examples, texts in each), where each text begins in `tokens`.
        lengths: how many tokens each text has, likewise.
        tokenizer: says which special tokens stand around the texts.
        max_length: the most tokens that an example keeps.

    Attributes:
        lengths: each example's tokens, after the cut and with the special ones.
        full_lengths: the same before the cut.
    """

    def __init__(
        self,
        tokens: np.ndarray,
        starts: np.ndarray,
        lengths: np.ndarray,
        tokenizer: Tokenizer,
        max_length: int,
    ) -> None:
        self._tokens, self._tokenizer = tokens, tokenizer
        is_pair = lengths.shape[1] == 2
        # How many [SEP]s follow each text.
        self._separators = [tokenizer.pair_layout.separators, 1] if is_pair else [1]
        special = 1 + sum(self._separators)
        self._text_lengths = _truncate(lengths, max_length - special)
        self._starts = starts + (lengths - self._text_lengths) * tokenizer.truncates_left
        self.lengths = self._text_lengths.sum(axis=1) + special
        self.full_lengths = lengths.sum(axis=1) + special

    @classmethod
    def from_stream(
        cls, stream: TokenStream, texts_each: int, tokenizer: Tokenizer, max_length: int
    ) -> Self:
        """Each example is `texts_each` consecutive documents of `stream`."""
        starts = np.concatenate([[0], stream.ends[:-1] + 2])
        shape, lengths = (-1, texts_each), stream.ends - starts
        return cls(
            stream.tokens, starts.reshape(shape), lengths.reshape(shape), tokenizer, max_length
        )

    @classmethod
    def from_ids(
        cls, texts: Sequence[Sequence[int]], texts_each: int, tokenizer: Tokenizer, max_length: int
    ) -> Self:
        """Each example is `texts_each` consecutive lists of ids."""
        lengths = np.fromiter(map(len, texts), np.int64)
        tokens = np.fromiter(itertools.chain.from_iterable(texts), np.int32)
        shape, starts = (-1, texts_each), np.cumsum(lengths) - lengths
        return cls(tokens, starts.reshape(shape), lengths.reshape(shape), tokenizer, max_length)

    def __len__(self) -> int:
        return len(self.lengths)

    def lay_out(
        self, slots: np.ndarray, row_length: int, token_labels: np.ndarray | None = None
    ) -> Batch:
        """A model's input.

        Args:
            slots: (rows, slots), the examples that share each row, with -1 for none.
            row_length: the batch's length, which the examples of a row must fit into.
            token_labels: a label for each of `tokens`, to lay out beside them as `labels`.
        """
        sizes = np.where(slots >= 0, self.lengths[slots], 0)
        if sizes.sum(axis=1).max() > row_length:
            raise ValueError(f"a row has {sizes.sum(axis=1).max()} tokens, past {row_length}")
        first_columns = np.cumsum(sizes, axis=1) - sizes
        rows, places = np.nonzero(slots >= 0)
        examples, sizes = slots[rows, places], sizes[rows, places]
        firsts = rows * row_length + first_columns[rows, places]  # in the flattened batch

        def filled(value: int) -> np.ndarray:
            return np.full(len(slots) * row_length, value, np.int32)

        token_ids, labels = filled(self._tokenizer.pad_id), filled(NO_LABEL)
        segment_ids, positions, token_types = filled(0), filled(0), filled(0)
        whole = _ranges(firsts, sizes)
        segment_ids[whole] = np.repeat(places + 1, sizes)
        positions[whole] = whole - np.repeat(firsts, sizes)
        token_ids[whole] = self._tokenizer.sep_id  # wherever no text is written below
        token_ids[firsts], labels[firsts] = self._tokenizer.cls_id, FIRST_TOKEN
        begins = firsts + 1
        for part, separators in enumerate(self._separators):
            lengths = self._text_lengths[examples, part]
            source, text = _ranges(self._starts[examples, part], lengths), _ranges(begins, lengths)
            token_ids[text] = self._tokens[source]
            if token_labels is not None:
                labels[text] = token_labels[source]
            if part:
                token_types[_ranges(begins, lengths + 1)] = self._tokenizer.pair_layout.second_type
            begins = begins + lengths + separators

        flat = {
            "token_ids": token_ids,
            "segment_ids": segment_ids,
            "positions": positions,
            "token_types": token_types,
        } | ({} if token_labels is None else {"labels": labels})
        batch = {key: value.reshape(-1, row_length) for key, value in flat.items()}
        return batch | {"example_starts": np.where(slots >= 0, first_columns, 0).astype(np.int32)}


def pack(lengths: np.ndarray, row_length: int, slots: int) -> np.ndarray:
    """Deal examples into few rows, by best fit with the longest first.

    Args:
        lengths: each example's tokens, at most `row_length`.
        row_length: the tokens that a row holds.
        slots: the most examples in a row.

    Returns:
        (rows, slots) indices into `lengths`, with -1 in the empty slots, which come last.
    """
    order = np.argsort(-lengths, kind="stable")
    rows: list[list[int]] = []
    open_rows: list[tuple[int, int]] = []  # (room, row), sorted
    for example, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        place = bisect.bisect_left(open_rows, (length, 0))
        if place < len(open_rows):
            room, row = open_rows.pop(place)
        else:
            room, row = row_length, len(rows)
            rows.append([])
        rows[row].append(example)
        if len(rows[row]) < slots:
            bisect.insort(open_rows, (room - length, row))
    matrix = np.full((len(rows), slots), -1)
    for row, examples in enumerate(rows):
        matrix[row, : len(examples)] = examples
    return matrix


def example_of_each_token(batch: Batch, slots: np.ndarray) -> np.ndarray:
    """(rows, length), with -1 for padding, for a batch that was laid out from `slots`."""
    padded = np.pad(slots, ((0, 0), (1, 0)), constant_values=-1)
    return np.take_along_axis(padded, batch["segment_ids"], axis=1)


def by_example(values: np.ndarray, owners: np.ndarray) -> list[np.ndarray]:
    """The tokens' values, (tokens, width), as one array for each example, in order."""
    order = np.argsort(owners, kind="stable")[np.sum(owners < 0) :]
    return np.split(values[order], np.flatnonzero(np.diff(owners[order])) + 1)


def _ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`arange(start, start + length)` for each pair, end to end."""
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())


def _truncate(lengths: np.ndarray, room: int) -> np.ndarray:
    """Fit each row of `lengths` into `room`, cutting the longer text of a pair first."""
    if lengths.shape[1] == 1:
        return np.minimum(lengths, room)
    first, second = lengths.T
    share = room // 2 + (first > second) * (room % 2)
    first = np.minimum(first, np.maximum(room - second, share))
    return np.stack([first, np.minimum(second, room - first)], axis=1)
