"""For programs so small that compiling them takes longer than running them.

A `hopper` kernel takes a second to compile, one after another, and XLA times dozens of kernels for
each of its own GEMMs. An `mma` kernel takes a fifth of that, on any core, and is kept on disk.
"""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import TypeVar

from ..precision import Policy
from ..runtime import cuda_driver, nvrtc
from ..runtime.card import default_card
from .choice import Request, is_available, use_backend

T = TypeVar("T")

# With no GEMM left to XLA, timing its other kernels would gain nothing.
COMPILER_OPTIONS = {"xla_gpu_autotune_level": 0}
# A result this small is 64 of `hopper`'s tiles, which fill half an H100.
_LARGEST_RESULT = 2**21


def suits(policy: Policy, tokens: int, width: int) -> bool:
    """Whether a transformer's step on one device is small enough to lose little on `mma`."""
    asked, card = Request.current(), default_card()
    if tokens * width >= _LARGEST_RESULT or not card.is_nvidia or asked.backend is not None:
        return False
    return all(is_available(mode, Request("mma"), card) for mode in policy.modes)


def tracing() -> AbstractContextManager[None]:
    return use_backend("mma")


def lowered(lower: Callable[[], T]) -> T:
    """`lower()`, with the kernels that it needs compiled side by side.

    It may be called twice, and must make a new `jax.jit` each time: the first result, which has
    gaps for the kernels that were not on disk, must not be found in JAX's cache.
    """
    with nvrtc.deferring() as deferred:
        result = lower()
    if not deferred:
        return result
    if (device := default_card().device) is not None:
        # While XLA compiles. Nobody waits for this, or hears of its failure: it only saves time.
        pool = ThreadPoolExecutor(thread_name_prefix="driver")
        for job in deferred:
            ptx = nvrtc.compile_to_ptx(*job)
            pool.submit(cuda_driver.cache_machine_code, ptx, device.local_hardware_id)
        pool.shutdown(wait=False)
    return lower()
