"""The script needs a GPU, so nothing else would notice that it has fallen behind the kernels."""

import runpy
from pathlib import Path

import jax
import jax.numpy as jnp

from fp16gemm.runtime import launch, nvrtc
from fp16gemm.runtime.card import H100
from tests.support.cards import needs_hopper_jax, needs_nvrtc


@needs_hopper_jax
@needs_nvrtc
def test_it_launches_every_kernel(pretend, monkeypatch):
    launched = set()

    def record(kernel, source, capability, arrays, types):
        launched.add(kernel.file)
        return [jnp.zeros(x.shape, x.dtype) for x in types]

    def lower(function, *args):
        return jax.tree.map(
            lambda x: x.update(sharding=None), jax.jit(function).lower(*args).out_info
        )

    pretend(H100)
    monkeypatch.setattr(launch, "call", record)
    jobs = runpy.run_path(str(Path(__file__).parents[3] / "scripts/sanitize_kernels.py"))["jobs"]
    jobs.__globals__["run"] = lower
    for job in jobs():
        job()
    assert launched == {file.stem for file in nvrtc.SOURCES.rglob("*.cu")}
