"""Our NNX layers against Flax's."""

import functools

import flax.nnx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fp16gemm import Policy, nnx
from tests.support.fixtures import on_cpu  # noqa: F401
from tests.support.stock_models import filled

pytestmark = [
    pytest.mark.usefixtures("on_cpu"),
    pytest.mark.filterwarnings("ignore:Using 'Module.sow"),
]

_rng = np.random.default_rng(0)
X, MEMORY = (_rng.normal(size=(2, n, 8)).astype(np.float32) for n in (5, 7))
BIAS = _rng.normal(size=(1, 4, 5, 5)).astype(np.float32)
IDS = np.array([[0, 3, 3, 5]])
NOISY = {"bias_init": flax.nnx.initializers.normal(1.0)}


def attention(lib, **options):
    return lib.MultiHeadAttention(4, 8, **{"decode": False, **NOISY, **options})


def biased(lib, **options):
    function = functools.partial(lib.dot_product_attention, bias=BIAS)
    return attention(lib, attention_fn=function, **options)


# Each case: how to build the layer from a library and options, and how to call it.
CASES = {
    "Linear": (lambda lib, **o: lib.Linear(8, 3, **NOISY, **o), lambda m: m(X)),
    "LinearGeneral": (
        lambda lib, **o: lib.LinearGeneral((5, 8), (2, 3), axis=(1, 2), **NOISY, **o),
        lambda m: m(X),
    ),
    "Einsum": (
        lambda lib, **o: lib.Einsum("bti,hio->both", (3, 8, 4), (4, 3), **NOISY, **o),
        lambda m: m(X),
    ),
    "LoRA": (lambda lib, **o: lib.LoRA(8, 2, 3, **o), lambda m: m(X)),
    "LoRALinear": (lambda lib, **o: lib.LoRALinear(8, 3, lora_rank=2, **o), lambda m: m(X)),
    "LayerNorm": (lambda lib, **o: lib.LayerNorm(8, use_scale=False, **o), lambda m: m(X)),
    "RMSNorm": (lambda lib, **o: lib.RMSNorm(8, epsilon=0.1, **o), lambda m: m(X)),
    "masked norm": (lambda lib, **o: lib.LayerNorm(8, **o), lambda m: m(X, mask=X > -1)),
    "Embed": (lambda lib, **o: lib.Embed(6, 8, **o), lambda m: m(IDS)),
    "attend": (lambda lib, **o: lib.Embed(6, 8, **o), lambda m: m.attend(X)),
    "cross": (attention, lambda m: m(X, MEMORY, mask=jnp.arange(7)[None, None, None] < 4)),
    "causal": (attention, lambda m: m(X, is_causal=True)),
    "grouped queries": (functools.partial(attention, num_kv_heads=2), lambda m: m(X)),
    "normalize_qk": (functools.partial(attention, normalize_qk=True), lambda m: m(X)),
    "bias": (biased, lambda m: m(X)),
    "Flax's attention_fn": (
        functools.partial(attention, attention_fn=flax.nnx.dot_product_attention),
        lambda m: m(X, sow_weights=True, is_causal=True),
    ),
    "sown": (attention, lambda m: m(X, sow_weights=True)),
    "dropout": (
        functools.partial(attention, dropout_rate=0.5, deterministic=False),
        lambda m: m(X),
    ),
}


def seeded(build, lib, **options):
    graph, shapes = nnx.split(nnx.eval_shape(lambda: build(lib, rngs=nnx.Rngs(0), **options)))
    return nnx.merge(graph, filled(shapes))


def results(build, call, lib, **options):
    """The gradients, the output and what was sown."""

    def loss(layer):
        out = call(layer)
        return jnp.sin(out).mean(), (out, nnx.pop(layer, nnx.Intermediate))

    return nnx.grad(loss, has_aux=True)(seeded(build, lib, **options))


def assert_close(ours, theirs, tolerance):
    check = functools.partial(np.testing.assert_allclose, rtol=tolerance, atol=tolerance)
    jax.tree.map(functools.partial(check, strict=True), ours, theirs)


@pytest.mark.parametrize("case", ["Linear", "LinearGeneral", "Einsum", "Embed", "normalize_qk"])
def test_the_same_key_gives_flaxs_parameters(case):
    build, _ = CASES[case]
    ours, theirs = (
        build(nnx, precision="true_fp16", rngs=nnx.Rngs(0)),
        build(flax.nnx, rngs=nnx.Rngs(0)),
    )
    assert_close(nnx.state(ours), nnx.state(theirs), 0)


@pytest.mark.parametrize("case", CASES)
def test_outputs_and_gradients_match_flax(case):
    run = functools.partial(results, *CASES[case])
    expected, unset, fp32 = jax.jit(lambda: (run(flax.nnx), run(nnx), run(nnx, precision="fp32")))()
    assert_close(unset, expected, 1e-6)
    if case != "dropout":  # A mode has its own dropout masks.
        assert_close(fp32, expected, 1e-5)


@pytest.mark.parametrize("case", ["Linear", "Einsum", "Embed", "attend", "sown", "RMSNorm"])
def test_a_mode_leaves_dtypes_as_in_flax(case):
    run = functools.partial(results, *CASES[case], dtype=jnp.float16)
    expected = jax.eval_shape(lambda: run(flax.nnx))
    assert jax.eval_shape(lambda: run(nnx, precision="true_fp16")) == expected


def test_dropout_in_a_mode_advances_and_stops_in_eval():
    layer = seeded(attention, nnx, dropout_rate=0.5, precision="fp32")
    apply = nnx.jit(lambda layer: layer(X))
    layer.train()
    assert np.abs(apply(layer) - apply(layer)).max() > 0.1
    layer.eval()
    stock = seeded(attention, flax.nnx)
    nnx.update(stock, nnx.state(layer, nnx.Param))
    assert_close(apply(layer), apply(stock), 1e-5)


def test_decoding_matches_flaxs_causal_pass():
    stock = seeded(attention, flax.nnx, num_kv_heads=2)
    expected = jax.jit(lambda: stock(X, is_causal=True))()
    layer = seeded(attention, nnx, num_kv_heads=2, decode=True, precision="fp32")
    layer.init_cache(X.shape)
    step = nnx.jit(lambda layer, x: layer(x))
    for t in range(5):
        assert_close(step(layer, X[:, t : t + 1])[:, 0], expected[:, t], 1e-5)


def test_two_equal_models_share_one_compilation():
    class Model(nnx.Module):
        def __init__(self, nnx, **options):
            self.embed = nnx.Embed(6, 8, **options)
            self.attention = nnx.MultiHeadAttention(2, 8, decode=False, **options)
            self.linear = nnx.Linear(8, 8, **options)
            self.general = nnx.LinearGeneral(8, 8, **options)
            self.einsum = nnx.Einsum("bti,io->bto", (8, 8), **options)

    traces = []

    @nnx.jit
    def apply(m):
        traces.append(m.linear.precision)
        return m.embed.attend(m.einsum(m.general(m.linear(m.attention(m.embed(IDS))))))

    for mode in ("bf16", "bf16", "fp32"):
        apply(seeded(Model, nnx, precision=Policy(mode)))
    assert traces == [Policy("bf16"), Policy("fp32")]
