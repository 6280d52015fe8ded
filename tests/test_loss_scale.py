import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from fp16gemm import LossScale, matmul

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
