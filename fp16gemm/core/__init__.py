"""The JAX primitives that carry a mode: a product, and an operation with fused kernels."""

from . import lowering  # noqa: F401 (it registers how fused operations are lowered)
