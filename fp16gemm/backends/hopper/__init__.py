"""Our own kernels for Hopper GPUs, in Pallas Mosaic GPU. They are imported on first use."""

from __future__ import annotations

from typing import Any

import jax
from jax.typing import DTypeLike

from ...precision import Mode
from ..card import Card
from ..gemm import DimensionNumbers

MODES = (Mode.TRUE_FP16, Mode.FP16_ACC32, Mode.BF16, Mode.FP16X3)
# Mosaic GPU's interface changes between releases, so the kernels run only where they were tested.
JAX_VERSIONS = ((0, 11, 2),)


def refusal(mode: Mode | None, card: Card) -> str | None:
    """Why the kernels cannot run. A `mode` of None asks about those without a matmul."""
    if not card.is_hopper:
        return "it needs a GPU of compute capability 9.0"
    if jax.__version_info__ not in JAX_VERSIONS:
        tested = ", ".join(".".join(map(str, version)) for version in JAX_VERSIONS)
        return f"it needs JAX {tested}, and this is {jax.__version__}"
    return None if mode is None or mode in MODES else f"it runs only {', '.join(MODES)}"


def dot(
    lhs: jax.Array,
    rhs: jax.Array,
    dims: DimensionNumbers,
    mode: Mode,
    dtype: DTypeLike,
    out_sharding: Any = None,
) -> jax.Array:
    from . import matmul

    return matmul.dot(lhs, rhs, dims, mode, dtype)
