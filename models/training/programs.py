"""A run's compiled programs, and the one array a step that goes each way between host and device.

A transfer costs the host the same whatever its size, and a short step waits for the host.
"""

import concurrent.futures
import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fp16gemm.tools.explain import Explanation, explain_jaxpr

from ..encoders.tensor_names import Params
from ..tasks.task import Batch
from .experiment import Experiment
from .step import OptimizerConfig, TrainState, make_eval_step, make_train_step

_METRICS = ("loss", "loss_scale", "skipped", "grad_norm", "real_tokens")


class Layout(NamedTuple):
    """Where each array of a batch lies in one int32 array, (rows, columns)."""

    fields: tuple[tuple[str, tuple[int, ...], np.dtype], ...]  # name, shape of a row, dtype

    @classmethod
    def of(cls, batch: Batch) -> Self:
        return cls(tuple((name, x.shape[1:], x.dtype) for name, x in sorted(batch.items())))

    @staticmethod
    def join(batch: Batch) -> np.ndarray:
        """On the host. Floats travel as their bits."""
        parts = [x.reshape(len(x), -1) for _, x in sorted(batch.items())]
        bits = [x.view(np.int32) if x.dtype == np.float32 else x for x in parts]
        return np.concatenate(bits, axis=1, dtype=np.int32)

    def split(self, joined: jax.Array) -> dict[str, jax.Array]:
        """On the device."""
        batch, start = {}, 0
        for name, shape, dtype in self.fields:
            x = joined[:, start : (start := start + math.prod(shape))].reshape(-1, *shape)
            is_float = dtype == np.float32
            batch[name] = lax.bitcast_convert_type(x, dtype) if is_float else x.astype(dtype)
        return batch


class Programs:
    """The training step for each shape of batch, and the evaluation step.

    The constructor traces them, and `compiling` makes them callable. Everything that a run needs
    is compiled before its first step, because Ctrl-C also kills a GPU's compiler, and the run
    would end unsaved.

    Attributes:
        explanation: What the training step runs on.
        memory_bytes: The most that a step needs on one device, if the compiler tells.
    """

    def __init__(self, experiment: Experiment) -> None:
        self._devices = devices = experiment.devices
        model, task, accumulation = (
            experiment.model,
            experiment.task,
            experiment.settings.accumulation,
        )
        # As an argument, the recipe is no part of the program, so a new one compiles nothing.
        self._optimizer = devices.replicate(experiment.optimizer.as_arrays())
        train = make_train_step(model, experiment.optimizer, devices.mesh, accumulation, task)
        evaluate = make_eval_step(model, devices.mesh, task)

        @functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
        def train_step(
            layout: Layout, state: TrainState, joined: jax.Array, optimizer: OptimizerConfig
        ) -> tuple[TrainState, jax.Array]:
            batch = layout.split(joined)
            state, metrics = train(state, batch, optimizer)
            metrics["real_tokens"] = (batch["segment_ids"] != 0).sum()
            return state, jnp.stack([metrics[name].astype(jnp.float32) for name in _METRICS])

        @functools.partial(jax.jit, static_argnums=0)
        def eval_step(layout: Layout, params: Params, joined: jax.Array) -> dict[str, jax.Array]:
            return evaluate(params, layout.split(joined))

        state = devices.describe_replicated(experiment.state_shapes)
        steps = range(experiment.first_step, experiment.optimizer.total_steps)
        self._traced = {}
        for batch in experiment.batches.samples(steps):
            joined = self.put(batch)
            traced = train_step.trace(Layout.of(batch), state, joined, self._optimizer)
            self._traced[joined.shape] = traced
        held_out = next(experiment.batches.held_out())
        self._traced_eval = eval_step.trace(Layout.of(held_out), state.params, self.put(held_out))

        explanations = [explain_jaxpr(traced.jaxpr) for traced in self._traced.values()]
        self.explanation = Explanation(
            (row for explanation in explanations for row in explanation),
            (op for explanation in explanations for op in explanation.operations),
        )
        self.memory_bytes: int | None = None

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        """Compile all programs side by side, while the body runs."""
        # Lowering may time kernels, so it ends before anything else uses the device.
        lowered = [traced.lower() for traced in (*self._traced.values(), self._traced_eval)]
        with concurrent.futures.ThreadPoolExecutor(len(lowered), "compiler") as pool:
            futures = [pool.submit(program.compile) for program in lowered]
            yield
            *steps, self._eval_step = (future.result() for future in futures)
        self._steps = dict(zip(self._traced, steps, strict=True))
        self.memory_bytes = max(self._devices.check_step_fits(step) or 0 for step in steps) or None

    def put(self, batch: Batch) -> jax.Array:
        """Send a batch to the devices, as `step` takes it."""
        return self._devices.split(Layout.join(batch))

    def step(self, state: TrainState, batch: jax.Array) -> tuple[TrainState, jax.Array]:
        """Start one step, which consumes `state`. The second result is for `read_metrics`."""
        return self._steps[batch.shape](state, batch, self._optimizer)

    def tally(self, params: Params, batch: Batch) -> dict[str, jax.Array]:
        """Start the evaluation of one held-out batch."""
        return self._eval_step(params, self.put(batch))


def read_metrics(metrics: jax.Array) -> dict[str, Any]:
    """Wait for a step, and return its metrics by name."""
    values = dict(zip(_METRICS, np.asarray(metrics).tolist(), strict=True))
    return values | {"skipped": bool(values["skipped"]), "real_tokens": int(values["real_tokens"])}
