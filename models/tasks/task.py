"""What the training loop needs from a task, and the order in which examples are drawn."""

import functools
from collections.abc import Iterator
from typing import Protocol

import numpy as np

Batch = dict[str, np.ndarray]

# Independent random streams. The split ignores the run's seed, so that seeds can be compared.
SPLIT_STREAM, ORDER_STREAM, MASK_STREAM, EVAL_MASK_STREAM = range(4)


class Task(Protocol):
    size: int  # training examples
    labels: tuple[str, ...]  # the classes, if the task has any
    digest: str  # changes when the data does
    facts: dict[str, float]  # for the summary, such as the score of a model that reads no text

    def batch(self, step: int) -> Batch:
        """A function of the seed and `step` alone, so the step is the position in the data."""

    def eval_batches(self) -> Iterator[Batch]:
        """The held-out examples, in batches of the training shape."""


def split(count: int, held_out: int) -> tuple[np.ndarray, np.ndarray]:
    """Sorted indices of training and of held-out examples."""
    chosen = np.zeros(count, bool)
    chosen[np.random.default_rng([SPLIT_STREAM]).choice(count, held_out, replace=False)] = True
    return np.flatnonzero(~chosen), np.flatnonzero(chosen)


def draw(count: int, batch_size: int, seed: int, step: int) -> np.ndarray:
    """The indices for `step`: each epoch is a fresh shuffle, and a batch may span several."""
    epochs, places = np.divmod(step * batch_size + np.arange(batch_size, dtype=np.int64), count)
    return np.concatenate(
        [_shuffle(count, seed, int(epoch))[places[epochs == epoch]] for epoch in np.unique(epochs)]
    )


@functools.lru_cache(maxsize=2)
def _shuffle(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([ORDER_STREAM, seed, epoch]).permutation(count)


def in_batches(examples: Batch, batch_size: int) -> Iterator[Batch]:
    """Cut `examples` into equal batches. The last is filled up with rows labelled -1."""
    count = len(examples["labels"])
    for start in range(0, count, batch_size):
        rows = np.arange(start, start + batch_size)
        batch = {key: value[np.minimum(rows, count - 1)] for key, value in examples.items()}
        batch["labels"][rows >= count] = -1
        yield batch
