"""The kernel for a softmax cross-entropy, which reads (rows, classes) logits once."""

from typing import Any

import jax
import jax.numpy as jnp

from ....numerics.shapes import round_up
from ....runtime.launch import Kernel

_MOST_THREADS, _UNROLL = 256, 4


def _threads(classes: int) -> int:
    return min(round_up(-(-classes // (8 * _UNROLL)), 32), _MOST_THREADS)


def forward(logits: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each row's log-sum-exp and its label's logit, in fp32."""
    rows, classes = logits.shape
    threads, each_row = _threads(classes), jax.ShapeDtypeStruct((rows,), jnp.float32)
    constants = {"CLASSES": classes, "UNROLL": _UNROLL}
    kernel = Kernel("cross_entropy", constants, rows, threads, shared_bytes=threads // 32 * 8)
    inputs = {"logits": logits, "labels": labels}
    results: Any = kernel(inputs, {"log_total": each_row, "picked": each_row})
    return tuple(results)
