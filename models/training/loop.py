"""The training loop: steps, evaluations, checkpoints, and stopping when asked."""

import contextlib
import logging
import signal
import statistics
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from ..pretrained import Pretrained, save_pretrained
from ..progress import progress_bar
from .devices import from_all_processes
from .experiment import Experiment, describe_backend
from .pipeline import Pipeline
from .run_folder import RunFolder
from .step import TrainState, make_eval_step, make_train_step

log = logging.getLogger(__name__)

_WARM_UP_STEPS = 10
# Processes must stop at the same step, and asking each other makes the devices wait.
_STEPS_BETWEEN_STOP_VOTES = 25


class Stopped(Exception):
    """A signal ended the run, which has been saved."""

    def __init__(self, signal_number: int) -> None:
        self.exit_status = 128 + signal_number


class Loop:
    def __init__(self, experiment: Experiment) -> None:
        self._experiment = experiment
        self._writes = jax.process_index() == 0
        self._tokens_per_step = experiment.settings.batch_size * experiment.settings.seq_len
        self._step_times: list[float] = []

        model, task, devices = experiment.model, experiment.task, experiment.devices
        self.state = experiment.starting_state()
        log.info("compiling")
        step = make_train_step(
            model, experiment.optimizer, devices.mesh, experiment.settings.accumulation, task
        )
        self.step = step.lower(self.state, self.batch(experiment.first_step)).compile()
        self._memory_bytes = devices.check_step_fits(self.step)
        # Now, because Ctrl-C also kills a GPU's compiler, and the run would end unsaved.
        held_out = devices.split(next(experiment.data.eval_batches()))
        evaluation = make_eval_step(model, devices.mesh, task).lower(self.state.params, held_out)
        self._eval_step = evaluation.compile()

    def batch(self, step: int) -> Any:
        return self._experiment.devices.split(self._experiment.data.batch(step))

    def run(self, folder: RunFolder) -> dict[str, Any]:
        """Train to the last step, export the model, and return the summary."""
        with _caught_signals() as signals:
            scores = self._train(folder, signals) or self._evaluate(self.state)
        summary = self._summary(folder, scores)
        run, params = self._experiment, jax.device_get(self.state.params)
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(params)):
            raise FloatingPointError(
                "some weights are inf or NaN, so the model is not exported; "
                "check the model that the run started from, or lower --learning-rate"
            )
        if self._writes:
            trained = Pretrained(run.model, params, run.tokenizer, run.labels)
            folder.finish(lambda path: save_pretrained(path, trained), summary)
        return summary

    def _train(self, folder: RunFolder, signals: list[int]) -> dict[str, Any]:
        """Returns the last step's held-out scores, which are empty if no step was left to run."""
        settings = self._experiment.settings
        first, last = self._experiment.first_step, self._experiment.optimizer.total_steps
        vote_every = _STEPS_BETWEEN_STOP_VOTES if jax.process_count() > 1 else 0
        scores: dict[str, Any] = {}
        with (
            Pipeline(self.step, self.state, self.batch, first) as pipeline,
            self._reporter(folder, first, last) as report,
        ):
            for step in range(first + 1, last + 1):
                rows = list(pipeline.advance())
                evaluate = step == last or _is_due(step, settings.eval_every)
                save = step == last or _is_due(step, settings.save_every)
                vote = _is_due(step, vote_every) if vote_every else bool(signals)
                if evaluate or save or vote:
                    rows += pipeline.drain()
                self.state = pipeline.state
                if evaluate:
                    scores = self._evaluate(self.state)
                    rows[-1] |= scores
                for row in rows:
                    report(row)
                if any(row["skipped"] for row in rows):
                    self.state.loss_scale.check()
                stop = max(from_all_processes(max(signals, default=0))) if vote else 0
                if save or stop:
                    self._save(folder, step)
                if stop and step < last:
                    raise Stopped(stop)
        return scores

    @contextlib.contextmanager
    def _reporter(
        self, folder: RunFolder, first: int, last: int
    ) -> Iterator[Callable[[dict[str, Any]], None]]:
        with contextlib.ExitStack() as stack:
            bar = stack.enter_context(progress_bar(initial=first, total=last, unit="step"))
            write = None
            if self._writes:
                tensorboard = self._experiment.settings.tensorboard
                write = stack.enter_context(folder.metrics_writer(tensorboard))

            def report(row: dict[str, Any]) -> None:
                row["tokens_per_s"] = round(1000 * self._tokens_per_step / row["step_ms"], 1)
                self._step_times.append(row["step_ms"])
                if write:
                    write(row)
                bar.set_postfix_str(
                    f"loss {number(row['loss'])}, scale {row['loss_scale']:g}, "
                    f"{row['tokens_per_s']:,.0f} tokens/s",
                    refresh=False,
                )
                bar.update()
                if "eval_loss" in row and row["step"] < last:
                    log.info("step %d: held-out loss %s", row["step"], number(row["eval_loss"]))

            yield report

    def _evaluate(self, state: TrainState) -> dict[str, Any]:
        run = self._experiment
        tallies = [
            jax.device_get(self._eval_step(state.params, run.devices.split(batch)))
            for batch in run.data.eval_batches()
        ]
        return run.task.scores(tallies, run.labels)

    def _save(self, folder: RunFolder, step: int) -> None:
        run = self._experiment
        try:
            if self._writes:
                folder.checkpoints.save(
                    step,
                    jax.device_get(self.state),
                    run.record(),
                    lambda path: run.tokenizer.save(path, run.model.config.max_positions),
                )
        except OSError:
            from_all_processes(True)
            raise
        if any(from_all_processes(False)):  # the others wait here, and fail with it
            raise OSError("process 0 could not save a checkpoint")

    def _summary(self, folder: RunFolder, scores: dict[str, Any]) -> dict[str, Any]:
        run = self._experiment
        times = self._step_times or [row["step_ms"] for row in folder.metrics()]
        times = times[min(_WARM_UP_STEPS, len(times) // 2) :]
        step_ms = statistics.median(times) if times else None
        return {
            "format_version": 1,
            "task": run.task.name,
            "precision": str(run.policy),
            "backend": describe_backend(run.policy),
            "steps": run.optimizer.total_steps,
            "skipped": int(self.state.loss_scale.skipped),
            **scores,
            **run.data.facts,
            "step_ms": step_ms,
            "tokens_per_s": 1000 * self._tokens_per_step / step_ms if step_ms else None,
            "memory_bytes": self._memory_bytes,
            "devices": run.devices.count,
            "out": str(folder.path),
        }


def number(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.3f}"


def _is_due(step: int, interval: int) -> bool:
    return interval > 0 and step % interval == 0


@contextlib.contextmanager
def _caught_signals() -> Iterator[list[int]]:
    """Note Ctrl-C and SIGTERM in a list instead of dying. A second Ctrl-C is not caught."""
    caught: list[int] = []

    def note(signal_number: int, _: object) -> None:
        if signal_number == signal.SIGINT and signal_number in caught:
            raise KeyboardInterrupt
        caught.append(signal_number)

    may_catch = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if may_catch else ()
    previous = {signal_number: signal.signal(signal_number, note) for signal_number in numbers}
    try:
        yield caught
    finally:
        for signal_number, handler in previous.items():
            signal.signal(signal_number, handler)
