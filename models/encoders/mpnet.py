"""MPNet: RoBERTa's layers, with a bias on the scores that each head learns for each distance."""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from fp16gemm.functional import Tokens

from . import bert, roberta
from .distances import by_column, offsets
from .family import Family
from .inputs import Batch

_BUCKETS = 32


@dataclasses.dataclass(frozen=True)
class MPNetConfig(roberta.RobertaConfig):
    vocab_size: int = 30527
    type_vocab_size: int = 0

    model_type = "mpnet"
    names: ClassVar[Mapping[str, str]] = {
        ours: theirs
        for ours, theirs in bert.BertConfig.names.items()
        if ours not in ("type_vocab_size", "classifier_dropout")
    }
    # transformers' code has these two built in, whatever the config says.
    fixed: ClassVar[Mapping[str, object]] = {
        "pad_token_id": 1,
        "relative_attention_num_buckets": _BUCKETS,
    }
    learned_pad_id = 1


def buckets(offsets: np.ndarray) -> np.ndarray:
    """T5's: one for each distance below 8, then two for each doubling, for either direction."""
    distances = np.abs(offsets)
    far = 8 + np.log2(np.maximum(distances**2 // 64, 1)).astype(int)
    half = _BUCKETS // 2
    return np.where(distances < 8, distances, np.minimum(far, half - 1)) + half * (offsets > 0)


class MPNet(roberta.Roberta):
    def tokens(self, batch: Batch, keep: jax.Array | None) -> Tokens:
        length, heads = batch["token_ids"].shape[1], self.config.num_heads
        table = jnp.asarray(self.table("distance", _BUCKETS, heads))
        by_offset = table[buckets(offsets(length))].T[None, :, None]
        bias = by_column(jnp.broadcast_to(by_offset, (1, heads, length, 2 * length)))
        return super().tokens(batch, keep)._replace(bias=bias)


class MPNetForMaskedLM(roberta.RobertaForMaskedLM):
    encoder_class = MPNet


class MPNetForClassification(roberta.RobertaForClassification):
    encoder_class = MPNet


MPNET = Family(
    architecture="MPNet",
    config=MPNetConfig,
    encoder=MPNet,
    heads=(MPNetForMaskedLM, MPNetForClassification),
    tensors=dataclasses.replace(
        bert.TENSORS,
        prefix="mpnet",
        encoder={**bert.TENSORS.encoder, "distance": "encoder.relative_attention_bias"},
        layer={
            **bert.TENSORS.layer,
            "qkv": ("attention.attn.q", "attention.attn.k", "attention.attn.v"),
            "attention_output": ("attention.attn.o",),
            "attention_norm": ("attention.LayerNorm",),
        },
    ),
    tokenizer_class="MPNetTokenizer",
    token_fields=roberta.ROBERTA.token_fields,
)
