"""The one place where a user's file becomes lines of text."""

import contextlib
import gzip
import io
import logging
import unicodedata
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

import chardet

from ..errors import InputError
from ..storage import checksum

log = logging.getLogger(__name__)

# Above text8, a corpus that is one line of 100 million characters.
MAX_LINE_CHARACTERS = 2**27

_SAMPLE_BYTES = 2**20
_WITH_MARK = ("utf-8-sig", "utf-16", "utf-32")
_UNICODE = ("ascii", "utf-8", *_WITH_MARK, "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
# One for each script. A few accents cannot tell the code pages of the Latin script apart.
_CODE_PAGES = (
    *("cp1252", "cp1251", "cp1253", "cp1255", "cp1256", "cp874"),
    *("gb18030", "big5hkscs", "cp932", "cp949"),
)
_ENCODING_HINT = "save it as UTF-8, or name its encoding, as in --encoding cp1252, cp1251 or gbk"


class NotText(InputError):
    """A file that holds something other than text in an encoding that is known."""


def file_type(path: Path) -> str:
    """The lower-case extension under any `.gz`: ".csv" for "Train.CSV.gz"."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def file_identity(path: Path) -> tuple[str, int, int]:
    """A value that changes with the file's content. Its date need not, as after `cp -p`."""
    return str(path.resolve()), path.stat().st_size, checksum(path)


class TextFile:
    """A plain or gzipped file whose encoding is settled, and which can be read many times.

    Args:
        path: The file.
        encoding: Its encoding, unless it starts with a byte-order mark. By default, that is
            detected from its first MiB.
        keeps_line_ends: Leave "\\r\\n" and "\\r" as they are, in place of turning them into "\\n".
    """

    def __init__(
        self, path: Path, encoding: str | None = None, keeps_line_ends: bool = False
    ) -> None:
        self.path, self._newline = path, "" if keeps_line_ends else None
        if not path.exists():
            raise InputError(f"{path}: no such file")
        if not path.is_file():
            kind = "a folder" if path.is_dir() else "a pipe or a device"
            raise InputError(f"{path} is {kind}; a regular file is needed")

        with self._open() as stream:
            sample = stream.read(_SAMPLE_BYTES)
        found = chardet.detect(
            sample, max_bytes=_SAMPLE_BYTES, include_encodings=_UNICODE + _CODE_PAGES
        )
        name = (found["encoding"] or "").lower().replace("ascii", "utf-8")  # accents may follow
        self.encoding = encoding if encoding and name not in _WITH_MARK else name
        if not self.encoding:
            kind = f"binary data ({found['mime_type']})"
            raise NotText(f"{path} is {kind}, not text; if it is text, {_ENCODING_HINT}")
        if self.encoding not in (encoding, "utf-8", *_WITH_MARK):
            log.warning("%s is not UTF-8; reading it as %s (see --encoding)", path, name)

    def lines(self, verbatim: bool = False) -> Iterator[str]:
        """Yield each line, with its end.

        Args:
            verbatim: Leave separate accents as they are, in place of composing them (NFC).
        """
        with (
            self._open() as stream,
            io.TextIOWrapper(stream, self.encoding, newline=self._newline) as text,
        ):
            number = 0
            while line := self._next_line(text, number := number + 1):
                line = line.removeprefix("\ufeff")  # joined files have marks on later lines too
                yield line if verbatim else unicodedata.normalize("NFC", line)

    def _next_line(self, text: IO[str], number: int) -> str:
        try:
            line = text.readline(MAX_LINE_CHARACTERS + 1)
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):  # in a block that reaches past this line
                number += error.object[: error.start].count(b"\n")
            cause = f"not {self.encoding.upper()}; {_ENCODING_HINT}"
            raise NotText(f"{self.path}, line {number}: {cause}") from None
        if len(line) - line.endswith("\n") > MAX_LINE_CHARACTERS:
            raise InputError(
                f"{self.path}, line {number}: longer than the limit of "
                f"{MAX_LINE_CHARACTERS:,} characters; break it into lines"
            )
        return line

    @contextlib.contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        with self.path.open("rb") as stream:
            try:
                is_zipped = stream.peek(2)[:2] == b"\x1f\x8b"
                yield cast(IO[bytes], gzip.GzipFile(fileobj=stream)) if is_zipped else stream
            except (gzip.BadGzipFile, EOFError, zlib.error) as error:
                raise InputError(f"{self.path} is a damaged gzip file: {error}") from None
