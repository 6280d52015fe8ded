"""Activations, as kernels of their own."""
