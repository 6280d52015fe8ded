"""A transformer's feed-forward part: two products, with an activation fused between them."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from ..core import fusion
from ..core.axes import Axes, gather_weights
from ..core.dot import Arithmetic
from ..core.unfused import PART_SCOPE
from ..dispatch import table as tables
from ..dispatch.select import KernelTable
from ..kernels.cuda.fp8.fp8_dense import Layers
from ..kernels.cuda.fp8.fp8_tiles import Operand, Side, reference_tiles
from ..kernels.protocols import LinearKernels
from ..kernels.specs import Activation, LinearCall
from ..numerics.fp8 import RUN
from ..numerics.shapes import is_symbolic, pad_to
from ..precision import Mode, PrecisionLike, widen
from ..sharding.rule import shape_of_shard
from . import lora
from .activation import ACTIVATIONS, check_activation
from .checks import check_truth
from .dense import dense
from .lora import Adapted, Kernel
from .rows import as_rows, check_shapes

Saved: TypeAlias = tuple[Any, ...]
_REPAYS_PADDING = 1024  # Rows, and units of the hidden layer.


class _Inputs(NamedTuple):
    x: jax.Array  # (rows, features)
    up_kernel: (
        Kernel  # (features, inner). With a gate, (features, 2 · inner) or (features, 2, inner).
    )
    up_bias: jax.Array | None  # As wide as `up_kernel`.
    down_kernel: Kernel  # (inner, outputs)


def _axes(inputs: _Inputs, columns: str, inner: str) -> Axes:
    """Given the labels of the first product's columns, and of the hidden layer's."""
    labels = {
        "x": "b",
        "up_kernel": lora.labels(inputs.up_kernel, "_" + columns),
        "up_bias": columns,
        "down_kernel": lora.labels(inputs.down_kernel, inner),
    }
    return Axes(labels, context="", output="b", saved="b" + columns)


@dataclasses.dataclass(frozen=True)
class _Mlp(fusion.FusedOp[LinearKernels]):
    """It saves the hidden layer and the activation's slope, which leaves backward a multiply."""

    arithmetic: Arithmetic
    activation: Activation
    gated: ClassVar[bool] = False

    @property
    def has_fp8(self) -> bool:
        return Mode.FP8 in self.arithmetic.policy.modes

    @property
    def table(self) -> KernelTable[LinearCall, Any]:
        return tables.FP8_MLP if self.has_fp8 else tables.MLP

    def axes(self, inputs: _Inputs) -> Axes:
        return _axes(inputs, "i", "i")

    def describe(self, inputs: _Inputs, context: tuple[()]) -> LinearCall:
        x, (features, *columns) = inputs.x, inputs.up_kernel.shape
        kernels = (features, math.prod(columns)), inputs.down_kernel.shape
        return LinearCall(
            self.arithmetic.policy, x.dtype, x.shape[0], kernels, self.activation, self.gated
        )

    def product(self, x: jax.Array, kernel: Kernel, part: int) -> jax.Array:
        with jax.named_scope(f"{PART_SCOPE}{part}"):
            return lora.product(x, kernel, self.arithmetic)

    def merged(self, inputs: _Inputs) -> tuple[Any, ...]:
        """The inputs as the kernels take them."""
        x, up, bias, down = inputs
        return x, lora.merged(up, self.arithmetic), bias, lora.merged(down, self.arithmetic)

    def reference(
        self, inputs: _Inputs, context: tuple[()], saves: bool
    ) -> tuple[jax.Array, Saved]:
        x, up, bias, down = inputs
        before, activate = (
            _widen_and_add(self.product(x, up, 0), bias),
            ACTIVATIONS[self.activation],
        )
        hidden = activate(before).astype(x.dtype)
        if not saves:
            return self.product(hidden, down, 1), ()
        _, slope = jax.jvp(activate, (before,), (jnp.ones_like(before),))
        return self.product(hidden, down, 1), (hidden, slope.astype(x.dtype))

    def forward(
        self, kernels: LinearKernels, inputs: _Inputs, context: tuple[()], saves: bool
    ) -> tuple[jax.Array, Saved]:
        (x, up, bias, down), mode = self.merged(inputs), self.arithmetic.policy.forward
        hidden, slope = kernels.linear_activation(x, up, bias, self.activation, mode, saves)
        return kernels.linear(hidden, down, None, mode), (hidden, slope) if saves else ()

    def inner_grads(
        self, kernels: LinearKernels, inputs: _Inputs, saved: Saved, cotangent: jax.Array
    ) -> tuple[Any, Any, Any]:
        """The hidden layer, and the gradients of the first product and of its bias."""
        (hidden, slope), mode = saved, self.arithmetic.policy.input_grad
        down = lora.merged_again(inputs.down_kernel, cotangent, self.arithmetic)
        grad, bias_grad = kernels.activation_input_grad(cotangent, down, slope, mode)
        return hidden, grad, bias_grad

    def backward(
        self,
        kernels: LinearKernels,
        inputs: _Inputs,
        context: tuple[()],
        saved: Saved,
        cotangent: jax.Array,
    ) -> _Inputs:
        (x, up, bias, down), policy = inputs, self.arithmetic.policy
        hidden, inner_grad, bias_grad = self.inner_grads(kernels, inputs, saved, cotangent)
        pairs = (x, inner_grad), (hidden, cotangent)
        up_grad, down_grad = kernels.weight_grads(pairs, policy.weight_grad)
        plain = lora.merged_again(up, inner_grad, self.arithmetic)
        return _Inputs(
            kernels.input_grad(inner_grad, plain, policy.input_grad),
            lora.gradient(up, up_grad, x, inner_grad, self.arithmetic),
            None if bias is None else bias_grad.astype(bias.dtype),
            lora.gradient(down, down_grad, hidden, cotangent, self.arithmetic),
        )


@dataclasses.dataclass(frozen=True)
class _GatedMlp(_Mlp):
    """It saves only the first product. The backward kernel makes the hidden layer again."""

    gated = True

    @property
    def table(self) -> KernelTable[LinearCall, Any]:
        return tables.FP8_GATED_MLP if self.has_fp8 else tables.GATED_MLP

    def axes(self, inputs: _Inputs) -> Axes:
        """Cutting the inner axis would part the gates from what they multiply."""
        return _axes(inputs, "", "")

    def halves(self, both: jax.Array) -> Sequence[jax.Array]:
        return jnp.split(both, 2, axis=-1)

    def reference(
        self, inputs: _Inputs, context: tuple[()], saves: bool
    ) -> tuple[jax.Array, Saved]:
        x, up, bias, down = inputs
        both = self.product(x, up, 0)
        gate, value = self.halves(_widen_and_add(both, bias))
        hidden = (ACTIVATIONS[self.activation](gate) * value).astype(x.dtype)
        return self.product(hidden, down, 1), (both,) if saves else ()

    def forward(
        self, kernels: LinearKernels, inputs: _Inputs, context: tuple[()], saves: bool
    ) -> tuple[jax.Array, Saved]:
        (x, up, bias, down), mode = self.merged(inputs), self.arithmetic.policy.forward
        hidden, both = kernels.linear_gate(x, up, bias, self.activation, mode, saves)
        return kernels.linear(hidden, down, None, mode), (both,) if saves else ()

    def inner_grads(
        self, kernels: LinearKernels, inputs: _Inputs, saved: Saved, cotangent: jax.Array
    ) -> tuple[Any, Any, Any]:
        mode = self.arithmetic.policy.input_grad
        down = lora.merged_again(inputs.down_kernel, cotangent, self.arithmetic)
        if isinstance(kernels, Layers) and any(isinstance(own, Adapted) for own in inputs):
            kernels = dataclasses.replace(kernels, rounds_gate_grads=False)  # Adapters read bf16.
        return kernels.gate_input_grad(
            cotangent, down, saved[0], inputs.up_bias, self.activation, mode
        )


def _joined(tree: Any) -> Any:
    """Each (..., 2, inner) as (..., 2 · inner). An adapter's `a` has no such axes."""
    if isinstance(tree, Adapted):
        return Adapted(_joined(tree.base), tree.a, _joined(tree.b))
    return jax.tree.map(lambda x: jax.lax.collapse(x, x.ndim - 2), tree)


@dataclasses.dataclass(frozen=True)
class _StackedGatedMlp(_GatedMlp):
    """Gates and values are stacked, as (..., 2, inner), so that a mesh can cut the inner axis."""

    def axes(self, inputs: _Inputs) -> Axes:
        return _axes(inputs, "_i", "i")

    def halves(self, both: jax.Array) -> Sequence[jax.Array]:
        return jnp.unstack(both, axis=1)

    def _as_joined(self, inputs: _Inputs) -> _Inputs:
        return inputs._replace(up_kernel=_joined(inputs.up_kernel), up_bias=_joined(inputs.up_bias))

    def forward(
        self, kernels: LinearKernels, inputs: _Inputs, context: tuple[()], saves: bool
    ) -> tuple[jax.Array, Saved]:
        out, saved = super().forward(kernels, self._as_joined(inputs), context, saves)
        return out, tuple(both.reshape(len(both), 2, -1) for both in saved)

    def backward(
        self,
        kernels: LinearKernels,
        inputs: _Inputs,
        context: tuple[()],
        saved: Saved,
        cotangent: jax.Array,
    ) -> _Inputs:
        grads = super().backward(
            kernels, self._as_joined(inputs), context, _joined(saved), cotangent
        )
        return jax.tree.map(lambda grad, like: grad.reshape(like.shape), grads, inputs)


@dataclasses.dataclass(frozen=True)
class _RoundedMlp(_Mlp):
    """In fp8, the hidden layer never reaches memory in bf16. It is saved as fp8 tiles."""

    def suits(self, inputs: _Inputs) -> bool:
        """Whether fp8's kernels would take the call, and each device would get whole tiles."""
        arrays: Any = inputs.x, inputs.up_kernel, inputs.down_kernel
        if any(isinstance(x, Adapted) or is_symbolic(x.shape) for x in arrays):
            return False
        call = self.describe(inputs, ())
        if self.table.refusal(call) or any(self.table.entries[0].unsupported(call)):
            return False
        sides = [side for x in arrays for side in shape_of_shard(x)]
        # An automatic mesh does not say what it will split, so the batch must allow for all of it.
        mesh = jax.typeof(inputs.x).sharding.mesh
        pieces = math.prod(mesh.shape[axis] for axis in mesh.auto_axes)
        return sides[0] % (RUN * pieces) == 0 and not any(side % RUN for side in sides)

    @property
    def table(self) -> KernelTable[LinearCall, Any]:
        return tables.ROUNDED_MLP

    def reference(
        self, inputs: _Inputs, context: tuple[()], saves: bool
    ) -> tuple[jax.Array, Saved]:
        out, saved = super().reference(inputs, context, saves)
        if not saves:
            return out, ()
        hidden, slope = saved
        return out, (reference_tiles(hidden[None], Side.LEFT, by_columns=True)[0], slope)

    def forward(
        self, kernels: Any, inputs: _Inputs, context: tuple[()], saves: bool
    ) -> tuple[jax.Array, Saved]:
        x, up, bias, down = inputs
        hidden, slope = kernels.rounded_activation(x, up, bias, self.activation)
        out = kernels.linear(hidden, down, None, Mode.FP8)
        return out, (hidden.by_columns.tiles[0], slope) if saves else ()

    def inner_grads(
        self, kernels: LinearKernels, inputs: _Inputs, saved: Saved, cotangent: jax.Array
    ) -> tuple[Any, Any, jax.Array]:
        tiles, grad, bias_grad = super().inner_grads(kernels, inputs, saved, cotangent)
        return Operand(tiles[None], by_columns=True), grad, bias_grad


def _widen_and_add(x: jax.Array, bias: jax.Array | None) -> jax.Array:
    x = widen(x)
    return x if bias is None else x + bias[None].astype(x.dtype)


def _with_whole_tiles(inputs: _Inputs, arithmetic: Arithmetic, gated: bool) -> _Inputs:
    """Pads a large hidden layer with units that are always zero, to a width that kernels like.

    Rows that start inside a cache line cost the GEMMs an eighth of their speed. The padding is free
    where the weights are cast anyway, but it would move a split weight between devices.
    """
    x, up, bias, down = inputs
    if isinstance(up, Adapted) or isinstance(down, Adapted) or is_symbolic(x.shape + down.shape):
        return inputs
    inner, sharding = len(down), jax.typeof(down).sharding
    may_be_split = (
        sharding.mesh.auto_axes or any(sharding.spec) or any(jax.typeof(up).sharding.spec)
    )
    has_kernels = set(arithmetic.policy.modes) <= set(tables.FUSED_MODES)
    padding = -inner % (RUN if Mode.FP8 in arithmetic.policy.modes else 64)
    if not padding or min(len(x), inner) < _REPAYS_PADDING or may_be_split or not has_kernels:
        return inputs

    def widened(columns: jax.Array) -> jax.Array:
        halves = columns.reshape(-1, 1 + gated, inner)
        padded = pad_to(halves, (len(halves), 1 + gated, inner + padding))
        return padded.reshape(*columns.shape[:-1], -1)

    down = pad_to(down, (inner + padding, down.shape[1]))
    return _Inputs(x, widened(up), jax.tree.map(widened, bias), down)


def mlp(
    x: jax.Array,
    up_kernel: Kernel,
    up_bias: jax.Array | None,
    down_kernel: Kernel,
    *,
    activation: Activation = "gelu",
    gated: bool = False,
    precision: PrecisionLike | Arithmetic = None,
) -> jax.Array:
    """`activation(x @ up_kernel + up_bias) @ down_kernel`, with the activation in fp32.

    Args:
        x: (..., features). Kernels need it in the mode's dtype.
        up_kernel: (features, inner), or with `gated` (features, 2 · inner). To split a gated one
            over a mesh, give it as (features, 2, inner).
        up_bias: as wide as `up_kernel`, or None.
        down_kernel: (inner, outputs). Both kernels are cast to `x`'s dtype.
        activation: "gelu", which is the exact one, "gelu_tanh", "relu", "silu", or "maximum",
            which is `jnp.maximum(x, 0)`: ReLU with a slope of a half at 0.
        gated: whether the activation of the first half of the columns multiplies the second half.
        precision: a mode or a policy.

    Returns:
        (..., outputs), in `x`'s dtype.
    """
    check_truth(gated=gated)
    is_stacked = gated and len(up_kernel.shape) == 3
    inner, width = up_kernel.shape[-1] // (1 + gated - is_stacked), down_kernel.shape[-1:]
    up_width = (2, inner) if is_stacked else (inner * (1 + gated),)
    check_shapes(
        x,
        up_kernel=(up_kernel, x.shape[-1:] + up_width),
        up_bias=(up_bias, up_width),
        down_kernel=(down_kernel, (inner, *width)),
    )
    up_kernel, down_kernel = lora.cast(up_kernel, x.dtype), lora.cast(down_kernel, x.dtype)
    options = Arithmetic.of(precision, x), check_activation(activation)
    inputs = _Inputs(as_rows(x), up_kernel, up_bias, down_kernel)
    inputs = _with_whole_tiles(inputs, options[0], gated)
    op = _Mlp(*options)
    if gated:
        op = (_StackedGatedMlp if is_stacked else _GatedMlp)(*options)
    elif op.has_fp8 and isinstance(up_kernel, Adapted):
        # Fused, the hidden layer's gradient would exist only in fp8, which adapters cannot read.
        if up_bias is not None:
            _, up_bias = gather_weights(("b", "i"), (inputs.x, up_bias))
        before = _widen_and_add(dense(inputs.x, up_kernel, precision=op.arithmetic), up_bias)
        hidden = ACTIVATIONS[activation](before).astype(x.dtype)
        return dense(hidden, down_kernel, precision=op.arithmetic).reshape(x.shape[:-1] + width)
    elif _RoundedMlp(*options).suits(inputs):
        op = _RoundedMlp(*options)
    return fusion.run(op, inputs).reshape(x.shape[:-1] + width)


def feed_forward(
    x: jax.Array,
    up_kernel: jax.Array,
    up_bias: jax.Array | None,
    down_kernel: jax.Array,
    *,
    precision: PrecisionLike = None,
) -> jax.Array:
    """`gelu(x @ up_kernel + up_bias) @ down_kernel`, with the exact GELU.

    Add the second bias yourself, or give it to `add_layer_norm` as `input_bias`, where it is free.

    Args:
        x: (..., features). Kernels need it in the mode's dtype.
        up_kernel: (features, inner).
        up_bias: (inner,), or None.
        down_kernel: (inner, outputs). Both kernels are cast to `x`'s dtype.
        precision: a mode or a policy.

    Returns:
        (..., outputs), in `x`'s dtype.
    """
    return mlp(x, up_kernel, up_bias, down_kernel, precision=precision)
