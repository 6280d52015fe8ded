"""Chooses among ways to compute one thing by timing them on the user's card, once."""

import contextvars
import functools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..numerics.shapes import is_symbolic
from ..precision import env_flag, widen
from . import measurements
from .card import Card

# A smaller job takes too little of a step to be worth the second or two that timing it costs.
_LEAST_FLOPS_PER_CORE = 5e7
# A timed call repeats the job up to this much work, a few milliseconds. That hides the cost of
# dispatch, which for a program that calls cuBLAS is over half a millisecond.
_FLOPS_PER_CALL_AND_CORE, _MOST_COPIES = 1.2e10, 48
_ROUNDS, _CALLS = 3, 4
_is_candidate = contextvars.ContextVar("is_candidate", default=False)


def can_measure(card: Card, flops: int) -> bool:
    """The processes of one job would each find their own winner, so they never measure."""
    if card.device is None or not env_flag("FP16GEMM_TUNE", default=True):
        return False
    is_large = not is_symbolic([flops]) and flops >= _LEAST_FLOPS_PER_CORE * card.cores
    return is_large and jax.process_count() == 1


def fastest(
    question: str,
    candidates: Mapping[str, Callable[..., Any]],
    args: Sequence[Any],
    card: Card,
    flops: int,
    *,
    same_bits: bool = False,
    can_wait: bool = False,
) -> str:
    """The name of the fastest candidate, or of the first where nothing can be measured.

    Args:
        question: what else tells this job from others in the cache.
        candidates: functions of arrays that do the same job.
        args: their arguments, each a pytree. Only shapes and dtypes count.
        card: where to measure.
        flops: the size of the job.
        same_bits: whether to rule out candidates whose result is not exactly the first one's.
        can_wait: whether the first will do as part of a candidate in a larger race, which may
            well rule out all of these.
    """
    names = list(candidates)
    if len(names) == 1 or not can_measure(card, flops):
        return names[0]
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tuple(args))
    question = f"{question}, on {types}, among {names}"
    if (known := measurements.recall(card, question)) in candidates:
        return str(known)
    if can_wait and _is_candidate.get():
        return names[0]
    copies = min(_MOST_COPIES, math.ceil(_FLOPS_PER_CALL_AND_CORE * card.cores / flops))
    try:
        race = functools.partial(_race, candidates, types, card, copies, same_bits)
        seconds = measurements.run_aside(card, race)
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        # From a program's second call on, JAX reports a lack of memory as a ValueError.
        if isinstance(error, ValueError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return names[0]  # The next process tries again.
    winner = min(seconds, key=seconds.__getitem__)
    evidence = "\n".join(f"{1e6 * own:10.1f} us  {name}" for name, own in seconds.items())
    measurements.remember(card, question, winner, evidence)
    return winner


def _random_like(array: Any) -> jax.Array:
    """Zeros would run faster than real data. A short random run, repeated, is quick to make."""
    run = np.random.default_rng(array.shape).normal(0, 0.1, 65521).astype(array.dtype)
    return jnp.asarray(np.resize(run, array.shape))


def _repeated(job: Callable[..., Any], copies: int, args: Sequence[Any]) -> Any:
    """The last result of `copies` runs, and one element of each run's results.

    Each run waits for the one before. Otherwise XLA would merge them, or hold all results at once.
    """

    @jax.jit
    def once(args: Sequence[Any]) -> Any:
        result = lax.optimization_barrier(job(*args))
        args, samples = lax.optimization_barrier(
            (args, jax.tree.map(lambda x: x.ravel()[0], result))
        )
        return args, result, samples

    all_samples: list[jax.Array] = []
    for _ in range(copies):
        args, result, samples = once(args)
        all_samples += map(widen, jax.tree.leaves(samples))
    return result, jnp.stack(all_samples)


def _race(
    candidates: Mapping[str, Callable[..., Any]],
    types: Sequence[Any],
    card: Card,
    copies: int,
    same_bits: bool,
) -> dict[str, float]:
    """Each candidate's time for one job."""
    args = jax.tree.map(_random_like, tuple(types))

    def build(job: Callable[..., Any]) -> Any:
        _is_candidate.set(True)
        return jax.jit(functools.partial(_repeated, job, copies)).lower(args).compile()

    def build_aside(job: Callable[..., Any]) -> Any:
        return measurements.run_aside(card, functools.partial(build, job))

    with ThreadPoolExecutor(len(candidates)) as pool:
        programs = dict(zip(candidates, pool.map(build_aside, candidates.values()), strict=True))
    if same_bits:
        first, _ = next(iter(programs.values()))(args)
        programs = {
            name: own for name, own in programs.items() if jnp.array_equal(own(args)[0], first)
        }
    return {name: own / copies for name, own in _time_calls(programs, args).items()}


def _time_calls(programs: Mapping[str, Any], args: Any) -> dict[str, float]:
    def seconds(program: Any, calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = program(args)
        jax.block_until_ready(result)
        return (time.perf_counter() - start) / calls

    for program in programs.values():
        seconds(program, 2)  # Loads the kernels, and records their CUDA graph.
    # In turns, so that a clock that is still rising favours none.
    rounds = [[seconds(program, _CALLS) for program in programs.values()] for _ in range(_ROUNDS)]
    return dict(zip(programs, map(statistics.median, zip(*rounds, strict=True)), strict=True))
