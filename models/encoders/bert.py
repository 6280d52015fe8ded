"""BERT as published: learned positions, a LayerNorm after each part, and a tied decoder."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import linen as nn

from fp16gemm.functional import BlockSpec, BlockWeights, Tokens, run_stack

from . import inputs
from .config import EncoderConfig, activation_name
from .family import Family
from .inputs import Batch
from .modules import Encoder, MaskedLM, Part, SequenceClassifier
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
        "activation": "hidden_act",
        "classifier_dropout": "classifier_dropout",
        "initializer_range": "initializer_range",
    }
    fixed: ClassVar[Mapping[str, object]] = {"position_embedding_type": "absolute"}


class Embeddings(Part):
    @nn.compact
    def __call__(self, batch: Batch, key: jax.Array | None) -> jax.Array:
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


class LayerWeights(Part):
    @nn.compact
    def __call__(self) -> BlockWeights:
        width, inner = self.config.hidden_size, self.config.intermediate_size
        return BlockWeights(
            qkv=self.linear("qkv", width, 3 * width),
            attention_output=self.linear("attention_output", width, width),
            attention_norm=self.norm_weights("attention_norm"),
            mlp_up=self.linear("intermediate", width, inner),
            mlp_down=self.linear("output", inner, width),
            mlp_norm=self.norm_weights("output_norm"),
        )


class Bert(Encoder):
    key = "bert"
    embeddings_class: ClassVar[type[Embeddings]] = Embeddings

    def block(self) -> BlockSpec:
        return BlockSpec(
            self.config.num_heads,
            epsilon=self.config.layer_norm_eps,
            activation=activation_name(self.config.activation),
            dropout_rate=self.config.hidden_dropout,
            attention_dropout_rate=self.config.attention_dropout,
        )

    def embed(self, batch: Batch, key: jax.Array | None) -> jax.Array:
        """The first layer's input, (rows, length, width). `key` is for dropout, or None."""
        return self.embeddings_class(self.config, self.policy, name="embeddings")(batch, key)

    def tokens(self, batch: Batch, keep: jax.Array | None) -> Tokens:
        return Tokens(inputs.segment_ids(batch), keep=keep)

    @nn.compact
    def __call__(
        self, batch: Batch, *, train: bool = False, keep: jax.Array | None = None
    ) -> jax.Array:
        config, policy = self.config, self.policy
        embedding_key, keys = self.dropout_keys(train)
        return run_stack(
            self.block(),
            [LayerWeights(config, policy, name=f"layer_{i}")() for i in range(config.num_layers)],
            self.embed(batch, embedding_key),
            self.tokens(batch, keep),
            dropout_keys=keys,
            remat=config.remat,
            precision=policy,
        )


class BertForMaskedLM(MaskedLM):
    encoder_class = Bert
    decoder = "cls.predictions.decoder"
    tensors: ClassVar[Mapping[str, str]] = {
        "transform": "cls.predictions.transform.dense",
        "transform_norm": "cls.predictions.transform.LayerNorm",
        "decoder_bias": "cls.predictions.bias",
    }


class BertForClassification(SequenceClassifier):
    encoder_class = Bert
    tensors: ClassVar[Mapping[str, str]] = {
        "pooler": "bert.pooler.dense",
        "classifier": "classifier",
    }

    def features(self, x: jax.Array, train: bool) -> jax.Array:
        return self.dropped(jnp.tanh(self.dense("pooler", self.config.hidden_size)(x)), train)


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
)

BERT = Family(
    architecture="Bert",
    config=BertConfig,
    encoder=Bert,
    heads=(BertForMaskedLM, BertForClassification),
    tensors=TENSORS,
    tokenizer_class="BertTokenizer",
)
