"""The JAX primitives that carry a mode: a product, and an operation with fused kernels."""
