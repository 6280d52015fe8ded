"""Writes rows of any cells as Parquet, in bounded memory."""

import itertools
import pickle
from collections.abc import Iterator, Sequence
from typing import IO, TypeAlias

import pyarrow
import pyarrow.parquet

from .row import as_text

_BLOCK_ROWS = 1024
_Type: TypeAlias = pyarrow.DataType | None  # None for text


def write_parquet(
    file: IO[bytes], names: Sequence[str], rows: Iterator[Sequence[object]], scratch: IO[bytes]
) -> None:
    """Each column gets the type that holds all its cells or, if there is none, holds them as text.

    Args:
        file: Where to write.
        names: The columns' names.
        rows: A cell for each name.
        scratch: An empty private file, where the rows wait until the last has settled the types.
    """
    types: list[_Type] = [pyarrow.null()] * len(names)
    count = 0
    while block := list(zip(*itertools.islice(rows, _BLOCK_ROWS), strict=True)):
        types = list(map(_widened, types, block))
        pickle.dump(block, scratch)
        count += 1

    def blocks() -> Iterator[list[tuple[object, ...]]]:
        scratch.seek(0)
        return (pickle.load(scratch) for _ in range(count))

    for block in blocks():  # an early whole number may be too long for a later fraction's type
        types = list(map(_if_it_holds, types, block))
    schema = pyarrow.schema(
        zip(names, (pyarrow.string() if kind is None else kind for kind in types), strict=True)
    )
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        for block in blocks():
            writer.write_batch(pyarrow.record_batch(list(map(_array, types, block)), schema))


def _widened(kind: _Type, cells: Sequence[object]) -> _Type:
    if kind is None:
        return None
    try:
        both = [pyarrow.schema({"": x}) for x in (kind, pyarrow.array(cells).type)]
        return pyarrow.unify_schemas(both, promote_options="permissive").field(0).type
    except (pyarrow.ArrowException, OverflowError, UnicodeError):
        return None


def _if_it_holds(kind: _Type, cells: Sequence[object]) -> _Type:
    try:
        _array(kind, cells)
    except pyarrow.ArrowException:
        return None
    return None if "struct<>" in str(kind) else kind  # Parquet has no type for {}


def _array(kind: _Type, cells: Sequence[object]) -> pyarrow.Array:
    if kind is not None:
        return pyarrow.array(cells, kind)
    texts = [x if x is None else as_text(x).encode(errors="backslashreplace") for x in cells]
    return pyarrow.array(texts, pyarrow.string())
