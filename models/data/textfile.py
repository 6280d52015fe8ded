"""The one place where a user's file becomes lines of text."""

import codecs
import contextlib
import gzip
import io
import logging
import unicodedata
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

import charset_normalizer

from ..errors import InputError

log = logging.getLogger(__name__)

# Above text8, a corpus that is one line of 100 million characters.
MAX_LINE_CHARACTERS = 2**27

_SAMPLE_BYTES = 2**20
# Other code pages cannot be told apart with any certainty, so they need --encoding.
_DETECTED = [
    "utf_8",
    *(f"utf_{bits}{order}" for bits in (16, 32) for order in ("", "_le", "_be")),
    "cp1252",
]
_ENCODING_HINT = "save it as UTF-8, or name its encoding, as in --encoding cp1252, cp1251 or gbk"
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Office document",
    b"\xd0\xcf\x11\xe0": "an Office document",
    b"%PDF-": "a PDF",
    b"PAR1\x15": "a Parquet file",
    b"\xfd7zXZ": "an xz archive",
    b"BZh91AY": "a bzip2 archive",
    b"\x28\xb5\x2f\xfd": "a Zstandard archive",
}

# A decoder's own error gives a place in its buffer. Marking the bad bytes gives their line.
_UNDECODED = "\udcff"
_MARK_ERRORS = "fp16gemm.mark"
codecs.register_error(_MARK_ERRORS, lambda error: (_UNDECODED, cast(UnicodeDecodeError, error).end))


class NotText(InputError):
    """A file that holds something other than text in an encoding that is known."""


def file_type(path: Path) -> str:
    """The lower-case extension under any `.gz`: ".csv" for "Train.CSV.gz"."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def file_identity(path: Path) -> tuple[str, int, int]:
    """A value that changes when the file's content may have."""
    status = path.stat()
    return str(path.resolve()), status.st_size, status.st_mtime_ns


class TextFile:
    """A plain or gzipped file whose encoding is settled, and which can be read many times.

    Args:
        path: The file.
        encoding: Its encoding, unless it starts with a byte-order mark. By default, that is
            detected from its first MiB.
    """

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path = path
        if not path.exists():
            raise InputError(f"{path}: no such file")
        if not path.is_file():
            kind = "a folder" if path.is_dir() else "a pipe or a device"
            raise InputError(f"{path} is {kind}; a regular file is needed")

        sample = self._sample()
        for magic, kind in _OTHER_FORMATS.items():
            if sample.startswith(magic):
                raise NotText(f"{path} is {kind}; save it as text, CSV or JSON Lines")
        detected, has_mark = _detect(sample)
        if encoding and not has_mark:
            self.encoding = encoding
            return
        self.encoding = detected
        if sample.decode(detected, "replace").count("\0") > len(sample) / 64 + 1:
            raise NotText(f"{path} is binary data, not text; if it is text, {_ENCODING_HINT}")
        if not has_mark and detected != "utf-8":
            name = "Windows-1252" if detected == "cp1252" else detected.upper()
            log.warning("%s is not UTF-8; reading it as %s (see --encoding)", path, name)

    def lines(self, verbatim: bool = False) -> Iterator[str]:
        """Yield each line, with any line end turned into "\\n".

        Args:
            verbatim: Leave separate accents as they are, in place of composing them (NFC).
        """
        with self._open() as stream, io.TextIOWrapper(stream, self.encoding, _MARK_ERRORS) as text:
            number = 0
            while line := self._next_line(text, number := number + 1):
                line = line.removeprefix("\ufeff")  # joined files have marks on later lines too
                yield line if verbatim else unicodedata.normalize("NFC", line)

    def _next_line(self, text: IO[str], number: int) -> str:
        try:
            line = text.readline(MAX_LINE_CHARACTERS + 1)
        except UnicodeError:  # some codecs take no error handler
            line = _UNDECODED
        if _UNDECODED in line:
            raise NotText(
                f"{self.path}, line {number}: not {self.encoding.upper()}; {_ENCODING_HINT}"
            )
        if len(line) - line.endswith("\n") > MAX_LINE_CHARACTERS:
            raise InputError(
                f"{self.path}, line {number}: longer than the limit of "
                f"{MAX_LINE_CHARACTERS:,} characters; break it into lines"
            )
        return line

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

    def _sample(self) -> bytes:
        """The file's start, cut between characters whichever Unicode encoding it is in."""
        with self._open() as stream:
            sample = stream.read(_SAMPLE_BYTES + 2)
        if len(sample) < _SAMPLE_BYTES + 2:
            return sample
        for end in range(_SAMPLE_BYTES, 0, -4):
            inside_utf8 = 0x80 <= sample[end] < 0xC0
            inside_utf16 = any(0xDC <= byte < 0xE0 for byte in sample[end : end + 2])
            if not (inside_utf8 or inside_utf16):
                return sample[:end]
        return sample


def _detect(sample: bytes) -> tuple[str, bool]:
    """The encoding, and whether a byte-order mark names it. Where none fits, it is UTF-8."""
    # The library ranks readings by how much like prose they are, and so takes some short or odd
    # UTF-8 tables for something else. It is asked only if UTF-8 does not give text.
    with contextlib.suppress(UnicodeDecodeError):
        if "\0" not in sample.decode():
            return "utf-8", sample.startswith(codecs.BOM_UTF8)
    matches = charset_normalizer.from_bytes(
        sample, cp_isolation=_DETECTED, preemptive_behaviour=False
    )
    best = matches.best()
    return (codecs.lookup(best.encoding).name, best.bom) if best else ("utf-8", False)
