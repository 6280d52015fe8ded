"""Attention on checked arguments: its reference, and how it calls its kernels."""

from __future__ import annotations

import dataclasses
import math
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from ..core.axes import Axes, Labels
from ..core.dot import Arithmetic
from ..core.einsum import einsum
from ..core.fusion import FusedOp
from ..dispatch.table import ATTENTION
from ..kernels.protocols import AttentionKernels
from ..kernels.specs import AttentionCall, AttentionInputs, AttentionSpec, Masks
from ..numerics import dropout
from ..precision import Mode

MASKED_SCORE = -1e30
# The operands, and a bias that broadcasts to (batch, heads, T, S).
Inputs: TypeAlias = tuple[AttentionInputs, jax.Array | None]
# The output, and log2 of each softmax's denominator as (batch, heads, T).
Saved: TypeAlias = tuple[jax.Array, ...]


def _per_query_head(x: jax.Array, like: jax.Array, head_axis: int) -> jax.Array:
    """Keys or values with each head repeated for its group, and split as `like`'s heads are."""
    (batch, length, key_heads, dim), heads = x.shape, like.shape[head_axis]
    if key_heads == heads:
        return x
    grouped = jnp.broadcast_to(
        x[:, :, :, None], (batch, length, key_heads, heads // key_heads, dim)
    )
    x, split = grouped.reshape(batch, length, heads, dim), jax.typeof(like).sharding
    if (of_heads := split.spec.partitions[head_axis]) is None:
        return x
    return jax.reshard(x, split.update(spec=jax.P(split.spec.partitions[0], None, of_heads)))


@dataclasses.dataclass(frozen=True)
class Attention(FusedOp[AttentionKernels]):
    arithmetic: Arithmetic
    spec: AttentionSpec

    table = ATTENTION

    def axes(self, inputs: Inputs) -> Axes:
        operands: Labels
        if len(inputs[0]) == 1:  # Packed heads cannot be cut: all queries come before all keys.
            operands, scores, out, log_total = ("b",), "B", "b", "b"
        else:
            operands, scores, out, log_total = ("b_h", "b_H", "b_H"), "BH", "b_h", "bh"
        masks: Labels = {
            **{"mask": scores, "bias": scores, "query_ids": "b", "key_ids": "b"},
            "dropout": {"rows": scores, "columns": ""},
        }
        return Axes(inputs=(operands, scores), context=masks, output=out, saved=(out, log_total))

    def for_shard(self, inputs: Inputs) -> Attention:
        if len(inputs[0]) == 1:
            return self
        heads, key_heads, _ = (x.shape[2] for x in inputs[0])
        spec = dataclasses.replace(self.spec, heads=heads, key_heads=key_heads)
        return Attention(self.arithmetic, spec)

    def with_arithmetic(self, arithmetic: Arithmetic) -> Attention:
        arithmetic = arithmetic.for_attention()
        forward, backward, _ = arithmetic.policy.modes
        spec = dataclasses.replace(self.spec, forward=forward, backward=backward)
        return Attention(arithmetic, spec)

    def describe(self, inputs: Inputs, masks: Masks) -> AttentionCall:
        operands, bias = inputs
        return AttentionCall(self.spec, self.spec.shape(operands), masks._replace(bias=bias))

    def weights(
        self, query: jax.Array, key: jax.Array, masks: Masks, bias: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        """The softmax, (batch, heads, T, S), and log2 of its denominator."""
        spec, dtype = self.spec, jnp.promote_types(jnp.result_type(query, key), jnp.float32)
        scores = einsum(
            "bthd,bshd->bhts",
            query * spec.early_scale,
            _per_query_head(key, query, 2),
            precision=self.arithmetic,
            preferred_element_type=dtype,
        ) * (spec.scale / spec.early_scale)
        if bias is not None:
            # A bias of finfo.min is a mask, and must rank no lower than ours.
            scores = jnp.maximum(scores + bias.astype(dtype), MASKED_SCORE)
        if (allowed := spec.allowed(masks, query.shape[1], key.shape[1])) is not None:
            scores = jnp.where(allowed, scores, MASKED_SCORE)
        row_max = lax.stop_gradient(scores).real.max(axis=-1, keepdims=True, initial=MASKED_SCORE)
        exponentials = jnp.exp(scores - row_max.astype(dtype))
        row_sum = exponentials.sum(axis=-1, keepdims=True)
        return exponentials / row_sum, (row_max + jnp.log(row_sum.real))[..., 0] / math.log(2)

    def mix(self, weights: jax.Array, value: jax.Array, masks: Masks) -> jax.Array:
        """The values under these weights and their dropout, (batch, T, heads, value_dim)."""
        weights = dropout.apply(weights, masks.dropout, self.spec.dropout_rate)
        if self.spec.forward == Mode.AUTO:
            weights = weights.astype(value.dtype)
        return einsum(
            "bhts,bshd->bthd",
            weights,
            _per_query_head(value, weights, 1),
            precision=self.arithmetic,
            preferred_element_type=value.dtype,
        )

    def reference(self, inputs: Inputs, masks: Masks, saves: bool) -> tuple[jax.Array, Saved]:
        operands, bias = inputs
        query, key, value = self.spec.unpack(operands)
        weights, log_total = self.weights(query, key, masks, bias)
        out = self.mix(weights, value, masks).astype(jnp.result_type(*operands))
        return out, (out, log_total) if saves else ()

    def _for_kernels(self, inputs: Inputs, masks: Masks) -> tuple[AttentionInputs, Masks]:
        operands, bias = inputs
        dtype = jnp.result_type(*operands)
        return tuple(x.astype(dtype) for x in operands), masks._replace(bias=bias)

    def forward(
        self, kernels: AttentionKernels, inputs: Inputs, masks: Masks, saves: bool
    ) -> tuple[jax.Array, Saved]:
        out, log_total = kernels.forward(self.spec, *self._for_kernels(inputs, masks))
        return out, (out, log_total) if saves else ()

    def backward(
        self,
        kernels: AttentionKernels,
        inputs: Inputs,
        masks: Masks,
        saved: Saved,
        cotangent: jax.Array,
    ) -> Inputs:
        operands, bias = inputs
        arrays, (out, log_total) = self._for_kernels(inputs, masks), saved
        grads = kernels.backward(self.spec, *arrays, out, log_total, cotangent)
        grads = tuple(grad.astype(x.dtype) for grad, x in zip(grads, operands, strict=True))
        if bias is None:
            return grads, None
        # This one is as large as the scores, so no kernel makes it. XLA drops it if it is unused.
        pullback = jax.vjp(lambda bias: self.reference((operands, bias), masks, False)[0], bias)[1]
        return grads, pullback(cotangent)[0]
