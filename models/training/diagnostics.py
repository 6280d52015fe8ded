"""`--profile` and `--audit`: looks at a run's step that leave the run's result as it is."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import fp16gemm

from .experiment import Experiment
from .loop import Loop


def profile_step(loop: Loop, directory: Path) -> str:
    from fp16gemm.tools.profile import profile

    state, batch = jax.tree.map(jnp.copy, loop.state), loop.batch(0)  # a step consumes its state

    def run_step() -> Any:
        nonlocal state
        state, metrics = loop.step(state, batch)
        return metrics

    return profile(run_step, directory)


def audit_step(experiment: Experiment, loop: Loop) -> str:
    """Audit the GEMMs behind one device's share of the next batch."""
    settings, model, task = experiment.settings, experiment.model, experiment.task
    params, loss_scale = jax.device_get((loop.state.params, loop.state.loss_scale))
    batch = experiment.data.batch(experiment.first_step)
    count = max(int(task.count(jnp.asarray(batch["labels"]))), 1)
    rows = settings.batch_size // (experiment.devices.count * settings.accumulation)
    key = jax.random.key(settings.seed)

    def scaled_loss(params: Any, batch: Any) -> jax.Array:
        logits = task.logits(model, params, batch, key)
        return loss_scale.scale_loss(task.loss(logits, batch["labels"]) / count)

    share = {name: value[:rows] for name, value in batch.items()}
    return str(fp16gemm.audit(jax.grad(scaled_loss), params, share))
