"""`MLP`, `TransformerBlock` and `Transformer` for NNX: parameters around the shared forward pass.

The options, the parameters' names and their shapes are those of the linen layers.
"""

from __future__ import annotations

import dataclasses
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from ..kernels.specs import Activation
from ..precision import PrecisionLike
from . import params
from . import spec as specs
from .block import Tokens, run_mlp
from .cache import Cache, empty_cache
from .options import BlockOptions, LayerOptions, Remat, WeightOptions, check_mlp, check_stack
from .spec import BlockSpec, BlockWeights, Linear, Norm
from .stack import run_lone_block, run_stacked

Model = TypeVar("Model", bound=nnx.Module)


def _zeros(shape: tuple[int, ...], dtype: DTypeLike, wanted: bool) -> nnx.Param[jax.Array] | None:
    return nnx.Param(jnp.zeros(shape, dtype)) if wanted else nnx.data(None)


def _make_static(layer: nnx.Module, *names: str) -> None:
    """NNX takes an option that came as an array for data, which jit would trace and grad train."""
    for name in names:
        setattr(layer, name, nnx.static(getattr(layer, name)))


class _LinearWeights(nnx.Module):
    def __init__(self, shape: tuple[int, ...], layer: MLP | _Blocks, rngs: nnx.Rngs) -> None:
        key = rngs.params()
        self.kernel: nnx.Variable[jax.Array] = nnx.Param(params.new_kernel(key, shape, layer))
        self.bias = _zeros((*shape[:-2], shape[-1]), layer.param_dtype, layer.use_bias)
        if layer.lora_rank is not None:
            key = jax.random.fold_in(key, 1)  # A new draw would change the kernels that follow.
            self.lora_a = nnx.LoRAParam(params.new_lora_a(key, shape, layer))
            self.lora_b = nnx.LoRAParam(params.new_lora_b(key, shape, layer))

    def read(self, layer: WeightOptions) -> Linear:
        kernel: Any = self.kernel[...]
        if hasattr(self, "lora_a"):
            kernel = params.with_adapters(
                kernel, self.lora_a[...], self.lora_b[...], layer.lora_alpha
            )
        return Linear(kernel, None if self.bias is None else self.bias[...])


class _NormWeights(nnx.Module):
    def __init__(self, name: str, shape: tuple[int, ...], layer: _Blocks) -> None:
        self.scale = nnx.Param(jnp.ones(shape, layer.param_dtype))
        self.bias = _zeros(shape, layer.param_dtype, specs.norm_has_bias(layer, name))

    def read(self) -> Norm:
        return Norm(self.scale[...], None if self.bias is None else self.bias[...])


def merge_lora(model: Model, *, dtype: DTypeLike | None = None) -> Model:
    """A copy of a model in which the blocks have their adapters added to their kernels.

    Args:
        model: a block or an `MLP`, or any module that holds some.
        dtype: of the merged kernels. The default, fp32, rounds nothing of the adapters away.
    """
    if isinstance(model, nnx.State):
        raise TypeError("merge_lora takes the model, since a state does not record lora_alpha")
    model = nnx.clone(model)
    for _, layer in nnx.iter_modules(model):
        if not isinstance(layer, WeightOptions) or layer.lora_rank is None:
            continue
        for _, linear in nnx.iter_children(layer):
            if isinstance(linear, _LinearWeights):
                linear.kernel = linear.kernel.replace(
                    params.merged(linear.read(layer).kernel, dtype)
                )
                del linear.lora_a, linear.lora_b
        layer.lora_rank = layer.lora_alpha = None
    return model


@dataclasses.dataclass(eq=False, repr=False)
class MLP(nnx.Module, WeightOptions):
    """Two dense layers with an activation between them, from (..., features) to the same shape.

    Args:
        features: the width of the input and of the result.
        mlp_features: the width of the hidden layer.
        activation: as in `fp16gemm.mlp`. The default is the exact GELU.
        gated: whether the activation gates a second projection, as in SwiGLU and GeGLU.
        use_bias: whether both layers have a bias.
        precision: a mode or a policy.
        dtype: of the activations and the result. None is that of `use_precision`, or the mode's.
        rngs: for the parameters. The other keywords are those of `WeightOptions`.
    """

    features: int
    mlp_features: int
    _: dataclasses.KW_ONLY
    activation: Activation = "gelu"
    gated: bool = False
    use_bias: bool = True
    precision: PrecisionLike = None
    dtype: DTypeLike | None = None
    rngs: dataclasses.InitVar[nnx.Rngs]

    def __post_init__(self, rngs: nnx.Rngs) -> None:
        check_mlp(self)
        _make_static(self, "lora_alpha")
        shapes = specs.mlp_shapes(self.features, self.mlp_features, self.gated)
        self.up, self.down = (_LinearWeights(shape, self, rngs) for shape in shapes)

    def __call__(self, x: ArrayLike) -> jax.Array:
        x, arithmetic = specs.cast_input(x, self.precision, self.dtype, features=self.features)
        up, down = self.up.read(self), self.down.read(self)
        return run_mlp(x, up, down, self.activation, self.gated, arithmetic)


@dataclasses.dataclass(eq=False, repr=False)
class _Blocks(nnx.Module, LayerOptions):
    """The parameters and the state that a block and a stack have in common."""

    features: int

    def _build(self, layers: tuple[int, ...], mlp_features: int, rngs: nnx.Rngs) -> None:
        specs.check_layer(self)
        _make_static(self, "lora_alpha", *(own.name for own in dataclasses.fields(BlockOptions)))
        spec, self.deterministic = BlockSpec.of(self), False
        for name, shape in spec.kernel_shapes(self.features, mlp_features).items():
            setattr(self, name, _LinearWeights((*layers, *shape), self, rngs))
        for name, size in spec.norm_sizes(self.features).items():
            setattr(self, name, _NormWeights(name, (*layers, size), self))
        self.rngs: Any = rngs.dropout.fork() if spec.has_dropout else nnx.data(None)
        self.cache: nnx.Dict | None = nnx.data(None)

    def _weights(self) -> BlockWeights:
        held = {name: getattr(self, name) for name in BlockWeights._fields if hasattr(self, name)}
        return BlockWeights(
            **{name: own.read() if "norm" in name else own.read(self) for name, own in held.items()}
        )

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
            deterministic: whether dropout is off. As in `nnx.Dropout`, it is on until `eval()`.
            mask: true where a query may see a key, within what the other options allow. It
                broadcasts to (batch, heads, length, keys). A cache has `max_length` keys.
            bias: added to every layer's scores. It broadcasts like `mask`.
            lengths: integers, (batch,). Each row's later tokens are padding: no real token sees
                them, and a cache does not keep them.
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
        tokens = Tokens(segment_ids, positions, mask=mask, bias=bias, lengths=lengths)
        args = BlockSpec.of(self), self._weights(), x, tokens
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
        check_stack(self)
        self._build((self.num_layers,), self.mlp_features, rngs)
        final_norm = _NormWeights("final_norm", (self.features,), self)
        self.final_norm = final_norm if self.norm_first else nnx.data(None)

    def _run(self, *args: Any, **options: Any) -> tuple[jax.Array, Cache | None]:
        norm = None if self.final_norm is None else self.final_norm.read()
        return run_stacked(*args, final_norm=norm, remat=self.remat, unroll=self.unroll, **options)
