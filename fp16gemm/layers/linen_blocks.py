"""`MLP`, `TransformerBlock` and `Transformer` for linen, around the shared forward pass."""

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.typing import ArrayLike, DTypeLike

from ..core.dot import Arithmetic
from ..kernels.specs import Activation
from ..precision import PrecisionLike
from . import spec as specs
from .block import Tokens, run_mlp
from .cache import Cache, empty_cache
from .spec import BlockSpec, BlockWeights, LayerOptions, Linear, Norm, Remat
from .stack import run_lone_block, run_stacked


class _LinearWeights(nn.Module):
    shape: tuple[int, ...]  # (inputs, outputs), after any axis for the layer.
    use_bias: bool

    @nn.compact
    def __call__(self) -> Linear:
        kernel = self.param("kernel", specs.kernel_init, self.shape)
        if not self.use_bias:
            return Linear(kernel)
        shape = (*self.shape[:-2], self.shape[-1])
        return Linear(kernel, self.param("bias", nn.initializers.zeros, shape, jnp.float32))


class _NormWeights(nn.Module):
    shape: tuple[int, ...]
    use_bias: bool

    @nn.compact
    def __call__(self) -> Norm:
        scale = self.param("scale", nn.initializers.ones, self.shape, jnp.float32)
        if not self.use_bias:
            return Norm(scale)
        return Norm(scale, self.param("bias", nn.initializers.zeros, self.shape, jnp.float32))


class MLP(nn.Module):
    """Two dense layers with an activation between them, from (..., features) to the same shape.

    Attributes:
        mlp_features: the width of the hidden layer.
        activation: "gelu", which is the exact one, "gelu_tanh", "relu" or "silu".
        gated: whether the activation gates a second projection, as in SwiGLU and GeGLU.
        use_bias: whether both layers have a bias.
        precision: a mode or a policy.
        dtype: of the activations and the result. None is the mode's. Parameters are fp32.
    """

    mlp_features: int
    activation: Activation = "gelu"
    gated: bool = False
    use_bias: bool = True
    precision: PrecisionLike = None
    dtype: DTypeLike | None = None

    def __post_init__(self) -> None:
        specs.check_mlp(self)
        super().__post_init__()

    @nn.compact
    def __call__(self, x: ArrayLike) -> jax.Array:
        x, arithmetic = specs.cast_input(x, self.precision, self.dtype)
        up_shape, down_shape = specs.mlp_shapes(x.shape[-1], self.mlp_features, self.gated)
        up = _LinearWeights(up_shape, self.use_bias, name="up")()
        down = _LinearWeights(down_shape, self.use_bias, name="down")()
        return run_mlp(x, up, down, self.activation, self.gated, arithmetic)


class _Blocks(LayerOptions, nn.Module, kw_only=True):
    """The parameters and the state that a block and a stack have in common."""

    @nn.nowrap
    def _norm(self, name: str, shape: tuple[int, ...]) -> Norm:
        return _NormWeights(shape, self.use_bias and self.norm == "layer", name=name)()

    @nn.nowrap
    def _weights(self, layers: tuple[int, ...], features: int, mlp_features: int) -> BlockWeights:
        shapes = BlockSpec.of(self).kernel_shapes(features, mlp_features)
        return BlockWeights(
            attention_norm=self._norm("attention_norm", (*layers, features)),
            mlp_norm=self._norm("mlp_norm", (*layers, features)),
            **{
                name: _LinearWeights((*layers, *shape), self.use_bias, name=name)()
                for name, shape in shapes.items()
            },
        )

    @nn.nowrap
    def _input(self, x: ArrayLike) -> tuple[jax.Array, Arithmetic]:
        return specs.cast_input(x, self.precision, self.dtype, is_sequence=True)

    @nn.nowrap
    def _dropout_keys(self, layers: int, deterministic: bool) -> jax.Array | None:
        if deterministic or not BlockSpec.of(self).has_dropout:
            return None
        return jax.random.split(self.make_rng("dropout"), (layers, 3))

    @nn.nowrap
    def _load_cache(self, layers: int, x: jax.Array) -> Cache | None:
        """As in Flax's attention, `init` makes an empty cache of its input's size."""
        if not self.decode:
            return None
        if self.has_variable("cache", "filled"):
            return Cache(*(self.get_variable("cache", name) for name in Cache._fields))
        if not self.is_initializing():
            raise ValueError(
                "decode=True needs a cache, and the variables have none. Make it from an input "
                "as long as the output: cache = jax.jit(lambda x: model.init(key, x)['cache'])(x)"
            )
        self._store_cache(empty_cache(BlockSpec.of(self), layers, x.shape, x.dtype))
        return None

    @nn.nowrap
    def _store_cache(self, cache: Cache | None) -> None:
        for name, value in ({} if cache is None else cache._asdict()).items():
            self.put_variable("cache", name, value)


class TransformerBlock(_Blocks):
    """Self-attention and an MLP, each with a residual connection and a norm, on fused kernels.

    `Transformer` is faster than a row of these, since it also fuses across their borders.

    The other options are keywords, which `LayerOptions` and `BlockOptions` describe. With `decode`,
    `init` makes the "cache" collection, with room for as many tokens as its input has.

    Attributes:
        num_heads: the query heads, which divide the input's features among them.
        mlp_features: the width of the MLP's hidden layer.
    """

    num_heads: int
    mlp_features: int

    def __post_init__(self) -> None:
        specs.check_layer(self)
        super().__post_init__()

    @nn.compact
    def __call__(
        self,
        x: ArrayLike,
        segment_ids: jax.Array | None = None,
        positions: jax.Array | None = None,
        deterministic: bool = True,
    ) -> jax.Array:
        """Maps `x` of shape (batch, length, features) to that shape.

        Args:
            x: the tokens' vectors.
            segment_ids: integers, (batch, length). A token sees only those with its own id, so
                give padding and each packed sequence an id of its own.
            positions: integers, (batch, length), for RoPE. By default they count up from 0, or
                from where the cache ends.
            deterministic: False turns dropout on, with keys from the "dropout" stream.
        """
        x, arithmetic = self._input(x)
        y, cache = run_lone_block(
            BlockSpec.of(self),
            self._weights((), x.shape[-1], self.mlp_features),
            x,
            Tokens(segment_ids, positions),
            dropout_keys=self._dropout_keys(1, deterministic),
            cache=self._load_cache(1, x),
            precision=arithmetic,
        )
        self._store_cache(cache)
        return y


class Transformer(_Blocks):
    """A stack of `TransformerBlock`s, with their options. With `norm_first` it ends in a norm.

    The parameters are a block's, each with a leading axis for the layer, and `final_norm`.

    Attributes:
        num_layers: how many blocks.
        remat: whether the backward pass recomputes each block, to save memory. A policy from
            `jax.checkpoint_policies` says what it keeps all the same.
        unroll: False runs the blocks in a loop, which compiles in the time of one. True compiles
            each, and spares a GPU the loop's copies. None is True on a GPU without `remat`.
    """

    num_layers: int
    num_heads: int
    mlp_features: int
    remat: Remat = False
    unroll: bool | None = None

    def __post_init__(self) -> None:
        specs.check_stack(self)
        specs.check_layer(self)
        super().__post_init__()

    @nn.compact
    def __call__(
        self,
        x: ArrayLike,
        segment_ids: jax.Array | None = None,
        positions: jax.Array | None = None,
        deterministic: bool = True,
    ) -> jax.Array:
        """Maps `x` of shape (batch, length, features) to that shape, as `TransformerBlock` does."""
        x, arithmetic = self._input(x)
        y, cache = run_stacked(
            BlockSpec.of(self),
            self._weights((self.num_layers,), x.shape[-1], self.mlp_features),
            x,
            Tokens(segment_ids, positions),
            final_norm=self._norm("final_norm", x.shape[-1:]) if self.norm_first else None,
            dropout_keys=self._dropout_keys(self.num_layers, deterministic),
            cache=self._load_cache(self.num_layers, x),
            remat=self.remat,
            unroll=self.unroll,
            precision=arithmetic,
        )
        self._store_cache(cache)
        return y
