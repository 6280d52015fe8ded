"""`MLP`, `TransformerBlock` and `Transformer` for linen, around the shared forward pass."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
from flax import linen as nn
from jax.typing import ArrayLike, DTypeLike

from ..core.dot import Arithmetic
from ..kernels.specs import Activation
from ..ops.lora import Kernel
from ..precision import PrecisionLike
from . import params
from . import spec as specs
from .block import Tokens, run_mlp
from .cache import Cache, empty_cache
from .options import LayerOptions, Remat, WeightOptions, check_mlp, check_stack
from .spec import BlockSpec, BlockWeights, Linear, Norm
from .stack import run_lone_block, run_stacked


def _linear(layer: MLP | _Blocks, name: str, shape: tuple[int, ...]) -> Linear:
    """The parameters of a kernel of shape (inputs, outputs), after any axis for the layer."""
    scope: Any = layer.scope.push(name)  # type: ignore[union-attr]

    def param(name: str, init: Callable[..., jax.Array]) -> jax.Array:
        return scope.param(name, lambda key: init(key, shape, layer))

    kernel: Kernel = param("kernel", params.new_kernel)
    bias = None
    if layer.use_bias:
        bias = scope.param(
            "bias", nn.initializers.zeros, (*shape[:-2], shape[-1]), layer.param_dtype
        )
    if layer.lora_rank is not None:
        adapters = param("lora_a", params.new_lora_a), param("lora_b", params.new_lora_b)
        kernel = params.with_adapters(kernel, *adapters, layer.lora_alpha)  # type: ignore[arg-type]
    elif scope.has_variable("params", "lora_a"):
        raise ValueError(
            f"the parameters of {name} hold adapters, which a layer without lora_rank would "
            "ignore; give it lora_rank, or merge them with fp16gemm.linen.merge_lora"
        )
    return Linear(kernel, bias)


def _norm(layer: _Blocks, name: str, shape: tuple[int, ...]) -> Norm:
    scope: Any = layer.scope.push(name)  # type: ignore[union-attr]
    scale = scope.param("scale", nn.initializers.ones, shape, layer.param_dtype)
    if not specs.norm_has_bias(layer, name):
        return Norm(scale)
    return Norm(scale, scope.param("bias", nn.initializers.zeros, shape, layer.param_dtype))


class MLP(WeightOptions, nn.Module):
    """Two dense layers with an activation between them, from (..., features) to the same shape.

    It also takes the keywords of `WeightOptions`.

    Attributes:
        mlp_features: the width of the hidden layer.
        activation: as in `fp16gemm.mlp`. The default is the exact GELU.
        gated: whether the activation gates a second projection, as in SwiGLU and GeGLU.
        use_bias: whether both layers have a bias.
        precision: a mode or a policy.
        dtype: of the activations and the result. None is that of `use_precision`, or the mode's.
    """

    mlp_features: int
    activation: Activation = "gelu"
    gated: bool = False
    use_bias: bool = True
    precision: PrecisionLike = None
    dtype: DTypeLike | None = None

    def __post_init__(self) -> None:
        check_mlp(self)
        super().__post_init__()

    @nn.compact
    def __call__(self, x: ArrayLike) -> jax.Array:
        x, arithmetic = specs.cast_input(x, self.precision, self.dtype)
        up_shape, down_shape = specs.mlp_shapes(x.shape[-1], self.mlp_features, self.gated)
        up, down = _linear(self, "up", up_shape), _linear(self, "down", down_shape)
        return run_mlp(x, up, down, self.activation, self.gated, arithmetic)


class _Blocks(LayerOptions, nn.Module, kw_only=True):
    """The parameters and the state that a block and a stack have in common."""

    @nn.nowrap
    def _weights(self, layers: tuple[int, ...], features: int, mlp_features: int) -> BlockWeights:
        spec = BlockSpec.of(self)
        sizes, shapes = spec.norm_sizes(features), spec.kernel_shapes(features, mlp_features)
        weights: dict[str, Any] = {
            **{name: _norm(self, name, (*layers, size)) for name, size in sizes.items()},
            **{name: _linear(self, name, (*layers, *shape)) for name, shape in shapes.items()},
        }
        return BlockWeights(**weights)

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

    The other options are keywords, which `layers.options` describes. With `decode`,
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
        *,
        mask: jax.Array | None = None,
        bias: jax.Array | None = None,
        lengths: jax.Array | None = None,
    ) -> jax.Array:
        """Maps `x` of shape (batch, length, features) to that shape.

        Args:
            x: the tokens' vectors.
            segment_ids: integers, (batch, length). A token sees only those with its own id, so
                give padding and each packed sequence an id of its own.
            positions: integers, (batch, length), for RoPE. By default they count up from 0, or
                from where the cache ends.
            deterministic: False turns dropout on, with keys from the "dropout" stream.
            mask: true where a query may see a key, within what the other options allow. It
                broadcasts to (batch, heads, length, keys). A cache has `max_length` keys.
            bias: added to every layer's scores. It broadcasts like `mask`.
            lengths: integers, (batch,). Each row's later tokens are padding: no real token sees
                them, and a cache does not keep them.
        """
        x, arithmetic = self._input(x)
        y, cache = run_lone_block(
            BlockSpec.of(self),
            self._weights((), x.shape[-1], self.mlp_features),
            x,
            Tokens(segment_ids, positions, mask=mask, bias=bias, lengths=lengths),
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
        check_stack(self)
        specs.check_layer(self)
        super().__post_init__()

    @nn.compact
    def __call__(
        self,
        x: ArrayLike,
        segment_ids: jax.Array | None = None,
        positions: jax.Array | None = None,
        deterministic: bool = True,
        *,
        mask: jax.Array | None = None,
        bias: jax.Array | None = None,
        lengths: jax.Array | None = None,
    ) -> jax.Array:
        """Maps `x` of shape (batch, length, features) to that shape, as `TransformerBlock` does."""
        x, arithmetic = self._input(x)
        y, cache = run_stacked(
            BlockSpec.of(self),
            self._weights((self.num_layers,), x.shape[-1], self.mlp_features),
            x,
            Tokens(segment_ids, positions, mask=mask, bias=bias, lengths=lengths),
            final_norm=_norm(self, "final_norm", x.shape[-1:]) if self.norm_first else None,
            dropout_keys=self._dropout_keys(self.num_layers, deterministic),
            cache=self._load_cache(self.num_layers, x),
            remat=self.remat,
            unroll=self.unroll,
            precision=arithmetic,
        )
        self._store_cache(cache)
        return y
