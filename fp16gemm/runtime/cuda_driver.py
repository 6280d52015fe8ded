"""The few calls that go to NVIDIA's driver directly, and not through XLA."""

import contextlib
import ctypes
import functools
from ctypes import byref, c_int, c_void_p
from typing import Any

_JIT_LOG_VERBOSE = 12


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def call(name: str, *args: Any) -> None:
    """Raises RuntimeError if the call fails, and OSError if there is no driver."""
    if status := getattr(_library(), name)(*args):
        raise RuntimeError(f"{name} failed with CUDA error {status}")


def cache_machine_code(ptx: str, ordinal: int) -> None:
    """Has the driver compile `ptx` for that GPU, so that XLA finds it in the driver's cache.

    Left alone, XLA has each kernel compiled in turn when a program first runs.
    """
    device, context, module = c_int(), c_void_p(), c_void_p()
    # As XLA sets it, since options may be part of the cache's key.
    options, values = (c_int * 1)(_JIT_LOG_VERBOSE), (c_void_p * 1)(1)
    with contextlib.ExitStack() as undo:
        call("cuDeviceGet", byref(device), ordinal)
        call("cuDevicePrimaryCtxRetain", byref(context), device)
        undo.callback(call, "cuDevicePrimaryCtxRelease_v2", device)
        call("cuCtxPushCurrent_v2", context)
        undo.callback(call, "cuCtxPopCurrent_v2", byref(c_void_p()))
        call("cuModuleLoadDataEx", byref(module), ptx.encode(), 1, options, values)
        call("cuModuleUnload", module)
