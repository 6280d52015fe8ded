"""Keeps the device busy: batches are made ahead of it and metrics are read behind it."""

import collections
import concurrent.futures
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, Generic, Self, TypeVar

import jax

State = TypeVar("State")

_STEPS_IN_FLIGHT = 3


class Pipeline(Generic[State]):
    """Runs steps without ever waiting for the one just dispatched.

    Args:
        step: Starts `(state, batch) -> (state, metrics)` on the device.
        state: The state after `done` steps.
        make_batch: Gives the batch that follows so many steps.
        read_metrics: Waits for a step's metrics, and gives them by name.
        done: The steps already taken.
    """

    def __init__(
        self,
        step: Callable[[State, jax.Array], tuple[State, jax.Array]],
        state: State,
        make_batch: Callable[[int], jax.Array],
        read_metrics: Callable[[jax.Array], dict[str, float]],
        done: int,
    ) -> None:
        self._read_metrics = read_metrics
        self.state = state
        self.dispatched = done
        self._step = step
        self._make_batch = make_batch
        self._loader = concurrent.futures.ThreadPoolExecutor(1, "batches")
        self._reader = concurrent.futures.ThreadPoolExecutor(1, "metrics")
        self._batches = collections.deque(
            self._loader.submit(make_batch, done + ahead) for ahead in range(_STEPS_IN_FLIGHT)
        )
        self._in_flight: collections.deque[concurrent.futures.Future[Any]] = collections.deque()
        self._clock = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._loader.shutdown(cancel_futures=True)
        self._reader.shutdown(cancel_futures=True)

    def advance(self) -> Iterator[dict[str, Any]]:
        """Dispatch one step, and yield the metrics of an earlier one if enough are in flight."""
        if not self._in_flight:  # time spent evaluating or saving is no step's
            self._clock = time.perf_counter()
        self.state, metrics = self._step(self.state, self._batches.popleft().result())
        self._batches.append(
            self._loader.submit(self._make_batch, self.dispatched + _STEPS_IN_FLIGHT)
        )
        self.dispatched += 1
        self._in_flight.append(self._reader.submit(self._read, self.dispatched, metrics))
        if len(self._in_flight) > _STEPS_IN_FLIGHT:
            yield self._in_flight.popleft().result()

    def drain(self) -> Iterator[dict[str, Any]]:
        while self._in_flight:
            yield self._in_flight.popleft().result()

    def _read(self, step: int, metrics: jax.Array) -> dict[str, Any]:
        """A step's time runs from the end of the one before, so the times add up to wall time."""
        values = self._read_metrics(metrics)
        start, self._clock = self._clock, time.perf_counter()
        finite = {name: x if math.isfinite(x) else None for name, x in values.items()}  # for JSON
        return {"step": step, **finite, "step_ms": round(1000 * (self._clock - start), 4)}
