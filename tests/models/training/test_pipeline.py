import pytest
from fp16gemm.models.training import pipeline as module


class Machine:
    """A host and a device on a made-up clock, in milliseconds."""

    def __init__(self, batch_ms, step_ms):
        self.now = self.busy_until = 0
        self.batch_ms, self.step_ms = batch_ms, step_ms

    def batch(self, step):
        self.now += self.batch_ms
        return 10 * step

    def step(self, state, batch):
        self.busy_until = max(self.busy_until, self.now) + self.step_ms
        return state + 1, Metrics(self, batch, self.busy_until)

    def read(self, metrics):
        self.now = max(self.now, metrics.ready_at)
        return {"loss": metrics.loss}


class Metrics:
    def __init__(self, machine, loss, ready_at):
        self.machine, self.loss, self.ready_at = machine, loss, ready_at

    def copy_to_host_async(self):
        pass

    def is_ready(self):
        return self.machine.now >= self.ready_at


@pytest.mark.parametrize(("batch_ms", "step_ms"), [(2, 100), (100, 2), (100, 0)])
def test_host_and_device_overlap_and_a_step_takes_the_slower_ones_time(
    monkeypatch, batch_ms, step_ms
):
    machine = Machine(batch_ms, step_ms)
    monkeypatch.setattr(module.time, "perf_counter", lambda: machine.now / 1000)
    pipeline = module.Pipeline(machine.step, 0, machine.batch, machine.read, done=5)
    rows = []
    for _ in range(2):
        for _ in range(6):
            rows += pipeline.advance()
        rows += pipeline.drain()
        machine.now += 5000  # an evaluation
    monkeypatch.undo()

    assert pipeline.state == 12
    assert [(row["step"], row["loss"]) for row in rows] == [(s + 1, 10 * s) for s in range(5, 17)]
    times = sorted(row["step_ms"] for row in rows)
    assert times[6] == pytest.approx(100)
    assert sum(times) == pytest.approx(machine.now - 10000)
    assert sum(times) == pytest.approx(2 * (600 + min(batch_ms, step_ms)))
