"""BERT-base as a masked language model: in stock Flax, on our blocks, and in our trainer."""

import dataclasses
import functools
from types import ModuleType
from typing import Any

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

import fp16gemm
from fp16gemm.models.encoders.bert import BertConfig, BertForMaskedLM
from fp16gemm.models.encoders.inputs import Batch
from fp16gemm.models.training import step

from ..precision import Mode, Policy
from .loops import Loop, Wrapped, random_weights, stepping, training
from .timing import Program, Result


def model_config(small: bool) -> BertConfig:
    return BertConfig(1024, 64, 1, 2, 256) if small else BertConfig()


def _config_for(loop: Loop, config: BertConfig) -> BertConfig:
    without_dropout = dataclasses.replace(config, hidden_dropout=0.0, attention_dropout=0.0)
    return config if loop is training else without_dropout


def random_batch(config: BertConfig, size: int, length: int) -> Batch:
    """As the trainer makes it: one document a row, with 20 of every 128 positions to predict."""
    random, predictions = np.random.default_rng(0), max(1, length * 20 // 128)
    order = random.random((size, length)).argsort(axis=1)
    batch = {
        "token_ids": random.integers(config.vocab_size, size=(size, length)),
        "segment_ids": np.ones((size, length)),
        "positions": np.tile(np.arange(length), (size, 1)),
        "masked_positions": np.sort(order[:, :predictions], axis=1),
        "labels": random.integers(config.vocab_size, size=(size, predictions)),
    }
    return {name: jnp.asarray(array, jnp.int32) for name, array in batch.items()}


class StockBert(flax.linen.Module):
    """Written the usual way. `nn` is `flax.linen`, or `fp16gemm.linen` for a changed import."""

    config: BertConfig
    dtype: DTypeLike
    nn: ModuleType

    def norm(self, x: jax.Array) -> jax.Array:
        return self.nn.LayerNorm(epsilon=self.config.layer_norm_eps, dtype=self.dtype)(x)

    def drop(self, x: jax.Array) -> jax.Array:
        return self.nn.Dropout(self.config.hidden_dropout, deterministic=False)(x)

    def encode(self, x: jax.Array) -> jax.Array:
        config, nn = self.config, self.nn
        dense = functools.partial(nn.Dense, dtype=self.dtype)
        for _ in range(config.num_layers):
            # Flax's default shares one dropout mask among all heads, which is its faster setting.
            attended = nn.MultiHeadDotProductAttention(
                config.num_heads,
                dtype=self.dtype,
                dropout_rate=config.attention_dropout,
                deterministic=False,
            )(x)
            x = self.norm(x + self.drop(attended))
            hidden = nn.gelu(dense(config.intermediate_size)(x), approximate=False)
            x = self.norm(x + self.drop(dense(config.hidden_size)(hidden)))
        return x

    def loss(self, x: jax.Array, words: Any, bias: jax.Array, labels: jax.Array) -> jax.Array:
        logits = words.attend(x).astype(jnp.float32) + bias
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    @flax.linen.compact
    def __call__(self, batch: Batch) -> jax.Array:
        config, nn, token_ids = self.config, self.nn, batch["token_ids"]
        words = nn.Embed(config.vocab_size, config.hidden_size, dtype=self.dtype)
        places = nn.Embed(config.max_positions, config.hidden_size, dtype=self.dtype)
        x = words(token_ids) + places(jnp.arange(token_ids.shape[1]))[None]
        x = self.encode(self.drop(self.norm(x)))
        x = jnp.take_along_axis(x, batch["masked_positions"][..., None], axis=1)
        x = nn.Dense(config.hidden_size, dtype=self.dtype)(x)
        x = self.norm(nn.gelu(x, approximate=False))
        bias = self.param("bias", nn.initializers.zeros, (config.vocab_size,))
        return self.loss(x, words, bias, batch["labels"])


class BlockBert(StockBert):
    def encode(self, x: jax.Array) -> jax.Array:
        config = self.config
        return fp16gemm.linen.Transformer(
            config.num_layers,
            config.num_heads,
            config.intermediate_size,
            epsilon=config.layer_norm_eps,
            dropout_rate=config.hidden_dropout,
            attention_dropout_rate=config.attention_dropout,
        )(x, deterministic=False)

    def loss(self, x: jax.Array, words: Any, bias: jax.Array, labels: jax.Array) -> jax.Array:
        return fp16gemm.linear_cross_entropy(x, words.embedding.T, labels, bias).mean()


def peer(
    facts: Result, config: BertConfig, batch: Batch, dtype: DTypeLike, loop: Loop = training
) -> Program:
    return loop(facts, StockBert(_config_for(loop, config), dtype, flax.linen), batch, None)


def ours(
    facts: Result, config: BertConfig, batch: Batch, mode: Mode, way: str, loop: Loop = training
) -> Program:
    if way == "wrapped":
        stock = StockBert(_config_for(loop, config), jnp.bfloat16, flax.linen)
        return loop(facts, Wrapped(stock, mode), batch, mode)
    if way != "trainer":
        model_class = BlockBert if way == "blocks" else StockBert
        model = model_class(_config_for(loop, config), mode.activation_dtype, fp16gemm.linen)
        return loop(facts, model, batch, mode)
    bert, optimizer = BertForMaskedLM(config, Policy(mode)), step.OptimizerConfig(total_steps=10**6)
    shapes = jax.eval_shape(lambda: step.init_state(bert, optimizer, seed=0).params)
    state = step.init_state(bert, optimizer, 0, random_weights(shapes))
    return stepping(facts, step.make_train_step(bert, optimizer), state, batch)
