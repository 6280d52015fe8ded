"""`MLP`, `TransformerBlock` and `Transformer` for NNX: parameters around the shared forward pass.

The options, the parameters' names and their shapes are those of the linen layers.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from ..kernels.specs import Activation
from ..precision import PrecisionLike
from . import spec as specs
from .block import Tokens, run_mlp
from .cache import Cache, empty_cache
from .spec import BlockSpec, BlockWeights, LayerOptions, Linear, Norm, Remat
from .stack import run_lone_block, run_stacked


def _zeros(shape: tuple[int, ...], wanted: bool) -> nnx.Param[jax.Array] | None:
    return nnx.Param(jnp.zeros(shape, jnp.float32)) if wanted else nnx.data(None)


class _LinearWeights(nnx.Module):
    def __init__(self, shape: tuple[int, ...], use_bias: bool, rngs: nnx.Rngs) -> None:
        self.kernel = nnx.Param(specs.kernel_init(rngs.params(), shape))
        self.bias = _zeros((*shape[:-2], shape[-1]), use_bias)

    def read(self) -> Linear:
        return Linear(self.kernel[...], None if self.bias is None else self.bias[...])


class _NormWeights(nnx.Module):
    def __init__(self, shape: tuple[int, ...], use_bias: bool) -> None:
        self.scale = nnx.Param(jnp.ones(shape, jnp.float32))
        self.bias = _zeros(shape, use_bias)

    def read(self) -> Norm:
        return Norm(self.scale[...], None if self.bias is None else self.bias[...])


class MLP(nnx.Module):
    """Two dense layers with an activation between them, from (..., features) to the same shape.

    Args:
        features: the width of the input and of the result.
        mlp_features: the width of the hidden layer.
        activation: "gelu", which is the exact one, "gelu_tanh", "relu" or "silu".
        gated: whether the activation gates a second projection, as in SwiGLU and GeGLU.
        use_bias: whether both layers have a bias.
        precision: a mode or a policy.
        dtype: of the activations and the result. None is the mode's. Parameters are fp32.
        rngs: for the parameters.
    """

    def __init__(
        self,
        features: int,
        mlp_features: int,
        *,
        activation: Activation = "gelu",
        gated: bool = False,
        use_bias: bool = True,
        precision: PrecisionLike = None,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.features, self.activation, self.gated = features, activation, gated
        self.precision, self.dtype = precision, dtype
        self.mlp_features, self.use_bias = mlp_features, use_bias
        specs.check_mlp(self)
        up_shape, down_shape = specs.mlp_shapes(features, mlp_features, gated)
        self.up = _LinearWeights(up_shape, use_bias, rngs)
        self.down = _LinearWeights(down_shape, use_bias, rngs)

    def __call__(self, x: ArrayLike) -> jax.Array:
        x, arithmetic = specs.cast_input(x, self.precision, self.dtype, features=self.features)
        return run_mlp(x, self.up.read(), self.down.read(), self.activation, self.gated, arithmetic)


@dataclasses.dataclass(eq=False, repr=False)
class _Blocks(nnx.Module, LayerOptions):
    """The parameters and the state that a block and a stack have in common."""

    features: int

    def _build(self, layers: tuple[int, ...], mlp_features: int, rngs: nnx.Rngs) -> None:
        specs.check_layer(self)
        spec, self.deterministic = BlockSpec.of(self), False
        self.qkv, self.attention_output, self.mlp_up, self.mlp_down = (
            _LinearWeights((*layers, *shape), self.use_bias, rngs)
            for shape in spec.kernel_shapes(self.features, mlp_features).values()
        )
        self.attention_norm, self.mlp_norm = self._norm(layers), self._norm(layers)
        self.rngs: Any = rngs.dropout.fork() if spec.has_dropout else nnx.data(None)
        self.cache: nnx.Dict | None = nnx.data(None)

    def _norm(self, layers: tuple[int, ...]) -> _NormWeights:
        return _NormWeights((*layers, self.features), self.use_bias and self.norm == "layer")

    def _layers(self) -> int:
        return getattr(self, "num_layers", 1)

    def init_cache(self, input_shape: tuple[int, ...], dtype: DTypeLike | None = None) -> None:
        """Makes an empty cache for decoding.

        Args:
            input_shape: (batch, max_length, features), of all the inputs to come put together.
            dtype: of the cached keys and values. By default that of the activations.
        """
        spec = BlockSpec.of(self)
        spec.check_decoding()
        _, dtype = specs.resolve_dtype(self.precision, self.dtype if dtype is None else dtype)
        empty = empty_cache(spec, self._layers(), tuple(input_shape), dtype)
        self.cache = nnx.Dict({name: nnx.Cache(x) for name, x in empty._asdict().items()})

    def set_view(
        self,
        deterministic: bool | None = None,
        decode: bool | None = None,
        batch_size: int | None = None,
        max_length: int | None = None,
    ) -> None:
        """What `nnx.view` calls.

        Args:
            deterministic: whether dropout is off.
            decode: whether calls use the cache.
            batch_size: with `max_length`, the size of a new cache.
            max_length: likewise.
        """
        if deterministic is not None:
            self.deterministic = deterministic
        if decode is not None:
            self.decode = decode
        if (batch_size is None) != (max_length is None):
            raise ValueError(f"a cache needs both its sizes; got {batch_size=} and {max_length=}")
        if self.decode and batch_size is not None and max_length is not None:
            self.init_cache((batch_size, max_length, self.features))

    def _run(self, *args: Any, **options: Any) -> tuple[jax.Array, Cache | None]:
        return run_lone_block(*args, **options)

    def __call__(
        self,
        x: ArrayLike,
        segment_ids: jax.Array | None = None,
        positions: jax.Array | None = None,
        deterministic: bool | None = None,
    ) -> jax.Array:
        """Maps `x` of shape (batch, length, features) to that shape.

        Args:
            x: the tokens' vectors.
            segment_ids: integers, (batch, length). A token sees only those with its own id, so
                give padding and each packed sequence an id of its own.
            positions: integers, (batch, length), for RoPE. By default they count up from 0, or
                from where the cache ends.
            deterministic: whether dropout is off. As in `nnx.Dropout`, it is on until `eval()`.
        """
        x, arithmetic = specs.cast_input(
            x, self.precision, self.dtype, features=self.features, is_sequence=True
        )
        keys, cache = None, None
        deterministic = self.deterministic if deterministic is None else deterministic
        if BlockSpec.of(self).has_dropout and not deterministic:
            if self.rngs is None:
                raise ValueError("this layer was built with no dropout, so it has no keys for it")
            keys = jax.random.split(self.rngs(), (self._layers(), 3))
        if self.decode:
            if self.cache is None:
                raise ValueError(
                    "decode=True needs a cache: call init_cache((batch, max_length, features))"
                )
            cache = Cache(*(self.cache[name][...] for name in Cache._fields))
        weights = BlockWeights(*(getattr(self, name).read() for name in BlockWeights._fields))
        args = BlockSpec.of(self), weights, x, Tokens(segment_ids, positions)
        y, cache = self._run(*args, dropout_keys=keys, cache=cache, precision=arithmetic)
        if self.cache is not None and cache is not None:
            for name, value in cache._asdict().items():
                self.cache[name][...] = value
        return y


@dataclasses.dataclass(eq=False, repr=False)
class TransformerBlock(_Blocks):
    """Self-attention and an MLP, each with a residual connection and a norm, on fused kernels.

    It takes `features`, the width of its input, then the options of `linen.TransformerBlock`, and
    `rngs`. With `decode`, call `init_cache` first. `Transformer` is faster than a row of these,
    since it also fuses across their borders.
    """

    num_heads: int
    mlp_features: int
    _: dataclasses.KW_ONLY
    rngs: dataclasses.InitVar[nnx.Rngs]

    def __post_init__(self, rngs: nnx.Rngs) -> None:
        self._build((), self.mlp_features, rngs)


@dataclasses.dataclass(eq=False, repr=False)
class Transformer(_Blocks):
    """A stack of `TransformerBlock`s. With `norm_first` it ends in a norm.

    The parameters are a block's, each with a leading axis for the layer, and `final_norm`.

    Args:
        features: the width of the input and of the result.
        num_layers: how many blocks.
        num_heads: each block's query heads.
        mlp_features: the width of each MLP's hidden layer.
        remat: whether the backward pass recomputes each block, to save memory. A policy from
            `jax.checkpoint_policies` says what it keeps all the same.
        unroll: False runs the blocks in a loop, which compiles in the time of one. True compiles
            each, and spares a GPU the loop's copies. None is True on a GPU without `remat`.
        rngs: for the parameters and dropout. The other keywords are `TransformerBlock`'s.
    """

    num_layers: int
    num_heads: int
    mlp_features: int
    _: dataclasses.KW_ONLY
    remat: Remat = False
    unroll: bool | None = None
    rngs: dataclasses.InitVar[nnx.Rngs]

    def __post_init__(self, rngs: nnx.Rngs) -> None:
        specs.check_stack(self)
        self._build((self.num_layers,), self.mlp_features, rngs)
        self.final_norm = self._norm(()) if self.norm_first else nnx.data(None)

    def _run(self, *args: Any, **options: Any) -> tuple[jax.Array, Cache | None]:
        norm = None if self.final_norm is None else self.final_norm.read()
        return run_stacked(*args, final_norm=norm, remat=self.remat, unroll=self.unroll, **options)
