"""Flax linen layers whose `precision` is carried out."""

from __future__ import annotations

from typing import Any

from flax import linen as nn

from .dot import dot_general as _dot_general


class Dense(nn.Dense):
    """`flax.linen.Dense` in a mode or a policy."""

    dot_general: Any = _dot_general
