"""`--profile` and `--audit`: looks at a run's step that leave the run's result as it is."""

from pathlib import Path

import jax
import jax.numpy as jnp

import fp16gemm
from fp16gemm.toolkit import profile

from ..encoders.inputs import Batch
from ..encoders.tensor_names import Params
from .experiment import Experiment
from .loop import Loop


def profile_step(loop: Loop, step: int, directory: Path) -> str:
    """Profile the program that runs after `step` steps, on a copy of the state."""
    state, batch = jax.tree.map(jnp.copy, loop.state), loop.batch(step)  # a step consumes its state

    def run_step() -> jax.Array:
        nonlocal state
        state, metrics = loop.programs.step(state, batch)
        return metrics

    return profile(run_step, directory)


def audit_step(experiment: Experiment, loop: Loop) -> str:
    """Audit the GEMMs behind one device's share of the next batch."""
    settings, model, task = experiment.settings, experiment.model, experiment.task
    params, loss_scale = jax.device_get((loop.state.params, loop.state.loss_scale))
    batch = experiment.batches.train(experiment.first_step)
    count = float(task.count(batch)) or 1
    rows = len(batch["labels"]) // (experiment.devices.count * settings.accumulation)
    if task.compares_examples:  # its loss needs every row
        rows = len(batch["labels"])
    key = jax.random.key(settings.seed)

    def scaled_loss(params: Params, batch: Batch) -> jax.Array:
        return loss_scale.scale_loss(task.loss(model, params, batch, key) / count)

    share = {name: value[:rows] for name, value in batch.items()}
    return str(fp16gemm.audit(jax.grad(scaled_loss), params, share))
