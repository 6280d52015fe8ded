import time

import numpy as np
import pytest
from fp16gemm.models.training.pipeline import Pipeline


class Pending:
    """A device's result: reading it waits until the device is done."""

    def __init__(self, value, ready_at):
        self.value, self.ready_at = value, ready_at

    def __array__(self, *_, **__):
        time.sleep(max(self.ready_at - time.perf_counter(), 0))
        return np.asarray(self.value)


def test_step_times_are_the_devices_and_the_host_runs_ahead():
    def step(busy_until, batch):
        busy_until = max(busy_until, time.perf_counter()) + 0.1
        return busy_until, Pending(float(batch), busy_until)

    def read(metrics):
        return {"loss": np.asarray(metrics).item()}

    start = time.perf_counter()
    with Pipeline(step, 0.0, lambda step: 10 * step, read, done=5) as pipeline:
        assert list(pipeline.advance()) == list(pipeline.advance()) == []
        assert pipeline.state > time.perf_counter()
        rows = [row for _ in range(4) for row in pipeline.advance()] + list(pipeline.drain())
        wall_ms = 1000 * (time.perf_counter() - start)
    assert [(row["step"], row["loss"]) for row in rows] == [(s + 1, 10 * s) for s in range(5, 11)]
    assert sum(row["step_ms"] for row in rows) == pytest.approx(wall_ms, rel=0.1)
    assert np.median([row["step_ms"] for row in rows]) == pytest.approx(100, rel=0.25)
