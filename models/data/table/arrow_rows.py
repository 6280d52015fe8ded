"""The rows of Parquet and Arrow files, with the class names that Hugging Face stores in them."""

import contextlib
import functools
import glob
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ...errors import InputError
from .row import Row, locate, raw_row

if TYPE_CHECKING:  # pyarrow is slow to import, so that waits until a file needs it
    import pyarrow

ARROW_TYPES = (".parquet", ".arrow", ".feather")

_PARQUET, _ARROW_FILE, _ARROW_STREAM = b"PAR1\x15", b"ARROW1\0", b"\xff\xff\xff\xff"
_BATCH_ROWS = 1024
_ReadBatches = Callable[[list[str] | None], Iterable["pyarrow.RecordBatch"]]
_SPLIT = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev|unsupervised)(?![a-z])")


def find_shards(path: Path) -> list[Path]:
    """The Parquet or Arrow files that a file, folder or pattern stands for. None, for text."""
    if path.is_file():
        by_content = _start(path).startswith((_PARQUET, _ARROW_FILE, _ARROW_STREAM))
        return [path] if by_content or path.suffix.lower() in ARROW_TYPES else []
    if path.is_dir():
        names = glob.glob("**", root_dir=path, recursive=True)
        shards = _shards_among([path / name for name in names], path)
        _check_one_split(shards, path)
        return shards
    if "*" in str(path):
        return _shards_among([Path(name) for name in glob.glob(str(path), recursive=True)], path)
    return []


def arrow_rows(path: Path, columns: Sequence[str], prefix: str, wide: bool) -> Iterator[Row]:
    """Stream one file's rows. A class's number becomes its name.

    Args:
        path: The file.
        columns: The columns that must be there.
        prefix: Put before each row's place, to say which shard it is in.
        wide: Also read the other columns, which may be far larger.
    """
    with _opened(path) as (schema, read_batches):
        names, indices = schema.names, locate(schema.names, columns, str(path))
        if not wide:
            names = list(dict.fromkeys(names[index] for index in indices))
            indices = locate(names, columns, str(path))
        classes = {index: _class_names(schema, names[index]) for index in indices}
        only = None if wide else names
        for number, cells in enumerate(_cells(read_batches(only), only), 1):
            for index, known in classes.items():
                if known:
                    cells[index] = _named(cells[index], known, f"{path}, row {number}")
            yield raw_row(f"{prefix}row {number}", names, cells, indices)


def stored_class_names(path: Path, column: str) -> tuple[str, ...]:
    with _opened(path) as (schema, _):
        (index,) = locate(schema.names, [column], str(path))
        return _class_names(schema, schema.names[index])


def _shards_among(paths: Sequence[Path], source: Path) -> list[Path]:
    shards = {
        path.resolve(): path
        for path in sorted(paths)
        # `datasets` keeps the results of `map` beside a data set, and they repeat its rows.
        if path.suffix.lower() in ARROW_TYPES and path.is_file() and not path.match("cache-*.arrow")
    }
    if not shards:
        raise InputError(f"{source} has no Parquet or Arrow files; name a table's own file")
    return list(shards.values())


def _check_one_split(shards: Sequence[Path], folder: Path) -> None:
    """A data set's whole folder would put its test rows among the training rows."""
    by_split = {}
    for shard in shards:
        name = shard.relative_to(folder).as_posix()
        if found := list(_SPLIT.finditer(name)):
            rest = name[found[-1].end() :]
            pattern = "" if rest.startswith("/") else f"*{shard.suffix}"
            by_split[found[-1][0]] = folder / (name[: found[-1].end()] + pattern)
    if len(by_split) > 1:
        example = by_split.get("train", next(iter(by_split.values())))
        raise InputError(
            f"{folder} holds several splits ({', '.join(by_split)}); name one, as in '{example}'"
        )


def _start(path: Path) -> bytes:
    with path.open("rb") as stream:
        return stream.read(8)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple["pyarrow.Schema", _ReadBatches]]:
    """A file's schema, and a function from the columns wanted to its batches of rows."""
    import pyarrow.ipc
    import pyarrow.parquet

    start = _start(path)
    try:
        with path.open("rb") as stream:
            if start.startswith(b"PAR1"):
                # Without a buffer, a whole row group would be read at once.
                file = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
                batches = functools.partial(file.iter_batches, _BATCH_ROWS, use_threads=False)
                yield file.schema_arrow, lambda names: batches(columns=names)
            elif start.startswith(_ARROW_FILE):
                file = pyarrow.ipc.open_file(stream)
                yield file.schema, lambda _: map(file.get_batch, range(file.num_record_batches))
            elif start.startswith(_ARROW_STREAM):
                file = pyarrow.ipc.open_stream(stream)
                yield file.schema, lambda _: file
            elif start == b"version ":
                raise OSError("it is a Git LFS pointer; fetch the file with `git lfs pull`")
            else:
                raise OSError("it does not start as one")
    except (pyarrow.ArrowException, OSError, UnicodeError, OverflowError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"{path} cannot be read as Parquet or Arrow: {cause}") from None


def _cells(batches: Iterable["pyarrow.RecordBatch"], names: list[str] | None) -> Iterator[list]:
    for batch in batches:
        wanted = batch.select(names) if names else batch
        for first in range(0, len(wanted), _BATCH_ROWS):
            columns = wanted.slice(first, _BATCH_ROWS).columns
            yield from map(list, zip(*(x.to_pylist() for x in columns), strict=True))


def _class_names(schema: "pyarrow.Schema", column: str) -> tuple[str, ...]:
    """The names of a `ClassLabel` column, or of a list of such, as `datasets` records them."""
    try:
        feature = json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        return tuple(map(str, feature["names"])) if feature["_type"] == "ClassLabel" else ()
    except (LookupError, TypeError, ValueError, AttributeError):  # no such record
        return ()


def _named(cell: object, names: Sequence[str], where: str) -> object:
    if isinstance(cell, list):
        return [_named(item, names, where) for item in cell]
    if type(cell) is not int:  # null, or a column that was rewritten under the old record
        return cell
    if cell >= len(names):
        raise InputError(f"{where}: class {cell} is past the {len(names)} that the file names")
    return names[cell] if cell >= 0 else None  # -1 hides the labels of a test set
