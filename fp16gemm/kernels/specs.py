"""What a kernel is asked to do. Every kernel reads these, and so do the references.

Each `...Call` holds all that decides who can run an operation. A kernel must name every field of
it that is not at its default, so a new option is safe to add: give it the default that changes
nothing.
"""

import dataclasses
import functools
import math
from typing import Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from ..numerics.dropout import DropoutSeeds
from ..numerics.shapes import Gemm
from ..precision import Mode, Policy

# `(query, key, value)`, each (batch, length, heads, dim), or one packed `(qkv,)` of shape
# (batch, length, (heads + 2 · key_heads) · dim).
AttentionInputs: TypeAlias = tuple[jax.Array, ...]
NormKind: TypeAlias = Literal["layer", "rms"]
Activation: TypeAlias = Literal["gelu", "gelu_tanh", "relu", "maximum", "silu"]


class Masks(NamedTuple):
    """What steers attention. Only `bias` has a gradient. T counts queries, and S keys."""

    mask: jax.Array | None = None  # Bools that broadcast to (batch, heads, T, S).
    query_ids: jax.Array | None = None  # (batch, T). A query sees the keys that have its id.
    key_ids: jax.Array | None = None  # (batch, S)
    dropout: DropoutSeeds | None = None  # For weights of shape (batch or 1, heads or 1, T, S).
    bias: jax.Array | None = None  # Added to the scores. It broadcasts like `mask`.
    # (batch or 1, heads or 1, T), in fp32. Added to a whole row, it only rounds the scores.
    row_bias: jax.Array | None = None

    @property
    def has_bias(self) -> bool:
        return self.bias is not None or self.row_bias is not None


class Statistics(NamedTuple):
    """What a backward pass needs of each softmax, as (batch, heads, T).

    A weight is `exp(score - 2 · peak) / 2 ** log_total`. The peak is half the row's largest score,
    and is kept apart only with a bias: beside -1e9, fp32 would keep nothing of `log_total`.
    """

    log_total: jax.Array
    peak: jax.Array | None = None


class AttentionShape(NamedTuple):
    batch: int
    queries: int
    keys: int
    dim: int
    value_dim: int
    dtype: np.dtype


@dataclasses.dataclass(frozen=True)
class AttentionSpec:
    """The static arguments of one attention call.

    Attributes:
        forward: the mode of the two forward products. Backward passes redo the scores in it.
        backward: the mode of the four gradient products.
        heads: the queries' heads.
        key_heads: the keys' and values' heads, each shared by a group of query heads.
        scale: the factor on the scores.
        window: query i sees keys i - left to i + right, where None is no limit. A causal mask is
            `(None, 0)`.
        dropout_rate: the share of weights to drop.
        rows_may_be_empty: whether some query may see no key. It then gets the values' mean.
        soft_cap: scaled scores become `soft_cap · tanh(score / soft_cap)`, before any bias.
        bias_is_learned: whether a backward pass must give the bias its gradient.
    """

    forward: Mode
    backward: Mode
    heads: int
    key_heads: int
    scale: float
    window: tuple[int | None, int | None] = (None, None)
    dropout_rate: float = 0.0
    rows_may_be_empty: bool = False
    soft_cap: float | None = None
    bias_is_learned: bool = False

    @property
    def early_scale(self) -> float:
        """The part of the scale to apply before the product, lest an fp16 accumulator overflow.

        It is a power of two, so it rounds nothing.
        """
        if self.forward != Mode.TRUE_FP16 or not 0 < abs(self.scale) < 1:
            return 1.0
        return 2.0 ** math.floor(math.log2(abs(self.scale)))

    @property
    def score_unit(self) -> float:
        """The score that a product of 1 stands for or, with a cap, a tanh of 1."""
        return self.soft_cap or self.scale / self.early_scale

    @property
    def cap_scale(self) -> float:
        """The cap's tanh of a product is `1 - 2 / (1 + 2 ** (cap_scale · product))`."""
        return 2 * self.scale / self.early_scale / self.score_unit / math.log(2)

    def shape(self, inputs: AttentionInputs) -> AttentionShape:
        """The sizes of arrays, or of their types."""
        (batch, queries), keys = inputs[0].shape[:2], inputs[-1].shape[1]
        dim, value_dim = inputs[0].shape[-1], inputs[-1].shape[-1]
        if len(inputs) == 1:
            dim = value_dim = dim // (self.heads + 2 * self.key_heads)
        return AttentionShape(batch, queries, keys, dim, value_dim, jnp.result_type(*inputs))

    def unpack(self, inputs: AttentionInputs) -> tuple[jax.Array, ...]:
        """The query, key and value, each (batch, length, its heads, dim)."""
        if len(inputs) == 3:
            return inputs
        (batch, length, _, dim, *_), counts = (
            self.shape(inputs),
            (self.heads, *[self.key_heads] * 2),
        )
        parts = jnp.split(inputs[0], [counts[0] * dim, (counts[0] + counts[1]) * dim], axis=-1)
        return tuple(x.reshape(batch, length, n, dim) for x, n in zip(parts, counts, strict=True))

    def allowed(self, masks: Masks, queries: int, keys: int) -> jax.Array | None:
        """Where a query may see a key, broadcasting to (batch, heads, T, S). None is everywhere."""
        conditions = [] if masks.mask is None else [masks.mask]
        if masks.query_ids is not None and masks.key_ids is not None:
            conditions.append(masks.query_ids[:, None, :, None] == masks.key_ids[:, None, None, :])
        left, right = self.window
        if left is not None:
            conditions.append(~jnp.tri(queries, keys, -left - 1, dtype=bool)[None, None])
        if right is not None:
            conditions.append(jnp.tri(queries, keys, right, dtype=bool)[None, None])
        return functools.reduce(jnp.logical_and, conditions) if conditions else None


@dataclasses.dataclass(frozen=True)
class AttentionCall:
    spec: AttentionSpec
    shape: AttentionShape
    masks: Masks


# What every attention kernel must read.
ATTENTION_SIZES = ("heads", "key_heads", "scale", "batch", "queries", "keys", "dim", "value_dim")


@dataclasses.dataclass(frozen=True)
class ProductCall:
    mode: Mode
    gemm: Gemm | None = None  # None where only XLA knows a shard's sizes.

    @property
    def modes(self) -> tuple[Mode, ...]:
        return (self.mode,)

    @property
    def flops(self) -> int:
        return self.gemm.flops if self.gemm else 0


@dataclasses.dataclass(frozen=True)
class LinearCall:
    """A dense layer or an MLP. `kernels` holds each weight's (inputs, outputs)."""

    policy: Policy
    dtype: np.dtype
    rows: int
    kernels: tuple[tuple[int, ...], ...]
    activation: Activation | None = None
    gated: bool = False

    @property
    def modes(self) -> tuple[Mode, ...]:
        return self.policy.modes

    @property
    def flops(self) -> int:
        """Of the forward pass."""
        return 2 * self.rows * sum(map(math.prod, self.kernels))


@dataclasses.dataclass(frozen=True)
class NormSpec:
    """The static arguments of `norm(dropout(x + input_bias) + residual)`.

    Attributes:
        kind: "layer" subtracts each row's mean, and "rms" does not.
        epsilon: added to the variance.
        dropout_rate: the share of `x` to drop.
        dtype: of the normalised result.
        returns_sum: whether the norm's argument is a result too, as in a pre-norm block.
    """

    kind: NormKind
    epsilon: float
    dropout_rate: float
    dtype: np.dtype
    returns_sum: bool = False


class NormInputs(NamedTuple):
    x: jax.Array  # (rows, width)
    residual: jax.Array | None = None  # (rows, width)
    input_bias: jax.Array | None = None  # (width,), like the next two.
    scale: jax.Array | None = None
    bias: jax.Array | None = None

    @property
    def sum_dtype(self) -> np.dtype:
        # Not fp32 for fp16 and bf16 together: the residual stream keeps its type.
        terms = (x.dtype for x in (self.residual, self.x) if x is not None)
        return max(terms, key=lambda dtype: dtype.itemsize)


@dataclasses.dataclass(frozen=True)
class NormCall:
    spec: NormSpec
    inputs: NormInputs


@dataclasses.dataclass(frozen=True)
class ActivationCall:
    activation: Activation
    dtype: np.dtype
    rows: int
    width: int


@dataclasses.dataclass(frozen=True)
class RopeSpec:
    """The static arguments of RoPE and of the RMSNorm before it.

    Attributes:
        dim: the size of a head.
        epsilon: what the norm adds to the mean square.
        query_heads: how many heads come first and take the first scale. None is all.
        turned_heads: how many come first and are normalised and turned. None is all.
        interleaved: whether a pair is two neighbouring features, or one from each half.
    """

    dim: int
    epsilon: float = 1e-6
    query_heads: int | None = None
    turned_heads: int | None = None
    interleaved: bool = False


class Angles(NamedTuple):
    cosines: jax.Array  # (batch or 1, length, 2 or 1 for a pair's features, the pairs that turn)
    sines: jax.Array


@dataclasses.dataclass(frozen=True)
class RopeCall:
    spec: RopeSpec
    dtype: np.dtype
    rotated: int  # How many of a head's features turn.
    has_norm: bool = False


@dataclasses.dataclass(frozen=True)
class LossSpec:
    """The static arguments of a softmax over the logits `product + bias`.

    Attributes:
        soft_cap: makes each logit `soft_cap * tanh(logit / soft_cap)`.
        sums_logits: whether `LossTerms.total` is wanted.
    """

    soft_cap: float | None = None
    sums_logits: bool = False


class LossInputs(NamedTuple):
    """The columns are cut into equal segments, so that devices can each take some."""

    product: jax.Array  # (rows, segments · width)
    bias: jax.Array | None = None  # (segments · width,), in at least fp32.


class Targets(NamedTuple):
    labels: jax.Array  # (rows, segments): the label's column in each segment, if it is there.
    classes: jax.Array  # (segments,): how many of each one's columns are not padding.


class LossTerms(NamedTuple):
    """What a loss needs of each segment's logits, each as (rows, segments) in at least fp32."""

    largest: jax.Array  # Never -inf. It only keeps `weight` in range, so it has no gradient.
    weight: jax.Array  # The sum of exp(logit - largest).
    picked: jax.Array  # The label's logit, or 0 if the label is elsewhere.
    total: jax.Array | None = None  # The sum of the logits.


@dataclasses.dataclass(frozen=True)
class LossCall:
    spec: LossSpec
    dtype: np.dtype  # Of the product.
