"""Copies between shared tiles and arrays of any width that is a multiple of 8.

Mosaic describes an array to the copy engine as whole tiles, 64 elements wide, and so refuses other
widths. But a buffer that is one tile wide has the same bytes with or without tiling. Without, the
engine knows the true width: it reads zeros past it, and writes nothing there.
"""

import dataclasses

from ..common import Ref
from .tiling import CHUNK


def _untiled(buffer: Ref) -> Ref:
    """Pallas has no public way to take a transform off a reference."""
    unswizzle, untile, *indexers = buffer.transforms
    shape = dataclasses.replace(buffer, transforms=(unswizzle, untile)).shape
    plain = dataclasses.replace(buffer, transforms=(unswizzle,)).reshape(shape)
    return dataclasses.replace(plain, transforms=(*plain.transforms, *indexers))


def facing(buffer: Ref, array: Ref) -> Ref:
    """A buffer from `shared_tiles`, as the other end of a copy to or from part of `array`.

    If the array ends inside a tile, the buffer must be `CHUNK` 16-bit elements wide.
    """
    return _untiled(buffer) if array.shape[-1] % CHUNK else buffer
