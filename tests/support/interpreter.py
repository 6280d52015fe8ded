"""Runs the Mosaic kernels without a GPU, in Pallas's interpreter and under its race detector."""

import contextlib
import io
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from fp16gemm.kernels import mosaic as hopper
from fp16gemm.runtime.card import H100

CORES = 2  # Of the interpreted card. With so few, blocks take several turns on small arrays.


def _wgmma(accumulator, left, right):
    """Stands in for the interpreter's own, which takes no operand from registers, cannot overwrite
    an accumulator, and hides its reads from the race detector."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    def add_block(total, block):
        product = jnp.dot(*block, preferred_element_type=jnp.float32)
        return (total.astype(jnp.float32) + product).astype(total.dtype), None

    left, right = left[...], right[...]
    blocks = left.reshape(len(left), -1, 16).swapaxes(0, 1), right.reshape(-1, 16, right.shape[1])
    accumulator[...] = lax.scan(add_block, accumulator[...], blocks)[0]
    # A real wgmma reads through the same proxy as the copies that later overwrite its operands.
    plgpu.commit_smem()


def _adding_by_hand(copy):
    """The interpreter's copies cannot add to their destination."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    def copy_or_add(source, destination, reduction_op=None, **options):
        if reduction_op is None:
            return copy(source, destination, **options)
        assert reduction_op == "add"
        source[...] += destination[...]
        plgpu.commit_smem()
        return copy(source, destination, **options)

    return copy_or_add


def _ignore_races_on_registers(monkeypatch):
    """Every block reuses the negative ids of registers, so the detector takes them for shared."""
    from jax._src.pallas.mosaic_gpu.interpret.race_detection_state import GPURaceDetectionState

    def in_memory_only(check):
        def checked(self, thread, clock, key, *args, **kwargs):
            if key.buffer_id >= 0:
                check(self, thread, clock, key, *args, **kwargs)

        return checked

    for name in "check_read", "check_write":
        check = in_memory_only(getattr(GPURaceDetectionState, name))
        monkeypatch.setattr(GPURaceDetectionState, name, check)


def _interpret(kernel, inputs):
    from jax._src.pallas.mosaic_gpu.interpret.gpu_callbacks import reset_gpu_interpret_mode_state
    from jax.experimental.pallas import mosaic_gpu as plgpu

    reset_gpu_interpret_mode_state()  # Or one kernel's failure would fail all later tests.
    with (
        jax.default_device(jax.devices("cpu")[0]),
        plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        results = jax.device_get(jax.jit(kernel)(inputs))
    # JAX 0.11 prints a race, and later releases raise.
    assert "RACE DETECTED" not in printed.getvalue(), f"a data race: {printed.getvalue()[:1000]}"
    return results


@pytest.fixture
def interpret(monkeypatch, on_cpu):
    """Hopper kernels run on the CPU in this test. With `pretend(H100)`, the layers choose them.

    A launch takes a second or two, so keep to a few tiles.
    """
    if refusal := hopper.refusal(H100):
        pytest.skip(f"no Hopper kernels: {refusal}")
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from fp16gemm.kernels.mosaic import common
    from fp16gemm.kernels.mosaic.attention import layout
    from fp16gemm.kernels.mosaic.gemm import copies

    # The interpreter has effects that a kernel has not, which a callback hides from the caller.
    # Its state is global, so one thread runs every launch.
    def launch(body, name, inputs, out_type, scratch, real=common.launch, **mesh):
        types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), out_type)
        updated = jax.tree.map(lambda x: x if isinstance(x, jax.Array) else None, out_type)

        def kernel(arrays):
            outputs = jax.tree.map(lambda like, x: like if x is None else x, types, arrays[1])
            return real(body, name, arrays[0], outputs, scratch, **mesh)

        return jax.pure_callback(
            lambda *arrays: thread.submit(_interpret, kernel, arrays).result(),
            *(types, inputs, updated),
        )

    _ignore_races_on_registers(monkeypatch)
    monkeypatch.setattr(plgpu, "wgmma", _wgmma)
    monkeypatch.setattr(plgpu, "wgmma_accumulator_load", lambda ref, wait_n: ref[...])
    monkeypatch.setattr(plgpu, "copy_smem_to_gmem", _adding_by_hand(plgpu.copy_smem_to_gmem))
    monkeypatch.setattr(plgpu, "ACC", plgpu.REGS)
    monkeypatch.setattr(layout, "untiled", lambda buffer: buffer)  # It has no tiles.
    monkeypatch.setattr(copies, "_two_views", common.shared_tiles)  # It has no tiles to undo.
    monkeypatch.setattr(common, "cores", lambda: CORES)
    monkeypatch.setattr(common, "launch", launch)
    with ThreadPoolExecutor(1) as thread:
        yield
