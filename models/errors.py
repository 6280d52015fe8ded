"""The error for mistakes that the user can mend."""

from collections.abc import Iterable

from fp16gemm.toolkit import nearest_name


class InputError(ValueError):
    """A bad file, flag or setting. Commands print its one-line message without a traceback."""


def nearest_hint(name: str, valid: Iterable[str]) -> str:
    """Suggest the valid name closest to `name`, or list them all if none is close."""
    names = list(valid)
    nearest = nearest_name(name, names)
    return f"did you mean {nearest!r}?" if nearest else f"choose from {', '.join(names)}"
