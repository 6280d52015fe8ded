"""A stack of transformer blocks, which traces its block once."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ..core.dot import Arithmetic
from ..numerics import dropout
from ..ops.norm import norm
from ..precision import PrecisionLike
from ..runtime.card import default_card
from .block import BlockKeys, Tokens, after_attention, project_qkv, run_block
from .cache import Cache, admit, attend_with_cache
from .spec import BlockSpec, BlockWeights, Linear, Norm, Remat, check_remat

_NO_TOKENS = Tokens()


def should_unroll(remat: Remat) -> bool:
    """Whether a stack calls its block once for each layer, rather than in a loop.

    XLA compiles a loop's block once, and every copy of an unrolled one. But a loop copies all that
    a block saves for the backward pass into one array for all layers, and out again. On a GPU those
    are two more passes over most of a step's memory. With remat, a block saves only its input.
    """
    return default_card().is_nvidia and not remat


class _Stream(NamedTuple):
    """What one block hands to the next."""

    x: jax.Array
    residual: jax.Array
    cache: Cache | None


class _Layer(NamedTuple):
    """What differs from one block to the next."""

    weights: BlockWeights  # With the norms that follow its halves.
    dropout_keys: BlockKeys | None
    number: jax.Array | int | None  # Which of the cache's layers is its own.


def _block(
    spec: BlockSpec, precision: Arithmetic, stream: _Stream, layer: _Layer, tokens: Tokens
) -> _Stream:
    (x, residual, cache), (weights, keys, number) = stream, layer
    if cache is None:
        return _Stream(*run_block(spec, weights, x, residual, tokens, keys, precision), None)
    with jax.named_scope("attention"):
        qkv = project_qkv(spec, weights.qkv, x, tokens.positions, precision)
        key: Any = None if keys is None else keys[0]
        attended, cache = attend_with_cache(spec, qkv, cache, jnp.asarray(number), key, precision)
    return _Stream(*after_attention(spec, weights, attended, residual, keys, precision), cache)


@functools.lru_cache(maxsize=32)
def _jitted_block(remat: Remat) -> Callable[..., _Stream]:
    """Under jit, JAX traces, differentiates and lowers like blocks once."""
    check_remat(remat)
    policy = remat if callable(remat) else None
    block = jax.checkpoint(_block, policy=policy, static_argnums=(0, 1)) if remat else _block
    return jax.jit(block, static_argnums=(0, 1))


def _normalized(spec: BlockSpec, x: jax.Array, weights: Norm | None) -> jax.Array:
    return x if weights is None else norm(x, *weights, kind=spec.norm, epsilon=spec.epsilon)


def _checked(name: str, ids: jax.Array | None, x: jax.Array) -> jax.Array | None:
    """`ids` as (batch or 1, length)."""
    if ids is None:
        return None
    ids, (batch, length, _) = jnp.asarray(ids), x.shape
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers; got {ids.dtype}")
    if ids.shape not in ((batch, length), (1, length), (length,)):
        raise ValueError(f"{name} must be (batch, length) = {(batch, length)}; got {ids.shape}")
    return jnp.atleast_2d(ids)


def _check_positions_are_used(spec: BlockSpec, tokens: Tokens) -> None:
    if tokens.positions is not None and spec.rope_theta is None:
        raise ValueError(
            "positions are for RoPE, and this layer has no rope_theta. Give it one, or add "
            "position embeddings to x and leave positions out"
        )


def _begin(x: jax.Array, tokens: Tokens, cache: Cache | None) -> tuple[Tokens, Cache | None]:
    segment_ids = _checked("segment_ids", tokens.segment_ids, x)
    positions = _checked("positions", tokens.positions, x)
    if segment_ids is not None:
        segment_ids = jnp.broadcast_to(segment_ids, x.shape[:2])
    if cache is not None:
        cache = admit(cache, x, segment_ids)
        if positions is None:
            positions = cache.filled + jnp.arange(x.shape[1])[None]
    return Tokens(segment_ids, positions, tokens.keep), cache


def _end(stream: _Stream) -> tuple[jax.Array, Cache | None]:
    x, _, cache = stream
    return x, None if cache is None else cache._replace(filled=cache.filled + x.shape[1])


def _keys_by_layer(
    keys: jax.Array | None, specs: Sequence[BlockSpec], x: jax.Array, cache: Cache | None
) -> Sequence[BlockKeys | None]:
    """Each layer's three keys, or the words that it would draw from them."""
    if keys is None:
        return [None] * len(specs)
    if cache is not None:
        return list(keys)
    batch, length, _ = x.shape
    scores = batch, max(spec.num_heads for spec in specs), length, length
    shapes = scores, x.shape, x.shape
    drawn = (dropout.draw_ahead(keys[:, i], shape) for i, shape in enumerate(shapes))
    return list(zip(*drawn, strict=True))


def _run_unrolled(
    specs: Sequence[BlockSpec],
    layers: Sequence[BlockWeights],
    scopes: Sequence[str | None],
    x: jax.Array,
    tokens: Tokens,
    *,
    final_norm: Norm | None,
    dropout_keys: jax.Array | None,
    cache: Cache | None,
    remat: Remat,
    precision: Arithmetic,
) -> tuple[jax.Array, Cache | None]:
    """`run_stack` with a cache, and with each block under the named scope given for it."""
    tokens, cache = _begin(x, tokens, cache)
    stream = _Stream(x, x, cache)
    if specs[0].norm_first:
        stream = stream._replace(x=_normalized(specs[0], x, layers[0].attention_norm))
        following = [*(layer.attention_norm for layer in layers[1:]), final_norm]
        layers = list(map(_with_following_norms, layers, following))
    block = _jitted_block(remat)
    keys = _keys_by_layer(dropout_keys, specs, x, cache)
    for i, (spec, weights, scope) in enumerate(zip(specs, layers, scopes, strict=True)):
        layer = _Layer(weights, keys[i], None if cache is None else i)
        own_tokens = tokens if i == len(layers) - 1 else tokens._replace(keep=None)
        with jax.named_scope(scope) if scope else contextlib.nullcontext():
            stream = block(spec, precision, stream, layer, own_tokens)
    if not specs[0].norm_first:
        stream = stream._replace(x=_normalized(specs[-1], stream.x, final_norm))
    return _end(stream)


def _with_following_norms(weights: BlockWeights, next_norm: Norm | None) -> BlockWeights:
    """In a pre-norm model, the MLP's norm follows attention, and the next block's the MLP."""
    return weights._replace(attention_norm=weights.mlp_norm, mlp_norm=next_norm)


def run_stack(
    specs: BlockSpec | Sequence[BlockSpec],
    layers: Sequence[BlockWeights],
    x: jax.Array,
    tokens: Tokens = _NO_TOKENS,
    *,
    final_norm: Norm | None = None,
    dropout_keys: jax.Array | None = None,
    remat: Remat = False,
    precision: PrecisionLike | Arithmetic = None,
) -> jax.Array:
    """Blocks that each have their own arrays, unrolled under the scopes `layer_0`, `layer_1`...

    Args:
        specs: the options of all blocks, or of each. They must agree in all about norms.
        layers: each block's weights.
        x: (batch, length, features), in the activations' dtype.
        tokens: segments and positions. `keep` takes effect in the last block.
        final_norm: a norm after the last block.
        dropout_keys: (layers, 3). None drops nothing.
        remat: whether the backward pass recomputes each block, or a policy for what it keeps.
        precision: a mode or a policy.

    Returns:
        (batch, length, features), or only the tokens in `tokens.keep`.
    """
    specs = [specs] * len(layers) if isinstance(specs, BlockSpec) else specs
    if len({(spec.norm, spec.norm_first, spec.epsilon) for spec in specs}) != 1:
        raise ValueError("a stack needs blocks that agree in norm, norm_first and epsilon")
    return _run_unrolled(
        specs,
        layers,
        [f"layer_{i}" for i in range(len(layers))],
        x,
        tokens,
        final_norm=final_norm,
        dropout_keys=dropout_keys,
        cache=None,
        remat=remat,
        precision=Arithmetic.of(precision, x),
    )[0]


def run_lone_block(
    spec: BlockSpec,
    weights: BlockWeights,
    x: jax.Array,
    tokens: Tokens,
    *,
    dropout_keys: jax.Array | None,
    cache: Cache | None,
    precision: Arithmetic,
) -> tuple[jax.Array, Cache | None]:
    """A stack of one, with no final norm and no scope of its own."""
    _check_positions_are_used(spec, tokens)
    return _run_unrolled(
        [spec],
        [weights],
        [None],
        x,
        tokens,
        final_norm=None,
        dropout_keys=dropout_keys,
        cache=cache,
        remat=False,
        precision=precision,
    )


@jax.custom_jvp
def _with_whole_gradient(stacked: jax.Array) -> jax.Array:
    """The identity, whose gradient XLA must put together once, in this dtype.

    Otherwise it joins the layers' gradients anew in each of the optimizer's kernels, and then does
    not fuse those with each other.
    """
    return stacked


_with_whole_gradient.defjvp(lambda x, tangent: (*x, lax.optimization_barrier(*tangent)))


def _gathered(weight: jax.Array) -> jax.Array:
    """In a loop, XLA would let FSDP weights, not the batch, decide how activations are split."""
    mesh = jax.typeof(weight).sharding.mesh
    if mesh.size <= 1 or not mesh.are_all_axes_auto:
        return weight
    return lax.with_sharding_constraint(weight, jax.NamedSharding(mesh, jax.P()))


def run_stacked(
    spec: BlockSpec,
    stacked: BlockWeights,
    x: jax.Array,
    tokens: Tokens,
    *,
    final_norm: Norm | None,
    dropout_keys: jax.Array | None,
    cache: Cache | None,
    remat: Remat,
    unroll: bool | None,
    precision: Arithmetic,
) -> tuple[jax.Array, Cache | None]:
    """Like blocks whose weights have a leading axis for the layer, in a loop or unrolled.

    Either way their scope is `layers`, so that a rule of `with_precision` holds on any device.
    """
    _check_positions_are_used(spec, tokens)
    count = len(stacked.qkv.kernel)
    # Cast inside a loop, the kernels would be among what it saves for the backward pass.
    linears: dict[str, Any] = {
        name: Linear(_with_whole_gradient(own.kernel.astype(x.dtype)), own.bias)
        for name, own in stacked._asdict().items()
        if isinstance(own, Linear)
    }
    stacked = stacked._replace(**linears)
    if should_unroll(remat) if unroll is None else unroll:
        # The gradient of one unstack is one concatenation. That of each index is a padded array.
        leaves, tree = jax.tree.flatten(stacked)
        layers = zip(*map(jnp.unstack, leaves), strict=True)
        return _run_unrolled(
            [spec] * count,
            [jax.tree.unflatten(tree, own) for own in layers],
            ["layers"] * count,
            x,
            tokens,
            final_norm=final_norm,
            dropout_keys=dropout_keys,
            cache=cache,
            remat=remat,
            precision=precision,
        )

    tokens, cache = _begin(x, tokens, cache)
    stream = _Stream(x, x, cache)
    if spec.norm_first:
        first = jax.tree.map(lambda own: own[0], stacked.attention_norm)
        stream = stream._replace(x=_normalized(spec, x, first))
        following = jax.tree.map(
            lambda own, last: jnp.concatenate([own[1:], last[None]]),
            stacked.attention_norm,
            final_norm,
        )
        stacked = _with_following_norms(stacked, following)
    block = _jitted_block(remat)

    def step(stream: _Stream, layer: _Layer) -> tuple[_Stream, None]:
        layer = layer._replace(weights=jax.tree.map(_gathered, layer.weights))
        return block(spec, precision, stream, layer, tokens), None

    each = _Layer(stacked, dropout_keys, None if cache is None else jnp.arange(count))
    with jax.named_scope("layers"):
        return _end(lax.scan(step, stream, each)[0])
