"""Measures one mode, or stock JAX, on the default device, and holds it to its claim."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from ...core.dot import dot_general
from ...dispatch.products import named_backends_refusal, select_product
from ...dispatch.request import Request
from ...numerics.shapes import Gemm
from ...precision import Mode, ModeInfo
from ...runtime.card import default_card
from . import probes

Dot: TypeAlias = Callable[[jax.Array, jax.Array], jax.Array]
_MATMUL = (((1,), (0,)), ((), ()))
_TIMING_SECONDS = 0.03


class Claim(NamedTuple):
    """The values that a probe may find, fewest first."""

    operand_bits: Sequence[int]
    exponent_bits: Sequence[int]
    accumulator_bits: Sequence[int]

    @classmethod
    def of(cls, info: ModeInfo) -> Self:
        most = jnp.finfo(info.accumulator).nmant + 1
        sums = range(info.adder_bits or most, most + 1)
        return cls(info.operand_bits, (info.exponent_bits,), sums)


CLAIMS: dict[Mode, Claim] = {mode: Claim.of(mode.info) for mode in Mode if mode != Mode.AUTO}


@dataclasses.dataclass
class Checkup:
    """`status` is "ok", "failed" or "unavailable". `notes` say why, and tell of any fallback."""

    mode: Mode
    status: str = "ok"
    backend: str | None = None
    fallback: Mode | None = None
    findings: probes.Findings | None = None
    error: float | None = None
    tflops: float | None = None
    notes: list[str] = dataclasses.field(default_factory=list)


def gemm_size() -> int:
    """Large enough to fill a GPU, or small enough to emulate."""
    emulated = (Request.current().backend or "").startswith("emulate")
    return 4096 if default_card().is_nvidia and not emulated else probes.SIDE


@functools.partial(jax.jit, static_argnums=1)
def _pad(x: jax.Array, size: int) -> jax.Array:
    return jnp.pad(x, (0, size - len(x)))


def _as_multiply(dot: Dot, dtype: DTypeLike, size: int) -> probes.Multiply:
    """Probes run in a corner of a full-size GEMM, since libraries pick kernels by shape."""

    def multiply(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            out = dot(_pad(a.astype(dtype), size), _pad(b.astype(dtype), size))
        return np.asarray(out[: probes.SIDE, : probes.SIDE], np.float64)

    return multiply


@functools.lru_cache(maxsize=1)
def _normal_operands(size: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((2, size, size), np.float32)


def _relative_error(dot: Dot, a: jax.Array, b: jax.Array) -> float:
    corner = slice(probes.SIDE)
    found = np.asarray(dot(a, b)[corner, corner], np.float64)
    expected = np.asarray(a[corner], np.float64) @ np.asarray(b[:, corner], np.float64)
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def _tflops(dot: Dot, a: jax.Array, b: jax.Array) -> float:
    def seconds(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            out = dot(a, b)
        out.block_until_ready()
        return (time.perf_counter() - start) / calls

    seconds(1)  # Compiles.
    calls = math.ceil(_TIMING_SECONDS / seconds(1))
    return 2 * len(a) ** 3 / min(seconds(calls) for _ in range(3)) / 1e12


def _in_words(bits: Sequence[int]) -> str:
    return f"{bits[0]} to {bits[-1]}" if len(bits) > 2 else " or ".join(map(str, bits))


def _broken_claims(claim: Claim, found: probes.Findings, operand: str) -> list[str]:
    checks = {
        f"significant bits in its {operand} operand": (found.operand_bits, claim.operand_bits),
        f"exponent bits in its {operand} operand": (found.exponent_bits, claim.exponent_bits),
        "bits in its accumulator": (found.accumulator_bits, claim.accumulator_bits),
    }
    return [
        f"it has {bits} {what}, and claims {_in_words(claimed)}"
        for what, (bits, claimed) in checks.items()
        if bits not in claimed
    ]


def _error_limit(claim: Claim, k: int) -> float:
    """Rounding errors grow as the root of K. An fp32 accumulator may truncate, which adds up."""
    bits = claim.accumulator_bits[0]
    growth = k / 4 if bits == 24 else math.sqrt(k)
    return 2.0 ** (1 - claim.operand_bits[0]) + growth * 2.0**-bits


def _measure(result: Checkup, size: int) -> list[str]:
    """Fills in the measurements, and returns the claims that they break."""
    mode, claim = result.mode, CLAIMS[result.fallback or result.mode]
    wide = np.float64 if mode == Mode.FP64 else np.float32
    dot = jax.jit(lambda a, b: dot_general(a, b, _MATMUL, mode))
    multiply = _as_multiply(dot, wide, size)
    result.findings = probes.measure(multiply)
    swapped = probes.measure(lambda a, b: multiply(b.T, a.T))
    broken = _broken_claims(claim, result.findings, "left")
    broken += _broken_claims(claim, swapped, "right")
    running = result.fallback or mode
    if running.sums_in_fp16 and probes.is_staged(multiply) != bool(running.info.run):
        broken.append(f"its sums {'never ' * bool(running.info.run)}move to fp32 along the way")

    a, b = (jnp.asarray(x).astype(wide) for x in _normal_operands(size))
    result.error, limit = _relative_error(dot, a, b), _error_limit(claim, size)
    if not result.error <= limit:
        broken.append(f"its error is {result.error:.1e}, and should be under {limit:.1e}")
    result.tflops = _tflops(dot, *(x.astype(mode.activation_dtype) for x in (a, b)))
    return list(dict.fromkeys(broken))


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"


def check_mode(mode: Mode) -> Checkup:
    request, card = Request.current(), default_card()
    if refusal := named_backends_refusal(mode, request, card):
        return Checkup(mode, "unavailable", request.backend, notes=[refusal])
    result = Checkup(mode)
    try:
        size = gemm_size()
        selection, running = select_product(mode, request, card, Gemm(1, size, size, size))
        result.backend = selection.implementation.name
        if running != mode:
            result.fallback = running
            result.notes.append(f"{selection.reason}: it runs as {running}")
        with jax.enable_x64(mode == Mode.FP64):
            broken = _measure(result, gemm_size())
    except Exception as error:  # A broken install is a finding too.
        broken = [_first_line(error)]
    result.status = "failed" if broken else "ok"
    result.notes += broken
    return result


def check_stock_jax() -> list[dict[str, Any]]:
    """What `lax.dot_general` does with the two ways to ask for an fp16 accumulator."""
    requests: dict[str, dict[str, Any]] = {
        "preferred_element_type=float16": {"preferred_element_type": jnp.float16},
        "precision=F16_F16_F16": {"precision": lax.DotAlgorithmPreset.F16_F16_F16},
    }
    results = []
    for name, options in requests.items():
        dot = jax.jit(functools.partial(lax.dot_general, dimension_numbers=_MATMUL, **options))
        bits = raises = None
        try:
            bits = probes.accumulator_bits(_as_multiply(dot, np.float16, gemm_size()))
        except Exception as error:
            raises = _first_line(error)
        results.append({"request": name, "accumulator_bits": bits, "raises": raises})
    return results
