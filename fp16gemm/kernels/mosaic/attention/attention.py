"""Fused attention: what comes before and after the kernels, and which backward pass runs."""

import functools
import math

import jax
import jax.numpy as jnp

from ....numerics import dropout
from ....numerics.shapes import pad_to, round_up, sum_slices
from ...bias import sum_to_bias
from ...specs import AttentionInputs, AttentionSpec, Masks, Statistics
from ...tile_spans import as_one_mask
from . import forward_pass, learned_bias, long_passes, one_pass, short, stored, two_passes
from .layout import Problem
from .scores import sees_no_key


def _widened(x: jax.Array, spec: AttentionSpec, inputs: AttentionInputs) -> jax.Array:
    """Zeros make every head one width, which a wgmma can take."""
    shape = spec.shape(inputs)
    widest = max(shape.dim, shape.value_dim)
    return pad_to(x, (*x.shape[:3], round_up(widest, 32)))


def _with_even_heads(spec: AttentionSpec, inputs: AttentionInputs) -> AttentionInputs:
    shape = spec.shape(inputs)
    if shape.dim == shape.value_dim and shape.dim % 32 == 0:
        return inputs
    return tuple(_widened(x, spec, inputs) for x in spec.unpack(inputs))


def forward(
    spec: AttentionSpec, inputs: AttentionInputs, masks: Masks
) -> tuple[jax.Array, Statistics]:
    """The output, (batch, T, heads, value_dim), and the softmax's statistics."""
    batch, length, keys, _, value_dim, _ = spec.shape(inputs)
    inputs = _with_even_heads(spec, inputs)
    spec, masks = as_one_mask(spec, masks, length, keys)
    out, statistics = forward_pass.forward(Problem.of(spec, inputs), inputs, masks)
    out = out[:, :length].reshape(batch, length, spec.heads, -1)[..., :value_dim]
    return out, jax.tree.map(lambda x: x[..., :length], statistics)


def _per_query(
    spec: AttentionSpec, statistics: Statistics, out: jax.Array, cotangent: jax.Array
) -> dict[str, jax.Array]:
    """The vectors from which backward kernels find the weights and the softmax's gradient."""
    mean_grad = (out.astype(jnp.float32) * cotangent.astype(jnp.float32)).sum(axis=-1).mT
    if spec.rows_may_be_empty:
        mean_grad = jnp.where(sees_no_key(statistics), 0, mean_grad)
    # Dropout's gain moves into the weights, which saves the kernel a multiplication.
    gain = dropout.gain(spec.dropout_rate)
    vectors = {"mean_grad": mean_grad / gain, "log_total": statistics.log_total - math.log2(gain)}
    return vectors if statistics.peak is None else vectors | {"peak": statistics.peak}


def backward(
    spec: AttentionSpec,
    inputs: AttentionInputs,
    masks: Masks,
    out: jax.Array,
    statistics: Statistics,
    cotangent: jax.Array,
) -> tuple[AttentionInputs, jax.Array | None]:
    """The gradients of `inputs` and of a learned bias, given `forward`'s two results."""
    _, queries, keys, *_ = spec.shape(inputs)
    even, to_inputs = jax.vjp(functools.partial(_with_even_heads, spec), inputs)
    spec, masks = as_one_mask(spec, masks, queries, keys)
    problem, vectors = Problem.of(spec, even), _per_query(spec, statistics, out, cotangent)
    arrays = list(map(problem.flatten, even)), problem.flatten(_widened(cotangent, spec, inputs))
    bias_grad = None
    if spec.bias_is_learned:
        sums = learned_bias.partial_sums(problem, *arrays, masks, vectors)
        bias_grad = sum_to_bias(masks, sum_slices(sums, axis=0))

    if short.fits(problem, masks):
        grads = short.backward(problem, *arrays, masks, statistics)
    else:
        ways = one_pass, stored, long_passes
        way = next((way for way in ways if way.fits(problem, masks)), two_passes)
        grads = way.backward(problem, *arrays, masks, vectors)
    return to_inputs(problem.input_grads(even, grads))[0], bias_grad
