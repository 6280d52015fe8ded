"""Writes that either complete or leave what was there before."""

import contextlib
import functools
import json
import logging
import os
import re
import shutil
import signal
import threading
import uuid
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

from .errors import InputError

log = logging.getLogger(__name__)

_PARTIAL_NAME = re.compile(r"\.partial-[0-9a-f]{8}-.+")


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a file."""
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} does not hold a JSON object")
    return value


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=1) + "\n")


def write_text(path: Path, text: str) -> None:
    with new_file(path) as file:
        file.write(text.encode(errors="backslashreplace"))


@contextlib.contextmanager
def new_file(path: Path) -> Iterator[BinaryIO]:
    """Yield a file to fill, which replaces `path` once all of it is on the disk.

    It takes the owner and the permissions of the file that it replaces, before it is filled.
    """
    partial = partial_name(path)
    with _cleanup_before_dying():
        try:
            mode = path.stat().st_mode & 0o700 if path.exists() else 0o666
            with open(partial, "xb", opener=functools.partial(os.open, mode=mode)) as file:
                if path.exists():
                    _copy_permissions(path, partial)
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def _copy_permissions(source: Path, target: Path) -> None:
    status = source.stat()
    for owner in (-1, status.st_uid) if os.name == "posix" else ():
        with contextlib.suppress(OSError):  # only root may give a file away
            os.chown(target, owner, status.st_gid)
    with contextlib.suppress(OSError):  # some file systems have no permissions
        shutil.copystat(source, target)  # with any access control list
        os.utime(target)


@contextlib.contextmanager
def _cleanup_before_dying() -> Iterator[None]:
    """Let `finally` blocks run on a signal that would end the process at once, and then end it."""
    caught: list[int] = []

    def unwind(number: int, _: object) -> None:
        caught.append(number)
        if len(caught) == 1:
            raise SystemExit(128 + number)

    may_catch = os.name == "posix" and threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGHUP) if may_catch else ()
    fatal = [number for number in numbers if signal.getsignal(number) is signal.SIG_DFL]
    try:
        for number in fatal:
            signal.signal(number, unwind)
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
        if caught:
            signal.raise_signal(caught[0])


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a folder to fill, which becomes `path` once all of it is on the disk.

    Args:
        path: A name that is free, or an empty folder, or a link to one.
    """
    path = path.resolve()
    partial = partial_name(path)
    with _cleanup_before_dying():
        try:
            partial.mkdir(parents=True)
            if path.exists():
                _copy_permissions(path, partial)
            yield partial
            sync(*partial.rglob("*"), partial)
            if path.exists():
                path.rmdir()  # which fails if something has been put there meanwhile
            partial.rename(path)
            sync(path.parent)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def partial_name(path: Path) -> Path:
    """A hidden name beside `path`, to write under until the content is whole."""
    return path.with_name(f".partial-{uuid.uuid4().hex[:8]}-{path.name[:50]}")  # of 255 bytes


def remove_leftovers(folder: Path) -> None:
    """Remove what a killed writer left in `folder`, where no other may be at work."""
    for path in folder.glob(".partial-*"):
        if not _PARTIAL_NAME.fullmatch(path.name):
            continue
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def sync(*paths: Path) -> None:
    """Wait until files, or folders' lists of names, are on the disk."""
    if os.name != "posix":  # Windows syncs neither folders nor files opened for reading
        return
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def checksum(path: Path) -> int:
    """A file's CRC-32."""
    crc = 0
    with path.open("rb") as stream:
        while block := stream.read(2**22):
            crc = zlib.crc32(block, crc)
    return crc


def files_in(folder: Path) -> dict[str, Path]:
    """Every file under a folder, in order, by its name from there."""
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    return {file.relative_to(folder).as_posix(): file for file in files}


def checksums(folder: Path) -> dict[str, int]:
    files = files_in(folder)
    with ThreadPoolExecutor() as pool:
        return dict(zip(files, pool.map(checksum, files.values()), strict=True))


def warn_if_stale(model: Path) -> None:
    """Warn if `model` is the export of a run that has been started again and has not finished."""
    run = model.absolute().parent
    is_export = model.absolute().name == "model" and (run / "settings.json").exists()
    if is_export and (run / "metrics.jsonl").exists() and not (run / "summary.json").exists():
        log.warning(
            "%s is older than the run in its folder, which has not finished; "
            "for the newest weights, finish it with `fp16gemm train --resume --out %s`",
            *(model, model.parent),
        )
