"""BERT as published: post-LayerNorm, exact GELU, a tied decoder.

Weights are fp32, and activations are in the dtype of the policy's forward mode. A batch is a dict
of int32 arrays:

- `token_ids`, (batch, length);
- `segment_ids`, optional: a token attends to those with its own id, and padding has id 0;
- `positions` and `token_types`, optional;
- `masked_positions`, (batch, predictions), for the masked language model.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from flax import linen as nn

import fp16gemm
from fp16gemm import Policy
from fp16gemm.backends import dropout
from fp16gemm.backends.gemm import pad_to, round_up

Batch: TypeAlias = Mapping[str, Any]
_normal = nn.initializers.truncated_normal(stddev=0.02)


@dataclasses.dataclass(frozen=True)
class BertConfig:
    vocab_size: int = 30522
    hidden_size: int = 768
    num_layers: int = 12
    num_heads: int = 12
    intermediate_size: int = 3072
    max_positions: int = 512
    type_vocab_size: int = 2
    hidden_dropout: float = 0.1
    attention_dropout: float = 0.1
    layer_norm_eps: float = 1e-12
    remat: bool = False  # Recompute each layer in the backward pass, to save memory.


class _Part(nn.Module):
    config: BertConfig
    policy: Policy

    @property
    def dtype(self) -> jnp.dtype:
        return self.policy.forward.dtype

    def linear(self, name: str, inputs: int, outputs: int) -> tuple[jax.Array, jax.Array]:
        """The parameters of a Dense layer, for the fused functions."""
        scope = self.scope.push(name)  # type: ignore[union-attr]
        kernel = scope.param("kernel", _normal, (inputs, outputs), jnp.float32)
        return kernel, scope.param("bias", nn.initializers.zeros, (outputs,), jnp.float32)

    def norm(self, name: str, x: jax.Array, residual: jax.Array | None, **options: Any) -> Any:
        scope = self.scope.push(name)  # type: ignore[union-attr]
        scale = scope.param("scale", nn.initializers.ones, x.shape[-1:], jnp.float32)
        bias = scope.param("bias", nn.initializers.zeros, x.shape[-1:], jnp.float32)
        epsilon = self.config.layer_norm_eps
        return fp16gemm.add_layer_norm(x, residual, scale, bias, epsilon=epsilon, **options)

    def dense(self, name: str, features: int) -> nn.Module:
        return fp16gemm.linen.Dense(
            features, dtype=self.dtype, precision=self.policy, kernel_init=_normal, name=name
        )

    def drop(self, x: jax.Array, key: jax.Array | None) -> jax.Array:
        rate = 0.0 if key is None else self.config.hidden_dropout
        return dropout.apply(x, dropout.draw(key, rate, x.shape), rate)


def _dropout(rate: float, keys: jax.Array | None, index: int) -> dict[str, Any]:
    return {} if keys is None else {"dropout_rate": rate, "dropout_rng": keys[index]}


def _take_tokens(x: jax.Array, positions: jax.Array | None) -> jax.Array:
    if positions is None:
        return x
    return jnp.take_along_axis(x, positions[..., None], axis=1, mode="clip")


class Embeddings(_Part):
    @nn.compact
    def __call__(self, batch: Batch, key: jax.Array | None) -> jax.Array:
        config, length = self.config, batch["token_ids"].shape[1]
        if length > config.max_positions:
            raise ValueError(f"{length} tokens exceed the model's {config.max_positions} positions")

        def table(name: str, rows: int) -> jax.Array:
            # Looked up in fp32, so that gradients of repeated tokens are summed in fp32.
            return self.param(name, _normal, (rows, config.hidden_size), jnp.float32)

        x = table("word", config.vocab_size)[batch["token_ids"]]
        places = table("position", config.max_positions)
        x += places[batch["positions"]] if "positions" in batch else places[None, :length]
        types = table("token_type", config.type_vocab_size)
        x += types[batch["token_types"]] if "token_types" in batch else types[None, :1]
        x = x.astype(jnp.float64) if self.dtype == jnp.float64 else x
        return self.drop(self.norm("norm", x, None), key).astype(self.dtype)


class Layer(_Part):
    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        residual: jax.Array,
        segment_ids: jax.Array | None,
        keep: jax.Array | None,
        keys: jax.Array | None,
    ) -> tuple[jax.Array, jax.Array]:
        """`x` and `residual` are one value under two names: see `add_layer_norm`'s `fork`."""
        config, policy = self.config, self.policy
        width, inner = config.hidden_size, config.intermediate_size

        with jax.named_scope("attention"):
            qkv = fp16gemm.dense(x, *self.linear("qkv", width, 3 * width), precision=policy)
            x = fp16gemm.packed_attention(
                qkv,
                config.num_heads,
                precision=policy,
                segment_ids=segment_ids,
                **_dropout(config.attention_dropout, keys, 0),
            )
            x, residual = _take_tokens(x, keep), _take_tokens(residual, keep)
            kernel, bias = self.linear("attention_output", width, width)
            x = fp16gemm.dense(x, kernel, precision=policy)
        options = _dropout(config.hidden_dropout, keys, 1)
        x, residual = self.norm(
            "attention_norm", x, residual, input_bias=bias, fork=True, **options
        )

        with jax.named_scope("feed_forward"):
            up = self.linear("intermediate", width, inner)
            kernel, bias = self.linear("output", inner, width)
            x = fp16gemm.feed_forward(x, *up, kernel, precision=policy)
        options = _dropout(config.hidden_dropout, keys, 2)
        return self.norm("output_norm", x, residual, input_bias=bias, fork=True, **options)


class Bert(_Part):
    """The encoder. With `train`, it draws dropout from the "dropout" stream."""

    @nn.compact
    def __call__(
        self, batch: Batch, *, train: bool = False, keep: jax.Array | None = None
    ) -> jax.Array:
        """Hidden states, (batch, length, hidden), or only at the positions in `keep`.

        After the last attention, tokens no longer meet, so the others are dropped there.
        """
        config, count = self.config, self.config.num_layers
        keys: Any = [None] * (count + 1)
        if train:
            keys = jax.random.split(self.make_rng("dropout"), (count + 1, 3))
        x = Embeddings(config, self.policy, name="embeddings")(batch, keys[0][0] if train else None)
        residual = x
        for i in range(count):
            layer = (nn.remat(Layer) if config.remat else Layer)(
                config, self.policy, name=f"layer_{i}"
            )
            kept = keep if i == count - 1 else None
            x, residual = layer(x, residual, batch.get("segment_ids"), kept, keys[i + 1])
        return x


class BertForMaskedLM(_Part):
    @nn.compact
    def __call__(self, batch: Batch, *, train: bool = False, padded: bool = False) -> jax.Array:
        """Logits in at least fp32, at `masked_positions` or, without them, everywhere.

        With `padded`, the vocabulary is rounded up with impossible tokens, which speeds up a loss.
        """
        config = self.config
        bert = Bert(config, self.policy, name="bert")
        x = bert(batch, train=train, keep=batch.get("masked_positions"))
        wide = jnp.promote_types(self.dtype, jnp.float32)
        x = self.dense("transform", config.hidden_size)(x)
        x = nn.gelu(x.astype(wide), approximate=False).astype(self.dtype)
        x = self.norm("transform_norm", x, None)

        words = bert.variables["params"]["embeddings"]["word"].astype(self.dtype)
        bias = self.param("decoder_bias", nn.initializers.zeros, (config.vocab_size,), jnp.float32)
        # Tensor cores need aligned rows, and 30,522 logits are not.
        size = round_up(config.vocab_size, 256)
        words, bias = pad_to(words, (size, config.hidden_size)), pad_to(bias, (size,), -1e30)
        with jax.named_scope("decoder"):
            logits = fp16gemm.einsum("bph,vh->bpv", x, words, precision=self.policy)
        logits = logits.astype(wide) + bias[None, None].astype(wide)
        return logits if padded else logits[..., : config.vocab_size]


class BertForClassification(_Part):
    num_labels: int

    @nn.compact
    def __call__(self, batch: Batch, *, train: bool = False) -> jax.Array:
        """Logits in at least fp32, (batch, num_labels), from each sequence's first token."""
        first = jnp.zeros_like(batch["token_ids"][:, :1])
        x = Bert(self.config, self.policy, name="bert")(batch, train=train, keep=first)[:, 0]
        x = jnp.tanh(self.dense("pooler", self.config.hidden_size)(x))
        x = self.drop(x, self.make_rng("dropout") if train else None)
        logits = self.dense("classifier", self.num_labels)(x)
        return logits.astype(jnp.promote_types(self.dtype, jnp.float32))
