"""The batches of a run, with short examples packed into shared rows.

Packing changes where a step's examples lie, and neither which they are nor their loss. Each shape
of a batch compiles, so nearly all batches get one shape, and the rare longer ones a larger one.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fp16gemm.toolkit import round_up

from ..encoders.inputs import Batch
from ..tasks.datasets import ExampleDataset
from ..tasks.examples import pack
from ..tasks.task import Dataset
from .settings import Settings

_TILE = 128  # the attention kernels work on this many tokens at a time
_TRIAL_BATCHES = 256
_TRIAL_EXAMPLES = 2**16
# The usual shape's spare rows, in standard deviations of the rows that a batch needs.
_MARGIN = 3.5
# A longer run compiles every shape, since looking ahead would take longer than that.
_MAX_LOOK_AHEAD_EXAMPLES = 2**20


class Batches:
    """A dataset's own batches, which all have one shape.

    Attributes:
        sequences: how many a step has. An example may have several.
    """

    def __init__(self, data: Dataset, settings: Settings) -> None:
        self._data, self._settings = data, settings
        each = data.training[0].size if isinstance(data, ExampleDataset) else 1
        self.sequences = each * settings.batch_size

    def __str__(self) -> str:
        return f"{self.sequences} x {self._settings.seq_len} tokens"

    def train(self, step: int) -> Batch:
        """A function of the data, the settings and `step` alone."""
        return self._data.batch(step)

    def samples(self, steps: range) -> list[Batch]:
        """A batch of each shape that `steps` may have, the usual one first."""
        return [self.train(steps.start)]

    def held_out(self) -> Iterator[Batch]:
        """The held-out examples, in batches of one shape."""
        return self._data.eval_batches()


class _Shape(NamedTuple):
    rows: int
    slots: int  # the most examples in a row


class PackedBatches(Batches):
    """Labelled examples, several to a row.

    Args:
        data: The examples.
        settings: The run's.
        row_multiple: How many ways a batch is split, among devices and accumulation passes.
    """

    def __init__(self, data: ExampleDataset, settings: Settings, row_multiple: int) -> None:
        super().__init__(data, settings)
        self._examples = data
        size, lengths = self.sequences, data.lengths[data.training]
        self._row_length = min(settings.seq_len, round_up(int(data.lengths.max()), _TILE))
        # Each slot costs a token's work in the last layer, whether or not it is filled.
        self._slots = min(size, math.ceil(2 * self._row_length / lengths.mean()))

        # The trials ignore the run's seed, so that another seed finds its program compiled.
        trials = min(_TRIAL_BATCHES, max(_TRIAL_EXAMPLES // size, 8))
        drawn = (
            np.random.default_rng(0)
            .choice(lengths, (trials, settings.batch_size))
            .reshape(trials, size)
        )
        needed = np.array([len(pack(trial, self._row_length, self._slots)) for trial in drawn])
        usual = math.ceil(needed.mean() + _MARGIN * needed.std())
        ladder = sorted({round_up(rows, row_multiple) for rows in (usual, math.ceil(1.5 * usual))})
        # A shape that saves little is not worth compiling. The last one holds any batch.
        self._shapes = [_Shape(rows, self._slots) for rows in ladder if rows <= 0.8 * size]
        self._shapes.append(_Shape(size, 1))

    def __str__(self) -> str:
        size, rows = self._settings.batch_size, self._shapes[0].rows
        how = "packed into" if rows < self.sequences else "in"
        packed = f"{size} examples {how} " if (rows, size) != (self.sequences,) * 2 else ""
        return f"{packed}{rows} x {self._row_length} tokens"

    def train(self, step: int) -> Batch:
        return self._examples.lay_out(self._arranged(step), self._row_length)

    def samples(self, steps: range) -> list[Batch]:
        shapes = self._shapes
        if len(shapes) > 1 and len(steps) * self._settings.batch_size <= _MAX_LOOK_AHEAD_EXAMPLES:
            used = {self._arranged(step).shape for step in steps or [steps.start]}
            shapes = [shape for shape in shapes if shape in used]
        return [self._examples.lay_out(np.full(shape, -1), self._row_length) for shape in shapes]

    def held_out(self) -> Iterator[Batch]:
        return (self._examples.lay_out(slots, self._row_length) for slots in self._held_out_slots)

    @functools.cached_property
    def _held_out_slots(self) -> np.ndarray:
        """(batches, rows, slots), with a training batch's usual rows, to share its kernels."""
        slots, rows = self._packed(self._examples.held_out.ravel()), self._shapes[0].rows
        return _with_rows(slots, round_up(len(slots), rows)).reshape(-1, rows, slots.shape[1])

    def _arranged(self, step: int) -> np.ndarray:
        """A step's examples as (rows, slots), in the smallest shape that holds them."""
        chosen = self._examples.chosen(step)
        if len(self._shapes) > 1:
            slots = self._packed(chosen)
            for shape in self._shapes[:-1]:
                if len(slots) <= shape.rows:
                    return _with_rows(slots, shape.rows)
        return chosen[:, None]

    def _packed(self, examples: np.ndarray) -> np.ndarray:
        slots = pack(self._examples.lengths[examples], self._row_length, self._slots)
        return np.where(slots >= 0, examples[slots], -1)


def batches_for(data: Dataset, settings: Settings, row_multiple: int) -> Batches:
    """Packed batches where a row would otherwise hold one example and padding."""
    if settings.pack and isinstance(data, ExampleDataset):
        return PackedBatches(data, settings, row_multiple)
    return Batches(data, settings)


def _with_rows(slots: np.ndarray, rows: int) -> np.ndarray:
    return np.concatenate([slots, np.full((rows - len(slots), slots.shape[1]), -1)])
