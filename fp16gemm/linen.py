"""`flax.linen`, with matmul layers whose `precision` takes a mode or a policy and carries it out.

The layers are Flax's own with our hooks, so arguments, parameters and checkpoints are Flax's.
Every other name is forwarded, so that ``from fp16gemm import linen as nn`` is the whole change.
"""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax.linen.dtypes import promote_dtype
from jax.typing import DTypeLike

from .core import dot
from .core.einsum import spell_out
from .layers import hooks, normalization
from .layers.linen_blocks import MLP, Transformer, TransformerBlock
from .layers.params import merge_linen_lora as merge_lora
from .layers.projection import project, project_einsum, uncast_bias
from .ops.activation import gelu
from .precision import AUTO, PrecisionLike, check_precision, layer_dtype

__all__ = [
    "MLP",
    "Dense",
    "DenseGeneral",
    "Einsum",
    "Embed",
    "LayerNorm",
    "MultiHeadAttention",
    "MultiHeadDotProductAttention",
    "RMSNorm",
    "SelfAttention",
    "Transformer",
    "TransformerBlock",
    "dot_product_attention",
    "gelu",
    "merge_lora",
]


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(nn, name)


class _Checked:
    """Rejects a bad precision where the layer is built."""

    def __post_init__(self: Any) -> None:
        check_precision(self.precision)
        for hook in "dot_general", "qkv_dot_general", "out_dot_general":
            if getattr(self, hook, True) is None:  # Flax's default would bypass the mode.
                object.__setattr__(self, hook, dot.dot_general)
        super().__post_init__()  # type: ignore[misc]


def _dtype(layer: Any) -> DTypeLike | None:
    return layer_dtype(layer.dtype, layer.precision)


def _promote(
    layer: nn.Dense | nn.DenseGeneral | nn.Einsum,
    inputs: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None,
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    promoted: Any = layer.promote_dtype(inputs, kernel, bias, dtype=_dtype(layer))
    inputs, kernel, cast_bias = promoted
    return inputs, kernel, uncast_bias(bias, cast_bias, layer.promote_dtype is promote_dtype)


def _hook(layer: nn.Dense | nn.DenseGeneral) -> Callable[..., jax.Array]:
    return layer.dot_general_cls() if layer.dot_general_cls else layer.dot_general  # type: ignore[return-value]


class Dense(_Checked, nn.Dense):
    """`flax.linen.Dense` in a mode or a policy, fused with its bias."""

    precision: PrecisionLike = None  # type: ignore[assignment]
    dot_general: hooks.ArrayFn | None = dot.dot_general

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        shape = jnp.shape(inputs)[-1], self.features
        kernel, bias = self.param("kernel", self.kernel_init, shape, self.param_dtype), None
        if self.use_bias:
            bias = self.param("bias", self.bias_init, shape[1:], self.param_dtype)
        operands = _promote(self, inputs, kernel, bias)  # type: ignore[arg-type]
        return project(*operands, hook=_hook(self), precision=self.precision)


def _as_tuple(sizes: int | Sequence[int]) -> tuple[int, ...]:
    return tuple(map(int, np.atleast_1d(sizes)))


def _dense_general(layer: nn.DenseGeneral, inputs: jax.Array) -> jax.Array:
    features, axis, batch_dims = map(_as_tuple, (layer.features, layer.axis, layer.batch_dims))
    if sorted(batch_dims) != list(range(len(batch_dims))):
        raise ValueError(
            f"batch_dims {batch_dims} must be consecutive leading dimensions starting from 0."
        )
    batch = inputs.shape[: len(batch_dims)]
    summed = tuple(inputs.shape[a] for a in sorted(a + inputs.ndim if a < 0 else a for a in axis))

    def param(name: str, init: nn.initializers.Initializer, *groups: tuple[int, ...]) -> jax.Array:
        """As in Flax, the initializer sees each group of axes as one, for its fan-in and -out."""

        def grouped(key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
            flat = init(key, tuple(map(math.prod, groups)), dtype)
            return jax.tree.map(lambda x: jnp.reshape(x, shape), flat)  # It may be in a box.

        return layer.param(name, grouped, sum(groups, ()), layer.param_dtype)

    kernel = param("kernel", layer.kernel_init, batch + summed, features)
    bias = param("bias", layer.bias_init, batch + features) if layer.use_bias else None
    return project(
        *_promote(layer, inputs, kernel, bias),
        axis=axis,
        batch_axes=len(batch),
        hook=_hook(layer),
        precision=layer.precision,
    )


class DenseGeneral(_Checked, nn.DenseGeneral):
    """`flax.linen.DenseGeneral` in a mode or a policy, fused with its bias."""

    precision: PrecisionLike = None  # type: ignore[assignment]
    dot_general: hooks.ArrayFn | None = dot.dot_general

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        return _dense_general(self, inputs)


class Einsum(_Checked, nn.Einsum):
    """`flax.linen.Einsum` in a mode or a policy."""

    precision: PrecisionLike = None  # type: ignore[assignment]

    # Flax's layer has no hook for its product.
    @nn.compact
    def __call__(self, inputs: jax.Array, einsum_str: str | None = None) -> jax.Array:
        subscripts = nn.merge_param("einsum_str", self.einsum_str, einsum_str).replace(" ", "")
        hooks.check_einsum_str(subscripts)
        kernel = self.param("kernel", self.kernel_init, self.shape, self.param_dtype)
        (_, kernel_labels), output = spell_out(subscripts, [inputs.shape, kernel.shape])
        sizes = dict(zip(kernel_labels, kernel.shape, strict=True))
        bias = None
        if self.use_bias:
            shape = [sizes[label] for label in output if label in sizes]
            bias = self.param("bias", self.bias_init, shape, self.param_dtype)
        return project_einsum(
            subscripts,
            *_promote(self, inputs, kernel, bias),  # type: ignore[arg-type]
            precision=self.precision,
            preferred_element_type=self.preferred_element_type,
        )


class Embed(_Checked, nn.Embed):
    """`flax.linen.Embed` with a `precision` for `attend`. Look-ups sum their gradient in fp32."""

    precision: PrecisionLike = None

    def __call__(self, inputs: jax.Array) -> jax.Array:
        table, dtype = self.embedding, _dtype(self)
        if self.promote_dtype is not promote_dtype:
            (table,) = self.promote_dtype(table, dtype=dtype, inexact=False)  # type: ignore[assignment]
            dtype = None
        return hooks.look_up(table, inputs).astype(table.dtype if dtype is None else dtype)

    def attend(self, query: jax.Array) -> jax.Array:
        """The product of `query` with every row of the table, as in a tied decoder."""
        operands: Any = self.promote_dtype(query, self.embedding, dtype=_dtype(self))
        return project_einsum("...d,vd->...v", *operands, precision=self.precision)


def _vector(
    layer: nn.LayerNorm | nn.RMSNorm, name: str, wanted: bool, x: jax.Array
) -> jax.Array | None:
    if not wanted:
        return None
    return layer.param(name, getattr(layer, f"{name}_init"), [x.shape[-1]], layer.param_dtype)


class LayerNorm(_Checked, nn.LayerNorm):
    """`flax.linen.LayerNorm`, on our kernel once a mode is set, as by its own `precision`."""

    precision: PrecisionLike = dataclasses.field(default=None, kw_only=True)

    @nn.compact
    def __call__(self, x: jax.Array, *, mask: jax.Array | None = None) -> jax.Array:
        if not normalization.is_ours_to_run(self, self.precision, x, mask):
            # Unwrapped, or scopes, interceptors and captured intermediates would see two calls.
            out = inspect.unwrap(nn.LayerNorm.__call__)(self, x, mask=mask)
            return normalization.in_layer_dtype(out, self.dtype, self.precision)
        scale = _vector(self, "scale", self.use_scale, x)
        bias = _vector(self, "bias", self.use_bias, x)
        return normalization.normalize(
            x, scale, bias, kind="layer", epsilon=self.epsilon, dtype=_dtype(self)
        )


class RMSNorm(_Checked, nn.RMSNorm):
    """`flax.linen.RMSNorm`, on our kernel once a mode is set, as by its own `precision`."""

    precision: PrecisionLike = dataclasses.field(default=None, kw_only=True)

    @nn.compact
    def __call__(self, x: jax.Array, *, mask: jax.Array | None = None) -> jax.Array:
        if not normalization.is_ours_to_run(self, self.precision, x, mask):
            out = inspect.unwrap(nn.RMSNorm.__call__)(self, x, mask=mask)
            return normalization.in_layer_dtype(out, self.dtype, self.precision)
        scale = _vector(self, "scale", self.use_scale, x)
        return normalization.normalize(
            x, scale, None, kind="rms", epsilon=self.epsilon, dtype=_dtype(self)
        )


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
    einsum_dot_general: Callable[..., jax.Array] | None = None,
) -> jax.Array:
    """`flax.linen.dot_product_attention` in a mode or a policy. Build an `attention_fn` on it.

    The arguments are Flax's, but `einsum_dot_general` comes last. Products of your own run in the
    mode too, inside Flax's attention rather than a fused one.
    """
    query, key, value = promote_dtype(query, key, value, dtype=layer_dtype(dtype, precision))
    if precision and (qk_attn_weights_einsum or attn_weights_value_einsum) and precision != "auto":
        raise ValueError(
            "precision/einsum_dot_general and qk_attn_weights_einsum/attn_weights_value_einsum "
            "are mutually exclusive. Please specify only one of them."
        )
    policy = dot.Arithmetic.of(precision, query).policy
    own_products: dict[str, Any] = {
        "qk_attn_weights_einsum": hooks.wrap_product(qk_attn_weights_einsum, policy),
        "attn_weights_value_einsum": hooks.wrap_product(attn_weights_value_einsum, policy),
        "einsum_dot_general": hooks.wrap_product(einsum_dot_general, policy),
    }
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
        query,
        key,
        value,
        module=module,
        force_fp32_for_softmax=force_fp32_for_softmax,
        **own_products,
        **options,
    )
    if policy != AUTO and any(own_products.values()):
        return flax_attention()
    return hooks.attend(
        flax_attention,
        (query, key, value),
        precision,
        sow=functools.partial(module.sow, "intermediates", "attention_weights") if module else None,
        weights_dtype=jnp.float32 if force_fp32_for_softmax else query.dtype,
        **options,
    )


def _with_our_projections(call: hooks.ArrayFn) -> hooks.ArrayFn:
    """Flax's attention builds its own DenseGenerals, so their calls are intercepted."""

    @functools.wraps(call)  # This copies the marks that tell Flax that `call` is ready to use.
    def intercepted(attention: nn.Module, *args: Any, **kwargs: Any) -> jax.Array:
        def interceptor(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            layer = context.module
            is_projection = type(layer) is nn.DenseGeneral and layer.parent is attention
            if is_projection and context.method_name == "__call__":
                return _dense_general(layer, *args, **kwargs)
            return method(*args, **kwargs)

        with nn.intercept_methods(interceptor):
            return call(attention, *args, **kwargs)

    return intercepted


class MultiHeadDotProductAttention(_Checked, nn.MultiHeadDotProductAttention):
    """`flax.linen.MultiHeadDotProductAttention` with all six matmuls in a mode or a policy."""

    precision: PrecisionLike = None  # type: ignore[assignment]
    attention_fn: hooks.ArrayFn = dot_product_attention
    qkv_dot_general: hooks.ArrayFn | None = dot.dot_general
    out_dot_general: hooks.ArrayFn | None = dot.dot_general

    __call__ = _with_our_projections(nn.MultiHeadDotProductAttention.__call__)

    def __post_init__(self) -> None:
        held = hooks.wrap_attention_fn(self.attention_fn, dot_product_attention, is_linen=True)
        object.__setattr__(self, "attention_fn", held)
        super().__post_init__()


class MultiHeadAttention(MultiHeadDotProductAttention):
    """Flax's other name for the layer above. Parameter trees hold the name, so it is a class."""


class SelfAttention(MultiHeadDotProductAttention, nn.SelfAttention):
    """`flax.linen.SelfAttention` in a mode or a policy."""

    __call__ = _with_our_projections(nn.SelfAttention.__call__)
