"""The norm kernels."""
