"""What is kept between processes: checks, timings and compiled kernels. It only saves time."""

import contextlib
import functools
import hashlib
import os
import tempfile
from pathlib import Path


def cache_folder() -> Path:
    """`fp16gemm` in the user's cache."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "fp16gemm").expanduser()


def folder() -> Path:
    return cache_folder() / "kernels"


@functools.cache
def _source_digest() -> str:
    root, folders = Path(__file__).parents[1], ("numerics", "runtime", "kernels", "dispatch")
    files = sorted(file for name in folders for file in (root / name).rglob("*"))
    sources = (file.read_bytes() for file in files if file.suffix in (".py", ".cu", ".cuh"))
    return hashlib.sha256(b"".join(sources)).hexdigest()


def file_for(key: object, suffix: str) -> Path:
    """Where to keep what depends on `key`, and on this version of the kernels."""
    name = hashlib.sha256(repr((key, _source_digest())).encode()).hexdigest()[:32]
    return folder() / f"{name}{suffix}"


def write(file: Path, data: bytes) -> None:
    """All at once, since other processes may be reading. A read-only cache is no error."""
    with contextlib.suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as partial:
            partial.write(data)
        os.replace(partial.name, file)
