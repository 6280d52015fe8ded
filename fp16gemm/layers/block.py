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

import functools
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from ..core.dot import Arithmetic
from ..kernels.specs import Activation
from ..numerics import dropout
from ..ops.attention import dot_product_attention, packed_attention
from ..ops.dense import add_bias, dense
from ..ops.mlp import mlp
from ..ops.norm import add_norm
from ..ops.rope import angles_at, rope_frequencies, turn
from ..precision import PrecisionLike, widen
from . import parallel
from .cache import Cache, with_keys
from .spec import BlockSpec, BlockWeights, Linear, Norm
from .tokens import Tokens, check_tokens, with_finite_padding

__all__ = ["BlockSpec", "BlockWeights", "Linear", "Norm", "Tokens", "run_block"]

# For the dropout on attention's weights, on its output, and on the MLP's.
BlockKeys: TypeAlias = jax.Array | tuple[dropout.Words, ...]


def _project_qkv(
    spec: BlockSpec,
    weights: BlockWeights,
    x: jax.Array,
    positions: jax.Array | None,
    precision: PrecisionLike | Arithmetic,
) -> tuple[jax.Array, ...]:
    """After QK-norm and RoPE: one packed `(qkv,)` or, if the heads are split, the three arrays."""
    qkv = dense(x, *weights.qkv, precision=precision)
    scales = None
    frequencies: Any = spec.rope_frequencies
    if spec.qk_norm:
        if weights.query_norm is None or weights.key_norm is None:
            raise ValueError("qk_norm=True needs the weights query_norm and key_norm")
        scales = jnp.stack([weights.query_norm.scale, weights.key_norm.scale])
    if isinstance(spec.rope_theta, float):
        frequencies = rope_frequencies(spec.rope_theta, spec.head_size(x.shape[-1]))
    angles: Any = () if frequencies is None else angles_at(qkv, positions, frequencies)
    turned = functools.partial(turn, epsilon=spec.epsilon)
    if spec.tensor_axis is None:
        return (turned(qkv, *angles, scales=scales, packed=(spec.num_heads, spec.key_heads)),)
    query, key, value = parallel.split_heads(spec, qkv)
    of_query, of_key = (None, None) if scales is None else jnp.split(scales, 2)
    return turned(query, *angles, scales=of_query), turned(key, *angles, scales=of_key), value


def _unpacked(spec: BlockSpec, qkv: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
    if len(qkv) == 3:
        return qkv
    (batch, length, width), count = qkv[0].shape, spec.num_heads + 2 * spec.key_heads
    heads = qkv[0].reshape(batch, length, count, width // count)
    return tuple(jnp.split(heads, [spec.num_heads, spec.num_heads + spec.key_heads], axis=2))


def _attend(
    spec: BlockSpec, qkv: tuple[jax.Array, ...], tokens: Tokens, **options: Any
) -> jax.Array:
    options.update(
        is_causal=spec.causal, local_window_size=spec.window, segment_ids=tokens.segment_ids
    )
    if len(qkv) == 1:
        return packed_attention(*qkv, spec.num_heads, key_heads=spec.key_heads, **options)
    return jax.lax.collapse(dot_product_attention(*qkv, **options), 2)


def _attend_to_cache(
    spec: BlockSpec,
    qkv: tuple[jax.Array, ...],
    tokens: Tokens,
    cache: Cache,
    layer: jax.Array,
    **options: Any,
) -> tuple[jax.Array, Cache]:
    """Stores one layer's new keys and values, and attends to all so far."""
    query, key, value = _unpacked(spec, qkv)
    cache = with_keys(cache, layer, key, value, tokens.lengths)
    slots = cache.slots(query.shape[1])[:, None, :, None]
    distance = slots - jnp.arange(cache.room)[None, None, None]
    left: Any = None if spec.window is None else spec.window[0]
    seen = (distance >= 0) & (distance <= (cache.room if left is None else left))
    options["mask"] = seen if tokens.mask is None else seen & tokens.mask
    attended = dot_product_attention(
        query,
        cache.keys[layer].astype(query.dtype),
        cache.values[layer].astype(query.dtype),
        segment_ids=(tokens.segment_ids, cache.segment_ids),  # type: ignore[arg-type]
        **options,
    )
    return jax.lax.collapse(attended, 2), cache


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


def _after_attention(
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


def block_step(
    spec: BlockSpec,
    weights: BlockWeights,
    x: jax.Array,
    residual: jax.Array,
    tokens: Tokens,
    dropout_keys: BlockKeys | None,
    precision: PrecisionLike | Arithmetic,
    cache: Cache | None = None,
    layer: jax.Array | int | None = None,
) -> tuple[jax.Array, jax.Array, Cache | None]:
    """`run_block` for checked arguments, and with a cache of which `layer` is this block's."""
    if spec.tensor_axis is not None:
        weights = parallel.split_weights(spec, weights, x)
    options: dict[str, Any] = {
        "scale": spec.attention_scale,
        "soft_cap": spec.soft_cap,
        "mask": tokens.mask,
        "bias": tokens.bias,
        "dropout_rate": 0.0 if dropout_keys is None else spec.attention_dropout_rate,
        "dropout_rng": None if dropout_keys is None else dropout_keys[0],
        "precision": precision,
    }
    with jax.named_scope("attention"):
        qkv = _project_qkv(spec, weights, x, tokens.positions, precision)
        if cache is None:
            attended = _attend(spec, qkv, tokens, **options)
        else:
            attended, cache = _attend_to_cache(
                spec, qkv, tokens, cache, jnp.asarray(layer), **options
            )
    if tokens.keep is not None:
        attended, residual = (
            jnp.take_along_axis(each, tokens.keep[..., None], axis=1, mode="clip")
            for each in (attended, residual)
        )
    return *_after_attention(spec, weights, attended, residual, dropout_keys, precision), cache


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
        tokens: segments, positions, a mask and a bias.
        dropout_keys: three of them. None drops nothing.
        precision: a mode or a policy.

    Returns:
        The next block's `(x, residual)`, only at `tokens.keep` if that is given.
    """
    spec.check_layers(1)
    spec = parallel.settle_tensor_axis(spec, weights, x)
    tokens, _ = check_tokens(spec, tokens, x, None)
    x, residual = with_finite_padding(x, tokens), with_finite_padding(residual, tokens)
    return block_step(spec, weights, x, residual, tokens, dropout_keys, precision)[:2]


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
