"""The options and the weights of a transformer block, apart from any Flax API."""

import dataclasses
import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from ..core.dot import Arithmetic
from ..kernels.specs import Activation, NormKind
from ..ops.activation import check_activation
from ..ops.norm import check_kind
from ..precision import AUTO, PrecisionLike, check_dtype, check_precision, layer_dtype
from .hooks import refuse_if_patched

Window: TypeAlias = tuple[int | None, int | None]
Shape: TypeAlias = tuple[int, int]
# Whether the backward pass recomputes each block, or a checkpoint policy for what it keeps.
Remat: TypeAlias = bool | Callable[..., Any]


class Linear(NamedTuple):
    kernel: jax.Array  # (inputs, outputs)
    bias: jax.Array | None = None  # (outputs,)


class Norm(NamedTuple):
    scale: jax.Array  # (features,)
    bias: jax.Array | None = None  # (features,)


class BlockWeights(NamedTuple):
    """Each norm follows its part of the block or, with `norm_first`, comes before it."""

    attention_norm: Norm | None  # None only in a pre-norm stack's first block.
    qkv: Linear  # Its outputs are all queries, then all keys, then all values.
    attention_output: Linear
    mlp_norm: Norm | None
    mlp_up: Linear  # If gated, its outputs are the gate and then what the gate multiplies.
    mlp_down: Linear


def check_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}; got {value!r}")


def check_flags(options: object, *names: str) -> None:
    """Text such as "false" would count as true."""
    for name in names:
        if not isinstance(value := getattr(options, name), bool | np.bool_) and value not in (0, 1):
            raise ValueError(f"{name} must be True or False; got {value!r}")


def check_remat(remat: Remat) -> None:
    if not (callable(remat) or remat in (False, True)):
        raise ValueError(
            "remat must be True, False or a policy such as "
            f"jax.checkpoint_policies.dots_saveable; got {remat!r}"
        )


def kernel_init(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Flax's default, for a shape (inputs, outputs) after any axis for the layer."""
    init = jax.nn.initializers.lecun_normal(batch_axis=tuple(range(len(shape) - 2)))
    return init(key, shape, jnp.float32)


def mlp_shapes(features: int, mlp_features: int, gated: bool) -> tuple[Shape, Shape]:
    """Of the up and the down kernel."""
    check_count("features", features)
    return (features, mlp_features * (2 if gated else 1)), (mlp_features, features)


def check_mlp(layer: Any) -> None:
    """Checks the options that an `MLP` shares with the blocks."""
    check_count("mlp_features", layer.mlp_features)
    check_activation(layer.activation)
    check_flags(layer, "gated", "use_bias")
    check_precision(layer.precision)
    check_dtype(layer.dtype)


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class BlockOptions:
    """What a block computes. `BlockSpec` and the linen and NNX layers all inherit these fields.

    Attributes:
        num_kv_heads: fewer heads for keys and values, each serving a group of query heads.
        norm: "layer" or "rms".
        norm_first: whether each norm comes before its part, rather than after the residual sum.
        epsilon: what the norms add to the variance.
        activation: "gelu", which is the exact one, "gelu_tanh", "relu" or "silu".
        gated: whether the activation gates a second projection, as in SwiGLU and GeGLU.
        rope_theta: the base of rotary position embeddings, such as 10000. None is no RoPE.
        causal: whether a token sees only itself and those before it.
        window: `(left, right)`, how many tokens on either side each one sees.
        dropout_rate: for the outputs of attention and of the MLP.
        attention_dropout_rate: for attention's weights.
    """

    num_kv_heads: int | None = None
    norm: NormKind = "layer"
    norm_first: bool = False
    epsilon: float = 1e-6
    activation: Activation = "gelu"
    gated: bool = False
    rope_theta: float | None = None
    causal: bool = False
    window: Window | None = None
    dropout_rate: float = 0.0
    attention_dropout_rate: float = 0.0


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class LayerOptions(BlockOptions):
    """A block's options as a Flax layer, which also makes the parameters and keeps the cache.

    Attributes:
        use_bias: whether the projections and the layer norms have biases.
        decode: whether to keep keys and values, and attend to those of earlier calls.
        precision: a mode or a policy.
        dtype: of the activations and the result. None is the mode's. Parameters are fp32.
    """

    use_bias: bool = True
    decode: bool = False
    precision: PrecisionLike = None
    dtype: DTypeLike | None = None


@dataclasses.dataclass(unsafe_hash=True)  # Frozen, it could not share a base with Flax's layers.
class BlockSpec(BlockOptions):
    """A block's checked options, for the functional stack. Change one by `dataclasses.replace`."""

    num_heads: int
    attention_output_dropout_rate: float | None = None  # If it is not `dropout_rate`.

    def __post_init__(self) -> None:
        check_count("num_heads", self.num_heads)
        check_count("num_kv_heads", self.key_heads)
        if self.num_heads % self.key_heads:
            raise ValueError(
                f"num_heads={self.num_heads} must be a multiple of num_kv_heads={self.key_heads}, "
                "since each key head serves a group of query heads"
            )
        check_kind(self.norm)
        check_activation(self.activation)
        for name in "epsilon", *(["rope_theta"] if self.rope_theta is not None else []):
            self._set_number(name, "above 0", lambda x: 0 < x < math.inf)
        for name in "dropout_rate", "attention_dropout_rate", "attention_output_dropout_rate":
            if name != "attention_output_dropout_rate" or getattr(self, name) is not None:
                self._set_number(name, "from 0 to 1", lambda x: 0 <= x <= 1)
        check_flags(self, "norm_first", "gated", "causal")
        if self.window is not None:
            if not isinstance(self.window, tuple | list) or len(self.window) != 2:
                raise ValueError(
                    "window must be (left, right), the numbers of tokens that each one sees on "
                    f"either side, such as (128, 0); got {self.window!r}"
                )
            for side in self.window:
                check_count("each side of window", 0 if side is None else side, least=0)
            self.window = tuple(self.window)  # type: ignore[assignment]

    def _set_number(self, name: str, rule: str, holds: Callable[[float], bool]) -> None:
        """Checks a field, and makes a Python float of it so that the spec can be hashed."""
        value = getattr(self, name)
        is_number = isinstance(value, numbers.Real | jax.Array) and not isinstance(value, bool)
        if not (is_number and holds(float(value))):
            raise ValueError(f"{name} must be a number {rule}; got {value!r}")
        setattr(self, name, float(value))

    @classmethod
    def of(cls, layer: object) -> Self:
        """From the like-named attributes of a Flax layer."""
        names = [field.name for field in dataclasses.fields(cls) if hasattr(layer, field.name)]
        return cls(**{name: getattr(layer, name) for name in names})

    @property
    def key_heads(self) -> int:
        return self.num_heads if self.num_kv_heads is None else self.num_kv_heads

    @property
    def has_dropout(self) -> bool:
        rates = self.dropout_rate, self.attention_dropout_rate, self.attention_output_dropout_rate
        return any(rates)

    def head_dim(self, features: int) -> int:
        """The size of each head, for a model of this width."""
        check_count("features", features)
        if features % self.num_heads:
            raise ValueError(
                f"the {features} features must be a multiple of num_heads={self.num_heads}"
            )
        dim = features // self.num_heads
        if self.rope_theta is not None and dim % 2:
            raise ValueError(
                f"rope_theta turns pairs of features, but {features} features in "
                f"num_heads={self.num_heads} heads give each head {dim}, an odd number"
            )
        return dim

    def kernel_shapes(self, features: int, mlp_features: int) -> dict[str, Shape]:
        """(inputs, outputs) of each `Linear` in `BlockWeights`."""
        qkv = (self.num_heads + 2 * self.key_heads) * self.head_dim(features)
        up, down = mlp_shapes(features, mlp_features, self.gated)
        return {
            "qkv": (features, qkv),
            "attention_output": (features, features),
            "mlp_up": up,
            "mlp_down": down,
        }

    def check_decoding(self) -> None:
        if not self.causal:
            raise ValueError(
                "decode=True needs causal=True: a cache holds only earlier tokens, so it cannot "
                "give the result of attention that also looks ahead"
            )


def check_layer(layer: LayerOptions) -> None:
    """Checks the options of a block or a stack where it is built."""
    check_mlp(layer)
    check_flags(layer, "decode")
    spec = BlockSpec.of(layer)
    for field in dataclasses.fields(BlockOptions):  # A list would make the layer unhashable.
        object.__setattr__(layer, field.name, getattr(spec, field.name))
    if layer.decode:
        spec.check_decoding()


def check_stack(layer: Any) -> None:
    """Checks the options that only a stack has."""
    check_count("num_layers", layer.num_layers)
    check_remat(layer.remat)
    if layer.unroll is not None:
        check_flags(layer, "unroll")


def resolve_dtype(
    precision: PrecisionLike, dtype: DTypeLike | None, input_dtype: DTypeLike = jnp.float32
) -> tuple[Arithmetic, np.dtype]:
    """A call's arithmetic, and its activations' dtype: `dtype`, or else the mode's."""
    dtype = layer_dtype(dtype, precision)
    is_fp16 = dtype is not None and jnp.dtype(dtype) == jnp.float16
    arithmetic = Arithmetic.resolve(precision, fp16_operands=is_fp16)
    if dtype is None and arithmetic.policy == AUTO:  # As in Flax, with fp32 parameters.
        dtype = jnp.promote_types(input_dtype, jnp.float32)
    elif dtype is None:
        dtype = arithmetic.policy.forward.activation_dtype
    return arithmetic, jax.dtypes.canonicalize_dtype(dtype)


def cast_input(
    x: ArrayLike,
    precision: PrecisionLike,
    dtype: DTypeLike | None,
    *,
    features: int | None = None,
    is_sequence: bool = False,
) -> tuple[jax.Array, Arithmetic]:
    """A layer's input, checked and in the activations' dtype, and the call's arithmetic."""
    refuse_if_patched(
        "a fused block", "Build the model from fp16gemm's stand-ins for Flax's layers"
    )
    x = jnp.asarray(x)
    expected = f"({'batch, length' if is_sequence else '...'}, {features or 'features'})"
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"x must be floats of shape {expected}; got {x.dtype}. Embed ids first")
    has_rank = x.ndim == 3 if is_sequence else x.ndim > 0
    if not has_rank or features not in (None, x.shape[-1]):
        raise ValueError(f"x must have the shape {expected}; got {x.shape}")
    arithmetic, dtype = resolve_dtype(precision, dtype, x.dtype)
    return x.astype(dtype), arithmetic
