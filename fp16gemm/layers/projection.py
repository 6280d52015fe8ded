"""What Flax's dense layers and its Einsum compute, given their parameters."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ..core.dot import Arithmetic, dot_general
from ..core.einsum import einsum, spell_out
from ..ops.dense import dense
from ..ops.rows import can_merge
from ..precision import AUTO, PrecisionLike, widen
from ..transform.fuse import fused
from . import hooks


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _rounded(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """`x` with the values of `dtype`, in its own dtype. Its gradient is not rounded."""
    return x.astype(dtype).astype(x.dtype)


_rounded.defjvp(lambda dtype, primals, tangents: (_rounded(primals[0], dtype), tangents[0]))


def _is_16_bit(x: jax.Array) -> bool:
    return x.dtype in (jnp.float16, jnp.bfloat16)


def uncast_bias(
    stored: jax.Array | None, promoted: jax.Array | None, is_plain_cast: bool
) -> jax.Array | None:
    """The bias to add. A cast to 16 bits is left out, since its gradient could overflow there."""
    if stored is None or promoted is None or not (is_plain_cast and _is_16_bit(promoted)):
        return promoted
    return jnp.asarray(stored)


def add_bias(out: jax.Array, bias: jax.Array, dtype: DTypeLike) -> jax.Array:
    """`out + bias.astype(dtype)`, with the bias's gradient summed in fp32, across devices too."""
    if dtype not in (jnp.float16, jnp.bfloat16):
        return out + bias
    return (widen(out) + _rounded(widen(bias), dtype)).astype(jnp.result_type(out, dtype))


def _product_and_bias(
    product: Callable[[jax.Array, jax.Array, PrecisionLike], jax.Array],
    hook: Callable[..., jax.Array],
    precision: PrecisionLike,
    *operands: Any,
) -> jax.Array:
    """`product(inputs, kernel, precision) + bias`, where `product` calls the layer's `hook`."""
    policy = Arithmetic.of(precision, *operands[:2]).policy
    is_ours = hook in (dot_general, einsum)

    def layer(inputs: jax.Array, kernel: jax.Array, bias: jax.Array | None) -> jax.Array:
        call = functools.partial(product, inputs, kernel)
        out = call(precision) if is_ours else hooks.run_hook(hook, call, precision, inputs, kernel)
        return out if bias is None else add_bias(out, bias, kernel.dtype)

    # What finds the dense layers in a wrapped function finds this one, in whatever layout.
    return (fused(layer) if is_ours and policy != AUTO else layer)(*operands)


def project(
    inputs: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None,
    *,
    axis: Sequence[int] = (-1,),
    batch_axes: int = 0,
    hook: Callable[..., jax.Array],
    precision: PrecisionLike,
    **hook_options: Any,
) -> jax.Array:
    """A Flax layer's product and bias, as one fused operation where it can be.

    Args:
        inputs: in the layer's dtype.
        kernel: (batch..., summed..., features...), in that dtype.
        bias: (batch..., features...), from `uncast_bias`.
        axis: the axes of `inputs` that are summed.
        batch_axes: how many leading axes `inputs` shares with the kernel.
        hook: the layer's `dot_general`.
        precision: the layer's.
        **hook_options: NNX's `out_sharding` and `preferred_element_type`.
    """
    policy = Arithmetic.of(precision, inputs, kernel).policy
    hooks.check_unpatched(policy)
    summed = tuple(sorted(a + inputs.ndim if a < 0 else a for a in axis))
    kept = inputs.ndim - len(summed)
    features = kernel.shape[batch_axes + len(summed) :]
    if (  # The usual layout needs no search.
        hook is dot_general
        and all(option is None for option in hook_options.values())
        and batch_axes == 0
        and summed == tuple(range(kept, inputs.ndim))
        and inputs.shape[kept:] == kernel.shape[: len(summed)]
        and inputs.dtype == kernel.dtype
        and jnp.issubdtype(inputs.dtype, jnp.floating)
        and policy != AUTO
        and can_merge(inputs, kept)
        and can_merge(kernel, len(summed))
    ):
        depth, width = math.prod(inputs.shape[kept:]), math.prod(features)
        out = dense(
            inputs.reshape(*inputs.shape[:kept], depth),
            kernel.reshape(depth, width),
            None if bias is None else bias.reshape(width),
            precision=precision,
        )
        return out.reshape(inputs.shape[:kept] + features)

    batch = tuple(range(batch_axes))
    dims = (summed, tuple(range(batch_axes, batch_axes + len(summed)))), (batch, batch)

    def product(inputs: jax.Array, kernel: jax.Array, precision: PrecisionLike) -> jax.Array:
        return hook(inputs, kernel, dims, precision=precision, **hook_options)

    if bias is not None:
        bias = bias.reshape(inputs.shape[:batch_axes] + (1,) * (kept - batch_axes) + features)
    return _product_and_bias(product, hook, precision, inputs, kernel, bias)


def project_einsum(
    subscripts: str,
    inputs: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None = None,
    *,
    hook: Callable[..., jax.Array] = einsum,
    precision: PrecisionLike,
    **hook_options: Any,
) -> jax.Array:
    """Like `project`, for a product given by subscripts. `hook` is the layer's `einsum_op`."""
    hooks.check_unpatched(Arithmetic.of(precision, inputs, kernel).policy)

    def product(inputs: jax.Array, kernel: jax.Array, precision: PrecisionLike) -> jax.Array:
        return hook(subscripts, inputs, kernel, precision=precision, **hook_options)

    if bias is not None:
        (_, kernel_labels), output = spell_out(subscripts, [inputs.shape, kernel.shape])
        sizes = dict(zip(kernel_labels, kernel.shape, strict=True))
        bias = bias.reshape([sizes.get(label, 1) for label in output])
    return _product_and_bias(product, hook, precision, inputs, kernel, bias)
