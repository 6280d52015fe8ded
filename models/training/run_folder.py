"""The folder that a run writes, and the rules that keep one run from overwriting another."""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock

from ..errors import InputError
from ..storage import read_json, remove_folder, remove_leftovers, write_json, write_text
from .checkpoint import Checkpoints

DEFAULT_ROOT = Path("runs")
_FORMAT_VERSION = 1


def fresh_folder_name(name: str) -> Path:
    """`runs/NAME`, or `runs/NAME-2` and so on if that is taken."""
    candidates = itertools.chain([name], (f"{name}-{n}" for n in itertools.count(2)))
    return next(path for x in candidates if not (path := DEFAULT_ROOT / x).exists())


def latest_run() -> Path:
    runs = sorted(DEFAULT_ROOT.glob("*/metrics.jsonl"), key=lambda path: path.stat().st_mtime_ns)
    if not runs:
        raise InputError(
            f"there is no run in {DEFAULT_ROOT}/ to resume; name its folder with --out"
        )
    return runs[-1].parent


class RunFolder:
    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_dir():
            raise InputError(f"--out {path} is a file, not a folder")
        self.path = path
        self.model = path / "model"
        self.summary = path / "summary.json"
        self.checkpoints = Checkpoints(path / "checkpoints")
        self._settings = path / "settings.json"
        self._metrics = path / "metrics.jsonl"
        self._tensorboard = path / "tensorboard"
        self._folders = (path / "checkpoints", self.model, self._tensorboard)
        self._files = (self.summary, self._metrics, self._settings)

    def check_free(self, replace_run: bool = False) -> None:
        """Refuse to write over a run unless told to, and over other people's files always."""
        taken = [path for path in (*self._files, *self._folders) if path.exists()]
        if taken and self.saved_settings() is None:
            raise InputError(f"{taken[0]} is in the way and is not a run's; choose another --out")
        if taken and not replace_run:
            raise InputError(
                f"{self.path} already holds a run; "
                "add --resume or --overwrite, or choose another --out"
            )

    def saved_settings(self) -> dict[str, Any] | None:
        """What the run was started with, or None if the folder holds no run."""
        try:
            return read_json(self._settings).get("run_settings")
        except (FileNotFoundError, InputError):
            return None

    def metrics(self) -> Iterator[dict[str, Any]]:
        if not self._metrics.exists():
            return
        with self._metrics.open("rb") as lines:
            for line in lines:
                with contextlib.suppress(ValueError):  # a kill can cut the last line short
                    yield json.loads(line)

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder against other runs. The system frees the lock if the process dies."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / ".lock").acquire(timeout=0)
        except filelock.Timeout:
            raise InputError(
                f"another run is writing to {self.path}; choose another --out"
            ) from None
        with lock:
            remove_leftovers(self.path)
            remove_leftovers(self.path / "checkpoints")
            yield

    def clear(self) -> None:
        """Remove what a run writes, and nothing else."""
        for folder in self._folders:
            remove_folder(folder)
        for file in self._files:
            file.unlink(missing_ok=True)

    def rewind(self, step: int, settings: dict[str, Any]) -> None:
        """Forget the metrics after `step`: those steps are about to be run again."""
        write_json(self._settings, {"format_version": _FORMAT_VERSION, "run_settings": settings})
        kept = (json.dumps(row) + "\n" for row in self.metrics() if row["step"] <= step)
        write_text(self._metrics, "".join(kept))
        self.summary.unlink(missing_ok=True)

    @contextlib.contextmanager
    def metrics_writer(self, tensorboard: bool) -> Iterator[Callable[[dict[str, Any]], None]]:
        with contextlib.ExitStack() as stack:
            lines = stack.enter_context(self._metrics.open("a", buffering=1))
            board = None
            if tensorboard:
                board = tensorboard_writer_type()(str(self._tensorboard))
                stack.callback(board.close)

            def write(row: dict[str, Any]) -> None:
                lines.write(json.dumps(row) + "\n")
                for name, value in row.items():
                    if board and name != "step" and value is not None:
                        board.add_scalar(name, value, row["step"])

            yield write


def tensorboard_writer_type() -> Any:
    try:
        from tensorboard.summary import Writer
    except ImportError:
        raise InputError("--tensorboard needs TensorBoard: pip install tensorboard") from None
    return Writer
