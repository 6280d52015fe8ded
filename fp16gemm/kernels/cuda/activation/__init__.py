"""The activation kernels."""
