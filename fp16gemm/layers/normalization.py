"""What Flax's LayerNorm and RMSNorm compute in a mode, in linen and in NNX."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx
from jax.typing import ArrayLike, DTypeLike

from ..core.dot import Arithmetic
from ..kernels.specs import NormKind
from ..ops.norm import norm
from ..ops.rows import can_merge
from ..precision import AUTO, PrecisionLike, layer_dtype


def is_ours_to_run(
    layer: linen.LayerNorm | linen.RMSNorm | nnx.LayerNorm | nnx.RMSNorm,
    precision: PrecisionLike,
    x: ArrayLike,
    mask: ArrayLike | None,
) -> bool:
    """Whether a mode is set, and the norm is the common one: of real numbers, on the last axis."""
    x, dtype = jnp.asarray(x), layer_dtype(layer.dtype, precision)
    dtypes = x.dtype, layer.param_dtype, x.dtype if dtype is None else dtype
    axes = (np.atleast_1d(each).tolist() for each in (layer.reduction_axes, layer.feature_axes))
    return (
        mask is None
        and layer.axis_name is None
        and getattr(layer, "force_float32_reductions", True)
        and all(each in ([-1], [x.ndim - 1]) for each in axes)
        and can_merge(x, 0)
        and all(jnp.issubdtype(dtype, jnp.floating) for dtype in dtypes)
        and Arithmetic.resolve(precision, fp16_operands=jnp.dtype(dtypes[-1]) == jnp.float16).policy
        != AUTO
    )


def in_layer_dtype(out: jax.Array, dtype: DTypeLike | None, precision: PrecisionLike) -> jax.Array:
    """The result of Flax's own norm, which knows nothing of `use_precision`."""
    dtype = layer_dtype(dtype, precision)
    return out if dtype is None or jnp.iscomplexobj(out) else out.astype(dtype)


def normalize(
    x: ArrayLike,
    scale: jax.Array | None,
    bias: jax.Array | None,
    *,
    kind: NormKind,
    epsilon: float,
    dtype: DTypeLike | None,
) -> jax.Array:
    """As in Flax, the result has `dtype`, or else the widest of the arguments' dtypes."""
    x = jnp.asarray(x)
    if dtype is None:
        dtype = jnp.result_type(*(each for each in (x, scale, bias) if each is not None))
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    x = x.astype(dtype) if dtype == jnp.float64 else x
    return norm(x, scale, bias, kind=kind, epsilon=epsilon, dtype=dtype)
