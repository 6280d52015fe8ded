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
from tests.support.cards import RTX_4090, needs_nvrtc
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


@pytest.mark.parametrize(
    "build",
    [
        lambda: linen.Dense(64),
        lambda: linen.DenseGeneral((2, 32), axis=(2, 3)),
        lambda: linen.DenseGeneral(64, axis=(1, 3)),
        lambda: linen.Einsum((2, 64, 64), "bthd,hdo->bto"),
        lambda: linen.Einsum((3, 2, 64, 64), "btnd,cndh->cbth", use_bias=False),
    ],
)
@needs_nvrtc
def test_layers_of_any_layout_and_no_dtype_reach_the_kernels(build, pretend):
    pretend(RTX_4090)
    x = jax.ShapeDtypeStruct((64, 4, 2, 64), jnp.float32)
    with use_precision("true_fp16", dtype=jnp.float16):
        params = jax.eval_shape(build().init, KEY, x)
        assert [(op.name, op.fused) for op in explain(build().apply, params, x).operations] == [
            ("dense", True)
        ]
        traced = jax.make_jaxpr(build().apply)(params, x)
    assert "add" not in {eqn.primitive.name for eqn in traced.eqns}  # The kernel has the bias.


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


def test_a_norm_of_heads_that_an_explicit_mesh_splits_is_flaxs():
    x = np.random.default_rng(0).normal(size=(2, 3, 2, 4)).astype(np.float32)
    expected = flax.nnx.RMSNorm(4, rngs=nnx.Rngs(0))(x)
    explicit = (jax.sharding.AxisType.Explicit,) * 2
    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), explicit, devices=jax.devices("cpu"))):
        layer = nnx.RMSNorm(4, precision="bf16", rngs=nnx.Rngs(0))
        for spec in P("a", None, "b"), P(None, None, "b"), P("a", None, None, "b"), P("a"):
            found = jax.jit(layer)(jax.device_put(x, spec))
            np.testing.assert_allclose(found, expected, rtol=1e-5)
            assert found.sharding.is_equivalent_to(jax.device_put(x, spec).sharding, 4)


IDS = np.array([[0, 2]])
WITHOUT_DTYPE = {
    "Dense": lambda **o: linen.Dense(2, **o).init_with_output(KEY, Q),
    "Einsum": lambda **o: linen.Einsum((4, 2), "...i,io->...o", **o).init_with_output(KEY, Q),
    "Embed": lambda **o: linen.Embed(3, 4, **o).init_with_output(KEY, IDS),
    "LayerNorm": lambda **o: linen.LayerNorm(**o).init_with_output(KEY, Q),
    "Flax's norm": lambda **o: linen.RMSNorm(reduction_axes=1, **o).init_with_output(KEY, Q),
    "attention": lambda **o: linen.MultiHeadAttention(2, **o).init_with_output(KEY, Q),
    "Transformer": lambda **o: linen.Transformer(1, 2, 4, **o).init_with_output(KEY, Q[0]),
    **{
        f"nnx.{layer.__name__}": lambda layer=layer, args=args, x=x, **o: (
            (built := layer(*args, **o, rngs=nnx.Rngs(0)))(x),
            nnx.state(built),
        )
        for layer, args, x in [
            (nnx.Linear, (4, 2), Q),
            (nnx.LoRA, (4, 1, 2), Q),
            (nnx.Embed, (3, 4), IDS),
            (nnx.RMSNorm, (4,), Q),
            (nnx.MLP, (4, 4), Q),
        ]
    },
}


@pytest.mark.parametrize("run", WITHOUT_DTYPE.values(), ids=WITHOUT_DTYPE)
def test_use_precision_gives_its_dtype_to_layers_that_have_none(run):
    def dtypes(**options):
        out, params = jax.eval_shape(lambda: run(**options))
        assert {x.dtype.name for x in jax.tree.leaves(params)} == {"float32"}
        return out.dtype.name

    with use_precision("tf32", dtype=jnp.bfloat16):
        assert dtypes() == dtypes(precision="bf16") == "bfloat16"
        assert dtypes(dtype="float32") == dtypes(precision="fp32") == "float32"
        with use_precision("fp32"):
            assert dtypes() == "float32"


@pytest.mark.parametrize("dtype", [jnp.int32, "true_fp16"])
def test_use_precision_refuses_what_is_no_float_type(dtype):
    with pytest.raises(ValueError, match="dtype must be a float type"):
        use_precision("bf16", dtype=dtype)
