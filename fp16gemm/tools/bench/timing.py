"""Fair timing: contenders take turns, so that heat and clocks affect all alike."""

from __future__ import annotations

import dataclasses
import random
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax

from ..memory import planned_bytes

Row = dict[str, Any]
# One stream for all races: were they to share their orders, a bias would add up over shapes.
_ORDER = random.Random(0)


@dataclasses.dataclass
class Contender:
    """`run` enqueues `work` repeats of the job, and `wait` waits for what it returned."""

    facts: Row
    run: Callable[[], Any]
    wait: Callable[[Any], Any] = jax.block_until_ready
    work: int = 1

    def seconds(self, calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = self.run()
        self.wait(result)
        return (time.perf_counter() - start) / calls


def progress(text: str) -> None:
    """A run can take minutes. This goes to stderr, so that the results can be piped."""
    print(f"{text} ...", file=sys.stderr, flush=True)


def race(contenders: Sequence[Contender], repeats: int, seconds: float) -> list[Row]:
    """Each contender's facts, with the median time of a job and the spread (max - min) / median.

    A repeat enqueues jobs for about `seconds` and then waits once.
    """
    calls = []
    for contender in contenders:
        contender.seconds(1)
        calls.append(max(1, round(seconds / contender.seconds(2))))
    samples: list[list[float]] = [[] for _ in contenders]
    for _ in range(repeats):
        # A new order each time, so that nobody always inherits the same neighbour's heat.
        for i in _ORDER.sample(range(len(contenders)), len(contenders)):
            samples[i].append(contenders[i].seconds(calls[i]) / contenders[i].work * 1e3)
    return [
        {
            **contender.facts,
            "ms": (ms := statistics.median(own)),
            "spread": (max(own) - min(own)) / ms,
        }
        for contender, own in zip(contenders, samples, strict=True)
    ]


def compile_and_measure(jitted: Any, *args: Any) -> tuple[Any, Row]:
    """The executable, with the time to trace and compile it and the memory that XLA plans."""
    start = time.perf_counter()
    compiled = jitted.lower(*args).compile()
    seconds, peak = time.perf_counter() - start, planned_bytes(compiled.memory_analysis())
    return compiled, {"peak_gib": peak / 2**30, "compile_s": seconds}


def stepping(facts: Row, step: Any, state: Any, batch: Any) -> Contender:
    """A contender that trains with a jitted `(state, batch) -> (state, metrics)`."""
    compiled, cost = compile_and_measure(step, state, batch)

    def run() -> Any:
        nonlocal state
        state, metrics = compiled(state, batch)
        return metrics

    return Contender({**facts, **cost}, run)


def add_speedup(rows: list[Row], peer: str) -> list[Row]:
    """Adds how many times faster than `peer` each row is."""
    baseline = next((row["ms"] for row in rows if row["name"] == peer), None)
    return [{**row, "speedup": baseline and baseline / row["ms"]} for row in rows]
