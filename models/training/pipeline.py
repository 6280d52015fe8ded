"""Keeps the device busy: steps are started ahead of it and metrics are read behind it.

One thread does all of it, since starting a step does not wait for the device. Threads for the
batches and the metrics would only take turns at Python's lock, and each turn costs a short step.
"""

import collections
import math
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import jax

State = TypeVar("State")
Input = TypeVar("Input")

_STEPS_IN_FLIGHT = 3


class Pipeline(Generic[State, Input]):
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
        step: Callable[[State, Input], tuple[State, jax.Array]],
        state: State,
        make_batch: Callable[[int], Input],
        read_metrics: Callable[[jax.Array], dict[str, float]],
        done: int,
    ) -> None:
        self.state = state
        self._step, self._make_batch, self._read_metrics = step, make_batch, read_metrics
        self._read = done
        self._in_flight: collections.deque[jax.Array] = collections.deque()
        self._clock = 0.0
        self._paused = True

    def advance(self) -> list[dict[str, Any]]:
        """Dispatch one step, and return the metrics of the steps that have ended meanwhile."""
        if self._paused:
            self._clock, self._paused = time.perf_counter(), False
        batch = self._make_batch(self._read + len(self._in_flight))
        self.state, metrics = self._step(self.state, batch)
        metrics.copy_to_host_async()
        self._in_flight.append(metrics)
        return self._collect(wait=len(self._in_flight) > _STEPS_IN_FLIGHT)

    def drain(self) -> list[dict[str, Any]]:
        """Wait for the steps in flight, and return their metrics. The clock then stops."""
        rows = []
        while self._in_flight:
            rows += self._collect(wait=True)
        self._paused = True  # time spent evaluating or saving is no step's
        return rows

    def _collect(self, wait: bool) -> list[dict[str, Any]]:
        """Steps that are found ended together share the time, so times add up to wall time."""
        ended = [self._read_metrics(self._in_flight.popleft())] if wait else []
        while self._in_flight and self._in_flight[0].is_ready():  # type: ignore[attr-defined]
            ended.append(self._read_metrics(self._in_flight.popleft()))
        if not ended:
            return []
        start, self._clock = self._clock, time.perf_counter()
        step_ms = round(1000 * (self._clock - start) / len(ended), 4)
        first, self._read = self._read + 1, self._read + len(ended)
        return [
            {"step": step, **_for_json(values), "step_ms": step_ms}
            for step, values in enumerate(ended, first)
        ]


def _for_json(values: dict[str, float]) -> dict[str, float | None]:
    return {name: x if math.isfinite(x) else None for name, x in values.items()}
