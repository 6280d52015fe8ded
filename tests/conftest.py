import atexit
import collections
import os
import shutil
import tempfile

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Timing rivals for every small product would take most of a GPU run's time.
os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0 " + os.environ.get("XLA_FLAGS", "")
os.environ["FP16GEMM_TUNE"] = "0"
# The workers share one cache, and the user's own is left alone.
if "PYTEST_XDIST_WORKER" not in os.environ:
    os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(prefix="fp16gemm-tests-")
    atexit.register(shutil.rmtree, os.environ["XDG_CACHE_HOME"], ignore_errors=True)

import jax
import pytest

from fp16gemm import Mode, use_backend
from fp16gemm.dispatch.checks import SETS
from fp16gemm.dispatch.products import is_available
from fp16gemm.dispatch.request import Request
from fp16gemm.runtime.card import default_card
from tests.support.cards import pretend  # noqa: F401
from tests.support.fixtures import on_cpu  # noqa: F401
from tests.support.interpreter import interpret  # noqa: F401

jax.config.update("jax_num_cpu_devices", 4)

# FP16GEMM_CAPABILITY stays, so that one card can run the suite as older ones would.
SETTINGS = ("FP16GEMM_PRECISION", "FP16GEMM_BACKEND", "FP16GEMM_STRICT", "MXNET_FC_TRUE_FP16")
CPU_FIXTURES = {"on_cpu", "workshop", "pretend"}
# A worker's CUDA context, libraries and largest test. Of a 12 GB card, five workers get this much.
GPU_BYTES_PER_WORKER = 1.5 * 2**30


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu", action="store_true", help="fail, rather than skip, without an NVIDIA GPU"
    )


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config):
    """The time goes into compiling, so a whole run uses every core unless `-n` says otherwise."""
    unset = getattr(config.option, "numprocesses", 0) is None
    if unset and not (hasattr(config, "workerinput") or config.option.file_or_dir):
        config.option.numprocesses = "auto"
        config.option.dist = "worksteal"
    return (yield)


@pytest.hookimpl(wrapper=True, optionalhook=True)
def pytest_xdist_auto_num_workers():
    workers = min((yield), 16)
    if default_card().is_nvidia and (stats := jax.local_devices()[0].memory_stats()):
        workers = min(workers, int(stats["bytes_limit"] / GPU_BYTES_PER_WORKER))
    return max(workers, 1)


def pytest_configure(config):
    if config.getoption("--require-gpu") and not default_card().is_nvidia:
        pytest.exit(f"--require-gpu: JAX sees no NVIDIA GPU, only {jax.devices()}", returncode=1)
    if default_card().is_nvidia and not jax.config.jax_compilation_cache_dir:
        # Every worker needs the same hundreds of small programs, which are slow to compile there.
        folder = os.path.join(os.environ["XDG_CACHE_HOME"], "jax")
        jax.config.update("jax_compilation_cache_dir", folder)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def pytest_itemcollected(item):
    if CPU_FIXTURES.intersection(item.fixturenames):
        item.add_marker("cpu")


@pytest.hookimpl(tryfirst=True)  # Before `-m` reads the marks.
def pytest_collection_modifyitems(config, items):
    """A bare `pytest` leaves out the slowest tests. It keeps every case that runs on a GPU."""
    seen = collections.Counter()
    for item in items:
        if (sampled := item.get_closest_marker("sampled")) and item.get_closest_marker("cpu"):
            test = item.function, item.callspec.params.get("family")
            seen[test] += 1
            if seen[test] > sampled.args[0]:
                item.add_marker("thorough")
    if not (config.option.file_or_dir or "thorough" in config.option.markexpr):
        slow = [item for item in items if item.get_closest_marker("thorough")]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if item not in slow]


def skipped_families():
    """Each kernel family that this card cannot run, with the reason.

    One that fails its known-answer check is not among them: its tests must fail, not skip.
    """
    reasons = {name: family.refusal(default_card()) for name, family in SETS.items()}
    return {name: reason for name, reason in reasons.items() if reason}


def lacks(mode):
    """Why this GPU would run a substitute for a mode."""
    card = default_card()
    return card.lacks(Mode(mode).info.capability) if card.is_nvidia else None


def needs_optimized_code(item):
    """LLVM's optimizer is over half of the time that a CPU program takes to compile.

    Only tests of arithmetic wait for it, and those that run on a GPU.
    """
    if item.get_closest_marker("cpu"):
        return False
    return default_card().is_nvidia or item.get_closest_marker("optimized") is not None


def pytest_runtest_setup(item):
    jax.config.update("jax_disable_most_optimizations", not needs_optimized_code(item))
    if item.get_closest_marker("gpu") and not default_card().is_nvidia:
        pytest.skip("needs an NVIDIA GPU")
    for name, reason in skipped_families().items():
        if item.get_closest_marker(name):
            pytest.skip(f"no {name} kernels: {reason}")
    for mark in item.iter_markers("stands_in_for"):
        if mark.args[0] not in skipped_families():
            pytest.skip(f"this GPU runs the {mark.args[0]} kernels itself")
    for mark in item.iter_markers("needs_mode"):
        for mode in mark.args:
            if reason := lacks(mode):
                pytest.skip(f"no {mode}: {reason}")


def pytest_terminal_summary(terminalreporter, config):
    """A green run says nothing of the kernels that its card cannot run, so name them."""
    if not config.option.file_or_dir and (skipped := skipped_families()):
        terminalreporter.section("kernel families that did not run on a GPU")
        for name, reason in skipped.items():
            terminalreporter.line(f"{name}: {reason}")


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    for name in SETTINGS:
        monkeypatch.delenv(name, raising=False)


def pytest_generate_tests(metafunc):
    """A test that takes `mode` runs in each mode, on each back end that has it on this machine.

    One that takes `fp16_backend` runs on each back end that has true_fp16. fp8 rounds too coarsely
    for these tests' numbers, and has test_fp8.py.
    """
    card = default_card()
    pairs = [
        (mode, name)
        for name in ("xla", "hopper", "mma", "cublas", "emulate")
        for mode in Mode
        if mode not in (Mode.AUTO, Mode.FP64, Mode.FP8) and is_available(mode, Request(name), card)
    ]
    if "mode" in metafunc.fixturenames and not _parametrizes(metafunc, "mode"):
        metafunc.parametrize("mode", pairs, ids=["-".join(pair) for pair in pairs], indirect=True)
    if "fp16_backend" in metafunc.fixturenames:
        names = [name for mode, name in pairs if mode == Mode.TRUE_FP16]
        metafunc.parametrize("fp16_backend", names, indirect=True)


def _parametrizes(metafunc, name):
    for mark in metafunc.definition.iter_markers("parametrize"):
        names = mark.args[0]
        if name in (names.replace(",", " ").split() if isinstance(names, str) else names):
            return True
    return False


@pytest.fixture
def mode(request):
    mode, backend = request.param
    with use_backend(backend):
        yield mode


@pytest.fixture
def fp16_backend(request):
    with use_backend(request.param):
        yield request.param


def pytest_make_parametrize_id(val):
    # Bytes make long names, and a gzip header's clock makes them differ among workers.
    return "bytes" if isinstance(val, bytes) else None
