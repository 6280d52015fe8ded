"""RoBERTa, XLM-RoBERTa and CamemBERT: BERT, with positions counted from the padding token."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp

from . import bert, inputs
from .config import EncoderConfig
from .family import Family
from .inputs import Batch
from .modules import MaskedLM, SequenceClassifier


@dataclasses.dataclass(frozen=True)
class RobertaConfig(EncoderConfig):
    """The position table has `pad_token_id + 1` rows before the `max_positions` that are used."""

    vocab_size: int = 50265
    pad_token_id: int = 1

    model_type = "roberta"
    names: ClassVar[Mapping[str, str]] = {**bert.BertConfig.names, "pad_token_id": "pad_token_id"}
    fixed: ClassVar[Mapping[str, object]] = bert.BertConfig.fixed

    @property
    def first_position(self) -> int:
        return self.pad_token_id + 1

    @classmethod
    def from_scratch(cls, **shape: Any) -> Self:
        return cls(**shape, pad_token_id=cls.learned_pad_id)

    @classmethod
    def from_transformers(cls, fields: Mapping[str, Any]) -> Self:
        config = super().from_transformers(fields)
        usable = config.max_positions - config.first_position
        return dataclasses.replace(config, max_positions=usable)

    def to_transformers(self) -> dict[str, Any]:
        rows = self.first_position + self.max_positions
        return super().to_transformers() | {"max_position_embeddings": rows}


@dataclasses.dataclass(frozen=True)
class XLMRobertaConfig(RobertaConfig):
    vocab_size: int = 30522

    model_type = "xlm-roberta"


@dataclasses.dataclass(frozen=True)
class CamembertConfig(XLMRobertaConfig):
    model_type = "camembert"


class RobertaEmbeddings(bert.Embeddings):
    config: RobertaConfig

    def positions(self, batch: Batch) -> jax.Array:
        config = self.config
        table = self.table("position", config.first_position + config.max_positions)
        if "positions" in batch:
            return inputs.look_up(table, batch["positions"] + config.first_position)
        is_token = (batch["token_ids"] != config.pad_token_id).astype(jnp.int32)
        return inputs.look_up(table, is_token * jnp.cumsum(is_token, axis=1) + config.pad_token_id)


class Roberta(bert.Bert):
    key = "encoder"
    embeddings_class = RobertaEmbeddings


class RobertaForMaskedLM(MaskedLM):
    encoder_class = Roberta
    decoder = "lm_head.decoder"
    fixed_activation = "gelu"
    tensors: ClassVar[Mapping[str, str]] = {
        "transform": "lm_head.dense",
        "transform_norm": "lm_head.layer_norm",
        "decoder_bias": "lm_head.bias",
    }


class RobertaForClassification(SequenceClassifier):
    encoder_class = Roberta
    tensors: ClassVar[Mapping[str, str]] = {
        "pooler": "classifier.dense",
        "classifier": "classifier.out_proj",
    }

    def features(self, x: jax.Array, train: bool) -> jax.Array:
        x = self.dense("pooler", self.config.hidden_size)(self.dropped(x, train))
        return self.dropped(jnp.tanh(x), train)


ROBERTA = Family(
    architecture="Roberta",
    config=RobertaConfig,
    encoder=Roberta,
    heads=(RobertaForMaskedLM, RobertaForClassification),
    tensors=dataclasses.replace(bert.TENSORS, prefix="roberta"),
    tokenizer_class="RobertaTokenizer",
    token_fields={"bos_token_id": "cls_id", "eos_token_id": "sep_id"},
)

XLM_ROBERTA = dataclasses.replace(
    ROBERTA,
    architecture="XLMRoberta",
    config=XLMRobertaConfig,
    tokenizer_class="XLMRobertaTokenizer",
)

CAMEMBERT = dataclasses.replace(
    ROBERTA, architecture="Camembert", config=CamembertConfig, tokenizer_class="CamembertTokenizer"
)
