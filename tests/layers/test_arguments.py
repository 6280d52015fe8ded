"""Every argument of Flax's layers does in ours what it does in Flax's, or is refused by name."""

import functools
import inspect

import flax.linen
import flax.nnx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fp16gemm import explain, linen, nnx, use_precision, with_precision
from tests.support.fixtures import on_cpu  # noqa: F401

pytestmark = [
    pytest.mark.usefixtures("on_cpu"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning:qwix"),
]

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(2, 2, 4, 4)).astype(np.float32)
IDS = np.array([[[0, 2]], [[1, 1]]])


def constant(key, shape, dtype=jnp.float32):
    """Cheaper to compile than random numbers."""
    return jnp.asarray(np.sin(np.arange(np.prod(shape))).reshape(shape), dtype)


def ramp(key, shape, dtype=jnp.float32):
    return constant(key, shape, dtype) + 1


def doubled(product):
    return lambda *args, **options: 2 * product(*args, **options)


def centred(arrays):
    """A `promote_dtype` that no cast could stand in for."""
    return [None if x is None else x - 0.5 * x.max() for x in arrays]


DOT = doubled(jax.lax.dot_general)
# A value for each argument that changes the layer's result or its parameters.
VALUES = {
    **dict.fromkeys(["kernel_init", "bias_init", "scale_init", "embedding_init"], ramp),
    **dict.fromkeys(["a_initializer", "b_initializer"], ramp),
    **dict.fromkeys(["dtype", "param_dtype"], jnp.bfloat16),
    **dict.fromkeys(["use_bias", "use_scale"], False),
    **dict.fromkeys(["axis", "reduction_axes", "feature_axes"], -2),
    **{f"{name}_metadata": {"tag": 1} for name in ("kernel", "bias", "scale", "embedding", *"ab")},
    "dot_general": DOT,
    "dot_general_cls": lambda: DOT,
    "einsum_op": doubled(jnp.einsum),
    "preferred_element_type": jnp.bfloat16,
    "epsilon": 0.5,
    "axis_name": "copies",
    "batch_dims": (0,),
    "batch_axis": {0: 2},
    "bias_shape": (3,),
    "base_module": lambda x: x[..., :3],
    "lora_param_type": flax.nnx.Param,
    "einsum_str": "...ij,jk->...ki",
    "force_float32_reductions": False,
}
# What has a test elsewhere, or changes only how rounding errors fall.
EXEMPT = {"self", "parent", "name", "rngs", "precision", "use_fast_variance", "axis_index_groups"}
EINSUM = "...ij,jk->...ik"
LAYERS = [
    *((linen, flax.linen, name, {"features": 3}) for name in ("Dense", "DenseGeneral")),
    (linen, flax.linen, "Einsum", {"shape": (4, 3), "einsum_str": EINSUM}),
    (linen, flax.linen, "LayerNorm", {}),
    (linen, flax.linen, "RMSNorm", {}),
    *(
        (*pair, "Embed", {"num_embeddings": 3, "features": 4})
        for pair in [(linen, flax.linen), (nnx, flax.nnx)]
    ),
    *(
        (nnx, flax.nnx, name, {"in_features": 4, "out_features": 3})
        for name in ("Linear", "LinearGeneral")
    ),
    (nnx, flax.nnx, "Einsum", {"einsum_str": EINSUM, "kernel_shape": (4, 3), "bias_shape": (3,)}),
    (nnx, flax.nnx, "LoRA", {"in_features": 4, "lora_rank": 2, "out_features": 3}),
    *((nnx, flax.nnx, name, {"num_features": 4}) for name in ("LayerNorm", "RMSNorm")),
]


def results(layer, options):
    """The output and the variables, on two copies that `axis_name` can average over."""
    x = IDS if layer.__name__ == "Embed" else X
    x = x.astype(jnp.bfloat16) if "force_float32_reductions" in options else x

    def run(x):
        if issubclass(layer, flax.linen.Module):
            return layer(**options).init_with_output(KEY, x)
        built = layer(**options, rngs=flax.nnx.Rngs(0))
        return built(x), flax.nnx.state(built)

    if "axis_name" in options:
        return jax.vmap(run, axis_name="copies")(x)
    return run(x)


def are_close(ours, theirs):
    def close(a, b):
        tolerance = 1e-5 if a.dtype == jnp.float32 else 2e-2
        return jax.typeof(a) == jax.typeof(b) and np.allclose(
            np.float32(a), np.float32(b), tolerance, tolerance
        )

    is_alike = jax.tree.structure(ours) == jax.tree.structure(theirs)
    return is_alike and jax.tree.all(jax.tree.map(close, ours, theirs))


@pytest.mark.parametrize("case", LAYERS, ids=lambda case: f"{case[0].__name__}.{case[2]}")
def test_each_argument_does_what_it_does_in_flax(case):
    """An argument that Flax adds fails here, rather than being taken and ignored."""
    library, stock, name, given = case
    ours, theirs = getattr(library, name), getattr(stock, name)
    names = set(inspect.signature(theirs.__init__).parameters) - EXEMPT - set(given)
    given = given | {n: constant for n in names if VALUES.get(n) is ramp}
    values = VALUES | {"promote_dtype": lambda *xs, **_: centred(xs if library is linen else xs[0])}
    plain = results(theirs, given)
    for argument in sorted(names):
        options = given | {argument: values[argument]}
        if argument == "preferred_element_type":
            options |= {"dtype": jnp.bfloat16, argument: jnp.float32}
        if library is nnx and argument.endswith("_axes"):
            options |= {"reduction_axes": -2}
        expected = results(theirs, options)
        assert not are_close(expected, plain), f"{argument} must change something"
        assert are_close(results(ours, options | {"precision": "fp32"}), expected), argument


def test_an_einsum_takes_subscripts_in_the_call():
    layer = nnx.Einsum(EINSUM, (4, 3), kernel_init=constant, precision="fp32", rngs=nnx.Rngs(0))
    np.testing.assert_array_equal(layer(X, VALUES["einsum_str"]), layer(X).mT)


@pytest.mark.parametrize("library", [linen, nnx])
@pytest.mark.parametrize("is_shared", [False, True])
def test_broadcast_dropout_shares_one_mask(library, is_shared):
    ones = np.ones((2, 8, 1, 1), np.float32)
    attend = functools.partial(library.dot_product_attention, broadcast_dropout=is_shared)
    out = jax.jit(lambda x: attend(x, x, x, dropout_rate=0.5, dropout_rng=KEY, precision="fp32"))(
        ones
    )
    assert np.array_equal(*out) == is_shared


@pytest.mark.parametrize("force", [False, True])
def test_force_fp32_for_softmax_sets_the_sown_weights_dtype(force):
    def sown(nn, **options):
        layer = nn.MultiHeadAttention(2, dtype="bfloat16", force_fp32_for_softmax=force, **options)
        return jax.eval_shape(lambda: layer.init(KEY, X, sow_weights=True, mutable=True))

    assert sown(linen, precision="bf16") == sown(flax.linen)


HOOKED = {
    "Dense": lambda: linen.Dense(3, dot_general=DOT).init_with_output(KEY, X)[0],
    "Linear": lambda: nnx.Linear(4, 3, dot_general=jax.lax.dot_general, rngs=nnx.Rngs(0))(X),
    "Einsum": lambda: nnx.Einsum(EINSUM, (4, 3), einsum_op=jnp.einsum, rngs=nnx.Rngs(0))(X),
}


@pytest.mark.parametrize("run", HOOKED.values(), ids=HOOKED)
def test_a_product_of_ones_own_runs_in_the_mode(run):
    with use_precision("true_fp16"):
        assert [row.mode for row in explain(run)] == ["true_fp16"]


def test_a_product_that_is_a_module_cannot_miss_the_mode():
    def init(**options):
        layer = linen.Dense(3, dot_general_cls=flax.linen.Fp8DotGeneral, **options)
        return jax.eval_shape(layer.init, KEY, X)

    with use_precision("true_fp16"):
        with pytest.raises(ValueError, match="give the layer precision='auto'"):
            init()
        assert "_overwrite_with_gradient" in init(precision="auto")


@pytest.fixture
def qwix():
    return pytest.importorskip("qwix")


def with_lora(qwix, layer):
    provider = qwix.LoraProvider(module_path=".*", rank=2, alpha=2.0)
    return qwix.apply_lora_to_model(nnx.Sequential(layer), provider, X[0], rngs=nnx.Rngs(1))


@pytest.mark.parametrize(
    "build",
    [
        lambda **o: nnx.Linear(4, 3, precision="true_fp16", **o),
        lambda **o: nnx.Einsum(EINSUM, (4, 3), precision="bf16", **o),
        lambda **o: nnx.MultiHeadAttention(2, 4, decode=False, precision="bf16", **o),
        lambda **o: nnx.MLP(4, 4, **o),
        lambda **o: nnx.TransformerBlock(4, 2, 4, **o),
    ],
)
def test_qwix_fails_aloud_where_it_would_miss_a_layer(qwix, build):
    with pytest.raises(ValueError, match=r"a tool such as Qwix has patched jax\.lax\.dot_general"):
        with_lora(qwix, build(rngs=nnx.Rngs(0)))


def test_qwixs_adapters_train_in_the_way_that_the_error_names(qwix):
    model = with_lora(qwix, nnx.Linear(4, 3, kernel_init=constant, rngs=nnx.Rngs(0)))
    loss = with_precision(lambda model: model(X[0]).sum(), "true_fp16")
    grads = nnx.grad(loss, argnums=nnx.DiffState(0, nnx.LoRAParam))(model)
    assert np.abs(grads["layers"][0]["kernel_lora_b"][...]).min() > 0
    assert [row.mode for row in explain(loss, model)] == ["true_fp16"] * 3
