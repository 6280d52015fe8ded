"""The memory that XLA plans for a compiled program."""

from typing import Any


def planned_bytes(usage: Any) -> int:
    """The peak on one device, from `Compiled.memory_analysis()`. A donated argument counts once."""
    needed: int = usage.argument_size_in_bytes + usage.temp_size_in_bytes
    needed += usage.output_size_in_bytes - usage.alias_size_in_bytes
    return needed
