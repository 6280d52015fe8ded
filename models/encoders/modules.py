"""The linen modules that every family's encoder and heads extend.

Weights are fp32, and activations are in the dtype of the policy's forward mode.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import linen as nn

import fp16gemm
from fp16gemm import Mode, Policy
from fp16gemm.functional import Linear, Norm, dropout, widen
from fp16gemm.toolkit import pad_to, round_up

from .config import EncoderConfig, activation_name
from .inputs import Batch, example_starts

_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": functools.partial(nn.gelu, approximate=False),
    "gelu_tanh": nn.gelu,
    "relu": nn.relu,
    "silu": nn.silu,
}


class Part(nn.Module):
    """A module that declares its parameters itself, to pass them to the fused functions."""

    config: EncoderConfig
    policy: Policy

    @property
    def dtype(self) -> jnp.dtype:
        return self.policy.forward.activation_dtype

    def normal(self, scale: float = 1.0) -> nn.initializers.Initializer:
        return nn.initializers.truncated_normal(stddev=scale * self.config.initializer_range)

    def table(self, name: str, rows: int, width: int | None = None) -> jax.Array:
        """An embedding table. It stays fp32, so that repeated tokens' gradients sum in fp32."""
        return self.param(name, self.normal(), (rows, width or self.config.word_size), jnp.float32)

    def linear(
        self, name: str, inputs: int, outputs: int, use_bias: bool = True, scale: float = 1.0
    ) -> Linear:
        """The kernel and bias of a Dense layer. `scale` multiplies a new kernel."""
        scope = self.scope.push(name)  # type: ignore[union-attr]
        kernel = scope.param("kernel", self.normal(scale), (inputs, outputs), jnp.float32)
        if not use_bias:
            return Linear(kernel)
        return Linear(kernel, scope.param("bias", nn.initializers.zeros, (outputs,), jnp.float32))

    def norm_weights(self, name: str, use_bias: bool = True, width: int | None = None) -> Norm:
        """The scale and bias of a LayerNorm."""
        scope, shape = self.scope.push(name), (width or self.config.hidden_size,)  # type: ignore[union-attr]
        scale = scope.param("scale", nn.initializers.ones, shape, jnp.float32)
        if not use_bias:
            return Norm(scale)
        return Norm(scale, scope.param("bias", nn.initializers.zeros, shape, jnp.float32))

    def norm(self, name: str, x: jax.Array, use_bias: bool = True) -> jax.Array:
        weights = self.norm_weights(name, use_bias, x.shape[-1])
        return fp16gemm.add_layer_norm(x, None, *weights, epsilon=self.config.layer_norm_eps)

    def dense(
        self, name: str, features: int, use_bias: bool = True, is_output: bool = False
    ) -> nn.Module:
        policy = self.policy.without(Mode.FP8) if is_output else self.policy
        options: dict[str, Any] = {"dtype": self.dtype, "precision": policy, "name": name}
        return fp16gemm.linen.Dense(features, use_bias, kernel_init=self.normal(), **options)

    def activate(self, x: jax.Array, activation: str) -> jax.Array:
        function = jnp.tanh if activation == "tanh" else _ACTIVATIONS[activation_name(activation)]
        return function(widen(x)).astype(self.dtype)

    def drop(self, x: jax.Array, key: jax.Array | None, rate: float) -> jax.Array:
        rate = 0.0 if key is None else rate
        return dropout(x, rate, key)

    def embedded(self, x: jax.Array, key: jax.Array | None, rate: float, bias: bool) -> jax.Array:
        """The norm and dropout that follow the embedding tables."""
        x = x.astype(jnp.float64) if self.dtype == jnp.float64 else x
        return self.drop(self.norm("norm", x, bias), key, rate).astype(self.dtype)


class Model(Part):
    """A whole model. With `train=True`, it draws dropout from the "dropout" stream."""

    suffix: ClassVar[str]  # ends the name of transformers' class, and tells heads apart
    tensors: ClassVar[Mapping[str, str]] = {}  # a checkpoint's name for each of the head's modules


class Encoder(Model):
    """Token ids to hidden states. Its word table is the parameter `embeddings/word`."""

    suffix = "Model"
    key: ClassVar[str] = "encoder"  # of its parameters in a model with a head

    def __call__(
        self, batch: Batch, *, train: bool = False, keep: jax.Array | None = None
    ) -> jax.Array:
        """Hidden states, (rows, length, width).

        Args:
            batch: see `inputs`.
            train: whether to apply dropout.
            keep: (rows, n), the only positions to return. After the last attention, tokens no
                longer meet, so the others are dropped there.
        """
        raise NotImplementedError

    def dropout_keys(self, train: bool) -> tuple[jax.Array | None, jax.Array | None]:
        """A key for the embeddings, and (layers, 3) keys for the layers."""
        if not train:
            return None, None
        keys = jax.random.split(self.make_rng("dropout"), (self.config.num_layers + 1, 3))
        return keys[0, 0], keys[1:]


class Head(Model):
    """An encoder with layers on top. A family extends a head only where its own differs."""

    encoder_class: ClassVar[type[Encoder]]
    marker: ClassVar[str]  # the module that a checkpoint has only if it has this head

    def encoder(self) -> Encoder:
        return self.encoder_class(self.config, self.policy, name=self.encoder_class.key)


class MaskedLM(Head):
    """A head that predicts tokens, through the encoder's own word table."""

    suffix = "ForMaskedLM"
    marker = "transform"
    decoder: ClassVar[str]  # the module of a checkpoint that repeats the word table and the bias
    fixed_activation: ClassVar[str | None] = None  # in place of the one that the layers use

    def transform(self, x: jax.Array) -> jax.Array:
        """What comes between the encoder and the decoder."""
        x = self.dense("transform", self.config.word_size)(x)
        activation = self.fixed_activation or self.config.activation
        return self.norm("transform_norm", self.activate(x, activation))

    def has_decoder_bias(self) -> bool:
        return True

    @nn.compact
    def __call__(self, batch: Batch, *, train: bool = False, padded: bool = False) -> jax.Array:
        """Logits in at least fp32, at `masked_positions` or, without them, everywhere.

        With `padded`, the vocabulary is rounded up with impossible tokens, which speeds up a loss.
        """
        config, encoder = self.config, self.encoder()
        x = self.transform(encoder(batch, train=train, keep=batch.get("masked_positions")))
        words = encoder.variables["params"]["embeddings"]["word"].astype(self.dtype)
        # Tensor cores need aligned rows, and 30,522 logits are not.
        size = round_up(config.vocab_size, 256)
        words = pad_to(words, (size, config.word_size))
        bias = jnp.zeros(config.vocab_size, jnp.float32)
        if self.has_decoder_bias():
            bias = self.param("decoder_bias", nn.initializers.zeros, bias.shape, jnp.float32)
        bias = pad_to(bias, (size,), -1e30)
        with jax.named_scope("decoder"):
            precision = self.policy.without(Mode.FP8)
            logits = widen(fp16gemm.einsum("bph,vh->bpv", x, words, precision=precision))
        logits += bias[None, None].astype(logits.dtype)
        return logits if padded else logits[..., : config.vocab_size]


class Classifier(Head):
    """A head that ends in `num_labels` logits.

    Attributes:
        problem_type: transformers' name for what the logits mean, if the model says:
            "single_label_classification", "multi_label_classification" or "regression".
    """

    num_labels: int
    problem_type: str | None = None

    marker = "classifier"
    tensors: ClassVar[Mapping[str, str]] = {"classifier": "classifier"}

    def dropped(self, x: jax.Array, train: bool, rate: float | None = None) -> jax.Array:
        rate = self.config.classifier_dropout_rate if rate is None else rate
        return self.drop(x, self.make_rng("dropout") if train else None, rate)

    def logits(self, x: jax.Array) -> jax.Array:
        return widen(self.dense("classifier", self.num_labels, is_output=True)(x))


class SequenceClassifier(Classifier):
    suffix = "ForSequenceClassification"

    def pool(self, batch: Batch, train: bool) -> jax.Array:
        """One vector for each example, (rows, slots, width): by default its first token's."""
        return self.encoder()(batch, train=train, keep=example_starts(batch))

    def features(self, x: jax.Array, train: bool) -> jax.Array:
        """What comes between the pooled vectors, (examples, width), and the last layer."""
        raise NotImplementedError

    @nn.compact
    def __call__(self, batch: Batch, *, train: bool = False) -> jax.Array:
        """Logits in at least fp32, (rows, labels). `example_starts` adds its axis of slots."""
        pooled = self.pool(batch, train)
        logits = self.logits(self.features(jax.lax.collapse(pooled, 0, 2), train))
        return logits.reshape(*pooled.shape[:2], -1) if "example_starts" in batch else logits


class TokenClassifier(Classifier):
    suffix = "ForTokenClassification"

    def features(self, x: jax.Array, train: bool) -> jax.Array:
        """What comes between the encoder and the last layer."""
        return self.dropped(x, train)

    @nn.compact
    def __call__(self, batch: Batch, *, train: bool = False) -> jax.Array:
        """Logits in at least fp32, (rows, length, labels)."""
        return self.logits(self.features(self.encoder()(batch, train=train), train))


class SpanFinder(Classifier):
    """Two logits for each token: that an answer starts there, and that it ends there."""

    suffix = "ForQuestionAnswering"
    tensors: ClassVar[Mapping[str, str]] = {"classifier": "qa_outputs"}

    def features(self, x: jax.Array, train: bool) -> jax.Array:
        """What comes between the encoder and the last layer."""
        return x

    @nn.compact
    def __call__(self, batch: Batch, *, train: bool = False) -> jax.Array:
        """Logits in at least fp32, (rows, length, 2)."""
        return self.logits(self.features(self.encoder()(batch, train=train), train))
