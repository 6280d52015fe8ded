"""The cross entropy kernels."""
