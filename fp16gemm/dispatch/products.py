"""A plain product's way through `select`: a card may lack its mode, and it has no reference."""

import functools
import warnings

from ..kernels.specs import ProductCall
from ..numerics.shapes import Gemm
from ..precision import Mode, Policy
from ..runtime.card import Card, default_card
from .request import Request
from .select import Selection, select
from .table import PRODUCT


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _lack(mode: Mode, request: Request, card: Card) -> str | None:
    """Why the card has no hardware for a mode. Emulation asks nothing of it."""
    if not card.is_nvidia or (request.backend or "").startswith("emulate"):
        return None
    lack = card.limited_to(request.capability).lacks(mode.info.capability)
    return lack and lack.replace("it", mode, 1)


def named_backends_refusal(mode: Mode, request: Request, card: Card) -> str | None:
    """Why the back end that the request names cannot run a mode."""
    selection = select(PRODUCT, ProductCall(mode), request, card)
    return None if selection.is_fused else selection.refusals[str(request.backend)]


def is_available(mode: Mode, request: Request, card: Card) -> bool:
    """Whether a mode runs as itself, with no substitute and no refusal."""
    return not (_lack(mode, request, card) or named_backends_refusal(mode, request, card))


def select_product(
    mode: Mode, request: Request, card: Card, gemm: Gemm | None = None
) -> tuple[Selection, Mode]:
    """How a product runs, and in which mode. Given its `gemm`, rivals are timed on it, once."""
    if mode == Mode.AUTO:
        return Selection(PRODUCT.entries[0], "auto is JAX's own dot"), mode
    if lack := _lack(mode, request, card):
        if request.strict:
            raise ValueError(f"{lack}; choose {mode.info.substitute}, or unset FP16GEMM_STRICT")
        _warn_once(f"{lack}: running {mode.info.substitute} instead")
        selection, mode = select_product(mode.info.substitute, request, card, gemm)
        return selection._replace(rule=lack), mode
    selection = select(PRODUCT, ProductCall(mode, gemm), request, card)
    if not selection.is_fused:
        refusal = named_backends_refusal(mode, request, card)
        raise ValueError(f"back end {request.backend!r} cannot run {mode}: {refusal}")
    if card.is_for_export and card.is_nvidia and selection.implementation.name == "emulate":
        _warn_once(
            f"jax.export cannot store this card's kernels for {mode}, so the exported program "
            f"emulates that mode, slowly. For speed, export in {mode.info.substitute}"
        )
    # Every product has a row in `explain`, so XLA's reason stands for all.
    xla = "asked for by name" if request.backend else selection.refusals.get("xla")
    return selection._replace(rule=selection.rule or xla or "XLA has this mode"), mode


def backends_of(policy: Policy) -> str:
    """Those of a policy's plain products, such as ``"cublas+xla"``. It raises if one cannot run."""
    found = (select_product(mode, Request.current(), default_card())[0] for mode in policy.modes)
    return "+".join(dict.fromkeys(selection.implementation.name for selection in found))


def is_partitioned_by_xla(backend: str, mode: Mode) -> bool:
    """Whether a product is made of XLA's dots. XLA cannot split a kernel, or a loop over K."""
    has_loop = mode.info.run or mode in (Mode.TRUE_FP16, Mode.FP16X3)
    return backend in ("xla", "emulate") and not has_loop
