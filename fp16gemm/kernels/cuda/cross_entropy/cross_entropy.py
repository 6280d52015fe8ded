"""The kernels of a softmax cross-entropy. Each pass reads the logits once."""

from typing import Any

import jax
import jax.numpy as jnp

from ....numerics.shapes import round_up
from ....runtime.launch import Constant, Kernel
from ...specs import LossInputs, LossSpec, LossTerms, Targets

_MOST_THREADS, _UNROLL = 256, 4
# A block that sums its columns takes more rows, so that there are fewer sums left to add.
_BLOCK_ROWS, _SUMMING_BLOCK_ROWS = 16, 128


def _threads(columns: int, each: int) -> int:
    return min(round_up(-(-columns // each), 32), _MOST_THREADS)


def _constants(spec: LossSpec, segments: int, width: int) -> dict[str, Constant]:
    return {
        "SEGMENTS": segments,
        "WIDTH": width,
        "SOFT_CAP": float(spec.soft_cap or 0),
        "UNROLL": _UNROLL,
    }


def forward(spec: LossSpec, inputs: LossInputs, targets: Targets) -> LossTerms:
    rows, segments = targets.labels.shape
    width = inputs.product.shape[1] // segments
    threads, term = _threads(width, 8 * _UNROLL), jax.ShapeDtypeStruct((rows, segments), "float32")
    constants, shared_bytes = _constants(spec, segments, width), threads // 32 * 16
    kernel = Kernel("cross_entropy", constants, rows * segments, threads, shared_bytes)
    types = LossTerms(term, term, term, term if spec.sums_logits else None)  # type: ignore[arg-type]
    terms: Any = kernel({**inputs._asdict(), **targets._asdict()}, types._asdict())
    return LossTerms(*terms)


def backward(
    spec: LossSpec, inputs: LossInputs, targets: Targets, largest: jax.Array, cotangent: LossTerms
) -> LossInputs:
    (product, bias), (rows, segments) = inputs, targets.labels.shape
    width = product.shape[1] // segments
    threads, block_rows = _threads(width, 8), _BLOCK_ROWS if bias is None else _SUMMING_BLOCK_ROWS
    down, across = -(-rows // block_rows), segments * -(-width // (8 * threads))
    constants = {**_constants(spec, segments, width), "ROWS": rows, "BLOCK_ROWS": block_rows}
    kernel = Kernel("cross_entropy_grad", constants, down * across, threads, in_place=True)
    of_rows = {
        "largest": largest,
        "weight_grad": cotangent.weight,
        "picked_grad": cotangent.picked,
        "total_grad": cotangent.total,
    }
    sums = jax.ShapeDtypeStruct((down, product.shape[1]), jnp.float32)
    outputs = {
        "product_grad": jax.ShapeDtypeStruct(product.shape, product.dtype),
        "column_sums": None if bias is None else sums,
    }
    grads: Any = kernel({**inputs._asdict(), **targets._asdict(), **of_rows}, outputs)
    return LossInputs(grads[0], None if bias is None else grads[1].sum(axis=0))
