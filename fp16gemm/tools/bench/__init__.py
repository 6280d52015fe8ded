"""Benchmarks of GEMMs and attention, and the timing that every benchmark uses."""
