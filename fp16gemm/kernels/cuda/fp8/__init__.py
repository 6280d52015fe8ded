"""The fp8 kernels."""
