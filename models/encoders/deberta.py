"""DeBERTa-v2 and v3: BERT's layers, where each pair's score also depends on its distance.

With `p` the embedding of the distance from a query's token to a key's,

    score = query . key + query . Key(p) + Query(p) . key

The last two terms, "c2p" and "p2c", go to the attention kernel as its bias. They are made from
each layer's own queries and keys, so the layer is written here from the fused operations.
"""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

import fp16gemm
from fp16gemm import Policy
from fp16gemm.functional import BlockWeights, Linear, dropout

from ..errors import InputError
from . import bert, inputs
from .config import EncoderConfig, activation_name
from .distances import by_column, offsets
from .family import Family
from .inputs import Batch
from .modules import Encoder, MaskedLM, Part, SequenceClassifier, TokenClassifier

_TERMS = ("c2p", "p2c")
_SAME_NAME = (
    *("relative_attention", "max_relative_positions", "position_buckets", "position_biased_input"),
    *("pos_att_type", "share_att_key", "norm_rel_ebd", "conv_kernel_size", "conv_act"),
    *("pooler_dropout", "pooler_hidden_act"),
)
_NEWER_HEAD = {  # of a masked LM with `legacy` off
    "lm_predictions.lm_head.bias": "cls.predictions.bias",
    "lm_predictions.lm_head.": "cls.predictions.transform.",
}


@dataclasses.dataclass(frozen=True)
class DebertaConfig(EncoderConfig):
    """The fields that BERT lacks have transformers' names and defaults.

    Attributes:
        relative_attention: whether distances have embeddings.
        max_relative_positions: the distance past which all are alike; -1 for `max_positions`.
        position_buckets: how many embeddings each direction has; -1 for one for each distance.
        position_biased_input: whether positions are added to the words too, as in BERT.
        pos_att_type: the score's further terms, between bars.
        share_att_key: whether the distances go through the tokens' own projections.
        norm_rel_ebd: "layer_norm" to normalise the distances' embeddings.
        conv_kernel_size: the width of a convolution beside the first layer, which v2 has.
    """

    vocab_size: int = 128100
    hidden_size: int = 1536
    num_layers: int = 24
    num_heads: int = 24
    intermediate_size: int = 6144
    type_vocab_size: int = 0
    layer_norm_eps: float = 1e-7
    relative_attention: bool = False
    max_relative_positions: int = -1
    position_buckets: int = -1
    position_biased_input: bool = True
    pos_att_type: str = ""
    share_att_key: bool = False
    norm_rel_ebd: str = "none"
    conv_kernel_size: int = 0
    conv_act: str = "tanh"
    pooler_dropout: float = 0.0
    pooler_hidden_act: str = "gelu"

    model_type = "deberta-v2"
    names: ClassVar[Mapping[str, str]] = {
        **bert.BertConfig.names,
        **{name: name for name in _SAME_NAME},
        "classifier_dropout": "cls_dropout",
    }
    fixed: ClassVar[Mapping[str, object]] = {"conv_groups": 1}

    def __post_init__(self) -> None:
        if self.conv_kernel_size and self.conv_kernel_size % 2 == 0:
            raise InputError(f"conv_kernel_size is {self.conv_kernel_size}; it must be odd, or 0")
        if self.position_buckets > 0 and not 1 <= self.span // 2 < self.farthest - 1:
            raise InputError(
                f"position_buckets is {self.position_buckets}; it must be at least 2, and less "
                f"than twice the {self.farthest} of max_relative_positions"
            )

    @classmethod
    def from_scratch(cls, **shape: Any) -> Self:
        """With v3's options."""
        return cls(
            **shape,
            relative_attention=True,
            position_buckets=shape.get("max_positions", cls.max_positions) // 2,
            position_biased_input=False,
            pos_att_type="p2c|c2p",
            share_att_key=True,
            norm_rel_ebd="layer_norm",
        )

    @classmethod
    def from_transformers(cls, fields: Mapping[str, Any]) -> Self:
        terms = fields.get("pos_att_type") or ""
        terms = "|".join(map(str, terms)) if isinstance(terms, list) else terms
        config = super().from_transformers({**fields, "pos_att_type": terms})
        width = config.hidden_size
        sizes = {"embedding_size": width, "pooler_hidden_size": width}
        for key, size in (sizes | {"attention_head_size": width // config.num_heads}).items():
            if fields.get(key, size) != size:
                raise InputError(f"config.json has {key}={fields[key]!r}; only {size} works")
        if set(_between_bars(terms)) - {*_TERMS, "none"}:
            raise InputError(f"config.json has pos_att_type={terms!r}; only c2p and p2c work")
        return config

    def to_transformers(self) -> dict[str, Any]:
        terms = _between_bars(self.pos_att_type) or None
        return super().to_transformers() | {"pos_att_type": terms, "legacy": True}

    def usual_name(self, tensor: str) -> str:
        if not json.loads(self.other_fields).get("legacy", True):
            for newer, usual in _NEWER_HEAD.items():
                tensor = tensor.replace(newer, usual)
        return tensor

    @property
    def terms(self) -> list[str]:
        return [term for term in _TERMS if term in _between_bars(self.pos_att_type)]

    @property
    def farthest(self) -> int:
        own = self.max_relative_positions
        return own if own > 0 else self.max_positions

    @property
    def span(self) -> int:
        """Half the rows of the distances' table."""
        return self.position_buckets if self.position_buckets > 0 else self.farthest

    def rows_of(self, distances: np.ndarray) -> np.ndarray:
        """Each distance's row in that table. Past half the buckets, they grow by its logarithm."""
        if self.position_buckets > 0:
            exact = self.span // 2
            ratios = np.maximum(np.abs(distances), exact) / exact
            share = np.log(ratios) / np.log((self.farthest - 1) / exact)
            far = np.ceil(share * (exact - 1)).astype(int) + exact
            distances = np.where(np.abs(distances) <= exact, distances, np.sign(distances) * far)
        return np.clip(distances + self.span, 0, 2 * self.span - 1)


def _between_bars(text: str) -> list[str]:
    return [part.strip() for part in text.lower().split("|") if part.strip()]


class _Embeddings(bert.Embeddings):
    config: DebertaConfig

    def positions(self, batch: Batch) -> jax.Array:
        if self.config.position_biased_input:
            return super().positions(batch)
        return jnp.zeros((1, 1, 1), jnp.float32)


class _Weights(NamedTuple):
    block: BlockWeights
    distances: dict[str, Linear]  # for each term, what projects the distances' embeddings


class _LayerWeights(bert.LayerWeights):
    config: DebertaConfig

    @nn.compact
    def __call__(self) -> _Weights:  # type: ignore[override]
        block, config, width = super().__call__(), self.config, self.config.hidden_size
        terms = config.terms if config.relative_attention else []
        if not config.share_att_key:
            return _Weights(block, {term: self.linear(term, width, width) for term in terms})
        columns = {"p2c": slice(width), "c2p": slice(width, 2 * width)}  # the query's, the key's
        return _Weights(
            block, {x: jax.tree.map(lambda w, x=x: w[..., columns[x]], block.qkv) for x in terms}
        )


def _distance_bias(
    config: DebertaConfig,
    policy: Policy,
    projections: Mapping[str, Linear],
    table: jax.Array,
    query: jax.Array,
    key: jax.Array,
    scale: float,
) -> jax.Array:
    """The scaled terms' sum, (rows, heads, length, length). `query` and `key` have their heads."""
    _, length, heads, _ = query.shape
    squares = []
    for term, projection in projections.items():
        # A distance is the query's position less the key's. p2c has a row for each key.
        tokens, sign = (query, -1) if term == "c2p" else (key, 1)
        embeddings = table[config.rows_of(sign * offsets(length))].astype(query.dtype)
        projected = fp16gemm.dense(embeddings, *projection, precision=policy)
        projected = (projected * scale).reshape(2 * length, heads, -1)
        square = by_column(fp16gemm.einsum("bthd,ohd->bhto", tokens, projected, precision=policy))
        squares.append(square if term == "c2p" else square.mT)
    return functools.reduce(jnp.add, squares)


def _layer(
    config: DebertaConfig,
    policy: Policy,
    weights: _Weights,
    x: jax.Array,
    residual: jax.Array,
    table: jax.Array | None,
    segment_ids: jax.Array | None,
    keys: jax.Array | None,
) -> tuple[jax.Array, jax.Array]:
    """`x` and `residual` are one value under two names, in and out. `keys` are 4, for dropout."""
    block, (rows, length, width) = weights.block, x.shape
    attention_key, output_key, mlp_key, table_key = (None,) * 4 if keys is None else keys
    rate = 0.0 if keys is None else config.hidden_dropout

    def join(
        y: jax.Array, bias: Any, residual: jax.Array, norm: Any, key: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        options: dict[str, Any] = {"epsilon": config.layer_norm_eps, "dropout_rate": rate}
        return fp16gemm.add_norm(y, residual, *norm, input_bias=bias, dropout_rng=key, **options)

    with jax.named_scope("attention"):
        qkv = fp16gemm.dense(x, *block.qkv, precision=policy)
        query, key, value = jnp.unstack(qkv.reshape(rows, length, 3, config.num_heads, -1), axis=2)
        scale, bias = (query.shape[-1] * (1 + len(config.terms))) ** -0.5, None
        if table is not None and weights.distances:
            table = dropout(table, rate, table_key)
            bias = _distance_bias(config, policy, weights.distances, table, query, key, scale)
        attended = fp16gemm.dot_product_attention(
            *(query, key, value, bias),
            scale=scale,
            segment_ids=segment_ids,
            dropout_rate=0.0 if keys is None else config.attention_dropout,
            dropout_rng=attention_key,
            precision=policy,
        )
        kernel, bias = block.attention_output
        y = fp16gemm.dense(attended.reshape(rows, length, width), kernel, precision=policy)
    x, residual = join(y, bias, residual, block.attention_norm, output_key)

    with jax.named_scope("feed_forward"):
        (kernel, bias), activation = block.mlp_down, activation_name(config.activation)
        y = fp16gemm.mlp(x, *block.mlp_up, kernel, activation=activation, precision=policy)
    return join(y, bias, residual, block.mlp_norm, mlp_key)


@functools.cache
def _jitted_layer(remat: bool) -> Any:
    """Under jit, JAX traces and differentiates one layer for all."""
    layer = jax.checkpoint(_layer, static_argnums=(0, 1)) if remat else _layer
    return jax.jit(layer, static_argnums=(0, 1))


class _Convolution(Part):
    config: DebertaConfig

    @nn.compact
    def __call__(self, x: jax.Array, segment_ids: jax.Array | None) -> jax.Array:
        """Each token sees its neighbours in its own example, and zeros past that one's ends."""
        size, (_, length, width) = self.config.conv_kernel_size, x.shape
        kernel = self.param("kernel", self.normal(), (size, width, width), jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, (width,), jnp.float32)
        segments = jnp.ones(x.shape[:2], jnp.int32) if segment_ids is None else segment_ids
        margin = (0, 0), (size // 2, size // 2)
        wide, wide_segments = jnp.pad(x, (*margin, (0, 0))), jnp.pad(segments, margin)
        windows = [
            jnp.where((wide_segments[:, own] == segments)[..., None], wide[:, own], 0)
            for own in (slice(start, start + length) for start in range(size))
        ]
        kernel = kernel.reshape(size * width, width)
        return fp16gemm.dense(jnp.concatenate(windows, -1), kernel, bias, precision=self.policy)


class Deberta(Encoder):
    config: DebertaConfig

    @nn.compact
    def __call__(
        self, batch: Batch, *, train: bool = False, keep: jax.Array | None = None
    ) -> jax.Array:
        config, policy, segment_ids = self.config, self.policy, inputs.segment_ids(batch)
        keys: Any = [(None,) * 2] + [None] * config.num_layers
        if train:
            keys = jax.random.split(self.make_rng("dropout"), (config.num_layers + 1, 4))
        embedded = _Embeddings(config, policy, name="embeddings")(batch, keys[0][0])
        table, layer = self._distance_table(), _jitted_layer(config.remat)
        x = residual = embedded
        for i in range(config.num_layers):
            weights = _LayerWeights(config, policy, name=f"layer_{i}")()
            with jax.named_scope(f"layer_{i}"):
                x, residual = layer(
                    config, policy, weights, x, residual, table, segment_ids, keys[i + 1]
                )
            if i == 0 and config.conv_kernel_size:
                local = _Convolution(config, policy, name="convolution")(embedded, segment_ids)
                local = self.activate(
                    self.drop(local, keys[0][1], config.hidden_dropout), config.conv_act
                )
                x = residual = self.norm("convolution_norm", x + local)
        return x if keep is None else jnp.take_along_axis(x, keep[..., None], axis=1, mode="clip")

    def _distance_table(self) -> jax.Array | None:
        config = self.config
        table = None
        if config.relative_attention:
            table = jnp.asarray(self.table("distance", 2 * config.span))
            table = table.astype(jnp.promote_types(self.dtype, jnp.float32))
            if "layer_norm" in _between_bars(config.norm_rel_ebd):
                table = self.norm("distance_norm", table)
        return table


class DebertaForMaskedLM(MaskedLM):
    encoder_class = Deberta
    decoder, tensors = bert.BertForMaskedLM.decoder, bert.BertForMaskedLM.tensors


class DebertaForClassification(SequenceClassifier):
    config: DebertaConfig
    encoder_class = Deberta
    tensors: ClassVar[Mapping[str, str]] = {"pooler": "pooler.dense", "classifier": "classifier"}

    def features(self, x: jax.Array, train: bool) -> jax.Array:
        config = self.config
        x = self.dense("pooler", config.hidden_size)(self.dropped(x, train, config.pooler_dropout))
        return self.dropped(self.activate(x, config.pooler_hidden_act), train)


class DebertaForTagging(TokenClassifier):
    encoder_class = Deberta

    def features(self, x: jax.Array, train: bool) -> jax.Array:
        return self.dropped(x, train, self.config.hidden_dropout)


DEBERTA = Family(
    architecture="DebertaV2",
    config=DebertaConfig,
    encoder=Deberta,
    heads=(DebertaForMaskedLM, DebertaForClassification, DebertaForTagging),
    tensors=dataclasses.replace(
        bert.TENSORS,
        prefix="deberta",
        encoder={
            **bert.TENSORS.encoder,
            "distance": "encoder.rel_embeddings",
            "distance_norm": "encoder.LayerNorm",
            "convolution": "encoder.conv.conv",
            "convolution_norm": "encoder.conv.LayerNorm",
        },
        layer={
            **bert.TENSORS.layer,
            "qkv": tuple(f"attention.self.{name}_proj" for name in ("query", "key", "value")),
            "c2p": ("attention.self.pos_key_proj",),
            "p2c": ("attention.self.pos_query_proj",),
        },
        has_pooler=False,
    ),
    tokenizer_class="DebertaV2Tokenizer",
)
