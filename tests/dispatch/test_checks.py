"""A family that fails its known-answer check is left out, and one that passes is checked once."""

import dataclasses
import functools
import warnings

import jax
import numpy as np
import pytest

from fp16gemm import dot_product_attention, explain
from fp16gemm.dispatch import checks
from fp16gemm.runtime import card as card_module
from fp16gemm.runtime import launch, measurements
from fp16gemm.runtime.card import Card
from fp16gemm.tools.doctor import kernels
from tests.support import oracle
from tests.support.cards import RTX_4090, run_mma_on_cpu
from tests.support.oracle import assert_close, normal

attend = functools.partial(dot_product_attention, precision="fp16_acc32")
QUERY = normal(0, 1, 32, 1, 32, dtype=np.float16)


@pytest.fixture(
    params=[pytest.param("cpu", marks=pytest.mark.cpu), pytest.param("gpu", marks=pytest.mark.mma)]
)
def untested_card(request, monkeypatch, tmp_path):
    """A card on which `mma` would run attention, and that is new to us."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(checks, "TESTED", set())
    monkeypatch.setattr(checks, "distrust", functools.cache(checks.distrust.__wrapped__))
    device = jax.devices("cpu" if request.param == "cpu" else None)[0]
    if request.param == "cpu":
        run_mma_on_cpu(monkeypatch, dataclasses.replace(RTX_4090, device=device))
    elif card_module.default_card().is_hopper:
        monkeypatch.setenv("FP16GEMM_CAPABILITY", "8.9")
    with jax.default_device(device):
        yield


def edit_kernels(monkeypatch, old, new):
    source = launch.Kernel.source
    monkeypatch.setattr(launch.Kernel, "source", lambda *args: source(*args).replace(old, new))


@pytest.mark.parametrize(
    "old, new, cause",
    [
        ("IS_CENTRED = false", "IS_CENTRED = true", "a norm is off by"),
        ("run(args);", "no_such_function(args);", "known-answer check"),
    ],
    ids=["wrong", "does not compile"],
)
def test_a_broken_family_falls_back_with_one_warning(untested_card, monkeypatch, old, new, cause):
    edit_kernels(monkeypatch, old, new)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [jax.jit(lambda x: attend(x, x, x))(QUERY) for _ in range(2)]
    (message,) = [str(own.message) for own in caught if own.category is RuntimeWarning]
    assert "the mma kernels are off" in message and cause in message
    assert_close(results[1], oracle.in_fp32(oracle.attention, *[QUERY] * 3)[0], 3e-3)

    (operation,) = explain(attend, *[QUERY] * 3).operations
    assert not operation.fused and cause in operation.why
    monkeypatch.setattr(checks, "SETS", {"mma": checks.SETS["mma"]})
    assert [row["status"] for row in kernels.check_kernels()] == ["failed"]


@pytest.mark.parametrize("other", [{}, {"driver": 12040}, {"nvrtc": 12090}, {"cudnn": 90800}])
def test_only_the_very_software_that_was_tested_skips_the_check(monkeypatch, tmp_path, other):
    (capability, tested), checked = next(iter(checks.TESTED)), []
    card = Card("cuda", capability, 132, jax.devices("cpu")[0])
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(checks, "card_of", lambda device: card)
    monkeypatch.setattr(checks, "software", lambda: tested._replace(**other))
    monkeypatch.setattr(checks, "run_check", lambda name, card: checked.append(name))
    assert checks.distrust.__wrapped__("mma", card) is None
    assert checked == (["mma"] if other else [])


def test_a_pass_is_kept_for_the_next_process(untested_card, monkeypatch):
    assert explain(attend, *[QUERY] * 3).backend == "mma"
    checks.distrust.cache_clear()
    monkeypatch.setattr(measurements, "_remembered", {})
    monkeypatch.setattr(launch, "call", lambda *_: pytest.fail("checked again"))
    assert explain(lambda x: attend(x, x, x), QUERY).backend == "mma"


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=getattr(pytest.mark, name)) for name in checks.SETS]
)
def test_each_family_gives_the_known_answers(name):
    assert checks.run_check(name, card_module.default_card()) is None
