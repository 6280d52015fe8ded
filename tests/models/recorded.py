"""Tiny models and tokenizers with transformers' outputs, from scripts/record_transformers.py."""

import atexit
import json
import shutil
import tarfile
import tempfile
from pathlib import Path

_FOLDER = tempfile.TemporaryDirectory(prefix="fp16gemm-recorded-")
atexit.register(_FOLDER.cleanup)
RECORDED = Path(_FOLDER.name)
with tarfile.open(Path(__file__).parents[1] / "data" / "transformers.tar.xz") as _archive:
    _archive.extractall(RECORDED, filter="data")


def names_in(folder):
    return sorted(path.name for path in (RECORDED / folder).iterdir())


def read(path):
    return json.loads(path.read_text("utf-8"))


def changed(source, target, file="config.json", **fields):
    """A copy of a model's folder, with other fields in one of its files."""
    shutil.copytree(source, target, dirs_exist_ok=True)
    before = read(target / file) if (target / file).exists() else {}
    (target / file).write_text(json.dumps(before | fields))
    return target
