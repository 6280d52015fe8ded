"""The folder that a run writes, and the rules that keep one run from overwriting another."""

import contextlib
import functools
import itertools
import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock

from ..errors import InputError
from ..storage import read_json, remove_leftovers, write_json, write_text
from .checkpoint import Checkpoints, checkpoint_files, step_folders
from .ledger import Ledger

DEFAULT_ROOT = Path("runs")
_FORMAT_VERSION = 1
# What version 0.1.0 exported. It kept no list of its files.
_FIRST_EXPORT = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")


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
    """Read or change it only inside `claimed`, or while process 0 is."""

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_dir():
            raise InputError(f"--out {path} is a file, not a folder")
        self.path = path
        self._model = path / "model"
        self._checkpoints = path / "checkpoints"
        self._tensorboard = path / "tensorboard"
        self._summary = path / "summary.json"
        self._settings = path / "settings.json"
        self._metrics = path / "metrics.jsonl"
        self._folders = (self._checkpoints, self._model, self._tensorboard)
        self._files = (self._summary, self._metrics, self._settings)

    @functools.cached_property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self._checkpoints, self._ledger)

    @functools.cached_property
    def _ledger(self) -> Ledger:
        # A run that has the setting `pack` wrote a ledger. `cp run/*` leaves that behind.
        wrote_ledger = "pack" in (self.saved_settings() or {})
        maybe_edited = [self._model / name for name in _FIRST_EXPORT if wrote_ledger]
        return Ledger(self.path, self._files_of_version_0_1(), maybe_edited)

    def _files_of_version_0_1(self) -> Iterator[Path]:
        if self.saved_settings() is not None:
            yield from self._files
            yield from (self._model / name for name in _FIRST_EXPORT)
            yield from self._tensorboard.glob("events.out.tfevents.*")
        yield from checkpoint_files(self._checkpoints)

    def check_free(self, replace_run: bool = False) -> None:
        """Refuse to write over a run unless told to, and over other people's files always."""
        taken = [path for path in self._files if path.exists()]
        # An empty folder is free. It may be a link to a larger disk, made for this run.
        taken += [path for path in self._folders if path.is_file() or any(path.glob("*"))]
        if taken and self.saved_settings() is None:
            raise InputError(f"{taken[0]} is in the way and is not a run's; choose another --out")
        if taken and not replace_run:
            raise InputError(
                f"{self.path} already holds a run; "
                "add --resume or --overwrite, or choose another --out"
            )

    def has_export(self) -> bool:
        """Whether this run, and not one that it overwrites, has finished at some time."""
        return self._ledger.holds(self._model)

    def saved_settings(self) -> dict[str, Any] | None:
        """What the run was started with, or None if the folder holds no run."""
        try:
            return read_json(self._settings).get("run_settings")
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError, InputError):
            return None

    def metrics(self) -> Iterator[dict[str, Any]]:
        return (row for _, row in self._metric_lines() if row is not None)

    def _metric_lines(self) -> Iterator[tuple[str, dict[str, Any] | None]]:
        """Each line with its row, which is None for a line that a run did not write."""
        if not self._metrics.exists():
            return
        with self._metrics.open(encoding="utf-8", errors="replace") as lines:
            for line in lines:
                try:
                    row = json.loads(line)
                except ValueError:
                    if not line.endswith("\n"):
                        continue  # a kill can cut the last line short
                    row = None
                is_ours = isinstance(row, dict) and isinstance(row.get("step"), int)
                yield line.removesuffix("\n") + "\n", row if is_ours else None

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder against other runs. The system frees the lock if the process dies."""
        lock_file = self.path / ".lock"
        created = [path for path in (lock_file, *lock_file.parents) if not path.exists()]
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(lock_file).acquire(timeout=0)
        except filelock.Timeout:
            raise InputError(
                f"another run is writing to {self.path}; wait for it, or choose another --out"
            ) from None
        except OSError as error:
            raise _cannot_write(self.path, error) from None
        with lock:
            try:
                self._check_writable()
                self._ledger.finish_move()
                for folder in (self.path, self._model, *self._checkpoints.glob("step_*")):
                    remove_leftovers(folder)
                remove_leftovers(self._checkpoints)
                yield
            finally:
                if not self._settings.exists():  # no run began, so leave no trace
                    for path in created:
                        with contextlib.suppress(OSError):
                            path.unlink() if path == lock_file else path.rmdir()

    def _check_writable(self) -> None:
        for folder in (self.path, *self._folders):
            try:
                if folder.exists() or folder.is_symlink():
                    tempfile.TemporaryFile(dir=folder).close()
            except OSError as error:
                raise _cannot_write(folder, error) from None

    def begin(self, step: int, settings: dict[str, Any], overwrite: bool = False) -> None:
        """Get ready to run the steps after `step`.

        Args:
            step: The metrics of later steps are forgotten.
            settings: What a resumed run starts from if it finds no checkpoint.
            overwrite: Disown the weights that are here. Each stays until it has a replacement.
        """
        self._ledger.reserve(self._settings, self._metrics)
        write_json(self._settings, {"format_version": _FORMAT_VERSION, "run_settings": settings})
        if overwrite:
            self._ledger.mark_outdated([self._model, *step_folders(self._checkpoints)])
            self._ledger.remove(self._tensorboard)
        self._ledger.remove(self._summary)
        kept = (line for line, row in self._metric_lines() if row is None or row["step"] <= step)
        write_text(self._metrics, "".join(kept))

    def finish(self, export: Callable[[Path], None], summary: dict[str, Any]) -> None:
        """Replace `model/`'s files by those that `export` puts in an empty folder."""
        with self._ledger.replacing(self._model, editable=True) as stage:
            export(stage)
        self._ledger.reserve(self._summary)
        write_json(self._summary, summary)

    @contextlib.contextmanager
    def metrics_writer(self, tensorboard: bool) -> Iterator[Callable[[dict[str, Any]], None]]:
        with contextlib.ExitStack() as stack:
            lines = stack.enter_context(self._metrics.open("a", buffering=1))
            board = None
            if tensorboard:
                before = set(self._tensorboard.glob("*"))
                board = tensorboard_writer_type()(str(self._tensorboard))
                stack.callback(board.close)
                self._ledger.add(set(self._tensorboard.glob("events.out.tfevents.*")) - before)

            def write(row: dict[str, Any]) -> None:
                lines.write(json.dumps(row) + "\n")
                for name, value in row.items():
                    if board and name != "step" and value is not None:
                        board.add_scalar(name, value, row["step"])

            yield write


def _cannot_write(folder: Path, error: OSError) -> InputError:
    return InputError(f"cannot write to {folder} ({error.strerror}); choose another --out")


def tensorboard_writer_type() -> Any:
    try:
        from tensorboard.summary import Writer
    except ImportError:
        raise InputError("--tensorboard needs TensorBoard: pip install tensorboard") from None
    return Writer
