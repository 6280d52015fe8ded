"""ELECTRA: BERT's layers, on embeddings that may be narrower than they are."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax

from . import bert
from .config import EncoderConfig
from .family import Family
from .inputs import Batch
from .modules import MaskedLM, SequenceClassifier


@dataclasses.dataclass(frozen=True)
class ElectraConfig(EncoderConfig):
    """The defaults are ELECTRA-small's."""

    hidden_size: int = 256
    num_heads: int = 4
    intermediate_size: int = 1024
    embedding_size: int = 128

    model_type = "electra"
    names: ClassVar[Mapping[str, str]] = {
        **bert.BertConfig.names,
        "embedding_size": "embedding_size",
    }
    fixed: ClassVar[Mapping[str, object]] = bert.BertConfig.fixed

    @classmethod
    def from_scratch(cls, **shape: Any) -> Self:
        return cls(**shape, embedding_size=shape.get("hidden_size", cls.hidden_size))

    @property
    def word_size(self) -> int:
        return self.embedding_size


class Electra(bert.Bert):
    key = "encoder"

    def embed(self, batch: Batch, key: jax.Array | None) -> jax.Array:
        x, width = super().embed(batch, key), self.config.hidden_size
        return x if x.shape[-1] == width else self.dense("projection", width)(x)


class ElectraForMaskedLM(MaskedLM):
    """The head of ELECTRA's generator. Its discriminator, which is what people tune, has none."""

    encoder_class = Electra
    decoder = "generator_lm_head"
    fixed_activation = "gelu"
    tensors: ClassVar[Mapping[str, str]] = {
        "transform": "generator_predictions.dense",
        "transform_norm": "generator_predictions.LayerNorm",
        "decoder_bias": "generator_lm_head.bias",
    }


class ElectraForClassification(SequenceClassifier):
    encoder_class = Electra
    tensors: ClassVar[Mapping[str, str]] = {
        "pooler": "classifier.dense",
        "classifier": "classifier.out_proj",
    }

    def features(self, x: jax.Array, train: bool) -> jax.Array:
        x = self.dense("pooler", self.config.hidden_size)(self.dropped(x, train))
        return self.dropped(self.activate(x, "gelu"), train)


ELECTRA = Family(
    architecture="Electra",
    config=ElectraConfig,
    encoder=Electra,
    heads=(ElectraForMaskedLM, ElectraForClassification),
    tensors=dataclasses.replace(
        bert.TENSORS,
        prefix="electra",
        encoder={**bert.TENSORS.encoder, "projection": "embeddings_project"},
    ),
    tokenizer_class="BertTokenizer",
)
