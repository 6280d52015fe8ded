"""A stack of transformer blocks, which traces its block once."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ..core.dot import Arithmetic
from ..core.primitive import vary_like
from ..numerics import dropout
from ..ops.lora import Adapted
from ..ops.norm import norm
from ..precision import PrecisionLike
from ..runtime.card import planned_card
from .block import BlockKeys, block_step
from .cache import Cache
from .options import Remat, check_remat
from .parallel import settle_tensor_axis
from .spec import BlockSpec, BlockWeights, Linear, Norm
from .tokens import Tokens, check_tokens, with_finite_padding

_NO_TOKENS = Tokens()
_MOST_JOINED = 10  # XLA concatenates more arrays than this at a fifth of the speed.


def should_unroll(remat: Remat) -> bool:
    """Whether a stack calls its block once for each layer, rather than in a loop.

    XLA compiles a loop's block once, and every copy of an unrolled one. But a loop copies all that
    a block saves for the backward pass into one array for all layers, and out again. On a GPU those
    are two more passes over most of a step's memory. With remat, a block saves only its input.
    """
    return planned_card().is_nvidia and not remat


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
    return _Stream(*block_step(spec, weights, x, residual, tokens, keys, precision, cache, number))


@functools.lru_cache(maxsize=32)
def _jitted_block(remat: Remat) -> Callable[..., _Stream]:
    """Under jit, JAX traces, differentiates and lowers like blocks once."""
    check_remat(remat)
    policy = remat if callable(remat) else None
    block = jax.checkpoint(_block, policy=policy, static_argnums=(0, 1)) if remat else _block
    return jax.jit(block, static_argnums=(0, 1))


def _normalized(spec: BlockSpec, x: jax.Array, weights: Norm | None) -> jax.Array:
    return x if weights is None else norm(x, *weights, kind=spec.norm, epsilon=spec.epsilon)


def _end(stream: _Stream, tokens: Tokens) -> tuple[jax.Array, Cache | None]:
    x, _, cache = stream
    if cache is None:
        return x, None
    filled = cache.filled + (x.shape[1] if tokens.lengths is None else tokens.lengths)
    # Under jit a full cache cannot raise, and the row would lose its last tokens in silence.
    fits = (filled <= cache.room)[:, None, None]
    return jnp.where(fits, x, jnp.nan), cache._replace(filled=filled)


def _keys_by_layer(
    keys: jax.Array | None, spec: BlockSpec, layers: int, x: jax.Array, cache: Cache | None
) -> Sequence[BlockKeys | None]:
    """Each layer's three keys, or the words that it would draw from them."""
    if keys is None:
        return [None] * layers
    if cache is not None:
        return list(keys)
    batch, length, _ = x.shape
    scores = batch, spec.num_heads, length, length
    shapes = scores, x.shape, x.shape
    drawn = (dropout.draw_ahead(keys[:, i], shape) for i, shape in enumerate(shapes))
    return list(zip(*drawn, strict=True))


def _run_unrolled(
    spec: BlockSpec,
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
    spec.check_layers(len(layers))
    spec = settle_tensor_axis(spec, layers[0], x)
    tokens, cache = check_tokens(spec, tokens, x, cache)
    x = with_finite_padding(x, tokens)
    stream = _Stream(x, x, cache)
    if spec.norm_first:
        stream = stream._replace(x=_normalized(spec, x, layers[0].attention_norm))
        following = [*(layer.attention_norm for layer in layers[1:]), final_norm]
        layers = list(map(_with_following_norms, layers, following))
    block = _jitted_block(remat)
    keys = _keys_by_layer(dropout_keys, spec, len(layers), x, cache)
    for i, (weights, scope) in enumerate(zip(layers, scopes, strict=True)):
        layer = _Layer(weights, keys[i], None if cache is None else i)
        own_tokens = tokens if i == len(layers) - 1 else tokens._replace(keep=None)
        with jax.named_scope(scope) if scope else contextlib.nullcontext():
            stream = block(spec.for_layer(i), precision, stream, layer, own_tokens)
    if not spec.norm_first:
        stream = stream._replace(x=_normalized(spec, stream.x, final_norm))
    return _end(stream, tokens)


def _with_following_norms(weights: BlockWeights, next_norm: Norm | None) -> BlockWeights:
    """In a pre-norm model, the MLP's norm follows attention, and the next block's the MLP."""
    return weights._replace(attention_norm=weights.mlp_norm, mlp_norm=next_norm)


def run_stack(
    spec: BlockSpec,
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
        spec: their options. A list for `window` or `rope_theta` repeats over the layers.
        layers: each block's weights.
        x: (batch, length, features), in the activations' dtype.
        tokens: segments, positions, a mask and a bias. `keep` takes effect in the last block.
        final_norm: a norm after the last block.
        dropout_keys: (layers, 3). None drops nothing.
        remat: whether the backward pass recomputes each block, or a policy for what it keeps.
        precision: a mode or a policy.

    Returns:
        (batch, length, features), or only the tokens in `tokens.keep`.
    """
    return _run_unrolled(
        spec,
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
    return _run_unrolled(
        spec,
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


def _unstack(stacked: jax.Array) -> list[jax.Array]:
    """The gradient of an unstack is a concatenation, where that of each index is a padded array."""
    if len(stacked) <= _MOST_JOINED:
        return list(jnp.unstack(stacked))
    halves = jnp.array_split(stacked[None], 2, axis=1)  # The new axis keeps XLA from merging them.
    return [layer for half in halves for layer in _unstack(half.squeeze(0))]


def _unstacked(stacked: Any) -> list[Any]:
    leaves, tree = jax.tree.flatten(stacked)
    return [jax.tree.unflatten(tree, own) for own in zip(*map(_unstack, leaves), strict=True)]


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
    count = stacked.qkv.kernel.shape[0]
    # Cast inside a loop, the kernels would be among what it saves for the backward pass.
    linears: dict[str, Any] = {
        name: Linear(_with_whole_gradient(own.kernel.astype(x.dtype)), own.bias)
        for name, own in stacked._asdict().items()
        if isinstance(own, Linear) and not isinstance(own.kernel, Adapted)
    }
    stacked = stacked._replace(**linears)
    if should_unroll(remat) if unroll is None else unroll:
        return _run_unrolled(
            spec,
            _unstacked(stacked),
            ["layers"] * count,
            x,
            tokens,
            final_norm=final_norm,
            dropout_keys=dropout_keys,
            cache=cache,
            remat=remat,
            precision=precision,
        )

    spec = settle_tensor_axis(spec, stacked, x)
    tokens, cache = check_tokens(spec, tokens, x, cache)
    x = with_finite_padding(x, tokens)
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
    block = functools.partial(_looped_block, _jitted_block(remat), spec, precision, tokens)
    each = _Layer(stacked, dropout_keys, None if cache is None else jnp.arange(count))
    with jax.named_scope("layers"):
        stream = _as_carry(stream, (stream, each, tokens))
        return _end(_loop(block, stream, each, count, spec.period), tokens)


def _as_carry(stream: _Stream, inputs: Any) -> _Stream:
    """Under `shard_map`, what a loop changes must vary among devices from the start."""
    x, residual, cache = stream
    if cache is not None:
        keys, values = vary_like((cache.keys, cache.values), inputs)
        cache = cache._replace(keys=keys, values=values)
    return _Stream(vary_like(x, inputs), vary_like(residual, inputs), cache)


def _looped_block(
    block: Callable[..., _Stream],
    spec: BlockSpec,
    precision: Arithmetic,
    tokens: Tokens,
    stream: _Stream,
    layer: _Layer,
    place: int,
) -> _Stream:
    if spec.tensor_axis is None:  # Otherwise the block says how its weights are split.
        layer = layer._replace(weights=jax.tree.map(_gathered, layer.weights))
    return block(spec.for_layer(place), precision, stream, layer, tokens)


def _loop(
    block: Callable[[_Stream, _Layer, int], _Stream],
    stream: _Stream,
    each: _Layer,
    count: int,
    period: int,
) -> _Stream:
    """Each turn runs one period of layers. Those of a last, partial period follow the loop."""
    if period == 1:
        return lax.scan(lambda stream, layer: (block(stream, layer, 0), None), stream, each)[0]

    def run(stream: _Stream, layers: _Layer) -> _Stream:
        for place, layer in enumerate(_unstacked(layers)):
            stream = block(stream, layer, place)
        return stream

    if looped := count - count % period:
        turns = jax.tree.map(lambda x: x[:looped].reshape(-1, period, *x.shape[1:]), each)
        stream = lax.scan(lambda stream, layers: (run(stream, layers), None), stream, turns)[0]
    return run(stream, jax.tree.map(lambda x: x[looped:], each)) if looped < count else stream
