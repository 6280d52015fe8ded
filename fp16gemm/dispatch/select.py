"""The one choice of kernels. Lowering, `explain`, `doctor` and the trainer all end up here."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeAlias

from ..kernels.implementation import CallT, Implementation, KernelsT
from ..precision import Mode
from ..runtime import tuning
from ..runtime.card import TURING, Capability, Card
from . import checks
from .request import Request

Entry: TypeAlias = Implementation[Any, Any]
# Times the rivals for a call on a card, and returns the winner's name.
Race: TypeAlias = Callable[[Any, Mapping[str, Entry], Card], str]

# The operation in plain JAX. It takes any call, and comes after every table's last entry.
REFERENCE: Entry = Implementation("reference", lambda: None, {}, multiplies=False)
TIMED_REFERENCE = dataclasses.replace(REFERENCE, is_timed=True)


@dataclasses.dataclass(frozen=True, eq=False)
class KernelTable(Generic[CallT, KernelsT]):
    """The ways to run one operation.

    Attributes:
        operation: its name in reports.
        entries: fastest first.
        refusal: why none of them can run a call.
        capability: what all of them need of a card, if anything.
        race: how to time rivals, if the call alone says enough for that.
    """

    operation: str
    entries: Sequence[Implementation[CallT, KernelsT]]
    refusal: Callable[[CallT], str | None] = lambda call: None
    capability: Capability | None = TURING
    race: Race | None = None


class Selection(NamedTuple):
    """What runs a call.

    Attributes:
        implementation: an entry of the table, or `REFERENCE`.
        rule: how it was chosen, unless it is simply the first that could.
        refusals: why each entry before it could not, by name.
    """

    implementation: Entry
    rule: str = ""
    refusals: Mapping[str, str] = {}

    @property
    def is_fused(self) -> bool:
        return not is_reference(self.implementation)

    @property
    def reason(self) -> str:
        return self.rule or "; ".join(f"{name}: {why}" for name, why in self.refusals.items())


def is_reference(entry: Entry) -> bool:
    return entry.name == REFERENCE.name


def _refusal(entry: Entry, call: Any, request: Request, card: Card) -> str | None:
    if is_reference(entry):
        return None
    if request.backend not in (None, *entry.backends):
        return f"the back end {request.backend} was asked for"
    if reason := next(filter(None, (checks.SETS[name].refusal(card) for name in entry.needs)), ""):
        return reason
    is_internal = entry.calls_back or not all(checks.SETS[x].can_be_exported for x in entry.needs)
    if card.is_for_export and is_internal:
        return "jax.export cannot store it"
    if options := ", ".join(entry.unsupported(call)):
        return f"it does not support {options}"
    # The sets' checks come last, because the first time they run kernels.
    distrusts = (checks.distrust(name, card) for name in entry.needs)
    return entry.refusal(call, card) or next(filter(None, distrusts), None)


def _favours_ours(mode: Mode, card: Card) -> bool:
    """Whether our `mma.sync` GEMM should run where it has not been timed against a library's.

    No library has fp16_staged, and in true_fp16 only ours is sure to sum K in one pass. But
    data-centre cards from Hopper on have faster instructions than `mma.sync`, which cuBLAS uses.
    """
    if mode == Mode.FP16_STAGED:
        return True
    return mode == Mode.TRUE_FP16 and card.capability[0] not in (9, 10, 11)


def select(
    table: KernelTable[Any, Any], call: Any, request: Request, card: Card, race: Race | None = None
) -> Selection:
    """The first entry of a table that can run `call`, or the fastest of it and its rivals.

    Args:
        table: the operation's.
        call: its description, from `kernels.specs`.
        request: what the user asked for.
        card: what will run it.
        race: in place of the table's. With neither, the first rival stands for them all.
    """
    card = card.limited_to(request.capability)
    if reason := (table.capability and card.lacks(table.capability)) or table.refusal(call):
        return Selection(REFERENCE, reason)
    if request.quick_compile and request.backend is None:
        for entry in table.entries:
            if entry.compiles_quickly and not _refusal(entry, call, request, card):
                return Selection(entry, "the quickest to compile")
    entries, refusals = iter((*table.entries, REFERENCE)), dict[str, str]()
    for entry in entries:
        if not (reason := _refusal(entry, call, request, card)):
            break
        refusals[entry.name] = reason
    if not entry.is_timed or request.backend is not None:
        return Selection(entry, refusals=refusals)
    rivals = [own for own in entries if own.is_timed and not _refusal(own, call, request, card)]
    if rivals and tuning.can_measure(card, call.flops):
        by_name, race = {own.name: own for own in (entry, *rivals)}, race or table.race
        winner = by_name[race(call, by_name, card)] if race else entry
        return Selection(winner, f"the fastest on this card of {', '.join(by_name)}")
    if rivals and not all(_favours_ours(mode, card) for mode in call.modes):
        refusals[entry.name], entry = "it has not been timed against the library here", rivals[0]
    return Selection(entry, refusals=refusals)
