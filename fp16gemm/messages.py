"""Text for users: what to say of a name that is unknown, and plain tables."""

import difflib
from collections.abc import Container, Iterable, Sequence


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


def align(rows: Sequence[Sequence[str]], numeric: Container[int] = ()) -> str:
    """Lines up the cells: to the right in the `numeric` columns, and to the left elsewhere."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.rjust(width) if i in numeric else cell.ljust(width)
            for i, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    )
