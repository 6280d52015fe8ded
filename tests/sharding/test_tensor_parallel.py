"""Blocks whose heads and hidden layer are split over a mesh axis."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

from fp16gemm import linear_cross_entropy, linen, nnx, partition_specs
from fp16gemm.layers import parallel
from tests.sharding.test_sharded_products import KINDS, collectives, make_mesh
from tests.support.cards import RTX_4090, absent_gpus, needs_nvrtc
from tests.support.fake_kernels import fake_kernels  # noqa: F401
from tests.support.oracle import assert_close, normal
from tests.support.stock_models import filled

pytestmark = pytest.mark.usefixtures("on_cpu")

KEY, X = jax.random.key(0), normal(0, 4, 6, 16)
QWEN = {"norm": "rms", "norm_first": True, "use_bias": False, "gated": True, "causal": True}
QWEN |= {"num_kv_heads": 4, "qk_norm": True, "rope_theta": 100.0}
DROPOUT = {"dropout_rate": 0.2, "attention_dropout_rate": 0.2}


def placed(mesh, tree, specs):
    return jax.tree.map(
        lambda x, spec: jax.device_put(x, jax.NamedSharding(mesh, spec)), tree, specs
    )


def gradients(layer):
    def loss(params, x):
        out = layer.apply(params, x, deterministic=False, rngs={"dropout": KEY})
        return jnp.sin(jnp.float32(out)).sum()

    return jax.jit(jax.value_and_grad(loss, (0, 1)))


@pytest.mark.parametrize(
    ("kind", "shape", "fsdp", "options", "fused"),
    [
        ("auto", (2, 2), None, QWEN, True),
        ("explicit", (2, 2), "data", QWEN | {"lora_rank": 2, "use_bias": True}, True),
        ("auto", (2, 2), "data", DROPOUT | {"lora_rank": 2, "unroll": True}, True),
        ("explicit", (2, 2), None, DROPOUT | {"tensor_axis": None, "remat": True}, False),
        ("auto", (1, 4), None, QWEN | {"window": [(2, 0), None], "use_bias": True}, False),
    ],
)
@pytest.mark.sampled(1)
def test_a_split_stack_gives_one_devices_gradients(kind, shape, fsdp, options, fused, request):
    calls = request.getfixturevalue("fake_kernels") if fused else set()
    options = {"tensor_axis": "model", "head_dim": 4, "precision": "fp32"} | options
    layer = linen.Transformer(2, 8, 24, **options)
    params, mesh = filled(jax.eval_shape(layer.init, KEY, X)), make_mesh(kind, shape)
    expected = gradients(layer)(params, X)
    calls.clear()
    specs = partition_specs(params, tensor_axis="model", fsdp_axis=fsdp), P("data")
    with jax.set_mesh(mesh):
        args = placed(mesh, (params, X), specs)
        compiled = gradients(layer).lower(*args).compile()
        assert_close(compiled(*args), expected, 1e-4)
    assert fsdp or not any("f32" in name for name in collectives(compiled, "all-gather"))
    if fused:
        assert {own for name, _, own in calls if name == "attention"} == {(2, 6, 4, 4)}


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.thorough
def test_a_split_stack_decodes(kind):
    layer = linen.Transformer(1, 8, 24, **QWEN, tensor_axis="model", precision="fp32")
    params, mesh = filled(jax.eval_shape(layer.init, KEY, X)), make_mesh(kind)
    expected, decoder = jax.jit(layer.apply)(params, X), layer.clone(decode=True)
    step = jax.jit(lambda variables, x: decoder.apply(variables, x, mutable="cache"))
    with jax.set_mesh(mesh):
        cache = jax.jit(lambda: {"cache": decoder.init(KEY, X)["cache"]})()
        params = placed(mesh, params, partition_specs(params, tensor_axis="model"))
        for start in 0, 3:
            y, cache = step(params | cache, jax.device_put(X[:, start : start + 3], P("data")))
            assert_close(y, np.asarray(expected)[:, start : start + 3], 1e-4)


@pytest.mark.parametrize("kind", ["explicit", "auto"])
@pytest.mark.thorough
def test_a_tied_language_model_gathers_no_weight(kind, fake_kernels):
    words, ids = linen.Embed(40, 16), np.arange(28).reshape(4, 7)
    block = linen.TransformerBlock(4, 24, gated=True, tensor_axis="model", precision="fp32")

    @jax.jit
    @jax.value_and_grad
    def step(params, ids):
        x = block.apply(params[0], words.apply({"params": {"embedding": params[1]}}, ids[:, :-1]))
        return linear_cross_entropy(x, params[1].T, ids[:, 1:], precision="fp32").mean()

    params, mesh = (filled(jax.eval_shape(block.init, KEY, X)), normal(1, 40, 16)), make_mesh(kind)
    expected = step(params, ids)
    specs = (partition_specs(params[0], tensor_axis="model"), P("model")), P("data")
    with jax.set_mesh(mesh):
        args = placed(mesh, (params, ids), specs)
        compiled = step.lower(*args).compile()
        assert_close(compiled(*args), expected, 1e-4)
    assert not [own for own in collectives(compiled, "all-gather") if re.search(r"\b40\b", own)]


@pytest.mark.parametrize("devices", [2, 3, 8])
@pytest.mark.parametrize("shares", [(1, 1), (1, 1, 1), (7, 1, 1)])
def test_swaps_bring_each_device_its_pieces(devices, shares):
    count = sum(shares)
    parts = np.split(np.arange(devices * count), devices * np.cumsum(shares)[:-1])
    needed = np.hstack([part.reshape(devices, -1) for part in parts])
    rounds, sent, arrival = parallel._plan_swaps(needed)
    got = {(r, i): s * count + sent[s, i] for i, pairs in enumerate(rounds) for s, r in pairs}
    assert [[got[d, i] for i in arrival[d]] for d in range(devices)] == needed.tolist()
    assert all(len({s for s, _ in pairs}) == len(pairs) for pairs in rounds)


def test_partition_specs_follow_names_through_nnx_and_optimizers():
    model = nnx.eval_shape(lambda: nnx.Transformer(16, 2, 4, 24, lora_rank=2, rngs=nnx.Rngs(0)))
    state = jax.eval_shape(optax.adam(0.1).init, nnx.state(model))
    specs = partition_specs(state, tensor_axis="t", fsdp_axis="f")[0]
    found = nnx.to_pure_dict(specs.mu)
    assert specs.count == found["mlp_norm"]["scale"] == found["mlp_down"]["bias"] == P()
    assert found["mlp_down"]["kernel"] == P(None, "t", "f")
    assert found["qkv"] == {
        **{"kernel": P(None, "f", "t"), "bias": P(None, "t")},
        **{"lora_a": P(None, "f", None), "lora_b": P(None, None, "t")},
    }


@pytest.mark.parametrize("layers", [(), (3,)])
@pytest.mark.parametrize("kind", ["explicit", "auto"])
@pytest.mark.sampled(1)
def test_partition_specs_fit_adafactor(kind, layers):
    params = {"qkv": {"kernel": normal(0, *layers, 8, 24), "bias": normal(1, *layers, 24)}}
    optimizer = optax.adafactor(0.1, min_dim_size_to_factor=8, momentum=0.9)
    args, mesh = (params, jax.jit(optimizer.init)(params), params), make_mesh(kind)
    specs = partition_specs(args, tensor_axis="model", fsdp_axis="data")
    assert specs[1][0].v_row["qkv"] == specs[1][0].v_col["qkv"] == {"kernel": P(), "bias": P()}
    assert specs[1][0].v["qkv"] == specs[0]["qkv"] | {"kernel": P()}
    expected = jax.jit(optimizer.update)(*args)
    with jax.set_mesh(mesh):
        assert_close(jax.jit(optimizer.update)(*placed(mesh, args, specs)), expected, 1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_kv_heads": 2}, "num_kv_heads=2 cannot be split over the 4 devices of tensor_axis"),
        ({"mlp_features": 6}, "mlp_features=6 cannot be split"),
        ({"tensor_axis": "tp"}, r"tensor_axis='tp' must be an axis of the mesh.*'model'"),
    ],
)
def test_a_mesh_that_does_not_fit_is_named(options, message):
    layer = linen.TransformerBlock(
        **{"num_heads": 4, "mlp_features": 8, "tensor_axis": "model"} | options
    )
    with jax.set_mesh(make_mesh("auto", (1, 4))), pytest.raises(ValueError, match=message):
        jax.eval_shape(layer.init, KEY, X)


@needs_nvrtc
@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.thorough
def test_four_gpus_keep_the_kernels_and_sum_twice_for_each_block_and_pass(kind, pretend):
    mesh = jax.sharding.Mesh(np.reshape(absent_gpus(4), (2, 2)), ("data", "model"), KINDS[kind])
    pretend(RTX_4090)
    options = QWEN | {"head_dim": 64, "tensor_axis": "model", "unroll": True}
    layer = linen.Transformer(2, 8, 384, **options, precision="true_fp16")
    x = jax.ShapeDtypeStruct((4, 200, 128), jnp.float16)
    args = jax.eval_shape(layer.init, KEY, x), x
    args = jax.tree.map(
        lambda x, spec: x.update(sharding=jax.NamedSharding(mesh, spec)),
        args,
        (partition_specs(args[0], tensor_axis="model"), P("data")),
    )
    compiled = gradients(layer).lower(*args).compile()
    kernels = {"gemm", "attention", "rope", "rope_norm_grad", "norm", "norm_grad"}
    assert set(re.findall(r"fp16gemm_mma_([a-z_]+)", compiled.as_text())) >= kernels
    assert not collectives(compiled, "all-gather") and not collectives(compiled, "all-to-all")
    sums = re.findall(r"= \(*(\w+\[[\d,]*\]).* all-reduce(?:-start)?\(", compiled.as_text())
    assert sum("00," in own for own in sums) == 2 * 2 * 2  # Those that have a length of 200.
