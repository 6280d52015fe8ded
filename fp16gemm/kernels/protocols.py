"""The functions that each operation calls. The type checker holds every kernel to them."""

from collections.abc import Sequence
from typing import Any, Protocol

from jax import Array
from jax.typing import DTypeLike

from ..numerics.dropout import DropoutSeeds
from ..numerics.shapes import DimensionNumbers
from ..precision import Mode
from .specs import (
    Activation,
    Angles,
    AttentionInputs,
    AttentionSpec,
    LossInputs,
    LossSpec,
    LossTerms,
    Masks,
    NormInputs,
    NormSpec,
    RopeSpec,
    Statistics,
    Targets,
)


class ProductKernel(Protocol):
    def __call__(
        self,
        lhs: Array,
        rhs: Array,
        dims: DimensionNumbers,
        mode: Mode,
        dtype: DTypeLike,
        out_sharding: Any = None,
    ) -> Array:
        """`dot_general` in a mode. Only those made of XLA's dots are given an `out_sharding`."""


class AttentionKernels(Protocol):
    def forward(
        self, spec: AttentionSpec, inputs: AttentionInputs, masks: Masks
    ) -> tuple[Array, Statistics]:
        """The output, (batch, T, heads, value_dim), in the dtype that the inputs share."""

    def backward(
        self,
        spec: AttentionSpec,
        inputs: AttentionInputs,
        masks: Masks,
        out: Array,
        statistics: Statistics,
        cotangent: Array,
    ) -> tuple[AttentionInputs, Array | None]:
        """The gradients of `inputs`, and of the bias if it is learned."""


class LinearKernels(Protocol):
    """A dense layer's products, with what an MLP does between two layers.

    `x` is (rows, inputs), `kernel` (inputs, outputs) and `cotangent` (rows, outputs). A hidden
    layer or its gradient is `Any`, as fp8's kernels may pass it on in a form of their own.
    """

    def linear(self, x: Any, kernel: Array, bias: Array | None, mode: Mode) -> Array:
        """`x @ kernel + bias`."""

    def input_grad(self, cotangent: Any, kernel: Array, mode: Mode) -> Array:
        """`cotangent @ kernel.T`."""

    def weight_grads(self, pairs: Sequence[tuple[Any, Any]], mode: Mode) -> list[Array]:
        """`x.T @ cotangent` for each pair."""

    def weight_and_bias_grads(self, x: Array, cotangent: Array, mode: Mode) -> tuple[Array, Array]:
        """`x.T @ cotangent`, and the cotangent's column sums in fp32."""

    def linear_activation(
        self,
        x: Array,
        kernel: Array,
        bias: Array | None,
        kind: Activation,
        mode: Mode,
        saves: bool,
        /,
    ) -> tuple[Array, Array | None]:
        """`activation(x @ kernel + bias)` and, if it `saves`, the activation's slope there."""

    def activation_input_grad(
        self, cotangent: Array, kernel: Array, slope: Array, mode: Mode
    ) -> tuple[Any, Array]:
        """`(cotangent @ kernel.T) * slope`, and its column sums in fp32."""

    def linear_gate(
        self,
        x: Array,
        kernel: Array,
        bias: Array | None,
        kind: Activation,
        mode: Mode,
        saves: bool,
        /,
    ) -> tuple[Any, Array | None]:
        """The gated activation of `x @ kernel + bias` and, if it `saves`, `x @ kernel`."""

    def gate_input_grad(
        self,
        cotangent: Array,
        kernel: Array,
        both: Array,
        bias: Array | None,
        kind: Activation,
        mode: Mode,
        /,
    ) -> tuple[Any, Any, Array | None]:
        """The hidden layer again, and the gradients of `both` and of `bias`."""


class RoundingKernels(LinearKernels, Protocol):
    def rounded_activation(
        self, x: Array, kernel: Array, bias: Array | None, activation: Activation
    ) -> tuple[Any, Array]:
        """`linear_activation` for rows that fill whole tiles, with its result only in fp8."""


class AdapterKernel(Protocol):
    def __call__(
        self, x: Array, a: Array, b: Array, cotangent: Array, mode: Mode
    ) -> tuple[Array, Array]:
        """The gradients of LoRA's `a` and `b` in `x @ a @ b`."""


class ActivationKernels(Protocol):
    def activate(
        self, product: Array, bias: Array | None, activation: Activation, with_slope: bool
    ) -> tuple[Array, Array | None]:
        """`activation(product + bias)`, and the slope there if it is wanted."""

    def times_slope_at(self, x: Array, activation: Activation, cotangent: Array) -> Array: ...


class NormKernels(Protocol):
    def forward(self, spec: NormSpec, inputs: NormInputs, seeds: DropoutSeeds | None) -> list[Any]:
        """The normalised rows, their argument if the spec asks for it, and their statistics."""

    def backward(
        self,
        spec: NormSpec,
        inputs: NormInputs,
        seeds: DropoutSeeds | None,
        total: Array | None,
        statistics: Array,
        cotangents: tuple[Array, ...],
        total_cotangent: Array | None,
    ) -> NormInputs:
        """The gradients of `inputs`, for the sum of one or two cotangents of the result."""


class RopeKernels(Protocol):
    def forward(
        self, spec: RopeSpec, x: Array, scales: Array | None, angles: Angles | None
    ) -> Array:
        """Normalises and turns the first heads of (batch, length, heads, dim). Others stay."""

    def backward(
        self,
        spec: RopeSpec,
        x: Array,
        scales: Array | None,
        angles: Angles | None,
        cotangent: Array,
    ) -> tuple[Array, Array | None]:
        """The gradients of `x` and `scales`."""


class LossKernels(Protocol):
    def forward(self, spec: LossSpec, inputs: LossInputs, targets: Targets) -> LossTerms: ...

    def backward(
        self,
        spec: LossSpec,
        inputs: LossInputs,
        targets: Targets,
        largest: Array,
        cotangent: LossTerms,
    ) -> LossInputs:
        """The gradients of `inputs`."""
