import math
import runpy
from fractions import Fraction
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fp16gemm
from fp16gemm.runtime.card import default_card

pytestmark = pytest.mark.optimized

ROOT = Path(__file__).parents[2]
recorder = runpy.run_path(str(ROOT / "scripts" / "record_h100.py"))
FORMATS = {mode: name for name, modes in recorder["MODES"].items() for mode in modes}
# Products in a block of 16-bit operands, and alignment bits beyond fp32's.
CARDS = {"v100": (4, 0), "a100": (8, 1), "ada": (8, 1), "h100": (16, 2), "b200": (16, 2)}


def emulated(card, a, b, mode):
    with fp16gemm.use_backend(f"emulate:{card}"):
        return np.asarray(fp16gemm.matmul(a, b, precision=mode))


def assert_same_bits(found, expected, name=""):
    np.testing.assert_array_equal(found, expected, err_msg=name)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(found[numbers]), np.signbit(expected[numbers]), name)


def exponent(x, lowest):
    return max(math.frexp(x)[1] - 1, lowest)


def rational_dot(row, column, card, mode):
    """The published model of a tensor core, one sum at a time in exact fractions."""
    block, extra = CARDS[card]
    block //= 2 if mode == "tf32" else 1
    operand_lowest = -14 if FORMATS[mode] == "fp16" else -126
    sums = np.finfo(np.float16 if mode == "true_fp16" else np.float32)
    total = 0.0
    for start in range(0, len(row), block):
        pairs = list(zip(row[start : start + block], column[start : start + block], strict=True))
        if not math.isfinite(plain := total + sum(x * y for x, y in pairs)):
            total = plain
            continue
        tops = [sum(exponent(x, operand_lowest) for x in pair) for pair in pairs if all(pair)]
        tops += [exponent(total, sums.minexp)] if total else []
        unit = Fraction(2) ** (max([*tops, sums.minexp - 5 - extra]) - 23 - extra)
        terms = [Fraction(total), *(Fraction(x) * Fraction(y) for x, y in pairs)]
        exact = sum(math.trunc(term / unit) for term in terms) * unit
        last_place = Fraction(2) ** (exponent(exact, sums.minexp) - sums.nmant)
        to_integer = round if mode == "true_fp16" else math.trunc
        total = float(to_integer(exact / last_place) * last_place)
        total = total if abs(total) <= float(sums.max) else math.copysign(math.inf, total)
    return total


@pytest.mark.parametrize(
    ("card", "mode"),
    [(card, "true_fp16") for card in CARDS]
    + [("v100", "fp16_acc32"), ("a100", "bf16"), ("ada", "tf32")]
    + [("h100", mode) for mode in ("fp16_acc32", "bf16", "tf32")],
)
def test_equals_the_model_in_exact_fractions(card, mode):
    for name, a, b in recorder["cases"](np.random.default_rng(1), FORMATS[mode], side=6, k=37):
        rows, columns = a.tolist(), b.T.tolist()
        expected = [[rational_dot(row, column, card, mode) for column in columns] for row in rows]
        assert_same_bits(emulated(card, a, b, mode), np.float32(expected), name)


def rational_fp8_dot(row, column, block, lowest):
    """Runs of 128 in an adder of 13 fraction bits, added in fp32. `lowest` is each minexp."""

    def truncated(x, top):
        unit = Fraction(2) ** (top - 13)
        return math.trunc(x / unit) * unit

    total, partial = np.float32(0), 0
    for end in range(block, len(row) + block, block):
        pairs = list(zip(row[end - block : end], column[end - block : end], strict=True))
        tops = [sum(map(exponent, pair, lowest)) for pair in pairs if all(pair)]
        top = max([*tops, exponent(partial, -126) if partial else -126])
        exact = sum(truncated(Fraction(x), top) for x in (partial, *map(math.prod, pairs)))
        partial = truncated(exact, exponent(exact, -126))
        if end % 128 == 0 or end >= len(row):
            total, partial = total + np.float32(float(partial)), 0
    return total


@pytest.mark.parametrize(("card", "block"), [("ada", 16), ("h100", 32)])
@pytest.mark.parametrize("left", [jnp.float8_e4m3fn, jnp.float8_e5m2])
def test_fp8_equals_the_model_in_exact_fractions(on_cpu, card, block, left):
    rng = np.random.default_rng(5)
    a, b = rng.normal(size=(2, 6, 300)) * 2.0 ** rng.integers(-10, 7, (2, 6, 300))
    a[0], b[0], a[1], b[1] = 1.75, 448, a[1] / 2**9, np.abs(b[1])
    a, b = a.astype(left), b.astype(jnp.float8_e4m3fn)
    lowest = [jnp.finfo(x.dtype).minexp for x in (a, b)]
    rows, columns = np.float64(a).tolist(), np.float64(b).tolist()
    expected = [
        [rational_fp8_dot(row, column, block, lowest) for column in columns] for row in rows
    ]
    with fp16gemm.use_backend(f"emulate:{card}"):
        found = fp16gemm.dot_general(a, b, (((1,), (1,)), ((), ())), "fp8", jnp.float32)
    assert_same_bits(np.asarray(found), np.float32(expected))


@pytest.mark.parametrize("card", ["v100", "a100", "b200"])
def test_fp8_is_refused_where_there_is_no_model_of_it(card):
    with pytest.raises(ValueError, match=f"'emulate:{card}' cannot run fp8.*emulate:h100"):
        emulated(card, np.ones((2, 2), np.float32), np.ones((2, 2), np.float32), "fp8")


@pytest.mark.parametrize("mode", FORMATS)
def test_equals_the_recorded_h100(mode):
    with np.load(ROOT / "tests" / "data" / "h100.npz") as recorded:
        cases = [key.removesuffix(mode) for key in recorded if key.endswith(f"/{mode}")]
        assert len(cases) == 8
        for case in cases:
            found = emulated("h100", recorded[case + "a"], recorded[case + "b"], mode)
            assert_same_bits(found, recorded[case + mode], case)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", FORMATS)
def test_equals_the_h100_at_hand_on_fresh_inputs(mode):
    if not default_card().is_hopper:
        pytest.skip("needs a GPU of compute capability 9.0")
    seed = np.random.SeedSequence().entropy
    for name, a, b in recorder["cases"](np.random.default_rng(seed), FORMATS[mode], 64, 128):
        expected = recorder["on_the_card"](a, b, mode)
        assert_same_bits(emulated("h100", a, b, mode), expected, f"{name}, seed {seed}")


@pytest.mark.parametrize("card", CARDS)
def test_gradients_are_emulated_under_jit(card):
    rng = np.random.default_rng(2)
    a, b, cotangent = np.float32(np.float16(rng.normal(size=(3, 20, 20))))

    @jax.jit
    def gradients(a, b):
        policy = "fp32,input_grad=true_fp16,weight_grad=fp16_acc32"
        return jax.vjp(lambda a, b: fp16gemm.matmul(a, b, precision=policy), a, b)[1](cotangent)

    with fp16gemm.use_backend(f"emulate:{card}"):
        a_grad, b_grad = gradients(a, b)
    for i in range(20):
        assert a_grad[0, i] == rational_dot(cotangent[0].tolist(), b[i].tolist(), card, "true_fp16")
        expected = rational_dot(a[:, i].tolist(), cotangent[:, 0].tolist(), card, "fp16_acc32")
        assert b_grad[i, 0] == expected


def test_batched_and_transposed_operands():
    a, b = np.float32(np.float16(np.random.default_rng(3).normal(size=(2, 19, 2, 3))))
    with fp16gemm.use_backend("emulate:a100"):
        found = fp16gemm.dot_general(a, b.T, (((0,), (2,)), ((1,), (1,))), "true_fp16")
    for h, i, j in np.ndindex(2, 3, 3):
        row, column = a[:, h, i].tolist(), b[:, h, j].tolist()
        assert found[h, i, j] == rational_dot(row, column, "a100", "true_fp16")


@pytest.mark.parametrize(("mode", "bits"), [("fp16_acc32", 11), ("bf16", 8), ("tf32", 11)])
def test_operands_round_to_nearest_even(mode, bits):
    place = 2.0 ** (1 - bits)
    a = np.float32([[1 + 0.5 * place], [1 + 0.75 * place], [1 + 1.5 * place]])
    found = emulated("h100", a, np.float32([[1]]), mode)
    assert found.ravel().tolist() == [1, 1 + place, 1 + 2 * place]


def test_the_same_with_64_bit_types():
    _, a, b = next(recorder["cases"](np.random.default_rng(4), "fp16", side=2, k=40))
    with jax.enable_x64(True):
        found = emulated("h100", np.float64(a), np.float64(b), "true_fp16")
    assert found.dtype == np.float64
    assert found[1, 0] == rational_dot(a[1].tolist(), b[:, 0].tolist(), "h100", "true_fp16")


@pytest.mark.parametrize("mode", ["bf16", "tf32", "tf32x3"])
def test_a_v100_refuses_what_it_lacks(mode):
    with pytest.raises(ValueError, match=f"'emulate:v100' cannot run {mode}.*only fp16"):
        emulated("v100", np.ones((2, 2), np.float32), np.ones((2, 2), np.float32), mode)


def test_memory_does_not_grow_with_the_number_of_products():
    m, k = 128, 8192
    a, b = (jax.ShapeDtypeStruct(shape, jnp.float16) for shape in [(m, k), (k, m)])
    with fp16gemm.use_backend("emulate:h100"):
        multiply = jax.jit(lambda a, b: fp16gemm.matmul(a, b, precision="true_fp16"))
        memory = multiply.lower(a, b).compile().memory_analysis()
    assert memory.temp_size_in_bytes < m * m * k / 4
