"""`fp16gemm bench`: speed, error and memory, each beside its peers in one run."""

import argparse
import contextlib
import importlib.metadata
import json
import os
import re
import shlex
import sys
from collections.abc import Sequence
from typing import Any

import jax

from ..messages import align, unknown_name
from ..precision import Mode, parse_mode
from ..runtime.card import default_card
from ..runtime.software import software
from . import attention, attention_cases, gemm, mlp, train
from .loops import WAYS
from .timing import Options, Result
from .variants import DEFAULT, check_variant

_FORMATS = {
    "shape": "",
    "mnk": "",
    "head_size": "d",
    "name": "",
    "way": "",
    "variant": "",
    "backend": "",
    "ms": ".3f",
    "spread": ".1%",
    "speedup": ".2f",
    "tflops": ".4g",
    "of_peak": ".0%",
    "error": ".1e",
    "tokens_per_s": ",.0f",
    "peak_gib": ".2f",
    "compile_s": ".1f",
}
_HIGHEST_FIRST = ("speedup", "tflops", "of_peak", "tokens_per_s")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fp16gemm bench", description=__doc__)
    parser.add_argument(
        "what", nargs="?", default="gemm", choices=("gemm", "mlp", "attention", *train.JOBS)
    )
    parser.add_argument("--precision", nargs="+", metavar="MODE", help="the modes to time")
    parser.add_argument(
        "--shape",
        nargs="+",
        help="BATCHxLENGTH; for gemm, MxNxK or a word of a shape's name, such as square or qkv; "
        "for mlp, TOKENSxWIDTHxINNER; "
        f"for attention, also {', '.join(attention_cases.KINDS)}",
    )
    parser.add_argument(
        "--variant",
        nargs="+",
        default=[DEFAULT],
        help="time each mode in each of these: default, a back end, or a capability such as 8.9",
    )
    parser.add_argument("--model", choices=train.MODELS, help="for train, forward and decode")
    parser.add_argument("--way", nargs="+", choices=WAYS, help="how that model gets fp16gemm")
    parser.add_argument("--head-size", nargs="+", type=int, default=[64], help="for attention")
    parser.add_argument("--dropout", type=float, default=0.1, help="for attention")
    parser.add_argument("--repeats", type=int, default=7, help="how many timings give the median")
    parser.add_argument("--no-peers", action="store_true", help="time only fp16gemm")
    parser.add_argument("--no-pytorch", action="store_true", help="leave PyTorch's peers out")
    parser.add_argument("--sort", choices=_FORMATS, metavar="COLUMN", help="best first")
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")
    return parser


def _sizes(text: str, form: str) -> Any:
    if not re.fullmatch(r"[1-9]\d*" + r"x[1-9]\d*" * form.count("x"), text.lower()):
        raise ValueError(f"--shape takes {form} in positive whole numbers; got {text!r}")
    return tuple(map(int, text.lower().split("x")))


def _gemms(wanted: list[str] | None, small: bool) -> dict[str, gemm.Gemm]:
    known, chosen = gemm.shapes(small), {}
    for text in wanted or ():
        named = {name: known[name] for name in known if text in (name, *name.split())}
        if not named and not text[:1].isdigit():
            raise unknown_name("shape", text, known)
        chosen.update(named or {text: gemm.Gemm(1, *_sizes(text, "MxNxK"))})
    return chosen or known


def _measure(args: argparse.Namespace, small: bool) -> list[Result]:
    if args.repeats < 1:
        raise ValueError(f"--repeats must be at least 1; got {args.repeats}")
    if min(args.head_size) < 1:
        raise ValueError(f"--head-size must be at least 1; got {min(args.head_size)}")
    every_mode = [mode for mode in Mode if mode not in (Mode.AUTO, Mode.FP64)]
    usual = every_mode if args.what == "gemm" else (Mode.TRUE_FP16, Mode.FP16_ACC32, Mode.BF16)
    modes, variants = list(map(parse_mode, args.precision or usual)), args.variant
    if Mode.FP64 in modes:
        jax.config.update("jax_enable_x64", True)
    peers = {"peers": not args.no_peers, "pytorch": not args.no_pytorch}
    options = Options(modes, list(map(check_variant, variants)), args.repeats, **peers)
    if args.what == "gemm":
        return gemm.run(options, _gemms(args.shape, small))
    if args.what == "mlp":
        given = [_sizes(text, "TOKENSxWIDTHxINNER") for text in args.shape or ()]
        return mlp.run(options, given or ([(128, 32, 72)] if small else mlp.SHAPES))
    if args.what == "attention" and not all(text[:1].isdigit() for text in args.shape or ()):
        if unknown := set(args.shape) - set(attention_cases.KINDS):
            raise unknown_name("kind of attention", min(unknown), attention_cases.KINDS)
        return attention_cases.run(options, args.shape, small)
    shapes = [_sizes(text, "BATCHxLENGTH") for text in args.shape or ()]
    shapes = shapes or ([(4, 32)] if small else [])
    if args.what == "attention":
        shapes = shapes or train.MODELS["bert"].shapes
        return attention.run(options, shapes, args.head_size, args.dropout)
    return train.run(options, args.what, args.model, args.way, shapes, small)


def _table(rows: list[Result]) -> str:
    names = [name for name in _FORMATS if any(row.get(name) is not None for row in rows)]
    cells = [
        ["" if row.get(name) is None else format(row[name], _FORMATS[name]) for name in names]
        for row in rows
    ]
    return align([names, *cells], numeric=[i for i, name in enumerate(names) if _FORMATS[name]])


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    # PyTorch's peers share the card.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    emulated = not default_card().is_nvidia
    try:
        rows = _measure(args, small=emulated)
    except ValueError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    if args.sort:
        ranked = [row for row in rows if row.get(args.sort) is not None]
        ranked.sort(key=lambda row: row[args.sort], reverse=args.sort in _HIGHEST_FIRST)
        rows = ranked + [row for row in rows if row.get(args.sort) is None]
    # Enough to stand alone in a report.
    command = shlex.join(["fp16gemm", "bench", *(sys.argv[2:] if argv is None else argv)])
    device, versions = jax.devices()[0].device_kind, software()._asdict()
    versions = {name: version for name, version in versions.items() if version}
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # It runs from a clone.
        versions["fp16gemm"] = importlib.metadata.version("fp16gemm")
    if args.json:
        about = {"command": command, "device": device, **versions, "emulated": emulated}
        print(json.dumps({**about, "rows": rows}, indent=1))
        return 0
    print(f"$ {command}\n{device}; median of {args.repeats} interleaved repeats")
    print(", ".join(f"{name} {version}" for name, version in versions.items()))
    if emulated:
        print(
            "No NVIDIA GPU: shapes are small and modes are emulated, so times say nothing of one."
        )
    print(_table(rows))
    return 0
