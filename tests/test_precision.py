import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fp16gemm
from fp16gemm import Mode, Policy, use_precision
from fp16gemm.precision import parse_policy, resolve
from tests.support.oracle import SWAMPED, SWAMPING, UNSWAMPED


def swamp(dtype=np.float32, **options):
    a, ones = SWAMPING.astype(dtype), np.ones(768, dtype)
    return fp16gemm.matmul(a, ones, preferred_element_type=jnp.float32, **options)


@pytest.mark.parametrize(
    "name, expected",
    [
        (" True-FP16 ", "true_fp16"),
        (lax.DotAlgorithmPreset.F16_F16_F16, "true_fp16"),
        ("fp16", "fp16_acc32"),
        ("fp32-accumulate", "fp16_acc32"),
        ("pseudo-fp16", "fp16_acc32"),
        ("F16_F16_F32", "fp16_acc32"),
        ("bfloat16", "bf16"),
        ("tensorfloat32", "tf32"),
        (lax.Precision.HIGH, "tf32"),
        ("3xtf32", "tf32x3"),
        ((lax.Precision.HIGHEST, "highest"), "fp32"),
        (("highest", "default"), "fp32"),
        (("high", "highest"), "fp32"),
        (lax.DotAlgorithmPreset.BF16_BF16_F32_X3, "tf32x3"),
        (lax.DotAlgorithmPreset.BF16_BF16_F32_X6, "fp32"),
        ("float64", "fp64"),
    ],
)
def test_other_names(name, expected):
    assert parse_policy(name).modes == (expected,) * 3


def test_policy_as_text():
    policy = parse_policy("true_fp16, weight-grad=fp16")
    assert policy.modes == ("true_fp16", "true_fp16", "fp16_acc32")
    assert str(policy) == "true_fp16,weight_grad=fp16_acc32"
    assert {policy} == {Policy("true_fp16", weight_grad=Mode.FP16_ACC32)}


@pytest.mark.parametrize(
    "precision, message",
    [
        ("true_pf16", "did you mean 'true_fp16'.*tf32"),
        ("bf16,weight=fp32", "did you mean 'weight_grad'"),
        ("bf16,fp32", "sets forward twice"),
        ("weight_grad=fp32", "no forward mode"),
        (("true_fp16", "bf16"), "names two"),
        (16, "got 16"),
    ],
)
def test_bad_precision(precision, message):
    with pytest.raises(ValueError, match=message):
        swamp(precision=precision)


@pytest.mark.parametrize(
    "name", ["FP16GEMM_PRECISION", "FP16GEMM_BACKEND", "FP16GEMM_STRICT", "MXNET_FC_TRUE_FP16"]
)
def test_bad_variable(monkeypatch, name):
    monkeypatch.setenv(name, "maybe")
    with pytest.raises(ValueError, match=f"{name}.*maybe"):
        swamp()


def test_argument_beats_block_beats_variable(monkeypatch):
    monkeypatch.setenv("FP16GEMM_PRECISION", "true_fp16")
    assert (
        swamp() == swamp(precision=lax.Precision.DEFAULT) == swamp(precision="fastest") == SWAMPED
    )
    with use_precision("tf32"):
        assert swamp() == UNSWAMPED
        assert swamp(precision="true_fp16") == SWAMPED
    monkeypatch.setenv("FP16GEMM_PRECISION", " ")
    assert swamp() == UNSWAMPED


def test_jit_cache_follows_the_block():
    jitted = jax.jit(lambda a: fp16gemm.matmul(a, jnp.ones(768)))
    for mode, expected in [("true_fp16", SWAMPED), ("fp16", UNSWAMPED), ("true_fp16", SWAMPED)]:
        with use_precision(mode):
            assert jitted(SWAMPING) == expected


def test_backward_pass_keeps_the_mode_of_an_ended_block():
    with use_precision("true_fp16"):
        _, pullback = jax.vjp(lambda x: fp16gemm.matmul(x, jnp.ones((1, 768))), jnp.ones(1))
    assert pullback(SWAMPING)[0] == SWAMPED


def test_mxnet_flag_changes_only_default_fp16_products(monkeypatch):
    assert swamp(np.float16) == UNSWAMPED
    monkeypatch.setenv("MXNET_FC_TRUE_FP16", "True")
    assert swamp(np.float16) == SWAMPED
    assert swamp(np.float32) == swamp(np.float16, precision="fp16_acc32") == UNSWAMPED
    assert resolve(default=Mode.FP16_ACC32) == (Policy("true_fp16"), "MXNET_FC_TRUE_FP16")


def test_mxnets_own_test(monkeypatch):
    random = np.random.default_rng(0)
    x, weights = (random.random(shape).astype(np.float16) for shape in [(1, 512), (128, 512)])
    results = []
    for flag in "01":
        monkeypatch.setenv("MXNET_FC_TRUE_FP16", flag)
        results.append(np.float32(fp16gemm.einsum("bi,oi->bo", x, weights)))
    np.testing.assert_allclose(*results, atol=1e-2, rtol=1e-2)
    assert not np.array_equal(*results)


def test_import_needs_no_trainer_or_kernel_packages():
    code = "import sys, fp16gemm; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"tokenizers", "matplotlib", "torch", "models", "fp16gemm.models"}
    assert "jax.experimental.pallas" not in loaded
