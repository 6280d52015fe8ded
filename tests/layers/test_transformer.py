"""`MLP`, `TransformerBlock` and `Transformer` against a plain transformer, in linen and NNX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fp16gemm import Policy, explain, linen, nnx, use_precision
from fp16gemm.layers import stack
from fp16gemm.layers.block import BlockSpec, BlockWeights, Linear, Norm, Tokens
from tests.support import reference_blocks as reference
from tests.support.fixtures import on_cpu  # noqa: F401
from tests.support.stock_models import filled

pytestmark = pytest.mark.usefixtures("on_cpu")

KEY = jax.random.key(0)
BATCH, LENGTH, WIDTH = 2, 7, 16
_rng = np.random.default_rng(0)
X, COTANGENT = _rng.normal(size=(2, BATCH, LENGTH, WIDTH)).astype(np.float32)
SEGMENTS = np.array([[1, 1, 1, 2, 2, 2, 0], [0, 0, 1, 1, 1, 1, 1]])
POSITIONS = np.array([[0, 1, 2, 0, 2, 4, 0], [9, 9, 0, 1, 5, 6, 7]])
SIZES = {"num_heads": 4, "mlp_features": 24}
LLAMA = {
    "num_kv_heads": 2,
    "norm": "rms",
    "norm_first": True,
    "use_bias": False,
    "activation": "silu",
    "gated": True,
    "rope_theta": 100.0,
    "causal": True,
}
# Each case has options, and arguments after x.
MODELS = {
    "bert": ({"epsilon": 0.1, "unroll": True}, (SEGMENTS,)),
    "vit": ({"norm_first": True, "activation": "gelu_tanh", "remat": True, "unroll": True}, ()),
    "llama": (LLAMA, ()),
    "modernbert": (
        {"norm_first": True, "use_bias": False, "gated": True, "rope_theta": 10, "window": (2, 1)},
        (SEGMENTS, POSITIONS),
    ),
    "qwen": (LLAMA | {"head_dim": 64, "qk_norm": True, "epsilon": 0.01}, ()),
    "layers that differ": (
        {"window": [(2, 1), None], "rope_theta": [None, 10.0], "attention_scale": 0.3}
        | {"qk_norm": True, "unroll": True},
        (SEGMENTS, POSITIONS),
    ),
    "soft cap": ({"soft_cap": 0.5, "attention_scale": 0.2, "causal": True}, ()),
    "partial rope": ({"head_dim": 32, "rope_frequencies": np.geomspace(1, 0.01, 8)}, ()),
    "lora": ({"lora_rank": 2, "lora_alpha": 0.5}, ()),
    "gated lora": (LLAMA | {"lora_rank": 1, "unroll": True}, ()),
    "open window": ({"window": (None, 1)}, ()),
    "the rest": (
        {"norm": "rms", "activation": "relu", "gated": True, "num_kv_heads": 1, "remat": True}
        | {"causal": True, "window": [2, 2]},
        (),
    ),
}


def seeded(layer, x=X):
    return filled(jax.eval_shape(layer.init, KEY, x))


def as_nnx(name, params, **options):
    """The NNX layer with linen's parameters, which must fit it exactly."""
    abstract = nnx.eval_shape(lambda: getattr(nnx, name)(WIDTH, rngs=nnx.Rngs(0), **options))
    graph, own, rest = nnx.split(abstract, nnx.Param, ...)
    assert jax.tree.map(jnp.shape, nnx.to_pure_dict(own)) == jax.tree.map(jnp.shape, params)
    nnx.replace_by_pure_dict(own, params)
    return nnx.merge(graph, own, filled(rest))


def value_and_grads(function, params):
    def both(params, x):
        out, pull = jax.vjp(function, params, x)
        return out, pull(COTANGENT.astype(out.dtype))

    return jax.jit(both)(params, X)


def assert_close(ours, theirs, tolerance=1e-4):
    def check(a, b):
        np.testing.assert_allclose(np.float32(a), b, atol=tolerance * np.abs(b).max())

    jax.tree.map(check, ours, theirs)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.sampled(1)
def test_a_stack_matches_the_reference_in_a_loop_and_unrolled(model):
    options, args = MODELS[model]
    options = options | SIZES | {"num_layers": 2}
    params = seeded(linen.Transformer(**options))["params"]
    expected = value_and_grads(lambda p, x: reference.transformer(p, x, *args, **options), params)
    layer = linen.Transformer(**options, precision="fp32")
    found = value_and_grads(lambda p, x: layer.apply({"params": p}, x, *args), params)
    assert_close(found, expected)
    other_way = {"unroll": not options.get("unroll"), "precision": "fp32"}
    assert_close(as_nnx("Transformer", params, **options | other_way)(X, *args), expected[0])


@pytest.mark.parametrize("norm_first", [False, True])
def test_a_block_matches_the_reference(norm_first):
    options = SIZES | {"norm_first": norm_first, "rope_theta": 50.0}
    layer = linen.TransformerBlock(**options, precision="fp32")
    params = seeded(layer)["params"]
    expected = value_and_grads(lambda p, x: reference.block(p, x, SEGMENTS, **options), params)
    found = value_and_grads(lambda p, x: layer.apply({"params": p}, x, SEGMENTS), params)
    assert_close(found, expected)
    assert_close(as_nnx("TransformerBlock", params, **options)(X, SEGMENTS), expected[0])


@pytest.mark.parametrize("options", [{}, {"activation": "silu", "gated": True, "use_bias": False}])
def test_an_mlp_matches_the_reference(options):
    layer = linen.MLP(24, **options, precision="fp32")
    params = seeded(layer)["params"]
    expected = value_and_grads(lambda p, x: reference.mlp(p["up"], p["down"], x, **options), params)
    assert_close(value_and_grads(lambda p, x: layer.apply({"params": p}, x), params), expected)
    assert_close(as_nnx("MLP", params, mlp_features=24, **options)(X[0, 0]), expected[0][0, 0])


def test_layers_may_differ_and_only_kept_tokens_come_back():
    """As in ModernBERT, whose first block also has no norm before attention."""
    options = [{"rope_theta": 100.0}, {"rope_theta": 10.0, "window": (1, 1)}]
    params = seeded(linen.TransformerBlock(**SIZES))["params"]
    weights = BlockWeights(
        **{name: (Norm if "norm" in name else Linear)(**own) for name, own in params.items()}
    )
    keep = np.array([[6, 0], [3, 3]])
    found = stack.run_stack(
        BlockSpec(4, norm_first=True, rope_theta=[100, 10], window=[None, (1, 1)]),
        [weights._replace(attention_norm=None), weights],
        jnp.asarray(X),
        Tokens(keep=keep),
        final_norm=weights.mlp_norm,
        precision="fp32",
    )
    x = X + reference.attention(params, X, None, None, 4, **options[0])
    normalized = reference.normalize(params["mlp_norm"], x)
    x += reference.mlp(params["mlp_up"], params["mlp_down"], normalized)
    x = reference.block(params, x, norm_first=True, num_heads=4, **options[1])
    expected = reference.normalize(params["mlp_norm"], x)
    assert_close(found, np.take_along_axis(expected, keep[..., None], axis=1))


def test_a_loop_takes_a_list_that_does_not_divide_its_layers():
    options = SIZES | {"num_layers": 3, "window": [(1, 0), None], "norm_first": True}
    layer = linen.Transformer(**options, unroll=False, precision="fp32")
    params = seeded(layer)
    expected = jax.jit(lambda: reference.transformer(params["params"], X, **options))()
    assert_close(jax.jit(layer.apply)(params, X), expected)


@pytest.mark.parametrize("unroll", [False, True])
@pytest.mark.sampled(1)
def test_a_mask_a_bias_and_lengths_reach_every_layer(unroll):
    options = SIZES | {"num_layers": 2, "window": (4, 4)}
    layer = linen.Transformer(**options, unroll=unroll, precision="fp32")
    mask = (_rng.random((BATCH, 1, LENGTH, LENGTH)) < 0.6) | np.eye(LENGTH, dtype=bool)
    params = seeded(layer)["params"], np.float32(_rng.normal(size=(4, LENGTH, LENGTH)))
    lengths = np.array([7, 4])
    ids = np.int32(np.arange(LENGTH) < lengths[:, None])

    def ours(params, x):
        return layer.apply({"params": params[0]}, x, mask=mask, bias=params[1], lengths=lengths)

    def theirs(params, x):
        return reference.transformer(params[0], x, ids, mask=mask, bias=params[1], **options)

    expected = value_and_grads(theirs, params)
    assert_close(value_and_grads(ours, params), expected)
    model = as_nnx("Transformer", params[0], **options, precision="fp32")
    assert_close(model(X, mask=mask, bias=params[1], lengths=lengths), expected[0])


def test_every_gemm_gets_its_mode_and_activations_get_its_dtype():
    layer = linen.Transformer(3, **SIZES, **LLAMA)
    params, policy = seeded(layer), Policy("true_fp16", "fp16_acc32", "tf32")
    with use_precision(policy):
        assert jax.eval_shape(layer.apply, params, X).dtype == jnp.float16
        assert jax.eval_shape(layer.clone(dtype="float32").apply, params, X).dtype == jnp.float32
        rows = explain(jax.grad(lambda *args: layer.apply(*args).sum(), (0, 1)), params, X)
    counts = {}
    for row in rows:
        counts[row.role, row.mode] = counts.get((row.role, row.mode), 0) + row.count
    assert counts == {
        ("forward", "true_fp16"): 3 * 6,
        ("input_grad", "fp16_acc32"): 3 * 8,
        ("weight_grad", "tf32"): 3 * 4,
    }


@pytest.mark.parametrize("unroll", [False, True])
def test_a_stack_traces_its_block_once(unroll, monkeypatch):
    calls, block_step = [], stack.block_step
    monkeypatch.setattr(stack, "block_step", lambda *args: calls.append(1) or block_step(*args))

    def count_products(layers):
        layer = linen.Transformer(layers, 2, 40 + unroll, unroll=unroll)  # A shape new to jit.
        step = jax.jit(jax.grad(lambda params: layer.apply(params, X).sum()))
        return step.lower(jax.eval_shape(layer.init, KEY, X)).as_text().count("dot_general")

    assert count_products(24) == count_products(3)
    assert len(calls) == 1


@pytest.mark.parametrize("unroll", [False, True])
def test_remat_recomputes_what_its_policy_does_not_keep(unroll):
    def forward_products(remat):
        layer = linen.Transformer(1, **SIZES, remat=remat, unroll=unroll, precision="bf16")
        step = jax.grad(lambda params: jnp.square(layer.apply(params, X)).sum())
        return sum(row.count for row in explain(step, seeded(layer)) if row.role == "forward")

    policies = jax.checkpoint_policies
    assert forward_products(True) == forward_products(policies.nothing_saveable) == 12
    assert forward_products(policies.dots_with_no_batch_dims_saveable) == 8  # Attention's two.
    assert forward_products(False) == forward_products(policies.everything_saveable) == 6


@pytest.mark.parametrize("rate", ["dropout_rate", "attention_dropout_rate"])
@pytest.mark.sampled(1)
def test_dropout_follows_the_key_and_the_flag(rate):
    options = SIZES | {"num_layers": 2, "norm_first": True}
    layer = linen.Transformer(**options, **{rate: 0.3})
    params = seeded(layer)
    plain = jax.jit(lambda: reference.transformer(params["params"], X, **options))()

    @functools.partial(jax.jit, static_argnums=1)
    def drop(seed, unroll=False):
        rngs = {"dropout": jax.random.key(seed)}
        return layer.clone(unroll=unroll).apply(params, X, deterministic=False, rngs=rngs)

    assert_close(drop(1, True), drop(1))
    assert np.abs(drop(1) - drop(2)).max() > 0.01
    model = as_nnx("Transformer", params["params"], **options, **{rate: 0.3})
    call = nnx.jit(lambda model: model(X))
    assert np.abs(call(model) - call(model)).max() > 0.01  # As in nnx.Dropout, it starts on.
    model.eval()
    assert_close(call(model), plain)


@pytest.mark.parametrize("norm_first", [False, True])
def test_dropping_everything_leaves_the_residual_path(norm_first):
    layer = linen.TransformerBlock(**SIZES, norm_first=norm_first, dropout_rate=1.0)
    params, expected = seeded(layer), X
    for name in () if norm_first else ("attention_norm", "mlp_norm"):
        expected = reference.normalize(params["params"][name], expected)
    assert_close(layer.apply(params, X, deterministic=False, rngs={"dropout": KEY}), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_layers": 0}, "num_layers must be a whole number of at least 1; got 0"),
        ({"mlp_features": 2.5}, "mlp_features must be a whole number"),
        ({"num_kv_heads": 3}, "num_heads=4 must be a multiple of num_kv_heads=3"),
        ({"norm": "rmsnorm"}, "unknown norm 'rmsnorm'"),
        ({"activation": "swish"}, "unknown activation 'swish'"),
        ({"activation": jax.nn.relu}, "unknown activation"),
        ({"window": 128}, r"window must be \(left, right\)"),
        ({"window": (-1, 0)}, "each side of window"),
        ({"rope_theta": True}, "rope_theta must be a number above 0"),
        ({"dropout_rate": 10}, "dropout_rate must be a number from 0 to 1"),
        ({"decode": True}, "decode=True needs causal=True"),
        ({"dtype": jnp.int32}, "dtype must be a float type"),
        ({"window": [128, None, None]}, r"window must be \(left, right\)"),
        ({"window": [(1, 1), None]}, "window lists 2 layers, but the model has 1"),
        ({"rope_theta": []}, "rope_theta is an empty list"),
        ({"rope_theta": 10, "rope_frequencies": [1.0]}, "takes the place of rope_theta"),
        ({"rope_frequencies": [[1.0]]}, "rope_frequencies must be finite numbers"),
        ({"rope_frequencies": [1.0, 0.5], "head_dim": 2}, "head_dim=2 gives each head only 2"),
        ({"rope_theta": 10, "head_dim": 3}, "head_dim=3 gives each head 3, an odd number"),
        ({"head_dim": 0}, "head_dim must be a whole number"),
        ({"soft_cap": 0}, "soft_cap must be a number above 0"),
        ({"attention_scale": "1"}, "attention_scale must be a number above 0"),
        ({"qk_norm": "rms"}, "qk_norm must be True or False"),
        ({"lora_rank": 0}, "lora_rank must be a whole number"),
        ({"lora_alpha": 16}, "lora_alpha=16 scales adapters, so it needs lora_rank"),
        ({"param_dtype": jnp.int8}, "param_dtype must be a float type"),
        ({"kernel_init": 0.02}, "kernel_init must be an initializer"),
        ({"tensor_axis": 2}, "tensor_axis must name one mesh axis"),
        ({"remat": "none"}, "remat must be True, False or a policy"),
        ({"unroll": 2}, "unroll must be True or False; got 2"),
        ({"causal": "false"}, "causal must be True or False; got 'false'"),
        ({"use_bias": None}, "use_bias must be True or False"),
        ({"precision": "fp61"}, "unknown precision"),
    ],
)
def test_a_bad_option_is_named_when_the_layer_is_built(options, message):
    options = SIZES | {"num_layers": 1} | options
    with pytest.raises(ValueError, match=message):
        linen.Transformer(**options)
    with pytest.raises(ValueError, match=message):
        nnx.Transformer(WIDTH, **options, rngs=nnx.Rngs(0))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((X[0],), r"x must have the shape \(batch, length, features\); got \(7, 16\)"),
        ((SEGMENTS,), "Embed ids first"),
        ((X[..., :15],), "15 features must be a multiple of num_heads=4"),
        ((X[..., :12],), "give each head 3, an odd number"),
        ((X, SEGMENTS.T), r"segment_ids must be \(batch, length\) = \(2, 7\); got \(7, 2\)"),
        ((X, None, X[..., 0]), "positions must hold integers"),
    ],
)
def test_a_bad_input_is_named(args, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(linen.TransformerBlock(**SIZES, rope_theta=10).init, KEY, *args)


def test_positions_that_nothing_would_read_are_refused():
    with pytest.raises(ValueError, match="positions are for RoPE"):
        jax.eval_shape(linen.Transformer(1, **SIZES).init, KEY, X, None, POSITIONS)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"mask": SEGMENTS > 0}, r"mask of shape \(2, 7\) may start with the batch"),
        ({"mask": np.ones((5, 5), bool)}, "must end in the 7 keys"),
        ({"mask": np.ones((5, 7), bool)}, "mask of shape .* does not broadcast"),
        ({"bias": np.ones((7, 7), bool)}, "pass those as mask"),
        ({"lengths": np.array([8, 1])}, "lengths count this call's tokens, from 0 to 7"),
        ({"lengths": SEGMENTS}, r"lengths must be \(batch,\)"),
    ],
)
def test_a_bad_keyword_is_named(keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(lambda: linen.TransformerBlock(**SIZES).init(KEY, X, **keywords))


def test_lengths_may_be_a_jax_array_that_jit_closes_over():
    layer, lengths = linen.TransformerBlock(**SIZES), jnp.array([7, 2])
    y, _ = jax.eval_shape(lambda: layer.init_with_output(KEY, X, lengths=lengths))
    assert y.shape == X.shape


@pytest.mark.parametrize("unroll", [False, True])
@pytest.mark.thorough
def test_a_nan_in_the_padding_reaches_no_result_and_no_gradient(unroll):
    layer, lengths = linen.Transformer(1, **SIZES, unroll=unroll), np.array([7, 4])
    is_real = (np.arange(LENGTH) < lengths[:, None])[..., None]

    @jax.jit
    @jax.value_and_grad
    def total(variables, padding):
        return jnp.sin(
            layer.apply(variables, jnp.where(is_real, X, padding), lengths=lengths)
        ).sum()

    variables = seeded(layer)
    jax.tree.map(np.testing.assert_array_equal, total(variables, np.nan), total(variables, 0.0))
    assert np.isfinite(total(variables, np.inf)[0])


def test_it_runs_where_jax_promotes_no_types():
    model = linen.Transformer(1, 2, 8, rope_theta=1e4, qk_norm=True, precision="bf16")
    x = jnp.ones((1, 4, 8), jnp.bfloat16)
    with jax.numpy_dtype_promotion("strict"):
        out, _ = jax.eval_shape(model.init_with_output, jax.random.key(0), x)
    assert out.dtype == x.dtype
