"""Gives a clone's top-level `models/` folder its installed name, `fp16gemm.models`.

A wheel holds that folder here, in place of this file.
"""

from pathlib import Path

__path__ = [str(Path(__file__).parents[2] / "models")]
