"""Pretrain or fine-tune an encoder in a chosen matmul precision."""

import argparse
import contextlib
import dataclasses
import json
import logging
import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from fp16gemm.toolkit import Explanation, Source

from ..data.token_cache import cache_root
from ..errors import InputError
from ..tasks import TASKS
from ..training.checkpoint import Checkpoint
from ..training.devices import (
    add_cluster_flags,
    cache_compilations,
    explaining_out_of_memory,
    from_all_processes,
    join_cluster,
)
from ..training.diagnostics import audit_step, profile_step
from ..training.experiment import Experiment, choose_precision, describe_backend, dtypes_for
from ..training.loop import Loop, Stopped
from ..training.programs import Programs
from ..training.run_folder import RunFolder, fresh_folder_name, latest_run, tensorboard_writer_type
from ..training.settings import (
    Settings,
    add_flags,
    apply_values,
    given_flags,
    load_settings,
    to_values,
)
from .console import Parser, outliving_readers, run_command

log = logging.getLogger(__name__)

# With any of these changed, a checkpoint's step would no longer say where the run is.
_FIXED_ON_RESUME = ("task", "seed", "batch_size", "seq_len", "held_out", "model", "init_from")


def main(argv: list[str]) -> int:
    parser = Parser("train", __doc__)
    add_flags(parser)
    add_folder_flags(parser)
    parser.add_argument("--profile", action="store_true", help="show where a step's time goes")
    parser.add_argument("--audit", action="store_true", help="show each GEMM's error and range")
    add_cluster_flags(parser)
    return run_command(parser, argv, _command)


def add_folder_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", metavar="DIR", help="the folder to write (default: under runs/)")
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--resume", action="store_true", help="go on from the newest checkpoint")
    group.add_argument("--overwrite", action="store_true", help="replace the run in --out")


@outliving_readers()
def _command(arguments: argparse.Namespace) -> int:
    join_cluster(arguments)
    out = Path(os.path.expanduser(arguments.out)) if arguments.out else None
    if arguments.resume and not out:
        out = latest_run()
    try:
        summary = train(
            given_flags(arguments),
            out,
            resume=arguments.resume,
            overwrite=arguments.overwrite,
            profile=arguments.profile,
            audit=arguments.audit,
        )
    except Stopped as stop:
        return stop.exit_status
    if arguments.json and jax.process_index() == 0:
        print(json.dumps(summary))
    return 0


def train(
    flags: Mapping[str, Any],
    out: Path | None,
    *,
    resume: bool = False,
    overwrite: bool = False,
    profile: bool = False,
    audit: bool = False,
) -> dict[str, Any]:
    """Run to the end and return the summary. Bad input leaves `out` as it was.

    Args:
        flags: Settings by name, and `config`, as `given_flags` returns them.
        out: The run's folder, or None for a new one under `runs/`.
        resume: Go on from the newest checkpoint in `out`.
        overwrite: Replace the run in `out`.
        profile: First print where a step's time goes.
        audit: First print each GEMM's error and range.
    """
    with contextlib.ExitStack() as stack:
        folder = RunFolder(out or _default_folder(flags))
        _claim(folder, stack)
        settings, checkpoint = _resumed(flags, folder) if resume else (load_settings(flags), None)
        if not checkpoint:
            folder.check_free(replace_run=resume or overwrite)
        if settings.tensorboard:
            tensorboard_writer_type()

        policy, source = choose_precision(
            settings.precision, checkpoint.metadata["precision"] if checkpoint else None
        )
        if source == Source.ARGUMENT:
            config = "the run being resumed" if resume else "the config"
            source = "--precision" if "precision" in flags else config
        cache_compilations(cache_root(settings.cache_dir))
        stack.enter_context(dtypes_for(policy))
        stack.enter_context(explaining_out_of_memory())
        describe_backend(policy)  # to refuse it before the data is read
        experiment = Experiment(settings, policy, checkpoint)
        programs = Programs(experiment)
        _introduce(experiment, programs, source)
        loop = Loop(experiment, programs)
        from_all_processes(0)  # all have looked at the folder before process 0 changes it
        if jax.process_index() == 0:
            folder.begin(experiment.first_step, to_values(experiment.settings), overwrite)
        if audit:
            log.info("%s", audit_step(experiment, loop))
        if profile:
            log.info("%s", profile_step(loop, experiment.first_step, folder.path / "profile"))
        try:
            summary = loop.run(folder)
        except Stopped:
            where = shlex.quote(str(folder.path))
            log.info("saved step %d; go on with --resume --out %s", int(loop.state.step), where)
            raise
    _report(summary)
    return summary


def _claim(folder: RunFolder, stack: contextlib.ExitStack) -> None:
    """Process 0 takes the folder's lock, before any process reads what is there."""
    try:
        if jax.process_index() == 0:
            stack.enter_context(folder.claimed())
    except (InputError, OSError):
        from_all_processes(True)
        raise
    if any(from_all_processes(False)):
        raise InputError(f"process 0 cannot write to {folder.path}")


def _resumed(flags: Mapping[str, Any], folder: RunFolder) -> tuple[Settings, Checkpoint | None]:
    checkpoint = folder.checkpoints.newest()
    values = checkpoint.metadata["settings"] if checkpoint else folder.saved_settings()
    if values is None and not flags:
        raise InputError(f"{folder.path} holds no run to resume")
    if checkpoint and values:
        # Version 0.1.0 padded. Packing would move the dropout masks, and so change its result.
        values = {"pack": False} | values
    saved = None if values is None else apply_values(Settings(), values, str(folder.path))
    settings = load_settings(flags, saved)
    if not (checkpoint and saved):
        if folder.has_export():
            raise InputError(
                f"{folder.path} has a finished model but no checkpoint to resume; train on from "
                f"it with --init-from {folder.path} and another --out, or start again with "
                "--overwrite"
            )
        log.warning("%s has no checkpoint yet, so the run starts at its first step", folder.path)
        return settings, None

    log.info("resuming from %s", checkpoint.path)
    now, before = to_values(settings), to_values(saved)
    for key in (field.name for field in dataclasses.fields(Settings)):
        if (new := now.get(key)) == (old := before.get(key)):
            continue
        if key in _FIXED_ON_RESUME:
            raise InputError(f"--resume cannot change {key} from {old} to {new}; start a new run")
        log.info("%s changes from %s to %s", key, old, new)
    return settings, checkpoint


def _default_folder(flags: Mapping[str, Any]) -> Path:
    settings = load_settings(flags)
    precision = choose_precision(settings.precision).policy
    model = Path(settings.init_from).name if settings.init_from else None
    name = f"{model or Path(flags.get('config', 'tiny')).stem}-{precision}"
    return fresh_folder_name(folder_name(name))


def folder_name(text: str) -> str:
    return re.sub(r"[^\w.-]+", "-", text)


def _introduce(experiment: Experiment, programs: Programs, source: str) -> None:
    """Say what will run. The back ends are those of the traced step, for its very shapes."""
    log.info(
        "precision: %s (from %s), back end: %s",
        experiment.policy,
        source,
        programs.explanation.backend,
    )
    if experiment.devices.is_gpu:
        # Counts are those of one step, so of the shape that has most to report.
        for line in max(map(_unfused_lines, programs.explanations), key=len):
            log.info("%s", line)
    log.info("%s", experiment)


def _unfused_lines(explanation: Explanation) -> list[str]:
    """With counts, since it may be only a head's few rows that get no kernel."""
    forward, lines = explanation.forward_operations, []
    for name in sorted({op.name for op in forward if not op.fused}):
        total = sum(op.count for op in forward if op.name == name)
        unfused = [op for op in forward if op.name == name and not op.fused]
        count = sum(op.count for op in unfused)
        lines.append(f"not fused: {name}, {count} of {total} times ({unfused[0].why})")
    return lines


def _report(summary: dict[str, Any]) -> None:
    log.info("%s", TASKS[summary["task"]].describe(summary))
    if "best_step" in summary:
        log.info("those are the scores of step %d, whose weights are kept", summary["best_step"])
    if summary["step_ms"]:
        speed = f"{summary['step_ms']:.1f} ms a step, {summary['tokens_per_s']:,.0f} tokens/s"
        if summary["real_tokens_per_s"]:
            speed += f" ({summary['real_tokens_per_s']:,.0f} without padding)"
        log.info("%s, %d of %d steps skipped", speed, summary["skipped"], summary["steps"])
    log.info("wrote %s", summary["out"])
