"""LayerNorm and RMSNorm, fused with the bias, dropout and residual that come before them."""

import dataclasses
from typing import Any, Literal, NamedTuple, get_args, overload

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ..core import fusion
from ..core.axes import Axes
from ..dispatch.table import NORM
from ..kernels.protocols import NormKernels
from ..kernels.specs import NormCall, NormInputs, NormKind, NormSpec
from ..messages import unknown_name
from ..numerics import dropout
from ..numerics.dropout import DropoutSeeds
from ..precision import widen
from .checks import as_non_negative, check_truth
from .rows import as_rows, check_shapes


class _Saved(NamedTuple):
    total: jax.Array | None  # The norm's argument, if that is a result anyway.
    statistics: jax.Array  # (rows, 2): each row's mean, and 1 / its deviation.


@dataclasses.dataclass(frozen=True)
class _Norm(fusion.ModelessOp[NormKernels]):
    """Its output is the normalised rows `copies` times, and then their argument if it is wanted."""

    spec: NormSpec
    copies: int

    table = NORM

    def axes(self, inputs: NormInputs) -> Axes:
        labels = {"x": "b", "residual": "b", "input_bias": "", "scale": "", "bias": ""}
        return Axes(labels, context={"rows": "b", "columns": ""}, output="b", saved="b")

    def describe(self, inputs: NormInputs, seeds: DropoutSeeds | None) -> NormCall:
        return NormCall(self.spec, inputs)

    def _results(
        self, out: jax.Array, total: jax.Array | None, statistics: jax.Array, saves: bool
    ) -> tuple[tuple[jax.Array, ...], Any]:
        outputs = (out,) * self.copies + (() if total is None else (total,))
        return outputs, _Saved(total, statistics) if saves else ()

    def reference(
        self, inputs: NormInputs, seeds: DropoutSeeds | None, saves: bool
    ) -> tuple[tuple[jax.Array, ...], Any]:
        spec, total = self.spec, widen(inputs.x.astype(inputs.sum_dtype))
        input_bias, scale, bias = (
            v if v is None else v[None].astype(total.dtype) for v in inputs[2:]
        )
        if input_bias is not None:
            total += input_bias
        total = dropout.apply(total, seeds, spec.dropout_rate)
        if inputs.residual is not None:
            total += inputs.residual.astype(total.dtype)
        stored = None
        if spec.returns_sum:  # The norm sees what the next block will.
            total = widen(stored := total.astype(inputs.sum_dtype))
        # Two passes: E[x²] - E[x]² cancels when the mean is large.
        mean = total.mean(axis=-1, keepdims=True)
        if spec.kind == "rms":
            mean = jnp.zeros_like(mean)
        centred = total - mean
        inverse = jax.lax.rsqrt(jnp.square(centred).mean(axis=-1, keepdims=True) + spec.epsilon)
        out = centred * inverse
        out = out if scale is None else out * scale
        out = out if bias is None else out + bias
        statistics = jnp.concatenate([mean, inverse], axis=-1)
        return self._results(out.astype(spec.dtype), stored, statistics, saves)

    def forward(
        self, kernels: NormKernels, inputs: NormInputs, seeds: DropoutSeeds | None, saves: bool
    ) -> tuple[tuple[jax.Array, ...], Any]:
        out, total, statistics = kernels.forward(self.spec, inputs, seeds)
        return self._results(out, total, statistics, saves)

    def backward(
        self,
        kernels: NormKernels,
        inputs: NormInputs,
        seeds: DropoutSeeds | None,
        saved: _Saved,
        cotangent: tuple[jax.Array, ...],
    ) -> NormInputs:
        of_total = cotangent[-1] if self.spec.returns_sum else None
        return kernels.backward(
            self.spec,
            inputs,
            seeds,
            saved.total,
            saved.statistics,
            cotangent[: self.copies],
            of_total,
        )


def check_kind(kind: str) -> NormKind:
    if kind not in get_args(NormKind):
        raise unknown_name("norm", str(kind), get_args(NormKind))
    return kind  # type: ignore[return-value]


def run_norm(
    inputs: NormInputs,
    kind: NormKind,
    epsilon: float,
    dtype: DTypeLike | None,
    dropout_rate: float = 0.0,
    dropout_rng: dropout.KeyOrWords | None = None,
    copies: int = 1,
    returns_sum: bool = False,
) -> tuple[jax.Array, ...]:
    """`inputs` may have any number of batch axes."""
    x, residual = inputs.x, inputs.residual
    vectors = {name: (getattr(inputs, name), x.shape[-1:]) for name in NormInputs._fields[2:]}
    check_shapes(x, residual=(residual, x.shape), **vectors)
    rows = inputs._replace(x=as_rows(x), residual=None if residual is None else as_rows(residual))
    rate, dtype = dropout.check_rate(dropout_rate), jnp.dtype(x.dtype if dtype is None else dtype)
    spec = NormSpec(check_kind(kind), float(epsilon), rate, dtype, returns_sum)
    seeds = dropout.draw(dropout_rng, rate, rows.x.shape)
    outputs = fusion.run(_Norm(spec, copies), rows, seeds)
    return tuple(out.reshape(x.shape) for out in outputs)


def norm(
    x: jax.Array,
    scale: jax.Array | None,
    bias: jax.Array | None,
    *,
    kind: NormKind = "layer",
    epsilon: float = 1e-6,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """LayerNorm or RMSNorm over the last axis, computed in at least fp32.

    Args:
        x: (..., features).
        scale, bias: (features,), or None.
        kind: "layer" or "rms".
        epsilon: added to the variance.
        dtype: the result's, by default `x`'s.
    """
    return run_norm(NormInputs(x, None, None, scale, bias), kind, epsilon, dtype)[0]


def add_norm(
    x: jax.Array,
    residual: jax.Array | None,
    scale: jax.Array | None,
    bias: jax.Array | None,
    *,
    kind: NormKind = "layer",
    norm_first: bool = False,
    input_bias: jax.Array | None = None,
    epsilon: float = 1e-6,
    dropout_rate: float = 0.0,
    dropout_rng: dropout.KeyOrWords | None = None,
    dtype: DTypeLike | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The border between two parts of a transformer, in one pass over memory.

    Args:
        x: (..., features), a part's output.
        residual: like `x`, or None before the first part.
        scale, bias: the norm's, each (features,) or None.
        kind: "layer" or "rms".
        norm_first: whether the residual stream goes around the norm, rather than through it.
        input_bias: (features,), the bias of the layer that made `x`.
        epsilon: added to the variance.
        dropout_rate: the share of `x` to drop.
        dropout_rng: the key that decides which.
        dtype: of the next part's input, by default `x`'s.

    Returns:
        The next part's input, `norm(total)` for `total = dropout(x + input_bias) + residual`, and
        its residual. With `norm_first` that is `total`, in the wider dtype of `x` and `residual`.
    """
    check_truth(norm_first=norm_first)
    inputs, copies = NormInputs(x, residual, input_bias, scale, bias), 1 if norm_first else 2
    epsilon = as_non_negative("epsilon", epsilon)
    out, stream = run_norm(
        inputs, kind, epsilon, dtype, dropout_rate, dropout_rng, copies, norm_first
    )
    return out, stream


@overload
def add_layer_norm(
    x: jax.Array,
    residual: jax.Array | None,
    scale: jax.Array,
    bias: jax.Array | None,
    *,
    fork: Literal[True],
    **options: Any,
) -> tuple[jax.Array, jax.Array]: ...


@overload
def add_layer_norm(
    x: jax.Array,
    residual: jax.Array | None,
    scale: jax.Array,
    bias: jax.Array | None,
    *,
    fork: Literal[False] = False,
    **options: Any,
) -> jax.Array: ...


def add_layer_norm(  # type: ignore[misc]
    x: jax.Array,
    residual: jax.Array | None,
    scale: jax.Array,
    bias: jax.Array | None,
    *,
    input_bias: jax.Array | None = None,
    epsilon: float = 1e-6,
    dropout_rate: float = 0.0,
    dropout_rng: jax.Array | None = None,
    fork: bool = False,
) -> jax.Array | tuple[jax.Array, ...]:
    """`LayerNorm(dropout(x + input_bias) + residual)` over the last axis, computed in fp32.

    Args:
        x: (..., features). The result has its shape and dtype.
        residual: like `x`, or None.
        scale, bias: the norm's, each (features,). `bias` may be None.
        input_bias: (features,), the bias of the layer that made `x`.
        epsilon: added to the variance.
        dropout_rate: the share of `x` to drop.
        dropout_rng: the key that decides which.
        fork: whether to return the result twice, as one array under two names. Feed one to the next
            layer and keep the other as its residual: the backward kernel then adds their gradients.
    """
    check_truth(fork=fork)
    inputs = NormInputs(x, residual, input_bias, scale, bias)
    outputs = run_norm(inputs, "layer", epsilon, None, dropout_rate, dropout_rng, copies=1 + fork)
    return outputs if fork else outputs[0]
