"""The activations, and GELU as an operation of its own for models that call it between layers."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ..core import fusion
from ..core.axes import Axes
from ..core.dot import Arithmetic
from ..dispatch.table import ACTIVATION
from ..kernels.protocols import ActivationKernels
from ..kernels.specs import Activation, ActivationCall
from ..messages import unknown_name
from ..precision import AUTO, widen
from .rows import as_rows, can_merge

ACTIVATIONS: dict[Activation, Callable[[jax.Array], jax.Array]] = {
    "gelu": lambda x: x * (0.5 + 0.5 * jax.lax.erf(x * 0.5**0.5)),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "maximum": lambda x: jnp.maximum(x, 0),  # As ReLU, but its slope at 0 is a half.
    "silu": jax.nn.silu,
}


def check_activation(name: str) -> Activation:
    if name not in ACTIVATIONS:
        raise unknown_name("activation", str(name), ACTIVATIONS)
    return name  # type: ignore[return-value]


@dataclasses.dataclass(frozen=True)
class _Activate(fusion.ModelessOp[ActivationKernels]):
    """Of a matrix. It saves nothing: finding the slope again costs less than storing it."""

    activation: Activation

    table = ACTIVATION

    def axes(self, x: jax.Array) -> Axes:
        return Axes(inputs="bn", context="", output="bn", saved="")

    def describe(self, x: jax.Array, context: tuple[()]) -> ActivationCall:
        return ActivationCall(self.activation, x.dtype, *x.shape)

    def reference(
        self, x: jax.Array, context: tuple[()], saves: bool
    ) -> tuple[jax.Array, tuple[()]]:
        return ACTIVATIONS[self.activation](widen(x)).astype(x.dtype), ()

    def forward(
        self, kernels: ActivationKernels, x: jax.Array, context: tuple[()], saves: bool
    ) -> tuple[jax.Array, tuple[()]]:
        return kernels.activate(x, None, self.activation, with_slope=False)[0], ()

    def backward(
        self,
        kernels: ActivationKernels,
        x: jax.Array,
        context: tuple[()],
        saved: tuple[()],
        cotangent: jax.Array,
    ) -> jax.Array:
        return kernels.times_slope_at(x, self.activation, cotangent)


def gelu(x: ArrayLike, approximate: bool = True) -> jax.Array:
    """`jax.nn.gelu`. Once a mode is set, a 16-bit array's is computed in fp32, on our kernel.

    Args:
        x: (..., features).
        approximate: whether to use the tanh form, rather than the exact one.
    """
    dtype = getattr(x, "dtype", None)
    if dtype not in (jnp.float16, jnp.bfloat16) or jnp.ndim(x) < 2:
        return jax.nn.gelu(x, approximate)
    x = jnp.asarray(x)
    if Arithmetic.of(None, x).policy == AUTO or not can_merge(x, x.ndim - 1):
        return jax.nn.gelu(x, approximate)
    op = _Activate("gelu_tanh" if approximate else "gelu")
    return fusion.run(op, as_rows(x)).reshape(x.shape)
