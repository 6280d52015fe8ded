"""The `fp16gemm` command. Each subcommand is imported only when it runs."""

import importlib
import sys

from .messages import unknown_name

# A command's module, which has a `main(argv)`, and its line of help.
_COMMANDS = {
    "train": ("models.commands.train", "pretrain or fine-tune an encoder"),
    "evaluate": ("models.commands.evaluate", "score a trained model on a labelled file"),
    "predict": ("models.commands.predict", "write a model's answer for each row of a file"),
    "compare": ("models.commands.compare", "train in several modes and show what each costs"),
    "fill-mask": ("models.commands.fill_mask", "let a pretrained model fill a [MASK]"),
    "doctor": ("tools.doctor.command", "check which arithmetic each mode runs on this machine"),
    "bench": ("bench.command", "measure the speed of each mode"),
}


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
    status: int = importlib.import_module(f"fp16gemm.{_COMMANDS[command][0]}").main(rest)
    return status
