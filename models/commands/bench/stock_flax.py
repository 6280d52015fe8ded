"""The peer to beat: BERT written the usual way, with nothing but Flax and optax."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn

from fp16gemm.tools.bench.timing import Contender, stepping


class StockBert(nn.Module):
    config: Any
    dtype: Any

    @nn.compact
    def __call__(self, token_ids: jax.Array, masked_positions: jax.Array) -> jax.Array:
        config, width = self.config, self.config.hidden_size
        dense = functools.partial(nn.Dense, dtype=self.dtype)
        norm = functools.partial(nn.LayerNorm, epsilon=config.layer_norm_eps, dtype=self.dtype)
        drop = functools.partial(nn.Dropout, config.hidden_dropout, deterministic=False)
        words = nn.Embed(config.vocab_size, width, dtype=self.dtype)
        places = nn.Embed(config.max_positions, width, dtype=self.dtype)
        x = drop()(norm()(words(token_ids) + places(jnp.arange(token_ids.shape[1]))[None]))
        for _ in range(config.num_layers):
            # Flax's default shares one dropout mask among all heads, which is its faster setting.
            attended = nn.MultiHeadDotProductAttention(
                config.num_heads,
                dtype=self.dtype,
                dropout_rate=config.attention_dropout,
                deterministic=False,
            )(x)
            x = norm()(x + drop()(attended))
            hidden = nn.gelu(dense(config.intermediate_size)(x), approximate=False)
            x = norm()(x + drop()(dense(width)(hidden)))
        x = jnp.take_along_axis(x, masked_positions[..., None], axis=1)
        x = norm()(nn.gelu(dense(width)(x), approximate=False))
        bias = self.param("bias", nn.initializers.zeros, (config.vocab_size,))
        return words.attend(x).astype(jnp.float32) + bias


def contender(name: str, config: Any, batch: Any, dtype: Any) -> Contender:
    model = StockBert(config, dtype)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-4, weight_decay=0.01))

    def loss(params: Any, batch: Any, key: jax.Array) -> jax.Array:
        inputs = batch["token_ids"], batch["masked_positions"]
        logits: Any = model.apply(params, *inputs, rngs={"dropout": key})
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]).mean()

    @jax.jit
    def init(key: jax.Array) -> Any:
        params = model.init(key, batch["token_ids"][:1], batch["masked_positions"][:1])
        return params, optimizer.init(params), key

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state: Any, batch: Any) -> Any:
        params, opt_state, key = state
        key, dropout_key = jax.random.split(key)
        value, grads = jax.value_and_grad(loss)(params, batch, dropout_key)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state, key), value

    return stepping({"name": name, "backend": "xla"}, step, init(jax.random.key(0)), batch)
