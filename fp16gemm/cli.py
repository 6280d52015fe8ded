"""The `fp16gemm` command. Each subcommand is imported only when it runs."""

import importlib
import importlib.util
import sys
from typing import Any

from .precision import unknown_name

_COMMANDS = {
    "train": ("models.trainer", "train or fine-tune BERT"),
    "compare": ("models.compare", "train in several modes and show what each costs"),
    "fill-mask": ("models.fill_mask", "let a pretrained BERT fill a [MASK]"),
    "doctor": ("tools.doctor", "check which arithmetic each mode runs on this machine"),
    "bench": ("tools.bench", "measure the speed of each mode"),
}


def load(module: str) -> Any:
    """Imports a module of this project by a name such as "tools.bench" or "models.bert"."""
    # In a checkout that is not installed, models/ lies beside this package, not inside it.
    if not module.startswith("models.") or importlib.util.find_spec("fp16gemm.models"):
        module = f"fp16gemm.{module}"
    return importlib.import_module(module)


def main(argv: list[str] | None = None) -> int:
    command, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if command in ("-h", "--help"):
        print("usage: fp16gemm COMMAND [--help] ...\n")
        for name, (_, about) in _COMMANDS.items():
            print(f"  {name:<10} {about}")
        return 0
    if command not in _COMMANDS:
        print(f"error: {unknown_name('command', command, _COMMANDS)}", file=sys.stderr)
        return 2
    status: int = load(_COMMANDS[command][0]).main(rest)
    return status
