"""Checkpoints: one folder a step, written atomically and verified before it is read.

step_1000/
    checkpoint.json   format version, step, settings, model shape, and each file's CRC-32
    tokenizer.json, tokenizer_config.json
    state/            Orbax: weights, optimizer, loss scale and random key, by tree path
"""

import contextlib
import dataclasses
import importlib
import json
import logging
import re
import shutil
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import jax
import numpy as np

from ..errors import InputError
from ..storage import checksum, checksums, read_json, write_json
from .ledger import Ledger

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_MANIFEST = "checkpoint.json"
_DISK_FULL = "No space left on device"
_FILE_BYTES = 2**26  # so that several cores write and check a state


class _Damaged(Exception):
    pass


class _Uncopied(np.ndarray):
    """Orbax copies what it saves, in case that changes meanwhile. But we wait for the save."""

    def __deepcopy__(self, memo: Any) -> Self:
        return self


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    metadata: dict[str, Any]

    def restore(self, template: Any) -> Any:
        """The saved state, in the tree structure and dtypes of `template`."""
        with _orbax() as orbax:
            saved = orbax.restore((self.path / "state").resolve())

        def leaf(path: Any, wanted: Any) -> np.ndarray:
            name = _leaf_name(path)
            if name not in saved or np.shape(saved[name]) != wanted.shape:
                raise InputError(f"{self.path} has no array {name} of shape {wanted.shape}")
            return np.asarray(saved[name], wanted.dtype)

        return jax.tree.map_with_path(leaf, template)


class Checkpoints:
    """The checkpoints of one run. The newest two sound ones are kept."""

    def __init__(self, folder: Path, ledger: Ledger) -> None:
        self._folder = folder
        self._ledger = ledger
        self._newest_sound: Path | None = None

    def newest(self) -> Checkpoint | None:
        """The newest sound checkpoint, or None if none was ever saved."""
        paths = [path for path in step_folders(self._folder) if not self._ledger.is_outdated(path)]
        for path in reversed(paths):
            try:
                manifest = _verified_manifest(path)
            except _Damaged as damage:
                log.warning("checkpoint %s is damaged (%s) and is passed over", path, damage)
                continue
            self._newest_sound = path
            return Checkpoint(path, manifest["step"], manifest["run"])
        if paths:
            raise InputError(
                f"every checkpoint in {self._folder} is damaged; --overwrite starts again"
            )
        return None

    def save(
        self, step: int, state: Any, metadata: dict[str, Any], add_files: Callable[[Path], None]
    ) -> Path:
        """Save `state`, which is on the host. Nothing is removed until that has succeeded."""
        path = self._folder / f"step_{step}"
        arrays = {
            _leaf_name(key): np.asarray(leaf).view(_Uncopied)
            for key, leaf in jax.tree.leaves_with_path(state)
        }
        try:
            with self._ledger.replacing(path) as partial:
                # Orbax would find out too, under pages of tracebacks from its threads.
                if shutil.disk_usage(partial).free < sum(x.nbytes for x in arrays.values()):
                    raise OSError(_DISK_FULL)
                with _orbax() as orbax:
                    what = import_orbax().args.PyTreeSave(
                        arrays, ocdbt_target_data_file_size=_FILE_BYTES
                    )
                    orbax.save((partial / "state").resolve(), args=what)
                add_files(partial)
                manifest = {
                    "format_version": FORMAT_VERSION,
                    "step": step,
                    "run": metadata,
                    "files": checksums(partial),
                }
                write_json(partial / _MANIFEST, manifest | {"crc": _manifest_crc(manifest)})
        except (OSError, ValueError, RuntimeError) as error:  # TensorStore raises all three
            cause = _DISK_FULL if _DISK_FULL in str(error) else str(error).partition(" [")[0]
            kept = f"; {self._newest_sound} is intact" if self._newest_sound else ""
            raise OSError(f"could not save {path}: {cause}{kept}") from error
        for old in set(self._folder.glob("step_*")) - {path, self._newest_sound}:
            self._ledger.remove(old)
        self._newest_sound = path
        return path


def step_folders(folder: Path) -> list[Path]:
    """The checkpoints in `folder`, sound or not, from the earliest step to the latest."""
    paths = [
        path
        for path in folder.glob("step_*")
        if re.fullmatch(r"step_\d+", path.name)
        # A removed checkpoint's folder lives on if the user has put a file there.
        and ((path / _MANIFEST).exists() or (path / "state" / "_METADATA").exists())
    ]
    return sorted(paths, key=lambda path: int(path.name.removeprefix("step_")))


def checkpoint_files(folder: Path) -> Iterator[Path]:
    """The files that the checkpoints in `folder` list as their own."""
    for path in step_folders(folder):
        with contextlib.suppress(OSError, InputError, KeyError):
            yield from [path / name for name in (*read_json(path / _MANIFEST)["files"], _MANIFEST)]


def _verified_manifest(path: Path) -> dict[str, Any]:
    try:
        manifest = read_json(path / _MANIFEST)
    except (OSError, InputError):
        raise _Damaged(f"{_MANIFEST} cannot be read") from None
    version = manifest.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this fp16gemm reads up to "
            f"{FORMAT_VERSION}; upgrade it"
        )
    if manifest.pop("crc", None) != _manifest_crc(manifest):
        raise _Damaged(f"{_MANIFEST} has changed")
    for name, crc in manifest["files"].items():
        if not (path / name).is_file():
            raise _Damaged(f"{name} is missing")
        if checksum(path / name) != crc:
            raise _Damaged(f"{name} has changed")
    return manifest


def _manifest_crc(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())


def _leaf_name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def import_orbax() -> ModuleType:
    """It takes a second or more, which a run can spend while it waits for the compiler."""
    return importlib.import_module("orbax.checkpoint")


def _orbax() -> Any:
    ocp = import_orbax()
    # The state is replicated, so each process reads or writes it alone, with no barriers.
    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    # Compressing fp32 weights saves under a tenth of the disk, and takes most of a save's time.
    handler = ocp.PyTreeCheckpointHandler(use_compression=False, multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)
