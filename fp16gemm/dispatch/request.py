"""What the user asks of back ends."""

from __future__ import annotations

import dataclasses
import os
from contextlib import AbstractContextManager

import jax

from ..messages import normalize_name, unknown_name
from ..numerics.tensor_core import CORES
from ..precision import env_flag
from ..runtime.card import Capability, capability_limit

BACKENDS = ("xla", "hopper", "mma", "cublas", "emulate", *(f"emulate:{name}" for name in CORES))

_ambient_backend = jax.make_user_context(None)
wish_for_quick_compile = jax.make_user_context(False)


def _parse_backend(name: str) -> str:
    if not isinstance(name, str) or normalize_name(name) not in BACKENDS:
        raise unknown_name("back end", str(name), BACKENDS)
    return normalize_name(name)


def use_backend(name: str | None) -> AbstractContextManager[None]:
    """Runs every mode in the block on one back end, or raises where it cannot."""
    return _ambient_backend(None if name is None else _parse_backend(name))


@dataclasses.dataclass(frozen=True)
class Request:
    """The settings in force when a call is traced.

    Attributes:
        backend: the only back end to use.
        strict: whether a mode that the card lacks is an error.
        capability: of the oldest card to pass for.
        quick_compile: whether kernels that compile quickly go before faster ones.
    """

    backend: str | None = None
    strict: bool = False
    capability: Capability | None = None
    quick_compile: bool = False

    @classmethod
    def current(cls) -> Request:
        backend = _ambient_backend.value
        if backend is None and (text := os.environ.get("FP16GEMM_BACKEND", "").strip()):
            try:
                backend = _parse_backend(text)
            except ValueError as error:
                raise ValueError(f"FP16GEMM_BACKEND: {error}") from None
        strict = env_flag("FP16GEMM_STRICT")
        return cls(backend, strict, capability_limit(), wish_for_quick_compile.value)
