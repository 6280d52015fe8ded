"""The checked options and the weights of a transformer block, apart from any Flax API."""

import dataclasses
import math
import numbers
from typing import Any, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from ..core.dot import Arithmetic
from ..ops.activation import check_activation
from ..ops.checks import as_positive, as_rate, as_soft_cap, check_truth
from ..ops.lora import Kernel
from ..ops.norm import check_kind
from ..ops.rope import check_frequencies
from ..precision import AUTO, PrecisionLike, layer_dtype, wide_dtype
from .hooks import refuse_if_patched
from .options import BlockOptions, LayerOptions, check_count, check_mlp

Shape: TypeAlias = tuple[int, int]


class Linear(NamedTuple):
    kernel: Kernel  # (inputs, outputs)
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
    query_norm: Norm | None = None  # With `qk_norm`. Its scale has the size of a head.
    key_norm: Norm | None = None


def mlp_shapes(features: int, mlp_features: int, gated: bool) -> tuple[Shape, Shape]:
    """Of the up and the down kernel."""
    check_count("features", features)
    return (features, mlp_features * (2 if gated else 1)), (mlp_features, features)


def _is_list(value: object) -> bool:
    return isinstance(value, tuple | list)


def _is_window_list(window: Any) -> bool:
    """A list of windows holds no bare number, so `[2, 2]` is one window."""
    return _is_list(window) and not any(isinstance(side, numbers.Number) for side in window)


def _as_window(window: Any) -> tuple[int | None, ...] | None:
    if window is None:
        return None
    if not _is_list(window) or len(window) != 2:
        raise ValueError(
            "window must be (left, right), the numbers of tokens that each one sees on either "
            f"side, such as (128, 0), or a list of such pairs and Nones; got {window!r}"
        )
    for side in window:
        check_count("each side of window", 0 if side is None else side, least=0)
    return tuple(window)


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
        check_truth(
            norm_first=self.norm_first, gated=self.gated, causal=self.causal, qk_norm=self.qk_norm
        )
        if not isinstance(self.tensor_axis, str | None):
            raise ValueError(f"tensor_axis must name one mesh axis; got {self.tensor_axis!r}")
        # Numbers become Python's and lists become tuples, so that the spec can be hashed.
        self.epsilon = as_positive("epsilon", self.epsilon)
        for name in "dropout_rate", "attention_dropout_rate":
            setattr(self, name, as_rate(name, getattr(self, name)))
        self.soft_cap = as_soft_cap(self.soft_cap)
        optional = {"attention_scale": as_positive, "attention_output_dropout_rate": as_rate}
        for name, convert in optional.items():
            if (value := getattr(self, name)) is not None:
                setattr(self, name, convert(name, value))
        self._check_lists()
        if self.head_dim is not None:
            check_count("head_dim", self.head_dim)
            self._check_rope(self.head_dim, f"head_dim={self.head_dim} gives each head")

    def _check_lists(self) -> None:
        window: Any = self.window
        theta: Any = self.rope_theta
        for name, value in ("window", window), ("rope_theta", theta):
            if _is_list(value) and not value:
                raise ValueError(f"{name} is an empty list; give one entry or more, or None")
        windows: Any = tuple(map(_as_window, window if _is_window_list(window) else [window]))
        thetas = tuple(
            None if each is None else as_positive("rope_theta", each)
            for each in (theta if _is_list(theta) else [theta])
        )
        self.window = windows if len(set(windows)) > 1 else windows[0]
        self.rope_theta = thetas if len(set(thetas)) > 1 else thetas[0]
        if self.rope_frequencies is not None:
            self.rope_frequencies = check_frequencies("rope_frequencies", self.rope_frequencies)
            if self.rope_theta is not None:
                raise ValueError("rope_frequencies takes the place of rope_theta; give only one")

    def _check_rope(self, dim: int, source: str) -> None:
        if self.rope_theta is not None and dim % 2:
            raise ValueError(
                f"rope_theta turns pairs of features, but {source} {dim}, an odd number"
            )
        if self.rope_frequencies is not None and 2 * np.size(self.rope_frequencies) > dim:
            raise ValueError(
                f"rope_frequencies turns {np.size(self.rope_frequencies)} pairs of features, "
                f"but {source} only {dim} features"
            )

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

    @property
    def has_rope(self) -> bool:
        return self.rope_theta is not None or self.rope_frequencies is not None

    def _lists(self) -> dict[str, Any]:
        """The options that differ from layer to layer."""
        is_list = {"window": _is_window_list(self.window), "rope_theta": _is_list(self.rope_theta)}
        return {name: getattr(self, name) for name in is_list if is_list[name]}

    @property
    def period(self) -> int:
        """After how many layers the options repeat."""
        return math.lcm(*map(len, self._lists().values()))

    def for_layer(self, layer: int) -> Self:
        """One layer's options, with no list among them."""
        own = {name: values[layer % len(values)] for name, values in self._lists().items()}
        return dataclasses.replace(self, **own)

    def check_layers(self, count: int) -> None:
        for name, values in self._lists().items():
            if len(values) > count:
                raise ValueError(f"{name} lists {len(values)} layers, but the model has {count}")

    def head_size(self, features: int) -> int:
        """`head_dim` or its default, for a model of this width."""
        check_count("features", features)
        if self.head_dim is not None:
            return self.head_dim
        if features % self.num_heads:
            raise ValueError(
                f"the {features} features must be a multiple of num_heads={self.num_heads}, "
                "unless you give head_dim"
            )
        dim = features // self.num_heads
        self._check_rope(
            dim, f"{features} features in num_heads={self.num_heads} heads give each head"
        )
        return dim

    def norm_sizes(self, features: int) -> dict[str, int]:
        """Of each `Norm` in `BlockWeights`."""
        of_heads = dict.fromkeys(
            ["query_norm", "key_norm"] * self.qk_norm, self.head_size(features)
        )
        return {"attention_norm": features, "mlp_norm": features, **of_heads}

    def kernel_shapes(self, features: int, mlp_features: int) -> dict[str, Shape]:
        """(inputs, outputs) of each `Linear` in `BlockWeights`."""
        dim = self.head_size(features)
        up, down = mlp_shapes(features, mlp_features, self.gated)
        return {
            "qkv": (features, (self.num_heads + 2 * self.key_heads) * dim),
            "attention_output": (self.num_heads * dim, features),
            "mlp_up": up,
            "mlp_down": down,
        }

    def check_decoding(self) -> None:
        if not self.causal:
            raise ValueError(
                "decode=True needs causal=True: a cache holds only earlier tokens, so it cannot "
                "give the result of attention that also looks ahead"
            )


def norm_has_bias(layer: LayerOptions, name: str) -> bool:
    """QK-norm is always an RMSNorm."""
    return layer.use_bias and layer.norm == "layer" and name not in ("query_norm", "key_norm")


def check_layer(layer: LayerOptions) -> None:
    """Checks the options of a block or a stack where it is built."""
    check_mlp(layer)
    check_truth(decode=layer.decode)
    spec = BlockSpec.of(layer)
    spec.check_layers(getattr(layer, "num_layers", 1))
    for field in dataclasses.fields(BlockOptions):  # A list would make the layer unhashable.
        object.__setattr__(layer, field.name, getattr(spec, field.name))
    if layer.decode:
        spec.check_decoding()


def resolve_dtype(
    precision: PrecisionLike, dtype: DTypeLike | None, input_dtype: DTypeLike = jnp.float32
) -> tuple[Arithmetic, np.dtype]:
    """A call's arithmetic, and its activations' dtype: `dtype`, or else the mode's."""
    dtype = layer_dtype(dtype, precision)
    is_fp16 = dtype is not None and jnp.dtype(dtype) == jnp.float16
    arithmetic = Arithmetic.resolve(precision, fp16_operands=is_fp16)
    if dtype is None and arithmetic.policy == AUTO:  # As in Flax, with fp32 parameters.
        dtype = wide_dtype(input_dtype)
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
