"""Finds NVIDIA's shared libraries, which JAX's CUDA extras install as wheels."""

import contextlib
import ctypes
import functools
import importlib.metadata
import re
import sys
from collections.abc import Iterator
from pathlib import Path


def _candidates(library: str) -> Iterator[str]:
    """Paths, best first: the one JAX has mapped, its wheel's, then the system's."""
    with contextlib.suppress(OSError):
        yield from re.findall(rf"/.*lib{library}\.so[.\d]*", Path("/proc/self/maps").read_text())
    plugins = {d.name.replace("_", "-") for d in importlib.metadata.distributions() if d.name}
    for major in sorted((13, 12), key=lambda major: f"jax-cuda{major}-plugin" not in plugins):
        name = f"lib{library}.so.{9 if library == 'cudnn' else major}"
        for root in sys.path:
            yield from map(str, Path(root).glob(f"nvidia/*/lib/{name}"))
        yield name


@functools.cache
def load(library: str) -> ctypes.CDLL | None:
    """A library of CUDA 12 or 13, by a name such as "nvrtc". None if it is not installed."""
    for path in _candidates(library):
        with contextlib.suppress(OSError):
            # NVRTC opens this part of itself by name, and older wheels do not say where it is.
            for part in (
                Path(path).parent.glob(f"lib{library}-builtins.so.*") if "/" in path else ()
            ):
                ctypes.CDLL(str(part))
            return ctypes.CDLL(path)
    return None
