"""Runs the Mosaic kernels: on a Hopper GPU where there is one, else in Pallas's interpreter."""

import contextlib
import io

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from fp16gemm.backends import hopper
from fp16gemm.backends.card import H100
from tests.fixtures import on_cpu  # noqa: F401

CORES = 2  # Of the interpreted card. With so few, blocks take several turns on small arrays.


def _wgmma(accumulator, left, right):
    """Stands in for the interpreter's, which takes no operand from registers, cannot overwrite an
    accumulator, and hides its reads from the race detector."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    def add_block(total, block):
        product = jnp.dot(*block, preferred_element_type=jnp.float32)
        return (total.astype(jnp.float32) + product).astype(total.dtype), None

    left, right = left[...], right[...]
    blocks = left.reshape(len(left), -1, 16).swapaxes(0, 1), right.reshape(-1, 16, right.shape[1])
    accumulator[...] = lax.scan(add_block, accumulator[...], blocks)[0]
    # A real wgmma reads through the same proxy as the copies that later overwrite its operands.
    plgpu.commit_smem()


@pytest.fixture
def interpret(monkeypatch, on_cpu):  # noqa: F811
    """`interpret(function, *args)` runs the kernels in it on the CPU, and fails on a data race."""
    if refusal := hopper.refusal(None, H100):
        pytest.skip(f"no Hopper kernels: {refusal}")
    from jax._src.pallas.mosaic_gpu.interpret.gpu_callbacks import reset_gpu_interpret_mode_state
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from fp16gemm.backends.hopper import mosaic

    monkeypatch.setattr(plgpu, "wgmma", _wgmma)
    monkeypatch.setattr(plgpu, "ACC", plgpu.REGS)
    monkeypatch.setattr(mosaic, "cores", lambda: CORES)

    def run(function, *args):
        options = plgpu.InterpretGPUParams(detect_races=True)
        with (
            plgpu.force_gpu_interpret_mode(options),
            contextlib.redirect_stdout(io.StringIO()) as printed,
        ):
            results = jax.block_until_ready(jax.jit(function)(*args))
        # Negative numbers are registers, whose names every block reuses. They cannot race.
        races = [x for x in printed.getvalue().split("RACE DETECTED")[1:] if "_id=-" not in x]
        assert not races, f"a data race:{races[0]}"
        return results

    yield run
    reset_gpu_interpret_mode_state()


@pytest.fixture(params=["interpreted", pytest.param("gpu", marks=pytest.mark.hopper)])
def run(request):
    """`run(function, *args)`, in the interpreter and on the GPU."""
    if request.param == "interpreted":
        return request.getfixturevalue("interpret")
    return lambda function, *args: jax.jit(function)(*args)
