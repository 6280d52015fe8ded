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
from ..dispatch.select import KernelTable
from ..dispatch.table import ATTENTION, CUDNN_FIRST, DECODING
from ..kernels.bias import halved, masked_score
from ..kernels.protocols import AttentionKernels
from ..kernels.specs import AttentionCall, AttentionInputs, AttentionSpec, Masks, Statistics
from ..numerics import dropout
from ..numerics.shapes import is_symbolic
from ..precision import Mode, wide_dtype

MASKED_SCORE = -1e30
_MOST_DECODED = 16  # So few queries would leave a tile nearly all padding.
EMPTY_RESIDUAL = 0.7 * float(jnp.finfo(jnp.float32).min)  # Of a row with no key, as in `jax.nn`.
# The operands, and a bias that broadcasts to (batch, heads, T, S).
Inputs: TypeAlias = tuple[AttentionInputs, jax.Array | None]
# The output and, if it is asked for, each softmax's log-sum-exp as (batch, T, heads).
Results: TypeAlias = tuple[jax.Array, jax.Array | None]
Saved: TypeAlias = tuple[jax.Array, Statistics] | tuple[()]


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
    queries: int
    returns_residual: bool = False
    prefers_cudnn: bool = False

    @property
    def table(self) -> KernelTable[AttentionCall, AttentionKernels]:
        if is_symbolic((self.queries,)) or self.queries <= _MOST_DECODED:
            return DECODING
        return CUDNN_FIRST if self.prefers_cudnn else ATTENTION

    def axes(self, inputs: Inputs) -> Axes:
        operands: Labels
        if len(inputs[0]) == 1:  # Packed heads cannot be cut: all queries come before all keys.
            operands, scores, out, log_total = ("b",), "B", "b", "b"
        else:
            operands, scores, out, log_total = ("b_h", "b_H", "b_H"), "BH", "b_h", "bh"
        masks: Labels = {
            **{
                "mask": scores,
                "bias": scores,
                "row_bias": scores,
                "query_ids": "b",
                "key_ids": "b",
            },
            "dropout": {"rows": scores, "columns": ""},
        }
        return Axes(inputs=(operands, scores), context=masks, output=out, saved=(out, log_total))

    def for_shard(self, inputs: Inputs) -> Attention:
        if len(inputs[0]) == 1:
            return self
        heads, key_heads, _ = (x.shape[2] for x in inputs[0])
        spec = dataclasses.replace(self.spec, heads=heads, key_heads=key_heads)
        return dataclasses.replace(self, spec=spec)

    def for_gradients(self, wanted: tuple[object, object]) -> Attention:
        spec = dataclasses.replace(self.spec, bias_is_learned=wanted[1] is not None)
        return dataclasses.replace(self, spec=spec)

    def with_arithmetic(self, arithmetic: Arithmetic) -> Attention:
        arithmetic = arithmetic.for_attention()
        forward, backward, _ = arithmetic.policy.modes
        spec = dataclasses.replace(self.spec, forward=forward, backward=backward)
        return dataclasses.replace(self, arithmetic=arithmetic, spec=spec)

    def describe(self, inputs: Inputs, masks: Masks) -> AttentionCall:
        operands, bias = inputs
        return AttentionCall(self.spec, self.spec.shape(operands), masks._replace(bias=bias))

    def weights(
        self, query: jax.Array, key: jax.Array, masks: Masks
    ) -> tuple[jax.Array, Statistics]:
        """The softmax, (batch, heads, T, S)."""
        spec, dtype = self.spec, wide_dtype(jnp.result_type(query, key))
        scores = einsum(
            "bthd,bshd->bhts",
            query * spec.early_scale,
            _per_query_head(key, query, 2),
            precision=self.arithmetic,
            preferred_element_type=dtype,
        ) * (spec.scale / spec.early_scale)
        if spec.soft_cap is not None:
            scores = spec.soft_cap * jnp.tanh(scores / spec.soft_cap)
        masked = MASKED_SCORE
        if masks.has_bias:
            scores, masked = scores / 2, masked_score(dtype)
        if masks.bias is not None:
            scores += halved(masks.bias.astype(dtype))
        if masks.row_bias is not None:
            scores += masks.row_bias[..., None].astype(dtype) / 2
        if (allowed := spec.allowed(masks, query.shape[1], key.shape[1])) is not None:
            scores = jnp.where(allowed, scores, masked)
        peak = lax.stop_gradient(scores).real.max(axis=-1, initial=masked)
        below_peak = scores - peak[..., None].astype(dtype)
        exponentials = jnp.exp(2 * below_peak if masks.has_bias else below_peak)
        total = exponentials.sum(axis=-1)
        statistics = Statistics(jnp.log2(total.real), peak)
        if not masks.has_bias:
            statistics = Statistics(statistics.log_total + peak / math.log(2))
        return exponentials / total[..., None], statistics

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

    def results(self, out: jax.Array, statistics: Statistics, saves: bool) -> tuple[Results, Saved]:
        residual = None
        if self.returns_residual:
            log_total, peak = lax.stop_gradient(statistics)
            residual = log_total * math.log(2) + (0 if peak is None else 2 * peak)
            # Each implementation has its own number for a masked score.
            residual = jnp.where(residual < -1e20, EMPTY_RESIDUAL, residual).mT
        return (out, residual), (out, statistics) if saves else ()

    def reference(self, inputs: Inputs, masks: Masks, saves: bool) -> tuple[Results, Saved]:
        operands, bias = inputs
        query, key, value = self.spec.unpack(operands)
        weights, statistics = self.weights(query, key, masks._replace(bias=bias))
        out = self.mix(weights, value, masks).astype(jnp.result_type(*operands))
        return self.results(out, statistics, saves)

    def _for_kernels(self, inputs: Inputs, masks: Masks) -> tuple[AttentionInputs, Masks]:
        operands, bias = inputs
        dtype = jnp.result_type(*operands)
        if bias is not None and bias.dtype == jnp.float64:  # The scores are in fp32.
            bias = bias.astype(jnp.float32)
        return tuple(x.astype(dtype) for x in operands), masks._replace(bias=bias)

    def forward(
        self, kernels: AttentionKernels, inputs: Inputs, masks: Masks, saves: bool
    ) -> tuple[Results, Saved]:
        return self.results(*kernels.forward(self.spec, *self._for_kernels(inputs, masks)), saves)

    def backward(
        self,
        kernels: AttentionKernels,
        inputs: Inputs,
        masks: Masks,
        saved: tuple[jax.Array, Statistics],
        cotangents: Results,
    ) -> Inputs:
        (operands, bias), arrays = inputs, self._for_kernels(inputs, masks)
        grads, bias_grad = kernels.backward(self.spec, *arrays, *saved, cotangents[0])
        if bias is not None and bias_grad is not None:
            bias_grad = bias_grad.astype(bias.dtype)
        return tuple(g.astype(x.dtype) for g, x in zip(grads, operands, strict=True)), bias_grad
