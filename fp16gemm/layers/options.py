"""The options of `MLP`, `TransformerBlock` and `Transformer`, each declared once.

The linen layers, the NNX layers and `BlockSpec` inherit these fields. To add an option, add a field
here, check it in `BlockSpec`, and read it in `block`.
"""

import dataclasses
import numbers
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from ..kernels.specs import Activation, NormKind
from ..ops.activation import check_activation
from ..ops.checks import as_positive, check_truth
from ..precision import PrecisionLike, check_dtype, check_precision

Window: TypeAlias = tuple[int | None, int | None]
# Whether the backward pass recomputes each block, or a checkpoint policy for what it keeps.
Remat: TypeAlias = bool | Callable[..., Any]


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class BlockOptions:
    """What a block computes. A list for `window` or `rope_theta` repeats over a stack's layers.

    Attributes:
        num_kv_heads: fewer heads for keys and values, each serving a group of query heads.
        head_dim: the size of each head. By default the heads divide the input's features.
        norm: "layer" or "rms".
        norm_first: whether each norm comes before its part, rather than after the residual sum.
        epsilon: what the norms add to the variance.
        activation: as in `fp16gemm.mlp`. The default is the exact GELU.
        gated: whether the activation gates a second projection, as in SwiGLU and GeGLU.
        qk_norm: whether each head of the queries and keys goes through an RMSNorm before RoPE.
        attention_scale: the factor on attention's scores, 1/√head_dim by default.
        soft_cap: turns each scaled score s into `soft_cap * tanh(s / soft_cap)`.
        rope_theta: the base of rotary position embeddings, such as 10000. None is no RoPE.
        rope_frequencies: in place of `rope_theta`, the radians by which each pair of features turns
            from one position to the next. With n of them, a head's first 2n features turn.
        causal: whether a token sees only itself and those before it.
        window: `(left, right)`, how many tokens on either side each one sees.
        dropout_rate: for the outputs of attention and of the MLP.
        attention_dropout_rate: for attention's weights.
        tensor_axis: the mesh axis that splits the heads and the MLP's hidden layer.
    """

    num_kv_heads: int | None = None
    head_dim: int | None = None
    norm: NormKind = "layer"
    norm_first: bool = False
    epsilon: float = 1e-6
    activation: Activation = "gelu"
    gated: bool = False
    qk_norm: bool = False
    attention_scale: float | None = None
    soft_cap: float | None = None
    rope_theta: float | Sequence[float | None] | None = None
    rope_frequencies: ArrayLike | Sequence[float] | None = None
    causal: bool = False
    window: Window | Sequence[Window | None] | None = None
    dropout_rate: float = 0.0
    attention_dropout_rate: float = 0.0
    tensor_axis: str | None = None


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class WeightOptions:
    """How a layer makes its parameters.

    Attributes:
        param_dtype: the parameters' dtype. LoRA's adapters are always at least fp32.
        kernel_init: a Flax initializer, which is called for each layer's (inputs, outputs) matrix.
            None is `lecun_normal()`.
        lora_rank: gives each projection the adapters `lora_a` and `lora_b`, of this rank.
        lora_alpha: their product is scaled by `lora_alpha / lora_rank`, which is 1 by default.
    """

    param_dtype: DTypeLike = jnp.float32
    kernel_init: jax.nn.initializers.Initializer | None = None
    lora_rank: int | None = None
    lora_alpha: float | None = None


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class LayerOptions(WeightOptions, BlockOptions):
    """All options of a block as a Flax layer.

    Attributes:
        use_bias: whether the projections and the layer norms have biases.
        decode: whether to keep keys and values, and attend to those of earlier calls.
        precision: a mode or a policy.
        dtype: of the activations and the result. None is that of `use_precision`, or the mode's.
    """

    use_bias: bool = True
    decode: bool = False
    precision: PrecisionLike = None
    dtype: DTypeLike | None = None


def check_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}; got {value!r}")


def check_remat(remat: Remat) -> None:
    if not (callable(remat) or remat in (False, True)):
        raise ValueError(
            "remat must be True, False or a policy such as "
            f"jax.checkpoint_policies.dots_saveable; got {remat!r}"
        )


def check_mlp(layer: Any) -> None:
    """Checks the options that an `MLP` shares with the blocks."""
    check_count("mlp_features", layer.mlp_features)
    check_activation(layer.activation)
    check_truth(gated=layer.gated, use_bias=layer.use_bias)
    check_precision(layer.precision)
    check_dtype(layer.dtype)
    check_dtype("None" if layer.param_dtype is None else layer.param_dtype, "param_dtype")
    if not (layer.kernel_init is None or callable(layer.kernel_init)):
        raise ValueError(
            "kernel_init must be an initializer, such as jax.nn.initializers.normal(0.02); "
            f"got {layer.kernel_init!r}"
        )
    if layer.lora_rank is not None:
        check_count("lora_rank", layer.lora_rank)
    if layer.lora_alpha is not None:
        alpha = as_positive("lora_alpha", layer.lora_alpha)
        if layer.lora_rank is None:
            raise ValueError(
                f"lora_alpha={layer.lora_alpha} scales adapters, so it needs lora_rank"
            )
        object.__setattr__(layer, "lora_alpha", alpha)  # An array could not be hashed.


def check_stack(layer: Any) -> None:
    """Checks the options that only a stack has."""
    check_count("num_layers", layer.num_layers)
    check_remat(layer.remat)
    if layer.unroll is not None:
        check_truth(unroll=layer.unroll)
