"""The training loop: steps, evaluations, checkpoints, and stopping when asked."""

import contextlib
import dataclasses
import itertools
import logging
import signal
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from ..encoders.tensor_names import Params
from ..pretrained import save_pretrained
from ..progress import progress_bar
from ..saved_model import SavedModel
from ..tasks.task import Scores, shown
from .best import Best, is_better
from .checkpoint import import_orbax
from .devices import Rows, from_all_processes
from .experiment import Experiment
from .pipeline import Pipeline
from .programs import Programs, read_metrics
from .run_folder import RunFolder

log = logging.getLogger(__name__)

_WARM_UP_STEPS = 10
# Processes must stop at the same step, and asking each other makes the devices wait.
_STEPS_BETWEEN_STOP_VOTES = 25
# A launcher such as `uv run` passes on the Ctrl-C that the terminal has already sent.
_ECHO_SECONDS = 0.5


class Stopped(Exception):
    """A signal ended the run, which has been saved."""

    def __init__(self, signal_number: int) -> None:
        self.exit_status = 128 + signal_number


class Loop:
    """Compiles a run's programs and makes its starting state, and is then ready to `run`."""

    def __init__(self, experiment: Experiment, programs: Programs) -> None:
        self._experiment = experiment
        self.programs = programs
        self._writes = jax.process_index() == 0
        self._tokens_per_step = experiment.batches.sequences * experiment.settings.seq_len
        self._step_times: list[float] = []
        self._real_speeds: list[float] = []
        self._step = experiment.first_step
        self._start_scores = experiment.start_scores()

        log.info("compiling")
        with programs.compiling():
            self.state = experiment.starting_state()
            self._best = experiment.best_so_far()
            import_orbax()

    def batch(self, step: int) -> Rows:
        return self.programs.put(self._experiment.batches.train(step))

    def run(self, folder: RunFolder) -> dict[str, Any]:
        """Train to the last step, export the model, and return the summary."""
        run = self._experiment
        with _caught_signals() as signals:
            if run.task.refines and not self._step:
                self._start_scores = self._evaluate(self.state.params)
            if run.begins_keeping_best:
                self._consider_earlier_weights(folder)
            scores = self._train(folder, signals) or self._evaluate(self.state.params)
        if self._best:
            params, scores = self._best.params, self._best.scores | {"best_step": self._best.step}
        else:
            params = jax.device_get(self.state.params)
        summary = self._summary(folder, scores)
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(params)):
            raise FloatingPointError(
                "some weights are inf or NaN, so the model is not exported; "
                "check the model that the run started from, or lower --learning-rate"
            )
        if scores["eval_loss"] is None:
            raise FloatingPointError(
                f"the held-out loss is not finite in {run.policy}, so the model is not exported; "
                + self._remedy("--resume")
            )
        if self._writes:
            trained = run.trained(params, summary.get("best_step", self._step))
            folder.finish(lambda path: save_pretrained(path, trained), summary)
        return summary

    def _consider_earlier_weights(self, folder: RunFolder) -> None:
        """Later steps may be worse than the checkpoint, or than the export that they replace."""
        run = self._experiment
        if folder.has_export():
            saved = SavedModel(folder.path)
            params = run.devices.replicate(saved.fit(run.model, run.labels).params())
            self._keep_if_best(saved.origin.step or self._step, self._evaluate(params), params)
        self._keep_if_best(self._step, self._evaluate(self.state.params), self.state.params)
        self._best = self._best and dataclasses.replace(self._best, misses=0)

    def _train(self, folder: RunFolder, signals: list[int]) -> Scores:
        """Returns the last step's held-out scores, which are empty if no step was left to run."""
        settings = self._experiment.settings
        first, last = self._experiment.first_step, self._experiment.optimizer.total_steps
        vote_every = _STEPS_BETWEEN_STOP_VOTES if jax.process_count() > 1 else 0
        scores: Scores = {}
        pipeline = Pipeline(self.programs.step, self.state, self.batch, read_metrics, first)
        with self._reporter(folder, first, last) as report:
            while self._step < last and not self._is_out_of_patience():
                step = self._step = self._step + 1
                rows = pipeline.advance()
                evaluate = step == last or _is_due(step, settings.eval_every)
                save = step == last or _is_due(step, settings.save_every)
                vote = _is_due(step, vote_every) if vote_every else bool(signals)
                if evaluate or save or vote:
                    rows += pipeline.drain()
                self.state = pipeline.state
                if evaluate:
                    scores = self._evaluate(self.state.params)
                    self._keep_if_best(step, scores, self.state.params)
                    rows[-1] |= {name: x for name, x in scores.items() if name != "classes"}
                for row in rows:
                    report(row)
                is_last = step == last or self._is_out_of_patience()
                if any(row["skipped"] for row in rows):
                    self._check_learning(is_last)
                stop = max(from_all_processes(max(signals, default=0))) if vote else 0
                if save or stop or is_last:
                    self._save(folder, step)
                if stop and not is_last:
                    raise Stopped(stop)
        if self._step < last:
            log.info(
                "stopped at step %d, after %d evaluations without a new best",
                self._step,
                settings.patience,
            )
        return scores

    def _is_out_of_patience(self) -> bool:
        patience = self._experiment.settings.patience
        return bool(patience and self._best and self._best.misses >= patience)

    def _check_learning(self, is_last: bool) -> None:
        """Raises if no loss scale mends the gradients, or if the run ends without one update."""
        self.state.loss_scale.check()
        if is_last and int(self.state.loss_scale.skipped) == self._step:
            raise FloatingPointError(
                f"the gradients were inf or NaN in all {self._step} step(s) in "
                f"{self._experiment.policy}, so nothing was learned or exported; "
                + self._remedy("--overwrite")
            )

    def _remedy(self, flag: str) -> str:
        if any(mode.dtype == np.float16 for mode in self._experiment.policy.modes):
            return f"fp16 ends at 65,504, so repeat the command with --precision bf16 {flag}"
        return "check the model that the run started from, or lower --learning-rate"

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
                row["real_tokens_per_s"] = round(1000 * row.pop("real_tokens") / row["step_ms"], 1)
                self._step_times.append(row["step_ms"])
                self._real_speeds.append(row["real_tokens_per_s"])
                if write:
                    write(row)
                bar.set_postfix_str(
                    f"loss {shown(row['loss'])}, scale {row['loss_scale']:g}, "
                    f"{row['real_tokens_per_s']:,.0f} real tokens/s",
                    refresh=False,
                )
                bar.update()
                if "eval_loss" in row and row["step"] < last:
                    log.info("step %d: held-out loss %s", row["step"], shown(row["eval_loss"]))

            yield report

    def _evaluate(self, params: Params) -> Scores:
        run = self._experiment
        started = (self.programs.tally(params, batch) for batch in run.batches.held_out())
        # Reading each result one batch late lets the host lay out the next while the device works.
        tallies = (jax.device_get(x) for x, _ in itertools.pairwise(itertools.chain(started, [{}])))
        return run.task.scores(tallies, run.labels)

    def _keep_if_best(self, step: int, scores: Scores, params: Params) -> None:
        run = self._experiment
        if run.settings.keeps_best and is_better(run.task, scores, self._best):
            # A copy: on a CPU, the host's view is the very buffer that the next step overwrites.
            self._best = Best(step, scores, jax.tree.map(np.array, params))
        elif self._best:
            self._best = dataclasses.replace(self._best, misses=self._best.misses + 1)

    def _save(self, folder: RunFolder, step: int) -> None:
        run, best = self._experiment, self._best
        try:
            if self._writes:
                arrays, metadata = dict(vars(jax.device_get(self.state))), run.metadata()
                if self._start_scores:
                    metadata["start"] = self._start_scores
                if best:
                    arrays["best"] = best.params
                    metadata["best"] = {
                        "step": best.step,
                        "scores": best.scores,
                        "misses": best.misses,
                    }
                folder.checkpoints.save(
                    step,
                    arrays,
                    metadata,
                    lambda path: run.tokenizer.save(path, run.model.config.max_positions),
                )
        except OSError:
            from_all_processes(True)
            raise
        if any(from_all_processes(False)):  # the others wait here, and fail with it
            raise OSError("process 0 could not save a checkpoint")

    def _summary(self, folder: RunFolder, scores: Scores) -> dict[str, Any]:
        run = self._experiment
        if not self._step_times:  # no step was left to run
            for row in folder.metrics():
                self._step_times.append(row["step_ms"])
                if "real_tokens_per_s" in row:  # version 0.1.0 did not count them
                    self._real_speeds.append(row["real_tokens_per_s"])
        step_ms = _steady_median(self._step_times)
        return {
            "format_version": 1,
            "task": run.task.name,
            "precision": str(run.policy),
            "backend": self.programs.explanation.backend,
            "steps": self._step,
            "skipped": int(self.state.loss_scale.skipped),
            **scores,
            **({"start": self._start_scores} if self._start_scores else {}),
            **run.data.facts,
            "step_ms": step_ms,
            "tokens_per_s": 1000 * self._tokens_per_step / step_ms if step_ms else None,
            "real_tokens_per_s": _steady_median(self._real_speeds),
            "memory_bytes": self.programs.memory_bytes,
            "devices": run.devices.count,
            "out": str(folder.path),
        }


def _steady_median(values: Sequence[float]) -> float | None:
    """The median of a value for each step, once the run has warmed up."""
    return statistics.median(values[min(_WARM_UP_STEPS, len(values) // 2) :]) if values else None


def _is_due(step: int, interval: int) -> bool:
    return interval > 0 and step % interval == 0


@contextlib.contextmanager
def _caught_signals() -> Iterator[list[int]]:
    """Note Ctrl-C, SIGTERM and a hang-up in a list instead of dying. A second Ctrl-C raises."""
    caught: list[int] = []
    first_times: dict[int, float] = {}

    def note(signal_number: int, _: object) -> None:
        waited = time.monotonic() - first_times.setdefault(signal_number, time.monotonic())
        if signal_number == signal.SIGINT and waited > _ECHO_SECONDS:
            raise KeyboardInterrupt
        caught.append(signal_number)

    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        numbers.append(signal.SIGHUP)
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    previous = {signal_number: signal.signal(signal_number, note) for signal_number in numbers}
    try:
        yield caught
    finally:
        for signal_number, handler in previous.items():
            signal.signal(signal_number, handler)
