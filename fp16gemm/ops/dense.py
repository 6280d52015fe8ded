"""A dense layer, with the bias fused into its product."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ..core import fusion
from ..core.axes import Axes
from ..core.dot import Arithmetic
from ..core.primitive import vary_alike
from ..dispatch.select import KernelTable
from ..dispatch.table import DENSE, FP8_DENSE
from ..kernels.protocols import LinearKernels
from ..kernels.specs import LinearCall
from ..precision import Mode, PrecisionLike, widen
from . import lora
from .lora import Kernel
from .rows import as_rows, check_shapes


def add_bias(x: jax.Array, bias: jax.Array) -> jax.Array:
    """`x + bias` in `x`'s dtype. The bias's gradient is summed in fp32, across devices too."""
    x, bias = vary_alike(x, widen(bias))
    return x + jnp.broadcast_to(bias, x.shape, out_sharding=_sharding_of(x)).astype(x.dtype)


def _sharding_of(x: jax.Array) -> jax.sharding.NamedSharding | None:
    sharding = jax.typeof(x).sharding
    return sharding if any(sharding.spec.partitions) else None


class _Inputs(NamedTuple):
    x: jax.Array  # (rows, inputs)
    kernel: Kernel  # (inputs, outputs)
    bias: jax.Array | None  # (outputs,)


@dataclasses.dataclass(frozen=True)
class _Dense(fusion.FusedOp[LinearKernels]):
    arithmetic: Arithmetic

    @property
    def table(self) -> KernelTable[LinearCall, Any]:
        return FP8_DENSE if Mode.FP8 in self.arithmetic.policy.modes else DENSE

    def axes(self, inputs: _Inputs) -> Axes:
        return Axes(
            inputs={"x": "bk", "kernel": lora.labels(inputs.kernel, "kn"), "bias": "+n"},
            context="",
            output="bn",
            saved="",
        )

    def describe(self, inputs: _Inputs, context: tuple[()]) -> LinearCall:
        x, kernel, _ = inputs
        return LinearCall(self.arithmetic.policy, x.dtype, x.shape[0], (kernel.shape,))

    def reference(
        self, inputs: _Inputs, context: tuple[()], saves: bool
    ) -> tuple[jax.Array, tuple[()]]:
        out = lora.product(inputs.x, inputs.kernel, self.arithmetic)
        return out if inputs.bias is None else add_bias(out, inputs.bias), ()

    def forward(
        self, kernels: LinearKernels, inputs: _Inputs, context: tuple[()], saves: bool
    ) -> tuple[jax.Array, tuple[()]]:
        kernel = lora.merged(inputs.kernel, self.arithmetic)
        return kernels.linear(inputs.x, kernel, inputs.bias, self.arithmetic.policy.forward), ()

    def backward(
        self,
        kernels: LinearKernels,
        inputs: _Inputs,
        context: tuple[()],
        saved: tuple[()],
        cotangent: jax.Array,
    ) -> _Inputs:
        (x, kernel, bias), policy = inputs, self.arithmetic.policy
        plain = lora.merged_again(kernel, cotangent, self.arithmetic)
        x_grad, bias_grad = kernels.input_grad(cotangent, plain, policy.input_grad), None
        if bias is None:
            (grad,) = kernels.weight_grads([(x, cotangent)], policy.weight_grad)
        elif isinstance(kernel, lora.Adapted):  # Apart, so that a frozen base's GEMM can go.
            (grad,) = kernels.weight_grads([(x, cotangent)], policy.weight_grad)
            bias_grad = cotangent.sum(axis=0, dtype=jnp.float32).astype(bias.dtype)
        else:
            grad, sums = kernels.weight_and_bias_grads(x, cotangent, policy.weight_grad)
            bias_grad = sums.astype(bias.dtype)
        return _Inputs(
            x_grad, lora.gradient(kernel, grad, x, cotangent, self.arithmetic), bias_grad
        )


def dense(
    x: jax.Array,
    kernel: Kernel,
    bias: jax.Array | None = None,
    *,
    precision: PrecisionLike | Arithmetic = None,
) -> jax.Array:
    """`x @ kernel + bias`.

    Args:
        x: (..., inputs). Kernels need it in the mode's dtype.
        kernel: (inputs, outputs). It is cast to `x`'s dtype, as by a Flax layer with that `dtype`.
        bias: (outputs,). Its gradient is summed in fp32.
        precision: a mode or a policy.

    Returns:
        (..., outputs), in `x`'s dtype.
    """
    width = kernel.shape[-1:]
    check_shapes(x, kernel=(kernel, x.shape[-1:] + width), bias=(bias, width))
    inputs = _Inputs(as_rows(x), lora.cast(kernel, x.dtype), bias)
    return fusion.run(_Dense(Arithmetic.of(precision, x)), inputs).reshape(x.shape[:-1] + width)
