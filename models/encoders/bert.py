"""BERT as published: learned positions, a LayerNorm after each part, and a tied decoder."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import linen as nn

import fp16gemm

from . import inputs
from .config import EncoderConfig
from .family import Family
from .inputs import Batch
from .modules import Encoder, Head, MaskedLM, Part, SequenceClassifier, TokenClassifier
from .tensor_names import TensorNames


@dataclasses.dataclass(frozen=True)
class BertConfig(EncoderConfig):
    model_type = "bert"
    names: ClassVar[Mapping[str, str]] = {
        "vocab_size": "vocab_size",
        "hidden_size": "hidden_size",
        "num_layers": "num_hidden_layers",
        "num_heads": "num_attention_heads",
        "intermediate_size": "intermediate_size",
        "max_positions": "max_position_embeddings",
        "type_vocab_size": "type_vocab_size",
        "hidden_dropout": "hidden_dropout_prob",
        "attention_dropout": "attention_probs_dropout_prob",
        "layer_norm_eps": "layer_norm_eps",
        "classifier_dropout": "classifier_dropout",
        "initializer_range": "initializer_range",
    }
    fixed: ClassVar[Mapping[str, object]] = {
        "position_embedding_type": "absolute",
        "hidden_act": "gelu",
    }


class Embeddings(Part):
    @nn.compact
    def __call__(self, batch: Batch, key: jax.Array | None) -> jax.Array:
        """The first layer's input, (rows, length, width). `key` is for dropout, or None."""
        config = self.config
        inputs.check_batch(batch, config.max_positions)
        x = inputs.look_up(self.table("word", config.vocab_size), batch["token_ids"])
        x += self.positions(batch)
        if config.type_vocab_size:
            types, given = self.table("token_type", config.type_vocab_size), "token_types" in batch
            x += inputs.look_up(types, batch["token_types"]) if given else types[None, :1]
        return self.embedded(x, key, config.hidden_dropout, bias=True)

    def positions(self, batch: Batch) -> jax.Array:
        table = self.table("position", self.config.max_positions)
        if "positions" in batch:
            return inputs.look_up(table, batch["positions"])
        return table[None, : batch["token_ids"].shape[1]]


def _dropout(rate: float, keys: jax.Array | None, index: int) -> dict[str, Any]:
    return {} if keys is None else {"dropout_rate": rate, "dropout_rng": keys[index]}


def _take_tokens(x: jax.Array, positions: jax.Array | None) -> jax.Array:
    if positions is None:
        return x
    return jnp.take_along_axis(x, positions[..., None], axis=1, mode="clip")


class Layer(Part):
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

        def add_norm(name: str, bias: jax.Array | None, index: int) -> Any:
            options = _dropout(config.hidden_dropout, keys, index)
            options |= {"epsilon": config.layer_norm_eps, "input_bias": bias, "fork": True}
            return fp16gemm.add_layer_norm(x, residual, *self.norm_weights(name), **options)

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
        x, residual = add_norm("attention_norm", bias, 1)

        with jax.named_scope("feed_forward"):
            up = self.linear("intermediate", width, inner)
            kernel, bias = self.linear("output", inner, width)
            x = fp16gemm.feed_forward(x, *up, kernel, precision=policy)
        return add_norm("output_norm", bias, 2)


class Bert(Encoder):
    key = "bert"
    embeddings_class: ClassVar[type[Embeddings]] = Embeddings

    @nn.compact
    def __call__(
        self, batch: Batch, *, train: bool = False, keep: jax.Array | None = None
    ) -> jax.Array:
        config, count = self.config, self.config.num_layers
        embedding_key, keys = self.dropout_keys(train)
        x = self.embeddings_class(config, self.policy, name="embeddings")(batch, embedding_key)
        residual, segments = x, inputs.segment_ids(batch)
        for i in range(count):
            layer = (nn.remat(Layer) if config.remat else Layer)(
                config, self.policy, name=f"layer_{i}"
            )
            kept = keep if i == count - 1 else None
            x, residual = layer(x, residual, segments, kept, None if keys is None else keys[i])
        return x


class BertForMaskedLM(MaskedLM):
    encoder_class = Bert


class BertForClassification(SequenceClassifier):
    encoder_class = Bert

    def features(self, x: jax.Array, train: bool) -> jax.Array:
        return self.dropped(jnp.tanh(self.dense("pooler", self.config.hidden_size)(x)), train)


class BertForTagging(TokenClassifier):
    encoder_class = Bert


TENSORS = TensorNames(
    prefix="bert",
    encoder={
        "embeddings/word": "embeddings.word_embeddings",
        "embeddings/position": "embeddings.position_embeddings",
        "embeddings/token_type": "embeddings.token_type_embeddings",
        "embeddings/norm": "embeddings.LayerNorm",
    },
    layers="encoder.layer",
    layer={
        "qkv": ("attention.self.query", "attention.self.key", "attention.self.value"),
        "attention_output": ("attention.output.dense",),
        "attention_norm": ("attention.output.LayerNorm",),
        "intermediate": ("intermediate.dense",),
        "output": ("output.dense",),
        "output_norm": ("output.LayerNorm",),
    },
    heads={
        Head.MASKED_LM: {
            "transform": "cls.predictions.transform.dense",
            "transform_norm": "cls.predictions.transform.LayerNorm",
            "decoder_bias": "cls.predictions.bias",
        },
        Head.SEQUENCE: {"pooler": "bert.pooler.dense", "classifier": "classifier"},
        Head.TOKEN: {"classifier": "classifier"},
    },
    decoder="cls.predictions.decoder",
)

BERT = Family(
    architecture="Bert",
    config=BertConfig,
    models=(Bert, BertForMaskedLM, BertForClassification, BertForTagging),
    tensors=TENSORS,
    tokenizer_class="BertTokenizer",
)
