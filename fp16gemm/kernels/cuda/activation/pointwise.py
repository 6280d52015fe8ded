"""Activations and their gradients as kernels of their own. Widths are multiples of 8."""

from typing import Any

import jax
import jax.numpy as jnp

from ....runtime.launch import Kernel
from ...specs import Activation
from .epilogue import Epilogue, Finished, finished

_THREADS, _BLOCK_COLUMNS = 256, 256
# A block that sums its columns takes more rows, so that there are fewer sums left to add.
_BLOCK_ROWS, _SUMMING_BLOCK_ROWS = 32, 128


def _kernel(
    file: str, label: str, shape: tuple[int, ...], epilogue: Epilogue, sums: bool
) -> Kernel:
    (rows, width), block_rows = shape, _SUMMING_BLOCK_ROWS if sums else _BLOCK_ROWS
    sizes = {"ROWS": rows, "WIDTH": width, "BLOCK_ROWS": block_rows}
    blocks = -(-rows // block_rows) * -(-width // _BLOCK_COLUMNS)
    shared_bytes = 32 * _THREADS * sums
    return Kernel(
        file, {**sizes, **epilogue.constants}, blocks, _THREADS, shared_bytes, label=label
    )


def finish(product: jax.Array, epilogue: Epilogue) -> Finished:
    """An epilogue on a (rows, width) product that a library made."""
    kernel = _kernel(
        "activate", epilogue.label, product.shape, epilogue, epilogue.slope is not None
    )
    outputs = epilogue.outputs((1, *product.shape), product.dtype, _SUMMING_BLOCK_ROWS)  # type: ignore[arg-type]
    return finished(kernel({"product": product, **epilogue.inputs}, outputs))


def activate(
    product: jax.Array, bias: jax.Array | None, activation: Activation, with_slope: bool
) -> tuple[jax.Array, jax.Array | None]:
    """`activation(product + bias)` for a (rows, width) product, and the slope there."""
    out, slope, _ = finish(product, Epilogue(bias, activation, with_slope))
    return out[0], slope


def times_slope_at(x: jax.Array, activation: Activation, cotangent: jax.Array) -> jax.Array:
    """`cotangent` times the activation's slope at `x`."""
    chunks = x.size // 8
    constants = {"CHUNKS": chunks, **Epilogue(activation=activation).constants}
    kernel = Kernel("activate_grad", constants, -(-chunks // _THREADS), _THREADS)  # type: ignore[arg-type]
    inputs = {"x": x.reshape(chunks, 8), "cotangent": cotangent.reshape(chunks, 8)}
    results: Any = kernel(inputs, {"x_grad": jax.ShapeDtypeStruct((chunks, 8), x.dtype)})
    return results[0].reshape(x.shape)


def _gate(
    product: jax.Array,
    bias: jax.Array | None,
    activation: Activation,
    hidden_grad: jax.Array | None,
) -> list[Any]:
    rows, width = len(product), product.shape[1] // 2
    halves, is_backward = product.reshape(rows, 2, width), hidden_grad is not None
    sums = jax.ShapeDtypeStruct((-(-rows // _SUMMING_BLOCK_ROWS), 2, width), jnp.float32)
    label, has_sums = (
        f"gated_{activation}" + "_grad" * is_backward,
        is_backward and bias is not None,
    )
    kernel = _kernel("gate", label, (rows, width), Epilogue(activation=activation), has_sums)
    bias = None if bias is None else bias.reshape(2, width)
    outputs = {
        "hidden": jax.ShapeDtypeStruct((rows, width), product.dtype),
        "product_grad": jax.ShapeDtypeStruct(halves.shape, product.dtype) if is_backward else None,
        "column_sums": sums if has_sums else None,
    }
    return kernel({"product": halves, "bias": bias, "hidden_grad": hidden_grad}, outputs)


def gate(product: jax.Array, bias: jax.Array | None, activation: Activation) -> jax.Array:
    """`activation(gate) * value`, where `product + bias` is (rows, 2 · width): [gate | value]."""
    return _gate(product, bias, activation, None)[0]


def gate_grad(
    product: jax.Array, bias: jax.Array | None, activation: Activation, hidden_grad: jax.Array
) -> tuple[jax.Array, jax.Array, Any]:
    """`gate`'s result again, and the gradients of `product` and, in fp32, of `bias`."""
    hidden, grad, sums = _gate(product, bias, activation, hidden_grad)
    return hidden, grad.reshape(product.shape), None if sums is None else sums.sum(axis=0).ravel()
