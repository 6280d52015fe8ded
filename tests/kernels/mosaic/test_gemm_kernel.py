"""The GEMM kernel, its epilogues and a dense layer's launchers, against NumPy.

Operands are small whole numbers wherever they can be, so that every accumulator is exact.
"""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fp16gemm import Mode, matmul, use_backend
from fp16gemm.kernels.mosaic.gemm import PRODUCT
from fp16gemm.kernels.mosaic.gemm.activations import VALUE_AND_SLOPE
from fp16gemm.kernels.mosaic.gemm.tiling import Tiling, tilings
from fp16gemm.numerics.shapes import Gemm
from fp16gemm.runtime.card import H100
from tests.support.cards import for_cuda, needs_hopper_jax
from tests.support.oracle import SWAMPING, TOLERANCE, assert_close, normal, swamping_sum

pytestmark = needs_hopper_jax

ACTIVATIONS = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "maximum": lambda x: jnp.maximum(x, 0),
    "silu": jax.nn.silu,
}
# Forward, input gradient, weight gradient, and the one that only `dot_general` reaches.
LAYOUTS = [(False, False), (False, True), (True, False), (True, True)]
MATMUL = (((1,), (0,)), ((), ()))


def hopper_dot(*args):
    return PRODUCT.load()(*args)


def whole(seed, *shape):
    return np.round(normal(seed, *shape))


def value_and_slope(name, x):
    """In fp64: on some processors, XLA's fp32 tanh is further off than the kernels are."""
    with jax.default_device(jax.devices("cpu")[0]), jax.enable_x64():
        return jax.device_get(jax.jvp(ACTIVATIONS[name], (np.float64(x),), (np.ones(x.shape),)))


def check_product(tiling, gemm, mode):
    from fp16gemm.kernels.mosaic.gemm.epilogues import Epilogue
    from fp16gemm.kernels.mosaic.gemm.gemm_kernel import Job, multiply

    @jax.jit
    def product(a, b):
        return multiply([Job([a], [b], gemm, mode, Epilogue(np.float16))], tiling)[0][0]

    a, b = whole(0, *gemm.a_shape), whole(1, *gemm.b_shape)
    expected = (a.mT if gemm.a_transposed else a) @ (b.mT if gemm.b_transposed else b)
    assert np.array_equal(product(a.astype(mode.dtype), b.astype(mode.dtype)), expected)


@pytest.mark.hopper
@pytest.mark.parametrize(
    "mode, tiling, layout",
    [
        (mode, tiling, LAYOUTS[(i + shift) % 4])
        for mode, shifts in {
            Mode.TRUE_FP16: (0, 1, 2),
            Mode.BF16: (3,),
            Mode.FP16_STAGED: (2,),
        }.items()
        for i, tiling in enumerate(tilings(mode))
        for shift in shifts
    ],
    ids=str,
)
def test_every_tiling_on_ragged_edges(mode, tiling, layout):
    # Every block takes several turns, and each side ends inside any tile wider than 64.
    check_product(tiling, Gemm(2, 2240, 2368, 448, *layout), mode)


@pytest.mark.parametrize(
    "tiling, layout",
    # Warpgroups that take turns, three in a stack, and a pair of blocks.
    [(tilings(Mode.TRUE_FP16)[i], layout) for i, layout in zip((0, 2, 3), LAYOUTS, strict=False)],
    ids=str,
)
def test_each_kind_of_block_on_ragged_edges_without_races(interpret, tiling, layout):
    check_product(tiling, Gemm(1, 320, 320, 192, *layout), Mode.TRUE_FP16)


def test_a_last_band_of_tiles_that_is_narrower(interpret, monkeypatch):
    from fp16gemm.kernels.mosaic.gemm import gemm_kernel

    monkeypatch.setattr(gemm_kernel, "_BAND", 2)
    check_product(Tiling(64, 64), Gemm(2, 128, 192, 64), Mode.TRUE_FP16)


@pytest.mark.hopper
@pytest.mark.parametrize("tiling", tilings(Mode.TRUE_FP16), ids=str)
def test_epilogues_with_every_tiling_on_ragged_edges(monkeypatch, tiling):
    from fp16gemm.kernels.mosaic.gemm import dense, epilogues, gemm_kernel

    if_it_fits = tiling if tiling.n <= epilogues.TimesSlope.widest else tilings(Mode.BF16)[0]
    chosen = iter([tiling, if_it_fits])
    monkeypatch.setattr(gemm_kernel, "choose_tiling", lambda *_: next(chosen))
    x, kernel, bias = whole(0, 4500, 192), whole(1, 192, 2368), whole(2, 2368)

    @jax.jit
    def both(x, kernel):
        hidden, slope = dense.linear_activation(x, kernel, bias, "relu", Mode.TRUE_FP16, True)
        return hidden, *dense.activation_input_grad(x, kernel.T, slope, Mode.TRUE_FP16)

    product = x @ kernel
    gradient = product * (product + bias > 0)
    expected = np.maximum(product + bias, 0), gradient, gradient.sum(axis=0)
    for got, want in zip(both(np.float16(x), np.float16(kernel)), expected, strict=True):
        assert np.array_equal(got, want)


@pytest.mark.hopper
@pytest.mark.parametrize("tiling", tilings(Mode.FP16X3), ids=str)
def test_fp16x3_with_every_tiling_on_ragged_edges(monkeypatch, tiling):
    from fp16gemm.kernels.mosaic.gemm import gemm_kernel

    monkeypatch.setattr(gemm_kernel, "choose_tiling", lambda *_: tiling)
    a, b = normal(0, 2230, 440), normal(1, 440, 2360)
    product = jax.jit(lambda a, b: hopper_dot(a, b, MATMUL, Mode.FP16X3, np.float32))(a, b)
    assert_close(product, np.float64(a) @ b, TOLERANCE["fp16x3"])


def test_fp16x3_keeps_the_low_halves(run):
    a, b = normal(0, 50, 100), normal(1, 100, 60)
    product = run(lambda a, b: hopper_dot(a, b, MATMUL, Mode.FP16X3, np.float32), a, b)
    assert_close(product, np.float64(a) @ b, TOLERANCE["fp16x3"])


@pytest.mark.parametrize("precision", [Mode.TRUE_FP16, Mode.FP16_STAGED, Mode.FP16_ACC32])
def test_the_accumulator_is_the_modes(run, precision):
    a, b = SWAMPING[None], np.ones((len(SWAMPING), 1), np.float32)
    total = run(lambda a, b: hopper_dot(a, b, MATMUL, precision, np.float32), a, b)
    assert total.item() == swamping_sum(precision)


@pytest.mark.hopper
def test_kernel_and_cublas_agree_to_the_bit():
    a, b, results = normal(0, 300, 4000), normal(1, 4000, 200), []
    for backend in ("hopper", "cublas"):
        with use_backend(backend):
            results.append(matmul(a, b, precision="true_fp16"))
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_and_their_slopes(on_cpu, name):
    x = np.float32([*np.linspace(-12, 12, 4001), 0, -6e4, 6e4, np.nan])
    for ours, exact in zip(VALUE_AND_SLOPE[name](x), value_and_slope(name, x), strict=True):
        np.testing.assert_allclose(ours[:-1], exact[:-1], rtol=1e-6, atol=5e-6)
    assert np.isnan(VALUE_AND_SLOPE[name](x)[0][-1])


@pytest.mark.parametrize(
    "name, has_bias, with_slope",
    [
        ("gelu", True, True),
        ("silu", False, False),
        ("maximum", False, True),
        ("gelu_tanh", False, True),
    ],
)
def test_linear_activation(run, name, has_bias, with_slope):
    from fp16gemm.kernels.mosaic.gemm import dense

    x, kernel, bias = whole(0, 100, 64), whole(1, 64, 128) / 4, has_bias * normal(2, 128)

    def layer(x, kernel):
        own = jnp.asarray(bias) if has_bias else None
        return dense.linear_activation(x, kernel, own, name, Mode.TRUE_FP16, with_slope)

    hidden, slope = value_and_slope(name, x @ kernel + bias)
    results = run(layer, np.float16(x), np.float16(kernel))
    assert_close(results, (hidden, slope if with_slope else None), 5e-4)


def test_input_gradients(run, monkeypatch):
    from fp16gemm.kernels.mosaic.gemm import dense, gemm_kernel

    # Tiles two chunks high, whose column sums must be added, and one that overhangs.
    monkeypatch.setattr(gemm_kernel, "choose_tiling", lambda *_: Tiling(128, 192))
    cotangent, kernel, slope = whole(0, 150, 64), whole(1, 192, 64), whole(2, 150, 192)

    def both(cotangent, kernel, slope):
        plain = dense.input_grad(cotangent, kernel, Mode.TRUE_FP16)
        return plain, *dense.activation_input_grad(cotangent, kernel, slope, Mode.TRUE_FP16)

    product = cotangent @ kernel.T
    expected = product, product * slope, (product * slope).sum(axis=0)
    assert_close(run(both, *map(np.float16, (cotangent, kernel, slope))), expected, 0)


@pytest.mark.parametrize("mode, name", [(Mode.TRUE_FP16, "silu"), (Mode.BF16, "gelu")])
@pytest.mark.sampled(1)
def test_a_gate_and_its_gradients(run, mode, name, monkeypatch):
    from fp16gemm.kernels.mosaic.gemm import dense, tiling

    monkeypatch.setattr(tiling, "_MANY_ROWS", 192)
    # The last tile overhangs the gates, next to which lie the values.
    x, up, down = whole(0, 200, 64), whole(1, 64, 640) / 8, whole(2, 320, 64)

    def both_passes(x, up, down):
        hidden, both = dense.linear_gate(x, up, None, name, mode, True)
        return hidden, both, *dense.gate_input_grad(x, down, both, None, name, mode)[:2]

    (gate, value), cotangent = np.split(x @ up, 2, axis=1), x @ down.T
    activated, slope = value_and_slope(name, gate)
    grads = np.hstack([cotangent * value * slope, cotangent * activated])
    found = run(both_passes, *(own.astype(mode.dtype) for own in (x, up, down)))
    assert_close(found, (activated * value, x @ up, activated * value, grads), TOLERANCE[mode])


@pytest.mark.hopper
@pytest.mark.parametrize("mode", [Mode.TRUE_FP16, Mode.FP16_ACC32])
def test_a_gate_when_blocks_take_several_turns(mode):
    from fp16gemm.kernels.mosaic.gemm import dense

    x, up, down = whole(0, 4500, 64), whole(1, 64, 2 * 1344) / 4, whole(2, 1344, 64) / 4

    @jax.jit
    def both_passes(x, up, down):
        hidden, _ = dense.linear_gate(x, up, None, "relu", mode, False)
        both = dense.linear(x, up, None, mode)
        return hidden, *dense.gate_input_grad(x, down, both, None, "relu", mode)[:2]

    (gate, value), cotangent = np.split(x @ up, 2, axis=1), x @ down.T
    hidden = np.maximum(gate, 0) * value
    grads = np.hstack([cotangent * value * (gate > 0), cotangent * np.maximum(gate, 0)])
    found = both_passes(*(own.astype(mode.dtype) for own in (x, up, down)))
    for got, want in zip(found, (hidden, hidden, grads), strict=True):
        assert np.array_equal(got, want.astype(mode.dtype))


def layer_products(mode, x, kernel, bias, cotangent):
    from fp16gemm.kernels.mosaic.gemm import dense

    hidden, slope = dense.linear_activation(x, kernel, bias, "relu", mode, True)
    return (
        hidden,
        dense.input_grad(cotangent, kernel, mode),
        *dense.activation_input_grad(x, kernel.T, slope, mode),
        *dense.weight_grads([(x, cotangent), (cotangent, x)], mode),
    )


def check_layer(run, mode, rows, inputs, outputs):
    x, cotangent = whole(0, rows, inputs), whole(1, rows, outputs)
    kernel, bias = whole(2, inputs, outputs), whole(3, outputs)
    args = (own.astype(mode.dtype) for own in (x, kernel, bias, cotangent))
    found = run(functools.partial(layer_products, mode), *args)
    product, kernel_grad = x @ kernel, x.T @ cotangent
    hidden, inner = np.maximum(product + bias, 0), product * (product + bias > 0)
    inner_sums = np.float32(inner.astype(mode.dtype)).sum(axis=0)
    expected = hidden, cotangent @ kernel.T, inner, inner_sums, kernel_grad, kernel_grad.T
    for got, want in zip(found, expected, strict=True):
        assert np.array_equal(got, want.astype(got.dtype))


@pytest.mark.parametrize("shape", [(140, 72, 136), (70, 8, 24)], ids=str)
@pytest.mark.sampled(0)
def test_widths_that_end_inside_a_tile(run, shape):
    check_layer(run, Mode.TRUE_FP16, *shape)


@pytest.mark.hopper
@pytest.mark.parametrize(
    "mode, shape",
    [
        (Mode.BF16, (4104, 1152, 4304)),
        (Mode.BF16, (12000, 520, 512)),  # Its weight gradients cut K.
        (Mode.TRUE_FP16, (3001, 776, 3112)),
        (Mode.FP16_STAGED, (2056, 1000, 1280)),
        (Mode.FP16_ACC32, (520, 256, 30000)),
    ],
    ids=str,
)
def test_wide_layers_that_end_inside_a_tile(mode, shape):
    check_layer(lambda layer, *args: jax.jit(layer)(*args), mode, *shape)


def test_an_odd_width_costs_no_padded_activation(pretend):
    pretend(H100)
    shapes = (200, 128), (128, 328), (328,), (200, 328)
    args = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes)
    text = for_cuda(functools.partial(layer_products, Mode.BF16), *args)
    padded = set(re.findall(r"stablehlo.pad.*-> tensor<1x(\d+x\d+)", text))
    assert padded == {"128x384"}  # The kernel.


@pytest.mark.parametrize("mode", [Mode.FP16_ACC32, Mode.TRUE_FP16])
@pytest.mark.sampled(1)
def test_a_small_weights_gradient_cuts_k_only_if_it_sums_in_fp32(run, mode, monkeypatch):
    """Each half would notice its small terms. One fp16 accumulator that starts at 2048 does not."""
    from fp16gemm.kernels.mosaic.gemm import dense, tiling

    # Any cut is then worth it. Each half of K ends inside a step.
    monkeypatch.setattr(tiling, "_SHORTEST_PART", 136)
    monkeypatch.setattr(tiling, "_best", lambda gemms, *_: 1e6 / gemms[0].batch)
    assert tiling.choose_parts(Gemm(1, 72, 64, 272), Mode.BF16, 132) == 2
    x, cotangent = np.full((272, 72), 1 / 32, np.float16), np.ones((272, 64), np.float16)
    x[0], x[-1, 1] = 2048, 32
    (grad,) = run(lambda *pair: dense.weight_grads([pair], mode), x, cotangent)
    expected = np.full((72, 64), 2048 if mode == Mode.TRUE_FP16 else 2056)
    expected[1] += 32
    np.testing.assert_array_equal(grad, expected)


def shared_launches(x, y):
    from fp16gemm.kernels.mosaic.gemm import dense

    both = dense.weight_grads([(x, y), (y, x)], Mode.TRUE_FP16)
    return *both, *dense.weight_and_bias_grads(x, y, Mode.TRUE_FP16)


@pytest.mark.hopper
def test_berts_weight_gradients_share_launches():
    x, y = whole(0, 1000, 768), whole(1, 1000, 3072)
    halves = np.float16(x), np.float16(y)
    assert jax.jit(shared_launches).lower(*halves).as_text().count("@mosaic_gpu") == 2
    assert_close(jax.jit(shared_launches)(*halves), [x.T @ y, y.T @ x, x.T @ y, y.sum(0)], 0)


def test_a_bias_gradient_that_shares_a_launch_stays_in_fp32(run, monkeypatch):
    from fp16gemm.kernels.mosaic.gemm import dense

    monkeypatch.setattr(dense, "faster_together", lambda *_: True)
    x, y = whole(0, 100, 64) / 16, whole(1, 100, 64) + 1024  # Each of y's sums overflows fp16.
    *products, sums = run(shared_launches, np.float16(x), np.float16(y))
    assert np.array_equal(sums, y.sum(axis=0))
    assert_close(products, [x.T @ y, y.T @ x, x.T @ y], TOLERANCE["true_fp16"])


@pytest.mark.parametrize("wider", [Mode.FP16_ACC32, Mode.FP16_STAGED])
def test_a_shared_launch_has_tiles_that_the_wider_accumulator_fits(wider):
    from fp16gemm.kernels.mosaic.gemm.gemm_kernel import Job, hungriest_mode

    jobs = [Job([], [], None, mode, None) for mode in (wider, Mode.TRUE_FP16)]
    assert hungriest_mode(jobs) == hungriest_mode(jobs[::-1]) == wider


@pytest.mark.parametrize("inputs, outputs, rank", [(72, 576, 4), (1088, 64, 16)])
@pytest.mark.sampled(1)
def test_adapters_gradients(run, inputs, outputs, rank):
    """Either array may be the wider, and end inside a strip."""
    from fp16gemm.kernels.mosaic.gemm import adapters

    shapes = (320, inputs), (inputs, rank), (rank, outputs), (320, outputs)
    x, a, b, cotangent = args = [np.float16(normal(i, *own) / 4) for i, own in enumerate(shapes)]
    found = run(functools.partial(adapters.gradients, mode=Mode.FP16_ACC32), *args)
    whole_gradient = np.float64(x.T) @ cotangent
    assert_close(found, (whole_gradient @ b.T, a.T @ whole_gradient), 1e-3)
