"""Operations are found inside every transform, on every card, and in the types that are asked."""

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import fp16gemm
from fp16gemm import explain, use_card, with_precision
from tests.support import stock_models
from tests.support.cards import H100, absent_gpus, needs_hopper_jax
from tests.support.oracle import assert_close
from tests.support.spellings import Writer, assert_keeps_its_meaning, found, value_and_grads
from tests.support.swamping import ALONG_ROWS, EXACT, ONES, SWAMPED, three_sums

pytestmark = pytest.mark.usefixtures("on_cpu")

BLOCK = {"norm": 1, "dense": 2, "attention": 1, "mlp": 1}


def weights(width=8, *layers):
    w = Writer(0)
    sides = {"qk": (1, 1), "v": (1, 1), "up": (1, 2), "down": (2, 1)}
    return {k: w.normal(*layers, a * width, b * width) / width**0.5 for k, (a, b) in sides.items()}


def block(params, x, note=lambda name, x: x, heads=2):
    """Of (..., length, width). `note` is called between the steps of each operation."""
    centred = note("centred", x - x.mean(-1, keepdims=True))
    h = centred * lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + 1e-5)
    q, v = ((h @ params[name]).reshape(*x.shape[:-1], heads, -1) for name in ("qk", "v"))
    scores = note("scores", jnp.einsum("...thd,...shd->...hts", note("query", q), q))
    x = x + jnp.einsum("...hts,...shd->...thd", jax.nn.softmax(scores), v).reshape(x.shape)
    return x + note("hidden", jax.nn.gelu(x @ params["up"])) @ params["down"]


def mesh_of(kind):
    return jax.make_mesh((2, 2), ("data", "model"), (kind,) * 2, devices=jax.devices("cpu"))


def in_shard_map(params, x):
    mesh = mesh_of(AxisType.Auto)
    return jax.shard_map(block, mesh=mesh, in_specs=(P(), P("data")), out_specs=P("data"))(
        params, x
    )


def in_scan(params, x):
    return lax.scan(lambda x, _: (jax.checkpoint(block)(params, x), None), x, length=3)[0]


@pytest.mark.parametrize("precision", ["fp32", "fp8"])
def test_a_whole_step_inside_pmap(precision):
    """An MLP in fp8 and the loss both ask how large a device's share is."""

    def loss(params, x, labels):
        logits = jax.nn.gelu(x @ params["up"]) @ params["down"] @ params["words"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    w, cpus = Writer(0), jax.devices("cpu")
    params = {name: w.normal(128, 128) / 16 for name in ("up", "down", "words")}
    args = params, w.normal(len(cpus), 128, 128), np.tile(np.arange(128), (len(cpus), 1))
    ours = with_precision(loss, precision, dtype=jnp.bfloat16 if precision == "fp8" else None)
    got = jax.pmap(jax.grad(ours), in_axes=(None, 0, 0), devices=cpus)(*args)
    expected = jax.vmap(jax.grad(loss), (None, 0, 0))(*args)
    assert_close(got, expected, 0.1 if precision == "fp8" else 1e-5)


TRANSFORMS = {
    "scan of remat": (in_scan, 3),
    "vmap": (jax.vmap(block, (None, 0)), 1),
    "shard_map": (in_shard_map, 1),
    "jit": (
        jax.jit(lambda params, x: block(params, x, jax.jit(lambda _, x: x, static_argnums=0))),
        1,
    ),
    "cond": (lambda params, x: lax.cond(x[0, 0, 0] < 9, block, lambda _, x: x, params, x), 1),
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.sampled(3)
def test_operations_are_found_inside(name):
    (function, repeats), args = TRANSFORMS[name], (weights(), Writer(1).normal(4, 6, 8))
    assert found(function, *args) == ({name: repeats * n for name, n in BLOCK.items()}, [])
    assert_keeps_its_meaning(function, *args)
    assert ("scan[" in str(jax.make_jaxpr(with_precision(function, "fp32"))(*args))) == (
        repeats > 1
    )


def test_equinox_under_vmap():
    def build(key):
        return (
            equinox.nn.LayerNorm(8),
            equinox.nn.MultiheadAttention(2, 8, key=key),
            equinox.nn.MLP(8, 8, 16, 1, jax.nn.gelu, key=key),
        )

    arrays, rest = equinox.partition(equinox.filter_jit(build)(jax.random.key(0)), equinox.is_array)

    def function(params, x):
        norm, attention, mlp = equinox.combine(params, rest)

        def one_row(x):
            h = jax.vmap(norm)(x)
            return jax.vmap(mlp)(x + attention(h, h, h, mask=np.tri(6, dtype=bool)))

        return jax.vmap(one_row)(x)

    x = Writer(0).normal(3, 6, 8)
    assert found(function, arrays, x) == ({"norm": 1, "dense": 4, "attention": 1, "mlp": 1}, [])
    assert_keeps_its_meaning(function, arrays, x)


@pytest.mark.parametrize("library", ["linen", "nnx"])
def test_stock_flax(library):
    if library == "linen":
        args = stock_models.linen_loss, stock_models.linen_variables(), jax.random.key(0)
    else:
        args = stock_models.nnx_loss, stock_models.nnx_transformer()
    operations, _ = found(*args)
    assert operations["attention"] == stock_models.LAYERS
    assert found(*args, fuse=False) == ({}, [])


def test_constraints_and_names_neither_stop_a_match_nor_get_lost():
    mesh = mesh_of(AxisType.Auto)
    specs = {
        "centred": P("data"),
        "query": P("data", None, "model"),
        "scores": P("data", "model"),
        "hidden": P("data", None, "model"),
    }

    def note(name, x):
        return checkpoint_name(
            lax.with_sharding_constraint(x, NamedSharding(mesh, specs[name])), name
        )

    def function(params, x):
        return block(params, x, note)

    args = weights(), Writer(1).normal(4, 6, 8)
    assert found(function, *args) == (BLOCK, [])
    assert_keeps_its_meaning(function, *args)
    eqns = jax.make_jaxpr(with_precision(function, "fp32"))(*args).eqns
    assert {eqn.params["name"] for eqn in eqns if eqn.primitive.name == "name"} == set(specs)
    constrained = {
        (eqn.invars[0].aval.shape, eqn.params["sharding"].spec)
        for eqn in eqns
        if eqn.primitive.name == "sharding_constraint"
    }
    free = P.UNCONSTRAINED  # The hidden layer's split passes to both weights.
    assert {((8, 16), P(free, "model")), ((16, 8), P("model", free))} <= constrained


@pytest.mark.parametrize("spec", [P("data"), P("data", "model")], ids=["batch", "length"])
@pytest.mark.sampled(1)
def test_under_an_explicit_mesh(spec):
    def function(params, x):
        x = jax.nn.standardize(x)
        return jax.nn.gelu(x @ params["up"]) @ params["down"]

    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        args = jax.device_put(weights(), P()), jax.device_put(Writer(1).normal(4, 6, 8), spec)
        operations, misses = found(function, *args)
        if spec == P("data") or not misses:  # Only a newer JAX can merge two axes that are split.
            assert (operations, misses) == ({"norm": 1, "mlp": 1}, [])
        assert all("the mesh splits" in why for _, why in misses)
        plain, wrapped = (
            jax.jit(jax.value_and_grad(lambda *args, f=f: jnp.sin(f(*args)).sum()))(*args)
            for f in (function, with_precision(function, "fp32"))
        )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), wrapped, plain)


@pytest.mark.parametrize("fuse", [True, False])
def test_a_gradient_outside_of_jit_with_the_length_split(fuse):
    def function(x):
        return jnp.maximum(jnp.clip(x, -1, 1), 0).sum()

    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        x = jax.device_put(Writer(1).normal(2, 2, 2), P(None, "model"))
        wrapped = with_precision(function, "fp32", fuse=fuse)
        np.testing.assert_array_equal(jax.grad(wrapped)(x), jax.grad(function)(x))


def test_an_operation_that_the_mesh_stops_halfway_is_listed_only_as_a_miss():
    def function(w, x, labels):
        return optax.softmax_cross_entropy_with_integer_labels(x @ w, labels)

    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        rows = Writer(1).normal(4, 6, 8), np.zeros((4, 6), np.int32)
        args = jax.device_put(weights()["v"], P()), *jax.device_put(rows, P("data", "model"))
        operations, misses = found(function, *args)
    assert len(operations) + len(misses) == 1


def automatic(function):
    return jax.sharding.auto_axes(function, out_sharding=P(None, "model"))


PARTLY_AUTOMATIC = {
    "layer": lambda w, x: automatic(jnp.matmul)(x, w),
    "product": lambda w, x: automatic(jnp.matmul)(x, w) + w[0],
    "bias": lambda w, x: automatic(jnp.add)(x @ w, w[0]),
    "second layer": lambda w, x: automatic(jnp.matmul)(jax.nn.relu(x @ w), w),
}


@pytest.mark.parametrize("name", PARTLY_AUTOMATIC)
def test_a_part_of_the_code_may_leave_a_split_length_to_xla(name):
    function = PARTLY_AUTOMATIC[name]
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        x = jax.device_put(Writer(1).normal(1, 2, 4), P(None, "model"))
        args = jax.device_put(Writer(0).normal(4, 4), P()), x
        wrapped = with_precision(function, "fp16_acc32", dtype=jnp.float16)
        got, expected = (jax.jit(f)(*args) for f in (wrapped, function))
    assert jax.typeof(got) == jax.typeof(expected)
    np.testing.assert_allclose(got, expected, atol=1e-2)


def test_code_that_is_already_differentiated_gets_the_mode_and_is_told_so():
    gradient = with_precision(jax.grad(lambda *args: block(*args).sum()), "bf16")
    with pytest.warns(UserWarning, match="wrap the loss and then take its gradient"):
        explanation = explain(gradient, weights(), np.ones((2, 6, 8), np.float32))
    assert {row.mode for row in explanation} == {"bf16"} and not explanation.operations
    assert all("differentiated" in miss.why for miss in explanation.misses)


def language_model(params, ids):
    x = block(params, params["table"][ids], heads=1)
    logits = (x @ params["table"].T).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, ids).mean()


@needs_hopper_jax
@pytest.mark.parametrize("written_in", [jnp.float32, jnp.bfloat16])
def test_with_a_dtype_every_operation_reaches_a_kernel_on_a_card_that_is_not_here(written_in):
    def loss(params, ids):
        return language_model(jax.tree.map(lambda x: x.astype(written_in), params), ids)

    args = weights(64) | {"table": Writer(0).normal(256, 64)}, np.zeros((2, 64), np.int32)
    with use_card("h100"):
        fast = explain(jax.grad(with_precision(loss, "true_fp16", dtype=jnp.float16)), *args)
        slow = explain(with_precision(loss, "true_fp16"), *args)
    assert all(op.fused for op in fast.operations) and not fast.misses
    assert {row.backend for row in fast} == {"hopper"}
    assert fast.fused_share == 1 and slow.fused_share < 0.5
    assert any("dtype" in op.why for op in slow.operations)
    with use_card("RTX 4090"):
        assert "hopper" not in explain(with_precision(loss, "true_fp16"), *args).backend
    with pytest.raises(ValueError, match="unknown card 'h10'"):
        use_card("h10")


@needs_hopper_jax
@pytest.mark.thorough
def test_a_weight_that_is_stored_transposed_is_updated_in_place(pretend):
    optimizer, on_gpu = optax.adam(0.1), jax.sharding.make_single_device_sharding(absent_gpus()[0])
    loss = with_precision(lambda w, x: jnp.sin(x @ w.T).sum(), "bf16", dtype=jnp.bfloat16)

    def step(state, x):
        updates, moments = optimizer.update(jax.grad(loss)(state[0], x), state[1])
        return state[0] + updates, moments

    pretend(H100)
    w, x = np.zeros((1024, 512), np.float32), np.zeros((256, 512), np.float32)
    args = (w, optimizer.init(w)), x
    args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=on_gpu), args)
    text = jax.jit(step, donate_argnums=0).lower(*args).compile().as_text()
    assert "fp16gemm_gemm" in text and "f32[512,1024]" not in text


def test_dtype_narrows_what_products_pass_on_and_nothing_else():
    def function(params, x):
        out = x @ params  # 4100.25 in each place. In fp16 that is 4100, and its square is inf.
        return out, jnp.square(out).mean()

    params, x = np.full((4, 2), 1025, np.float32), np.float32([[1, 1, 1, 1 + 2**-10]])
    narrow, wide = (with_precision(function, "fp16_acc32", dtype=own) for own in ("float16", None))
    assert [own.dtype for own in narrow(params, x)] == [np.float32] * 2
    assert narrow(params, x)[0].tolist() == [[4100.0] * 2] and narrow(params, x)[1] == 4100**2
    assert wide(params, x)[0][0, 0] == np.float32(4101 + 2**-10)
    assert jax.grad(lambda params: narrow(params, x)[0].sum())(params).dtype == np.float32


def test_a_layer_with_a_rule_for_bf16_keeps_its_range_and_its_kernels_among_float16():
    def function(params, x):
        with jax.named_scope("wide"):
            return jax.nn.relu(x @ params) @ params

    mixed = with_precision(function, {"wide": "bf16", "*": "true_fp16"}, dtype=jnp.float16)
    args = np.full((64, 64), 8, np.float32), np.ones((128, 64), np.float32)
    assert (jax.jit(mixed)(*args) == 2.0**18).all()
    with use_card("h100"):
        assert explain(mixed, *args).fused_share == 1


def test_an_fp32_model_in_16_bits_stays_close():
    args = weights(), Writer(1).normal(4, 6, 8)
    expected = value_and_grads(block, *args)
    got = value_and_grads(with_precision(block, "fp16_acc32", dtype=jnp.float16), *args)
    errors = jax.tree.map(lambda a, b: np.linalg.norm(a - b) / np.linalg.norm(b), got, expected)
    assert all(1e-5 < error < 5e-3 for error in jax.tree.leaves(errors))


def first_of_an_mlp(x, w):
    return jax.nn.relu(x @ w) @ jnp.eye(len(w))


def second_of_an_mlp(x, w):
    return jax.nn.relu(x @ jnp.eye(len(w))) @ w


@pytest.mark.parametrize("function", [jnp.matmul, first_of_an_mlp, second_of_an_mlp])
@pytest.mark.parametrize("mode, expected", [("true_fp16", SWAMPED), ("fp16_acc32", 2052)])
def test_each_found_gemm_sums_in_the_modes_accumulator(function, mode, expected):
    def layer(x, w):
        return function(x, w)

    assert three_sums(with_precision(layer, mode, dtype=jnp.float16)) == (expected,) * 3


def test_the_products_of_a_found_attention_and_loss_do_too():
    def attention(q, k):  # The first key's score is the sum, and the second's is 2048.
        keys = jnp.stack([k[0], jnp.eye(128)[0]])
        return (jax.nn.softmax(q[:2] @ keys.T) @ jnp.eye(2))[0, 0]

    def loss(x, w):
        logits = x[:2] @ jnp.stack([w[0], jnp.eye(128)[0]], axis=1)
        return jnp.exp(-optax.softmax_cross_entropy_with_integer_labels(logits, np.zeros(2, int)))[
            0
        ]

    for function, name in (attention, "attention"), (loss, "cross entropy"):
        assert found(function, ALONG_ROWS, ONES)[0] == {name: 1}
        assert with_precision(function, "true_fp16")(ALONG_ROWS, ONES) == pytest.approx(0.5, 1e-3)
        assert with_precision(function, "fp16_acc32")(ALONG_ROWS, ONES) > 0.97
    assert EXACT > SWAMPED + 3.9


def test_our_own_layers_are_not_found_again():
    def layer(x):
        return fp16gemm.dot_product_attention(x, x, x, precision="bf16")

    assert found(layer, np.ones((1, 4, 2, 8), np.float32)) == ({"attention": 1}, [])


def test_a_softmax_with_jaxs_own_rule_is_found_and_keeps_the_rule_if_it_is_not():
    args = weights(), Writer(0).normal(2, 4, 8)
    with jax.softmax_custom_jvp(True):
        assert found(block, *args)[0]["attention"] == 1
        alone = with_precision(lambda w, x: jax.nn.softmax(x @ w), "fp32")
        args = jnp.ones((8, 8)), args[1]
        assert "custom_jvp_call" in str(jax.make_jaxpr(alone)(*args))
        assert [miss.name for miss in explain(alone, *args).misses] == ["softmax"]


def test_it_runs_under_jaxs_checks_for_leaks_and_promotions():
    def loss(model, x):
        return optax.softmax_cross_entropy_with_integer_labels(model(x), np.arange(3)).sum()

    step = nnx.grad(with_precision(loss, "fp32"))
    model, x = nnx.Linear(4, 5, rngs=nnx.Rngs(0)), Writer(0).normal(3, 4)
    with jax.checking_leaks(), jax.numpy_dtype_promotion("strict"):
        assert nnx.eval_shape(step, model, x)["kernel"].shape == (4, 5)


def test_operands_of_several_types_pass_jaxs_check_for_promotions():
    def function(x, bias):
        x = x.astype(jnp.bfloat16)
        scores = (x @ x.T).astype(jnp.float32) + bias.astype(jnp.float32) + jnp.eye(4)
        return jax.nn.softmax(scores).astype(x.dtype) @ x

    args = Writer(0).normal(4, 8), Writer(1).normal(4, 4).astype(jnp.bfloat16)
    with jax.numpy_dtype_promotion("strict"):
        got, expected = (jax.jit(f)(*args) for f in (with_precision(function, "bf16"), function))
    np.testing.assert_allclose(np.float32(got), np.float32(expected), atol=0.05)
