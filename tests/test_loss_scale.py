import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from flax.training.train_state import TrainState

from fp16gemm import LossScale, matmul, scale_loss, with_loss_scale

ADAM = optax.adam(0.1)
PARAMS = {"w": np.float32([1, 2])}


@jax.jit
def step(state, grads):
    params, opt_state, loss_scale = state
    return loss_scale.apply_gradients(ADAM, {"w": grads * loss_scale.scale}, opt_state, params)


def start(**options):
    return PARAMS, ADAM.init(PARAMS), LossScale(**options)


def test_scaling_saves_a_gradient_from_underflow():
    def gradient(loss_scale):
        def loss(w):
            return loss_scale.scale_loss(matmul(jnp.ones(1), w, precision="true_fp16") * 2.0**-30)

        return loss_scale.unscale(jax.grad(loss)(jnp.ones(1)))

    assert gradient(LossScale(scale=1.0)) == 0
    assert gradient(LossScale()) == 2.0**-30


def test_good_step_is_optaxs():
    grads = np.float32([0.5, -3])
    updates, opt_state = ADAM.update({"w": grads}, ADAM.init(PARAMS))
    expected = optax.apply_updates(PARAMS, updates), opt_state
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, 1e-6), step(start(), grads)[:2], expected
    )


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_overflow_changes_nothing_and_is_counted(bad):
    before = step(start(), np.float32([1, 1]))
    after = step(before, np.float32([1, bad]))
    jax.tree.map(np.testing.assert_array_equal, after[:2], before[:2])
    assert (after[2].scale, after[2].skipped) == (2.0**14, 1)


def test_scale_grows_on_time():
    state, scales = start(scale=4.0, growth_interval=3), []
    for _ in range(6):
        state = step(state, np.float32([1, 1]))
        scales.append(state[2].scale)
    assert scales == [4, 4, 8, 8, 8, 16]


def test_scale_stays_finite():
    state = start(growth_interval=1, growth_factor=10.0)
    for _ in range(70):
        state = step(state, np.float32([1, 1]))
    assert (state[2].scale, state[2].skipped) == (2.0**24, 0)
    np.testing.assert_allclose(state[0]["w"], [-6, -5], atol=1e-3)


def test_dead_run_raises_with_weights_untouched():
    state = start()
    with pytest.raises(FloatingPointError, match="lowest loss scale"):
        for _ in range(30):
            state = step(state, np.float32([np.nan, 0]))
            state[2].check()
    assert state[2].skipped == 15 + 10
    jax.tree.map(np.testing.assert_array_equal, state[:2], start()[:2])


def test_only_fp16_modes_scale():
    assert LossScale.for_precision("bf16,weight_grad=fp16").scale == 2.0**15
    assert LossScale.for_precision("bf16").replace(growth_interval=1).adjust(True).scale == 1


def test_bad_setting():
    with pytest.raises(ValueError, match="growth_factor >= 1"):
        LossScale(growth_factor=0.5)
    with pytest.raises(ValueError, match="scale > 0"):
        LossScale(0)


def test_extra_arguments_reach_the_optimizer():
    polyak, grads = optax.polyak_sgd(), {"w": np.float32([4, 0])}
    params, *_ = LossScale(2.0).apply_gradients(
        polyak, grads, polyak.init(PARAMS), PARAMS, value=1.0
    )
    np.testing.assert_allclose(params["w"], [0.5, 2], rtol=1e-6)


def test_a_scale_may_be_a_large_python_int():
    state = step(start(scale=2**32, max_scale=2**40, growth_interval=1), np.float32([1, 1]))
    assert (state[2].scale, state[2].skipped) == (2.0**33, 0)


# Unscaled, this loss's gradient is 0 in fp16. SGD at this rate subtracts x from w.
TINY, SGD = 2.0**-30, optax.sgd(2.0**30, momentum=0.0)
BATCHES = np.float32([[1, 2], [np.inf, 0], [4, 8]])


def tiny_loss(w, x):
    return matmul(x, w, precision="true_fp16") * TINY


def with_optax(optimizer):
    @jax.jit
    def train(w, state, x):
        grads = jax.grad(lambda w: scale_loss(tiny_loss(w, x), state))(w)
        updates, state = optimizer.update(grads, state, w)
        return optax.apply_updates(w, updates), state

    w, state = jnp.zeros(2), optimizer.init(jnp.zeros(2))
    for x in BATCHES:
        w, state = train(w, state, x)
    return w, state


def with_train_state(optimizer):
    @jax.jit
    def train(state, x):
        grads = jax.grad(lambda p: scale_loss(tiny_loss(p["w"], x), state))(state.params)
        return state.apply_gradients(grads=grads)

    state = fresh = TrainState.create(apply_fn=None, params={"w": jnp.zeros(2)}, tx=optimizer)
    for x in BATCHES:
        state = train(serialization.from_bytes(fresh, serialization.to_bytes(state)), x)
    return state.params["w"], state.opt_state


def with_nnx(optimizer):
    @nnx.jit
    def train(model, optimizer, x):
        grads = nnx.grad(lambda m: scale_loss(tiny_loss(m["w"][...], x), optimizer))(model)
        optimizer.update(model, grads)

    model = nnx.Dict(w=nnx.Param(jnp.zeros(2)))
    optimizer = nnx.Optimizer(model, optimizer, wrt=nnx.Param)
    for x in BATCHES:
        train(model, optimizer, x)
    return model["w"][...], optimizer.opt_state


def with_equinox(optimizer):
    eqx = pytest.importorskip("equinox")

    class Model(eqx.Module):
        w: jax.Array
        name: str

    @eqx.filter_jit
    def train(model, state, x):
        grads = eqx.filter_grad(lambda m: scale_loss(tiny_loss(m.w, x), state))(model)
        updates, state = optimizer.update(grads, state, model)
        return eqx.apply_updates(model, updates), state

    model = Model(jnp.zeros(2), "not an array")
    state = optimizer.init(eqx.filter(model, eqx.is_array))
    for x in BATCHES:
        model, state = train(model, state, x)
    return model.w, eqx.filter(state, eqx.is_array)


@pytest.mark.parametrize("loop", [with_optax, with_train_state, with_nnx, with_equinox])
def test_the_transformation_scales_and_skips_in_any_loop(loop):
    w, state = loop(with_loss_scale(SGD))
    assert w.tolist() == [-5, -10]
    assert jax.tree.leaves(state.loss_scale)[:2] == [2.0**14, 1]
    state.loss_scale.check()


def test_accumulation_leaves_out_a_batch_that_overflows():
    w, state = with_optax(with_loss_scale(optax.MultiSteps(SGD, 2)))
    assert w.tolist() == [-2.5, -5] and state.inner_state.gradient_step == 1


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (optax.MultiSteps(with_loss_scale(SGD), 2), "make it the outermost"),
        (optax.chain(optax.clip(1.0), with_loss_scale(SGD)), "make it the outermost"),
        (SGD, "found no loss scale"),
    ],
)
def test_a_misplaced_or_missing_scale_raises(optimizer, message):
    with pytest.raises(ValueError, match=message):
        with_optax(optimizer)
