"""Runs code on the user's card while a program is being traced, and remembers what came of it."""

import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import jax

from . import disk_cache
from .card import Card, compiling_for
from .software import software

T = TypeVar("T")
_remembered: dict[Path, str] = {}


def run_aside(card: Card, function: Callable[[], T]) -> T:
    """Calls `function` in a new thread, which knows nothing of the caller's trace or mesh."""

    def on_card() -> T:
        with jax.default_device(card.device), compiling_for(card):
            return function()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(on_card).result()


def _file(card: Card, question: str) -> Path:
    """An answer holds for one kind of card, and one version of each piece of software."""
    device = card.device
    hardware = device and (device.device_kind, device.client.platform_version)
    setting = hardware, card.capability, software()
    return disk_cache.file_for((setting, question), ".txt")


def recall(card: Card, question: str) -> str | None:
    file = _file(card, question)
    if file not in _remembered:
        with contextlib.suppress(OSError, UnicodeError):
            _remembered[file] = file.read_text(encoding="utf-8").partition("\n")[0]
    return _remembered.get(file)


def remember(card: Card, question: str, answer: str, evidence: str = "") -> None:
    """Where the cache cannot be written, the answer lasts for this process."""
    file = _file(card, question)
    _remembered[file] = answer
    disk_cache.write(file, f"{answer}\n{question}\n{evidence}\n".encode())
