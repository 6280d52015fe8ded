"""Inputs that tell accumulators apart, and every layer as a plain function to feed them to."""

import flax.linen
import flax.nnx
import jax
import numpy as np

import fp16gemm

N = 128
# An fp16 accumulator that holds 2048 is too coarse to notice the rest.
SWAMP = np.array([2048] + [1 / 32] * (N - 1), np.float32)
SWAMPED, EXACT = 2048, 2048 + (N - 1) / 32
ONES = np.ones((N, N), np.float32)
ALONG_ROWS = SWAMP[None] * ONES
ALONG_COLUMNS = SWAMP[:, None] * ONES
# As a cotangent, it swamps entry [0, 0] of both gradients.
ALONG_BOTH = np.minimum(ALONG_ROWS, ALONG_COLUMNS)


def linen_function(layer, name="kernel", method=None):
    return lambda x, w: layer.apply({"params": {name: w}}, x, method=method)


def nnx_function(make, name="kernel", method="__call__"):
    graph, state = flax.nnx.split(flax.nnx.eval_shape(lambda: make(flax.nnx.Rngs(0))))
    assert list(state) == [name]
    structure = jax.tree.structure(state)
    return lambda x, w: getattr(flax.nnx.merge(graph, structure.unflatten([w])), method)(x)


def _transposed(function):
    return lambda x, w: function(x, w.T)


def _with_weight_in_out_projection(apply):
    """Each query sees only itself, so attention is x @ w."""
    eye = np.eye(N, dtype=np.float32)
    inner = {"query": 0 * eye, "key": 0 * eye, "value": eye}

    def function(x, w):
        params = {name: {"kernel": kernel[:, None]} for name, kernel in inner.items()}
        return apply(params | {"out": {"kernel": w[None]}}, x, mask=np.eye(N, dtype=bool))

    return function


def linen_attention(library=fp16gemm.linen, **options):
    layer = library.MultiHeadDotProductAttention(1, use_bias=False, **options)
    return lambda params, *inputs, **call: layer.apply({"params": params}, *inputs, **call)


def nnx_attention(library=fp16gemm.nnx, **options):
    def make():
        rngs = flax.nnx.Rngs(0)
        return library.MultiHeadAttention(1, N, use_bias=False, decode=False, rngs=rngs, **options)

    graph, state = flax.nnx.split(flax.nnx.eval_shape(make))

    def apply(params, *inputs, **call):
        filled = jax.tree.structure(state).unflatten(jax.tree.leaves(params))
        return flax.nnx.merge(graph, filled)(*inputs, **call)

    return apply


_linen, _nnx, _HOOK = fp16gemm.linen, fp16gemm.nnx, {"dot_general": fp16gemm.dot_general}
# Each takes a precision, and returns the layer as the function (x, w) -> x @ w on N by N matrices.
LAYERS = {
    "linen.Dense": lambda p: linen_function(_linen.Dense(N, use_bias=False, precision=p)),
    "linen.DenseGeneral": lambda p: linen_function(
        _linen.DenseGeneral(N, use_bias=False, precision=p)
    ),
    "linen.Einsum": lambda p: linen_function(
        _linen.Einsum((N, N), "...i,io->...o", use_bias=False, precision=p)
    ),
    "linen.Embed": lambda p: _transposed(
        linen_function(_linen.Embed(N, N, precision=p), "embedding", "attend")
    ),
    "linen.attention": lambda p: _with_weight_in_out_projection(linen_attention(precision=p)),
    "linen.hook": lambda p: linen_function(
        flax.linen.Dense(N, use_bias=False, precision=p, **_HOOK)
    ),
    "nnx.Linear": lambda p: nnx_function(
        lambda rngs: _nnx.Linear(N, N, use_bias=False, precision=p, rngs=rngs)
    ),
    "nnx.LinearGeneral": lambda p: nnx_function(
        lambda rngs: _nnx.LinearGeneral(N, N, use_bias=False, precision=p, rngs=rngs)
    ),
    "nnx.Einsum": lambda p: nnx_function(
        lambda rngs: _nnx.Einsum("...i,io->...o", (N, N), precision=p, rngs=rngs)
    ),
    "nnx.Embed": lambda p: _transposed(
        nnx_function(lambda rngs: _nnx.Embed(N, N, precision=p, rngs=rngs), "embedding", "attend")
    ),
    "nnx.attention": lambda p: _with_weight_in_out_projection(nnx_attention(precision=p)),
    "nnx.hook": lambda p: nnx_function(
        lambda rngs: flax.nnx.Linear(N, N, use_bias=False, precision=p, rngs=rngs, **_HOOK)
    ),
}


def three_sums(function):
    """What a function (x, w) -> x @ w makes of SWAMP: forward, input gradient, weight gradient."""

    @jax.jit
    def sums(swamp, ones, cotangent):
        # Scaled down, lest other GEMMs of the layer overflow.
        gradients = [16 * g for g in jax.vjp(function, ones, ones)[1](cotangent / 16)]
        return [result[0, 0] for result in (function(swamp, ones), *gradients)]

    return tuple(map(float, sums(ALONG_ROWS, ONES, ALONG_BOTH)))
