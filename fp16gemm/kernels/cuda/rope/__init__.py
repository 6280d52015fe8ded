"""The rope kernels."""
