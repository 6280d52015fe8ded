"""Which back end runs a mode on a card."""

from __future__ import annotations

import dataclasses
import functools
import os
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

import jax

from ..names import normalize_name, unknown_name
from ..precision import Mode, Policy, env_flag
from . import cublas, emulate, hopper, tensor_core, xla
from .card import Card, default_card


class Backend(NamedTuple):
    """`refusal(mode, card)` says why `dot` cannot run there, or is None if it can."""

    refusal: Callable[[Mode, Card], str | None]
    dot: Callable[..., jax.Array]


BACKENDS = {
    "xla": Backend(xla.refusal, xla.dot),
    "hopper": Backend(hopper.refusal, hopper.dot),
    "cublas": Backend(cublas.refusal, cublas.dot),
    "emulate": Backend(lambda mode, card: None, emulate.dot),
    **{
        f"emulate:{name}": Backend(core.refusal, core.dot)
        for name, core in tensor_core.CORES.items()
    },
}
# Fastest first. XLA's dots match our plain GEMM kernel wherever XLA has the mode.
_PREFERENCE = ("xla", "hopper", "cublas", "emulate")
# The compute capability that a mode needs, and the nearest more accurate mode.
_REQUIREMENTS = {
    Mode.TRUE_FP16: ((5, 3), Mode.FP16_ACC32),
    Mode.BF16: ((8, 0), Mode.FP32),
    Mode.TF32: ((8, 0), Mode.FP32),
    Mode.TF32X3: ((8, 0), Mode.FP32),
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

    @classmethod
    def current(cls) -> Request:
        backend = _ambient_backend.value
        if backend is None and (text := os.environ.get("FP16GEMM_BACKEND", "").strip()):
            try:
                backend = _parse_backend(text)
            except ValueError as error:
                raise ValueError(f"FP16GEMM_BACKEND: {error}") from None
        return cls(backend, env_flag("FP16GEMM_STRICT"))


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
    return Card("cpu") if (request.backend or "").startswith("emulate") else card


def is_available(mode: Mode, request: Request, card: Card) -> bool:
    """Whether a mode runs as itself, with no fallback and no refusal."""
    card = _card_that_counts(request, card)
    if card.is_nvidia and mode in _REQUIREMENTS and card.capability < _REQUIREMENTS[mode][0]:
        return False
    return request.backend is None or BACKENDS[request.backend].refusal(mode, card) is None


def route(mode: Mode, request: Request, card: Card) -> Route:
    if mode == Mode.AUTO:
        return Route("xla", mode, "auto is JAX's own dot")
    card = _card_that_counts(request, card)
    needed, substitute = _REQUIREMENTS.get(mode, ((0, 0), mode))
    if card.is_nvidia and card.capability < needed:
        has, needs = (".".join(map(str, version)) for version in (card.capability, needed))
        lack = f"{mode} needs compute capability {needs}, and this GPU has {has}"
        if request.strict:
            raise ValueError(f"{lack}; choose {substitute}, or unset FP16GEMM_STRICT")
        _warn_once(f"{lack}: running {substitute} instead")
        return route(substitute, request, card)._replace(reason=lack)
    if request.backend is not None:
        if refusal := BACKENDS[request.backend].refusal(mode, card):
            raise ValueError(f"back end {request.backend!r} cannot run {mode}: {refusal}")
        return Route(request.backend, mode, "asked for by name")
    if mode == Mode.FP16X3 and hopper.refusal(mode, card) is None:
        return Route("hopper", mode, "one kernel forms all three products")
    name = next(name for name in _PREFERENCE if BACKENDS[name].refusal(mode, card) is None)
    return Route(name, mode, xla.refusal(mode, card) or "XLA has this mode")


def kernels_allowed(request: Request, *modes: Mode) -> bool:
    """Whether a fused Hopper kernel may stand in for an operation in these modes."""
    card = default_card()
    wanted = request.backend in (None, "hopper") and Mode.FP16X3 not in modes
    return wanted and not any(hopper.refusal(mode, card) for mode in (None, *modes))


def describe(policy: Policy) -> str:
    """The back ends that run a transformer's layers in a policy, such as ``"cublas+xla"``."""
    request = Request.current()
    routes = [route(mode, request, default_card()) for mode in policy.modes]
    if kernels_allowed(request, *policy.modes) and len({mode.dtype for mode in policy.modes}) == 1:
        return "hopper"
    return "+".join(dict.fromkeys(found.backend for found in routes))
