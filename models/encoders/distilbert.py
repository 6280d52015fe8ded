"""DistilBERT: BERT's layers without token types, under other names and with other heads."""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar

import jax
from flax import linen as nn

from fp16gemm.functional import BlockSpec

from . import bert
from .config import EncoderConfig
from .family import Family
from .modules import MaskedLM, SequenceClassifier, SpanFinder, TokenClassifier
from .tensor_names import TensorNames


@dataclasses.dataclass(frozen=True)
class DistilBertConfig(EncoderConfig):
    num_layers: int = 6
    type_vocab_size: int = 0
    classifier_dropout: float | None = 0.2
    qa_dropout: float = 0.1

    model_type = "distilbert"
    # sinusoidal_pos_embds only says how the position table began. The checkpoint holds the table.
    names: ClassVar[Mapping[str, str]] = {
        "vocab_size": "vocab_size",
        "hidden_size": "dim",
        "num_layers": "n_layers",
        "num_heads": "n_heads",
        "intermediate_size": "hidden_dim",
        "max_positions": "max_position_embeddings",
        "hidden_dropout": "dropout",
        "attention_dropout": "attention_dropout",
        "activation": "activation",
        "classifier_dropout": "seq_classif_dropout",
        "qa_dropout": "qa_dropout",
        "initializer_range": "initializer_range",
    }
    aliases: ClassVar[Mapping[str, str]] = {
        "hidden_size": "dim",
        "num_attention_heads": "n_heads",
        "num_hidden_layers": "n_layers",
    }


class DistilBert(bert.Bert):
    key = "encoder"

    def block(self) -> BlockSpec:
        return dataclasses.replace(super().block(), attention_output_dropout_rate=0.0)


class DistilBertForMaskedLM(MaskedLM):
    encoder_class = DistilBert
    decoder = "vocab_projector"
    tensors: ClassVar[Mapping[str, str]] = {
        "transform": "vocab_transform",
        "transform_norm": "vocab_layer_norm",
        "decoder_bias": "vocab_projector.bias",
    }


class DistilBertForClassification(SequenceClassifier):
    encoder_class = DistilBert
    tensors: ClassVar[Mapping[str, str]] = {"pooler": "pre_classifier", "classifier": "classifier"}

    def features(self, x: jax.Array, train: bool) -> jax.Array:
        return self.dropped(nn.relu(self.dense("pooler", self.config.hidden_size)(x)), train)


class DistilBertForTagging(TokenClassifier):
    encoder_class = DistilBert

    def features(self, x: jax.Array, train: bool) -> jax.Array:
        return self.dropped(x, train, self.config.hidden_dropout)


class DistilBertForAnswers(SpanFinder):
    config: DistilBertConfig
    encoder_class = DistilBert

    def features(self, x: jax.Array, train: bool) -> jax.Array:
        return self.dropped(x, train, self.config.qa_dropout)


DISTILBERT = Family(
    architecture="DistilBert",
    config=DistilBertConfig,
    encoder=DistilBert,
    heads=(
        DistilBertForMaskedLM,
        DistilBertForClassification,
        DistilBertForTagging,
        DistilBertForAnswers,
    ),
    tensors=TensorNames(
        prefix="distilbert",
        encoder=bert.TENSORS.encoder,
        layers="transformer.layer",
        layer={
            "qkv": ("attention.q_lin", "attention.k_lin", "attention.v_lin"),
            "attention_output": ("attention.out_lin",),
            "attention_norm": ("sa_layer_norm",),
            "intermediate": ("ffn.lin1",),
            "output": ("ffn.lin2",),
            "output_norm": ("output_layer_norm",),
        },
    ),
    tokenizer_class="BertTokenizer",
)
