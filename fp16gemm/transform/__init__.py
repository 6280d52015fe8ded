"""Finds the matmuls in any JAX function, and rewrites them."""
