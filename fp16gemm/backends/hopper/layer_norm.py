"""Bias, dropout, residual and LayerNorm in one pass over memory, and their gradients in another.

A warp holds a whole row, so a row's statistics need only shuffles. The backward kernel recomputes
them from the inputs, so the forward kernel saves nothing.
"""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from .. import dropout
from ..card import card_for
from . import mosaic

ROWS = 4  # One for each warp.
_LAYOUT = plgpu.Layout.TILED(
    plgpu.Tiling(((ROWS, 128), (4,))), warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1
)
_FORWARD_BLOCKS_PER_CORE = 16
_BACKWARD_BLOCKS_PER_CORE = 2


class _Rows:
    """Four rows of the arrays, as fp32 in registers."""

    def __init__(self, group: jax.Array, width: int) -> None:
        self.index, self.shape = pl.ds(group * ROWS, ROWS), (ROWS, width)

    def read(self, ref: Any) -> jax.Array:
        return mosaic.load(ref.at[self.index], _LAYOUT).astype(jnp.float32)

    def write(self, ref: Any, value: jax.Array) -> None:
        ref[self.index] = value.astype(ref.dtype)

    def per_column(self, ref: Any) -> jax.Array:
        return mosaic.spread(mosaic.load(ref, _LAYOUT.reduce(0)), 1, self.shape, _LAYOUT)

    def per_row(self, vector: jax.Array) -> jax.Array:
        return mosaic.spread(vector, 0, self.shape, _LAYOUT)

    def mean(self, x: jax.Array) -> jax.Array:
        return x.sum(axis=1) * (1 / self.shape[1])

    def normalize(self, refs: Any, epsilon: float, rate: float) -> tuple[jax.Array, Any, Any]:
        """The normalised rows, 1/σ, and a function that applies these rows' dropout."""
        total, keep = self.read(refs["x"]), None
        residual = None if refs["residual"] is None else self.read(refs["residual"])
        if (words := refs["words"]) is not None:
            row_words = self.per_row(mosaic.load(words.rows.at[self.index], _LAYOUT.reduce(1)))
            keep = row_words * self.per_column(words.columns) > dropout.threshold(rate)

        def drop(x: jax.Array) -> jax.Array:
            return x if keep is None else jnp.where(keep, x * dropout.gain(rate), 0.0)

        total = drop(total + self.per_column(refs["input_bias"]))
        if residual is not None:
            total += residual
        centred = total - self.per_row(self.mean(total))
        inverse = self.per_row(lax.rsqrt(self.mean(centred * centred) + epsilon))
        return centred * inverse, inverse, drop


def _over_rows(shape: tuple[int, int], blocks: int, body: Any, carry: Any = None) -> Any:
    block = lax.axis_index("block")
    count = lax.div(shape[0] // ROWS - block + blocks - 1, jnp.int32(blocks))
    return lax.fori_loop(0, count, lambda i, c: body(_Rows(block + i * blocks, shape[1]), c), carry)


def _forward_kernel(blocks: int, epsilon: float, rate: float, refs: Any, out: Any, _: Any) -> None:
    def body(rows: _Rows, _: None) -> None:
        normal = rows.normalize(refs, epsilon, rate)[0]
        rows.write(out, normal * rows.per_column(refs["scale"]) + rows.per_column(refs["bias"]))

    _over_rows(out.shape, blocks, body)


def _backward_kernel(blocks: int, epsilon: float, rate: float, refs: Any, out: Any, _: Any) -> None:
    x_grad, residual_grad, column_sums = out

    def body(rows: _Rows, sums: Any) -> Any:
        cotangent = functools.reduce(lax.add, map(rows.read, refs["cotangents"]))
        normal, inverse, drop = rows.normalize(refs, epsilon, rate)
        scaled = cotangent * rows.per_column(refs["scale"])
        along = rows.per_row(rows.mean(scaled * normal))
        total_grad = (scaled - rows.per_row(rows.mean(scaled)) - normal * along) * inverse
        dropped = drop(total_grad)
        rows.write(x_grad, dropped)
        if residual_grad is not None:
            rows.write(residual_grad, total_grad)
        return sums[0] + dropped, sums[1] + cotangent * normal, sums[2] + cotangent

    zeros = plgpu.layout_cast(jnp.zeros((ROWS, x_grad.shape[1]), jnp.float32), _LAYOUT)
    for i, total in enumerate(_over_rows(x_grad.shape, blocks, body, (zeros,) * 3)):
        column_sums[lax.axis_index("block"), i] = total.sum(axis=0)


def _blocks(x: jax.Array, per_core: int) -> int:
    return min(len(x) // ROWS, per_core * card_for("cuda").cores)


def _arrays(inputs: Any, words: dropout.DropoutSeeds | None) -> dict[str, Any]:
    x, residual, *vectors = inputs
    input_bias, scale, bias = (vector.astype(jnp.float32) for vector in vectors)
    return dict(x=x, residual=residual, input_bias=input_bias, scale=scale, bias=bias, words=words)


def _launch(kernel: Any, name: str, blocks: int, arrays: Any, out_type: Any) -> Any:
    return mosaic.launch(kernel, name, arrays, out_type, {}, grid=(blocks,), grid_names=("block",))


def forward(
    inputs: Any, words: dropout.DropoutSeeds | None, epsilon: float, rate: float
) -> jax.Array:
    """`inputs` are x, the residual or None, the input's bias, the scale and the bias."""
    x = inputs[0]
    blocks = _blocks(x, _FORWARD_BLOCKS_PER_CORE)
    kernel = functools.partial(_forward_kernel, blocks, epsilon, rate)
    like_x = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return _launch(kernel, "norm", blocks, _arrays(inputs, words), like_x)


def backward(
    inputs: Any,
    words: dropout.DropoutSeeds | None,
    cotangents: tuple[jax.Array, ...],
    epsilon: float,
    rate: float,
) -> tuple[jax.Array | None, ...]:
    """The gradients of `forward`'s inputs, for the sum of the cotangents."""
    x, residual = inputs[:2]
    blocks = _blocks(x, _BACKWARD_BLOCKS_PER_CORE)
    kernel = functools.partial(_backward_kernel, blocks, epsilon, rate)
    separate = residual is not None and words is not None  # Else both have one gradient.
    like_x = jax.ShapeDtypeStruct(x.shape, x.dtype)
    sums = jax.ShapeDtypeStruct((blocks, 3, x.shape[1]), jnp.float32)
    arrays = {**_arrays(inputs, words), "cotangents": cotangents}
    types = like_x, like_x if separate else None, sums
    x_grad, residual_grad, sums = _launch(kernel, "norm_grad", blocks, arrays, types)
    if residual is not None and not separate:
        residual_grad = x_grad
    return x_grad, residual_grad, *sums.sum(axis=0)
