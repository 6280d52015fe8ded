"""The first values of the blocks' parameters, and LoRA's adapters, for linen and NNX alike."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx
from jax.typing import DTypeLike

from ..ops.checks import as_positive
from ..ops.lora import Adapted, Kernel
from ..precision import check_dtype, wide_dtype
from .options import WeightOptions


def _layer_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(range(len(shape) - 2))


def new_kernel(key: jax.Array, shape: tuple[int, ...], options: WeightOptions) -> Any:
    """For a shape (inputs, outputs), after any axis for the layer."""
    init, dtype = options.kernel_init, options.param_dtype
    if init is None:
        return jax.nn.initializers.lecun_normal(batch_axis=_layer_axes(shape))(key, shape, dtype)
    if len(shape) == 2:
        return init(key, shape, dtype)

    def one_layer(key: jax.Array) -> Any:
        if isinstance(kernel := init(key, shape[1:], dtype), nnx.VariableMetadata):
            raise ValueError(
                "a Transformer's kernel_init cannot carry NNX's metadata, since its kernels have "
                "an axis for the layer; split them with fp16gemm.partition_specs"
            )
        return kernel

    stacked = jax.vmap(one_layer)(jax.random.split(key, shape[0]))
    return linen.meta.add_axis(stacked, 0, {linen.PARTITION_NAME: None})


def new_lora_a(key: jax.Array, shape: tuple[int, ...], options: WeightOptions) -> jax.Array:
    """For a kernel of this shape. As in `nnx.LoRA`, it starts random and `lora_b` at zero."""
    init = jax.nn.initializers.he_uniform(batch_axis=_layer_axes(shape))
    dtype = wide_dtype(options.param_dtype)
    return init(key, (*shape[:-1], options.lora_rank), dtype)


def new_lora_b(key: jax.Array, shape: tuple[int, ...], options: WeightOptions) -> jax.Array:
    dtype = wide_dtype(options.param_dtype)
    return jnp.zeros((*shape[:-2], options.lora_rank, shape[-1]), dtype)


def with_adapters(kernel: jax.Array, a: jax.Array, b: jax.Array, alpha: float | None) -> Adapted:
    return Adapted(kernel, a, b if alpha is None else b * (alpha / a.shape[-1]))


def merged(kernel: Kernel, dtype: DTypeLike | None) -> jax.Array:
    """The kernel with its adapters' product added, in `dtype` or else in at least fp32."""
    check_dtype(dtype)
    if not isinstance(kernel, Adapted):
        return kernel
    total = kernel.base.astype(kernel.a.dtype) + jnp.matmul(kernel.a, kernel.b, precision="highest")
    return total if dtype is None else total.astype(dtype)


def merge_linen_lora(
    params: Mapping[str, Any], *, lora_alpha: float | None, dtype: DTypeLike | None = None
) -> dict[str, Any]:
    """The parameters with LoRA's adapters added to their kernels, for layers without `lora_rank`.

    Args:
        params: those of a block, or of any model that holds blocks.
        lora_alpha: the layers' own. Parameters do not record it, so it has no default.
        dtype: of the merged kernels. The default, fp32, rounds nothing of the adapters away.
    """
    alpha = None if lora_alpha is None else as_positive("lora_alpha", lora_alpha)

    def merge(tree: Any) -> Any:
        if not isinstance(tree, Mapping):
            return tree
        if not {"kernel", "lora_a", "lora_b"} <= tree.keys():
            return {name: merge(own) for name, own in tree.items()}
        rest = dict(tree)
        a, b = rest.pop("lora_a"), rest.pop("lora_b")
        # The kernel may be in one of Flax's boxes, which stays.
        kernel = jax.tree.map(
            lambda w: merged(with_adapters(w, a, b, alpha), dtype), rest["kernel"]
        )
        return rest | {"kernel": kernel}

    return merge(params)
