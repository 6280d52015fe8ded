"""`flax.nnx`, with matmul layers whose `precision` takes a mode or a policy and carries it out.

The layers are Flax's own with our hooks, so arguments, parameters and checkpoints are Flax's.
Every other name is forwarded, so that ``from fp16gemm import nnx`` is the whole change. The hooks
are plain functions: a `functools.partial` would make equal models unequal, and compile each anew.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from flax import nnx
from flax.nnx.nn import dtypes
from jax.typing import DTypeLike

from .core.dot import ShardingLike, dot_general
from .core.einsum import einsum
from .kernels.specs import NormKind
from .layers import hooks, normalization
from .layers.nnx_blocks import MLP, Transformer, TransformerBlock, merge_lora
from .layers.projection import project, project_einsum, uncast_bias
from .ops.activation import gelu
from .precision import PrecisionLike, check_precision, layer_dtype

__all__ = [
    "MLP",
    "Einsum",
    "Embed",
    "LayerNorm",
    "Linear",
    "LinearGeneral",
    "LoRA",
    "LoRALinear",
    "MultiHeadAttention",
    "RMSNorm",
    "Transformer",
    "TransformerBlock",
    "dot_product_attention",
    "gelu",
    "merge_lora",
]


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(nnx, name)


def _adopt(layer: nnx.Module, ours: type[nnx.Module]) -> None:
    """Makes ours of a layer that Flax built inside another, where it takes no class to use."""
    object.__setattr__(layer, "__class__", ours)


def _with_hooks(options: dict[str, Any], **hooks: Callable[..., jax.Array]) -> dict[str, Any]:
    check_precision(options.get("precision"))
    return options | {name: hook for name, hook in hooks.items() if options.get(name) is None}


def _dtype(layer: Any) -> DTypeLike | None:
    return layer_dtype(layer.dtype, layer.precision)


def _operands(
    layer: nnx.Linear | nnx.LinearGeneral | nnx.Einsum, inputs: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """The inputs, the kernel and the bias, as `project` takes them."""
    bias = None if layer.bias is None else layer.bias[...]
    operands = inputs, layer.kernel[...], bias
    inputs, kernel, cast_bias = layer.promote_dtype(operands, dtype=_dtype(layer))
    return inputs, kernel, uncast_bias(bias, cast_bias, layer.promote_dtype is dtypes.promote_dtype)


def _hook_options(
    layer: nnx.Linear | nnx.LinearGeneral | nnx.Einsum, out_sharding: ShardingLike
) -> dict[str, Any]:
    """What Flax passes to a hook, which need not know `preferred_element_type` unless it is set."""
    options: dict[str, Any] = {"precision": layer.precision, "out_sharding": out_sharding}
    if layer.preferred_element_type is not None:
        options["preferred_element_type"] = layer.preferred_element_type
    return options


class Linear(nnx.Linear):
    """`flax.nnx.Linear` in a mode or a policy, fused with its bias."""

    def __init__(self, in_features: int, out_features: int, **options: Any) -> None:
        options = _with_hooks(options, dot_general=dot_general)
        super().__init__(in_features, out_features, **options)

    def __call__(self, inputs: jax.Array, out_sharding: ShardingLike = None) -> jax.Array:
        options = _hook_options(self, out_sharding)
        return project(*_operands(self, inputs), hook=self.dot_general, **options)


class LinearGeneral(nnx.LinearGeneral):
    """`flax.nnx.LinearGeneral` in a mode or a policy, fused with its bias."""

    def __init__(
        self, in_features: int | Sequence[int], out_features: int | Sequence[int], **options: Any
    ) -> None:
        options = _with_hooks(options, dot_general=dot_general)
        super().__init__(in_features, out_features, **options)

    def __call__(self, inputs: jax.Array, out_sharding: ShardingLike = None) -> jax.Array:
        return project(
            *_operands(self, inputs),
            axis=self.axis,
            batch_axes=len(self.batch_axis),
            hook=self.dot_general_cls() if self.dot_general_cls else self.dot_general,  # type: ignore[arg-type]
            **_hook_options(self, out_sharding),
        )


class Einsum(nnx.Einsum):
    """`flax.nnx.Einsum` in a mode or a policy."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **_with_hooks(options, einsum_op=einsum))

    def __call__(
        self, inputs: jax.Array, einsum_str: str | None = None, out_sharding: ShardingLike = None
    ) -> jax.Array:
        subscripts = (self.einsum_str if einsum_str is None else einsum_str).replace(" ", "")
        hooks.check_einsum_str(subscripts)
        options = _hook_options(self, out_sharding)
        return project_einsum(subscripts, *_operands(self, inputs), hook=self.einsum_op, **options)


class LoRA(nnx.LoRA):
    """`flax.nnx.LoRA` with a `precision` for its two products."""

    def __init__(self, *args: Any, precision: PrecisionLike = None, **options: Any) -> None:
        check_precision(precision)
        super().__init__(*args, **options)
        self.precision = precision

    def __call__(self, x: jax.Array, **kwargs: Any) -> jax.Array:
        x, a, b = self.promote_dtype((x, self.lora_a[...], self.lora_b[...]), dtype=_dtype(self))
        multiply = functools.partial(project_einsum, "...i,io->...o", precision=self.precision)
        out = multiply(multiply(x, a), b)
        if self.base_module is None:
            return out
        if not callable(self.base_module):
            raise ValueError("`self.base_module` must be callable.")
        return out + self.base_module(x, **kwargs)


class LoRALinear(nnx.LoRALinear, Linear):
    """`flax.nnx.LoRALinear` with all three products in a mode or a policy."""

    def __init__(self, in_features: int, out_features: int, **options: Any) -> None:
        super().__init__(in_features, out_features, **options)
        _adopt(self.lora, LoRA)
        self.lora.precision = self.precision  # type: ignore[attr-defined]


class Embed(nnx.Embed):
    """`flax.nnx.Embed` with a `precision` for `attend`. Look-ups sum their gradient in fp32."""

    def __init__(
        self, num_embeddings: int, features: int, *, precision: PrecisionLike = None, **options: Any
    ) -> None:
        check_precision(precision)
        super().__init__(num_embeddings, features, **options)
        self.precision = precision
        self.has_dtype = options.get("dtype") is not None  # Flax fills in the table's.

    def _dtype(self) -> DTypeLike | None:
        ambient = None if self.has_dtype else layer_dtype(None, self.precision)
        return self.dtype if ambient is None else ambient

    def __call__(self, inputs: jax.Array, out_sharding: ShardingLike = None) -> jax.Array:
        table, dtype = self.embedding[...], self._dtype()
        if self.promote_dtype is not dtypes.promote_dtype:
            (table,), dtype = self.promote_dtype((table,), dtype=dtype, inexact=False), None
        rows = hooks.look_up(table, inputs, out_sharding)
        return rows.astype(table.dtype if dtype is None else dtype)

    def attend(self, query: jax.Array, out_sharding: ShardingLike = None) -> jax.Array:
        """The product of `query` with every row of the table, as in a tied decoder."""
        operands = self.promote_dtype((query, self.embedding[...]), dtype=self._dtype())
        return project_einsum(
            "...d,vd->...v", *operands, precision=self.precision, out_sharding=out_sharding
        )


def _normalize(layer: LayerNorm | RMSNorm, x: jax.Array, kind: NormKind) -> jax.Array:
    parameters = layer.scale, getattr(layer, "bias", None)
    scale, bias = (None if each is None else each[...] for each in parameters)
    if layer.promote_dtype is not dtypes.promote_dtype:
        x, scale, bias = layer.promote_dtype((x, scale, bias), dtype=_dtype(layer))
    return normalization.normalize(
        x, scale, bias, kind=kind, epsilon=layer.epsilon, dtype=_dtype(layer)
    )


class LayerNorm(nnx.LayerNorm):
    """`flax.nnx.LayerNorm`, on our kernel once a mode is set, as by its own `precision`."""

    def __init__(
        self, num_features: int, *, precision: PrecisionLike = None, **options: Any
    ) -> None:
        check_precision(precision)
        super().__init__(num_features, **options)
        self.precision = precision

    def __call__(self, x: jax.Array, *, mask: jax.Array | None = None) -> jax.Array:
        if normalization.is_ours_to_run(self, self.precision, x, mask):
            return _normalize(self, x, "layer")
        out = super().__call__(x, mask=mask)
        return normalization.in_layer_dtype(out, self.dtype, self.precision)


class RMSNorm(nnx.RMSNorm):
    """`flax.nnx.RMSNorm`, on our kernel once a mode is set, as by its own `precision`."""

    def __init__(
        self, num_features: int, *, precision: PrecisionLike = None, **options: Any
    ) -> None:
        check_precision(precision)
        super().__init__(num_features, **options)
        self.precision = precision

    def __call__(self, x: jax.Array, mask: jax.Array | None = None) -> jax.Array:
        if normalization.is_ours_to_run(self, self.precision, x, mask):
            return _normalize(self, x, "rms")
        out = super().__call__(x, mask=mask)
        return normalization.in_layer_dtype(out, self.dtype, self.precision)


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
    module: nnx.Module | None = None,
    promote_dtype: Callable[..., Any] = dtypes.promote_dtype,
    is_causal: bool = False,
) -> jax.Array:
    """`flax.nnx.dot_product_attention` in a mode or a policy. Build an `attention_fn` on it."""
    query, key, value = promote_dtype((query, key, value), dtype=layer_dtype(dtype, precision))
    options: dict[str, Any] = {
        "bias": bias,
        "mask": mask,
        "broadcast_dropout": broadcast_dropout,
        "dropout_rng": dropout_rng,
        "dropout_rate": dropout_rate,
        "deterministic": deterministic,
        "is_causal": is_causal,
    }
    sow = None
    if module is not None:
        sow = functools.partial(module.sow, nnx.Intermediate, "attention_weights")
    return hooks.attend(
        functools.partial(nnx.dot_product_attention, query, key, value, module=module, **options),
        (query, key, value),
        precision,
        sow=sow,
        weights_dtype=query.dtype,
        **options,
    )


class MultiHeadAttention(nnx.MultiHeadAttention):
    """`flax.nnx.MultiHeadAttention` with all six matmuls in a mode or a policy."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options = _with_hooks(
            options,
            attention_fn=dot_product_attention,
            qkv_dot_general=dot_general,
            out_dot_general=dot_general,
        )
        given = options["attention_fn"]
        options["attention_fn"] = hooks.wrap_attention_fn(
            given, dot_product_attention, is_linen=False
        )
        super().__init__(*args, **options)
        for projection in self.query, self.key, self.value, self.out:
            _adopt(projection, LinearGeneral)
