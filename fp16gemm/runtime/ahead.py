"""Compiles Mosaic kernels in the background, while JAX is still lowering the rest of the program.

XLA compiles them one at a time, after all its other work, and each takes about as long as it took
to lower. But a process compiles no kernel twice. So here each is compiled as soon as it is
lowered, in a program of its own that never runs.
"""

import contextlib
import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

import jax
from jax.extend.mlir import ir
from jax.interpreters import mlir

from .card import is_for_export, local_cards

_TARGET = "mosaic_gpu_v2"
_worker = ThreadPoolExecutor(1, thread_name_prefix="fp16gemm-compile")
Attributes: TypeAlias = dict[str, bytes | bool]  # A kernel's code and options, as XLA gets them.


def _kernels_in(operation: Any) -> list[Attributes]:
    """The Mosaic kernels that an MLIR operation launches."""
    found = []

    def visit(op: Any) -> Any:
        if (
            op.name == "stablehlo.custom_call"
            and op.attributes["call_target_name"].value == _TARGET
        ):
            named = op.attributes["mhlo.backend_config"]
            found.append({own.name: _value(own.attr) for own in named})
        return ir.WalkResult.ADVANCE

    operation.operation.walk(visit)
    return found


def _value(attribute: Any) -> bytes | bool:
    return attribute.value_bytes if isinstance(attribute, ir.StringAttr) else attribute.value


def _compile(kernel: Attributes, device: Any) -> None:
    call = jax.ffi.ffi_call(_TARGET, jax.ShapeDtypeStruct((), "float32"))
    on_device = jax.sharding.make_single_device_sharding(device)
    jax.jit(functools.partial(call, **kernel), out_shardings=on_device).lower().compile()


def _hopper_at_hand() -> Any:
    """None if there is none, or if other processes may expect to share in each compile."""
    devices = (card.device for card in local_cards() if card.is_hopper)
    return next(filter(None, devices), None) if jax.process_count() == 1 else None


@contextlib.contextmanager
def compiling_ahead(ctx: mlir.LoweringRuleContext) -> Iterator[None]:
    """Starts on the kernels that this block lowers. Any error shows when XLA gets to them."""
    # A kernel lands where JAX is writing or, inside a loop, in a new function.
    blocks = ir.InsertionPoint.current.block, ctx.module_context.module.body
    earlier = [len(block.operations) for block in blocks]
    yield
    if is_for_export(ctx) or (device := _hopper_at_hand()) is None:
        return
    for block, start in zip(blocks, earlier, strict=True):
        for operation in list(block.operations)[start:]:
            for kernel in _kernels_in(operation):
                # Pools refuse work once the main thread has ended, but other threads may go on.
                with contextlib.suppress(RuntimeError):
                    _worker.submit(_compile, kernel, device)
