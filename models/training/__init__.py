"""A training run: its settings, step, loop, devices and files."""
