"""Dense layers, MLPs, RoPE and look-ups, each in random spellings and with a step changed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from fp16gemm import explain, with_precision
from tests.support.spellings import Writer, assert_keeps_its_meaning, found, placed

SIZES = {"b": 2, "t": 4, "i": 4, "j": 2, "o": 4, "p": 3}


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.sampled(3)
def test_any_einsum_that_is_a_dense_layer(seed):
    w = Writer(seed)
    depth, features = w.pick("i", "ij"), w.pick("o", "op")
    x_is, w_is, out_is = map(w.shuffled, ("bt" + depth, depth + features, "bt" + features))
    bias_is = w.pick(features, "o", "t", "bo")  # The last two are no layer's bias.
    params = {"w": w.array(w_is, SIZES), "bias": w.array(bias_is, SIZES)}

    def layer(params, x):
        product = jnp.einsum(f"{w_is},{x_is}->{out_is}", params["w"], x)
        return placed(params["bias"], bias_is, out_is) + product

    x = w.array(x_is, SIZES)
    assert found(layer, params, x) == ({"dense": 1}, [])
    assert_keeps_its_meaning(layer, params, x)


ACTIVATIONS = [
    jax.nn.gelu,
    jax.nn.relu,
    jax.nn.silu,
    lambda x: jax.nn.gelu(x, approximate=False),
    lambda x: x * (1 + lax.erf(x / jnp.sqrt(2.0))) / 2,
    lambda x: x * jax.nn.sigmoid(1.5957691216 * x * (1 + 0.044715 * x * x)),
    lambda x: x / (1 + jnp.exp(-x)),
    lambda x: jnp.maximum(0.0, x),
]
OTHER_FUNCTIONS = {
    "steep silu": lambda x: x * jax.nn.sigmoid(50 * x),
    "relu6": jax.nn.relu6,
    "squared relu": lambda x: jax.nn.relu(x) ** 2,
    "another cubic": lambda x: 0.5 * x * (1 + jnp.tanh(0.7978845608 * (x + 0.0447 * 1.01 * x**3))),
    "stopped gate": lambda x: x * lax.stop_gradient(jax.nn.sigmoid(x)),
    "shifted relu": lambda x: jnp.maximum(x, -1000.0),
    "relu with a far ceiling": lambda x: jax.nn.relu(x) - jax.nn.relu(x - 255),
    "mixing rows": lambda x: x * jax.nn.sigmoid(x.swapaxes(0, 1)),
}


def write_mlp(seed, activation, gate=None):
    w = Writer(seed)
    gate = gate or w.pick("none", "two layers", "halves", "pairs")
    has_bias, is_stored_transposed = w.random.random(2) < 0.5
    params = {"up": w.normal(4, 12), "other": w.normal(4, 6), "down": w.normal(6, 4)}
    params |= {"up_bias": w.normal(12), "down_bias": w.normal(4)}

    def mlp(params, x):
        both = x @ params["up"] + params["up_bias"] if has_bias else x @ params["up"]
        alone = (
            jnp.einsum("btf,hf->bth", x, params["other"].T)
            if is_stored_transposed
            else x @ params["other"]
        )
        hidden = {
            "none": lambda: activation(alone + params["up_bias"][:6] if has_bias else alone),
            "two layers": lambda: (
                alone * activation(x @ params["up"][:, :6] + params["up_bias"][6:])
            ),
            "halves": lambda: activation(both[..., 6:]) * both[..., :6],
            "pairs": lambda: activation(both[..., ::2]) * both[..., 1::2],
            "other input": lambda: activation(alone) * (x.swapaxes(0, 1) @ params["up"][:, :6]),
        }[gate]()
        return hidden @ params["down"] + params["down_bias"]

    return gate, (mlp, params, 3 * w.normal(3, 3, 4))


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.sampled(4)
def test_any_spelling_of_an_mlp(seed):
    gate, case = write_mlp(seed, ACTIVATIONS[seed % len(ACTIVATIONS)])
    assert found(*case) == ({"mlp" if gate == "none" else "gated mlp": 1}, [])
    assert_keeps_its_meaning(*case, tolerance=1e-5)


@pytest.mark.parametrize("gate", ["none", "halves"])
@pytest.mark.thorough
def test_quick_gelu_is_silu_between_scaled_weights(gate):
    _, case = write_mlp(2, lambda x: x * jax.nn.sigmoid(1.702 * x), gate)  # With biases.
    assert found(*case) == ({"mlp" if gate == "none" else "gated mlp": 1}, [])
    assert_keeps_its_meaning(*case, tolerance=1e-5)


@pytest.mark.parametrize("activation", [jax.nn.relu, ACTIVATIONS[-1]], ids=["relu", "maximum"])
def test_a_first_layer_of_zeros_keeps_its_gradient(activation):
    def mlp(params, x):
        return activation(x @ params["up"]) @ params["down"]

    w = Writer(0)
    case = mlp, {"up": np.zeros((4, 6), np.float32), "down": w.normal(6, 4)}, w.normal(3, 4)
    assert found(*case) == ({"mlp": 1}, [])
    assert_keeps_its_meaning(*case)


@pytest.mark.parametrize("name", [*OTHER_FUNCTIONS, "other input"])
@pytest.mark.sampled(2)
def test_another_function_between_two_layers_stays_as_written(name):
    gate = "none" if name in OTHER_FUNCTIONS else name
    _, case = write_mlp(0, OTHER_FUNCTIONS.get(name, jax.nn.silu), gate)
    assert set(found(*case)[0]) == {"dense"}
    assert_keeps_its_meaning(*case, tolerance=1e-5)


def dropped(x):
    return jnp.where(jax.random.bernoulli(jax.random.key(0), 0.9, x.shape), x / 0.9, 0)


@pytest.mark.parametrize(
    ("between", "returns_hidden", "reason"),
    [
        (lambda x: dropped(jax.nn.relu(x)), False, "it has dropout between its layers"),
        (jax.nn.leaky_relu, False, "its activation is no GELU, ReLU or SiLU that we can read"),
        (jax.nn.relu, True, "its hidden layer is used elsewhere too"),
        (dropped, False, None),  # An adapter's two factors are no MLP.
    ],
)
def test_an_mlp_that_runs_as_dense_layers_is_listed(between, returns_hidden, reason):
    def mlp(params, x):
        hidden = between(x @ params[0])
        return hidden @ params[1], hidden if returns_hidden else None

    args = np.ones((2, 4, 4), np.float32), np.ones((3, 4), np.float32)
    assert found(mlp, *args) == ({"dense": 2}, [("mlp", reason)] if reason else [])


def test_an_mlps_products_keep_their_paths_and_layers_in_two_modes_stay_apart():
    def mlp(params, x):
        with jax.named_scope("block"):
            up, down = (jax.named_call(jnp.matmul, name=name) for name in ("up", "down"))
            return down(jax.nn.relu(up(x, params[0])), params[1])

    args = np.ones((2, 4, 4), np.float32), np.ones((3, 4), np.float32)
    for rules, names in ("bf16", ["mlp"]), ({"*/up": "tf32", "*": "bf16"}, ["dense", "dense"]):
        explanation = explain(with_precision(mlp, rules), *args)
        assert [row.path for row in explanation] == ["block/up", "block/down"]
        assert [operation.name for operation in explanation.operations] == names
    assert [miss.why for miss in explanation.misses] == ["its layers have different modes"]


def in_halves(x, cos, sin):
    a, b = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


def by_rotating_half(x, cos, sin):
    cos, sin = (jnp.concatenate([table, table * 0.9], axis=-1) for table in (cos, sin))
    return x * cos + jnp.concatenate([-x[..., 4:], x[..., :4]], axis=-1) * sin


def in_pairs(x, cos, sin):
    pairs = x.reshape(*x.shape[:-1], 4, 2)
    a, b = pairs[..., 0], pairs[..., 1]
    return jnp.stack([cos * a - sin * b, sin * a + cos * b], axis=-1).reshape(x.shape)


def by_rotating_every_two(x, cos, sin):
    swapped = jnp.stack([-x[..., 1::2], x[..., ::2]], axis=-1).reshape(x.shape)
    return x * jnp.repeat(cos, 2, axis=-1) + swapped * jnp.repeat(sin, 2, axis=-1)


def backwards(x, cos, sin):
    a, b = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos + b * sin, b * cos - a * sin], axis=-1)


def without_swapping(x, cos, sin):
    a, b = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - a * sin, b * cos + a * sin], axis=-1)


def unpaired(x, cos, sin):
    a, b = x[..., ::2], x[..., 1::2]
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


def as_in_llama(x, cos, sin):
    pairs = x.reshape(*x.shape[:-1], -1, 2)
    turned = lax.complex(pairs[..., 0], pairs[..., 1]) * lax.complex(cos, sin)
    return jnp.stack([turned.real, turned.imag], axis=-1).reshape(x.shape)


def with_imaginary_halves(x, cos, sin):
    a, b = jnp.split(x, 2, axis=-1)
    turned = (cos + 1j * sin) * (a + 1j * b)
    return jnp.concatenate([turned.real, turned.imag], axis=-1)


ROPES = [in_halves, as_in_llama, by_rotating_every_two, by_rotating_half, in_pairs, backwards]
ROPES += [with_imaginary_halves]


@pytest.mark.parametrize("rope", [*ROPES, without_swapping, unpaired])
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.sampled(4)
def test_rope_in_both_pairings_and_its_angles_keep_their_gradient(rope, seed):
    w, sizes = Writer(seed), {"b": 2, "t": 5, "h": 3, "d": 8, "p": 4}
    letters, angles_are = w.shuffled("bth"), w.pick("tp", "btp")

    def turned(params):
        angles = placed(params["angles"], angles_are, letters + "p")
        return rope(params["x"], jnp.cos(angles), jnp.sin(angles))

    params = {"x": w.array(letters + "d", sizes), "angles": w.array(angles_are, sizes)}
    assert found(turned, params) == ({"rope": 1} if rope in ROPES else {}, [])
    assert_keeps_its_meaning(turned, params)


@pytest.mark.parametrize("unit", [1j, -1j, 1 + 1j])
@pytest.mark.sampled(2)
def test_a_complex_rotation_is_found_or_listed(unit):
    def function(x, table):
        turned = (x[..., ::2] + unit * x[..., 1::2]) * table
        return jnp.stack([turned.real, turned.imag], axis=-1)

    case = Writer(0).normal(2, 3, 8), np.exp(1j * Writer(1).normal(3, 4))
    operations, misses = found(function, *case)
    assert (operations, [*dict(misses)]) == (({"rope": 1}, []) if unit == 1j else ({}, ["rope"]))
    assert_keeps_its_meaning(function, *case)


@pytest.mark.parametrize("stored", [jnp.float32, jnp.bfloat16])
def test_a_16_bit_tables_gradient_is_summed_in_fp32(stored):
    def total(table):
        return jnp.take(table.astype(jnp.bfloat16), np.zeros(1024, int), axis=0).sum(
            dtype="float32"
        )

    table = jnp.ones((3, 4), stored)
    assert jax.grad(total)(table)[0, 0] == 256  # bf16 cannot add 1 to that.
    assert jax.grad(with_precision(total, "bf16"))(table)[0].tolist() == [1024] * 4


def test_a_product_that_sums_over_an_empty_axis_is_no_layer():
    params = Writer(0).normal(4, 0), Writer(0).normal(0, 3), Writer(0).normal(3)
    function = with_precision(lambda params, x: x @ params[0] @ params[1] + params[2], "fp32")
    np.testing.assert_array_equal(jax.jit(function)(params, np.ones((2, 4)))[0], params[2])


def turned(x, angles):
    (first, second), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


WIDENED = {
    "logits' scale": lambda w, x: jax.nn.log_softmax(x @ w / 3)[jnp.arange(4), jnp.arange(4)],
    "scores' bias": lambda w, x: jax.nn.softmax((w @ w.T + x) / 3) @ w,
    "norm's scale": lambda w, x: jax.nn.standardize(w) / x[0],
    "rope": lambda w, x: turned(x, w[:, :2]),
}


@pytest.mark.parametrize("name", WIDENED)
def test_a_16_bit_operand_that_the_code_widens_is_not_rounded_again(name):
    def function(w, x):
        return WIDENED[name](w, x.astype(jnp.float32))

    case = Writer(0).normal(4, 4), Writer(1).normal(4, 4).astype(jnp.bfloat16)
    got = jax.jit(with_precision(function, "fp32"))(*case)
    np.testing.assert_allclose(got, jax.jit(function)(*case), atol=1e-5, rtol=1e-5)


def test_a_cast_between_the_16_bit_types_keeps_its_rounding_in_fp32():
    def function(w, x):
        return x.astype(jnp.bfloat16).astype(jnp.float32) @ w

    case = np.eye(2, dtype=np.float32), np.full((2, 2), 1 + 2**-10, np.float16)
    assert (jax.jit(with_precision(function, "fp32"))(*case) == 1).all()


STEPS = {
    "dense": lambda w, x: x @ w,
    "mlp": lambda w, x: jax.nn.relu(x @ w) @ w,
    "norm": lambda w, x: jax.nn.standardize(x @ w),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_running_sum_of_one_row_is_no_bias(name):
    def function(w, x, total):
        return total + STEPS[name](w, x)

    case = np.eye(2, dtype=np.float32), np.float32([1, -1]), np.float32([4096, 4096])
    assert jax.jit(with_precision(function, "bf16", dtype=jnp.bfloat16))(*case)[0] == 4097


def test_a_weighted_sum_of_losses_keeps_its_type():
    total = with_precision(lambda losses, w: jnp.vdot(losses, w), "fp16_acc32", dtype=jnp.float16)
    assert jax.jit(total)(np.full(8, 1e4, np.float32), np.ones(8, np.float32)) == 8e4


@pytest.mark.parametrize("width", [8, 12, 6])
@pytest.mark.sampled(1)
def test_partial_rope_may_be_one_concatenation_of_three_parts(width):
    def function(x, angles):
        first, second, cos, sin = x[..., :2], x[..., 2:4], jnp.cos(angles), jnp.sin(angles)
        parts = first * cos - second * sin, second * cos + first * sin, x[..., 4:]
        return jnp.concatenate(parts, -1)

    case = Writer(0).normal(2, 3, width), Writer(1).normal(3, 2)
    assert found(function, *case)[0] == ({"rope": 1} if width % 4 == 0 else {})
    assert_keeps_its_meaning(function, *case)


MASKED_LOGITS = {
    "dense": (lambda w, x, mask: x @ w + mask, jnp.float16),
    "mlp": (lambda w, x, mask: (jax.nn.relu(x @ w) @ w + mask).T, jnp.float16),
    "norm": (lambda w, x, mask: jax.nn.standardize(x @ w) + mask, jnp.float16),
    "made here": (lambda w, x, mask: x @ w + jnp.where(mask == 0, 0, -1e9), jnp.float16),
    "fp16 code": (lambda w, x, mask: jnp.float16(x) @ jnp.float16(w) + mask, None),
}


@pytest.mark.parametrize("name", MASKED_LOGITS)
def test_a_mask_that_is_added_to_logits_does_not_overflow(name):
    function, dtype = MASKED_LOGITS[name]
    case = Writer(0).normal(2, 2), Writer(1).normal(3, 2), np.float32([0, -1e9])
    got = jax.jit(with_precision(function, "fp16_acc32", dtype=dtype))(*case)
    np.testing.assert_allclose(got, jax.jit(function)(*case), atol=1e-2)


def test_a_bias_between_two_fused_operations_is_added_in_16_bits():
    def function(w, x):
        return (x @ w + w[0]).reshape(6, 2) @ w[:2]

    wrapped = with_precision(function, "fp16_acc32", dtype=jnp.float16)
    jaxpr = jax.make_jaxpr(wrapped)(Writer(0).normal(4, 4), Writer(1).normal(3, 4))
    sums = [eqn.outvars[0].aval.dtype for eqn in jaxpr.eqns if eqn.primitive.name == "add"]
    assert sums == [jnp.float16]


def test_an_mlps_first_layer_keeps_a_wider_type_than_its_second():
    def function(w, x):
        return jnp.float16(jax.nn.relu(x @ w[0])) @ jnp.float16(w[1])

    case = (Writer(0).normal(4, 4) / 1e6, Writer(1).normal(4, 4)), Writer(2).normal(3, 4) * 1e6
    assert found(function, *case) == ({"mlp": 1}, [])
    assert_keeps_its_meaning(function, *case, tolerance=3e-3)
