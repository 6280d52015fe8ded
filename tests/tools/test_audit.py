import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import fp16gemm
from fp16gemm import audit
from tests.support.fake_kernels import fake_kernels  # noqa: F401


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def relative_error(found, expected):
    return np.linalg.norm(np.float64(found) - expected) / np.linalg.norm(expected)


def layer(name, x, w, precision=None):
    with jax.named_scope(name):
        return fp16gemm.matmul(x, w, precision=precision)


def in_mode(mode):
    return lambda a, b: layer("layer", a, b, mode)


X, W = normal(32, 32), normal(32, 32, seed=1)


class Planted(linen.Module):
    """The output of `hot` overflows, and the gradient that reaches `cold` underflows."""

    @linen.compact
    def __call__(self, x):
        def dense(name, scale=1):
            init = linen.initializers.normal(scale / 6)
            return fp16gemm.linen.Dense(32, precision="true_fp16", kernel_init=init, name=name)

        x = x + 1e-10 * dense("cold")(x)
        x = dense("first")(x)
        x = dense("hot", scale=300)(x * 300) / 1e4
        return jnp.square(dense("last")(x)).sum()


def test_a_planted_overflow_and_underflow_come_first():
    model = Planted()
    params = model.init(jax.random.key(0), X)
    assert not np.isfinite(model.apply(params, X))
    report = audit(jax.grad(model.apply), params, X)
    hot, cold, *others = report
    assert (hot.path, hot.role, hot.error) == ("Planted/hot", "forward", math.inf)
    assert hot.headroom < 1
    assert (cold.path, cold.role) == ("Planted/cold", "weight_grad")
    assert cold.underflow > 0.3
    assert len(others) == 9
    assert all(row.error < 1e-3 and row.headroom > 1 for row in others)
    assert str(report).splitlines()[1].split()[:5] == [
        *("Planted/hot", "forward", "1x32x32x32", "true_fp16", "OVERFLOW")
    ]


@pytest.mark.needs_mode("bf16")
def test_error_is_that_of_the_mode_against_float64():
    expected = np.float64(X) @ np.float64(W)
    for mode in ("true_fp16", "fp16_acc32", "bf16", "fp32"):
        (row,) = audit(in_mode(mode), X, W)
        assert (row.path, row.mode, row.shape) == ("layer", mode, (1, 32, 32, 32))
        assert row.error == pytest.approx(relative_error(in_mode(mode)(X, W), expected), rel=1e-4)
        assert row.headroom == pytest.approx(65504 / np.abs(expected).max(), rel=0.2)


def test_headroom_counts_partial_sums_only_in_true_fp16():
    a, b = np.zeros((2, 32, 32), np.float32)
    a[0], b[:16, 0], b[16:, 0] = 100, 100, -100
    (narrow,), (wide,) = (audit(in_mode(mode), a, b) for mode in ("true_fp16", "fp16_acc32"))
    assert (narrow.error, narrow.headroom) == (math.inf, pytest.approx(65504 / 160_000))
    assert (wide.error, wide.headroom) == (0, pytest.approx(655.04))


def test_underflow_is_the_share_of_nonzero_values_that_vanish():
    a = np.ones((32, 32), np.float32)
    a[:, :16], a[:, 16:20] = 0, 1e-9
    assert audit(in_mode("fp16_acc32"), a, np.abs(W) + 1)[0].underflow == 0.25
    assert audit(in_mode("bf16"), a, W)[0].underflow == 0
    small = np.full((32, 32), 1e-5, np.float32)  # Its products vanish, though it does not.
    assert audit(in_mode("true_fp16"), small, small)[0].underflow == 1
    assert audit(in_mode("fp16_acc32"), small, small)[0].underflow == 0


def test_values_lost_in_a_cast_before_any_gemm_are_found():
    def loss(w, scale):
        with jax.named_scope("head"):
            out = layer("layer", jnp.asarray(X, jnp.float16), w.astype(jnp.float16), "fp16_acc32")
            return (out.astype(jnp.float32) * W).sum() * scale

    worst = audit(jax.grad(loss), W, 1e-9)[0]
    assert (worst.path, worst.role, worst.error, worst.underflow) == ("head", "cast", 1, 1)
    assert "cast" not in {row.role for row in audit(jax.grad(loss), W, 1.0)}


def test_a_gemm_is_not_blamed_for_nan_operands():
    report = audit(lambda x: (layer("fed", x * np.nan, W, "bf16"), layer("fine", x, W, "bf16")), X)
    assert [row.path for row in report] == ["fine", "fed"]
    assert math.isnan(report[1].error)
    assert "bad input" in str(report)


def test_sees_inside_jit_scan_cond_and_remat():
    @jax.jit
    def model(x, scales):
        def step(x, scale):
            return x, jax.checkpoint(lambda x: layer("looped", x * scale, W, "fp16_acc32"))(x)

        x = jax.lax.scan(step, x, scales)[1][0]
        return jax.lax.cond(scales[0] > 0, lambda: layer("taken", x, W), lambda: layer("no", x, W))

    looped, taken = audit(model, X, np.float32([1, 1e6, 1]))
    assert (looped.path, looped.error) == ("looped", math.inf)
    assert (taken.path, taken.mode) == ("taken", "auto")


def test_sees_inside_fused_operations(fake_kernels):
    x, up, bias = np.float16(normal(128, 64)), normal(64, 64) / 8, np.zeros(64, np.float32)

    def loss(x, up, down):
        return fp16gemm.feed_forward(x, up, bias, down, precision="true_fp16").sum()

    gradient = jax.grad(loss, argnums=(0, 1, 2))
    assert "fp16gemm_fused" in str(jax.make_jaxpr(gradient)(x, up, up))
    gemms = [row for row in audit(gradient, x, up, up) if row.mode]
    assert sorted(row.role for row in gemms) == sorted(["forward", "input_grad", "weight_grad"] * 2)
    assert all(row.error < 3e-3 for row in gemms)


@pytest.mark.parametrize("kind", ["explicit", "shard_map"])
def test_sharded_operands(kind):
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    x = X.copy()
    x[-1, 0] = 1e5  # In the second shard.
    function = in_mode("true_fp16")
    if kind == "shard_map":
        function = jax.shard_map(function, in_specs=(P("x"), P()), out_specs=P("x"))
    with jax.set_mesh(mesh), fp16gemm.use_backend("emulate"):
        (row,) = audit(jax.jit(function), jax.device_put(x, NamedSharding(mesh, P("x"))), W)
    assert row.error == math.inf


def test_a_gradient_inside_shard_map(on_cpu):
    def loss(w, x):
        return in_mode("true_fp16")(x, w).mean()

    mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    step = jax.shard_map(jax.grad(loss), mesh=mesh, in_specs=(P(), P("x")), out_specs=P())
    with fp16gemm.use_backend("emulate"):
        roles = [row.role for row in audit(step, W, X) if row.mode]
    assert sorted(roles) == ["forward", "weight_grad"]


def test_changes_and_donates_nothing():
    model = nnx.Sequential(
        nnx.Linear(32, 32, rngs=nnx.Rngs(0)), nnx.BatchNorm(32, rngs=nnx.Rngs(0))
    )
    (row,) = audit(model, X)
    assert row.path == "Sequential/layers/0"
    assert not model.layers[1].mean[...].any()
    w = jnp.asarray(W)
    audit(jax.jit(lambda w: layer("layer", X, w), donate_argnums=0), w)
    assert not w.is_deleted()


@pytest.mark.needs_mode("bf16")
def test_rules_are_the_cheapest_that_meet_the_budget():
    def loss(w, x):
        # One is easy, one has a long sum, and one leaves fp16's range. All are stock JAX.
        with jax.named_scope("block[0]"):
            easy = jnp.dot(x[:32], w)
            with jax.named_scope("huge"):
                huge = jnp.dot(x[:32] * 1e6, w) / 1e6
        with jax.named_scope("tall"):
            tall = jnp.dot(x, w)
        return jnp.sin(easy).sum() + jnp.sin(huge).sum() + jnp.sin(tall).sum()

    x = normal(4096, 32)
    report = audit(jax.grad(loss), W, x, budget=1e-3)
    assert report.rules == {
        "block[[]0]/huge": "tf32",
        "block[[]0]": "true_fp16",
        "tall": "true_fp16,weight_grad=fp16_acc32",
    }
    assert not report.over_budget
    assert "    'tall': 'true_fp16,weight_grad=fp16_acc32'," in str(report)
    applied = audit(jax.grad(fp16gemm.with_precision(loss, report.rules)), W, x)
    assert len(applied) == 6
    assert all(1e-4 < row.error <= 1e-3 for row in applied)


def test_rules_leave_room_for_the_next_batch():
    error = relative_error(in_mode("true_fp16")(X, W), np.float64(X) @ np.float64(W))
    assert audit(jnp.matmul, X, W, budget=1.2 * error).rules == {"*": "true_fp16"}
    assert audit(jnp.matmul, X, W, budget=1.05 * error).rules != {"*": "true_fp16"}


def test_a_budget_that_no_mode_meets_is_reported():
    assert audit(jnp.matmul, X, W, budget=1e-6).rules == {"*": "fp16x3"}
    report = audit(in_mode("true_fp16"), np.float16(X), np.float16(W), budget=1e-6)
    assert (report.rules, report.over_budget) == ({"layer": "fp32"}, (("layer", "forward"),))
    assert "No mode meets it" in str(report)


def test_proposes_only_modes_that_the_back_end_has():
    with fp16gemm.use_backend("emulate:v100"):
        assert audit(jnp.matmul, X * 1e6, W, budget=1e-2).rules == {"*": "fp16x3"}


def test_says_what_it_cannot_measure():
    def convolve(x):
        with jax.named_scope("stem"):
            return jnp.convolve(x, x)

    report = audit(convolve, X[0])
    assert (report.rows, report.unmeasured) == ((), ("stem",))


def test_bad_calls_are_named():
    with pytest.raises(TypeError, match="function first"):
        audit(X, jnp.matmul)
    with pytest.raises(TypeError, match="real values"):
        audit(jnp.matmul, jax.ShapeDtypeStruct((32, 32), jnp.float32), W)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda x: audit(jnp.matmul, x, W))(X)
    for budget in (0, math.nan, "1e-3"):
        with pytest.raises(ValueError, match="budget is a relative error"):
            audit(jnp.matmul, X, W, budget=budget)
