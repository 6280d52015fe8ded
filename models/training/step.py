"""One step of training or evaluation, on one device or data parallel over many."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from fp16gemm import LossScale

from ..encoders.bert import Batch, BertForClassification, BertForMaskedLM

Model: TypeAlias = BertForMaskedLM | BertForClassification
Metrics: TypeAlias = dict[str, jax.Array]
DATA_AXIS = "data"


def global_norm(tree: Any) -> jax.Array:
    """optax's norm, in one pass for each shape. A pass for each tensor costs 2% of a GPU's step."""
    squares: dict[tuple[int, ...], Any] = {}
    for leaf in jax.tree.leaves(tree):
        squares[leaf.shape] = squares.get(leaf.shape, 0) + leaf * leaf
    return jnp.sqrt(sum(map(jnp.sum, squares.values())))


@dataclasses.dataclass(frozen=True)
class OptimizerConfig:
    """AdamW with clipping, and a rate that rises and then falls to zero in straight lines."""

    learning_rate: float = 1e-4
    warmup_steps: int = 100
    total_steps: int = 1000
    weight_decay: float = 0.01
    clip_norm: float = 1.0

    def schedule(self, updates: Any) -> jax.Array:
        rising = (updates + 1) / max(self.warmup_steps, 1)
        falling = (self.total_steps - updates) / max(self.total_steps - self.warmup_steps, 1)
        return self.learning_rate * jnp.clip(jnp.minimum(rising, falling), 0, 1)

    def build(self) -> optax.GradientTransformation:
        def is_matrix(params: Any) -> Any:
            return jax.tree.map(lambda p: p.ndim > 1, params)

        def clip(grads: Any, _: Any) -> Any:
            return optax.tree.scale(jnp.minimum(self.clip_norm / global_norm(grads), 1), grads)

        adamw = optax.adamw(self.schedule, eps=1e-6, weight_decay=self.weight_decay, mask=is_matrix)
        return optax.chain(optax.stateless(clip), adamw)


class TrainState(struct.PyTreeNode):
    step: jax.Array  # Skipped steps count too.
    params: Any
    opt_state: Any
    loss_scale: LossScale
    key: jax.Array  # Raw key data. A step's dropout depends on it and on `step` alone.


def init_state(
    model: Model, optimizer: OptimizerConfig, seed: int, params: Any = None
) -> TrainState:
    """A fresh state, with random weights unless `params` are given."""
    init_key, dropout_key = jax.random.split(jax.random.key(seed))
    if params is None:
        # Under one jit, every tensor would compile a random generator of its own.
        tokens = {"token_ids": jax.ShapeDtypeStruct((1, 1), jnp.int32)}
        params = model.lazy_init(init_key, tokens)["params"]
    params = jax.tree.map(jnp.array, params)  # A copy, because training donates it.
    return TrainState(
        step=jnp.zeros((), jnp.int32),
        params=params,
        opt_state=optimizer.build().init(params),
        loss_scale=jax.tree.map(jnp.array, LossScale.for_precision(model.policy)),
        key=jax.random.key_data(dropout_key),
    )


def _pick(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return jnp.take_along_axis(logits, labels[..., None], axis=-1, mode="clip")[..., 0]


@jax.custom_jvp
def _cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return jax.nn.logsumexp(logits, axis=-1) - _pick(logits, labels)


@_cross_entropy.defjvp
def _cross_entropy_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    # Autodiff would scatter into an fp32 copy of the logits. This fuses into one pass.
    logits, labels = primals
    log_total = jax.nn.logsumexp(logits, axis=-1)
    truth = jax.nn.one_hot(labels, logits.shape[-1], dtype=logits.dtype)
    slope = jnp.exp(logits - log_total[..., None]) - truth
    return log_total - _pick(logits, labels), (slope * tangents[0]).sum(axis=-1)


def summed_loss(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Cross-entropy, summed over the labels that are not -1."""
    return jnp.where(labels >= 0, _cross_entropy(logits, labels), 0).sum()


def _data_parallel(function: Callable[..., Any], mesh: Mesh | None) -> Callable[..., Any]:
    """Calls `function(shared, batch, axis)` on each device's rows. `axis` is None on one device."""
    if mesh is None or mesh.size == 1:
        return lambda shared, batch: function(shared, batch, None)
    return jax.shard_map(
        lambda shared, batch: function(shared, batch, DATA_AXIS),
        mesh=mesh,
        in_specs=(PartitionSpec(), PartitionSpec(DATA_AXIS)),
        out_specs=PartitionSpec(),
        check_vma=False,  # So that gradients are summed once, in fp32, after accumulation.
    )


def _total(tree: Any, axis: str | None) -> Any:
    return tree if axis is None else lax.psum(tree, axis)


def make_train_step(
    model: Model, optimizer: OptimizerConfig, mesh: Mesh | None = None, accumulation: int = 1
) -> Any:
    """A jitted `(state, batch) -> (state, metrics)` that donates the state.

    The loss is the mean over all labels of the batch, however it is split among devices and
    `accumulation` passes. Every device sees the same summed gradients, so all skip together.
    """
    transformation = optimizer.build()
    options: Any = {"padded": True} if isinstance(model, BertForMaskedLM) else {}

    def step(state: TrainState, batch: Batch, axis: str | None) -> tuple[TrainState, Metrics]:
        count = jnp.maximum(_total((batch["labels"] >= 0).sum(), axis), 1)
        key = jax.random.fold_in(jax.random.wrap_key_data(state.key), state.step)
        if axis is not None:
            key = jax.random.fold_in(key, lax.axis_index(axis))

        def scaled_loss(params: Any, part: Batch, key: jax.Array) -> tuple[jax.Array, jax.Array]:
            logits: Any = model.apply(
                {"params": params}, part, train=True, rngs={"dropout": key}, **options
            )
            loss = summed_loss(logits, part["labels"]) / count
            return state.loss_scale.scale_loss(loss), loss.astype(jnp.float32)

        gradients = jax.grad(scaled_loss, has_aux=True)
        if accumulation == 1:
            result = gradients(state.params, batch, key)
        else:
            parts = jax.tree.map(lambda x: x.reshape(accumulation, -1, *x.shape[1:]), batch)
            result, _ = lax.scan(
                lambda total, part: (optax.tree.add(total, gradients(state.params, *part)), None),
                (optax.tree.zeros_like(state.params), jnp.zeros((), jnp.float32)),
                (parts, jax.random.split(key, accumulation)),
            )
        grads, loss = _total(result, axis)

        # `LossScale.apply_gradients`, but with the one norm that clipping takes too.
        grads = state.loss_scale.unscale(grads)
        finite = jnp.isfinite(norm := global_norm(grads))
        updates, opt_state = transformation.update(grads, state.opt_state, state.params)
        updated = optax.apply_updates(state.params, updates), opt_state
        params, opt_state = optax.tree.where(finite, updated, (state.params, state.opt_state))
        loss_scale = state.loss_scale.adjust(finite)
        metrics = {
            "loss": loss,
            "loss_scale": state.loss_scale.scale,
            "skipped": ~finite,
            "grad_norm": norm,
        }
        return TrainState(state.step + 1, params, opt_state, loss_scale, state.key), metrics

    return jax.jit(_data_parallel(step, mesh), donate_argnums=0)


def make_eval_step(model: Model, mesh: Mesh | None = None) -> Any:
    """A jitted `(params, batch) -> {loss_sum, correct, count}`, without dropout."""

    def step(params: Any, batch: Batch, axis: str | None) -> Metrics:
        logits: Any = model.apply({"params": params}, batch)
        labels = batch["labels"]
        metrics = {
            "loss_sum": summed_loss(logits, labels),
            "correct": (logits.argmax(axis=-1) == labels).sum(),
            "count": (labels >= 0).sum(),
        }
        return _total(metrics, axis)

    return jax.jit(_data_parallel(step, mesh))
