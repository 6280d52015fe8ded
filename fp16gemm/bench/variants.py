"""Variants: the same code as it runs by default, on one back end, or as on an older card."""

import contextlib
import os
import re
from collections.abc import Iterator

import jax

from ..dispatch.request import BACKENDS
from ..messages import unknown_name

DEFAULT = "default"


def check_variant(name: str) -> str:
    if name not in (DEFAULT, *BACKENDS) and not re.fullmatch(r"\d+\.\d", name):
        raise unknown_name("variant", name, (DEFAULT, *BACKENDS, "a compute capability like 8.9"))
    return name


@contextlib.contextmanager
def variant(name: str) -> Iterator[None]:
    """Sets the variable that a user would, for what is traced and lowered in the block."""
    if name == DEFAULT:
        yield
        return
    variable = "FP16GEMM_BACKEND" if name in BACKENDS else "FP16GEMM_CAPABILITY"
    before, os.environ[variable] = os.environ.get(variable, ""), name
    jax.clear_caches()  # Variables are no part of jit's cache key.
    try:
        yield
    finally:
        os.environ[variable] = before
        jax.clear_caches()


def label(name: str) -> str | None:
    """For a table's `variant` column, which shows only if some row has one."""
    return None if name == DEFAULT else name
