"""Train once in each mode, with the same seed and batches, and show what each one costs."""

import argparse
import json
import logging
import os
from pathlib import Path
from typing import Any

import numpy as np

from fp16gemm.toolkit import align

from ..errors import InputError
from ..storage import write_json
from ..tasks.task import shown
from ..training.experiment import choose_precision, describe_backend, dtypes_for
from ..training.loop import Stopped
from ..training.run_folder import RunFolder, fresh_folder_name
from ..training.settings import add_flags, given_flags, load_settings
from .console import Parser, outliving_readers, run_command
from .train import add_folder_flags, folder_name, train

log = logging.getLogger(__name__)

Result = dict[str, Any]


def main(argv: list[str]) -> int:
    parser = Parser("compare", __doc__)
    parser.add_argument(
        "modes", nargs="+", metavar="MODE", help="modes or policies; the first is the reference"
    )
    parser.add_argument(
        "--seeds", type=int, default=1, metavar="N", help="run the reference with N seeds"
    )
    add_flags(parser, leave_out=("precision",))
    add_folder_flags(parser)
    return run_command(parser, argv, _command)


@outliving_readers()
def _command(arguments: argparse.Namespace) -> int:
    flags = given_flags(arguments)
    if arguments.resume and not arguments.out:
        raise InputError("--resume needs --out, the folder of the comparison")
    out = Path(os.path.expanduser(arguments.out or fresh_folder_name("compare")))
    runs = _plan(arguments.modes, load_settings(flags).seed, arguments.seeds)
    folders = {name: RunFolder(out / folder_name(name)) for name in runs}
    for folder in folders.values():
        folder.check_free(replace_run=arguments.resume or arguments.overwrite)
    _check_outputs_free(out)

    results = []
    for name, changes in runs.items():
        folder = folders[name]
        log.info("\n%s", name)
        try:
            result = train(
                flags | changes, folder.path, resume=arguments.resume, overwrite=arguments.overwrite
            )
        except FloatingPointError as error:  # that is this mode's cost, so the others go on
            log.warning("%s: %s", name, error)
            skipped = sum(row["skipped"] for row in folder.metrics())
            result = changes | {"eval_loss": None, "skipped": skipped, "error": str(error)}
        except Stopped as stop:
            log.info("for the whole comparison, repeat the command with --resume --out %s", out)
            return stop.exit_status
        results.append({"name": name, "seed": changes["seed"], **result})

    write_json(out / "compare.json", results)
    plot_losses(
        {name: list(folder.metrics()) for name, folder in folders.items()}, out / "loss.png"
    )
    log.info("\n%s\n\nwrote %s and compare.json", table(results), out / "loss.png")
    if arguments.json:
        print(json.dumps(results))
    return 0


def _check_outputs_free(out: Path) -> None:
    """An earlier comparison's table and plot are replaced, but no other files of their names."""
    try:
        earlier = json.loads((out / "compare.json").read_bytes())
        if earlier and all(result.keys() >= {"name", "seed", "precision"} for result in earlier):
            return
    except (OSError, ValueError, TypeError, AttributeError, RecursionError):
        pass
    for path in (out / "compare.json", out / "loss.png"):
        if path.exists():
            raise InputError(f"{path} is in the way and is no comparison's; choose another --out")


def _plan(modes: list[str], seed: int, seeds: int) -> dict[str, dict[str, Any]]:
    """Each run's name and settings. A bad last mode must not wait for the others to finish."""
    if seeds < 1:
        raise InputError(f"--seeds must be at least 1, not {seeds}")
    runs: dict[str, dict[str, Any]] = {}
    for mode in modes:
        policy = choose_precision(mode).policy
        with dtypes_for(policy):
            describe_backend(policy)
        if str(policy) in runs:
            raise InputError(f"{policy} is named twice")
        runs[str(policy)] = {"precision": str(policy), "seed": seed}
    reference = next(iter(runs))
    for other in range(seed + 1, seed + seeds):
        runs[f"{reference}, seed {other}"] = {"precision": reference, "seed": other}
    return runs


def table(results: list[Result]) -> str:
    """A row for each run. A column that no run has a value for is left out."""
    reference = results[0]

    def cell(result: Result, key: str, form: str, unit: float = 1) -> str:
        return format(result[key] / unit, form) if result.get(key) is not None else ""

    def row(result: Result) -> dict[str, str]:
        loss, base = result["eval_loss"], reference["eval_loss"]
        return {
            "mode": result["name"],
            "back end": result.get("backend", ""),
            "held-out loss": "diverged" if "error" in result else shown(loss),
            f"against {reference['name']}": f"{loss / base - 1:+.2%}" if loss and base else "",
            "accuracy": cell(result, "accuracy", ".2%"),
            **{
                name: cell(result, name, ".3f")
                for name in ("f1", "pearson", "spearman", "ndcg@10", "mrr")
            },
            "skipped steps": str(result["skipped"]),
            "tokens/s": cell(result, "tokens_per_s", ",.0f"),
            "memory, MiB": cell(result, "memory_bytes", ",.0f", 2**20),
        }

    rows = [row(result) for result in results]
    titles = [title for title in rows[0] if any(row[title] for row in rows)]
    cells = [titles, *([row[title] for title in titles] for row in rows)]
    numeric = [i for i, title in enumerate(titles) if title not in ("mode", "back end")]
    return align(cells, numeric)


def plot_losses(metrics: dict[str, list[dict[str, Any]]], path: Path) -> None:
    """The curves, and beside them their distance from the first, which overlapping lines hide."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4), layout="constrained")
    curves, gaps = figure.subplots(1, 2)
    window = max(max(map(len, metrics.values())) // 50, 1)
    reference = None
    for name, rows in metrics.items():
        points = np.array([(row["step"], row["loss"]) for row in rows], float).reshape(-1, 2)
        steps, losses = points[: len(points) // window * window].reshape(-1, window, 2).mean(1).T
        reference = losses if reference is None else reference
        shared = min(len(losses), len(reference))
        (line,) = curves.plot(steps, losses, label=name, linewidth=1.2)
        held_out = [(row["step"], row["eval_loss"]) for row in rows if row.get("eval_loss")]
        curves.plot(*np.reshape(held_out, (-1, 2)).T, "o", color=line.get_color(), markersize=3)
        gaps.plot(steps[:shared], losses[:shared] - reference[:shared], linewidth=1.2)
    curves.set(xlabel="step", ylabel="loss", title="Training loss (lines) and held-out loss (dots)")
    gaps.set(xlabel="step", title=f"Training loss minus that of {next(iter(metrics))}")
    curves.legend(frameon=False)
    for axes in (curves, gaps):
        axes.grid(alpha=0.3)
    figure.savefig(path, dpi=110)
