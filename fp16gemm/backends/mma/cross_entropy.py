"""The kernels for a softmax cross-entropy, which read (rows, classes) logits once each."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from ..gemm import round_up
from .launch import Kernel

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


def backward(
    logits: jax.Array,
    labels: jax.Array,
    log_total: jax.Array,
    log_total_grad: jax.Array,
    picked_grad: jax.Array,
) -> jax.Array:
    """The gradient of the logits, from those of `forward`'s results."""
    rows, classes = logits.shape
    threads, constants = _threads(classes), {"CLASSES": classes, "UNROLL": _UNROLL}
    blocks = rows * -(-classes // (8 * _UNROLL * threads))
    inputs = {
        "logits": logits,
        "labels": labels,
        "log_total": log_total,
        "log_total_grad": log_total_grad,
        "picked_grad": picked_grad,
    }
    outputs = {"logits_grad": jax.ShapeDtypeStruct(logits.shape, logits.dtype)}
    results: Any = Kernel("cross_entropy_grad", constants, blocks, threads)(inputs, outputs)
    return results[0]
