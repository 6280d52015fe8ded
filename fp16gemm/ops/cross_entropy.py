"""A model's output projection and its softmax cross-entropy, without fp32 logits."""

import dataclasses
import functools
import math
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from ..core import fusion
from ..core.axes import Axes
from ..core.dot import Arithmetic, dot_general
from ..dispatch.table import CROSS_ENTROPY
from ..kernels.protocols import LossKernels
from ..kernels.specs import LossCall
from ..numerics.shapes import pad_to, round_up
from ..precision import AUTO, Mode, PrecisionLike, widen
from ..runtime.card import default_card
from .dense import add_bias
from .rows import as_rows

# Tensor cores need aligned rows, and a vocabulary such as BERT's 30,522 is not.
_ALIGNMENT = 256
# How many logits may exist at once: on a GPU in 16 bits (2 GiB), and where they pass through fp32.
_MOST_NARROW_LOGITS, _MOST_WIDE_LOGITS = 2**30, 2**22
_MANY_LOGITS = 2**28  # From here on, their memory is worth some trouble.
_MOST_PIECES = 16  # More would leave each GEMM too small to be fast.
_BY_FEATURES = (((1,), (1,)), ((), ()))

Pair: TypeAlias = tuple[jax.Array, jax.Array]
# For each row, the log-sum-exp of its logits and its label's logit. Their difference is the loss.
Terms: TypeAlias = Pair


def _is_many(logits: int) -> bool:
    return isinstance(logits, int) and logits >= _MANY_LOGITS  # A batch may be symbolic.


def _is_label(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1) == labels[..., None]


@jax.custom_jvp
def _loss_terms(logits: jax.Array, labels: jax.Array) -> Terms:
    """A label that is out of range picks 0."""
    wide = widen(logits)
    return jax.nn.logsumexp(wide, axis=-1), jnp.where(_is_label(logits, labels), wide, 0).sum(-1)


@_loss_terms.defjvp
def _loss_terms_jvp(primals: Pair, tangents: Pair) -> tuple[Terms, Terms]:
    # Written so that the backward pass is one elementwise pass from logits to their gradient.
    (logits, labels), direction = primals, widen(tangents[0])
    log_total, picked = _loss_terms(logits, labels)
    softmax = jnp.exp(widen(logits) - log_total[..., None])
    picked_direction = jnp.where(_is_label(logits, labels), direction, 0).sum(-1)
    return (log_total, picked), ((softmax * direction).sum(-1), picked_direction)


@dataclasses.dataclass(frozen=True)
class _LossTerms(fusion.ModelessOp[LossKernels]):
    """Of (rows, classes) logits. It saves the log-sum-exp, from which the softmax follows."""

    table = CROSS_ENTROPY

    def axes(self, logits: jax.Array) -> Axes:
        return Axes(inputs="b", context="b", output="b", saved="b")

    def describe(self, logits: jax.Array, labels: jax.Array) -> LossCall:
        return LossCall(logits.dtype)

    def reference(
        self, logits: jax.Array, labels: jax.Array, saves: bool
    ) -> tuple[Terms, tuple[jax.Array, ...]]:
        terms = _loss_terms(logits, labels)
        return terms, terms[:1] if saves else ()

    def forward(
        self, kernels: LossKernels, logits: jax.Array, labels: jax.Array, saves: bool
    ) -> tuple[Terms, tuple[jax.Array, ...]]:
        terms = kernels.forward(logits, labels)
        return terms, terms[:1] if saves else ()

    def backward(
        self,
        kernels: LossKernels,
        logits: jax.Array,
        labels: jax.Array,
        saved: tuple[jax.Array],
        cotangent: Terms,
    ) -> jax.Array:
        # Left to XLA, which writes an elementwise result over its input. A kernel could not.
        def gradient(logits: jax.Array, rows: slice) -> jax.Array:
            log_total, log_total_grad, picked_grad = (x[rows, None] for x in (*saved, *cotangent))
            softmax = jnp.exp(widen(logits[rows]) - log_total)
            picked = jnp.where(_is_label(softmax, labels[rows]), picked_grad, 0)
            return (softmax * log_total_grad + picked).astype(logits.dtype)

        if not _is_many(logits.size):
            return gradient(logits, slice(None))
        # What cuBLAS made, XLA overwrites only by updating parts of it. Without the barriers, it
        # would copy each part first.
        logits = lax.optimization_barrier(logits)
        for rows in slice(0, middle := len(logits) // 2), slice(middle, None):
            updated = lax.dynamic_update_slice_in_dim(logits, gradient(logits, rows), rows.start, 0)
            logits = lax.optimization_barrier(updated)
        return logits


@jax.custom_jvp
def _with_joint_gradients(x: jax.Array, table: jax.Array) -> Pair:
    """The identity, whose two gradients XLA must both have made before it uses either.

    Otherwise it leaves the table's until last, and keeps the logits through the backward pass.
    """
    return x, table


@functools.partial(_with_joint_gradients.defjvp, symbolic_zeros=True)
def _with_joint_gradients_jvp(primals: Pair, tangents: Pair) -> tuple[Pair, Pair]:
    is_one_frozen = any(isinstance(tangent, SymbolicZero) for tangent in tangents)
    return primals, tangents if is_one_frozen else lax.optimization_barrier(tangents)


def _count_pieces(rows: int, classes: int, dtype: np.dtype) -> int:
    """Into how many pieces to cut the classes. With more than one, logits are computed twice."""
    if not isinstance(rows, int):  # A symbolic batch.
        return 1
    stays_narrow = dtype.itemsize == 2 and default_card().is_nvidia
    most = _MOST_NARROW_LOGITS if stays_narrow else _MOST_WIDE_LOGITS
    return max(min(math.ceil(rows * classes / most), _MOST_PIECES, classes // _ALIGNMENT), 1)


def _check(x: jax.Array, kernel: jax.Array, labels: jax.Array, bias: jax.Array | None) -> None:
    if x.ndim == 0 or not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"x must be a float array of shape (..., features); got {jax.typeof(x)}")
    if kernel.ndim != 2 or len(kernel) != x.shape[-1] or kernel.shape[1] == 0:
        raise ValueError(
            f"with x of shape {x.shape}, kernel must be ({x.shape[-1]}, classes); got "
            f"{kernel.shape}. For a tied embedding table, pass its transpose"
        )
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(f"labels must hold the classes' numbers as integers; got {labels.dtype}")
    if labels.shape != x.shape[:-1]:
        raise ValueError(
            f"with x of shape {x.shape}, labels must be {x.shape[:-1]}: {labels.shape}"
        )
    if bias is not None and bias.shape != kernel.shape[1:]:
        raise ValueError(f"bias must be (classes,) = {kernel.shape[1:]}; got {bias.shape}")


def linear_cross_entropy(
    x: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    precision: PrecisionLike | Arithmetic = None,
) -> jax.Array:
    """The softmax cross-entropy of the logits `x @ kernel + bias`, for each row.

    The logits are in the mode's dtype, and the softmax is in fp32. Where they would take much
    memory, they are made for a piece of the classes at a time, and again in the backward pass. The
    pieces' shares of the gradient of `x` are then added in fp32.

    Args:
        x: (..., features).
        kernel: (features, classes). For a tied embedding table, its transpose.
        labels: integers, (...). A negative label leaves its row out.
        bias: (classes,).
        precision: a mode or a policy, for the projection and its two gradients. For fp8 it
            runs bf16.

    Returns:
        The losses, (...), in at least fp32: 0 where the label is negative, and NaN where it is
        not one of the classes.
    """
    x, kernel, labels = jnp.asarray(x), jnp.asarray(kernel), jnp.asarray(labels)
    bias = None if bias is None else jnp.asarray(bias)
    _check(x, kernel, labels, bias)
    arithmetic = Arithmetic.of(precision, x).without(Mode.FP8, "the output layer")
    dtype = x.dtype if arithmetic.policy == AUTO else arithmetic.policy.forward.activation_dtype
    (features, classes), labels = kernel.shape, labels.astype(jnp.int32)
    pieces = _count_pieces(math.prod(labels.shape), classes, dtype)
    width = classes if classes < _ALIGNMENT else round_up(-(-classes // pieces), _ALIGNMENT)
    pieces = -(-classes // width)
    # The kernel is mostly an embedding table's transpose, which this one undoes. A real transpose
    # would make XLA keep the table's gradient, and so its scatter and its optimizer, column-major.
    table = pad_to(kernel.T.astype(dtype), (pieces * width, features))
    if pieces * width > classes:  # No softmax gives the added classes any share.
        bias = jnp.zeros(classes, jnp.float32) if bias is None else widen(bias)
        bias = pad_to(bias, (pieces * width,), max(float(jnp.finfo(dtype).min) / 2, -1e30))

    def terms(
        x: jax.Array, table: jax.Array, bias: jax.Array | None, first_class: ArrayLike
    ) -> Terms:
        x = as_rows(x).astype(dtype)
        if _is_many(x.shape[0] * width):
            x, table = _with_joint_gradients(x, table)
        logits = dot_general(x, table, _BY_FEATURES, arithmetic)
        logits = logits if bias is None else add_bias(logits, bias)
        return fusion.run(
            _LossTerms(request=arithmetic.request), logits, labels.ravel() - first_class
        )

    if pieces == 1:
        log_total, picked = terms(x, table, bias, 0)
    else:
        tables = table.reshape(pieces, width, features)
        biases = None if bias is None else bias.reshape(pieces, width)
        wide, recomputed = widen(x), jax.checkpoint(terms, prevent_cse=False)
        log_totals, picks = lax.map(
            lambda piece: recomputed(wide, *piece),
            (tables, biases, width * jnp.arange(pieces, dtype=jnp.int32)),
        )
        log_total, picked = jax.nn.logsumexp(log_totals, axis=0), picks.sum(axis=0)
    loss = jnp.where(labels < classes, (log_total - picked).reshape(labels.shape), jnp.nan)
    return jnp.where(labels < 0, 0, loss)
