"""What stands in for a function or a layer of JAX or Flax takes what that takes."""

import dataclasses
import functools
import inspect

import flax.linen
import flax.nnx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import fp16gemm
from fp16gemm import explain, linen, nnx, use_precision
from tests.support.fixtures import on_cpu  # noqa: F401
from tests.support.stock_models import filled

pytestmark = pytest.mark.usefixtures("on_cpu")

KEY = jax.random.key(0)
_rng = np.random.default_rng(0)
Q, K, V = _rng.normal(size=(3, 2, 5, 2, 4)).astype(np.float32)

PAIRS = [
    (fp16gemm.dot_general, jax.lax.dot_general),
    (fp16gemm.einsum, jnp.einsum),
    (fp16gemm.matmul, jnp.matmul),
    *(
        (getattr(ours, name), getattr(theirs, name))
        for ours, theirs in [(linen, flax.linen), (nnx, flax.nnx)]
        for name in ours.__all__
        if hasattr(theirs, name)
    ),
]


def arguments(function):
    return {name for name in inspect.signature(function).parameters if not name.startswith("_")}


# NNX's constructors pass keywords on, so only a call shows that they take them.
REQUIRED = {
    **dict.fromkeys(["in_features", "out_features", "features", "num_features"], 4),
    **{"num_embeddings": 3, "lora_rank": 2, "num_heads": 2},
    **{"einsum_str": "bi,io->bo", "kernel_shape": (4, 4)},
}


@pytest.mark.parametrize(("ours", "theirs"), PAIRS, ids=lambda x: f"{x.__module__}.{x.__name__}")
def test_every_argument_of_the_original_is_taken(ours, theirs):
    if not isinstance(theirs, type):
        assert arguments(theirs) <= arguments(ours)
        return
    for method in {"__call__", "attend"} & set(dir(theirs)):
        assert arguments(getattr(theirs, method)) <= arguments(getattr(ours, method))
    if issubclass(theirs, flax.linen.Module):
        assert arguments(theirs) <= arguments(ours)
        return
    _self, *taken = inspect.signature(theirs.__init__).parameters.values()
    given = {
        p.name: REQUIRED[p.name] if p.default is p.empty else p.default
        for p in taken
        if p.name != "rngs" and p.kind != p.VAR_KEYWORD
    }

    def shapes(layer):
        return nnx.state(nnx.eval_shape(lambda: layer(**given, rngs=nnx.Rngs(0))))

    assert shapes(ours) == shapes(theirs)


PRODUCTS = {
    "dot_general": lambda x, **options: fp16gemm.dot_general(
        x, x, (((1,), (0,)), ((), ())), **options
    ),
    "matmul": lambda x, **options: fp16gemm.matmul(x, x, **options),
}


@pytest.mark.parametrize("product", PRODUCTS.values(), ids=PRODUCTS)
def test_an_order_of_sums_goes_to_jax_or_is_refused(product):
    x = np.ones((4, 4), np.float32)
    with pytest.raises(ValueError, match="true_fp16 sets the order of its sums"):
        product(x, precision="true_fp16", reduction_order="linear")
    if jax.__version_info__ >= (0, 12):
        traced = jax.make_jaxpr(functools.partial(product, reduction_order="linear"))(x)
        assert "reduction_order" in str(traced)


# Where we have a `__call__` of our own, an argument that Flax adds would be taken and then ignored.
_COMMON = "dtype param_dtype promote_dtype precision kernel_init bias_init "
_HOOKS = "dot_general dot_general_cls "
_NNX = "preferred_element_type rngs kernel_metadata bias_metadata "
_NORM = (
    "epsilon dtype param_dtype use_bias use_scale bias_init scale_init reduction_axes feature_axes "
    "axis_name axis_index_groups use_fast_variance force_float32_reductions num_features "
    "promote_dtype rngs bias_metadata scale_metadata"
)
HONOURED = {
    **dict.fromkeys([flax.linen.LayerNorm, flax.linen.RMSNorm], _NORM),
    **dict.fromkeys([flax.nnx.LayerNorm, flax.nnx.RMSNorm], _NORM),
    flax.linen.Dense: _COMMON + _HOOKS + "features use_bias",
    flax.linen.DenseGeneral: _COMMON + _HOOKS + "features use_bias axis batch_dims",
    flax.linen.Einsum: _COMMON + "shape einsum_str use_bias preferred_element_type",
    flax.linen.Embed: _COMMON + "num_embeddings features embedding_init",
    flax.nnx.Linear: _COMMON + _HOOKS + _NNX + "in_features out_features use_bias",
    flax.nnx.LinearGeneral: (
        _COMMON + _HOOKS + _NNX + "in_features out_features use_bias axis batch_axis"
    ),
    flax.nnx.Einsum: _COMMON + _NNX + "einsum_str kernel_shape bias_shape einsum_op",
    flax.nnx.Embed: _COMMON + "num_embeddings features embedding_init rngs embedding_metadata",
    flax.nnx.LoRA: (
        _COMMON + "in_features lora_rank out_features base_module a_initializer b_initializer "
        "lora_param_type rngs a_metadata b_metadata"
    ),
}


@pytest.mark.parametrize("layer", HONOURED, ids=lambda x: f"{x.__module__}.{x.__name__}")
def test_flax_has_no_argument_that_we_have_not_heard_of(layer):
    arguments = set(inspect.signature(layer.__init__).parameters) - {"self", "parent", "name"}
    assert arguments <= set(HONOURED[layer].split())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "build",
    [
        lambda nn, **o: nn.Dense(3, **o),
        lambda nn, **o: nn.DenseGeneral((3, 2), axis=(3, 1), **o),
        lambda nn, **o: nn.Einsum((2, 7, 4), "bthd,hod->otb", **o),
    ],
)
def test_without_a_mode_the_bits_are_flaxs(build, dtype):
    ours, theirs = build(linen, dtype=dtype), build(flax.linen, dtype=dtype)
    params = filled(jax.eval_shape(theirs.init, KEY, Q))
    np.testing.assert_array_equal(ours.apply(params, Q), theirs.apply(params, Q), strict=True)


def test_partitioned_parameters_keep_their_boxes():
    init = flax.linen.with_partitioning(flax.linen.initializers.ones, (None, "heads", None))
    ours, theirs = (nn.DenseGeneral((2, 3), kernel_init=init) for nn in (linen, flax.linen))
    assert jax.eval_shape(ours.init, KEY, Q) == jax.eval_shape(theirs.init, KEY, Q)


@pytest.mark.parametrize("optimize", [True, False, "greedy", [(1, 2), (0, 1)]])
def test_einsum_takes_an_order_of_products(optimize):
    a, b, c = Q[0, :, 0], K[0, :, 0].T, V[0, :, 0]
    product = functools.partial(fp16gemm.einsum, "ij,jk,kl", optimize=optimize, precision="fp32")
    np.testing.assert_allclose(product(a, b, c), a @ b @ c, rtol=1e-4)
    if isinstance(optimize, list):
        assert explain(product, a, b, c)[0].shape == (1, 4, 4, 5)


def test_einsum_takes_lists_of_axes():
    args = Q, [..., 0, 1], K[0, 0], [2, 1], [..., 2, 0]
    np.testing.assert_allclose(
        fp16gemm.einsum(*args, precision="fp32"), np.einsum(*args), atol=1e-6
    )


@pytest.mark.parametrize(
    "hooks",
    [
        {"einsum_dot_general": lambda *args, **kwargs: 2 * jax.lax.dot_general(*args, **kwargs)},
        dict.fromkeys(
            ["qk_attn_weights_einsum", "attn_weights_value_einsum"],
            lambda *args: 2 * jnp.einsum(*args),
        ),
    ],
)
def test_attention_runs_products_of_ones_own_in_the_mode(hooks):
    expected = flax.linen.dot_product_attention(Q, K, V, **hooks)
    attend = functools.partial(linen.dot_product_attention, **hooks)
    np.testing.assert_array_equal(attend(Q, K, V), expected)
    with use_precision("fp16_acc32"):
        np.testing.assert_allclose(attend(Q, K, V), expected, atol=2e-2)
        assert [row.mode for row in explain(attend, Q, K, V)] == ["fp16_acc32"] * 2


def test_complex_attention_is_flaxs_in_any_mode():
    operands = Q + 1j * K, K + 1j * V, V + 1j * Q
    expected = flax.linen.dot_product_attention(*operands)
    found = linen.dot_product_attention(*operands, precision="true_fp16")
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(("ours", "theirs"), [(linen, flax.linen), (nnx, flax.nnx)])
@pytest.mark.parametrize("key", [K[0], K[:1], K[..., :3], K[:, :4]], ids=lambda x: str(x.shape))
def test_bad_shapes_raise_flaxs_exception(ours, theirs, key):
    with pytest.raises((AssertionError, ValueError)) as expected:
        theirs.dot_product_attention(Q, key, V)
    with pytest.raises(expected.type) as found:
        ours.dot_product_attention(Q, key, V, precision="fp32")
    assert str(found.value) == str(expected.value)


def test_a_norm_is_ours_only_in_a_mode():
    for norm in linen.RMSNorm(use_scale=False).bind({}), nnx.LayerNorm(4, rngs=nnx.Rngs(0)):
        assert not explain(norm, Q).operations
        with use_precision("bf16"):
            assert [op.name for op in explain(norm, Q).operations] == ["norm"]


def test_each_projection_of_attention_is_a_dense_with_its_bias():
    layer = linen.MultiHeadAttention(2, precision="bf16")
    found = explain(layer.apply, jax.eval_shape(layer.init, KEY, Q[0]), Q[0]).operations
    assert [op.name for op in found] == ["dense"] * 3 + ["attention", "dense"]
    assert found[0].path == "MultiHeadAttention/query"


def test_lora_follows_the_mode():
    layer = nnx.LoRALinear(4, 3, lora_rank=2, precision="true_fp16", rngs=nnx.Rngs(0))
    assert [row.mode for row in explain(layer, Q)] == ["true_fp16"] * 3


@dataclasses.dataclass
class Functional:
    """A layer of either library as zeroed parameters and a function of them."""

    params: object
    apply: object

    @classmethod
    def of_linen(cls, layer):
        return cls(jax.eval_shape(layer.init, KEY, ROWS), layer.apply)

    @classmethod
    def of_nnx(cls, layer, *args, **options):
        graph, state = nnx.split(nnx.eval_shape(lambda: layer(*args, rngs=nnx.Rngs(0), **options)))
        return cls(state, lambda state, x: nnx.merge(graph, state)(x))


ROWS = np.zeros((128, 4, 2), np.float32)
BIASED = {
    "Dense": lambda **o: Functional.of_linen(linen.Dense(2, **o)),
    "DenseGeneral": lambda **o: Functional.of_linen(linen.DenseGeneral((2, 1), **o)),
    "Einsum": lambda **o: Functional.of_linen(linen.Einsum((2, 2), "bti,io->bto", **o)),
    "attention": lambda **o: Functional.of_linen(linen.MultiHeadAttention(1, **o)),
    "nnx.Linear": lambda **o: Functional.of_nnx(nnx.Linear, 2, 2, **o),
    "nnx.Einsum": lambda **o: Functional.of_nnx(nnx.Einsum, "bti,io->bto", (2, 2), (2,), **o),
    "nnx.attention": lambda **o: Functional.of_nnx(nnx.MultiHeadAttention, 1, 2, decode=False, **o),
}


@pytest.mark.parametrize("precision", [None, "true_fp16"])
@pytest.mark.parametrize(
    ("name", "devices"), [*((name, 1) for name in BIASED), ("Dense", 4), ("nnx.Einsum", 4)]
)
def test_a_bias_gradient_beyond_fp16s_range_is_exact(name, devices, precision):
    if (name, precision) == ("nnx.attention", None):
        precision = "fp16_acc32"  # Flax's own float16 attention does not run on a CPU.
    layer = BIASED[name](dtype=jnp.float16, precision=precision)
    apply = layer.apply
    if devices > 1:
        mesh = jax.make_mesh(
            (4,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")
        )
        apply = jax.shard_map(apply, mesh=mesh, in_specs=(P(), P("x")), out_specs=P("x"))
    params = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), layer.params)
    grads = jax.jit(jax.grad(lambda p: 256 * apply(p, ROWS).astype("float32").sum()))(params)
    assert max(g.max() for g in jax.tree.leaves(grads)) == 131_072
