"""The fp8 kernels of both families: their casts, their products and the layers built on them."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from fp16gemm import dense, dot_general, explain, matmul, use_backend, with_precision
from fp16gemm.kernels.cuda.fp8 import fp8_matmul, fp8_tiles
from fp16gemm.kernels.cuda.fp8.fp8_tiles import Side, Wanted
from fp16gemm.ops.lora import Adapted
from fp16gemm.ops.mlp import mlp
from fp16gemm.runtime.card import H100, Card, default_card
from tests.sharding.test_sharded_kernels import run_sharded, with_gradients
from tests.sharding.test_sharded_products import make_mesh
from tests.support.cards import RTX_4090, absent_gpus, needs_hopper_jax, needs_nvrtc, run_mma_on_cpu
from tests.support.fake_kernels import fake_kernels  # noqa: F401
from tests.support.families import Family
from tests.support.fp8_oracle import defined, in_bf16
from tests.support.oracle import assert_close, normal

# With two cores, a block takes several turns on small arrays.
PRETENDED = {"mma": RTX_4090, "hopper": Card("cuda", (9, 0), 2)}
ON_CPU = [pytest.mark.cpu, pytest.mark.stands_in_for("fp8")]
KERNELS = [
    pytest.param("hopper-mma-on-cpu", marks=[*ON_CPU, needs_hopper_jax]),
    pytest.param("mma-mma-on-cpu", marks=ON_CPU),
    pytest.param("hopper", marks=[pytest.mark.hopper, pytest.mark.fp8]),
    pytest.param("mma", marks=pytest.mark.fp8),
]
# One rounding of a result to bf16 errs by 2e-3, and any other mode by 3e-2.
TOLERANCE = 4e-3


@pytest.fixture(params=KERNELS)
def kernels(request, monkeypatch):
    backend, _, on_cpu = request.param.partition("-")
    if on_cpu:
        request.getfixturevalue("on_cpu")
        run_mma_on_cpu(monkeypatch, PRETENDED[backend])
    with use_backend(backend):
        yield Family(backend)


def bf16(seed, *shape, scale=1):
    return (normal(seed, *shape) * scale).astype(jnp.bfloat16)


def pull_back(kernels, function, cotangent, *args):
    def both(*args):
        out, pullback = jax.vjp(function, *args)
        return out, pullback(cotangent)

    return kernels.run(both, *args)


@pytest.mark.parametrize("rows, columns", [(Side.LEFT, Side.RIGHT), (Side.RIGHT, Side.RIGHT)])
@pytest.mark.sampled(1)
def test_the_cast_gives_the_bytes_of_plain_jax(kernels, rows, columns):
    """Kernels and plain JAX must agree, since either may make what the other's pass reads."""
    x = bf16(0, 256, 384, scale=10.0 ** np.linspace(-9, 9, 256)[:, None])
    x[3, 5], x[200, 300], x[100] = np.inf, -np.inf, 0
    found = jax.jit(lambda x: fp8_tiles.cast(x, Wanted(None, rows, columns)))(x)
    for operand, side, by_columns in (
        (found.by_rows, rows, False),
        (found.by_columns, columns, True),
    ):
        plain = functools.partial(fp8_tiles.reference_tiles, side=side, by_columns=by_columns)
        with jax.default_device(jax.devices("cpu")[0]):
            expected = np.asarray(jax.jit(plain)(x[None]))
        is_nan = expected & 127 == 127  # Its sign means nothing.
        np.testing.assert_array_equal(operand.tiles | 128 * is_nan, expected | 128 * is_nan)


@pytest.mark.parametrize(
    "batch, m, k, n, dtype",
    [
        (2, 130, 300, 70, np.float32),
        (1, 512, 2100, 128, jnp.bfloat16),  # Long enough for Hopper's blocks to take two tiles.
        (1, 128, 128, 2176, jnp.bfloat16),  # Two bands of unlike widths.
    ],
)
@pytest.mark.sampled(1)
def test_products(kernels, batch, m, k, n, dtype):
    a = (normal(0, batch, m, k) * 10.0 ** np.linspace(-12, 12, m)[:, None]).astype(dtype)
    b, sizes = normal(1, batch, k, n).astype(dtype), np.abs(np.float64(a)).max(-1, keepdims=True)
    assert explain(matmul, a, b, precision="fp8").backend == kernels.backend
    found = jax.jit(lambda a, b: matmul(a, b, precision="fp8"))(a, b)
    assert_close(np.float64(found) / sizes, defined(a, b) / sizes, TOLERANCE)


@pytest.mark.hopper
@pytest.mark.fp8
@pytest.mark.parametrize("m, k, n", [(300, 700, 200), (4352, 2048, 1024)])
def test_hoppers_kernel_has_the_bits_of_the_emulator_on_fresh_inputs(m, k, n):
    seed = np.random.SeedSequence().entropy
    random = np.random.default_rng(seed)
    # Positive, so that the adder's truncation shows, and of many sizes.
    a, b = (random.lognormal(0, 2, shape).astype(jnp.bfloat16) for shape in [(m, k), (k, n)])
    a[::2] *= np.where(random.random(k) < 0.5, -1, 1).astype(a.dtype)

    def product(backend, a):
        dims = ((1,), (0,)), ((), ())
        with use_backend(backend):
            return jax.jit(lambda a, b: dot_general(a, b, dims, "fp8", jnp.float32))(a, b)

    some = slice(None, None, m // 100)
    found, expected = product("hopper", a)[some], product("emulate:h100", a[some])
    np.testing.assert_array_equal(found, expected, f"seed {seed}")


def test_zeros_inf_and_nan(kernels):
    a, b = np.ones((5, 300), jnp.bfloat16), np.ones((300, 4), jnp.bfloat16)
    a[0], a[1, 7], a[2, 299], a[3, 130], b[:, 1], b[:, 2] = 0, np.inf, -np.inf, np.nan, -2, 0
    with np.errstate(invalid="ignore"):
        expected = np.float64(a) @ np.float64(b)
    b[200, 3], expected[:, 3] = np.inf, np.nan
    found = jax.jit(lambda a, b: matmul(a, b, precision="fp8"))(a, b)
    np.testing.assert_array_equal(np.float64(found), expected)


@pytest.mark.thorough
def test_dense(kernels):
    x, kernel, bias = bf16(0, 200, 256), bf16(1, 256, 384), normal(2, 384)
    cotangent = bf16(3, 200, 384)
    found = pull_back(
        kernels, functools.partial(dense, precision="fp8"), cotangent, x, kernel, bias
    )
    grads = defined(cotangent, kernel.T), defined(x.T, cotangent), np.float64(cotangent).sum(0)
    assert_close(found, (defined(x, kernel) + bias, grads), TOLERANCE)


@pytest.mark.sampled(1)
def test_a_small_weights_gradient_is_summed_in_parts(kernels, monkeypatch):
    monkeypatch.setattr(fp8_matmul, "_SHORTEST_PART", 2)
    x, kernel, cotangent = bf16(0, 500, 128), bf16(1, 128, 128), bf16(3, 500, 128)
    _, (_, found) = pull_back(
        kernels, functools.partial(dense, precision="fp8"), cotangent, x, kernel
    )
    assert_close(found, defined(x.T, cotangent), TOLERANCE)


def gelu_and_slope(x):
    cdf = 0.5 + 0.5 * np.vectorize(math.erf)(x / math.sqrt(2))
    return x * cdf, cdf + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi)


def defined_mlp(x, up, bias, down, cotangent, gated):
    """The value and the gradients, with bf16 between the products."""
    before, hidden_grad = defined(x, up), defined(cotangent, down.T)
    if gated:
        gate, value = np.split(in_bf16(before) + bias, 2, axis=1)
        (activated, slope), hidden_grad = gelu_and_slope(gate), in_bf16(hidden_grad)
        hidden = in_bf16(activated * value)
        inner = in_bf16(np.hstack([hidden_grad * value * slope, hidden_grad * activated]))
    else:
        hidden, slope = map(in_bf16, gelu_and_slope(before + bias))
        inner = in_bf16(hidden_grad * slope)
    grads = defined(inner, up.T), defined(x.T, inner), inner.sum(0), defined(hidden.T, cotangent)
    return defined(hidden, down), grads


def mlp_arguments(rows, width, inner, gated=False):
    up = bf16(1, width, inner * (1 + gated), scale=width**-0.5)
    return bf16(0, rows, width), up, normal(2, up.shape[1]), bf16(3, inner, width, scale=0.05)


@pytest.mark.parametrize(
    "rows, width, inner, gated",
    [(384, 128, 256, False), (200, 1536, 128, False), (256, 128, 128, True)],
    ids=["whole tiles", "ragged rows", "gated"],
)
@pytest.mark.sampled(1)
def test_mlp(kernels, rows, width, inner, gated):
    args, cotangent = mlp_arguments(rows, width, inner, gated), bf16(4, rows, width)
    ours = functools.partial(mlp, gated=gated, precision="fp8")
    expected = defined_mlp(*args, cotangent, gated)
    # The tensor core's 14 bits tip a few of the hidden layer's roundings the other way.
    assert_close(pull_back(kernels, ours, cotangent, *args), expected, 2.5 * TOLERANCE)
    if not gated:
        assert_close(kernels.run(ours, *args), expected[0], 2.5 * TOLERANCE)


@pytest.mark.parametrize(
    "rows, width, inner",
    [(200, 128, 384), (256, 1280, 256)],
    ids=["few runs", "more runs than steps"],
)
@pytest.mark.sampled(1)
def test_a_gate_without_a_bias_writes_fp8_itself(kernels, rows, width, inner):
    (x, up, _, down), cotangent = mlp_arguments(rows, width, inner, True), bf16(4, rows, width)

    def ours(x, up, down):
        return mlp(x, up, None, down, gated=True, precision="fp8")

    out, (x_grad, up_grad, _, down_grad) = defined_mlp(x, up, 0, down, cotangent, gated=True)
    found = pull_back(kernels, ours, cotangent, x, up, down)
    assert_close(found, (out, (x_grad, up_grad, down_grad)), 2.5 * TOLERANCE)
    assert_close(kernels.run(ours, x, up, down), out, 2.5 * TOLERANCE)


@pytest.mark.thorough
@needs_hopper_jax
def test_adapters_on_a_gated_mlp_get_their_gradients(on_cpu, monkeypatch):
    run_mma_on_cpu(monkeypatch, PRETENDED["hopper"])
    (x, up, _, down), cotangent = mlp_arguments(128, 128, 128, gated=True), bf16(4, 128, 128)
    a, b = bf16(5, 128, 4), np.zeros((4, 128), jnp.bfloat16)

    def ours(b):
        return mlp(x, up, None, Adapted(down, a, b), gated=True, precision="fp8")

    gate, value = np.split(in_bf16(defined(x, up)), 2, axis=1)
    expected = (gelu_and_slope(gate)[0] * value @ np.float64(a)).T @ np.float64(cotangent)
    assert_close(pull_back(Family("hopper"), ours, cotangent, b)[1], [expected], 2.5 * TOLERANCE)


@pytest.mark.fp8
@pytest.mark.parametrize("gated", [False, True])
def test_an_mlp_whose_blocks_take_many_turns(gated):
    """Each tile is then finished while the next is multiplied."""
    (x, up, bias, down), cotangent = mlp_arguments(4096, 1024, 1536, gated), bf16(4, 4096, 1024)
    family = Family("hopper" if default_card().is_hopper else "mma")

    def ours(x, up, down):
        return mlp(x, up, None if gated else bias, down, gated=gated, precision="fp8")

    out, (x_grad, up_grad, down_grad) = pull_back(family, ours, cotangent, x, up, down)
    added = 0 * bias if gated else bias
    some = slice(None, None, 43)  # No scale of these two results spans rows.
    exact, (exact_grad, *_) = defined_mlp(x[some], up, added, down, cotangent[some], gated)
    assert_close((out[some], x_grad[some]), (exact, exact_grad), 2.5 * TOLERANCE)
    units = np.arange(1408, 1536)  # Nor does one of the weights' gradients span tiles of these.
    columns = np.hstack([units, units + 1536]) if gated else units
    _, grads = defined_mlp(x, up[:, columns], added[columns], down[units], cotangent, gated)
    assert_close((up_grad[:, columns], down_grad[units]), grads[1::2], 2.5 * TOLERANCE)


@pytest.mark.fp8
def test_warps_wait_for_each_others_rows_before_they_read_columns():
    """A race there would make the weights' gradients differ between runs."""
    args, cotangent = mlp_arguments(4096, 256, 1024), bf16(4, 4096, 256)

    @jax.jit
    def weight_grads(cotangent, *args):
        return jax.vjp(functools.partial(mlp, precision="fp8"), *args)[1](cotangent)[1::2]

    with use_backend("mma"):
        first, *others = (weight_grads(cotangent, *args) for _ in range(20))
    assert_close(first, defined_mlp(*args, cotangent, gated=False)[1][1::2], 2.5 * TOLERANCE)
    assert all(np.array_equal(a, b) for other in others for a, b in zip(first, other, strict=True))


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.thorough
def test_a_hidden_layer_in_fp8_is_split_with_its_batch(on_cpu, fake_kernels, kind):
    args = mlp_arguments(512, 128, 256)
    step = with_gradients(lambda *args: mlp(*args, precision="fp8").astype(jnp.float32), 4)
    expected = step(*args)
    fake_kernels.clear()
    found, moved = run_sharded(step, make_mesh(kind, (4, 1)), args, [P("data"), P(), P(), P()])
    assert_close(found[1], expected[1], 1e-2)
    assert {shape for *_, shape in fake_kernels} == {(128, 128)} and not moved


def test_vmap_folds_the_saved_tiles_into_the_batch(on_cpu, fake_kernels):
    x, *weights = mlp_arguments(256, 128, 128)

    def both(x):
        return jax.jvp(lambda x: mlp(x, *weights, precision="fp8"), (x,), (x,))

    found = jax.jit(jax.vmap(both))(x.reshape(2, 128, 128))
    assert ("mlp", "forward", (256, 128)) in fake_kernels
    assert_close([each.reshape(x.shape) for each in found], jax.jit(both)(x), TOLERANCE)


@needs_nvrtc
def test_explain_says_what_keeps_a_layer_from_them(pretend):
    pretend(RTX_4090)

    def choice(precision, width=128, wrap=lambda function: function):
        function = wrap(functools.partial(mlp, precision=precision))
        found = explain(function, *mlp_arguments(256, width, 256))
        return found.operations[0], {row.why.partition("; ")[2] for row in found}

    assert choice("fp8")[1] == {"part of a fused operation"}
    assert choice("bf16", wrap=lambda f: with_precision(f, "fp8"))[1] == choice("fp8")[1]
    assert "multiples of 128" in choice("fp8", width=96)[0].why
    assert "not support weight_grad=bf16" in choice("fp8,weight_grad=bf16")[0].why
    assert "a mode other than bf16" in choice("fp8,weight_grad=tf32")[0].why


@needs_hopper_jax
@pytest.mark.thorough
@pytest.mark.parametrize("gated", [False, True])
def test_a_step_casts_each_array_once(pretend, gated):
    sharding = jax.sharding.SingleDeviceSharding(absent_gpus()[0])
    pretend(H100)
    x, up, _, down = mlp_arguments(256, 128, 256, gated)
    types = [jax.ShapeDtypeStruct(own.shape, own.dtype, sharding=sharding) for own in (x, up, down)]
    layer = functools.partial(mlp, gated=gated, precision="fp8")
    step = with_gradients(lambda x, up, down: layer(x, up, None, down), 3)
    lines = step.lower(*types).compile().as_text().splitlines()
    # The input, the two weights and the cotangent. The hidden layer and its gradient need none.
    assert sum("fp16gemm_mma_fp8_cast" in line and "custom-call" in line for line in lines) == 4
