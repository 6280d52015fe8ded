"""A kernel with LoRA's adapters, which `dense` and `mlp` take wherever they take a plain one.

The adapters' product is added to the kernel before the GEMM. That is a pass over the weights, where
`x @ kernel + x @ a @ b` would be two more over the activations, and it keeps the bias and the
activation fused. The adapters' gradients come from thin products, never from the kernel's gradient.
"""

import functools
from typing import Any, NamedTuple, TypeAlias

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike

from ..core.dot import Arithmetic, dot_general
from ..dispatch.select import select
from ..dispatch.table import ADAPTERS
from ..kernels.specs import LinearCall
from ..precision import Mode, widen
from ..runtime.card import target_card
from ..sharding.rule import axes_in_type


class Adapted(NamedTuple):
    """It stands for `base + a @ b`."""

    base: jax.Array  # (inputs, outputs)
    a: jax.Array  # (inputs, rank)
    b: jax.Array  # (rank, outputs)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape


Kernel: TypeAlias = jax.Array | Adapted


def cast(kernel: Kernel, dtype: DTypeLike) -> Kernel:
    """A base keeps its dtype until it is merged, so that no copy of it is saved."""
    if isinstance(kernel, Adapted):
        return kernel._replace(a=kernel.a.astype(dtype), b=kernel.b.astype(dtype))
    return kernel.astype(dtype)


def labels(kernel: Kernel, label: str) -> Any:
    """The `Axes` labels of its arrays, given that of a plain kernel."""
    return (label, label[:1], "_" + label[1:]) if isinstance(kernel, Adapted) else label


def _matmul(x: jax.Array, kernel: jax.Array, arithmetic: Arithmetic) -> jax.Array:
    """If an explicit mesh splits the summed axis, every device gets the whole sum."""
    left, right = jax.typeof(x), jax.typeof(kernel)
    (rows, summed), (_, *columns) = axes_in_type(left), axes_in_type(right)
    spec = jax.P(*(axes or None for axes in (rows, *columns)))
    out_sharding = left.sharding.update(spec=spec) if summed else None
    return dot_general(x, kernel, (((1,), (0,)), ((), ())), arithmetic, out_sharding=out_sharding)


def _thin(arithmetic: Arithmetic) -> Arithmetic:
    """fp8's tiles are wider than an adapter."""
    return arithmetic.without(Mode.FP8, "LoRA's adapters")


def merged(kernel: Kernel, arithmetic: Arithmetic) -> jax.Array:
    """The plain kernel that a GEMM multiplies by."""
    if not isinstance(kernel, Adapted):
        return kernel
    update = _matmul(kernel.a, kernel.b, _thin(arithmetic))
    return (widen(kernel.base) + widen(update)).astype(update.dtype)


def merged_again(kernel: Kernel, cotangent: jax.Array, arithmetic: Arithmetic) -> jax.Array:
    """For the backward pass. XLA would keep the forward pass's, a copy of all weights, instead."""
    if isinstance(kernel, Adapted):
        kernel = kernel._replace(a=lax.optimization_barrier((kernel.a, cotangent))[0])
    return merged(kernel, arithmetic)


def _through_adapters(
    x: jax.Array, a: jax.Array, b: jax.Array, arithmetic: Arithmetic
) -> jax.Array:
    return _matmul(_matmul(x, a, _thin(arithmetic)), b, _thin(arithmetic))


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _adapted_product(x: jax.Array, kernel: Adapted, arithmetic: Arithmetic) -> jax.Array:
    return _matmul(x, merged(kernel, arithmetic), arithmetic)


@functools.partial(_adapted_product.defjvp, symbolic_zeros=True)
def _adapted_jvp(
    arithmetic: Arithmetic, primals: Any, tangents: Any
) -> tuple[jax.Array, jax.Array]:
    (x, kernel), (x_dot, dot) = primals, tangents
    terms = [
        (x_dot, lambda: _matmul(x_dot, merged(kernel, arithmetic), arithmetic)),
        (dot.base, lambda: _matmul(x, dot.base.astype(x.dtype), arithmetic)),
        (dot.a, lambda: _through_adapters(x, dot.a, kernel.b, arithmetic)),
        (dot.b, lambda: _through_adapters(x, kernel.a, dot.b, arithmetic)),
    ]
    moving = [term() for tangent, term in terms if not isinstance(tangent, SymbolicZero)]
    return _adapted_product(x, kernel, arithmetic), functools.reduce(lax.add, moving)


def product(x: jax.Array, kernel: Kernel, arithmetic: Arithmetic) -> jax.Array:
    """`x @ kernel` in plain JAX, for `x` of shape (rows, inputs)."""
    if isinstance(kernel, Adapted):
        return _adapted_product(x, kernel, arithmetic)
    return _matmul(x, kernel, arithmetic)


def _adapter_gradients(
    x: jax.Array, a: jax.Array, b: jax.Array, cotangent: jax.Array, arithmetic: Arithmetic
) -> tuple[jax.Array, jax.Array]:
    call = LinearCall(arithmetic.policy, x.dtype, len(x), (a.shape, b.shape))
    selection = select(ADAPTERS, call, arithmetic.request, target_card())
    if selection.is_fused:
        return selection.implementation.load()(x, a, b, cotangent, arithmetic.policy.weight_grad)
    through = functools.partial(_through_adapters, x, arithmetic=arithmetic)
    return jax.vjp(through, a, b)[1](cotangent)


def gradient(
    kernel: Kernel, whole: jax.Array, x: jax.Array, cotangent: jax.Array, arithmetic: Arithmetic
) -> Kernel:
    """The gradient of `kernel` in `x @ kernel`, for a fused operation's `backward`.

    Args:
        kernel: a plain or an adapted one.
        whole: `x.T @ cotangent`. Only the base's gradient reads it, so it is dropped if that is.
        x: (rows, inputs).
        cotangent: (rows, outputs).
        arithmetic: the layer's.
    """
    if not isinstance(kernel, Adapted):
        return whole
    grads = _adapter_gradients(x, kernel.a, kernel.b, cotangent, _thin(arithmetic))
    return Adapted(whole.astype(kernel.base.dtype), *grads)
