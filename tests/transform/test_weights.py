"""`with_precision` gives `weight_grad` to the gradient that sums over the batch, on either side."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from fp16gemm import explain, with_precision
from tests.support import stock_models
from tests.support.fixtures import on_cpu  # noqa: F401
from tests.support.oracle import SWAMPING

pytestmark = [pytest.mark.usefixtures("on_cpu"), pytest.mark.filterwarnings("error::UserWarning")]

BATCH, WIDTH = 3, 8
POLICY = "tf32,input_grad=bf16,weight_grad=fp32"
X, W = np.ones((BATCH, WIDTH), np.float32), np.ones((WIDTH, WIDTH), np.float32)


@pytest.mark.parametrize("closed_over", [False, True])
@pytest.mark.parametrize("gradient_inside", [False, True])
def test_equinox_linear_sums_its_weight_gradient_in_the_policys_mode(closed_over, gradient_inside):
    eqx = pytest.importorskip("equinox")
    layer = eqx.nn.Linear(1, 1, use_bias=False, key=jax.random.key(0))
    batch = jnp.asarray(SWAMPING).reshape(-1, 1)

    def wrap(function, m):
        policy = "true_fp16,weight_grad=fp16_acc32"
        if closed_over:
            return with_precision(lambda x: function(m, x), policy)(batch)
        return with_precision(function, policy)(m, batch)

    def loss(m, x):
        return jax.vmap(m)(x).sum()

    if gradient_inside:
        gradient = wrap(jax.grad(loss), layer)
    else:
        gradient = jax.grad(lambda m: wrap(loss, m))(layer)
    assert gradient.weight[0, 0] == 2071.96875


def left(w, x):
    return jnp.tanh(w @ x.T).T


def right(w, x):
    return jnp.tanh(x @ w)


def updated(w, x):
    return right(w - jnp.tanh(x.T @ lax.stop_gradient(right(w, x))), x)


PROGRAMS = {
    "left": left,
    "right": right,
    "both": lambda w, x: left(w, right(w, left(w, x))),
    "einsum": lambda w, x: jnp.einsum("oi,bi->bo", w, x),
    "cast and scaled": lambda w, x: left((w / jnp.abs(w).max(0)).astype("bfloat16"), x),
    "jit": lambda w, x: jax.jit(left)(w, jax.jit(right)(w, x)),
    "remat": lambda w, x: jax.checkpoint(lambda w, x: w @ left(w, x).T)(w, x),
    "scan": lambda w, x: lax.scan(lambda x, w: (left(w, x), None), x, jnp.stack([w, w]))[0],
    "cond": lambda w, x: lax.cond(x[0, 0] > 0, left, right, w, x),
    "ensemble": lambda w, x: jax.vmap(left)(jnp.stack([w, w]), jnp.stack([x, x])),
    "data named for the model": lambda a, model_inputs: right(a, model_inputs[None]),
    "weights of samples": lambda a, sample_weights: right(a, sample_weights[None]),
    "no telling names": lambda a, b: jax.vmap(lambda v: a @ jnp.tanh(a @ v))(b),
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("gradient_inside", [False, True])
def test_the_gradient_that_sums_over_the_batch_is_the_weights(name, gradient_inside):
    program = PROGRAMS[name]
    if gradient_inside:
        loss = jax.grad(lambda *args: program(*args).sum(), (0, 1))
        loss.__wrapped__ = program  # For its arguments' names.
        step = with_precision(loss, POLICY)
    else:
        step = jax.grad(lambda *args: with_precision(program, POLICY)(*args).sum(), (0, 1))
    found = {(row.shape[3], row.mode) for row in explain(step, W, X) if row.role != "forward"}
    assert found == {(BATCH, "fp32"), (WIDTH, "bf16")}


def test_a_weight_stays_one_after_an_update():
    step = jax.grad(lambda w: with_precision(updated, POLICY)(w, X).sum())
    assert [(row.shape[3], row.mode) for row in explain(step, W)][3] == (BATCH, "fp32")


def test_a_product_of_two_activations_has_no_weight():
    def scores(w, x):
        return (right(w, x) @ left(w, x).T).sum()

    rows = explain(jax.grad(with_precision(scores, POLICY)), W, X)
    assert [row.role for row in rows].count("weight_grad") == 2


def test_it_warns_if_it_cannot_tell_and_the_modes_differ():
    with pytest.warns(UserWarning, match="cannot tell which operand.*is the weight"):
        with_precision(lambda a, b: a @ b, POLICY)(X, W)
    with warnings.catch_warnings(action="error"):
        with_precision(lambda a, b: a @ b, "tf32,input_grad=bf16,weight_grad=bf16")(X, W)


def test_stock_flax_models_leave_no_doubt():
    linen_args = stock_models.linen_variables(), jax.random.key(0)
    for loss, args in [
        (stock_models.linen_loss, linen_args),
        (stock_models.nnx_loss, (stock_models.nnx_transformer(),)),
    ]:
        rows = explain(with_precision(loss, POLICY), *args)
        assert {row.mode for row in rows} == {"tf32"}


@pytest.mark.parametrize("policy", [POLICY, "fp8"])
def test_it_warns_of_a_batched_operand_that_may_be_a_weight(policy):
    with pytest.warns(UserWarning, match="cannot tell which operand.*takes neither"):
        mixture = with_precision(lambda experts, x: x @ experts, policy)
        explain(mixture, np.stack([W, W]), np.stack([X, X]))


def test_a_batch_may_have_a_field_called_weight():
    def loss(theta, batch):
        return (batch["weight"] @ theta).sum()

    rows = explain(jax.grad(with_precision(loss, POLICY)), W, {"weight": X[None]})
    assert [(row.shape[3], row.mode) for row in rows if row.role != "forward"] == [(BATCH, "fp32")]
