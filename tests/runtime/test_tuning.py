"""Choosing by measurement. A loop of products stands in for a slow kernel."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fp16gemm import explain, feed_forward
from fp16gemm.runtime import disk_cache, measurements, tuning
from fp16gemm.runtime.card import Card, default_card
from fp16gemm.runtime.software import software
from tests.support.cards import needs_nvrtc
from tests.support.oracle import assert_close, normal

ARGS = [jax.ShapeDtypeStruct((128, 128), jnp.float32)]


def slow(x):
    """Twice `x`, the long way round."""
    return 2 * x + 0 * jax.lax.fori_loop(0, 300, lambda _, y: jnp.tanh(y @ x), x)


def never(x):
    pytest.fail("a candidate was traced")


@pytest.fixture
def fastest(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("FP16GEMM_TUNE", "")
    card = Card("cuda", (8, 9), 1, jax.devices("cpu")[0])

    def fastest(candidates, flops=10**12, card=card, **options):
        return tuning.fastest("doubling", candidates, ARGS, card, flops, **options)

    fastest.card = card
    return fastest


def test_the_choice_is_kept_for_this_kind_of_card(fastest, monkeypatch):
    assert fastest({"a": slow, "b": lambda x: 2 * x}) == "b"
    monkeypatch.setattr(measurements, "_remembered", {})  # As in a new process.
    assert fastest({"a": never, "b": never}) == "b"
    other = dataclasses.replace(fastest.card, capability=(8, 6))
    assert fastest({"a": lambda x: 2 * x, "b": slow}, card=other) == "a"


@pytest.mark.parametrize("part", ["driver", "nvrtc", "cublas", "cudnn", "jax"])
def test_an_answer_holds_for_one_version_of_each_library(fastest, monkeypatch, part):
    measurements.remember(fastest.card, "which?", "this")
    assert measurements.recall(fastest.card, "which?") == "this"
    monkeypatch.setattr(measurements, "software", lambda: software()._replace(**{part: 1}))
    assert measurements.recall(fastest.card, "which?") is None


@needs_nvrtc
def test_the_versions_are_those_of_the_libraries():
    found = software()
    assert found.nvrtc // 1000 == found.cublas // 10000 in (12, 13) and found.cudnn // 10000 == 9
    assert found.driver >= 12000 or not default_card().is_nvidia


@pytest.mark.parametrize("kind", [ValueError, jax.errors.JaxRuntimeError])
def test_the_first_runs_if_timing_runs_out_of_memory(fastest, monkeypatch, kind):
    def fail(programs, args):
        raise kind("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 bytes.")

    monkeypatch.setattr(tuning, "_time_calls", fail)
    assert fastest({"a": lambda x: x + x, "b": lambda x: 2 * x}) == "a"
    assert not disk_cache.folder().exists()


def test_it_measures_from_inside_a_trace(fastest):
    found = []
    jax.jit(lambda: found.append(fastest({"a": slow, "b": lambda x: 2 * x})))()
    assert found == ["b"]


def test_a_faster_candidate_with_other_bits_is_ruled_out(fastest):
    assert fastest({"exact": slow, "close": lambda x: 2.000001 * x}, same_bits=True) == "exact"


def test_a_cache_that_is_damaged_or_cannot_be_written(fastest, monkeypatch, tmp_path):
    candidates = {"a": slow, "b": lambda x: 2 * x}
    fastest(candidates)
    (file,) = disk_cache.folder().iterdir()
    file.write_bytes(b"\xff")
    for root in tmp_path, file:
        monkeypatch.setenv("XDG_CACHE_HOME", str(root))
        monkeypatch.setattr(measurements, "_remembered", {})
        assert fastest(candidates) == "b"


def test_the_first_runs_unmeasured_when_off_small_or_among_processes(fastest, monkeypatch):
    candidates = {"a": never, "b": never}
    assert fastest(candidates, flops=1000) == "a"
    with monkeypatch.context() as patch:
        patch.setattr(jax, "process_count", lambda: 2)
        assert fastest(candidates) == "a"
    monkeypatch.setenv("FP16GEMM_TUNE", "0")
    assert fastest(candidates) == "a"


@pytest.mark.mma
def test_a_measured_mlp_gives_the_right_result(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("FP16GEMM_TUNE", "1")
    monkeypatch.setattr(tuning, "_LEAST_FLOPS_PER_CORE", 0)
    if default_card().is_hopper:
        monkeypatch.setenv("FP16GEMM_CAPABILITY", "8.9")
    x, kernel = normal(0, 256, 128, dtype=np.float16), normal(1, 128, 128) / 11

    def layer(x):
        return feed_forward(x, kernel, kernel[0], kernel, precision="true_fp16")

    with jax.default_matmul_precision("highest"):
        expected = jax.nn.gelu(np.float32(x) @ kernel + kernel[0], approximate=False) @ kernel
    assert_close(jax.jit(layer)(x), expected, 3e-3)
    (operation,) = explain(layer, x).operations
    has_rivals = default_card().capability >= (8, 0)
    assert ("the fastest on this card" in operation.why) == has_rivals
