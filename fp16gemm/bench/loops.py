"""The loops that a user would write around a model: to train it, to run it, and to decode."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.typing import DTypeLike

import fp16gemm
from fp16gemm.models.encoders.inputs import Batch

from ..precision import Mode
from .timing import Program, Result, lower

WAYS = {
    "trainer": "the step of `fp16gemm train`",
    "wrapped": "stock Flax code in bf16, wrapped in `with_precision`",
    "import": "stock Flax code with its import changed",
    "blocks": "a model built on `Transformer` and `linear_cross_entropy`",
    "qk-norm": "the same with `qk_norm`",
    "lora": "the same with adapters of rank 16, on frozen weights in the activations' dtype",
}
# Makes a program of a model and a batch: in a mode or, with None, as stock Flax runs it.
Loop: TypeAlias = Callable[[Result, Any, Batch, Mode | None], Program]


def random_weights(shapes: Any, dtype: DTypeLike = np.float32) -> Any:
    """Weights of the usual size. A model's own initialisers would take long to compile."""
    run = np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(np.float32)

    def weight(path: Any, like: jax.ShapeDtypeStruct) -> jax.Array:
        values = np.resize(run, like.shape) + np.float32(path[-1].key == "scale")
        return jnp.asarray(values.astype(dtype))

    return jax.tree.map_with_path(weight, shapes)


class Wrapped:
    """A stock linen model whose `apply` is wrapped in a mode, with no other change."""

    def __init__(self, model: Any, mode: Mode) -> None:
        self.init, self.dtype = model.init, model.dtype
        self.apply = fp16gemm.with_precision(model.apply, mode, dtype=mode.activation_dtype)


def stepping(facts: Result, step: Any, state: Any, batch: Batch) -> Program:
    """A program that repeats a jitted `(state, batch) -> (state, metrics)`."""

    def start(compiled: jax.stages.Compiled) -> Callable[[], Any]:
        def run() -> Any:
            nonlocal state
            state, metrics = compiled(state, batch)
            return metrics

        return run

    return lower(facts, step, (state, batch), start)


def _trained_and_frozen(model: Any, batch: Batch) -> tuple[Any, Any]:
    """Random weights, by their paths. A model that has adapters trains only those."""
    shapes = jax.eval_shape(model.init, jax.random.key(0), batch)
    params = flatten_dict(random_weights(shapes))
    if not (adapters := {path: w for path, w in params.items() if path[-1].startswith("lora_")}):
        return params, {}
    return adapters, {
        path: w.astype(model.dtype) for path, w in params.items() if path not in adapters
    }


def training(facts: Result, model: Any, batch: Batch, mode: Mode | None) -> Program:
    """One jitted step with plain optax, for a model that returns its loss."""
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-4, weight_decay=0.01))
    is_scaled = mode is not None and mode.dtype == jnp.float16
    if is_scaled:
        optimizer = fp16gemm.with_loss_scale(optimizer)

    def step(state: Any, batch: Batch) -> tuple[Any, jax.Array]:
        params, frozen, opt_state, key = state
        key, dropout_key = jax.random.split(key)

        def loss(params: Any) -> jax.Array:
            variables = unflatten_dict(params | frozen)
            value: Any = model.apply(variables, batch, rngs={"dropout": dropout_key})
            return fp16gemm.scale_loss(value, opt_state) if is_scaled else value

        value, grads = jax.value_and_grad(loss)(params)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), frozen, opt_state, key), value

    with fp16gemm.use_precision(mode):
        params, frozen = _trained_and_frozen(model, batch)
        state = params, frozen, optimizer.init(params), jax.random.key(0)
        return stepping(facts, jax.jit(step, donate_argnums=0), state, batch)


def forward(facts: Result, model: Any, batch: Batch, mode: Mode | None) -> Program:
    """The loss alone, from weights that are stored in the activations' dtype."""

    def step(params: Any, batch: Batch) -> tuple[Any, jax.Array]:
        return params, model.apply(params, batch)

    with fp16gemm.use_precision(mode):
        params = random_weights(jax.eval_shape(model.init, jax.random.key(0), batch), model.dtype)
        return stepping(facts, jax.jit(step, donate_argnums=0), params, batch)


def decoding(facts: Result, model: Any, batch: Batch, mode: Mode | None) -> Program:
    """Predicts from each row's last token, again and again, with the others in the cache."""
    model, tokens = model.clone(decode=True), batch["token_ids"]

    def extend(params: Any, cache: Any, batch: Batch) -> tuple[jax.Array, Any]:
        following, changed = model.apply({"params": params, "cache": cache}, batch, mutable="cache")
        return following, changed["cache"]

    def step(state: Any, batch: Batch) -> tuple[Any, jax.Array]:
        params, before = state
        following, after = extend(params, before, batch)
        # Keys and values are written, but the counters go back, so that every step is alike.
        rewound = jax.tree.map(lambda a, b: a if a.dtype.kind in "ib" else b, before, after)
        return (params, rewound), following

    with fp16gemm.use_precision(mode):
        shapes = jax.eval_shape(model.init, jax.random.key(0), batch)
        params = random_weights(shapes["params"], model.dtype)
        empty = jax.tree.map(jnp.zeros_like, shapes["cache"])
        _, cache = jax.jit(extend, donate_argnums=1)(params, empty, {"token_ids": tokens[:, :-1]})
        last = {"token_ids": tokens[:, -1:]}
        return stepping(facts, jax.jit(step, donate_argnums=0), (params, cache), last)
