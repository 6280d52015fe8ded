"""Names that users type: how they are spelled, and what to say of one that is unknown."""

import difflib
from collections.abc import Iterable


def normalize_name(name: str) -> str:
    return name.strip().lower().replace("-", "_")


def nearest_name(name: str, valid: Iterable[str]) -> str | None:
    """The valid name that a typo most likely meant, if any is close."""
    spellings = {normalize_name(known): known for known in valid}
    nearest = difflib.get_close_matches(normalize_name(name), spellings, n=1)
    return spellings[nearest[0]] if nearest else None


def unknown_name(
    kind: str, name: str, valid: Iterable[str], also: Iterable[str] = ()
) -> ValueError:
    """An error that lists the `valid` names, and suggests the nearest of those and of `also`."""
    valid = list(valid)
    nearest = nearest_name(name, [*valid, *also])
    hint = f" (did you mean {nearest!r}?)" if nearest else ""
    return ValueError(f"unknown {kind} {name!r}{hint}; choose from {', '.join(valid)}")
