"""The versions of all that stands between a kernel's source and the card."""

import contextlib
import ctypes
import functools
from typing import NamedTuple

import jax
import jaxlib

from . import cuda_driver, cuda_libraries, nvrtc


class Software(NamedTuple):
    """NVIDIA's parts are numbered as they number themselves, and are 0 if they are missing."""

    jax: str
    jaxlib: str
    driver: int  # The newest CUDA that it runs, such as 13000 for 13.0.
    nvrtc: int
    cublas: int
    cudnn: int


def _driver() -> int:
    version = ctypes.c_int()
    with contextlib.suppress(OSError, RuntimeError):
        cuda_driver.call("cuDriverGetVersion", ctypes.byref(version))
    return version.value


def _library(name: str) -> int:
    library = cuda_libraries.load(name)
    return 0 if library is None else getattr(library, f"{name}GetVersion")()


@functools.cache
def software() -> Software:
    libraries = nvrtc.version(), _library("cublasLt"), _library("cudnn")
    return Software(jax.__version__, jaxlib.__version__, _driver(), *libraries)
