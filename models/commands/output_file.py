"""The file that `predict --output` writes: the predictions, alone or beside the input's rows."""

import contextlib
import csv
import functools
import io
import itertools
import json
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, TypeAlias

from ..data.table import Row, as_text, find_shards
from ..errors import InputError
from ..storage import new_file
from ..tasks.task import Prediction

log = logging.getLogger(__name__)

Answer: TypeAlias = tuple[Row, Prediction]
Column: TypeAlias = tuple[str, int]  # a name and how often it came before: a header may repeat one

_TYPES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
# A spreadsheet runs a cell that starts with one of these signs, if there is something to compute.
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠].*?\w", re.DOTALL)
_SIGNED_NUMBER = re.compile(r"\s*[+-] ?[$€£¥]?[\d.,'’\s]+([eE][+-]?\d+ ?)?[%$€£¥]?\s*")


class OutputFile:
    """A file that is checked before the work begins, and appears only when it is complete.

    Args:
        path: Its name, whose extension gives the format. A symbolic link is followed.
        data: The input, which is never replaced.
        overwrite: Whether a file that is there may be replaced.
    """

    def __init__(self, path: Path, data: Path, overwrite: bool) -> None:
        self.path, self._type, self._overwrite = path, path.suffix.lower(), overwrite
        self._target = Path(os.path.realpath(path))
        if self._type not in _TYPES:
            raise InputError(f"--output {path} must end in one of {', '.join(_TYPES)}")
        if path.is_dir() or self._target.is_symlink():
            kind = "a folder" if path.is_dir() else "a link that leads in a circle"
            raise InputError(f"--output {path} is {kind}; name a file")
        self._is_stream = path.exists() and not path.is_file()  # a pipe or a device
        folder = self._target.parent
        if not (self._is_stream or (folder.is_dir() and os.access(folder, os.W_OK))):
            raise InputError(f"--output {path}: {folder} is no folder that can be written")
        inputs = [file for file in find_shards(data) or [data] if file.exists()]
        if path.exists() and any(map(path.samefile, inputs)):
            raise InputError(f"--output {path} is the --data file; name another")
        if self._type == ".parquet" and _would_join(self._target, data):
            raise InputError(f"--output {path} would become a shard of --data; put it elsewhere")
        if path.exists() and not os.access(path, os.W_OK):
            raise InputError(f"--output {path} is read-only; name another")
        self._check_free()

    def write(
        self, answers: Iterable[Answer], columns: Sequence[Column], keys: Sequence[str]
    ) -> None:
        """Write every answer.

        Args:
            answers: The rows with their predictions.
            columns: All that the rows have, for a table.
            keys: All that the predictions have but "error", likewise.
        """
        keys = [*keys, "error"]
        table = itertools.chain([_header(columns, keys)], _lines(answers, columns, keys))
        with self._opened() as file:
            if self._type == ".parquet":
                from ..data.table.parquet_writer import write_parquet  # slow to import

                names = [f"{x}.{n}" if n else x for x, n in numbered(tuple(next(table)))]
                with self._scratch() as scratch:
                    write_parquet(file, names, table, scratch)
                return
            text = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="")
            if self._type in (".csv", ".tsv"):
                self._write_delimited(text, table)
            elif self._type == ".json":
                for index, (_, prediction) in enumerate(answers):
                    text.write((",\n" if index else "[\n") + json.dumps(prediction))
                text.write("\n]\n")
            else:
                text.writelines(json.dumps(prediction) + "\n" for _, prediction in answers)
            text.detach()

    @contextlib.contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        if self._is_stream:
            with self.path.open("wb") as stream:
                yield stream
            return
        with self._scratch() as whole:
            yield whole
            whole.seek(0)
            self._check_free()  # again, since another program may have written it meanwhile
            with new_file(self._target) as file:
                shutil.copyfileobj(whole, file)

    def _scratch(self) -> IO[bytes]:
        """A file without a name, so that no row stays behind however the process ends."""
        return tempfile.TemporaryFile(dir=None if self._is_stream else self._target.parent)

    def _check_free(self) -> None:
        if self.path.is_file() and not self._overwrite:
            raise InputError(f"{self.path} exists; add --overwrite to replace it")

    def _write_delimited(self, file: IO[str], table: Iterable[Sequence[object]]) -> None:
        writer, guarded = csv.writer(file, delimiter="," if self._type == ".csv" else "\t"), 0
        for line in table:
            cells = list(map(as_text, line))
            for index, cell in enumerate(cells):
                if _FORMULA.match(cell) and not _SIGNED_NUMBER.fullmatch(cell):
                    cells[index], guarded = f"'{cell}", guarded + 1
            writer.writerow(cells)
        if guarded:
            log.warning(
                "%s: put ' before %d cell(s) that a spreadsheet would run as formulas; "
                "a .parquet file keeps them as they are",
                *(self.path, guarded),
            )


@functools.lru_cache(maxsize=64)
def numbered(names: tuple[str, ...]) -> list[Column]:
    return [(name, names[:index].count(name)) for index, name in enumerate(names)]


def _would_join(output: Path, data: Path) -> bool:
    """Whether a folder or a pattern of shards would take in `output` the next time it is read."""
    data = Path(os.path.realpath(data))
    return output.is_relative_to(data) or ("*" in str(data) and output.match(str(data)))


def _header(columns: Sequence[Column], keys: Sequence[str]) -> list[Any]:
    header = [name for name, _ in columns]
    for key in keys:
        while key.casefold() in map(str.casefold, header):
            key = f"predicted_{key}"
        header.append(key)
    return header


def _lines(
    answers: Iterable[Answer], columns: Sequence[Column], keys: Sequence[str]
) -> Iterator[list[Any]]:
    for row, prediction in answers:
        cells = dict(zip(numbered(tuple(row.names)), row.cells, strict=False))
        yield [*map(cells.get, columns), *map(prediction.get, keys)]
