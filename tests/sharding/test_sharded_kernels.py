"""Fused operations run on each device's shard, under automatic and explicit meshes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import fp16gemm
from fp16gemm import linen
from fp16gemm.ops.attention import AddedMask
from fp16gemm.ops.mlp import mlp
from tests.sharding.test_sharded_products import collectives, make_mesh, put
from tests.support import reference_blocks as reference
from tests.support.fake_kernels import fake_kernels  # noqa: F401
from tests.support.oracle import assert_close, normal
from tests.support.stock_models import filled

pytestmark = pytest.mark.usefixtures("on_cpu")

BATCH, LENGTH, WIDTH = 8, 12, 16
X = normal(0, BATCH, LENGTH, WIDTH)


def with_gradients(function, count):
    return jax.jit(jax.value_and_grad(lambda *args: jnp.sin(function(*args)).sum(), range(count)))


def run_sharded(function, mesh, args, specs):
    """The results, and the types of what the program gathers or exchanges."""
    with jax.set_mesh(mesh):
        args = put(mesh, args, specs)
        compiled = function.lower(*args).compile()
        moved = collectives(compiled, "all-gather") + collectives(compiled, "all-to-all")
        return jax.device_get(compiled(*args)), moved


@pytest.mark.parametrize(
    ("kind", "fsdp", "options"),
    [
        ("auto", False, {"unroll": True, "dropout_rate": 0.2, "attention_dropout_rate": 0.2}),
        ("explicit", False, {"dropout_rate": 0.2, "attention_dropout_rate": 0.2}),
        ("auto", True, {"norm_first": True, "gated": True, "rope_theta": 10.0}),
        ("explicit", True, {"norm_first": True, "gated": True, "rope_theta": 10.0, "unroll": True}),
    ],
)
@pytest.mark.thorough
def test_a_data_parallel_transformer_gives_one_devices_gradients(kind, fsdp, options, fake_kernels):
    layer, key = linen.Transformer(2, 2, 32, precision="fp32", **options), jax.random.key(0)
    weights, tree = jax.tree.flatten(filled(jax.eval_shape(layer.init, key, X)))
    args = [*weights, X, np.int32(normal(1, BATCH, LENGTH) > 0)]

    def apply(*args):
        variables, rngs = tree.unflatten(args[:-2]), {"dropout": key}
        return layer.apply(variables, *args[-2:], deterministic=False, rngs=rngs)

    step = with_gradients(apply, len(args) - 1)
    expected = step(*args)
    fake_kernels.clear()
    specs = [P(None, None, "data") if fsdp and w.ndim == 3 else P() for w in weights]
    found, moved = run_sharded(step, make_mesh(kind, (4, 1)), args, [*specs, *[P("data")] * 2])
    assert_close(found, expected, 1e-4)
    assert len({(name, stage) for name, stage, _ in fake_kernels}) == 2 * (
        4 + ("rope_theta" in options)
    )
    assert {shape[0] for *_, shape in fake_kernels} == {BATCH // 4, BATCH * LENGTH // 4}
    gathered_activations = [
        name for name in moved if f"[{BATCH}," in name or f"[{BATCH * LENGTH}," in name
    ]
    assert not gathered_activations and (fsdp or not any("f32" in name for name in moved))


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("key_heads", [1, 2])
@pytest.mark.sampled(1)
def test_attention_is_split_by_batch_and_heads(kind, key_heads, fake_kernels):
    args = [normal(i, 4, 5, heads, 8) for i, heads in enumerate([4, key_heads, key_heads])]
    args.append(normal(3, 1, 4, 5, 5))
    keys = P("data", None, "model" if key_heads > 1 else None)
    specs = P("data", None, "model"), keys, keys, P(None, "model")
    ours = functools.partial(fp16gemm.dot_product_attention, precision="fp32")
    found, moved = run_sharded(with_gradients(ours, 4), make_mesh(kind), args, specs)
    assert_close(found, with_gradients(jax.nn.dot_product_attention, 4)(*args), 1e-5)
    assert {shape for *_, shape in fake_kernels} == {(2, 5, 2, 8)} and not moved


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_an_added_mask_and_the_residual_are_split_too(kind, fake_kernels):
    def attend(function, x, added):
        out, residual = function(x, added)
        return out * jnp.tanh(residual[..., None])

    def ours(x, added):
        options = {"mask": AddedMask(added), "precision": "fp32", "return_residual": True}
        return fp16gemm.dot_product_attention(x, x, x, **options)

    def theirs(x, added):
        return jax.nn.dot_product_attention(x, x, x, added, return_residual=True)

    args = normal(0, 4, 5, 4, 8), np.float32(-1e9) * (normal(1, 4, 1, 5, 5) > -0.8)
    steps = [with_gradients(functools.partial(attend, own), 1) for own in (ours, theirs)]
    found, moved = run_sharded(
        steps[0], make_mesh(kind), args, (P("data", None, "model"), P("data"))
    )
    assert_close(found, steps[1](*args), 1e-5)
    assert {shape for *_, shape in fake_kernels} == {(2, 5, 2, 8)} and not moved


def test_tensor_parallel_layers_gather_nothing_and_add_each_bias_once(fake_kernels):
    def ours(x, w1, b1, w2, b2):
        hidden = jnp.tanh(fp16gemm.dense(x, w1, b1, precision="fp32"))
        return mlp(fp16gemm.dense(hidden, w2, b2, precision="fp32"), w1, b1, w2, precision="fp32")

    def theirs(x, w1, b1, w2, b2):
        x = jnp.tanh(x @ w1 + b1) @ w2 + b2
        return reference.mlp({"kernel": w1, "bias": b1}, {"kernel": w2}, x)

    args = X, normal(1, WIDTH, 24) / 4, normal(2, 24), normal(3, 24, WIDTH) / 4, normal(4, WIDTH)
    specs = P("data"), P(None, "model"), P("model"), P("model"), P()
    found, moved = run_sharded(with_gradients(ours, 5), make_mesh("auto"), args, specs)
    assert_close(found, with_gradients(theirs, 5)(*args), 1e-4)
    assert {shape for *_, shape in fake_kernels} == {(48, WIDTH), (48, 12)} and not moved


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_gradients_are_summed_across_devices_in_fp32(kind, fake_kernels):
    def total(kernel, bias, x):
        return 4096 * jnp.float32(fp16gemm.dense(x, kernel, bias, precision="true_fp16")).sum()

    args, mesh = (np.zeros((2, 2), "f"), np.zeros(2, "f"), np.zeros((32, 2), "e")), make_mesh(kind)
    with jax.set_mesh(mesh):
        args = put(mesh, args, (P(), P(), P(("data", "model"))))
        compiled = jax.jit(jax.grad(total, (0, 1))).lower(*args).compile()
        assert compiled(*args)[1].tolist() == [131_072] * 2
    assert {name[:3] for name in collectives(compiled, "all-reduce")} == {"f32"}


@pytest.mark.parametrize("spec", [P("data"), P(None, "data"), P("data", "model")])
def test_vmap_under_an_explicit_mesh_whichever_axis_is_split(spec, fake_kernels):
    def total(x, shared):  # The norm's second result has a cotangent that vmap does not map.
        return jnp.sin(fp16gemm.add_norm(x, shared, None, None)[0]).sum()

    grads, mesh = jax.jit(jax.vmap(jax.grad(total), (0, None))), make_mesh("explicit")
    with jax.set_mesh(mesh):
        found = grads(*put(mesh, (X[:2], X[2]), (spec, P(*spec.partitions[1:]))))
    assert bool(fake_kernels) == (spec[0] is not None)
    assert_close(found, grads(X[:2], X[2]), 1e-4)


@pytest.mark.parametrize("split", ["params", "x"])
def test_a_looped_stack_takes_inputs_that_shard_map_does_not_split(split):
    layer = linen.Transformer(2, 2, 8, causal=True, decode=True, unroll=False, precision="bf16")
    params = jax.eval_shape(layer.init, jax.random.key(0), X)["params"]

    def decode(params, x):  # The cache is made on each device, so it starts as the same on all.
        cache = layer.init(jax.random.key(0), x)["cache"]
        return layer.apply({"params": params, "cache": cache}, x, mutable="cache")[0]

    specs = (P("data"), P()) if split == "params" else (P(), P("data"))
    local = jax.shard_map(decode, mesh=make_mesh("auto"), in_specs=specs, out_specs=P("data"))
    if split == "params":  # Each device has a model of its own.
        params = jax.tree.map(lambda w: w.update(shape=(4, *w.shape[1:])), params)
    assert jax.eval_shape(local, params, X).shape[1:] == X.shape[1:]


def test_an_fp8_mlp_with_adapters_takes_a_bias_that_fsdp_splits():
    layer, mesh = linen.MLP(8, lora_rank=2, precision="fp8"), make_mesh("explicit")
    variables = filled(jax.eval_shape(layer.init, jax.random.key(0), X))
    up = variables["params"]["up"]
    with jax.set_mesh(mesh):
        up["bias"], x = put(mesh, (up["bias"], X), (P("data"), P("data")))
        assert jax.eval_shape(layer.apply, variables, x).sharding.spec == P("data", None, None)
