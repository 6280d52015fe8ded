"""Runs a CUDA C++ kernel as part of an XLA program, inside its CUDA graphs.

XLA's call for PTX is internal to it, and this is the only module that uses it. That call passes a
kernel nothing but buffers, so sizes and options are compiled in, as constants.

A `.cu` file defines `struct Arguments`, with an `Array` for each buffer, and `run(Arguments)`. It
can count on these, besides its own constants:

- `THREADS` and `SHARED_BYTES`, for each block;
- for each buffer `name`, `HAS_NAME`, and its element type `name_t` (`float` if it is absent).
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import jax
import numpy as np

from . import nvrtc
from .card import AMPERE, HOPPER, TURING, Capability, target_card

_TARGET = "__gpu$xla.gpu.ptx"
_TYPES = {
    **{"float16": "f16", "bfloat16": "bf16", "float32": "float"},
    **{"int32": "int", "uint8": "u8", "bool": "char"},
}


class Code(NamedTuple):
    """A constant that is written in C++."""

    text: str


# A dtype becomes a type's name.
Constant: TypeAlias = bool | int | float | np.dtype | Code
Buffer: TypeAlias = jax.Array | jax.ShapeDtypeStruct | None


def shared_bytes_limit(capability: Capability) -> int:
    """What a block may have on every card that runs the PTX for this capability."""
    return {TURING: 64, HOPPER: 227}.get(capability, 99) * 1024


def _declare(name: str, value: Constant) -> str:
    if isinstance(value, np.dtype):
        return f"using {name} = {_TYPES[value.name]};"
    if isinstance(value, Code):
        return f"#define {name} {value.text}"
    if isinstance(value, bool):
        return f"constexpr bool {name} = {str(value).lower()};"
    if isinstance(value, float):
        return f"constexpr float {name} = {value.hex()};"
    return f"constexpr int {name} = {int(value)};"


def _strides(shape: tuple[int, ...]) -> str:
    return ", ".join(str(math.prod(shape[i + 1 :]) * (size > 1)) for i, size in enumerate(shape))


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One launch of one `.cu` file.

    Attributes:
        file: its name, without the suffix.
        constants: what that file asks for.
        blocks, threads, shared_bytes: the launch's size.
        blocks_per_core: how many blocks should fit in a multiprocessor's registers.
        label: its name in profiles, if not the file's.
        capability: what to compile it for, if it needs more than Ampere's instructions.
        in_place: whether its first output takes the memory of its first input. Only the thread
            that writes an element may read it.
    """

    file: str
    constants: Mapping[str, Constant]
    blocks: int
    threads: int
    shared_bytes: int = 0
    blocks_per_core: int = 1
    label: str = ""
    capability: Capability | None = None
    in_place: bool = False

    @property
    def name(self) -> str:
        return f"fp16gemm_mma_{self.label or self.file}"

    def source(self, buffers: Mapping[str, Buffer]) -> str:
        """The whole program. Its entry takes the buffers that are present, in order."""
        constants = {"THREADS": self.threads, "SHARED_BYTES": self.shared_bytes, **self.constants}
        for name, buffer in buffers.items():
            constants[f"HAS_{name.upper()}"] = buffer is not None
            constants[f"{name}_t"] = np.dtype(np.float32 if buffer is None else buffer.dtype)
        present = {name: buffer for name, buffer in buffers.items() if buffer is not None}
        parameters = ", ".join(f"{name}_t* __restrict__ {name}" for name in present)
        bounds = f"__launch_bounds__(THREADS, {self.blocks_per_core})"
        lines = [
            '#include "ptx.cuh"',
            *(_declare(name, value) for name, value in constants.items()),
            f'#include "{self.file}.cu"',
            f'extern "C" __global__ void {bounds} {self.name}({parameters}) {{',
            "Arguments args = {};",
            *(f"args.{name} = {{{name}, {{{_strides(x.shape)}}}}};" for name, x in present.items()),
            "run(args);",
            "}",
        ]
        return "\n".join(lines)

    def __call__(
        self,
        inputs: Mapping[str, jax.Array | None],
        outputs: Mapping[str, jax.ShapeDtypeStruct | None],
    ) -> list[jax.Array | None]:
        """The outputs in order, with None for those that are None."""
        arrays = [x for x in inputs.values() if x is not None]
        types = [x for x in outputs.values() if x is not None]
        capability = self.capability or (AMPERE if target_card().capability >= AMPERE else TURING)
        results = iter(call(self, self.source({**inputs, **outputs}), capability, arrays, types))
        return [None if x is None else next(results) for x in outputs.values()]


def call(
    kernel: Kernel,
    source: str,
    capability: Capability,
    arrays: list[jax.Array],
    types: list[jax.ShapeDtypeStruct],
) -> list[jax.Array]:
    """Compiles a kernel's `source`, and puts its launch into the program being traced."""
    ptx = nvrtc.compile_to_ptx(source, capability)
    escaped = ptx.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    fields = {
        "name": f'"{kernel.name}"',
        "kernel_type": '"ptx"',
        "kernel_data": f'"{escaped}"',
        **{"grid_x": kernel.blocks, "grid_y": 1, "grid_z": 1},
        **{"block_x": kernel.threads, "block_y": 1, "block_z": 1},
        "shared_mem_bytes": kernel.shared_bytes,
        "output_indices": list(range(len(arrays), len(arrays) + len(types))),
    }
    config = "{" + ", ".join(f"{key} = {value}" for key, value in fields.items()) + "}"
    launch = jax.ffi.ffi_call(
        _TARGET,
        types,
        input_output_aliases={0: 0} if kernel.in_place else None,
        custom_call_api_version=2,
        legacy_backend_config=config,
    )
    return list(launch(*arrays))
