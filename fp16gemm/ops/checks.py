"""Options that kernels are compiled for. Each number becomes a Python float."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import numpy as np


def _as_float(name: str, value: Any, rule: str, holds: Callable[[float], bool]) -> float:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{name} cannot be traced; compute it in Python, or make it a static argument of jit"
        )
    is_array = isinstance(value, np.ndarray | jax.Array)
    is_number = value.ndim == 0 if is_array else isinstance(value, numbers.Real)
    if isinstance(value, bool) or not (is_number and holds(float(value))):
        raise ValueError(f"{name} must be a number {rule}; got {value!r}")
    return float(value)


def as_positive(name: str, value: Any) -> float:
    return _as_float(name, value, "above 0", lambda x: 0 < x < math.inf)


def as_non_negative(name: str, value: Any) -> float:
    return _as_float(name, value, "of at least 0", lambda x: 0 <= x < math.inf)


def as_rate(name: str, value: Any) -> float:
    return _as_float(name, value, "from 0 to 1", lambda x: 0 <= x <= 1)


def as_soft_cap(value: Any) -> float | None:
    return None if value is None else as_positive("soft_cap", value)


def check_truth(**flags: object) -> None:
    """Text such as "false" would count as true."""
    for name, value in flags.items():
        if value not in (False, True):
            raise ValueError(f"{name} must be True or False; got {value!r}")
