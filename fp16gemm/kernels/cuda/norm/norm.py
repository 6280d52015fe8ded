"""LayerNorm and RMSNorm with what comes before them, in one pass over memory each way."""

from typing import Any

import jax
import jax.numpy as jnp

from ....numerics import dropout
from ....numerics.dropout import DropoutSeeds
from ....numerics.shapes import round_up
from ....runtime.card import target_card
from ....runtime.launch import Constant, Kernel
from ...specs import NormInputs, NormSpec

# A thread holds eight columns of a row, or four times that if the row would take more threads.
_MOST_ROW_THREADS = 512
_FORWARD_THREADS, _BACKWARD_THREADS = 128, 256  # In a block, unless a row needs more.
# The backward kernel's blocks stay for many rows. With one aligned chunk each, this many threads
# fit a core's registers. A lean kernel has no dropout, and sums at most one vector's gradient.
_THREADS_PER_CORE, _LEAN_THREADS_PER_CORE = 640, 1024


def _constants(spec: NormSpec, x: jax.Array, row_threads: int) -> dict[str, Constant]:
    rows, width = x.shape
    return {
        "ROWS": rows,
        "WIDTH": width,
        "ROW_THREADS": row_threads,
        "CHUNKS": -(-width // (8 * row_threads)),
        "IS_CENTRED": spec.kind == "layer",
        "EPSILON": spec.epsilon,
        "DROPOUT_THRESHOLD": int(dropout.threshold(spec.dropout_rate)),
        "DROPOUT_GAIN": dropout.gain(spec.dropout_rate),
    }


def _row_threads(width: int) -> int:
    chunks = 1 if width <= 8 * _MOST_ROW_THREADS else 4
    return round_up(-(-width // (8 * chunks)), 32)


def _seeds(seeds: DropoutSeeds | None) -> dict[str, jax.Array | None]:
    return {"row_seeds": seeds and seeds.rows, "column_seeds": seeds and seeds.columns}  # type: ignore[dict-item]


def forward(spec: NormSpec, inputs: NormInputs, seeds: DropoutSeeds | None) -> list[Any]:
    """The normalised rows, their argument if the spec asks for it, and their statistics."""
    x = inputs.x
    row_threads = _row_threads(x.shape[1])
    groups = max(_FORWARD_THREADS // row_threads, 1)
    threads, constants = groups * row_threads, _constants(spec, x, row_threads)
    kernel = Kernel("norm", constants, -(-len(x) // groups), threads, shared_bytes=threads // 2)
    outputs = {
        "out": jax.ShapeDtypeStruct(x.shape, spec.dtype),
        "total": jax.ShapeDtypeStruct(x.shape, inputs.sum_dtype) if spec.returns_sum else None,
        "statistics": jax.ShapeDtypeStruct((len(x), 2), jnp.float32),
    }
    return kernel({**inputs._asdict(), **_seeds(seeds)}, outputs)


def backward(
    spec: NormSpec,
    inputs: NormInputs,
    seeds: DropoutSeeds | None,
    total: jax.Array | None,
    statistics: jax.Array,
    cotangents: tuple[jax.Array, ...],
    total_cotangent: jax.Array | None,
) -> NormInputs:
    """The gradients of `inputs`, for the sum of one or two `cotangents` of the normalised rows."""
    (x, residual, *vectors), (rows, width) = inputs, inputs.x.shape
    row_threads = _row_threads(width)
    groups = max(_BACKWARD_THREADS // row_threads, 1)
    threads = groups * row_threads
    named = zip(inputs._fields[2:], vectors, strict=True)
    summed = {f"SUMS_{name.upper()}": vector is not None for name, vector in named}
    is_lean = sum(summed.values()) <= 1 and seeds is None
    per_core = max((_LEAN_THREADS_PER_CORE if is_lean else _THREADS_PER_CORE) // threads, 1)
    if width % 8 or width > 8 * row_threads:
        per_core = 1
    blocks = min(-(-rows // groups), per_core * target_card().cores)
    constants = {**_constants(spec, x, row_threads), **summed, "BLOCKS": blocks}
    kernel = Kernel("norm_grad", constants, blocks, threads, 32 * threads, per_core)

    # With their sum at hand the inputs are not read, so XLA need not keep them.
    terms = {name: getattr(inputs, name) if total is None else None for name in inputs._fields[:3]}
    arrays = {
        **terms,
        **_seeds(seeds),
        "scale": inputs.scale,
        "total": total,
        "statistics": statistics,
        "cotangent": cotangents[0],
        "cotangent_2": cotangents[1] if len(cotangents) > 1 else None,
        "total_cotangent": total_cotangent,
    }
    residual_type = None  # Without dropout, one array is the gradient of both terms.
    if residual is not None and (seeds is not None or residual.dtype != x.dtype):
        residual_type = jax.ShapeDtypeStruct(x.shape, residual.dtype)
    # One array for all vectors, so that one more kernel adds up the blocks' sums.
    sums_type = jax.ShapeDtypeStruct((blocks, sum(summed.values()), width), jnp.float32)
    outputs = {
        "x_grad": jax.ShapeDtypeStruct(x.shape, x.dtype),
        "residual_grad": residual_type,
        "vector_sums": sums_type if sums_type.size else None,
    }
    results: list[Any] = kernel(arrays, outputs)
    x_grad, residual_grad, sums = results
    if residual is not None and residual_grad is None:
        residual_grad = x_grad
    totals = iter(() if sums is None else sums.sum(axis=0))
    vector_grads = (None if own is None else next(totals).astype(own.dtype) for own in vectors)
    return NormInputs(x_grad, residual_grad, *vector_grads)
