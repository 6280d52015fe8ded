"""The rest of a transformer layer, as functions that run as fused kernels on Hopper.

Kernels and biases are cast to the input's dtype, as by a Flax layer with that `dtype`.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from ..backends import dropout, hopper
from ..backends.choice import Request, kernels_allowed
from ..core import fusion
from ..core.dot import Arithmetic, dot_general
from ..precision import PrecisionLike, widen

_MATMUL = (((1,), (0,)), ((), ()))


@dataclasses.dataclass(frozen=True)
class _Linear:
    arithmetic: Arithmetic
    backend = "hopper"

    def product(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        return dot_general(x, kernel, _MATMUL, self.arithmetic)

    def input_grad(self, cotangent: jax.Array, kernel: jax.Array) -> jax.Array:
        mode = self.arithmetic.policy.input_grad
        return hopper.dot(cotangent, kernel, (((1,), (1,)), ((), ())), mode, kernel.dtype)

    def fits_kernels(self, x: jax.Array, *kernels: jax.Array) -> bool:
        modes = self.arithmetic.policy.modes
        return (
            kernels_allowed(self.arithmetic.request, *modes)
            and all(mode.dtype == x.dtype for mode in modes)
            and x.shape[0] >= 128
            and all(side > 0 and side % 64 == 0 for kernel in kernels for side in kernel.shape)
        )


@dataclasses.dataclass(frozen=True)
class _Dense(_Linear):
    def plain(self, inputs: Any, context: Any) -> tuple[jax.Array, Any]:
        x, kernel, bias = inputs
        out = self.product(x, kernel)
        return out if bias is None else out + bias[None].astype(x.dtype), ()

    def forward(self, inputs: Any, context: Any) -> tuple[jax.Array, Any]:
        from ..backends.hopper import epilogues

        (x, kernel, bias), mode = inputs, self.arithmetic.policy.forward
        if bias is None:
            return hopper.dot(x, kernel, _MATMUL, mode, x.dtype), ()
        return epilogues.matmul_bias(x, kernel, bias, mode), ()

    def backward(self, inputs: Any, context: Any, saved: Any, cotangent: jax.Array) -> Any:
        from ..backends.hopper import matmul

        (x, kernel, bias), mode = inputs, self.arithmetic.policy.weight_grad
        x_grad = self.input_grad(cotangent, kernel)
        if bias is None:
            return x_grad, *matmul.weight_grads([(x, cotangent)], mode), None
        kernel_grad, bias_grad = matmul.weight_and_bias_grads(x, cotangent, mode)
        return x_grad, kernel_grad, bias_grad.astype(bias.dtype)


@dataclasses.dataclass(frozen=True)
class _FeedForward(_Linear):
    """It saves GELU's slope in place of its argument, which leaves the backward pass a multiply."""

    def plain(self, inputs: Any, context: Any) -> tuple[jax.Array, Any]:
        x, up, bias, down = inputs
        before = widen(self.product(x, up))
        before += bias[None].astype(before.dtype)
        share = 0.5 + 0.5 * jax.lax.erf(before * 0.5**0.5)
        hidden = (before * share).astype(x.dtype)
        slope = share + before * jnp.exp(-0.5 * before * before) * (2 * jnp.pi) ** -0.5
        return self.product(hidden, down), (hidden, slope.astype(x.dtype))

    def forward(self, inputs: Any, context: Any) -> tuple[jax.Array, Any]:
        from ..backends.hopper import epilogues

        (x, up, bias, down), mode = inputs, self.arithmetic.policy.forward
        hidden, slope = epilogues.matmul_bias_gelu(x, up, bias, mode)
        return hopper.dot(hidden, down, _MATMUL, mode, x.dtype), (hidden, slope)

    def backward(self, inputs: Any, context: Any, saved: Any, cotangent: jax.Array) -> Any:
        from ..backends.hopper import epilogues, matmul

        (x, up, bias, down), (hidden, slope), policy = inputs, saved, self.arithmetic.policy
        inner, bias_grad = epilogues.matmul_gelu_grad(cotangent, down, slope, policy.input_grad)
        pairs = (x, inner), (hidden, cotangent)
        up_grad, down_grad = matmul.weight_grads(pairs, policy.weight_grad)
        return self.input_grad(inner, up), up_grad, bias_grad.astype(bias.dtype), down_grad


@dataclasses.dataclass(frozen=True)
class _AddLayerNorm:
    epsilon: float
    dropout_rate: float
    copies: int
    backend = "hopper"

    def plain(self, inputs: Any, words: dropout.DropoutSeeds | None) -> tuple[Any, Any]:
        x, residual, input_bias, scale, bias = inputs
        total = widen(x)
        input_bias, scale, bias = (v[None].astype(total.dtype) for v in (input_bias, scale, bias))
        total = dropout.apply(total + input_bias, words, self.dropout_rate)
        if residual is not None:
            total += residual.astype(total.dtype)
        # Two passes: E[x²] - E[x]² cancels when the mean is large.
        centred = total - total.mean(axis=-1, keepdims=True)
        variance = jnp.square(centred).mean(axis=-1, keepdims=True)
        out = centred * jax.lax.rsqrt(variance + self.epsilon) * scale + bias
        return (out.astype(x.dtype),) * self.copies, ()

    def forward(self, inputs: Any, words: dropout.DropoutSeeds | None) -> tuple[Any, Any]:
        from ..backends.hopper import layer_norm

        out = layer_norm.forward(inputs, words, self.epsilon, self.dropout_rate)
        return (out,) * self.copies, ()

    def backward(self, inputs: Any, words: Any, saved: Any, cotangents: Any) -> Any:
        from ..backends.hopper import layer_norm

        grads = layer_norm.backward(inputs, words, cotangents, self.epsilon, self.dropout_rate)
        return jax.tree.map(lambda like, grad: grad.astype(like.dtype), inputs, grads)


def _rows(x: jax.Array) -> jax.Array:
    return jax.lax.collapse(x[None], 0, x.ndim)


def _check_shapes(x: jax.Array, **expected: tuple[jax.Array | None, tuple[int, ...]]) -> None:
    if x.ndim == 0 or not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"x must be a float array of shape (..., features); got {jax.typeof(x)}")
    for name, (array, shape) in expected.items():
        if array is not None and array.shape != shape:
            raise ValueError(f"with x of shape {x.shape}, {name} must be {shape}: {array.shape}")


def dense(
    x: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None = None,
    *,
    precision: PrecisionLike = None,
) -> jax.Array:
    """`x @ kernel + bias`, for `x` of shape (..., features)."""
    width = kernel.shape[-1:]
    _check_shapes(x, kernel=(kernel, x.shape[-1:] + width), bias=(bias, width))
    rows, kernel = _rows(x), kernel.astype(x.dtype)
    op = _Dense(Arithmetic.of(precision, x))
    out = fusion.run(op, (rows, kernel, bias), kernels=op.fits_kernels(rows, kernel))
    return out.reshape(x.shape[:-1] + width)


def feed_forward(
    x: jax.Array,
    up_kernel: jax.Array,
    up_bias: jax.Array | None,
    down_kernel: jax.Array,
    *,
    precision: PrecisionLike = None,
) -> jax.Array:
    """`gelu(x @ up_kernel + up_bias) @ down_kernel`, with the exact GELU.

    Add the second bias yourself, or give it to `add_layer_norm` as `input_bias`, where it is free.
    """
    inner, width = up_kernel.shape[-1:], down_kernel.shape[-1:]
    up_bias = jnp.zeros(inner, jnp.float32) if up_bias is None else up_bias
    _check_shapes(
        x,
        up_kernel=(up_kernel, x.shape[-1:] + inner),
        up_bias=(up_bias, inner),
        down_kernel=(down_kernel, inner + width),
    )
    rows, up, down = _rows(x), up_kernel.astype(x.dtype), down_kernel.astype(x.dtype)
    op = _FeedForward(Arithmetic.of(precision, x))
    out = fusion.run(op, (rows, up, up_bias, down), kernels=op.fits_kernels(rows, up, down))
    return out.reshape(x.shape[:-1] + width)


def add_layer_norm(
    x: jax.Array,
    residual: jax.Array | None,
    scale: jax.Array,
    bias: jax.Array | None,
    *,
    input_bias: jax.Array | None = None,
    epsilon: float = 1e-6,
    dropout_rate: float = 0.0,
    dropout_rng: jax.Array | None = None,
    fork: bool = False,
) -> Any:
    """`LayerNorm(dropout(x + input_bias) + residual)` over the last axis, computed in fp32.

    With `fork`, the result comes twice, as one array under two names. Feed one to the next layer
    and keep the other as its residual: their gradients are then added inside the backward kernel.
    """
    width, bias = x.shape[-1:], jnp.zeros_like(scale) if bias is None else bias
    vectors = {"scale": scale, "bias": bias, "input_bias": input_bias}
    _check_shapes(x, residual=(residual, x.shape), **{k: (v, width) for k, v in vectors.items()})
    rows = _rows(x)
    residual = None if residual is None else _rows(residual)
    inputs = rows, residual, jnp.zeros_like(bias) if input_bias is None else input_bias, scale, bias
    kernels = (
        kernels_allowed(Request.current())
        and x.dtype in (jnp.float16, jnp.bfloat16, jnp.float32)
        and (residual is None or residual.dtype == x.dtype)
        and x.shape[-1] in range(128, 1025, 128)
        and rows.shape[0] >= 128
        and rows.shape[0] % 4 == 0
    )
    op = _AddLayerNorm(float(epsilon), dropout_rate, copies=1 + fork)
    words = dropout.draw(dropout_rng, dropout_rate, rows.shape)
    outs = tuple(out.reshape(x.shape) for out in fusion.run(op, inputs, words, kernels=kernels))
    return outs if fork else outs[0]
