"""For programs so small that compiling them takes longer than running them.

A Mosaic kernel takes a second to compile, one after another, and XLA times dozens of kernels for
each of its own GEMMs. One in CUDA C++ takes a fifth of that, on any core, and is kept on disk.
"""

import dataclasses
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import TypeVar

from ..kernels.specs import ProductCall
from ..precision import Policy
from ..runtime import cuda_driver, nvrtc
from ..runtime.card import default_card
from .request import Request, wish_for_quick_compile
from .select import select
from .table import PRODUCT

T = TypeVar("T")

# With no GEMM left to XLA, timing its other kernels would gain nothing.
COMPILER_OPTIONS = {"xla_gpu_autotune_level": 0}
# A result this small is 64 of `hopper`'s tiles, which fill half an H100.
_LARGEST_RESULT = 2**21


def suits(policy: Policy, tokens: int, width: int) -> bool:
    """Whether a transformer's step, of that size on one device, would lose little by `tracing`."""
    request, card = Request.current(), default_card()
    if tokens * width >= _LARGEST_RESULT or request.backend is not None:
        return False
    request = dataclasses.replace(request, quick_compile=True)
    selections = (select(PRODUCT, ProductCall(mode), request, card) for mode in policy.modes)
    return all(selection.implementation.compiles_quickly for selection in selections)


def tracing() -> AbstractContextManager[None]:
    """Calls that are traced in this block take the kernels that compile quickest."""
    return wish_for_quick_compile(True)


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
