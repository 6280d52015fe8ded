"""The one place where a user's file becomes lines of text."""

import codecs
import contextlib
import gzip
import io
import logging
import re
import unicodedata
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

from ..errors import InputError

log = logging.getLogger(__name__)

# Above text8, a corpus that is one line of 100 million characters.
MAX_LINE_CHARACTERS = 2**27

_BLOCK_BYTES = 2**20
_BYTE_ORDER_MARKS = (  # UTF-32 first: its little-endian mark starts with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Office document",
    b"\xd0\xcf\x11\xe0": "an Office document",
    b"%PDF-": "a PDF",
    b"PAR1\x15": "a Parquet file",
    b"\xfd7zXZ": "an xz archive",
    b"BZh91AY": "a bzip2 archive",
    b"\x28\xb5\x2f\xfd": "a Zstandard archive",
}
# What other code pages look like when read as Windows-1252: rare signs, or runs of accents.
_NOT_WESTERN = re.compile(
    "[^\x00-\x7fÀ-ÿŒœ\xa0¡£§©ª«®°µº»¿€™…•\u2013\u2014\u2018\u2019“”„]|[À-ÿ]{3}"
)
_UTF8_CHARACTER = re.compile(rb"[\xc2\xc3][\xa0-\xbf]|\xe2\x80[\x80-\xbf]")


def file_type(path: Path) -> str:
    """The lower-case extension under any `.gz`: ".csv" for "Train.CSV.gz"."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


class TextFile:
    """A plain or gzipped file whose encoding is settled, and which can be read many times."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path = path
        if not path.exists():
            raise InputError(f"{path}: no such file")
        if not path.is_file():
            kind = "a folder" if path.is_dir() else "a pipe or a device"
            raise InputError(f"{path} is {kind}; a regular file is needed")
        self.encoding = self._settle_encoding(encoding)

    def lines(self) -> Iterator[str]:
        """Yield each line in Unicode's composed form, with any line end turned into "\\n"."""
        with self._open() as stream, io.TextIOWrapper(stream, self.encoding) as text:
            number = 0
            try:
                while line := text.readline(MAX_LINE_CHARACTERS + 1):
                    number += 1
                    if len(line.rstrip("\n")) > MAX_LINE_CHARACTERS:
                        raise InputError(
                            f"{self.path}, line {number}: longer than the limit of "
                            f"{MAX_LINE_CHARACTERS:,} characters; break it into lines"
                        )
                    # Joined files have byte-order marks on later lines too.
                    yield unicodedata.normalize("NFC", line.removeprefix("\ufeff"))
            except UnicodeError as error:
                raise InputError(
                    f"{self.path} is not valid {self.encoding} ({error}); "
                    "name its encoding with --encoding"
                ) from None

    @contextlib.contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        with self.path.open("rb") as stream:
            if stream.peek(2)[:2] != b"\x1f\x8b":
                yield stream
                return
            try:
                with gzip.open(stream) as unzipped:
                    yield cast(IO[bytes], unzipped)
            except (gzip.BadGzipFile, EOFError, zlib.error) as error:
                raise InputError(f"{self.path} is a damaged gzip file: {error}") from None

    def _blocks(self) -> Iterator[bytes]:
        with self._open() as stream:
            while block := stream.read(_BLOCK_BYTES):
                yield block

    def _settle_encoding(self, named: str | None) -> str:
        with self._open() as stream:
            head = stream.read(4096)
        for mark, encoding in _BYTE_ORDER_MARKS:
            if head.startswith(mark):
                return encoding
        for magic, kind in _OTHER_FORMATS.items():
            if head.startswith(magic):
                raise InputError(f"{self.path} is {kind}; save it as text, CSV or JSON Lines")
        if named:
            return named
        even, odd = head[0::2].count(0), head[1::2].count(0)
        if max(even, odd) > len(head) / 16 + 1:
            # Spaces and Latin letters in UTF-16 have their zero byte on one side only.
            if min(even, odd) > max(even, odd) / 8:
                raise InputError(f"{self.path} is binary data, not text")
            return "utf-16-be" if even > odd else "utf-16-le"
        bad_line = self._first_line_outside_utf8()
        if bad_line is None:
            return "utf-8"
        if all(map(_is_western, self._blocks())):
            log.warning("%s is not UTF-8; reading it as Windows-1252 (see --encoding)", self.path)
            return "cp1252"
        raise InputError(
            f"{self.path}, line {bad_line}: not UTF-8, and the encoding is ambiguous; save the "
            "file as UTF-8 or name it, as in --encoding cp1252, cp1251, gbk or shift_jis"
        )

    def _first_line_outside_utf8(self) -> int | None:
        decoder = codecs.getincrementaldecoder("utf-8")()
        line = 1
        try:
            for block in self._blocks():
                line += decoder.decode(block).count("\n")
            decoder.decode(b"", final=True)
        except UnicodeDecodeError as error:
            return line + error.object[: error.start].count(b"\n")
        return None


def _is_western(block: bytes) -> bool:
    text = block.decode("cp1252", errors="replace")
    return not _NOT_WESTERN.search(text) and not _UTF8_CHARACTER.search(block)
