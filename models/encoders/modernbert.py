"""ModernBERT: norms first, a gated MLP, RoPE, and a sliding window in two layers of three."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax
from flax import linen as nn

from fp16gemm.functional import BlockSpec, BlockWeights, Tokens, run_stack

from ..errors import InputError
from . import inputs
from .config import EncoderConfig, activation_name
from .family import Family
from .inputs import Batch
from .modules import Encoder, MaskedLM, Part, SequenceClassifier, SpanFinder, TokenClassifier
from .tensor_names import TensorNames

_GLOBAL, _LOCAL = "full_attention", "sliding_attention"
_SAME_NAME = (
    *("vocab_size", "hidden_size", "intermediate_size", "initializer_range"),
    *("attention_dropout", "embedding_dropout", "classifier_dropout"),
    *("norm_bias", "attention_bias", "mlp_bias", "classifier_bias", "decoder_bias"),
    *("classifier_activation", "classifier_pooling"),
    *("local_attention", "global_attn_every_n_layers", "global_rope_theta", "local_rope_theta"),
)


@dataclasses.dataclass(frozen=True)
class ModernBertConfig(EncoderConfig):
    """The fields that BERT lacks have transformers' names. The defaults are ModernBERT-base's.

    Attributes:
        local_attention: the window's width. A token sees half of it on either side.
        layer_types: "full_attention" or "sliding_attention" for each layer. If it is empty, the
            first of every `global_attn_every_n_layers` is full.
    """

    vocab_size: int = 50368
    num_layers: int = 22
    intermediate_size: int = 1152
    max_positions: int = 8192
    type_vocab_size: int = 0
    hidden_dropout: float = 0.0
    attention_dropout: float = 0.0
    layer_norm_eps: float = 1e-5
    classifier_dropout: float | None = 0.0
    embedding_dropout: float = 0.0
    norm_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    classifier_bias: bool = False
    decoder_bias: bool = True
    classifier_activation: str = "gelu"
    classifier_pooling: str = "cls"
    local_attention: int = 128
    global_attn_every_n_layers: int = 3
    global_rope_theta: float = 160_000.0
    local_rope_theta: float = 10_000.0
    layer_types: tuple[str, ...] = ()

    model_type = "modernbert"
    names: ClassVar[Mapping[str, str]] = {
        **{name: name for name in _SAME_NAME},
        "num_layers": "num_hidden_layers",
        "num_heads": "num_attention_heads",
        "max_positions": "max_position_embeddings",
        "hidden_dropout": "mlp_dropout",
        "layer_norm_eps": "norm_eps",
        "activation": "hidden_activation",
    }
    fixed: ClassVar[Mapping[str, object]] = {"rope_scaling": None}
    misplaced_rates: ClassVar[Mapping[str, str]] = {
        "hidden_dropout": "the layers drop after the MLP, not inside it"
    }

    def __post_init__(self) -> None:
        object.__setattr__(self, "layer_types", tuple(self.layer_types))  # JSON makes a list
        if self.classifier_pooling not in ("cls", "mean"):
            raise InputError(f"classifier_pooling is {self.classifier_pooling!r}, not cls or mean")
        if self.layer_types and (
            len(self.layer_types) != self.num_layers
            or any(kind not in (_GLOBAL, _LOCAL) for kind in self.layer_types)
        ):
            raise InputError(f"layer_types must be {_GLOBAL} or {_LOCAL} for each of the layers")
        if self.hidden_size % (2 * self.num_heads):
            raise InputError(
                f"RoPE turns pairs, so a width of {self.hidden_size} "
                f"must be a multiple of twice the {self.num_heads} heads"
            )

    @classmethod
    def from_transformers(cls, fields: Mapping[str, Any]) -> Self:
        fields = dict(fields)
        # transformers 5 has newer names for the window and for RoPE, and those win.
        if isinstance(side := fields.get("sliding_window"), int):
            fields["local_attention"] = 2 * side
        for kind, rope in (fields.get("rope_parameters") or {}).items():
            plain = isinstance(rope, dict) and all(
                key == "rope_theta" or value in ("default", None) for key, value in rope.items()
            )
            if kind not in (_GLOBAL, _LOCAL) or not plain:
                raise InputError(
                    f"config.json has rope_parameters with {kind}: {rope!r}; "
                    "only the default rope_type, for each kind of layer, is supported"
                )
            if "rope_theta" in rope:
                key = "global_rope_theta" if kind == _GLOBAL else "local_rope_theta"
                fields[key] = rope["rope_theta"]
        if fields.get("local_rope_theta", 0) is None:
            fields["local_rope_theta"] = fields.get("global_rope_theta", cls.global_rope_theta)
        config = super().from_transformers(fields)
        if fields.get("head_dim") not in (None, config.hidden_size // config.num_heads):
            raise InputError("config.json has a head_dim that is not the width over the heads")
        return dataclasses.replace(config, layer_types=fields.get("layer_types") or ())

    def to_transformers(self) -> dict[str, Any]:
        fields = super().to_transformers()
        del fields["rope_scaling"]  # transformers 5 would take it for its rope_parameters
        return fields | ({"layer_types": list(self.layer_types)} if self.layer_types else {})

    def count_parameters(self) -> int:
        width, inner = self.hidden_size, self.intermediate_size
        layer = 4 * width * width + 3 * width * inner + 2 * width
        return (self.vocab_size + 2) * width + self.num_layers * layer + width * width

    def block(self) -> BlockSpec:
        every = self.global_attn_every_n_layers
        is_global = [kind == _GLOBAL for kind in self.layer_types]
        is_global = is_global or [layer % every == 0 for layer in range(self.num_layers)]
        side = self.local_attention // 2
        return BlockSpec(
            self.num_heads,
            norm_first=True,
            epsilon=self.layer_norm_eps,
            activation=activation_name(self.activation),
            gated=True,
            rope_theta=[
                self.global_rope_theta if own else self.local_rope_theta for own in is_global
            ],
            window=[None if own else (side, side) for own in is_global],
            dropout_rate=self.hidden_dropout,
            attention_dropout_rate=self.attention_dropout,
            attention_output_dropout_rate=self.attention_dropout,
        )


class _Embeddings(Part):
    config: ModernBertConfig

    @nn.compact
    def __call__(self, batch: Batch, key: jax.Array | None) -> jax.Array:
        config = self.config
        inputs.check_batch(batch, config.max_positions)
        x = inputs.look_up(self.table("word", config.vocab_size), batch["token_ids"])
        return self.embedded(x, key, config.embedding_dropout, config.norm_bias)


class _LayerWeights(Part):
    config: ModernBertConfig

    @nn.compact
    def __call__(self, is_first: bool) -> BlockWeights:
        """The first layer has no norm before its attention, since the embeddings end in one."""
        config = self.config
        width, inner = config.hidden_size, config.intermediate_size
        # What is added to the residual stream starts small, so that the stream does not grow.
        small = 1 / math.sqrt(2 * config.num_layers)
        return BlockWeights(
            None if is_first else self.norm_weights("attention_norm", config.norm_bias),
            self.linear("qkv", width, 3 * width, config.attention_bias),
            self.linear("attention_output", width, width, config.attention_bias, small),
            self.norm_weights("mlp_norm", config.norm_bias),
            self.linear("intermediate", width, 2 * inner, config.mlp_bias),
            self.linear("output", inner, width, config.mlp_bias, small),
        )


class ModernBert(Encoder):
    config: ModernBertConfig

    @nn.compact
    def __call__(
        self, batch: Batch, *, train: bool = False, keep: jax.Array | None = None
    ) -> jax.Array:
        config, layers = self.config, range(self.config.num_layers)
        embedding_key, keys = self.dropout_keys(train)
        return run_stack(
            config.block(),
            [_LayerWeights(config, self.policy, name=f"layer_{i}")(i == 0) for i in layers],
            _Embeddings(config, self.policy, name="embeddings")(batch, embedding_key),
            Tokens(inputs.segment_ids(batch), batch.get("positions"), keep),
            final_norm=self.norm_weights("final_norm", config.norm_bias),
            dropout_keys=keys,
            remat=config.remat,
            precision=self.policy,
        )


_TRANSFORM = {"transform": "head.dense", "transform_norm": "head.norm"}


def _transform(model: Part, config: ModernBertConfig, x: jax.Array) -> jax.Array:
    """The layer that all heads begin with."""
    x = model.dense("transform", config.hidden_size, config.classifier_bias)(x)
    x = model.activate(x, config.classifier_activation)
    return model.norm("transform_norm", x, config.norm_bias)


class ModernBertForMaskedLM(MaskedLM):
    config: ModernBertConfig
    encoder_class = ModernBert
    decoder = "decoder"
    tensors = _TRANSFORM | {"decoder_bias": "decoder.bias"}

    def transform(self, x: jax.Array) -> jax.Array:
        return _transform(self, self.config, x)

    def has_decoder_bias(self) -> bool:
        return self.config.decoder_bias


class ModernBertForClassification(SequenceClassifier):
    config: ModernBertConfig
    encoder_class = ModernBert
    tensors = _TRANSFORM | {"classifier": "classifier"}

    def pool(self, batch: Batch, train: bool) -> jax.Array:
        if self.config.classifier_pooling == "cls":
            return super().pool(batch, train)
        return inputs.mean_per_example(self.encoder()(batch, train=train), batch).astype(self.dtype)

    def features(self, x: jax.Array, train: bool) -> jax.Array:
        return self.dropped(_transform(self, self.config, x), train)


class ModernBertForTagging(TokenClassifier):
    config: ModernBertConfig
    encoder_class = ModernBert
    tensors = _TRANSFORM | {"classifier": "classifier"}

    def features(self, x: jax.Array, train: bool) -> jax.Array:
        return self.dropped(_transform(self, self.config, x), train)


class ModernBertForAnswers(SpanFinder):
    config: ModernBertConfig
    encoder_class = ModernBert
    tensors = ModernBertForTagging.tensors

    def features(self, x: jax.Array, train: bool) -> jax.Array:
        return self.dropped(_transform(self, self.config, x), train)


MODERNBERT = Family(
    architecture="ModernBert",
    config=ModernBertConfig,
    encoder=ModernBert,
    heads=(
        ModernBertForMaskedLM,
        ModernBertForClassification,
        ModernBertForTagging,
        ModernBertForAnswers,
    ),
    tensors=TensorNames(
        prefix="model",
        encoder={
            "embeddings/word": "embeddings.tok_embeddings",
            "embeddings/norm": "embeddings.norm",
            "final_norm": "final_norm",
        },
        layers="layers",
        layer={
            "attention_norm": ("attn_norm",),
            "qkv": ("attn.Wqkv",),
            "attention_output": ("attn.Wo",),
            "mlp_norm": ("mlp_norm",),
            "intermediate": ("mlp.Wi",),
            "output": ("mlp.Wo",),
        },
    ),
    tokenizer_class="PreTrainedTokenizerFast",
    token_fields={
        "pad_token_id": "pad_id",
        "cls_token_id": "cls_id",
        "bos_token_id": "cls_id",
        "sep_token_id": "sep_id",
        "eos_token_id": "sep_id",
    },
)
