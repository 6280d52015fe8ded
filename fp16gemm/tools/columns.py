"""Plain-text tables."""

from collections.abc import Container, Sequence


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
