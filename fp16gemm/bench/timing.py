"""Fair timing: contenders take turns, so that heat and clocks affect all alike."""

import dataclasses
import random
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax

from ..precision import Mode
from ..tools.explain import explain_jaxpr
from ..tools.profile import planned_bytes

Result = dict[str, Any]
# One stream for all races: were they to share their orders, a bias would add up over shapes.
_ORDER = random.Random(0)


class Options(NamedTuple):
    """What every benchmark is told. Each mode runs in each variant."""

    modes: Sequence[Mode]
    variants: Sequence[str]
    repeats: int
    peers: bool
    pytorch: bool  # Whether the peers include PyTorch, where it is installed.


@dataclasses.dataclass
class Contender:
    """`run` enqueues `work` repeats of the job, and `wait` waits for what it returned."""

    facts: Result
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


def race(contenders: Sequence[Contender], repeats: int, seconds: float) -> list[Result]:
    """Each contender's facts, with the median time of a job and the spread (max - min) / median.

    A repeat enqueues jobs for about `seconds` and then waits once.
    """
    calls = []
    for contender in contenders:
        contender.seconds(1)
        # Two calls mostly time the wait. Too few in a repeat would add a share of it to each.
        guess = max(1, round(seconds / contender.seconds(2)))
        calls.append(max(1, round(seconds / contender.seconds(guess))))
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


class Program(NamedTuple):
    """A contender before it is compiled. `start(executable)` gives its `run`."""

    facts: Result
    lowered: jax.stages.Lowered
    start: Callable[[jax.stages.Compiled], Callable[[], Any]]


def lower(
    facts: Result, jitted: Any, args: Sequence[Any], start: Callable[..., Callable[[], Any]]
) -> Program:
    """Traces a call, and adds to its facts the back ends that it really runs on."""
    began = time.perf_counter()
    traced = jitted.trace(*args)
    lowered, seconds = traced.lower(), time.perf_counter() - began
    backend = explain_jaxpr(traced.jaxpr).backend
    return Program({"backend": backend, **facts, "compile_s": seconds}, lowered, start)


def compile_all(programs: Sequence[Program]) -> list[Contender]:
    """Compiles side by side, and adds the time that took and the memory that XLA plans."""

    def build(program: Program) -> Contender:
        began = time.perf_counter()
        compiled = program.lowered.compile()
        cost = {
            "compile_s": program.facts["compile_s"] + time.perf_counter() - began,
            "peak_gib": planned_bytes(compiled.memory_analysis()) / 2**30,
        }
        return Contender(program.facts | cost, program.start(compiled))

    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(build, programs))


def add_speedup(rows: list[Result], peer: str) -> list[Result]:
    """Adds how many times faster than `peer` each row is."""
    baseline = next((row["ms"] for row in rows if row["name"] == peer), None)
    return [{**row, "speedup": baseline and baseline / row["ms"]} for row in rows]
