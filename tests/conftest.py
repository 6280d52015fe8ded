import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Autotuning every small product would take most of a GPU run's time.
os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0 " + os.environ.get("XLA_FLAGS", "")

import jax
import pytest

from fp16gemm import Mode, use_backend
from fp16gemm.backends import hopper
from fp16gemm.backends.card import default_card
from fp16gemm.backends.choice import BACKENDS

jax.config.update("jax_num_cpu_devices", 4)

SETTINGS = ("FP16GEMM_PRECISION", "FP16GEMM_BACKEND", "FP16GEMM_STRICT", "MXNET_FC_TRUE_FP16")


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
        config.option.maxprocesses = config.option.maxprocesses or 16
        config.option.dist = "worksteal"
    return (yield)


def pytest_configure(config):
    if config.getoption("--require-gpu") and not default_card().is_nvidia:
        pytest.exit(f"--require-gpu: JAX sees no NVIDIA GPU, only {jax.devices()}", returncode=1)


def pytest_runtest_setup(item):
    card = default_card()
    if item.get_closest_marker("gpu") and not card.is_nvidia:
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("hopper") and (refusal := hopper.refusal(None, card)):
        pytest.skip(f"no Hopper kernels: {refusal}")


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    for name in SETTINGS:
        monkeypatch.delenv(name, raising=False)


def pytest_generate_tests(metafunc):
    """A test that takes `mode` runs in each mode, on each back end that has it on this machine.

    One that takes `fp16_backend` runs on each back end that has true_fp16.
    """
    card = default_card()
    pairs = [
        (mode, name)
        for name in ("xla", "hopper", "cublas", "emulate")
        for mode in Mode
        if mode not in (Mode.AUTO, Mode.FP64) and not BACKENDS[name].refusal(mode, card)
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
