"""Fused attention: what comes before and after the kernels, and which backward pass runs."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from ....numerics import dropout
from ....numerics.shapes import pad_to, round_up
from ...bias import bias_gradient
from ...specs import AttentionInputs, AttentionSpec, Masks, Statistics
from ...tile_spans import as_one_mask
from . import forward_pass, long_passes, one_pass, short, stored, two_passes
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


def _launch_backward(
    problem: Problem,
    operands: Sequence[jax.Array],
    masks: Masks,
    cotangent: jax.Array,
    statistics: Statistics,
    mean_grad: jax.Array,
) -> tuple[list[jax.Array], jax.Array | None]:
    """Arrays of `problem.grad_types`, and one of its `score_grad_type`."""
    vectors = {name: x for name, x in statistics._asdict().items() if x is not None}
    if short.fits(problem, masks):
        scores = problem.score_inputs(masks, True, **vectors)
        return short.backward(problem, operands, cotangent, scores), None

    if problem.spec.rows_may_be_empty:  # The scores of such a row get no gradient.
        mean_grad = jnp.where(sees_no_key(statistics), 0, mean_grad)
    # Dropout's gain moves into the weights, which saves the kernel a multiplication.
    gain = dropout.gain(problem.spec.dropout_rate)
    vectors |= {"mean_grad": mean_grad / gain, "log_total": statistics.log_total - math.log2(gain)}
    ways = one_pass, stored, long_passes
    way = next((way for way in ways if way.fits(problem, masks)), two_passes)
    return way.backward(problem, operands, cotangent, masks, vectors)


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
    folded_spec, folded_masks = as_one_mask(spec, masks, queries, keys)
    problem = Problem.of(folded_spec, even)
    mean_grad = (out.astype(jnp.float32) * cotangent.astype(jnp.float32)).sum(axis=-1).mT
    operands = list(map(problem.flatten, even))
    cotangent = problem.flatten(_widened(cotangent, spec, inputs))
    grads, score_grads = _launch_backward(
        problem, operands, folded_masks, cotangent, statistics, mean_grad
    )
    if score_grads is not None:
        score_grads = bias_gradient(spec, masks, score_grads[..., :keys, :queries])
    return to_inputs(problem.input_grads(even, grads))[0], score_grads
