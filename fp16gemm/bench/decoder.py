"""A Llama-style decoder: in tuned Flax, with that import changed, and on our blocks."""

import functools
from types import ModuleType
from typing import Any, NamedTuple

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike, DTypeLike

import fp16gemm
from fp16gemm.models.encoders.inputs import Batch

from ..precision import Mode
from ..runtime.card import default_card
from .loops import Loop, training
from .timing import Program, Result

_ROPE_THETA = 10000.0
_BLOCK_OPTIONS: dict[str, Any] = {
    "blocks": {},
    "qk-norm": {"qk_norm": True},
    "lora": {"lora_rank": 16},
}


class DecoderConfig(NamedTuple):
    """RMSNorm before each part, RoPE, SwiGLU, no biases or dropout, and a tied vocabulary."""

    vocab_size: int = 32768
    width: int = 1024
    layers: int = 12
    heads: int = 16
    key_heads: int = 4
    inner: int = 2816


def model_config(small: bool) -> DecoderConfig:
    return DecoderConfig(512, 64, 1, 2, 1, 128) if small else DecoderConfig()


def long_config(small: bool) -> DecoderConfig:
    """With heads of 128."""
    return model_config(small) if small else DecoderConfig(width=2048, layers=8, inner=5632)


def random_batch(config: DecoderConfig, size: int, length: int) -> Batch:
    """With a loss at every position."""
    tokens = np.random.default_rng(0).integers(config.vocab_size, size=(size, length + 1))
    tokens = tokens.astype(np.int32)
    return {"token_ids": jnp.asarray(tokens[:, :-1]), "labels": jnp.asarray(tokens[:, 1:])}


def _rope(x: jax.Array, positions: jax.Array) -> jax.Array:
    """Of (batch, length, heads, dim)."""
    half = x.shape[-1] // 2
    angles = positions[:, None, None] * _ROPE_THETA ** (-jnp.arange(half) / half)
    cos, sin, (first, second) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, axis=-1)
    turned = first * cos - second * sin, second * cos + first * sin
    return jnp.concatenate(turned, axis=-1).astype(x.dtype)


class StockAttention(flax.linen.Module):
    """Causal, with RoPE. With `decode` it takes a prompt, and then one token at a time."""

    nn: ModuleType
    decode: bool

    @flax.linen.compact
    def __call__(self, query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        has_cudnn = default_card().capability >= (8, 0) and query.dtype != jnp.float32
        attend: Any = functools.partial(
            jax.nn.dot_product_attention, implementation="cudnn" if has_cudnn else None
        )
        if self.nn is fp16gemm.linen:
            attend = fp16gemm.dot_product_attention
        (batch, length), start = query.shape[:2], jnp.int32(0)
        if self.decode:
            filled = self.variable("cache", "filled", jnp.zeros, (), jnp.int32)
            start, filled.value = filled.value, filled.value + length * (not self.is_initializing())
        query, key = (_rope(x, start + jnp.arange(length)) for x in (query, key))
        if self.decode:
            keys, values = self.store("keys", key, start), self.store("values", value, start)
            if length == 1:
                return attend(query, keys, values, key_value_seq_lengths=jnp.full(batch, start + 1))
        return attend(query, key, value, is_causal=True)

    def store(self, name: str, new: jax.Array, start: ArrayLike) -> jax.Array:
        cache = self.variable("cache", name, jnp.zeros_like, new)
        cache.value = jax.lax.dynamic_update_slice_in_dim(cache.value, new, start, axis=1)
        return cache.value


class StockDecoder(flax.linen.Module):
    """Returns the loss or, with `decode`, each row's next token.

    `nn` is `flax.linen`, which gets cuDNN's attention, or `fp16gemm.linen`, which gets ours.
    """

    config: DecoderConfig
    dtype: DTypeLike
    nn: ModuleType
    decode: bool = False

    @flax.linen.compact
    def __call__(self, batch: Batch) -> jax.Array:
        config, nn = self.config, self.nn
        dense = functools.partial(nn.Dense, use_bias=False, dtype=self.dtype)
        norm = functools.partial(nn.RMSNorm, dtype=self.dtype)
        words, dim = (
            nn.Embed(config.vocab_size, config.width, dtype=self.dtype),
            config.width // config.heads,
        )
        x = words(batch["token_ids"])
        for _ in range(config.layers):
            y = norm()(x)
            query, key, value = (
                dense(heads * dim)(y).reshape(*y.shape[:2], heads, dim)
                for heads in (config.heads, config.key_heads, config.key_heads)
            )
            attended = StockAttention(nn, self.decode)(query, key, value)
            x += dense(config.width)(attended.reshape(x.shape))
            y = norm()(x)
            x += dense(config.width)(nn.silu(dense(config.inner)(y)) * dense(config.inner)(y))
        if self.decode:
            return words.attend(norm()(x[:, -1])).argmax(axis=-1)
        logits = words.attend(norm()(x)).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]).mean()


class BlockDecoder(flax.linen.Module):
    config: DecoderConfig
    dtype: DTypeLike
    decode: bool = False
    qk_norm: bool = False
    lora_rank: int | None = None

    @flax.linen.compact
    def __call__(self, batch: Batch) -> jax.Array:
        config = self.config
        words = fp16gemm.linen.Embed(config.vocab_size, config.width, dtype=self.dtype)
        x = fp16gemm.linen.Transformer(
            config.layers,
            config.heads,
            config.inner,
            num_kv_heads=config.key_heads,
            norm="rms",
            norm_first=True,
            use_bias=False,
            activation="silu",
            gated=True,
            rope_theta=_ROPE_THETA,
            causal=True,
            decode=self.decode,
            qk_norm=self.qk_norm,
            lora_rank=self.lora_rank,
        )(words(batch["token_ids"]))
        if self.decode:
            return words.attend(x[:, -1]).argmax(axis=-1)
        return fp16gemm.linear_cross_entropy(x, words.embedding.T, batch["labels"]).mean()


def peer(
    facts: Result, config: DecoderConfig, batch: Batch, dtype: DTypeLike, loop: Loop = training
) -> Program:
    return loop(facts, StockDecoder(config, dtype, flax.linen), batch, None)


def ours(
    facts: Result, config: DecoderConfig, batch: Batch, mode: Mode, way: str, loop: Loop = training
) -> Program:
    dtype = mode.activation_dtype
    if way in _BLOCK_OPTIONS:
        return loop(facts, BlockDecoder(config, dtype, **_BLOCK_OPTIONS[way]), batch, mode)
    return loop(facts, StockDecoder(config, dtype, fp16gemm.linen), batch, mode)
