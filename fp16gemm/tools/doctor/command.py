"""`fp16gemm doctor`: which arithmetic each mode runs on this machine, found by measuring it."""

import argparse
import dataclasses
import importlib.metadata
import json
import math
import os
import platform
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from ...dispatch.products import is_available
from ...dispatch.request import BACKENDS, Request, use_backend
from ...messages import align
from ...precision import Mode, parse_mode
from ...runtime.card import default_card
from . import kernels
from .checkup import CLAIMS, Checkup, check_mode, check_stock_jax, gemm_size
from .probes import Findings

_PACKAGES = re.compile(r"fp16gemm|jax.*|flax|optax|numpy|nvidia.(cublas|cudnn|cuda.nvrtc).*")
_VARIABLES = ("FP16GEMM_", "MXNET_FC_", "JAX_", "XLA_FLAGS", "NVIDIA_TF32_OVERRIDE")
# Repeated timings of one GEMM differ by up to this factor.
_TIMING_NOISE = 1.15


def _machine() -> dict[str, Any]:
    card, (device,) = default_card(), jax.numpy.zeros(()).devices()
    versions = {"python": platform.python_version(), "jax": jax.__version__}
    for package in importlib.metadata.distributions():
        if _PACKAGES.fullmatch(name := package.name or ""):
            versions.setdefault(name, package.version)
    if card.is_nvidia:
        versions["runtime"] = " ".join(device.client.platform_version.split())
    return {
        "device": device.device_kind,
        "compute_capability": ".".join(map(str, card.capability)) if card.is_nvidia else None,
        "system": platform.platform(),
        "versions": dict(sorted(versions.items())),
        "environment": {k: v for k, v in sorted(os.environ.items()) if k.startswith(_VARIABLES)},
    }


def speed_verdict(checkups: Mapping[Mode, Checkup]) -> str | None:
    """Whether true_fp16 pays on this device, or None if the pair was not measured."""
    narrow, wide = checkups.get(Mode.TRUE_FP16), checkups.get(Mode.FP16_ACC32)
    if narrow is None or wide is None or narrow.tflops is None or wide.tflops is None:
        return None
    if narrow.status != "ok" or wide.status != "ok":
        return None
    if narrow.fallback:
        return f"true_fp16 is not faster here: this card lacks it, and runs {narrow.fallback}."
    if str(narrow.backend).startswith("emulate"):
        return "true_fp16 is not faster here: it is emulated, for its numbers and not its speed."
    ratio = narrow.tflops / wide.tflops
    measured = f"{ratio:.2f} times the speed of fp16_acc32"
    if ratio > _TIMING_NOISE:
        return f"true_fp16 is faster on this card: {measured}."
    noise = ", which is within timing noise" if ratio > 1 / _TIMING_NOISE else ""
    return f"true_fp16 is not faster on this card: {measured}{noise}."


def _as_data(checkup: Checkup) -> dict[str, Any]:
    data = dataclasses.asdict(checkup)
    if not math.isfinite(checkup.error or 0):
        data["error"] = None  # JSON has no NaN.
    findings = data.pop("findings") or dict.fromkeys(f.name for f in dataclasses.fields(Findings))
    return data | findings


def _usual_modes() -> list[Mode]:
    """All, but fp8 only where it runs: a strict check of an A100 must not fail for lack of it."""
    has_fp8 = is_available(Mode.FP8, Request.current(), default_card())
    return [mode for mode in CLAIMS if mode != Mode.FP8 or has_fp8]


def examine(modes: Sequence[Mode]) -> dict[str, Any]:
    checkups = {mode: check_mode(mode) for mode in modes}
    statuses = {checkup.status for checkup in checkups.values()}
    families = kernels.check_kernels()
    statuses |= {row["status"] for row in families if row["status"] == "failed"}
    return {
        "ok": "ok" in statuses and "failed" not in statuses,
        **_machine(),
        "gemm_size": gemm_size(),
        "modes": [_as_data(checkup) for checkup in checkups.values()],
        "families": families,
        "operations": kernels.choices(modes),
        "stock_jax": check_stock_jax(),
        "verdict": speed_verdict(checkups),
    }


def _cells(row: Mapping[str, Any]) -> list[str]:
    status = row["status"].upper() if row["status"] == "failed" else row["status"]
    if row["tflops"] is None:
        return [row["mode"], row["backend"] or "-", *"-" * 6, status]
    return [
        row["mode"] + (f" as {row['fallback']}" if row["fallback"] else ""),
        row["backend"],
        f"{row['operand_bits']}/{row['exponent_bits']}",
        str(row["accumulator_bits"]),
        row["accumulator_rounding"],
        str(row["block"] or "-"),
        "nan" if row["error"] is None else f"{row['error']:.1e}",
        f"{row['tflops']:.3g}" if row["tflops"] < 1000 else f"{row['tflops']:.0f}",
        status,
    ]


def _as_text(report: Mapping[str, Any]) -> str:
    capability = report["compute_capability"]
    header = ["mode", "back end", "operand", "accumulator", "rounding", "block", "error", "TFLOP/s"]
    lines = [
        report["device"] + (f", compute capability {capability}" if capability else ""),
        report["system"],
        ", ".join(f"{name} {version}" for name, version in report["versions"].items()),
        *(f"{name}={value}" for name, value in report["environment"].items()),
        "",
        align([[*header, "status"], *map(_cells, report["modes"])], numeric=(2, 3, 5, 6, 7)),
        "",
        "operand: significant/exponent bits. accumulator: significant bits.",
        "block: products added between roundings. error: against float64, "
        f"on normal inputs at {report['gemm_size']}^3.",
        *(f"{row['mode']}: {note}" for row in report["modes"] for note in row["notes"]),
        "",
        *kernels.as_text(report["families"], report["operations"]),
        "",
        "Stock lax.dot_general, asked for fp16's 11-bit accumulator:",
    ]
    for row in report["stock_jax"]:
        outcome = f"accumulates in {row['accumulator_bits']} bits"
        outcome = f"raises {row['raises']}" if row["raises"] else outcome
        lines.append(f"  {row['request']} {outcome}")
    failed = [row["mode"] for row in report["modes"] if row["status"] == "failed"]
    failed += [row["family"] for row in report["families"] if row["status"] == "failed"]
    if report["ok"]:
        summary = "OK: every mode that ran is what it claims."
    else:
        summary = f"FAILED: {', '.join(failed) or 'this back end runs none of these modes here'}."
    return "\n".join([*lines, "", *filter(None, [report["verdict"]]), summary])


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="fp16gemm doctor",
        description="Measure the arithmetic of each mode. Exits with 1 if one is not as it claims.",
    )
    parser.add_argument("--modes", nargs="+", metavar="MODE", help="only these modes")
    parser.add_argument("--backend", help=f"only this back end: {', '.join(BACKENDS)}")
    parser.add_argument("--json", action="store_true", help="print JSON")
    args = parser.parse_args(argv)
    try:
        modes = [parse_mode(name) for name in args.modes or ()]
        chosen = use_backend(args.backend or Request.current().backend)
    except ValueError as error:
        parser.error(str(error))
    if Mode.AUTO in modes:
        parser.error(f"auto claims no arithmetic; choose from {', '.join(CLAIMS)}")
    with chosen:
        report = examine(modes or _usual_modes())
    print(json.dumps(report, indent=2) if args.json else _as_text(report))
    return 0 if report["ok"] else 1
