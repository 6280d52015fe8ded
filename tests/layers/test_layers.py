"""The linen and NNX layers run in the mode that they are given."""

import functools

import flax.linen
import flax.nnx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fp16gemm import Policy, linen, nnx, use_precision
from tests.support.fixtures import on_cpu  # noqa: F401
from tests.support.swamping import (
    ALONG_ROWS,
    EXACT,
    LAYERS,
    ONES,
    SWAMP,
    SWAMPED,
    N,
    linen_attention,
    nnx_attention,
    three_sums,
)

pytestmark = pytest.mark.filterwarnings("ignore:You are passing an array of shape")


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.usefixtures("on_cpu")
@pytest.mark.sampled(3)
def test_each_gemm_of_a_layer_gets_its_own_mode(layer):
    half, wide = "true_fp16", "fp32"
    assert three_sums(LAYERS[layer](Policy(half, wide, half))) == (SWAMPED, EXACT, SWAMPED)
    assert three_sums(LAYERS[layer](Policy(wide, half, wide))) == (EXACT, SWAMPED, EXACT)
    assert three_sums(LAYERS[layer](Policy(wide, wide, half))) == (EXACT, EXACT, SWAMPED)


@pytest.mark.parametrize("layer", ["linen.Dense", "nnx.Linear"])
def test_dense_swamps_on_every_back_end(layer, fp16_backend):
    assert three_sums(LAYERS[layer]("true_fp16")) == (SWAMPED,) * 3


@pytest.mark.parametrize("layer", ["linen.Dense", "nnx.Linear"])
@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("true_fp16", [SWAMPED, 1 + 2**-9, 0]),
        ("fp16_acc32", [EXACT, 1 + 2**-9, 0]),
        pytest.param("bf16", [EXACT, 1, 2**-30], marks=pytest.mark.needs_mode("bf16")),
        pytest.param("tf32", [EXACT, 1 + 2**-9, 2**-30], marks=pytest.mark.needs_mode("tf32")),
        ("fp32", [EXACT, 1 + 2**-9 + 2**-12, 2**-30]),
    ],
)
def test_dense_has_each_modes_accumulator_fraction_and_range(layer, mode, expected):
    x = 0 * ONES
    x[0], x[1, 0], x[2, 0] = SWAMP, 1 + 2**-9 + 2**-12, 2**-30
    assert LAYERS[layer](mode)(x, ONES)[:3, 0].tolist() == expected


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.usefixtures("on_cpu")
def test_a_layer_without_a_precision_follows_the_settings(layer, monkeypatch):
    function = LAYERS[layer](None)
    assert function(ALONG_ROWS, ONES)[0, 0] == EXACT
    with use_precision("true_fp16"):
        assert function(ALONG_ROWS, ONES)[0, 0] == SWAMPED
    monkeypatch.setenv("FP16GEMM_PRECISION", "true_fp16")
    assert function(ALONG_ROWS, ONES)[0, 0] == SWAMPED


@pytest.mark.parametrize(("flag", "expected"), [("0", 2052), ("1", SWAMPED)])
def test_mxnet_flag_reaches_a_float16_layer_with_float32_weights(flag, expected, monkeypatch):
    monkeypatch.setenv("MXNET_FC_TRUE_FP16", flag)
    layer = linen.Dense(N, use_bias=False, dtype=jnp.float16)
    out, pull = jax.vjp(lambda w: layer.apply({"params": {"kernel": w}}, ALONG_ROWS), ONES)
    assert out.dtype == jnp.float16 and out[0, 0] == expected
    assert pull(out * 0)[0].dtype == jnp.float32


EYE, ZERO = np.eye(N, dtype=np.float32), 0 * ONES
IS_EVEN = (np.arange(N) % 2 == 0)[:, None]


def alternating(even, odd):
    return np.where(IS_EVEN, even, odd).astype(np.float32) * ONES


def probes(swamp):
    """For each GEMM of attention, inputs for which it alone sums `swamp`, and where that shows.

    Scores are set up in pairs that are equal unless the small terms count.
    """
    rows, columns = swamp[None] * ONES, swamp[:, None] * ONES
    sum_and_first = np.stack([ONES[0], EYE[0], *ZERO[2:]], axis=1)
    marks, last = alternating(1, 0), EYE[:, -1:] * ONES
    return {
        "query": (
            "out",
            {"query": sum_and_first, "q": rows, "k": alternating(*EYE[:2]), "v": marks},
        ),
        "key": (
            "out",
            {"key": sum_and_first, "q": ONES * (EYE[0] - EYE[1]), "k": marks * rows, "v": marks},
        ),
        "value": ("out", {"value": ONES, "v": rows}),
        "out": ("out", {"out": ONES, "v": rows * N / 16 * EYE[:, :1]}),
        "scores": ("out", {"q": rows, "k": alternating(1, EYE[0]), "v": marks}),
        "mix": ("out", {"v": columns}),
        "scores, gradient of q": ("q", {"k": columns * (1 - last), "v": last, "cotangent": ONES}),
        "scores, gradient of k": ("k", {"q": columns, "v": marks, "cotangent": ONES}),
        # Keys of either sign cancel the softmax's row term, which kernels take from the output.
        "mix, gradient of weights": (
            "q",
            {"k": alternating(1, -1), "v": alternating(1, EYE[0]), "cotangent": rows},
        ),
        "mix, gradient of v": ("v", {"cotangent": columns}),
    }


@functools.cache
def attention_results(make, precision):
    apply = make(precision=precision)

    @jax.jit
    def results(given):
        params = {name: {"kernel": given[name][:, None]} for name in ("query", "key", "value")}
        params["out"] = {"kernel": given["out"][None]}
        out, pull = jax.vjp(functools.partial(apply, params), *(given[name] for name in "qkv"))
        return dict(zip("qkv", pull(given["cotangent"]), strict=True), out=out)

    defaults = dict.fromkeys(("query", "key", "value", "out"), EYE)
    defaults |= dict.fromkeys(("q", "k", "v", "cotangent"), ZERO)
    return lambda where, given: np.asarray(results(defaults | given)[where])


@pytest.mark.parametrize("make", [linen_attention, nnx_attention])
@pytest.mark.parametrize("gemm", probes(SWAMP))
def test_every_gemm_of_attention_swamps_in_true_fp16_alone(make, gemm):
    whole, first_term = probes(SWAMP)[gemm], probes(SWAMP * EYE[0])[gemm]
    half, wide = attention_results(make, "true_fp16"), attention_results(make, "fp16_acc32")
    np.testing.assert_array_equal(half(*whole), half(*first_term))
    assert not np.allclose(wide(*whole), wide(*first_term), rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(
    ("make", "stock"), [(linen_attention, flax.linen), (nnx_attention, flax.nnx)]
)
@pytest.mark.usefixtures("on_cpu")
def test_an_attention_fn_that_knows_no_modes_is_held_to_the_layers(make, stock):
    make = functools.partial(make, attention_fn=stock.dot_product_attention)
    for precision, expected in [("true_fp16", SWAMPED), ("fp32", EXACT)]:
        assert N * attention_results(make, precision)(*probes(SWAMP)["mix"])[0, 0] == expected


@pytest.mark.parametrize("param_dtype", [jnp.float32, jnp.float16])
@pytest.mark.parametrize("rows", [1, 3])
def test_embedding_gradient_is_summed_in_fp32(param_dtype, rows):
    ids, options = jnp.zeros(12_500, int), {"dtype": jnp.float16, "param_dtype": param_dtype}
    table = jnp.zeros((rows, 2), param_dtype)

    def with_linen(table):
        return linen.Embed(rows, 2, **options).apply({"params": {"embedding": table}}, ids)

    def with_nnx(table):
        layer = nnx.Embed(rows, 2, rngs=nnx.Rngs(0), **options)
        layer.embedding = nnx.Param(table)
        return layer(ids)

    for look_up in (with_linen, with_nnx):
        out, pull = jax.vjp(look_up, table)
        assert out.dtype == jnp.float16
        # 0.01 is 0.0100021 in fp16. An fp16 sum would stall at 32.
        np.testing.assert_allclose(pull(jnp.full_like(out, 0.01))[0][0], 125, rtol=5e-4)


@pytest.mark.parametrize(
    "build",
    [
        lambda p: linen.Dense(2, precision=p),
        lambda p: linen.Embed(2, 2, precision=p),
        lambda p: linen.MultiHeadDotProductAttention(2, precision=p),
        lambda p: nnx.Linear(2, 2, precision=p, rngs=nnx.Rngs(0)),
        lambda p: nnx.Embed(2, 2, precision=p, rngs=nnx.Rngs(0)),
        lambda p: nnx.MultiHeadAttention(2, 2, precision=p, rngs=nnx.Rngs(0)),
    ],
)
def test_a_misspelt_mode_raises_where_the_layer_is_built(build):
    with pytest.raises(ValueError, match="did you mean 'true_fp16'"):
        build("truefp16")


@pytest.mark.parametrize("make", [linen_attention, nnx_attention])
def test_a_wrong_mask_raises_with_both_shapes(make):
    params = {name: {"kernel": EYE[:, None]} for name in ("query", "key", "value")}
    params["out"] = {"kernel": EYE[None]}
    with pytest.raises(ValueError, match=r"mask of shape \(3, 5\).*\(1, 128, 128\)"):
        jax.eval_shape(lambda: make(precision="true_fp16")(params, ONES, mask=ONES[:3, :5]))


def test_a_wrong_width_raises_with_both_shapes():
    with pytest.raises(TypeError, match=r"shapes \(3, 5\) and \(128, 128\)"):
        LAYERS["nnx.Linear"](None)(ONES[:3, :5], ONES)
