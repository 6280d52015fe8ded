"""Fits short examples into shared rows, so that little of a batch is padding."""

import bisect

import numpy as np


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
