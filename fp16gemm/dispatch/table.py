"""A table of implementations for each fused operation, and the choice from it.

Each entry says why it refuses a call, and the first that accepts runs. The last is always the
reference, in plain JAX. Lowering, `explain` and `doctor` all ask `select`.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ..kernels import cuda, mosaic
from ..kernels.specs import AttentionCall, LinearCall, NormCall
from ..kernels.vendor import cudnn
from ..numerics import fp8
from ..precision import SIXTEEN_BIT_MODES, Mode, Policy
from ..runtime import tuning
from ..runtime.card import Card
from . import checks
from .choice import Request, favours_mma

# Fewer rows, as in decoding, would leave a tile nearly all padding.
_FEWEST_QUERIES, _FEWEST_ROWS = 17, 128


class Implementation(NamedTuple):
    """One way to run an operation.

    Attributes:
        name: what reports call it.
        module: its kernels, as a module or an object under `backends`. None for the reference.
        families: the kernel families that it needs. Reports give the first as its back end.
        refusal: why it cannot run a call on a card, or None if it can.
        named_by: the back ends that a user may name and still get it.
        multiplies: whether the operation's products are its own, or go where plain ones do.
        is_timed: whether it must beat the later entries that have this flag, on the user's card.
    """

    name: str
    module: str | None = None
    families: tuple[str, ...] = ()
    refusal: Callable[[Any, Card], str | None] = lambda call, card: None
    named_by: tuple[str, ...] = ()
    multiplies: bool = True
    is_timed: bool = False

    @property
    def is_fused(self) -> bool:
        return self.module is not None

    @property
    def kernels(self) -> Any:
        return pkgutil.resolve_name(f"fp16gemm.{self.module}")


REFERENCE = Implementation("reference", multiplies=False)


class Table(NamedTuple):
    """`refusal(call)` says why no kernel of any family can run a call."""

    operation: str
    refusal: Callable[[Any], str | None]
    entries: Sequence[Implementation]


class Selection(NamedTuple):
    """The implementation that runs, or several to be timed, and why none before them does."""

    candidates: tuple[Implementation, ...]
    reason: str


def _needs_16_bits(modes: Sequence[Mode]) -> str | None:
    if not set(modes) <= set(SIXTEEN_BIT_MODES):
        return f"only {', '.join(cuda.MODES)} have kernels"
    if len({mode.dtype for mode in modes}) > 1:
        return "the policy mixes fp16 and bf16; use one of them throughout"
    return None


def _too_few_rows(rows: int) -> str | None:
    if rows < _FEWEST_ROWS:
        return f"{rows} rows are too few for a kernel, which needs {_FEWEST_ROWS}"
    return None


def _attention_refusal(call: AttentionCall) -> str | None:
    spec, shape = call.spec, call.shape
    if shape.dtype not in (jnp.float16, jnp.bfloat16, jnp.float32):
        return f"no kernel takes {shape.dtype}"
    if shape.queries < _FEWEST_QUERIES:
        return f"{shape.queries} queries are too few for a kernel, which needs {_FEWEST_QUERIES}"
    if spec.scale <= 1e-6 or spec.dropout_rate == 1:
        return "kernels need a positive scale and a dropout rate under 1"
    return _needs_16_bits((spec.forward, spec.backward))


def _linear_refusal(call: LinearCall) -> str | None:
    if reason := _needs_16_bits(call.policy.modes):
        return reason
    if call.dtype != (dtype := call.policy.forward.dtype):
        return f"the input is {call.dtype}; cast it to {dtype}, or give the layer that dtype"
    return _too_few_rows(call.rows)


def _fp8_linear_refusal(call: LinearCall) -> str | None:
    if not set(call.policy.modes) <= {Mode.FP8, Mode.BF16}:
        return "the policy mixes fp8 with a mode other than bf16"
    if call.dtype != jnp.bfloat16:
        return f"the input is {call.dtype}; cast it to bfloat16, or give the layer that dtype"
    return _too_few_rows(call.rows)


def _fp8_kernel_refusal(call: LinearCall, card: Card) -> str | None:
    if call.policy != Policy(Mode.FP8):
        return "it needs fp8 in all three GEMMs"
    if any(side % fp8.RUN for kernel in call.kernels for side in kernel):
        return f"in fp8 it needs widths that are multiples of {fp8.RUN}"
    return None


def _norm_refusal(call: NormCall) -> str | None:
    return _too_few_rows(call.rows)


def _activation_refusal(x: jax.ShapeDtypeStruct) -> str | None:
    return _too_few_rows(x.shape[0])


def _mma_linear_refusal(call: LinearCall, card: Card) -> str | None:
    return cuda.refusal(call.policy.forward, card) or cuda.linear_refusal(call, card)


_HOPPER_LINEAR = Implementation(
    "hopper", "kernels.mosaic.gemm.dense", ("hopper",), mosaic.linear_refusal, named_by=("hopper",)
)
_MMA_LINEAR = Implementation(
    "mma",
    "kernels.cuda.gemm.dense",
    ("mma",),
    _mma_linear_refusal,
    named_by=("mma",),
    is_timed=True,
)
# Plain products, as by cuBLAS or XLA, with our kernels for what lies between them.
_LIBRARY_MLP = Implementation(
    "plain GEMMs and mma",
    "dispatch.library_mlp",
    ("mma",),
    cuda.linear_refusal,
    multiplies=False,
    is_timed=True,
)

ATTENTION = Table(
    "attention",
    _attention_refusal,
    (
        Implementation(
            "hopper",
            "kernels.mosaic.attention.attention",
            ("hopper",),
            mosaic.attention_refusal,
            ("hopper",),
        ),
        Implementation("cudnn", "kernels.vendor.cudnn", ("cudnn",), cudnn.attention_refusal),
        Implementation(
            "mma", "kernels.cuda.attention.attention", ("mma",), cuda.attention_refusal, ("mma",)
        ),
        REFERENCE,
    ),
)
DENSE = Table(
    "dense", _linear_refusal, (_HOPPER_LINEAR, _MMA_LINEAR, REFERENCE._replace(is_timed=True))
)
MLP = Table("mlp", _linear_refusal, (_HOPPER_LINEAR, _MMA_LINEAR, _LIBRARY_MLP, REFERENCE))
# A gate that Hopper's GEMM does not fuse is `mma`'s kernel.
GATED_MLP = MLP._replace(
    operation="gated mlp",
    entries=(_HOPPER_LINEAR._replace(families=("hopper", "mma")), *MLP.entries[1:]),
)

_FP8_LINEAR = (
    Implementation(
        "hopper",
        "kernels.cuda.fp8.fp8_wgmma:layers",
        ("hopper", "fp8", "mma"),
        _fp8_kernel_refusal,
        ("hopper",),
    ),
    Implementation(
        "mma", "kernels.cuda.fp8.fp8_dense:layers", ("mma", "fp8"), _fp8_kernel_refusal, ("mma",)
    ),
)
FP8_DENSE = Table("dense", _fp8_linear_refusal, (*_FP8_LINEAR, REFERENCE))
FP8_MLP = Table("mlp", _fp8_linear_refusal, (*_FP8_LINEAR, _LIBRARY_MLP, REFERENCE))
FP8_GATED_MLP = FP8_MLP._replace(operation="gated mlp")
# For an MLP that keeps its hidden layer in fp8, which only these kernels read.
ROUNDED_MLP = Table("mlp", lambda call: None, (*_FP8_LINEAR, REFERENCE))


def _for_every_card(
    module: str, refusal: Callable[[Any, Card], str | None]
) -> tuple[Implementation, ...]:
    """A kernel that needs no tensor core is written once, and serves both families."""
    return Implementation("mma", module, ("mma",), refusal, named_by=("hopper", "mma")), REFERENCE


NORM = Table("norm", _norm_refusal, _for_every_card("kernels.cuda.norm.norm", cuda.norm_refusal))
ACTIVATION = Table(
    "activation",
    _activation_refusal,
    _for_every_card("kernels.cuda.activation.pointwise", cuda.pointwise_refusal),
)
ROPE = Table(
    "rope", lambda call: None, _for_every_card("kernels.cuda.rope.rope", cuda.rope_refusal)
)
CROSS_ENTROPY = Table(
    "cross entropy",
    lambda dtype: None,
    _for_every_card("kernels.cuda.cross_entropy.cross_entropy", cuda.dtype_refusal),
)


def _refusal(entry: Implementation, call: Any, request: Request, card: Card) -> str | None:
    if entry.is_fused and request.backend not in (None, *entry.named_by):
        return f"the back end {request.backend} was asked for"
    for name in entry.families:
        if reason := checks.FAMILIES[name].refusal(card):
            return reason
    if reason := entry.refusal(call, card):
        return reason
    # Last, because the first time it runs each family's check.
    return next(filter(None, (checks.distrust(name, card) for name in entry.families)), None)


def select(table: Table, call: Any, request: Request, card: Card) -> Selection:
    """What can run `call`, which is the table's own kind of description, from `specs`."""
    card = card.limited_to(request.capability)
    if reason := card.lacks(cuda.TURING) or table.refusal(call):
        return Selection((REFERENCE,), reason)
    entries, refusals = iter(table.entries), {}
    for entry in entries:
        if not (reason := _refusal(entry, call, request, card)):
            break
        refusals[entry.name] = reason
    reasons = "; ".join(f"{name}: {reason}" for name, reason in refusals.items())
    if not entry.is_timed or request.backend is not None:
        return Selection((entry,), reasons)
    rivals = [own for own in entries if own.is_timed and not _refusal(own, call, request, card)]
    if not rivals or tuning.can_measure(card, call.flops):
        return Selection((entry, *rivals), reasons)
    if all(favours_mma(mode, card) for mode in call.policy.modes):
        return Selection((entry,), reasons)
    return Selection((rivals[0],), f"{entry.name}: it has not been timed against the library here")
