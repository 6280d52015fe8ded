"""Products on four CPU devices, under automatic and explicit meshes and `shard_map`."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.buffer_callback import buffer_callback
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from fp16gemm import einsum, linen, matmul, nnx, use_backend, with_precision
from fp16gemm.kernels import mosaic
from fp16gemm.numerics.shapes import as_gemm
from fp16gemm.runtime.card import H100
from tests.support.fake_kernels import replace_products
from tests.support.fixtures import on_cpu  # noqa: F401
from tests.support.stock_models import filled
from tests.support.swamping import ALONG_ROWS, EXACT, ONES, SWAMPED, N

pytestmark = pytest.mark.usefixtures("on_cpu")

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
KINDS = {"auto": (AUTO, AUTO), "explicit": (EXPLICIT, EXPLICIT), "mixed": (EXPLICIT, AUTO)}
_rng = np.random.default_rng(0)
X, UP, DOWN = (
    _rng.normal(size=shape).astype(np.float32) / 4 for shape in [(8, 6, 32), (32, 64), (64, 32)]
)
# Of x and of the two weights of a perceptron.
LAYOUTS = {
    "data": (P(("data", "model")), P(), P()),
    "tensor": (P("data"), P(None, "model"), P("model")),
    "fully sharded": (P("data"), P("data"), P(None, "data")),
}


def make_mesh(kind, shape=(2, 2)):
    devices = np.reshape(jax.devices("cpu")[: np.prod(shape)], shape)
    return Mesh(devices, ("data", "model"), axis_types=KINDS[kind])


def put(mesh, arrays, specs):
    return [jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip(arrays, specs, strict=True)]


def step(precision, out_sharding=None):
    def loss(x, up, down):
        hidden = jnp.tanh(matmul(x, up, precision=precision))
        out = einsum("btf,fd->btd", hidden, down, precision=precision, out_sharding=out_sharding)
        return jnp.square(out).sum()

    return jax.value_and_grad(loss, (0, 1, 2))


def assert_is_the_step(results, tolerance):
    x, up, down = (array.astype(np.float64) for array in (X.reshape(-1, 32), UP, DOWN))
    hidden = np.tanh(x @ up)
    out = hidden @ down
    before = 2 * out @ down.T * (1 - hidden**2)
    expected = np.sum(out**2), (before @ up.T).reshape(X.shape), x.T @ before, 2 * hidden.T @ out
    for ours, exact in zip(jax.tree.leaves(results), expected, strict=True):
        assert np.linalg.norm(ours - exact) < tolerance * np.linalg.norm(exact)


def collectives(compiled, kind):
    """The types of the results of a kind of collective, such as ``f32[32,64]``."""
    results = re.findall(rf"= (.*) {kind}(?:-start)?\(", compiled.as_text())
    return re.findall(r"\w+\[[\d,]*\]", " ".join(results))


@pytest.fixture
def callback_backend(monkeypatch):
    """A back end that, like cuBLAS, is a `buffer_callback`. Yields the GEMMs that it ran."""
    ran = set()

    def launch(gemm, context, out, a, b):
        a, b = np.from_dlpack(a), np.from_dlpack(b)
        ran.add((*out.shape[1:], a.shape[1 if gemm.a_transposed else 2]))
        np.asarray(out)[...] = (a.mT if gemm.a_transposed else a) @ (
            b.mT if gemm.b_transposed else b
        )

    def multiply(a, b, gemm):
        out = jax.ShapeDtypeStruct((gemm.batch, gemm.m, gemm.n), a.dtype)
        return buffer_callback(functools.partial(launch, gemm), out)(a, b)

    def dot(lhs, rhs, dims, mode, dtype, out_sharding):
        return as_gemm(multiply, lhs, rhs, dims).astype(dtype)

    replace_products(monkeypatch, "cublas", dot)
    with use_backend("cublas"):
        yield ran


@pytest.fixture
def persistent_cache(tmp_path):
    """JAX's, set so that it keeps programs that XLA partitions by asking. Yields its hits."""
    settings = {
        "jax_compilation_cache_dir": str(tmp_path),
        "jax_persistent_cache_min_compile_time_secs": 0,
        "jax_remove_custom_partitioning_ptr_from_cache_key": True,
    }
    before, hits = {name: jax.config.values[name] for name in settings}, []

    def listen(event, **_):
        hits.extend([event] * event.endswith("cache_hits"))

    def configure(values):
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    configure(settings)
    jax.monitoring.register_event_listener(listen)
    yield hits
    jax.monitoring.unregister_event_listener(listen)
    configure(before)


@pytest.mark.parametrize(
    ("kind", "layout", "precision", "tolerance"),
    [
        *((kind, layout, "true_fp16", 2e-3) for kind in ("auto", "explicit") for layout in LAYOUTS),
        ("mixed", "tensor", "true_fp16", 2e-3),
        ("auto", "tensor", "fp16_acc32", 1e-3),
        ("explicit", "tensor", "tf32x3", 1e-5),
        ("explicit", "tensor", "fp16x3", 1e-5),
    ],
)
@pytest.mark.sampled(2)
def test_values_and_gradients(kind, layout, precision, tolerance):
    mesh, specs = make_mesh(kind), LAYOUTS[layout]
    with jax.set_mesh(mesh):
        function = jax.jit(step(precision, None if kind == "auto" else specs[0]))
        compiled = function.lower(*put(mesh, (X, UP, DOWN), specs)).compile()
        assert_is_the_step(compiled(*put(mesh, (X, UP, DOWN), specs)), tolerance)
    # Only a fully sharded weight has to be gathered.
    assert set(collectives(compiled, "all-gather")) <= {"f32[32,64]", "f32[64,32]"}
    assert layout == "fully sharded" or not collectives(compiled, "all-gather")
    assert not collectives(compiled, "all-to-all")


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_a_callback_sees_one_shard(kind, callback_backend):
    mesh, specs = make_mesh(kind), LAYOUTS["tensor"]
    function = jax.jit(step("true_fp16", None if kind == "auto" else NamedSharding(mesh, specs[0])))
    with jax.set_mesh(mesh):
        assert_is_the_step(function(*put(mesh, (X, UP, DOWN), specs)), 1e-5)
    assert callback_backend == {(24, 32, 32), (32, 32, 24)}


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="it caches no program with a callback")
def test_a_callback_runs_after_a_hit_in_the_persistent_cache(callback_backend, persistent_cache):
    mesh, found = make_mesh("auto"), []
    for _ in range(2):
        jax.clear_caches()
        product = jax.jit(lambda x, w: matmul(x, w, precision="true_fp16"))
        found.append(product(*put(mesh, (DOWN, UP), (P("data"), P()))))
    assert persistent_cache, "the second program was compiled again"
    np.testing.assert_allclose(found, [DOWN @ UP] * 2, atol=1e-5)


def test_equal_products_may_be_split_differently(callback_backend):
    """JAX lowers them once, and the program has a callback of its own besides."""
    mesh, seen = make_mesh("auto"), []

    @jax.jit
    def function(a, b, w):
        jax.debug.callback(seen.append, w.sum())
        return [matmul(x, w, precision="true_fp16") for x in (a, b)]

    results = function(*put(mesh, (UP.T, DOWN, UP), (P("data"), P(("data", "model")), P())))
    np.testing.assert_allclose(results, [UP.T @ UP, DOWN @ UP], atol=1e-5)
    jax.effects_barrier()
    assert callback_backend == {(32, 64, 32), (16, 64, 32)} and len(seen) == 1


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize(
    ("precision", "rows", "depth", "expected"),
    [
        ("true_fp16", "data", None, SWAMPED),
        ("fp16_acc32", "data", None, EXACT),
        # Only the first device's half of the sum is swamped.
        ("true_fp16", None, "model", SWAMPED + N / 2 / 32),
    ],
)
def test_each_device_accumulates_in_the_mode(kind, precision, rows, depth, expected):
    mesh = make_mesh(kind)
    out_sharding = None if kind == "auto" else NamedSharding(mesh, P(rows))
    operands = put(mesh, (ALONG_ROWS, ONES), (P(rows, depth), P(depth)))
    out = einsum("ik,kj->ij", *operands, precision=precision, out_sharding=out_sharding)
    np.testing.assert_array_equal(out, expected * ONES)


@pytest.mark.parametrize("kind", ["auto", "explicit", "shard_map"])
@pytest.mark.parametrize("precision", ["true_fp16", "fp16_acc32"])
def test_the_sum_across_devices_is_in_fp32(kind, precision):
    mesh, rows = make_mesh("auto" if kind == "shard_map" else kind), P(("data", "model"))
    product = functools.partial(matmul, precision=precision)
    if kind == "shard_map":
        product = jax.shard_map(product, mesh=mesh, in_specs=(rows, P()), out_specs=rows)
    x, w = put(mesh, np.float16([UP.T, DOWN]).reshape(2, 64, 32), (rows, P()))
    with jax.set_mesh(mesh):
        weight_grad = jax.jit(lambda x, w, g: jax.vjp(product, x, w.T)[1](g)[1])
        lowered = weight_grad.lower(x, w, *put(mesh, [np.ones((64, 64), np.float16)], [rows]))
    assert [name[:3] for name in collectives(lowered.compile(), "all-reduce")] == ["f32"]


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("manual", [{"data", "model"}, {"data"}], ids=["full", "partial"])
def test_shard_map(check_vma, manual):
    def local(x, up, down):
        loss, (x_grad, *weight_grads) = step("true_fp16")(x, up, down)
        weight_grads = weight_grads if check_vma else jax.lax.psum(weight_grads, "data")
        return jax.lax.psum(loss, "data"), x_grad, *weight_grads

    mesh, specs = make_mesh("auto"), (P("data"), P(), P())
    options = {"in_specs": specs, "out_specs": (P(), *specs), "check_vma": check_vma}
    function = jax.jit(jax.shard_map(local, mesh=mesh, axis_names=manual, **options))
    assert_is_the_step(function(*put(mesh, (X, UP, DOWN), specs)), 2e-3)


def weight_gradient(product):
    return jax.grad(lambda w, x: product(x, w).sum())


@pytest.mark.parametrize(
    "function",
    [
        weight_gradient(functools.partial(matmul, precision="true_fp16")),
        with_precision(weight_gradient(jnp.matmul), "true_fp16"),
    ],
    ids=["matmul", "with_precision"],
)
def test_a_reduced_weight_gets_an_unreduced_gradient(function):
    with jax.set_mesh(make_mesh("explicit")):
        x, w = jax.device_put(ALONG_ROWS.T, P("data")), jax.reshard(ONES, P(reduced={"data"}))
        gradient = jax.jit(function)(w, x)
        assert gradient.sharding.spec.unreduced == {"data"}
        np.testing.assert_array_equal(jax.reshard(gradient, P()), SWAMPED + N / 2 / 32)


def test_splits_that_are_uneven_or_along_part_of_an_axis():
    mesh = make_mesh("auto", (1, 4))

    @jax.jit
    def function(x):
        heads = x.reshape(3, 2, 32)  # Four devices share two heads.
        uneven = jax.lax.with_sharding_constraint(x, NamedSharding(mesh, P("model")))
        scores = einsum("thd,shd->hts", heads, heads, precision="true_fp16")
        return scores.sum(0), matmul(uneven, x.T, precision="true_fp16")

    for out in function(*put(mesh, [UP[:3]], [P(None, "model")])):
        np.testing.assert_allclose(out, UP[:3] @ UP[:3].T, atol=1e-2)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.sampled(1)
def test_a_data_parallel_transformer_step_gathers_nothing(kind):
    class Model(linen.Module):
        @linen.compact
        def __call__(self, x):
            x += linen.MultiHeadDotProductAttention(2, precision="true_fp16")(x, mask=np.tri(6))
            return linen.Embed(10, 32, precision="true_fp16").attend(x)

    params = filled(jax.eval_shape(Model().init, jax.random.key(0), X))
    gradient = jax.jit(jax.grad(lambda params, x: jnp.square(Model().apply(params, x)).sum()))
    expected, mesh = gradient(params, X), make_mesh(kind, (4, 1))
    with jax.set_mesh(mesh):
        args = jax.device_put(params, P()), jax.device_put(X, P("data"))
        compiled = gradient.lower(*args).compile()
    assert collectives(compiled, "all-reduce")
    assert not collectives(compiled, "all-gather") + collectives(compiled, "all-to-all")
    ours, alone = (
        np.hstack([*map(np.ravel, jax.tree.leaves(g))]) for g in (compiled(*args), expected)
    )
    assert np.linalg.norm(ours - alone) < 2e-3 * np.linalg.norm(alone)


def test_nnx_layers_take_out_sharding():
    with jax.set_mesh(make_mesh("explicit")):

        def apply(ids):
            options = {"precision": "true_fp16", "rngs": nnx.Rngs(0)}
            embed, spec = nnx.Embed(10, 8, **options), P("data", "model")
            x = nnx.Linear(8, 8, **options)(embed(ids, P("data")), out_sharding=spec)
            x = nnx.Einsum("bi,io->bo", (8, 8), **options)(x, out_sharding=P("data"))
            return embed.attend(x, out_sharding=spec)

        out = jax.eval_shape(apply, jax.device_put(np.arange(4), P("data")))
    assert out.sharding.spec == P("data", "model")


@pytest.mark.parametrize("backend", ["cublas", "hopper"])
@pytest.mark.parametrize("shape", [(1, 1), (2, 2)])
@pytest.mark.parametrize("kind", ["auto", "explicit", "shard_map"])
def test_gpu_back_ends_lower_under_a_mesh(pretend, backend, shape, kind):
    pretend(H100)
    if backend == "hopper" and (refusal := mosaic.refusal(H100)):
        pytest.skip(refusal)
    mesh, rows = make_mesh("auto" if kind == "shard_map" else kind, shape), P("data")
    product = functools.partial(matmul, precision="true_fp16")
    if kind == "shard_map":
        product = jax.shard_map(product, mesh=mesh, in_specs=(rows, P()), out_specs=rows)
    with use_backend(backend), jax.set_mesh(mesh):
        traced = jax.jit(product).trace(*put(mesh, (ONES, ONES), (rows, P())))
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    asks_xla = kind == "auto" and mesh.size > 1
    assert ("CustomSPMDPartitioning" in text) == asks_xla
    if not asks_xla:
        assert {"cublas": "gpu_callback", "hopper": "mosaic_gpu"}[backend] in text
        assert f"tensor<1x{N // shape[0]}x{N}xf16>" in text
