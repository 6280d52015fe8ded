"""Cards that are not here, for tests of what would be chosen and lowered for them."""

import importlib.util

import jax
import pytest
from jax.experimental import topologies

from fp16gemm.dispatch import checks
from fp16gemm.runtime import card as card_module
from fp16gemm.runtime import cuda_libraries, launch, software
from fp16gemm.runtime.card import H100, Card
from tests.support import cuda_on_cpu

T4, RTX_4090 = Card("cuda", (7, 5), 40), Card("cuda", (8, 9), 128)
needs_hopper_jax = pytest.mark.skipif(
    (_reason := checks.SETS["hopper"].refusal(H100)) is not None, reason=f"hopper: {_reason}"
)
needs_nvrtc = pytest.mark.skipif(cuda_libraries.load("nvrtc") is None, reason="needs NVRTC")


@pytest.fixture
def pretend(monkeypatch):
    """`pretend(card)` makes every device pass for that card. Trace and lower then; do not run."""

    def pretend(card):
        monkeypatch.delenv("FP16GEMM_CAPABILITY", raising=False)
        monkeypatch.setattr(card_module, "card_of", lambda device: card)

    return pretend


def for_cuda(function, *args):
    """The StableHLO of a call, as text."""
    return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def run_mma_on_cpu(monkeypatch, card=RTX_4090):
    """Makes the CPU pass for a card, on which the `mma` kernels really run."""
    if cuda_on_cpu.COMPILER is None:
        pytest.skip("needs g++")
    monkeypatch.delenv("FP16GEMM_CAPABILITY", raising=False)
    monkeypatch.setattr(card_module, "card_of", lambda device: card)
    software.software()  # Which is remembered, before the libraries turn into mere names.
    monkeypatch.setattr(cuda_libraries, "load", lambda name: name)
    monkeypatch.setattr(launch, "call", cuda_on_cpu.call)


_H100_DESCRIPTION = """
    platform_name: "CUDA"
    device_description_str: "NVIDIA H100 80GB HBM3"
    dnn_version_info { major: 9 minor: 7 }
    gpu_device_info {
        cuda_compute_capability { major: 9 }
        core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
        threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
        block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
        registers_per_block_limit: 65536 registers_per_core_limit: 65536
        shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
        shared_memory_per_core: 233472 l2_cache_size: 52428800
        device_memory_size: 84978434048 memory_bandwidth: 3352320000000
    }
"""


def absent_gpus(count=1):
    """H100s that XLA can compile for, but that run nothing. They need JAX's CUDA plugin."""
    if not any(map(importlib.util.find_spec, ("jax_cuda12_plugin", "jax_cuda13_plugin"))):
        pytest.skip("needs JAX's CUDA plugin")
    jax.devices()  # Loads the plugin.
    options = {"target_config": _H100_DESCRIPTION, "topology": f"1x1x{count}"}
    return topologies.get_topology_desc("absent", "cuda", **options).devices
