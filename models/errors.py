"""The error for mistakes that the user can mend."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A bad file, flag or setting. Commands print its one-line message without a traceback."""


def nearest_hint(name: str, valid: Iterable[str]) -> str:
    """Suggest the valid name closest to `name`, or list them all if none is close."""
    names = list(valid)
    nearest = difflib.get_close_matches(name, names, n=1)
    return f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(names)}"
