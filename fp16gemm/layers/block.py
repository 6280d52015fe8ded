"""One transformer block's forward pass, on the fused operations.

Written plainly, a block is two lines. On the right is the form with `norm_first`:

    x = norm(x + attention(x))          x = x + attention(norm(x))
    x = norm(x + mlp(x))                x = x + mlp(norm(x))

Either way each residual sum is followed by a norm, and one kernel does both, with the bias and the
dropout before them. So here a norm belongs to the half before it, and `stack` shifts the norms of
the right form by one half:

    x, residual = add_norm(attention(x), residual, the MLP's norm)
    x, residual = add_norm(mlp(x), residual, the next block's first norm)

Two arrays pass from half to half: `x`, the normalised input, and `residual`. In a post-norm model
they are one value under two names, so that the backward kernel adds their gradients itself.
"""

from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from ..core.dot import Arithmetic
from ..kernels.specs import Activation
from ..numerics import dropout
from ..ops.attention import packed_attention
from ..ops.dense import add_bias, dense
from ..ops.mlp import mlp
from ..ops.norm import add_norm
from ..ops.rope import rotate_packed
from ..precision import PrecisionLike, widen
from .spec import BlockSpec, BlockWeights, Linear, Norm

__all__ = ["BlockSpec", "BlockWeights", "Linear", "Norm", "Tokens", "run_block"]

# For the dropout on attention's weights, on its output, and on the MLP's.
BlockKeys: TypeAlias = jax.Array | tuple[dropout.Words, ...]


class Tokens(NamedTuple):
    """What a block knows of each token, as integers."""

    segment_ids: jax.Array | None = None  # (batch, length). A token sees those with its own id.
    positions: jax.Array | None = None  # (batch or 1, length), for RoPE. 0, 1, 2... by default.
    keep: jax.Array | None = None  # (batch, n): the only tokens whose results are wanted.


def project_qkv(
    spec: BlockSpec,
    weights: Linear,
    x: jax.Array,
    positions: jax.Array | None,
    precision: PrecisionLike | Arithmetic,
) -> jax.Array:
    """All queries, all keys and all values, (batch, length, ·), turned by RoPE if the spec says."""
    qkv = dense(x, *weights, precision=precision)
    if spec.rope_theta is None:
        return qkv
    positions = jnp.arange(x.shape[1])[None] if positions is None else positions
    return rotate_packed(
        qkv, positions, heads=spec.num_heads, key_heads=spec.key_heads, theta=spec.rope_theta
    )


def _join(
    spec: BlockSpec,
    norm: Norm | None,
    y: jax.Array,
    bias: jax.Array | None,
    residual: jax.Array,
    rate: float,
    key: dropout.KeyOrWords | None,
) -> tuple[jax.Array, jax.Array]:
    """The end of a half block, as the next `(x, residual)`."""
    rate = 0.0 if key is None else rate
    if norm is None:  # A pre-norm block with nothing after it.
        total = widen(y) if bias is None else widen(y) + widen(bias)[None, None]
        total = dropout.apply(total, dropout.draw(key, rate, y.shape), rate) + widen(residual)
        return (total.astype(y.dtype),) * 2
    return add_norm(
        y,
        residual,
        *norm,
        kind=spec.norm,
        input_bias=bias,
        epsilon=spec.epsilon,
        dropout_rate=rate,
        dropout_rng=key,
        norm_first=spec.norm_first,
    )


def after_attention(
    spec: BlockSpec,
    weights: BlockWeights,
    attended: jax.Array,
    residual: jax.Array,
    dropout_keys: BlockKeys | None,
    precision: PrecisionLike | Arithmetic,
) -> tuple[jax.Array, jax.Array]:
    """The rest of a block, in which tokens no longer meet."""
    _, attention_key, mlp_key = (None,) * 3 if dropout_keys is None else dropout_keys
    own_rate = spec.attention_output_dropout_rate
    rate = spec.dropout_rate if own_rate is None else own_rate
    kernel, bias = weights.attention_output
    with jax.named_scope("attention"):
        y = dense(attended, kernel, precision=precision)
    x, residual = _join(spec, weights.attention_norm, y, bias, residual, rate, attention_key)

    kernel, bias = weights.mlp_down
    with jax.named_scope("feed_forward"):
        y = mlp(
            x,
            *weights.mlp_up,
            kernel,
            activation=spec.activation,
            gated=spec.gated,
            precision=precision,
        )
    return _join(spec, weights.mlp_norm, y, bias, residual, spec.dropout_rate, mlp_key)


def run_block(
    spec: BlockSpec,
    weights: BlockWeights,
    x: jax.Array,
    residual: jax.Array,
    tokens: Tokens,
    dropout_keys: BlockKeys | None,
    precision: PrecisionLike | Arithmetic,
) -> tuple[jax.Array, jax.Array]:
    """One block.

    Args:
        spec: its options.
        weights: its weights, with each norm the one that follows that half.
        x: the attention's input, (batch, length, features), in the activations' dtype.
        residual: what the attention's output is added to, likewise.
        tokens: segments and positions.
        dropout_keys: three of them. None drops nothing.
        precision: a mode or a policy.

    Returns:
        The next block's `(x, residual)`, only at `tokens.keep` if that is given.
    """
    with jax.named_scope("attention"):
        attended = packed_attention(
            project_qkv(spec, weights.qkv, x, tokens.positions, precision),
            spec.num_heads,
            key_heads=spec.key_heads,
            is_causal=spec.causal,
            local_window_size=spec.window,
            segment_ids=tokens.segment_ids,
            dropout_rate=0.0 if dropout_keys is None else spec.attention_dropout_rate,
            dropout_rng=None if dropout_keys is None else dropout_keys[0],
            precision=precision,
        )
    if tokens.keep is not None:
        attended, residual = (
            jnp.take_along_axis(each, tokens.keep[..., None], axis=1, mode="clip")
            for each in (attended, residual)
        )
    return after_attention(spec, weights, attended, residual, dropout_keys, precision)


def run_mlp(
    x: jax.Array,
    up: Linear,
    down: Linear,
    activation: Activation,
    gated: bool,
    precision: Arithmetic,
) -> jax.Array:
    """An MLP on its own, where no norm follows to add its last bias."""
    y = mlp(x, *up, down.kernel, activation=activation, gated=gated, precision=precision)
    return y if down.bias is None else add_bias(y, down.bias)
