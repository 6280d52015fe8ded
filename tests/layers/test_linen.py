"""Our linen layers against Flax's."""

import functools

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fp16gemm import linen
from tests.support.fixtures import on_cpu  # noqa: F401
from tests.support.oracle import SWAMPED, SWAMPING
from tests.support.stock_models import filled

pytestmark = [
    pytest.mark.usefixtures("on_cpu"),
    pytest.mark.filterwarnings("ignore:SelfAttention will be deprecated"),
]

KEY = np.zeros(2, np.uint32)
_rng = np.random.default_rng(0)
X, MEMORY = (_rng.normal(size=(2, n, 8)).astype(np.float32) for n in (5, 7))
BIAS = _rng.normal(size=(2, 5, 5)).astype(np.float32)
IDS = np.array([[0, 3, 3, 5]])
NOISY = {"bias_init": flax.linen.initializers.normal(1.0)}


def attention(nn, **options):
    return nn.MultiHeadDotProductAttention(2, **NOISY, **options)


def biased(nn):
    return functools.partial(nn.dot_product_attention, bias=BIAS)


# Each case: how to build the layer from a library and options, its inputs, its keywords.
CASES = {
    "Dense": (lambda nn, **o: nn.Dense(3, **NOISY, **o), [X], {}),
    "DenseGeneral": (lambda nn, **o: nn.DenseGeneral((2, 3), (1, 2), **NOISY, **o), [X], {}),
    "batched": (lambda nn, **o: nn.DenseGeneral(3, batch_dims=(0,), **NOISY, **o), [X], {}),
    "Einsum": (lambda nn, **o: nn.Einsum((3, 8, 4), "...ti,hio->...oth", **NOISY, **o), [X], {}),
    "spaces": (lambda nn, **o: nn.Einsum((8, 3), "b t i, io - > bto", **NOISY, **o), [X], {}),
    "LayerNorm": (lambda nn, **o: nn.LayerNorm(**NOISY, **o), [X], {}),
    "RMSNorm": (lambda nn, **o: nn.RMSNorm(epsilon=0.1, **o), [X], {}),
    "other axes": (lambda nn, **o: nn.LayerNorm(reduction_axes=(1, 2), **o), [X], {}),
    "masked norm": (lambda nn, **o: nn.RMSNorm(**o), [X], {"mask": X > -1}),
    "Embed": (lambda nn, **o: nn.Embed(6, 8, **o), [IDS], {}),
    "attend": (lambda nn, **o: nn.Embed(6, 8, **o), [X], {"method": "attend"}),
    "cross": (attention, [X, MEMORY], {"mask": np.arange(7) < 4}),
    "causal": (attention, [X], {"mask": np.tri(5, dtype=np.float32)[None, None]}),
    "no batch": (attention, [X[0]], {}),
    "two batch axes": (attention, [X[None]], {"mask": BIAS[:, None] > -1}),
    "normalize_qk": (functools.partial(attention, normalize_qk=True), [X], {}),
    "bias": (lambda nn, **o: attention(nn, attention_fn=biased(nn), **o), [X], {}),
    "Flax's attention_fn": (
        functools.partial(attention, attention_fn=biased(flax.linen)),
        [X],
        {"sow_weights": True, "mask": np.tri(5)},
    ),
    "sown": (attention, [X], {"sow_weights": True}),
    "SelfAttention": (lambda nn, **o: nn.SelfAttention(2, **o), [X], {}),
    "dropout": (
        functools.partial(attention, dropout_rate=0.5),
        [X],
        {"deterministic": False, "dropout_rng": KEY},
    ),
}


def results(layer, inputs, call):
    """The gradients, the output and what was sown, for seeded parameters."""

    def loss(params):
        out, sown = layer.apply({"params": params}, *inputs, **call, mutable="intermediates")
        return jnp.sin(out).mean(), (out, sown)

    shapes = jax.eval_shape(lambda: layer.init(KEY, *inputs, **call)["params"])
    return jax.grad(loss, has_aux=True)(filled(shapes))


def assert_close(ours, theirs, tolerance):
    check = functools.partial(np.testing.assert_allclose, rtol=tolerance, atol=tolerance)
    jax.tree.map(functools.partial(check, strict=True), ours, theirs)


@pytest.mark.parametrize(
    "case", ["Dense", "DenseGeneral", "Einsum", "Embed", "normalize_qk", "LayerNorm"]
)
@pytest.mark.sampled(3)
def test_the_same_key_gives_flaxs_parameters(case):
    build, inputs, _ = CASES[case]
    ours, theirs = build(linen, precision="true_fp16"), build(flax.linen)
    x = jax.ShapeDtypeStruct(inputs[0].shape, jax.typeof(inputs[0]).dtype)
    assert_close(ours.lazy_init(KEY, x), theirs.lazy_init(KEY, x), 0)


@pytest.mark.parametrize("case", CASES)
def test_outputs_and_gradients_match_flax(case):
    build, inputs, call = CASES[case]
    layers = build(flax.linen), build(linen), build(linen, precision="fp32")
    expected, unset, in_fp32 = jax.jit(lambda: [results(each, inputs, call) for each in layers])()
    assert_close(unset, expected, 1e-6)
    if case != "dropout":  # A mode has its own dropout masks.
        assert_close(in_fp32, expected, 1e-5)


@pytest.mark.parametrize("case", ["Dense", "Einsum", "Embed", "attend", "sown", "LayerNorm"])
def test_a_mode_leaves_dtypes_as_in_flax(case):
    build, inputs, call = CASES[case]
    expected = jax.eval_shape(lambda: results(build(flax.linen, dtype="float16"), inputs, call))
    layer = build(linen, dtype="float16", precision="true_fp16")
    assert jax.eval_shape(lambda: results(layer, inputs, call)) == expected


def test_dropout_in_a_mode_follows_the_key_and_the_flag():
    layer = attention(linen, dropout_rate=0.5, precision="fp32")
    params = filled(jax.eval_shape(lambda: layer.init(KEY, X, deterministic=True)))
    apply = jax.jit(functools.partial(layer.apply, params, X), static_argnames="deterministic")
    first, again, other = (
        apply(deterministic=False, rngs={"dropout": jax.random.key(seed)}) for seed in (1, 1, 2)
    )
    np.testing.assert_array_equal(first, again)
    assert np.abs(first - other).max() > 0.1
    without = jax.jit(attention(flax.linen).apply)(params, X)
    assert_close(apply(deterministic=True), without, 1e-5)


def test_decoding_matches_flaxs_causal_pass():
    layer = attention(linen, decode=True, precision="fp32")
    variables = filled(jax.eval_shape(layer.init, KEY, X))
    variables["cache"] = jax.tree.map(np.zeros_like, variables["cache"])
    mask = np.tri(5, dtype=bool)
    expected = jax.jit(attention(flax.linen).apply)(variables, X, mask=mask)
    step = jax.jit(functools.partial(layer.apply, mutable="cache"))
    for t in range(5):
        out, cache = step(variables, X[:, t : t + 1])
        variables |= cache
        assert_close(out[:, 0], expected[:, t], 1e-5)


def test_changing_the_import_keeps_a_models_parameter_names():
    def shapes(nn):
        class Model(nn.Module):
            @nn.compact
            def __call__(self, ids):
                x = nn.LayerNorm()(nn.Embed(6, 8)(ids))
                return nn.Dense(3)(nn.MultiHeadAttention(2)(nn.SelfAttention(2)(nn.gelu(x))))

        return jax.eval_shape(Model().init, KEY, IDS)

    assert shapes(linen) == shapes(flax.linen)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (linen.Einsum((8, 3), "ti,io->to"), r"shapes \[\(2, 5, 8\), \(8, 3\)\]"),
        (linen.Einsum((4, 3), "bti,io->bto"), r"shapes \[\(2, 5, 8\), \(4, 3\)\]"),
        (linen.Einsum((8, 3), "bti,io"), "must be explicit and include"),
        (linen.Embed(6, 8), r"integer ids; got float32 of shape \(2, 5, 8\)"),
        (
            attention(linen, precision="tf32", qk_attn_weights_einsum_cls=lambda: jnp.einsum),
            "mutually exclusive",
        ),
    ],
)
def test_bad_input_raises_with_the_cause(layer, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(layer.init, KEY, X)


def test_flaxs_default_hook_does_not_bypass_the_mode():
    layer = linen.Dense(1, use_bias=False, precision="true_fp16", dot_general=None)
    assert layer.apply({"params": {"kernel": jnp.ones((768, 1))}}, SWAMPING) == SWAMPED
