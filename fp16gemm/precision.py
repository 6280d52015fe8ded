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
from jax.typing import ArrayLike, DTypeLike

from .messages import normalize_name, unknown_name


class Mode(enum.StrEnum):
    """The arithmetic of one matrix product."""

    FP8 = "fp8"
    TRUE_FP16 = "true_fp16"
    FP16_STAGED = "fp16_staged"
    FP16_ACC32 = "fp16_acc32"
    BF16 = "bf16"
    TF32 = "tf32"
    TF32X3 = "tf32x3"
    FP16X3 = "fp16x3"
    FP32 = "fp32"
    FP64 = "fp64"
    AUTO = "auto"

    @property
    def info(self) -> ModeInfo:
        return _MODES[self]

    @property
    def dtype(self) -> np.dtype:
        """The narrowest dtype that holds this mode's operands."""
        return np.dtype(self.info.operands)

    @property
    def activation_dtype(self) -> np.dtype:
        """The dtype in which a model keeps its activations in this mode."""
        return np.dtype(self.info.activations)

    @property
    def sums_in_fp16(self) -> bool:
        return self.info.accumulator == jnp.float16

    @property
    def sum_dtype(self) -> np.dtype:
        """The dtype of a whole sum, before it is cast to the result's."""
        return np.dtype(jnp.float32 if self.info.run else self.info.accumulator)


class ModeInfo(NamedTuple):
    """All that is known of a mode.

    Attributes:
        operand_bits: how many significant bits of an operand count. `doctor` checks this.
        exponent_bits: the operands' range, likewise.
        operands: the dtype to which operands are rounded, or that they are cut into parts from.
        activations: the dtype of the arrays between products.
        accumulator: the dtype of the running sum.
        aliases: its other names, JAX's among them.
        xla: the `precision` with which XLA's dot carries it out on NVIDIA, if there is one.
        native_on: the other platforms on which that dot is this arithmetic too.
        capability: the compute capability that it needs, if any.
        substitute: the nearest more accurate mode, which older cards run.
        adder_bits: the fewest significant bits that a card may keep of a sum before it reaches the
            accumulator, if those are fewer than the accumulator's.
        run: after how many products the running sum is added to an fp32 total and starts anew.
            0 for never.
    """

    operand_bits: tuple[int, ...]
    exponent_bits: int = 8
    operands: DTypeLike = jnp.float32
    activations: DTypeLike = jnp.float32
    accumulator: DTypeLike = jnp.float32
    aliases: tuple[str, ...] = ()
    xla: lax.Precision | lax.DotAlgorithmPreset | None = None
    native_on: tuple[str, ...] = ()
    capability: tuple[int, int] = (0, 0)
    substitute: Mode = Mode.FP32
    adder_bits: int | None = None
    run: int = 0


EVERY_PLATFORM = ("*",)
# XLA sums 16-bit operands in fp32 by default. Their presets fail on vectors, or run slower.
_XLA_16_BIT = lax.Precision.DEFAULT
_MODES = {
    # Its scales give it fp32's range.
    Mode.FP8: ModeInfo(
        operands=jnp.float8_e4m3fn,
        activations=jnp.bfloat16,
        operand_bits=(4,),
        aliases=("float8", "any_f8_any_f8_f32", "any_f8_any_f8_f32_fast_accum"),
        capability=(8, 9),
        substitute=Mode.BF16,
        adder_bits=14,
        run=128,
    ),
    Mode.TRUE_FP16: ModeInfo(
        operands=jnp.float16,
        activations=jnp.float16,
        accumulator=jnp.float16,
        operand_bits=(11,),
        exponent_bits=5,
        aliases=("f16_f16_f16",),
        capability=(5, 3),
        substitute=Mode.FP16_ACC32,
    ),
    # No library has it, so it needs a card that runs our own GEMMs.
    Mode.FP16_STAGED: ModeInfo(
        operands=jnp.float16,
        activations=jnp.float16,
        accumulator=jnp.float16,
        operand_bits=(11,),
        exponent_bits=5,
        capability=(8, 0),
        substitute=Mode.FP16_ACC32,
        run=128,
    ),
    Mode.FP16_ACC32: ModeInfo(
        operands=jnp.float16,
        activations=jnp.float16,
        operand_bits=(11,),
        exponent_bits=5,
        aliases=("fp16", "fp32_accumulate", "pseudo_fp16", "f16_f16_f32"),
        xla=_XLA_16_BIT,
        native_on=("rocm",),
    ),
    Mode.BF16: ModeInfo(
        operands=jnp.bfloat16,
        activations=jnp.bfloat16,
        operand_bits=(8,),
        aliases=("bfloat16", "bf16_bf16_f32"),
        xla=_XLA_16_BIT,
        native_on=("rocm", "tpu"),
        capability=(8, 0),
    ),
    Mode.TF32: ModeInfo(
        operand_bits=(11,),
        aliases=("tensorfloat32", "high", "tf32_tf32_f32"),
        xla=lax.DotAlgorithmPreset.TF32_TF32_F32,
        capability=(8, 0),
    ),
    # Two halves of 11 bits, and one more bit where the low half may be negative. JAX's presets
    # of several bf16 products promise an accuracy, and get the nearest mode that has it.
    Mode.TF32X3: ModeInfo(
        operand_bits=(22, 23),
        aliases=("3xtf32", "tf32_tf32_f32_x3", "bf16_bf16_f32_x3"),
        xla=lax.DotAlgorithmPreset.TF32_TF32_F32_X3,
        capability=(8, 0),
    ),
    Mode.FP16X3: ModeInfo(operand_bits=(22, 23)),
    Mode.FP32: ModeInfo(
        operand_bits=(24,),
        aliases=("float32", "highest", "f32_f32_f32", "bf16_bf16_f32_x6", "bf16_bf16_f32_x9"),
        xla=lax.Precision.HIGHEST,
        native_on=EVERY_PLATFORM,
    ),
    Mode.FP64: ModeInfo(
        operands=jnp.float64,
        activations=jnp.float64,
        accumulator=jnp.float64,
        operand_bits=(53,),
        exponent_bits=11,
        aliases=("float64", "f64_f64_f64"),
        xla=lax.Precision.HIGHEST,
        native_on=EVERY_PLATFORM,
    ),
    Mode.AUTO: ModeInfo(operand_bits=(), exponent_bits=0, native_on=EVERY_PLATFORM),
}
_NAMES = {name: mode for mode in Mode for name in (mode.value, *mode.info.aliases)}
# The modes in which a tensor core multiplies 16-bit operands as they are.
SIXTEEN_BIT_MODES = tuple(mode for mode in Mode if mode.dtype.itemsize == 2)
ROLES = ("forward", "input_grad", "weight_grad")

ModeLike: TypeAlias = str | lax.Precision | lax.DotAlgorithmPreset


def wide_dtype(dtype: DTypeLike) -> np.dtype:
    """`dtype` or fp32, whichever holds the other. It serves under strict promotion too."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.dtype(jnp.promote_types(dtype, jnp.float32))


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

    def without(self, mode: Mode) -> Policy:
        """This policy with that mode's nearest more accurate one in its place."""
        return Policy(*(mode.info.substitute if own == mode else own for own in self.modes))

    def __str__(self) -> str:
        by_role = zip(ROLES, self.modes, strict=True)
        return ",".join([self.forward, *(f"{r}={m}" for r, m in by_role if m != self.forward)])

    def __repr__(self) -> str:
        return f"Policy({', '.join(repr(str(mode)) for mode in self.modes)})"


PrecisionLike: TypeAlias = Policy | ModeLike | tuple[ModeLike, ModeLike] | None
AUTO = Policy(Mode.AUTO)


def _mode_for_both(left: ModeLike, right: ModeLike) -> Mode:
    """Of two of JAX's levels, the higher one covers both operands, as it does in XLA."""
    modes = {parse_mode(mode) for mode in (left, right) if not is_unset(mode)}
    if modes == {Mode.TF32, Mode.FP32}:
        return Mode.FP32
    if len(modes) != 1:
        raise ValueError(f"a mode covers both operands, but {(left, right)!r} names two")
    return modes.pop()


def parse_policy(precision: PrecisionLike) -> Policy:
    """Reads a Policy, a mode, a policy as text, or JAX's precision for each operand."""
    if isinstance(precision, Policy):
        return precision
    if isinstance(precision, tuple | list) and len(precision) == 2:
        return Policy(_mode_for_both(*precision))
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
        return normalize_name(precision) in ("default", "fastest")
    return precision is None or (
        precision is lax.Precision.DEFAULT or precision is lax.DotAlgorithmPreset.DEFAULT
    )


def check_precision(precision: PrecisionLike) -> None:
    """Rejects a bad name where the layer is built, rather than where it is first called."""
    if not is_unset(precision):
        parse_policy(precision)


def check_dtype(dtype: DTypeLike | None, name: str = "dtype") -> None:
    """Rejects anything but a float type or None."""
    try:
        is_float = dtype is None or jnp.issubdtype(dtype, jnp.floating)
    except TypeError:
        is_float = False
    if not is_float:
        raise ValueError(f"{name} must be a float type, such as jnp.bfloat16; got {dtype!r}")


class _Ambient(NamedTuple):
    policy: Policy | None = None
    dtype: np.dtype | None = None


# Unlike a global or a ContextVar, a user context is part of jit's cache key.
_ambient = jax.make_user_context(_Ambient())


def use_precision(
    precision: PrecisionLike, *, dtype: DTypeLike | None = None
) -> AbstractContextManager[None]:
    """Sets the precision of every call in the block that names none, gradients included.

    Args:
        precision: a mode or a policy.
        dtype: the `dtype` of our layers that were given none. Parameters keep theirs.
    """
    check_dtype(dtype)
    policy = None if is_unset(precision) else parse_policy(precision)
    return _ambient(_Ambient(policy, None if dtype is None else jnp.dtype(dtype)))


def layer_dtype(dtype: DTypeLike | None, precision: PrecisionLike) -> DTypeLike | None:
    """A layer's own `dtype`, or else that of `use_precision`.

    A layer that names a mode for another dtype, as an fp32 router does, is not given it.
    """
    ambient = _ambient.value.dtype
    if dtype is not None or ambient is None:
        return dtype
    if is_unset(precision) or parse_policy(precision).forward.activation_dtype == ambient:
        return ambient
    return None


def env_flag(name: str, default: bool = False) -> bool:
    text = os.environ.get(name, "")
    value = text.strip().lower()
    if value not in ("", "0", "1", "false", "true"):
        raise ValueError(f"{name}={text!r} is not a flag; use 1, 0, true or false")
    return value in ("1", "true") if value else default


class Source(enum.StrEnum):
    """Where a policy came from. The values are for display."""

    ARGUMENT = "the argument"
    CONTEXT = "use_precision"
    VARIABLE = "FP16GEMM_PRECISION"
    MXNET_FLAG = "MXNET_FC_TRUE_FP16"
    DEFAULT = "the default"


class Setting(NamedTuple):
    """A policy, and where it came from: a `Source`, or a caller's own words."""

    policy: Policy
    source: str


def resolve(
    precision: PrecisionLike = None, default: Mode = Mode.AUTO, *, fp16_operands: bool = False
) -> Setting:
    """The policy for one call: its argument, `use_precision`, the environment, or `default`."""
    mxnet_flag = env_flag("MXNET_FC_TRUE_FP16")
    if not is_unset(precision):
        return Setting(parse_policy(precision), Source.ARGUMENT)
    if _ambient.value.policy is not None:
        return Setting(_ambient.value.policy, Source.CONTEXT)
    if text := os.environ.get("FP16GEMM_PRECISION", "").strip():
        try:
            return Setting(parse_policy(text), Source.VARIABLE)
        except ValueError as error:
            raise ValueError(f"FP16GEMM_PRECISION: {error}") from None
    if mxnet_flag and (default == Mode.FP16_ACC32 or (default == Mode.AUTO and fp16_operands)):
        return Setting(Policy(Mode.TRUE_FP16), Source.MXNET_FLAG)
    return Setting(Policy(default), Source.DEFAULT)
