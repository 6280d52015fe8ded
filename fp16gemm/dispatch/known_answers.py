"""Small problems for a set of kernels, with answers worked out in NumPy. A wrong result raises."""

import math
from typing import Any

import jax
import numpy as np

from ..kernels.protocols import AttentionKernels, LinearKernels, NormKernels, RoundingKernels
from ..kernels.specs import AttentionSpec, Masks, NormInputs, NormSpec
from ..precision import Mode


def _normal(*shape: int) -> np.ndarray:
    """Values that fp16 and bf16 both hold, as float64."""
    return np.round(16 * np.random.default_rng(shape).standard_normal(shape)) / 32


def _compare(what: str, found: Any, expected: Any, tolerance: float = 2e-2) -> None:
    pairs = zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True)
    for got, exact in pairs:
        error = np.linalg.norm(np.asarray(got, np.float64) - exact) / np.linalg.norm(exact)
        if not error <= tolerance:
            raise ArithmeticError(f"{what} is off by {error:.1e}")


def check_attention(kernels: AttentionKernels, mode: Mode, length: int) -> None:
    """Causal attention and its gradients."""
    *operands, cotangent = _normal(4, 1, length, 2, 64)
    spec = AttentionSpec(mode, mode, heads=2, key_heads=2, scale=0.125, window=(None, 0))
    masks = Masks()

    def both_passes(inputs: tuple[jax.Array, ...], cotangent: jax.Array) -> Any:
        out, statistics = kernels.forward(spec, inputs, masks)
        return (out, kernels.backward(spec, inputs, masks, out, statistics, cotangent)), statistics

    narrow = jax.tree.map(lambda x: x.astype(mode.dtype), (tuple(operands), cotangent))
    query, key, value, out_grad = (x.swapaxes(1, 2) for x in (*operands, cotangent))
    weights = np.exp(query @ key.mT * spec.scale) * np.tri(length)
    totals = weights.sum(axis=-1)
    weights /= totals[..., None]
    terms = weights * (out_grad @ value.mT)
    score_grads = (terms - weights * terms.sum(axis=-1, keepdims=True)) * spec.scale
    exact = weights @ value, score_grads @ key, score_grads.mT @ query, weights.mT @ out_grad
    expected = [x.swapaxes(1, 2) for x in exact], np.log2(totals)
    _compare("attention", jax.jit(both_passes)(*narrow), expected)


def check_linear(kernels: LinearKernels) -> None:
    """A layer's three products with their epilogues, and both accumulators."""
    # A width that ends inside a tile, which leans hardest on Mosaic's details.
    (x, cotangent), kernel, bias = _normal(2, 192, 136), _normal(136, 136), _normal(136)
    # An fp16 accumulator that holds 2048 is too coarse to notice the rest of such a row.
    swamping, ones = np.full_like(x, 1 / 32), np.ones_like(kernel)
    swamping[:, 0] = 2048
    mode = Mode.TRUE_FP16

    def products(x: Any, cotangent: Any, kernel: Any, bias: Any, swamping: Any, ones: Any) -> Any:
        hidden, slope = kernels.linear_activation(x, kernel, bias, "relu", mode, True)
        assert slope is not None
        grads = kernels.activation_input_grad(cotangent, kernel, slope, mode)
        sums = [kernels.linear(swamping, ones, None, m) for m in (mode, Mode.FP16_ACC32)]
        return (hidden, grads, kernels.weight_grads([(x, cotangent)], mode)), sums

    found, sums = jax.jit(products)(*map(np.float16, (x, cotangent, kernel, bias, swamping, ones)))
    before = x @ kernel + bias
    inner = (cotangent @ kernel.T) * (np.asarray(found[0]) > 0)
    _compare("a GEMM", found, (np.maximum(before, 0), inner, inner.sum(axis=0), x.T @ cotangent))
    _compare("an accumulator", sums, [np.full_like(x, 2048), np.full_like(x, 2052)], 0)


def check_fp8(layers: RoundingKernels) -> None:
    """A layer's three products in fp8, of whole numbers that it neither rounds nor sums wrongly."""
    x, cotangent, kernel = np.round(4 * _normal(3, 256, 256)).clip(-4, 4)

    def products(x: Any, cotangent: Any, kernel: Any) -> Any:
        hidden, slope = layers.rounded_activation(x, kernel, None, "relu")
        _, sums = layers.activation_input_grad(cotangent, kernel, slope, Mode.FP8)
        pairs = (x, cotangent), (hidden.by_columns, cotangent)
        return sums, layers.weight_grads(pairs, Mode.FP8)

    arrays = (array.astype(Mode.FP8.activation_dtype) for array in (x, cotangent, kernel))
    sums, (exact_grad, rounded_grad) = jax.jit(products)(*arrays)
    hidden = np.maximum(x @ kernel, 0)
    inner = (cotangent @ kernel.T) * (hidden > 0)
    _compare("an fp8 GEMM", (sums, exact_grad), (inner.sum(axis=0), x.T @ cotangent), 4e-3)
    _compare("an fp8 activation", rounded_grad, hidden.T @ cotangent, 5e-2)


def check_norm(kernels: NormKernels) -> None:
    """An RMS norm and its gradients."""
    (x, cotangent), scale = _normal(2, 40, 256), _normal(256)
    spec = NormSpec("rms", epsilon=0.0, dropout_rate=0.0, dtype=np.dtype(np.float32))

    def both_passes(x: jax.Array, scale: jax.Array, cotangent: jax.Array) -> Any:
        inputs = NormInputs(x, None, None, scale, None)
        out, total, statistics = kernels.forward(spec, inputs, None)
        return out, kernels.backward(spec, inputs, None, total, statistics, (cotangent,), None)

    size = np.linalg.norm(x, axis=1, keepdims=True) / math.sqrt(x.shape[1])
    normal, scaled = x / size, cotangent * scale
    x_grad = (scaled - normal * (scaled * normal).mean(axis=1, keepdims=True)) / size
    found = jax.jit(both_passes)(*map(np.float32, (x, scale, cotangent)))
    _compare("a norm", found, (normal * scale, x_grad, (cotangent * normal).sum(axis=0)), 1e-4)
