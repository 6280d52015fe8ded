"""`flax.linen`, with matmul layers whose `precision` takes a mode or a policy and carries it out.

The layers are Flax's own with our hooks, so arguments, parameters and checkpoints are Flax's.
Every other name is forwarded, so that ``from fp16gemm import linen as nn`` is the whole change.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.linen.dtypes import promote_dtype
from jax.typing import DTypeLike

from .core import dot
from .core.einsum import einsum, spell_out
from .layers import hooks
from .precision import AUTO, PrecisionLike, check_precision

__all__ = [
    "Dense",
    "DenseGeneral",
    "Einsum",
    "Embed",
    "MultiHeadAttention",
    "MultiHeadDotProductAttention",
    "SelfAttention",
    "dot_product_attention",
]


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(nn, name)


class _Checked:
    def __post_init__(self: Any) -> None:
        check_precision(self.precision)
        for hook in "dot_general", "qkv_dot_general", "out_dot_general":
            if getattr(self, hook, True) is None:  # Flax's default would bypass the mode.
                object.__setattr__(self, hook, dot.dot_general)
        super().__post_init__()  # type: ignore[misc]


class Dense(_Checked, nn.Dense):
    """`flax.linen.Dense` in a mode or a policy."""

    precision: Any = None
    dot_general: Any = dot.dot_general


class DenseGeneral(_Checked, nn.DenseGeneral):
    """`flax.linen.DenseGeneral` in a mode or a policy."""

    precision: Any = None
    dot_general: Any = dot.dot_general


class Einsum(_Checked, nn.Einsum):
    """`flax.linen.Einsum` in a mode or a policy."""

    precision: Any = None

    # Flax's layer has no hook for its product.
    @nn.compact
    def __call__(self, inputs: jax.Array, einsum_str: str | None = None) -> jax.Array:
        subscripts = nn.merge_param("einsum_str", self.einsum_str, einsum_str)
        if "->" not in subscripts or subscripts.count(",") != 1:
            raise ValueError(f"einsum_str needs two operands and a '->'; got {subscripts!r}")
        kernel = self.param("kernel", self.kernel_init, self.shape, self.param_dtype)
        (_, kernel_labels), output = spell_out(subscripts, [inputs.shape, kernel.shape])
        sizes = dict(zip(kernel_labels, kernel.shape, strict=True))
        bias = None
        if self.use_bias:
            shape = [sizes[label] for label in output if label in sizes]
            bias = self.param("bias", self.bias_init, shape, self.param_dtype)
        *operands, bias = self.promote_dtype(inputs, kernel, bias, dtype=self.dtype)
        out = einsum(
            subscripts,
            *operands,  # type: ignore[arg-type]
            precision=self.precision,
            preferred_element_type=self.preferred_element_type,
        )
        return out if bias is None else out + bias.reshape([sizes.get(c, 1) for c in output])


class Embed(_Checked, nn.Embed):
    """`flax.linen.Embed` with a `precision` for `attend`. Look-ups sum their gradient in fp32."""

    precision: Any = None

    def __call__(self, inputs: jax.Array) -> jax.Array:
        rows = hooks.look_up(self.embedding, inputs)
        dtype = self.embedding.dtype if self.dtype is None else self.dtype
        return self.promote_dtype(rows, dtype=dtype, inexact=False)[0]  # type: ignore[return-value]

    def attend(self, query: jax.Array) -> jax.Array:
        """The product of `query` with every row of the table, as in a tied decoder."""
        operands: Any = self.promote_dtype(query, self.embedding, dtype=self.dtype)
        return einsum("...d,vd->...v", *operands, precision=self.precision)


def dot_product_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None = None,
    mask: jax.Array | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: jax.Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: PrecisionLike = None,
    module: nn.Module | None = None,
    force_fp32_for_softmax: bool = False,
    qk_attn_weights_einsum: Callable[..., jax.Array] | None = None,
    attn_weights_value_einsum: Callable[..., jax.Array] | None = None,
) -> jax.Array:
    """`flax.linen.dot_product_attention` in a mode or a policy. Build an `attention_fn` on it."""
    query, key, value = promote_dtype(query, key, value, dtype=dtype)
    has_own_products = qk_attn_weights_einsum or attn_weights_value_einsum
    if has_own_products and (policy := dot.Arithmetic.of(precision, query).policy) != AUTO:
        raise ValueError(f"attention cannot run both in {policy} and on einsums of your own")
    options: dict[str, Any] = {
        "bias": bias,
        "mask": mask,
        "broadcast_dropout": broadcast_dropout,
        "dropout_rng": dropout_rng,
        "dropout_rate": dropout_rate,
        "deterministic": deterministic,
    }
    flax_attention = functools.partial(
        nn.dot_product_attention,
        *(query, key, value),
        module=module,
        force_fp32_for_softmax=force_fp32_for_softmax,
        qk_attn_weights_einsum=qk_attn_weights_einsum,
        attn_weights_value_einsum=attn_weights_value_einsum,
        **options,
    )
    return hooks.attend(
        flax_attention,
        (query, key, value),
        precision,
        sow=functools.partial(module.sow, "intermediates", "attention_weights") if module else None,
        weights_dtype=jnp.float32 if force_fp32_for_softmax else query.dtype,
        **options,
    )


class MultiHeadDotProductAttention(_Checked, nn.MultiHeadDotProductAttention):
    """`flax.linen.MultiHeadDotProductAttention` with all six matmuls in a mode or a policy."""

    precision: Any = None
    attention_fn: Any = dot_product_attention
    qkv_dot_general: Any = dot.dot_general
    out_dot_general: Any = dot.dot_general

    def __post_init__(self) -> None:
        held = hooks.wrap_attention_fn(self.attention_fn, dot_product_attention, is_linen=True)
        object.__setattr__(self, "attention_fn", held)
        super().__post_init__()


class MultiHeadAttention(MultiHeadDotProductAttention):
    """Flax's other name for the layer above. Parameter trees hold the name, so it is a class."""


class SelfAttention(MultiHeadDotProductAttention, nn.SelfAttention):
    """`flax.linen.SelfAttention` in a mode or a policy."""
