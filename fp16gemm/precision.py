"""Modes, policies, and the rule for which one a call gets."""

from __future__ import annotations

import dataclasses
import enum
import os
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from .names import normalize_name, unknown_name


class Mode(enum.StrEnum):
    """The arithmetic of one matrix product."""

    TRUE_FP16 = "true_fp16"
    FP16_ACC32 = "fp16_acc32"
    BF16 = "bf16"
    TF32 = "tf32"
    TF32X3 = "tf32x3"
    FP16X3 = "fp16x3"
    FP32 = "fp32"
    FP64 = "fp64"
    AUTO = "auto"

    @property
    def dtype(self) -> np.dtype:
        """The narrowest dtype that holds this mode's operands."""
        return np.dtype(_OPERAND_DTYPES.get(self, jnp.float32))


_OPERAND_DTYPES = {
    Mode.TRUE_FP16: jnp.float16,
    Mode.FP16_ACC32: jnp.float16,
    Mode.BF16: jnp.bfloat16,
    Mode.FP64: jnp.float64,
}
_ALIASES = {
    Mode.TRUE_FP16: ("f16_f16_f16",),
    Mode.FP16_ACC32: ("fp16", "fp32_accumulate", "pseudo_fp16", "f16_f16_f32"),
    Mode.BF16: ("bfloat16", "bf16_bf16_f32"),
    Mode.TF32: ("tensorfloat32", "high", "tf32_tf32_f32"),
    Mode.TF32X3: ("3xtf32", "tf32_tf32_f32_x3"),
    Mode.FP32: ("float32", "highest", "f32_f32_f32"),
    Mode.FP64: ("float64", "f64_f64_f64"),
}
_NAMES = {name: mode for mode in Mode for name in (mode.value, *_ALIASES.get(mode, ()))}
ROLES = ("forward", "input_grad", "weight_grad")

ModeLike: TypeAlias = str | lax.Precision | lax.DotAlgorithmPreset


def widen(x: ArrayLike) -> jax.Array:
    """`x` in at least fp32."""
    x = jnp.asarray(x)
    return x.astype(jnp.float32) if x.dtype.itemsize < 4 else x


def parse_mode(mode: ModeLike) -> Mode:
    name = mode.name if isinstance(mode, lax.Precision | lax.DotAlgorithmPreset) else mode
    if not isinstance(name, str):
        raise ValueError(f"a precision is a Policy or one of {', '.join(Mode)}; got {mode!r}")
    if (parsed := _NAMES.get(normalize_name(name).removeprefix("precision."))) is None:
        raise unknown_name("precision", name, map(str, Mode), _NAMES)
    return parsed


@dataclasses.dataclass(frozen=True, init=False)
class Policy:
    """A mode for each of a layer's three GEMMs. An unset gradient follows `forward`.

    As text: ``"true_fp16,weight_grad=fp16_acc32"``.
    """

    forward: Mode
    input_grad: Mode
    weight_grad: Mode

    def __init__(
        self,
        forward: ModeLike,
        input_grad: ModeLike | None = None,
        weight_grad: ModeLike | None = None,
    ) -> None:
        for role, mode in zip(ROLES, (forward, input_grad, weight_grad), strict=True):
            object.__setattr__(self, role, parse_mode(forward if mode is None else mode))

    @property
    def modes(self) -> tuple[Mode, Mode, Mode]:
        return self.forward, self.input_grad, self.weight_grad

    def __str__(self) -> str:
        by_role = zip(ROLES, self.modes, strict=True)
        return ",".join([self.forward, *(f"{r}={m}" for r, m in by_role if m != self.forward)])

    def __repr__(self) -> str:
        return f"Policy({', '.join(repr(str(mode)) for mode in self.modes)})"


PrecisionLike: TypeAlias = Policy | ModeLike | tuple[ModeLike, ModeLike] | None
AUTO = Policy(Mode.AUTO)


def parse_policy(precision: PrecisionLike) -> Policy:
    """Reads a Policy, a mode, a policy as text, or JAX's precision for each operand."""
    if isinstance(precision, Policy):
        return precision
    if isinstance(precision, tuple | list) and len(precision) == 2:
        if parse_mode(precision[0]) != parse_mode(precision[1]):
            raise ValueError(f"a mode covers both operands, but {precision!r} names two")
        return Policy(precision[0])
    if not isinstance(precision, str):
        return Policy(precision)  # type: ignore[arg-type]
    modes: dict[str, str] = {}
    for part in precision.split(","):
        role, has_role, mode = part.rpartition("=")
        role = normalize_name(role) if has_role else "forward"
        if role not in ROLES:
            raise unknown_name("GEMM", role, ROLES)
        if role in modes:
            raise ValueError(
                f"precision {precision!r} sets {role} twice; "
                "write it like 'true_fp16,weight_grad=fp16_acc32'"
            )
        modes[role] = mode
    if "forward" not in modes:
        raise ValueError(f"precision {precision!r} has no forward mode; put one first")
    return Policy(**modes)


def is_unset(precision: Any) -> bool:
    if isinstance(precision, tuple | list) and len(precision) == 2:
        return all(map(is_unset, precision))
    if isinstance(precision, str):
        return normalize_name(precision) == "default"
    return precision is None or (
        precision is lax.Precision.DEFAULT or precision is lax.DotAlgorithmPreset.DEFAULT
    )


def check_precision(precision: PrecisionLike) -> None:
    """Rejects a bad name where the layer is built, rather than where it is first called."""
    if not is_unset(precision):
        parse_policy(precision)


# Unlike a global or a ContextVar, a user context is part of jit's cache key.
_ambient_policy = jax.make_user_context(None)


def use_precision(precision: PrecisionLike) -> AbstractContextManager[None]:
    """Sets the precision of every call in the block that names none, gradients included."""
    return _ambient_policy(None if is_unset(precision) else parse_policy(precision))


def env_flag(name: str) -> bool:
    text = os.environ.get(name, "")
    value = text.strip().lower()
    if value not in ("", "0", "1", "false", "true"):
        raise ValueError(f"{name}={text!r} is not a flag; use 1, 0, true or false")
    return value in ("1", "true")


class Choice(NamedTuple):
    """A policy, and where it came from in words."""

    policy: Policy
    source: str


def resolve(
    precision: PrecisionLike = None, default: Mode = Mode.AUTO, *, fp16_operands: bool = False
) -> Choice:
    """The policy for one call: its argument, `use_precision`, the environment, or `default`."""
    mxnet_flag = env_flag("MXNET_FC_TRUE_FP16")
    if not is_unset(precision):
        return Choice(parse_policy(precision), "the argument")
    if _ambient_policy.value is not None:
        return Choice(_ambient_policy.value, "use_precision")
    if text := os.environ.get("FP16GEMM_PRECISION", "").strip():
        try:
            return Choice(parse_policy(text), "FP16GEMM_PRECISION")
        except ValueError as error:
            raise ValueError(f"FP16GEMM_PRECISION: {error}") from None
    if mxnet_flag and (default == Mode.FP16_ACC32 or (default == Mode.AUTO and fp16_operands)):
        return Choice(Policy(Mode.TRUE_FP16), "MXNET_FC_TRUE_FP16")
    return Choice(Policy(default), "the default")
