"""Compiles CUDA C++ to PTX with NVRTC, which comes with JAX's CUDA extras."""

import contextlib
import ctypes
import functools
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from pathlib import Path
from typing import TypeAlias

from . import cuda_libraries, disk_cache
from .card import ADA, HOPPER, Capability

SOURCES = Path(__file__).parents[1] / "kernels" / "cuda"
# A driver refuses PTX that is newer than itself, and pip's NVRTC often is. So the PTX is marked
# with the oldest version that has its instructions. Every driver that JAX supports can read 8.0.
_PTX_VERSION, _ADA_PTX_VERSION = "8.0", "8.4"
Job: TypeAlias = tuple[str, Capability]
_deferred: ContextVar[set[Job] | None] = ContextVar("deferred", default=None)


@functools.cache
def _sources() -> dict[str, str]:
    return {file.name: file.read_text(encoding="utf-8") for file in SOURCES.rglob("*.cu*")}


def _strings(texts: Sequence[str]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))


def _read(library: ctypes.CDLL, program: ctypes.c_void_p, what: str) -> str:
    size = ctypes.c_size_t()
    getattr(library, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    text = ctypes.create_string_buffer(size.value)
    getattr(library, f"nvrtcGet{what}")(program, text)
    return text.value.decode()


def version() -> int:
    """Such as 12040 for 12.4, or 0 if NVRTC is missing."""
    major, minor = ctypes.c_int(), ctypes.c_int()
    if library := cuda_libraries.load("nvrtc"):
        library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return 1000 * major.value + 10 * minor.value


@contextlib.contextmanager
def deferring() -> Iterator[set[Job]]:
    """In this block, a kernel that has yet to be compiled gets empty PTX, and joins the set.

    When the block ends, those are compiled on all cores.
    """
    jobs: set[Job] = set()
    token = _deferred.set(jobs)
    try:
        yield jobs
    finally:
        _deferred.reset(token)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda job: compile_to_ptx(*job), jobs))


def compile_to_ptx(source: str, capability: Capability) -> str:
    """PTX for cards of that capability and, but for Hopper's, all later ones.

    `source` may include our files.
    """
    if (library := cuda_libraries.load("nvrtc")) is None:
        raise RuntimeError("the mma kernels need NVRTC: pip install 'jax[cuda13]' brings it")
    file = disk_cache.file_for((source, capability, version()), ".ptx.zlib")
    with contextlib.suppress(OSError, zlib.error):  # Its checksum tells of a damaged file.
        return zlib.decompress(file.read_bytes()).decode()
    if (jobs := _deferred.get()) is not None:
        jobs.add((source, capability))
        return ""
    ptx = _compile(library, source, capability)
    disk_cache.write(file, zlib.compress(ptx.encode()))
    return ptx


@functools.lru_cache(maxsize=256)
def _compile(library: ctypes.CDLL, source: str, capability: Capability) -> str:
    files, program = _sources(), ctypes.c_void_p()
    headers = len(files), _strings(list(files.values())), _strings(list(files))
    if status := library.nvrtcCreateProgram(ctypes.byref(program), source.encode(), None, *headers):
        raise RuntimeError(f"nvrtcCreateProgram failed with status {status}")
    try:
        # With the suffix come Hopper's own instructions, which no later card runs.
        architecture = "compute_{}{}".format(*capability) + "a" * (capability == HOPPER)
        options = [f"-arch={architecture}", "-std=c++17"]
        if library.nvrtcCompileProgram(program, len(options), _strings(options)):
            raise RuntimeError(f"NVRTC failed: {_read(library, program, 'ProgramLog')}")
        ptx = _read(library, program, "PTX")
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))
    # Each call in a program carries its own copy, so comments and indentation count.
    ptx = re.sub(r"[ \t]+", " ", re.sub(r"//.*", "", ptx))
    ptx = re.sub(r'\.pragma "used_bytes_mask.*', "", ptx)  # A hint that needs PTX 8.3.
    ptx = re.sub(r"\s*\n\s*", "\n", ptx)
    version = _ADA_PTX_VERSION if capability == ADA else _PTX_VERSION
    return re.sub(r"\.version \S+", f".version {version}", ptx, count=1)
