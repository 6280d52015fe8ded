"""Our kernels for Hopper GPUs, in Pallas Mosaic GPU: the back end `hopper`.

Each operation's folder says in `__init__.py` what it supports, and imports the rest on first use.
"""

from typing import Any

import jax

from ...runtime.card import Card

OLDEST_JAX = (0, 11, 2)
HOPPER: dict[str, Any] = {"needs": ("hopper",), "backends": ("hopper",)}  # Of an `Implementation`.


def refusal(card: Card) -> str | None:
    """Why none of these kernels can run."""
    if not card.is_hopper:
        return "it needs a GPU of compute capability 9.0"
    if jax.__version_info__ < OLDEST_JAX:
        return f"it needs JAX {'.'.join(map(str, OLDEST_JAX))}, and this is {jax.__version__}"
    return None
