import json

import jax.numpy as jnp
import numpy as np
import pytest

import fp16gemm
from fp16gemm import Mode
from fp16gemm.dispatch import products
from fp16gemm.dispatch.checks import SETS
from fp16gemm.numerics import emulate
from fp16gemm.runtime.card import Card, default_card
from fp16gemm.tools.doctor import checkup, probes
from fp16gemm.tools.doctor import command as doctor
from tests.support.fake_kernels import replace_products

pytestmark = pytest.mark.optimized


@pytest.fixture(autouse=True)
def brief_timings(monkeypatch):
    monkeypatch.setattr(checkup, "_TIMING_SECONDS", 1e-6)


@pytest.fixture
def only_modes(monkeypatch):
    """Checking the kernels compiles all of them, which one test does."""
    monkeypatch.setattr(doctor.kernels, "check_kernels", list)


def run(capsys, *argv):
    status = doctor.main([*argv, "--json"])
    report = json.loads(capsys.readouterr().out)
    assert status == (0 if report["ok"] else 1)
    return report, {row["mode"]: row for row in report["modes"]}


def test_every_mode_passes_on_this_machine(capsys):
    report, rows = run(capsys)
    assert report["ok"], [row["notes"] for row in rows.values()]
    lacks_fp8 = default_card().is_nvidia and default_card().capability < (8, 9)
    assert set(rows) == set(Mode) - {Mode.AUTO, *[Mode.FP8] * lacks_fp8}
    found = {mode: (row["operand_bits"], row["accumulator_bits"]) for mode, row in rows.items()}
    assert found["true_fp16"] == (11, 11)
    assert found["fp16_acc32"] == (11, 24)
    assert found["fp64"] == (53, 53)
    if not rows["tf32"]["fallback"]:
        assert (found["tf32"], found["bf16"]) == ((11, 24), (8, 24))
    if default_card().is_hopper:
        assert rows["true_fp16"]["block"] == 16
    assert (
        rows["true_fp16"]["error"] > 2 * rows["fp16_acc32"]["error"] > 200 * rows["fp32"]["error"]
    )
    assert report["stock_jax"][0]["accumulator_bits"] == 24
    assert "jaxlib" in report["versions"]
    assert {row["family"]: row["status"] for row in report["families"]} == {
        name: "unavailable" if family.refusal(default_card()) else "ok"
        for name, family in SETS.items()
    }


def test_an_exact_emulator_is_checked_like_a_card():
    with fp16gemm.use_backend("emulate:a100"):
        found = checkup.check_mode(Mode.TRUE_FP16)
    assert (found.status, found.backend, found.findings.block) == ("ok", "emulate:a100", 8)


@pytest.mark.parametrize(
    ("card", "mode", "operand_bits", "accumulator"),
    [
        ("v100", "true_fp16", 11, (11, "nearest even", 4)),
        ("ada", "true_fp16", 11, (11, "nearest even", 8)),
        ("h100", "true_fp16", 11, (11, "nearest even", 16)),
        ("v100", "fp16_acc32", 11, (24, "toward zero", 4)),
        ("h100", "tf32", 11, (24, "toward zero", 8)),
        ("ada", "fp8", 4, (14, "toward zero", 16)),
        ("h100", "fp8", 4, (14, "toward zero", 32)),
    ],
)
def test_probes_find_each_tensor_cores_adder(on_cpu, card, mode, operand_bits, accumulator):
    def multiply(a, b):
        """Probes read only the diagonal, and the rest would be slow to emulate."""
        with np.errstate(over="ignore"), fp16gemm.use_backend(f"emulate:{card}"):
            sums = fp16gemm.einsum("ik,ki->i", np.float32(a), np.float32(b), precision=mode)
        return np.diag(np.float64(sums))

    found = probes.measure(multiply)
    assert found.operand_bits == operand_bits
    assert (found.accumulator_bits, found.accumulator_rounding, found.block) == accumulator


def test_probes_describe_an_arithmetic_that_no_card_has():
    def keep(x, bits, to_integer):
        fraction, exponent = np.frexp(x)
        return np.ldexp(to_integer(fraction * 2.0**bits), exponent - bits)

    def away(x):
        return np.trunc(x + np.copysign(0.5, x))

    def multiply(a, b):
        total, a, b = 0, keep(a, 6, np.trunc), keep(b, 6, np.trunc)
        for k in range(0, probes.SIDE, 12):
            total = keep(total + a[:, k : k + 12] @ b[k : k + 12], 17, away)
        return total

    assert probes.measure(multiply) == probes.Findings(6, 11, "toward zero", 17, "nearest away", 12)


def instead(mode):
    return lambda a, b, dims: emulate.dot(a, b, dims, mode, jnp.float32)


LIES = {
    "fp32 sums, rounded at the end": (
        "true_fp16",
        lambda a, b, dims: emulate.round_operand(
            instead(Mode.FP16_ACC32)(a, b, dims), Mode.TRUE_FP16
        ),
        "24 bits in its accumulator, and claims 11",
    ),
    "staged sums": ("true_fp16", instead(Mode.FP16_STAGED), "its sums move to fp32"),
    "one long run": ("fp16_staged", instead(Mode.TRUE_FP16), "its sums never move to fp32"),
    "no rounding": ("tf32", instead(Mode.FP32), "24 significant bits in its left operand"),
    "bf16 for fp8": ("fp8", instead(Mode.BF16), "8 significant bits in its left operand"),
    "too little range": ("tf32", instead(Mode.FP16_ACC32), "5 exponent bits"),
    "one narrow operand": (
        "fp32",
        lambda a, b, dims: instead(Mode.FP32)(a, emulate.round_operand(b, Mode.TF32), dims),
        "11 significant bits in its right operand",
    ),
    "a wrong corner": (
        "fp32",
        lambda a, b, dims: instead(Mode.FP32)(a, b, dims).at[0, 1].set(0),
        "its error is",
    ),
    "a crash": ("bf16", lambda a, b, dims: 1 / 0, "ZeroDivisionError"),
}


@pytest.mark.parametrize(("claimed", "lie", "complaint"), LIES.values(), ids=LIES)
def test_a_back_end_that_lies_fails(claimed, lie, complaint, capsys, monkeypatch, only_modes):
    def dot(lhs, rhs, dims, mode, dtype, out_sharding=None):
        return lie(lhs, rhs, dims).astype(dtype)

    replace_products(monkeypatch, "emulate", dot)
    assert doctor.main(["--backend", "emulate", "--modes", claimed]) == 1
    text = capsys.readouterr().out
    assert complaint in text
    assert text.endswith(f"FAILED: {claimed}.\n")


def test_a_fallback_is_shown_and_fails_only_when_strict(capsys, monkeypatch, only_modes):
    def on_a_turing(mode, request, card, gemm):
        return products.select_product(mode, request, Card("cuda", (7, 5)))

    monkeypatch.setattr(checkup, "select_product", on_a_turing)
    monkeypatch.setattr(products, "_warn_once", lambda message: None)
    monkeypatch.setattr(checkup, "dot_general", lambda a, b, *_: jnp.dot(a, b, precision="highest"))
    report, rows = run(capsys, "--modes", "tf32")
    assert report["ok"]
    assert (rows["tf32"]["fallback"], rows["tf32"]["operand_bits"]) == ("fp32", 24)
    monkeypatch.setenv("FP16GEMM_STRICT", "1")
    report, rows = run(capsys, "--modes", "tf32")
    assert not report["ok"]
    assert "needs compute capability 8.0" in rows["tf32"]["notes"][0]


@pytest.mark.parametrize(("capability", "has_fp8"), [((8, 0), False), ((8, 9), True)])
def test_a_strict_check_asks_for_fp8_only_where_the_card_has_it(
    capsys, monkeypatch, pretend, capability, has_fp8
):
    def examine(modes):
        return {"ok": True, "modes": [{"mode": mode} for mode in modes]}

    pretend(Card("cuda", capability))
    monkeypatch.setenv("FP16GEMM_STRICT", "1")
    monkeypatch.setattr(doctor, "examine", examine)
    assert ("fp8" in run(capsys)[1]) == has_fp8
    assert "fp8" in run(capsys, "--modes", "fp8")[1]


def test_a_back_end_that_runs_nothing_fails(capsys, only_modes):
    report, rows = run(capsys, "--backend", "emulate:v100", "--modes", "bf16")
    assert (report["ok"], rows["bf16"]["status"]) == (False, "unavailable")


@pytest.mark.parametrize(
    ("backend", "tflops", "words"),
    [
        ("cublas", 190, "is faster on this card: 1.90 times"),
        ("cublas", 105, "not faster on this card: 1.05 times the speed of fp16_acc32, which is"),
        ("cublas", 50, "not faster on this card: 0.50 times the speed of fp16_acc32."),
        ("emulate", 190, "not faster here: it is emulated"),
    ],
)
def test_the_verdict_follows_the_timings(backend, tflops, words):
    narrow = checkup.Checkup(Mode.TRUE_FP16, backend=backend, tflops=tflops)
    wide = checkup.Checkup(Mode.FP16_ACC32, backend="xla", tflops=100)
    assert words in doctor.speed_verdict({narrow.mode: narrow, wide.mode: wide})


@pytest.mark.parametrize(
    ("argv", "words"),
    [
        (["--backend", "emulate:h10"], "did you mean 'emulate:h100'"),
        (["--modes", "tf23"], "unknown precision"),
        (["--modes", "auto"], "auto claims no arithmetic"),
    ],
)
def test_bad_arguments_are_named(argv, words, capsys):
    with pytest.raises(SystemExit, match="2"):
        doctor.main(argv)
    assert words in capsys.readouterr().err
