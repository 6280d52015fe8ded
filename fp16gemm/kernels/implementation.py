"""What a kernel says of itself, so that `dispatch` can tell whether it may run a call."""

import dataclasses
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, Generic, TypeVar

from ..runtime.card import Card

CallT = TypeVar("CallT")  # A description from `specs`.
KernelsT = TypeVar("KernelsT")  # A protocol from `protocols`.


class _AnyValue:
    def __contains__(self, value: object) -> bool:
        return True


def any_value_of(*names: str) -> dict[str, Container[Any]]:
    """For `Implementation.supports`."""
    return dict.fromkeys(names, _AnyValue())


@dataclasses.dataclass(frozen=True, eq=False)
class Implementation(Generic[CallT, KernelsT]):
    """One way to run an operation.

    Attributes:
        name: what reports call it.
        load: returns its kernels. Mosaic's are imported only then, as that takes a second.
        supports: each field of a call that it reads, with the values that it can take. A call
            that sets any other field goes to the next implementation.
        refusal: why it cannot run a call that it supports, as for a size or a card. None if it can.
        needs: the sets of kernels in `dispatch.checks` that must work on the card.
        backends: the back ends that a user may name and get it.
        multiplies: whether the operation's products are its own, or go where plain ones do.
        is_timed: whether it must beat the later entries that have this flag, on the user's card.
        compiles_quickly: whether it is CUDA C++, which compiles on any core and is kept on disk.
        calls_back: whether Python launches it, from a `buffer_callback`.
        load_for_training: returns the kernels for a pass that has a gradient, if they are others.
    """

    name: str
    load: Callable[[], KernelsT]
    supports: Mapping[str, Container[Any]]
    refusal: Callable[[CallT, Card], str | None] = lambda call, card: None
    needs: tuple[str, ...] = ()
    backends: tuple[str, ...] = ()
    multiplies: bool = True
    is_timed: bool = False
    compiles_quickly: bool = False
    calls_back: bool = False
    load_for_training: Callable[[], KernelsT] | None = None

    def kernels(self, for_training: bool) -> KernelsT:
        return ((for_training and self.load_for_training) or self.load)()

    def unsupported(self, call: Any) -> Iterator[str]:
        """The fields that `call` sets and these kernels would ignore. Nested ones count too."""
        for name, default in _defaults(call).items():
            value = getattr(call, name)
            if name in self.supports:
                if value not in self.supports[name]:
                    yield f"{name}={value}"
            elif default is dataclasses.MISSING and _defaults(value):
                yield from self.unsupported(value)
            elif type(value) is not type(default) or value != default:
                yield name


def _defaults(value: Any) -> dict[str, Any]:
    """The fields of a dataclass or a named tuple, each with its default or `MISSING`."""
    if dataclasses.is_dataclass(value):
        return {field.name: field.default for field in dataclasses.fields(value)}
    names = getattr(value, "_fields", ())
    return {name: value._field_defaults.get(name, dataclasses.MISSING) for name in names}
