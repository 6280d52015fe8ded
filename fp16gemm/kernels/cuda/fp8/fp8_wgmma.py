"""The launch of the fp8 GEMM on wgmma, `fp8_wgmma.cu`.

It is CUDA C++ because each run must start its sums anew, and Mosaic's wgmma can only add to them.
"""

from ....numerics.fp8 import RUN
from ....runtime.card import HOPPER, target_card
from ....runtime.launch import Constant, Kernel, shared_bytes_limit
from .fp8_matmul import Product
from .fp8_tiles import STAGED_BYTES, TILE_BYTES

_THREADS, _BULKY_THREADS = 384, 512
_MBARRIER_BYTES = 128
_RIGHT_BYTES = RUN * RUN + 128  # A right operand's scales are all alike, so a few will do.
_LONG_SUM = 16  # Runs. From here on, storing a result takes little of the time.


def _height(product: Product, cores: int) -> int:
    """How many tiles a block makes at once: two if that is no slower, since it spares L2."""
    if not product.finisher.is_plain or product.down % 2 or product.runs < _LONG_SUM:
        return 1
    return 2 if 2 * -(-product.tiles // (2 * cores)) == -(-product.tiles // cores) else 1


def on_wgmma(product: Product, constants: dict[str, Constant], label: str) -> Kernel:
    cores, shared_bytes = target_card().cores, shared_bytes_limit(HOPPER)
    height = _height(product, cores)
    ring_bytes = shared_bytes - _MBARRIER_BYTES - product.finisher.staged_tiles * STAGED_BYTES
    blocks = min(product.tiles // height, cores)
    stages = ring_bytes // (height * TILE_BYTES + _RIGHT_BYTES)
    threads = _BULKY_THREADS if product.finisher.is_bulky else _THREADS
    constants = {**constants, "HEIGHT": height, "BLOCKS": blocks, "STAGES": stages}
    constants["RIGHT_BYTES"] = _RIGHT_BYTES
    return Kernel(
        "fp8_wgmma", constants, blocks, threads, shared_bytes, label=label, capability=HOPPER
    )
