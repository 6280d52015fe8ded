"""One step of training or evaluation, on one device or data parallel over many."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax import lax
from jax.sharding import Mesh, PartitionSpec
from jax.typing import ArrayLike

from fp16gemm import LossScale
from fp16gemm.toolkit import guarded_update

from ..encoders.inputs import Batch
from ..encoders.modules import Model
from ..encoders.tensor_names import Params
from ..tasks import TASKS
from ..tasks.task import Task

Metrics: TypeAlias = dict[str, jax.Array]
DATA_AXIS = "data"


def global_norm(tree: optax.Updates) -> jax.Array:
    """optax's norm, in one pass for each shape. A pass for each tensor costs 2% of a GPU's step."""
    squares: dict[tuple[int, ...], Any] = {}
    for leaf in jax.tree.leaves(tree):
        squares[leaf.shape] = squares.get(leaf.shape, 0) + leaf * leaf
    return jnp.sqrt(sum(map(jnp.sum, squares.values())))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class OptimizerConfig:
    """AdamW with clipping, and a rate that rises and then falls to zero in straight lines."""

    learning_rate: float = 1e-4
    warmup_steps: int = 100
    total_steps: int = 1000
    weight_decay: float = 0.01
    clip_norm: float = 1.0

    def as_arrays(self) -> OptimizerConfig:
        """With dtypes that do not depend on how a number was typed, or on JAX's 64-bit mode."""
        dtypes = {"warmup_steps": np.int32, "total_steps": np.int32}
        fields = dataclasses.asdict(self).items()
        arrays: Any = {name: np.asarray(x, dtypes.get(name, np.float32)) for name, x in fields}
        return OptimizerConfig(**arrays)

    def schedule(self, updates: ArrayLike) -> jax.Array:
        rising = (updates + 1) / jnp.maximum(self.warmup_steps, 1)
        decay_steps = jnp.maximum(self.total_steps - self.warmup_steps, 1)
        falling = (self.total_steps - updates) / decay_steps
        return self.learning_rate * jnp.clip(jnp.minimum(rising, falling), 0, 1)

    def build(self) -> optax.GradientTransformation:
        def is_matrix(params: Params) -> Any:
            return jax.tree.map(lambda p: p.ndim > 1, params)

        def clip(grads: Any, _: Any) -> Any:
            return optax.tree.scale(jnp.minimum(self.clip_norm / global_norm(grads), 1), grads)

        adamw = optax.adamw(self.schedule, eps=1e-6, weight_decay=self.weight_decay, mask=is_matrix)
        return optax.chain(optax.stateless(clip), adamw)


class TrainState(struct.PyTreeNode):
    step: jax.Array  # Skipped steps count too.
    params: Params
    opt_state: optax.OptState
    loss_scale: LossScale
    key: jax.Array  # Raw key data. A step's dropout depends on it and on `step` alone.


def init_state(
    model: Model, optimizer: OptimizerConfig, seed: int, params: Params | None = None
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


def outputs_in_pieces(
    task: Task, model: Model, params: Params, batch: Batch, key: jax.Array | None, pieces: int
) -> jax.Array:
    """`task.outputs`, with the activations of only one piece of the rows alive at a time.

    Its gradient is a gradient cache: the outputs' gradients are computed first, and then each piece
    runs again, with the same key and so the same dropout, to carry its share back to the weights.
    """
    if pieces == 1:
        return task.outputs(model, params, batch, key)
    rows = len(batch["token_ids"])
    # The last piece is filled up with the first rows, whose second outputs are dropped.
    places = np.resize(np.arange(rows), (pieces, math.ceil(rows / pieces)))
    parts = jax.tree.map(lambda x: x[places], batch)
    piece = jax.checkpoint(lambda x: task.outputs(model, params, *x), prevent_cse=False)
    keys = None if key is None else jax.random.split(key, pieces)
    return lax.collapse(lax.map(piece, (parts, keys)), 0, 2)[:rows]


def _pieces(batch: Batch, at_least: int, piece_tokens: int | None) -> int:
    tokens = batch["token_ids"].size
    return min(max(at_least, math.ceil(tokens / (piece_tokens or tokens))), len(batch["token_ids"]))


def make_train_step(
    model: Model,
    optimizer: OptimizerConfig,
    mesh: Mesh | None = None,
    accumulation: int = 1,
    task: Task | None = None,
    piece_tokens: int | None = None,
) -> jax.stages.Wrapped:
    """A jitted `(state, batch) -> (state, metrics)` that donates the state.

    The loss is the mean over all labels of the batch, however it is split among devices and
    `accumulation` passes. Every device sees the same summed gradients, so all skip together.

    Args:
        model: What is trained.
        optimizer: The recipe, unless the step is called with another as a third argument.
        mesh: The devices, if there are several.
        accumulation: In how many passes each device computes its rows.
        task: By default, the first in `TASKS` that has the model's head.
        piece_tokens: The most tokens in a pass, for a task that compares a batch's examples.
    """
    task = task or next(task for task in TASKS.values() if isinstance(model, task.head))

    def step(
        shared: tuple[TrainState, OptimizerConfig], batch: Batch, axis: str | None
    ) -> tuple[TrainState, Metrics]:
        state, recipe = shared
        count = _total(task.count(batch), axis)
        count = jnp.where(count > 0, count, 1)
        key = jax.random.fold_in(jax.random.wrap_key_data(state.key), state.step)
        if axis is not None:
            key = jax.random.fold_in(key, lax.axis_index(axis))

        def compared_loss(model: Model, params: Params, batch: Batch, key: jax.Array) -> jax.Array:
            """Summing the parts' losses would compare each example with its own part alone."""
            pieces = _pieces(batch, accumulation, piece_tokens)
            both = outputs_in_pieces(task, model, params, batch, key, pieces), batch["labels"]
            if axis is None:
                return task.losses(*both).sum()
            # Every device computes the whole loss, and the devices' results are summed.
            return task.losses(*lax.all_gather(both, axis, tiled=True)).sum() / lax.axis_size(axis)

        def scaled_loss(params: Params, part: Batch, key: jax.Array) -> tuple[jax.Array, jax.Array]:
            summed = compared_loss if task.compares_examples else task.loss
            loss = summed(model, params, part, key) / count
            return state.loss_scale.scale_loss(loss), loss.astype(jnp.float32)

        gradients = jax.grad(scaled_loss, has_aux=True)
        if accumulation == 1 or task.compares_examples:
            result = gradients(state.params, batch, key)
        else:
            parts = jax.tree.map(lambda x: x.reshape(accumulation, -1, *x.shape[1:]), batch)
            result, _ = lax.scan(
                lambda total, part: (optax.tree.add(total, gradients(state.params, *part)), None),
                (optax.tree.zeros_like(state.params), jnp.zeros((), jnp.float32)),
                (parts, jax.random.split(key, accumulation)),
            )
        grads, loss = _total(result, axis)

        update = guarded_update(
            state.loss_scale,
            recipe.build(),
            grads,
            state.opt_state,
            state.params,
            norm_fn=global_norm,  # which clipping takes too, so that one pass serves both
        )
        metrics = {
            "loss": loss,
            "loss_scale": state.loss_scale.scale,
            "skipped": update.skipped,
            "grad_norm": update.grad_norm,
        }
        params = optax.apply_updates(state.params, update.updates)
        stepped = TrainState(state.step + 1, params, update.opt_state, update.loss_scale, state.key)
        return stepped, metrics

    def train_step(
        state: TrainState, batch: Batch, recipe: OptimizerConfig | None = None
    ) -> tuple[TrainState, Metrics]:
        return _data_parallel(step, mesh)((state, recipe or optimizer.as_arrays()), batch)

    return jax.jit(train_step, donate_argnums=0)


def make_eval_step(
    model: Model, task: Task, mesh: Mesh | None = None, piece_tokens: int | None = None
) -> jax.stages.Wrapped:
    """A jitted `(params, batch) -> task.tally(...)` of the whole batch, without dropout."""

    def step(params: Params, batch: Batch, axis: str | None) -> Metrics:
        pieces = _pieces(batch, 1, piece_tokens)
        tally = task.tally(outputs_in_pieces(task, model, params, batch, None, pieces), batch)
        if axis is None:
            return tally
        return {
            name: lax.psum(x, axis)
            if name.endswith("_sum")
            else lax.all_gather(x, axis, tiled=True)
            for name, x in tally.items()
        }

    return jax.jit(_data_parallel(step, mesh))
