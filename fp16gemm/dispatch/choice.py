"""Which back end runs a matrix product on a card."""

from __future__ import annotations

import dataclasses
import functools
import os
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

import jax

from ..kernels import cuda, mosaic
from ..kernels.vendor import cublas, xla
from ..names import normalize_name, unknown_name
from ..numerics import emulate, tensor_core
from ..numerics.shapes import Gemm
from ..precision import Mode, Policy, env_flag
from ..runtime import tuning
from ..runtime.card import Capability, Card, capability_limit, default_card
from . import checks


class Backend(NamedTuple):
    """`refusal(mode, card)` says why `dot` cannot run there, or is None if it can."""

    refusal: Callable[[Mode, Card], str | None]
    dot: Callable[..., jax.Array]


BACKENDS = {
    "xla": Backend(xla.refusal, xla.dot),
    "hopper": Backend(mosaic.refusal, mosaic.dot),
    "mma": Backend(cuda.refusal, cuda.dot),
    "cublas": Backend(cublas.refusal, cublas.dot),
    "emulate": Backend(lambda mode, card: None, emulate.dot),
    **{
        f"emulate:{name}": Backend(core.refusal, core.dot)
        for name, core in tensor_core.CORES.items()
    },
}

_ambient_backend = jax.make_user_context(None)


def _parse_backend(name: str) -> str:
    if not isinstance(name, str) or normalize_name(name) not in BACKENDS:
        raise unknown_name("back end", str(name), BACKENDS)
    return normalize_name(name)


def use_backend(name: str | None) -> AbstractContextManager[None]:
    """Runs every mode in the block on one back end, or raises where it cannot."""
    return _ambient_backend(None if name is None else _parse_backend(name))


@dataclasses.dataclass(frozen=True)
class Request:
    """What the user asked of back ends, captured when a call is traced."""

    backend: str | None = None
    strict: bool = False
    capability: Capability | None = None

    @classmethod
    def current(cls) -> Request:
        backend = _ambient_backend.value
        if backend is None and (text := os.environ.get("FP16GEMM_BACKEND", "").strip()):
            try:
                backend = _parse_backend(text)
            except ValueError as error:
                raise ValueError(f"FP16GEMM_BACKEND: {error}") from None
        return cls(backend, env_flag("FP16GEMM_STRICT"), capability_limit())


class Route(NamedTuple):
    """The back end and the mode that really run, and why."""

    backend: str
    mode: Mode
    reason: str


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _card_that_counts(request: Request, card: Card) -> Card:
    """Emulation asks nothing of the card."""
    if (request.backend or "").startswith("emulate"):
        return Card("cpu")
    return card.limited_to(request.capability)


def _refusal(backend: str, mode: Mode, card: Card) -> str | None:
    if reason := BACKENDS[backend].refusal(mode, card):
        return reason
    if backend not in checks.FAMILIES:
        return None
    return checks.refusal("fp8" if mode == Mode.FP8 else backend, card)


def _lack(mode: Mode, card: Card) -> str | None:
    return card.lacks(mode.info.capability) if card.is_nvidia else None


def is_available(mode: Mode, request: Request, card: Card) -> bool:
    """Whether a mode runs as itself, with no fallback and no refusal."""
    card = _card_that_counts(request, card)
    if _lack(mode, card):
        return False
    return request.backend is None or _refusal(request.backend, mode, card) is None


def favours_mma(mode: Mode, card: Card) -> bool:
    """Whether our `mma.sync` GEMM should run where it has not been timed against a library's.

    No library has fp16_staged, and in true_fp16 only ours is sure to sum K in one pass. But
    data-centre cards from Hopper on have faster instructions than `mma.sync`, which cuBLAS uses.
    """
    if mode == Mode.FP16_STAGED:
        return True
    return mode == Mode.TRUE_FP16 and card.capability[0] not in (9, 10, 11)


def _preference(mode: Mode, card: Card) -> tuple[str, ...]:
    """Fastest first. XLA's dots match our plain GEMM kernels wherever XLA has the mode."""
    if mode in (Mode.FP8, Mode.FP16X3):  # XLA needs a dot for each run, or each pair of halves.
        return "hopper", "mma", "xla", "emulate"
    rivals = ("mma", "cublas") if favours_mma(mode, card) else ("cublas", "mma")
    return "xla", "hopper", *rivals, "emulate"


def _faster_of_mma_and_cublas(gemm: Gemm, card: Card) -> str:
    """cuBLAS counts only if it gives our kernel's bits: some of its kernels slice K among warps."""
    mode = Mode.TRUE_FP16
    options = {"dims": gemm.dims, "mode": mode, "dtype": mode.dtype}
    dots = {name: functools.partial(BACKENDS[name].dot, **options) for name in ("mma", "cublas")}
    types = [jax.ShapeDtypeStruct(shape, mode.dtype) for shape in (gemm.a_shape, gemm.b_shape)]
    return tuning.fastest(f"{gemm} in {mode}", dots, types, card, gemm.flops, same_bits=True)


def route(mode: Mode, request: Request, card: Card, gemm: Gemm | None = None) -> Route:
    """How a product runs. Given its `gemm`, rival back ends are timed on it, once."""
    if mode == Mode.AUTO:
        return Route("xla", mode, "auto is JAX's own dot")
    card = _card_that_counts(request, card)
    if lack := _lack(mode, card):
        lack, substitute = lack.replace("it", mode, 1), mode.info.substitute
        if request.strict:
            raise ValueError(f"{lack}; choose {substitute}, or unset FP16GEMM_STRICT")
        _warn_once(f"{lack}: running {substitute} instead")
        return route(substitute, request, card, gemm)._replace(reason=lack)
    if request.backend is not None:
        if refusal := _refusal(request.backend, mode, card):
            raise ValueError(f"back end {request.backend!r} cannot run {mode}: {refusal}")
        return Route(request.backend, mode, "asked for by name")
    name = next(name for name in _preference(mode, card) if not _refusal(name, mode, card))
    has_rival = mode == Mode.TRUE_FP16 and name in ("mma", "cublas")
    is_contested = has_rival and not _refusal("mma", mode, card)
    if is_contested and gemm is not None and tuning.can_measure(card, gemm.flops):
        return Route(_faster_of_mma_and_cublas(gemm, card), mode, "the faster on this card")
    if name == "xla":
        return Route(name, mode, "XLA has this mode")
    return Route(name, mode, xla.refusal(mode, card) or "one kernel does the work of several dots")


def is_partitioned_by_xla(backend: str, mode: Mode) -> bool:
    """Whether a product is made of XLA's dots. XLA cannot split a kernel, or a loop over K."""
    has_loop = mode.info.run or mode in (Mode.TRUE_FP16, Mode.FP16X3)
    return backend in ("xla", "emulate") and not has_loop


def describe(policy: Policy) -> str:
    """The back ends of a policy's plain products, such as ``"cublas+xla"``.

    It raises for a policy that cannot run. `explain` tells what a given program runs on.
    """
    routes = [route(mode, Request.current(), default_card()) for mode in policy.modes]
    return "+".join(dict.fromkeys(found.backend for found in routes))
