"""Runs the `mma` family's own CUDA source on the CPU, in place of `launch.call`.

g++ builds each kernel against `ptx.h`, which stands in for the file that holds all their PTX.
"""

import ctypes
import functools
import hashlib
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path

import jax
import numpy as np

from fp16gemm.runtime import nvrtc

HERE = Path(__file__).parent
COMPILER = shutil.which("g++")
_one_at_a_time = threading.Lock()


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory()


def _build(source, *flags):
    library = Path(_folder().name, hashlib.sha256(source.encode()).hexdigest() + ".so")
    # A fortified longjmp refuses to change stacks.
    options = [
        "-std=c++17",
        "-shared",
        "-fPIC",
        "-w",
        "-fno-strict-aliasing",
        "-U_FORTIFY_SOURCE",
        "-x",
        "c++",
        "-",
    ]
    includes = [f"-I{folder}" for folder in (HERE, *nvrtc.SOURCES.glob("*/"))]
    command = [COMPILER, *options, *flags, *includes, "-o", library]
    result = subprocess.run(command, input=source, text=True, capture_output=True)
    assert result.returncode == 0, result.stderr
    return library


@functools.cache
def _runtime():
    runtime = ctypes.CDLL(_build('#include "runtime.cpp"', "-O3"), ctypes.RTLD_GLOBAL)
    runtime.launch.restype = ctypes.c_char_p
    return runtime


@functools.cache
def _entry(source, name, count):
    _runtime()
    arguments = ", ".join(f"Pointer{{argument({i})}}" for i in range(count))
    entry = f"""
        struct Pointer {{ void* to; template <typename E> operator E*() {{ return (E*)to; }} }};
        extern "C" __attribute__((visibility("default"))) void entry() {{ {name}({arguments}); }}
    """
    # Kernels use the same names for different code, so each library must bind to its own.
    flags = "-Og", "-Wl,-Bsymbolic", "-fno-gnu-unique"
    return ctypes.CDLL(_build(f'#include "ptx.h"\n{source}\n{entry}', *flags)).entry


def call(kernel, source, capability, arrays, types):
    entry = _entry(source, kernel.name, len(arrays) + len(types))

    def run(*inputs):
        buffers = [np.array(x, order="C") for x in inputs]
        # All ones are NaN in every float format, so an element that is not written shows.
        buffers += [np.full(x.size * x.dtype.itemsize, 255, np.uint8).view(x.dtype) for x in types]
        if kernel.in_place:
            buffers[len(inputs)] = buffers[0].copy()
        table = np.uint64(
            [(x.ctypes.data, x.nbytes, i >= len(inputs)) for i, x in enumerate(buffers)]
        )
        size = kernel.blocks, kernel.threads, kernel.shared_bytes
        with _one_at_a_time:
            problem = _runtime().launch(
                entry, *size, ctypes.c_void_p(table.ctypes.data), len(table)
            )
        assert problem is None, f"{kernel.name}: {problem.decode()}"
        return [
            x.reshape(like.shape) for x, like in zip(buffers[len(inputs) :], types, strict=True)
        ]

    return jax.pure_callback(run, types, *arrays)
