"""Attention on checked arguments: the plain path, and the choice of a fused one."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ..backends import dropout
from ..backends.card import default_card
from ..backends.choice import kernels_allowed
from ..backends.specs import AttentionSpec, Masks
from ..core.dot import Arithmetic
from ..core.einsum import einsum
from ..precision import Mode

MASKED_SCORE = -1e30


@dataclasses.dataclass(frozen=True)
class Attention:
    """A `FusedOp` whose inputs are `(query, key, value)` or a packed `(qkv,)`."""

    arithmetic: Arithmetic
    heads: int
    scale: float
    causal: bool = False
    dropout_rate: float = 0.0
    rows_may_be_empty: bool = False
    backend: str = "plain"

    @property
    def early_scale(self) -> float:
        """The part of the scale to apply before the product, lest an fp16 accumulator overflow.

        It is a power of two, so it rounds nothing.
        """
        if self.arithmetic.policy.forward != Mode.TRUE_FP16 or not 0 < abs(self.scale) < 1:
            return 1.0
        return 2.0 ** math.floor(math.log2(abs(self.scale)))

    def unpack(self, inputs: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        if len(inputs) == 3:
            return inputs
        shape = (*inputs[0].shape[:2], self.heads, inputs[0].shape[2] // (3 * self.heads))
        return tuple(x.reshape(shape) for x in jnp.split(inputs[0], 3, axis=-1))

    def per_query_head(self, x: jax.Array) -> jax.Array:
        return x if x.shape[2] == self.heads else jnp.repeat(x, self.heads // x.shape[2], axis=2)

    def weights(
        self, query: jax.Array, key: jax.Array, masks: Masks, bias: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """The softmax, (batch, heads, T, S), and log2 of its denominator."""
        dtype = jnp.float64 if jnp.float64 in (query.dtype, key.dtype) else jnp.float32
        scores = einsum(
            "bthd,bshd->bhts",
            query * self.early_scale,
            self.per_query_head(key),
            precision=self.arithmetic,
            preferred_element_type=dtype,
        ) * (self.scale / self.early_scale)
        if bias is not None:
            # A bias of finfo.min is a mask, and must rank no lower than ours.
            scores = jnp.maximum(scores + bias.astype(dtype), MASKED_SCORE)
        conditions = [masks.allowed]
        if masks.query_ids is not None and masks.key_ids is not None:
            conditions.append(masks.query_ids[:, None, :, None] == masks.key_ids[:, None, None, :])
        if self.causal:
            conditions.append(jnp.tri(query.shape[1], key.shape[1], dtype=bool)[None, None])
        for allowed in conditions:
            if allowed is not None:
                scores = jnp.where(allowed, scores, MASKED_SCORE)
        top = lax.stop_gradient(scores).max(axis=-1, keepdims=True, initial=MASKED_SCORE)
        exponentials = jnp.exp(scores - top)
        total = exponentials.sum(axis=-1, keepdims=True)
        return exponentials / total, (top + jnp.log(total))[..., 0] / math.log(2)

    def mix(self, weights: jax.Array, value: jax.Array, masks: Masks) -> jax.Array:
        weights = dropout.apply(weights, masks.dropout, self.dropout_rate)
        if self.arithmetic.policy.forward == Mode.AUTO:
            weights = weights.astype(value.dtype)
        return einsum(
            "bhts,bshd->bthd",
            weights,
            self.per_query_head(value),
            precision=self.arithmetic,
            preferred_element_type=value.dtype,
        )

    def plain(self, inputs: tuple[jax.Array, ...], masks: Masks) -> tuple[jax.Array, Any]:
        query, key, value = self.unpack(inputs)
        weights, log_total = self.weights(query, key, masks)
        out = self.mix(weights, value, masks).astype(jnp.result_type(*inputs))
        return out, (out, log_total) if self.backend == "hopper" else ()

    def on_best_backend(self, inputs: tuple[jax.Array, ...], masks: Masks) -> Attention:
        query, key, value = jax.eval_shape(self.unpack, inputs)
        forward, backward, _ = self.arithmetic.policy.modes
        request, card, dim = self.arithmetic.request, default_card(), query.shape[-1]
        # The kernels take operands that are already in the mode's dtype.
        dtypes = {query.dtype, key.dtype, value.dtype, forward.dtype, backward.dtype}
        if len(dtypes) > 1 or dim != value.shape[-1] or 0 in (query.size, key.size):
            return self
        if (
            kernels_allowed(request, forward, backward)
            and dim in (32, 64, 128)
            and query.shape[1] > 16  # A decoding step would be nearly all padding.
            and self.scale > 1e-6
            and self.dropout_rate < 1
        ):
            return dataclasses.replace(self, backend="hopper")
        # cuDNN has no fp16 accumulator, and its public entry has no dropout.
        if (
            request.backend is None
            and card.is_nvidia
            and card.capability >= (8, 0)
            and {forward, backward} in ({Mode.FP16_ACC32}, {Mode.BF16})
            and not jax.tree.leaves(masks)
            and dim % 8 == 0
            and dim <= 128
            and query.shape[1] == key.shape[1]
            and query.shape[1] % 64 == 0
        ):
            return dataclasses.replace(self, backend="cudnn")
        return self

    def _spec(self, inputs: tuple[jax.Array, ...]) -> AttentionSpec:
        forward, backward, _ = self.arithmetic.policy.modes
        key_heads = inputs[1].shape[2] if len(inputs) == 3 else self.heads
        options = (None, 0 if self.causal else None), self.dropout_rate, self.rows_may_be_empty
        return AttentionSpec(forward, backward, self.heads, key_heads, self.scale, *options)

    def _cudnn(self, inputs: tuple[jax.Array, ...]) -> jax.Array:
        query, key, value = self.unpack(inputs)
        return jax.nn.dot_product_attention(
            query, key, value, scale=self.scale, is_causal=self.causal, implementation="cudnn"
        )

    def forward(self, inputs: tuple[jax.Array, ...], masks: Masks) -> tuple[jax.Array, Any]:
        if self.backend == "cudnn":
            return self._cudnn(inputs), ()
        from ..backends.hopper import attention

        out, log_total = attention.forward(self._spec(inputs), inputs, masks)
        return out, (out, log_total)

    def backward(
        self, inputs: tuple[jax.Array, ...], masks: Masks, saved: Any, cotangent: jax.Array
    ) -> tuple[jax.Array, ...]:
        if self.backend == "cudnn":
            return jax.vjp(self._cudnn, inputs)[1](cotangent)[0]
        from ..backends.hopper import attention

        out, log_total = saved
        return attention.backward(self._spec(inputs), inputs, masks, out, log_total, cotangent)
