"""The training loop that a user would write: one jitted step, with plain optax."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

import fp16gemm
from fp16gemm.models.encoders.inputs import Batch

from ..precision import Mode
from .timing import Program, Result, lower

WAYS = {
    "trainer": "the step of `fp16gemm train`",
    "import": "stock Flax code with its import changed",
    "blocks": "a model built on `Transformer` and `linear_cross_entropy`",
}


def random_weights(shapes: Any) -> Any:
    """Weights of the usual size. A model's own initialisers would take long to compile."""
    run = np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(np.float32)

    def weight(path: Any, like: jax.ShapeDtypeStruct) -> jax.Array:
        return jnp.asarray(np.resize(run, like.shape) + np.float32(path[-1].key == "scale"))

    return jax.tree.map_with_path(weight, shapes)


def stepping(facts: Result, step: Any, state: Any, batch: Batch) -> Program:
    """A program that trains with a jitted `(state, batch) -> (state, metrics)`."""

    def start(compiled: jax.stages.Compiled) -> Callable[[], Any]:
        def run() -> Any:
            nonlocal state
            state, metrics = compiled(state, batch)
            return metrics

        return run

    return lower(facts, step, (state, batch), start)


def users_loop(facts: Result, model: nn.Module, batch: Batch, mode: Mode | None) -> Program:
    """Trains a model that returns its loss, in a mode or, with None, as stock Flax runs it."""
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-4, weight_decay=0.01))
    is_scaled = mode is not None and mode.dtype == jnp.float16
    if is_scaled:
        optimizer = fp16gemm.with_loss_scale(optimizer)

    def step(state: Any, batch: Batch) -> tuple[Any, jax.Array]:
        params, opt_state, key = state
        key, dropout_key = jax.random.split(key)

        def loss(params: Any) -> jax.Array:
            value: Any = model.apply(params, batch, rngs={"dropout": dropout_key})
            return fp16gemm.scale_loss(value, opt_state) if is_scaled else value

        value, grads = jax.value_and_grad(loss)(params)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state, key), value

    with fp16gemm.use_precision(mode):
        params = random_weights(jax.eval_shape(model.init, jax.random.key(0), batch))
        state = params, optimizer.init(params), jax.random.key(0)
        return stepping(facts, jax.jit(step, donate_argnums=0), state, batch)
