"""Shared buffers for copies to and from arrays of any width that is a multiple of 8.

Mosaic describes an array to the copy engine as whole tiles, 64 elements wide, and so refuses other
widths. But a buffer that is one tile wide has the same bytes with or without tiling. Without, the
engine knows the true width: it reads zeros past it, and writes nothing there. So such a buffer gets
two views of one memory.
"""

from collections.abc import Sequence
from typing import NamedTuple

from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from .. import common
from ..common import Allocation, Ref
from .tiling import CHUNK


class _TwoViews(NamedTuple):
    union: Ref  # In a kernel, it unpacks into the tiled view and the untiled one.


def _two_views(shape: tuple[int, ...], dtype: DTypeLike) -> Allocation:
    untiled = plgpu.SMEM(shape, dtype, transforms=(plgpu.SwizzleTransform(128),))  # type: ignore[abstract]
    return _TwoViews(plgpu.RefUnion(common.shared_tiles(shape, dtype), untiled))


def buffer_for(widths: Sequence[int], shape: tuple[int, ...], dtype: DTypeLike) -> Allocation:
    """Shared tiles that arrays of those widths pass through. Use it by the next two functions.

    If one of the arrays ends inside a tile, the buffer must be `CHUNK` 16-bit elements wide.
    """
    is_odd = any(width % CHUNK for width in widths)
    return _two_views(shape, dtype) if is_odd else common.shared_tiles(shape, dtype)


def in_tiles(buffer: Ref) -> Ref:
    """As `wgmma` and the threads see it."""
    return buffer.union[0] if isinstance(buffer, _TwoViews) else buffer


def for_copies(buffer: Ref) -> Ref:
    return buffer.union[1] if isinstance(buffer, _TwoViews) else buffer
