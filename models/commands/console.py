"""What the commands share: messages, progress bars, and errors of one line."""

import argparse
import contextlib
import io
import logging
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TextIO

from tqdm import tqdm

from ..errors import InputError, nearest_hint
from ..progress import package_log as log


class Parser(argparse.ArgumentParser):
    """Reports a bad flag in one line, with the nearest good one."""

    def __init__(self, command: str, description: str | None) -> None:
        super().__init__(f"fp16gemm {command}", description=description, allow_abbrev=False)
        self.add_argument("--json", action="store_true", help="print the result as JSON")

    def error(self, message: str) -> NoReturn:
        unknown = message.removeprefix("unrecognized arguments: ").split()[0].split("=")[0]
        if message.startswith("unrecognized") and unknown.startswith("--"):
            raise InputError(
                f"unknown flag {unknown}; {nearest_hint(unknown, self._option_string_actions)}"
            )
        raise InputError(f"{message} (see --help)")


def run_command(
    parser: Parser, argv: list[str], command: Callable[[argparse.Namespace], int]
) -> int:
    """Parse `argv`, run `command`, and turn expected failures into a line and an exit status."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a user's text must not crash an ASCII terminal
            stream.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        arguments = parser.parse_args(argv)
        with _messages_shown(arguments.json):
            return command(arguments)
    except (InputError, OSError, FloatingPointError, MemoryError) as error:
        print(f"error: {' '.join(str(error).split()) or 'out of memory'}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130


@contextlib.contextmanager
def outliving_readers() -> Iterator[None]:
    """Drop output that nobody reads any more. Ctrl-C ends `tee` before a run has saved."""
    with (
        contextlib.redirect_stdout(_Droppable(sys.stdout)),  # type: ignore[type-var]
        contextlib.redirect_stderr(_Droppable(sys.stderr)),  # type: ignore[type-var]
    ):
        yield


class _Droppable:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:  # a closed pipe, a terminal that has hung up, or a log on a full disk
            with open(os.devnull, "wb") as nowhere:  # Python flushes once more as it exits
                os.dup2(nowhere.fileno(), self._stream.fileno())
        return len(text)


class _Messages(logging.Handler):
    def __init__(self, stdout_is_json: bool) -> None:
        super().__init__()
        self._stdout_is_json = stdout_is_json
        self._warned: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if record.levelno < logging.WARNING:
            tqdm.write(message, sys.stderr if self._stdout_is_json else sys.stdout)
        elif message not in self._warned:  # a corpus is read twice
            self._warned.add(message)
            tqdm.write(f"warning: {message}", sys.stderr)


@contextlib.contextmanager
def _messages_shown(stdout_is_json: bool) -> Iterator[None]:
    handler, level, propagate = _Messages(stdout_is_json), log.level, log.propagate
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False  # absl, under Orbax, gives the root logger a handler
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate
