import functools

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.experimental import pallas
from jax.sharding import PartitionSpec as P

import fp16gemm
from fp16gemm import explain, use_precision, with_precision
from tests.support import stock_models
from tests.support.fixtures import on_cpu  # noqa: F401
from tests.support.stock_models import IDS, LAYERS, MATMULS, linen_loss, nnx_loss
from tests.support.swamping import ALONG_ROWS, EXACT, ONES, SWAMPED, three_sums

pytestmark = pytest.mark.usefixtures("on_cpu")

KEY = jax.random.key(0)


@jax.custom_jvp
def with_custom_jvp(x, w):
    return x @ w


with_custom_jvp.defjvps(lambda dx, _, x, w: dx @ w, lambda dw, _, x, w: x @ dw)


@jax.custom_vjp
def with_custom_vjp(x, w):
    return x @ w


with_custom_vjp.defvjp(lambda x, w: (x @ w, (x, w)), lambda r, g: (g @ r[1].T, r[0].T @ g))


def in_shard_map(x, w):
    mesh = jax.make_mesh((1,), ("data",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(jnp.dot, mesh=mesh, in_specs=(P("data"), P()), out_specs=P("data"))(x, w)


PRODUCTS = {
    "matmul": jnp.matmul,
    "high": functools.partial(jnp.dot, precision="high"),
    "einsum": functools.partial(jnp.einsum, "ik,kj->ij"),
    "einsum that swaps": lambda x, w: jnp.einsum("aib,ij->ajb", x[..., None], w)[..., 0],
    "ours": functools.partial(fp16gemm.matmul, precision="bf16"),
    "ours, unset": fp16gemm.matmul,
    "jit": jax.jit(lambda x, w: jax.jit(jnp.dot)(x, w)),
    "scan": lambda x, w: lax.scan(lambda x, w: (x @ w, None), x, w[None])[0],
    "cond": lambda x, w: lax.cond(x[0, 0] > 0, jnp.dot, lambda x, w: x, x, w),
    "remat": jax.checkpoint(lambda x, w: x @ w),
    "shard_map": in_shard_map,
    "custom_jvp": with_custom_jvp,
}


@pytest.mark.filterwarnings("ignore:with_precision cannot tell")  # jnp's arguments are a and b.
@pytest.mark.parametrize("name", PRODUCTS)
def test_each_gemm_gets_its_mode(name):
    f = with_precision(PRODUCTS[name], "true_fp16,weight_grad=fp32")
    assert three_sums(f) == (SWAMPED, SWAMPED, EXACT)


@pytest.mark.parametrize("name", PRODUCTS)
def test_gradients_taken_inside_get_their_modes(name):
    def gradients(x, w):
        return jax.vjp(PRODUCTS[name], x, w)[1](x)

    # The weight gradient sums over the two examples, and the input gradient over the features.
    rows = explain(
        with_precision(gradients, "tf32,input_grad=bf16,weight_grad=fp32"), ONES[:2], ONES
    )
    by_depth = {row.shape[3]: row.mode for row in rows if row.role != "forward"}
    assert by_depth == {128: "bf16", 2: "fp32"}


@pytest.mark.parametrize(("precision", "expected"), [("true_fp16", SWAMPED), ("fp32", EXACT)])
def test_custom_vjp_and_while(precision, expected):
    def looped(x, w):
        return lax.while_loop(lambda x: x[0, 1] < 1, lambda x: x @ w, x)

    assert three_sums(with_precision(with_custom_vjp, precision)) == (expected,) * 3
    assert with_precision(with_custom_vjp, precision)(ALONG_ROWS, ONES)[0, 0] == expected
    assert with_precision(looped, precision)(ALONG_ROWS, ONES)[0, 0] == expected


def test_custom_derivatives_are_kept():
    @jax.custom_vjp
    def reversed_gradient(x):
        return x

    reversed_gradient.defvjp(lambda x: (x, None), lambda _, g: (-g,))
    f = with_precision(lambda x: jax.nn.relu(reversed_gradient(x)) @ jnp.ones(2), "fp32")
    assert jax.grad(f)(jnp.array([0.0, 2.0])).tolist() == [0, -1]


def test_none_follows_the_settings_of_the_forward_pass():
    f = with_precision(with_custom_vjp, None)
    assert f(ALONG_ROWS, ONES)[0, 0] == EXACT
    with use_precision("true_fp16"):
        out, pull = jax.vjp(f, ALONG_ROWS, ONES)
        chosen = with_precision(functools.partial(fp16gemm.matmul, precision="fp32"), None)
        assert chosen(ALONG_ROWS, ONES)[0, 0] == EXACT
    assert out[0, 0] == pull(ALONG_ROWS)[0][0, 0] == SWAMPED


def test_other_values_and_integer_products_pass_through():
    def f(x, *, name, twice):
        return {"name": name, "square": (2 if twice else 1) * x @ x}

    out = with_precision(f, "true_fp16")(np.full((2, 2), 3001, np.int32), name="a", twice=False)
    assert out["name"] == "a" and out["square"].dtype == jnp.int32
    assert out["square"][0, 0] == 18012002


def test_a_jitted_function_compiles_once_and_keeps_its_own_arithmetic(caplog):
    inner = jax.jit(lambda x, w: jax.nn.relu(x @ w))
    f = with_precision(inner, "true_fp16")
    f(ALONG_ROWS, ONES)
    with jax.log_compiles():
        again = f(ALONG_ROWS, ONES)
    assert again[0, 0] == SWAMPED and "Compiling" not in caplog.text
    assert inner(ALONG_ROWS, ONES)[0, 0] == EXACT


def angles(positions, frequencies, precision):
    return jnp.sin(jnp.einsum("t,k->tk", positions, frequencies, precision=precision))


@pytest.mark.parametrize("precision", [None, "highest"])
def test_a_product_that_sums_nothing_stays_as_written(precision):
    args = np.arange(2048, dtype=np.float32), np.float32([1, 0.3, 0.01]), precision
    wrapped = with_precision(angles, "bf16", dtype=jnp.bfloat16)
    np.testing.assert_allclose(wrapped(*args), np.sin(np.outer(*args[:2])), atol=1e-6)
    (row,) = explain(wrapped, *args)
    assert row.bypasses and "it sums nothing" in row.why


@pytest.mark.parametrize(
    "product",
    [
        functools.partial(jnp.dot, precision="highest"),
        functools.partial(jnp.dot, precision=lax.DotAlgorithmPreset.F32_F32_F32),
        functools.partial(fp16gemm.dense, precision="fp32"),
    ],
)
def test_the_highest_precision_is_kept_unless_a_rule_names_its_path(product):
    def model(x, w):
        return jax.named_call(product, name="router")(x, w)[0, 0], (x @ w)[0, 0]

    kept = with_precision(model, "true_fp16", dtype=jnp.float16)
    assert kept(ALONG_ROWS, ONES) == (EXACT, SWAMPED)
    named = with_precision(model, {"router": "true_fp16", "*": "true_fp16"})
    assert named(ALONG_ROWS, ONES) == (SWAMPED, SWAMPED)
    row = explain(kept, ALONG_ROWS, ONES)[0]
    assert row.mode == "fp32" or "unless a rule names its path" in row.why


def test_it_says_so_if_nothing_is_left_for_the_mode():
    with jax.default_matmul_precision("highest"):
        with pytest.warns(UserWarning, match="changes nothing: every matmul asks for the highest"):
            assert with_precision(jnp.dot, "true_fp16")(ALONG_ROWS, ONES)[0, 0] == EXACT
        assert explain(with_precision(jnp.dot, "fp32"), ALONG_ROWS, ONES)[0].mode == "fp32"


def transformer(library, rules=None):
    """A stock model's loss, under `rules` if any, with its arguments and the library's `grad`."""
    loss = linen_loss if library == "linen" else nnx_loss
    loss = loss if rules is None else with_precision(loss, rules)
    if library == "linen":
        grad = functools.partial(jax.grad, has_aux=True)
        return loss, (stock_models.linen_variables(), KEY), grad
    return loss, (stock_models.nnx_transformer(),), nnx.grad


@pytest.mark.parametrize("library", ["linen", "nnx"])
def test_every_matmul_of_a_stock_transformer_gets_the_mode(library):
    loss, args, grad = transformer(library, "true_fp16")
    rows = explain(loss, *args)
    assert sum(row.count for row in rows) == MATMULS
    assert rows[-1].path.endswith("Transformer/embed.attend")
    assert sum(row.path.endswith("/attention") for row in rows) == 2
    with_gradients = explain(grad(loss), *args)
    assert sum(row.count for row in with_gradients if row.role != "forward") == 2 * MATMULS
    assert {row.mode for row in rows + with_gradients} == {"true_fp16"}


@pytest.mark.parametrize("library", ["linen", "nnx"])
def test_rules_follow_module_paths_with_gradients_inside_or_outside(library):
    rules = {
        "*/attention/out": "fp32",
        "*/attention/*": "tf32",
        "*/embed": "bf16",
        "*": "true_fp16",
    }
    (wrapped, args, grad), (plain, *_) = transformer(library, rules), transformer(library)
    expected = dict.fromkeys(["attention", "query", "key", "value"], "tf32")
    expected |= {"out": "fp32", "up": "true_fp16", "down": "true_fp16", "embed.attend": "bf16"}
    for step in (grad(wrapped), with_precision(grad(plain), rules, fuse=False)):
        found = {(row.path.split("/")[-1], row.mode) for row in explain(step, *args)}
        assert found == set(expected.items())


def assert_trees_close(ours, theirs):
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-6), ours, theirs)


def test_fp32_matches_the_unwrapped_linen_model():
    variables = stock_models.linen_variables()
    with jax.default_matmul_precision("highest"):
        expected = jax.jit(jax.grad(linen_loss, has_aux=True))(variables, KEY)
    step = jax.jit(jax.grad(with_precision(linen_loss, "fp32", fuse=False), has_aux=True))
    gradients, state = step(variables, KEY)
    assert_trees_close((gradients, state), expected)
    before, after = (s["batch_stats"]["BatchNorm_0"]["mean"] for s in (variables, state))
    assert (before != after).all()


@pytest.mark.thorough
def test_fp32_matches_the_unwrapped_nnx_model_and_its_state_advances():
    def two_steps(loss):
        model, step = stock_models.nnx_transformer(), nnx.jit(nnx.value_and_grad(loss))
        return step(model), step(model), nnx.state(model, nnx.BatchStat, nnx.RngCount, ...)[:2]

    with jax.default_matmul_precision("highest"):
        expected = two_steps(nnx_loss)
    first, second, state = two_steps(with_precision(nnx_loss, "fp32", fuse=False))
    assert_trees_close((first, second, state), expected)
    assert abs(first[0] - second[0]) > 1e-4  # Another dropout mask.


class Counter(nnx.Module):
    def __init__(self):
        self.calls, self.weight = nnx.Variable(jnp.int32(0)), nnx.Param(jnp.asarray(ONES))

    def __call__(self, x):
        self.calls[...] += 1
        return self.multiply(x)

    def multiply(self, x):
        return x @ self.weight[...]


@pytest.mark.parametrize(
    "call",
    [
        lambda m: with_precision(m, {"Counter": "true_fp16"})(ALONG_ROWS),
        lambda m: with_precision(m.__call__, {"Counter": "true_fp16"})(ALONG_ROWS),
        lambda m: with_precision(functools.partial(Counter.__call__, m), "true_fp16")(ALONG_ROWS),
        lambda m: with_precision(lambda x, m: m["a"](x), "true_fp16")(ALONG_ROWS, m={"a": m}),
        lambda m: with_precision(nnx.jit(Counter.__call__), "true_fp16")(m, ALONG_ROWS),
        lambda m: with_precision(with_precision(m, "bf16"), "true_fp16")(ALONG_ROWS),
    ],
)
def test_nnx_state_is_updated_however_the_module_is_passed(call):
    module = Counter()
    assert call(module)[0, 0] == call(module)[0, 0] == SWAMPED
    assert module.calls[...] == 2 and type(module) is Counter


def test_nnx_modules_can_change_shape_and_be_returned():
    def f(module, x):
        module.last, module.name = nnx.Intermediate(module(x)), "used"
        return module, jax.tree.map(jnp.zeros_like, module)

    module = Counter()
    same, zeros = with_precision(f, "true_fp16")(module, ALONG_ROWS)
    assert same is module and type(zeros) is type(module) is Counter
    assert (module.name, module.calls[...], module.last[0, 0]) == ("used", 1, SWAMPED)


def test_a_module_that_does_not_change_may_belong_to_an_outer_trace():
    assert jax.jit(with_precision(Counter().multiply, "true_fp16"))(ALONG_ROWS)[0, 0] == SWAMPED


def test_an_update_that_cannot_be_kept_raises():
    module = Counter()
    with pytest.raises(Exception, match="different trace level"):
        with_precision(lambda x: module(x), "true_fp16")(ONES)


def test_a_rule_that_matches_nothing_raises_and_lists_the_paths():
    loss, args, _ = transformer("nnx", {"*/atention/*": "tf32", "*": "bf16"})
    with pytest.raises(ValueError, match=r"'\*/atention/\*' matches no matmul") as error:
        loss(*args)
    assert "\n  NnxTransformer/layers/attention/query\n" in str(error.value)
    assert args[0].dropout.rngs.count[...] == stock_models.nnx_transformer().dropout.rngs.count[...]


def test_a_rule_behind_a_wider_one_raises():
    with pytest.raises(ValueError, match=r"'Counter' never applies, because '\*' comes first"):
        with_precision(Counter(), {"*": "bf16", "Counter": "tf32"})(ONES)


def test_a_matmul_without_a_rule_warns():
    model = stock_models.nnx_transformer()
    with pytest.warns(UserWarning, match="no rule covers the matmul at .*/embed.attend"):
        rows = explain(with_precision(model, {"*/layers": "bf16"}), IDS)
    assert sum(row.count for row in rows if row.mode == "bf16") == 8 * LAYERS
    assert rows[-1].bypasses


def kernel_product(x, w):
    def kernel(x, w, out):
        out[...] = x[...] @ w[...]

    return pallas.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x, w)


@pytest.mark.parametrize(
    "sealed", [kernel_product, lambda x, w: lax.ragged_dot(x, w[None], jnp.array([128]))]
)
def test_a_matmul_out_of_reach_raises_unless_it_is_exempted(sealed):
    def f(x, w):
        return jax.named_call(sealed, name="special")(x, w) @ w

    with pytest.raises(ValueError, match=r"cannot set the arithmetic of \w+ at 'special'"):
        jax.eval_shape(with_precision(f, "bf16"), ONES, ONES)
    with pytest.raises(ValueError, match=r"needs a path first.\nPass NNX modules as arguments"):
        jax.eval_shape(with_precision(sealed, "bf16"), ONES, ONES)
    rows = explain(with_precision(f, {"special": "auto", "*": "bf16"}), ONES, ONES)
    assert [row.mode for row in rows] == [None, "bf16"]


def test_a_convolution_warns():
    f = with_precision(lambda x: lax.lgamma(jnp.convolve(x, x)), "bf16")
    with pytest.warns(UserWarning, match="cannot set the arithmetic of conv_general_dilated"):
        jax.eval_shape(f, ONES[0])


@pytest.mark.parametrize(
    ("fn", "rules", "message"),
    [
        (jnp.dot, "fp61", "unknown precision 'fp61'"),
        (jnp.dot, {"*": "fp61"}, "unknown precision 'fp61'"),
        (jnp.dot, {}, "rules map patterns to modes"),
        ("tf32", jnp.dot, "takes the function first"),
    ],
)
def test_bad_arguments_raise_at_once(fn, rules, message):
    with pytest.raises((TypeError, ValueError), match=message):
        with_precision(fn, rules)


def test_a_linen_module_inside_another_is_refused():
    class Outer(flax.linen.Module):
        @flax.linen.compact
        def __call__(self, x):
            return fp16gemm.with_precision(flax.linen.Dense(3), "bf16")(x)

    with pytest.raises(TypeError, match="wrap the outer module's apply"):
        Outer().init(jax.random.key(0), jnp.ones(2))
