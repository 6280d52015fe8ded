"""A run's compiled programs, and the one array a step that goes each way between host and device.

A transfer costs the host the same whatever its size, and a short step waits for the host.
"""

import concurrent.futures
import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fp16gemm.toolkit import Explanation, explain_jaxpr, quick_compile

from ..encoders.inputs import Batch
from ..encoders.tensor_names import Params
from .devices import Rows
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


class _Program(NamedTuple):
    """A function of a layout and then `args`, some of which it consumes."""

    function: Callable[..., Any]
    layout: Layout
    args: tuple[Any, ...]
    donated: tuple[int, ...]

    def trace(self) -> jax.stages.Traced:
        step = functools.partial(self.function, self.layout)
        return jax.jit(step, donate_argnums=self.donated).trace(*self.args)


class Programs:
    """The training step for each shape of batch, and the evaluation step.

    The constructor traces them, and `compiling` makes them callable. Everything that a run needs
    is compiled before its first step, because Ctrl-C also kills a GPU's compiler, and the run
    would end unsaved.

    Attributes:
        explanations: What the training step runs on, for each shape of batch.
        explanation: All of those as one.
        memory_bytes: The most that a step needs on one device, if the compiler tells.
    """

    def __init__(self, experiment: Experiment) -> None:
        self._devices = devices = experiment.devices
        model, task = experiment.model, experiment.task
        accumulation, piece_tokens = experiment.settings.accumulation, experiment.piece_tokens
        # As an argument, the recipe is no part of the program, so a new one compiles nothing.
        self._optimizer = devices.replicate(experiment.optimizer.as_arrays())
        train = make_train_step(
            model, experiment.optimizer, devices.mesh, accumulation, task, piece_tokens
        )
        evaluate = make_eval_step(model, task, devices.mesh, piece_tokens)

        def train_step(
            layout: Layout, state: TrainState, joined: jax.Array, optimizer: OptimizerConfig
        ) -> tuple[TrainState, jax.Array]:
            batch = layout.split(joined)
            state, metrics = train(state, batch, optimizer)
            metrics["real_tokens"] = (batch["segment_ids"] != 0).sum()
            return state, jnp.stack([metrics[name].astype(jnp.float32) for name in _METRICS])

        def eval_step(layout: Layout, params: Params, joined: jax.Array) -> dict[str, jax.Array]:
            return evaluate(params, layout.split(joined))

        state = devices.describe_replicated(experiment.state_shapes)
        steps = range(experiment.first_step, experiment.optimizer.total_steps)
        samples, held_out = experiment.batches.samples(steps), next(experiment.batches.held_out())
        self._shapes = [Layout.join(batch).shape for batch in samples]
        self._programs = [
            _Program(train_step, Layout.of(batch), (state, self.put(batch), self._optimizer), (0,))
            for batch in samples
        ]
        eval_args = state.params, self.put(held_out)
        self._programs.append(_Program(eval_step, Layout.of(held_out), eval_args, ()))

        tokens = samples[0]["token_ids"].size // (devices.count * accumulation)
        self._is_small = quick_compile.suits(model.policy, tokens, model.config.hidden_size)
        self.explanations = explanations = [
            explain_jaxpr(traced.jaxpr) for traced in self._trace()[:-1]
        ]
        self.explanation = Explanation(
            (row for explanation in explanations for row in explanation),
            (op for explanation in explanations for op in explanation.operations),
        )
        self.memory_bytes: int | None = None

    def _trace(self) -> list[jax.stages.Traced]:
        """Only the first call takes long: JAX keeps the traces of the steps inside."""
        with quick_compile.tracing() if self._is_small else contextlib.nullcontext():
            return [program.trace() for program in self._programs]

    def _lower(self) -> list[jax.stages.Lowered]:
        return [traced.lower() for traced in self._trace()]

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        """Compile all programs side by side, while the body runs."""
        # Lowering may time kernels, so it ends before anything else uses the device.
        lowered = quick_compile.lowered(self._lower) if self._is_small else self._lower()
        options: Any = quick_compile.COMPILER_OPTIONS if self._is_small else None
        with concurrent.futures.ThreadPoolExecutor(len(lowered), "compiler") as pool:
            futures = [pool.submit(program.compile, options) for program in lowered]
            yield
            *steps, self._eval_step = (future.result() for future in futures)
        self._steps = dict(zip(self._shapes, steps, strict=True))
        self.memory_bytes = max(self._devices.check_step_fits(step) or 0 for step in steps) or None

    def put(self, batch: Batch) -> Rows:
        """A batch as `step` takes it."""
        return self._devices.split(Layout.join(batch))

    def step(self, state: TrainState, batch: Rows) -> tuple[TrainState, jax.Array]:
        """Start one step, which consumes `state`. The second result is for `read_metrics`."""
        return self._steps[batch.shape](state, batch, self._optimizer)

    def tally(self, params: Params, batch: Batch) -> dict[str, jax.Array]:
        """Start the evaluation of one held-out batch."""
        return self._eval_step(params, self.put(batch))


def read_metrics(metrics: jax.Array) -> dict[str, Any]:
    """Wait for a step, and return its metrics by name."""
    values = dict(zip(_METRICS, np.asarray(metrics).tolist(), strict=True))
    return values | {"skipped": bool(values["skipped"]), "real_tokens": int(values["real_tokens"])}
