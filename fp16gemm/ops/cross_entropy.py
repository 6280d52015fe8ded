"""A model's output projection and its softmax cross-entropy, without fp32 logits.

The classes are cut in two ways. *Segments* lie side by side in one product, so that a mesh can give
each device some. *Pieces* are computed one after another, to save memory. Each part yields a few
`LossTerms` for each row, and only those meet.
"""

import dataclasses
import functools
import math
from typing import NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike, DTypeLike

from ..core import fusion
from ..core.axes import Axes, gather_weights
from ..core.dot import Arithmetic, dot_general
from ..core.unfused import LOGITS_SCOPE
from ..dispatch.table import CROSS_ENTROPY
from ..kernels.protocols import LossKernels
from ..kernels.specs import LossCall, LossInputs, LossSpec, LossTerms, Targets
from ..numerics.shapes import is_symbolic, pad_to, round_up
from ..precision import AUTO, Mode, PrecisionLike, wide_dtype, widen
from ..runtime.card import planned_card
from ..sharding.rule import shape_of_shard
from .checks import as_non_negative, as_rate, as_soft_cap
from .rows import as_rows

# Tensor cores need aligned rows, and a vocabulary such as GPT-2's 50,257 is not.
_ALIGNMENT = 64
# How many logits a device may hold: on a GPU in 16 bits (2 GiB), and where they pass through fp32.
_MOST_NARROW_LOGITS, _MOST_WIDE_LOGITS = 2**30, 2**22
_MANY_LOGITS = 2**28  # From here on, their memory is worth some trouble.
# More or narrower parts would leave each GEMM too small to be fast.
_MOST_PARTS, _NARROWEST_PIECE = 16, 256
_BY_FEATURES = (((1,), (1,)), ((), ()))

Pair: TypeAlias = tuple[jax.Array, jax.Array]


@functools.partial(jax.checkpoint, static_argnums=0)  # Or the gradient would keep fp32 weights.
def _plain_terms(spec: LossSpec, inputs: LossInputs, targets: Targets) -> LossTerms:
    logits = widen(inputs.product)
    if inputs.bias is not None:
        logits += inputs.bias[None]
    if spec.soft_cap is not None:
        logits = spec.soft_cap * jnp.tanh(logits / spec.soft_cap)
    segments = len(targets.classes)
    logits = logits.reshape(logits.shape[0], segments, logits.shape[1] // segments)
    columns = jnp.arange(logits.shape[-1], dtype=jnp.int32)[None, None]
    is_class = columns < targets.classes[None, :, None]
    unpadded = jnp.where(is_class, logits, -jnp.inf)
    largest = lax.stop_gradient(unpadded).max(axis=-1, initial=jnp.finfo(logits.dtype).min)
    return LossTerms(
        largest,
        weight=jnp.exp(unpadded - largest[..., None]).sum(axis=-1),
        picked=jnp.where(is_class & (columns == targets.labels[..., None]), logits, 0).sum(axis=-1),
        total=jnp.where(is_class, logits, 0).sum(axis=-1) if spec.sums_logits else None,
    )


@dataclasses.dataclass(frozen=True)
class _Softmax(fusion.ModelessOp[LossKernels]):
    """From a product to its `LossTerms`. It saves the largest logits, to find the weights again."""

    spec: LossSpec

    table = CROSS_ENTROPY

    def axes(self, inputs: LossInputs) -> Axes:
        return Axes(
            inputs={"product": "bc", "bias": "c"},
            context={"labels": "bc", "classes": "c"},
            output="bc",
            saved="bc",
        )

    def describe(self, inputs: LossInputs, targets: Targets) -> LossCall:
        return LossCall(self.spec, inputs.product.dtype)

    def reference(
        self, inputs: LossInputs, targets: Targets, saves: bool
    ) -> tuple[LossTerms, tuple[jax.Array, ...]]:
        terms = _plain_terms(self.spec, inputs, targets)
        return terms, (terms.largest,) if saves else ()

    def forward(
        self, kernels: LossKernels, inputs: LossInputs, targets: Targets, saves: bool
    ) -> tuple[LossTerms, tuple[jax.Array, ...]]:
        terms = kernels.forward(self.spec, inputs, targets)
        return terms, (terms.largest,) if saves else ()

    def backward(
        self,
        kernels: LossKernels,
        inputs: LossInputs,
        targets: Targets,
        saved: tuple[jax.Array],
        cotangent: LossTerms,
    ) -> LossInputs:
        return kernels.backward(self.spec, inputs, targets, saved[0], cotangent)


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


class _Cut(NamedTuple):
    """Each segment has `classes` classes. They are padded to fill `pieces` of `width` columns."""

    segments: int
    classes: int
    pieces: int
    width: int

    @classmethod
    def of(cls, x: jax.Array, table: jax.Array, dtype: np.dtype) -> Self:
        """For (rows, features) and (classes, features), as far as their types show a mesh."""
        x_type, table_type = jax.typeof(x), jax.typeof(table)
        (rows, _), (classes, _) = shape_of_shard(x), shape_of_shard(table)
        # An automatic mesh does not say what it will split, so the segments allow for the classes.
        mesh = max(x_type.sharding.mesh, table_type.sharding.mesh, key=lambda own: own.size)
        devices = math.prod(mesh.shape[axis] for axis in mesh.auto_axes)
        parts = max(n for n in range(1, _MOST_PARTS + 1) if math.gcd(classes, devices) % n == 0)
        stays_narrow = dtype.itemsize == 2 and planned_card().is_nvidia
        most = devices * (_MOST_NARROW_LOGITS if stays_narrow else _MOST_WIDE_LOGITS)
        pieces = 1 if is_symbolic([rows]) else math.ceil(rows * classes / most)
        classes //= parts
        pieces = max(min(pieces, _MOST_PARTS, classes // _NARROWEST_PIECE), 1)
        is_small = classes < _NARROWEST_PIECE
        width = classes if is_small else round_up(-(-classes // pieces), _ALIGNMENT)
        return cls(len(table) // classes, classes, -(-classes // width), width)

    def arrange(self, array: jax.Array) -> jax.Array:
        """(all classes, ...) as (pieces, segments · width, ...)."""
        segments, classes, pieces, width, *rest = *self, *array.shape[1:]
        padded = pad_to(array.reshape(segments, classes, *rest), (segments, pieces * width, *rest))
        by_pieces = padded.reshape(segments, pieces, width, *rest).swapaxes(0, 1)
        return by_pieces.reshape(pieces, segments * width, *rest)

    def targets(self, labels: jax.Array, piece: ArrayLike) -> Targets:
        starts = self.classes * jnp.arange(self.segments, dtype=jnp.int32) + self.width * piece
        classes = jnp.minimum(self.classes - self.width * piece, self.width)
        return Targets(labels[:, None] - starts[None], jnp.full(self.segments, classes, jnp.int32))


class SoftmaxTerms(NamedTuple):
    """What losses are made of: for each row, in at least fp32."""

    log_total: jax.Array  # The log-sum-exp of its logits.
    picked: jax.Array  # Its label's logit, or 0 if the label is no class.
    mean: jax.Array | None  # Of its logits.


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


def softmax_terms(
    x: jax.Array,
    kernel: jax.Array,
    labels: jax.Array,
    bias: jax.Array | None = None,
    *,
    precision: PrecisionLike | Arithmetic = None,
    soft_cap: float | None = None,
    with_mean: bool = False,
    dtype: DTypeLike | None = None,
) -> SoftmaxTerms:
    """The terms of `linear_cross_entropy`, which describes the arguments, in `labels`' shape.

    `dtype` is the logits', if not the mode's own.
    """
    _check(x, kernel, labels, bias)
    arithmetic = Arithmetic.of(precision, x).without(Mode.FP8, "the output layer")
    usual = x.dtype if arithmetic.policy == AUTO else arithmetic.policy.forward.activation_dtype
    dtype = jnp.dtype(usual if dtype is None else dtype)
    op = _Softmax(LossSpec(soft_cap, with_mean), request=arithmetic.request)
    # The kernel is mostly an embedding table's transpose, which this one undoes. A real transpose
    # would make XLA keep the table's gradient, and so its scatter and its optimizer, column-major.
    x, table = gather_weights(("b", "c"), (as_rows(x), kernel.T.astype(dtype)))
    if bias is not None:
        _, bias = gather_weights(("b", "c"), (x, bias.astype(wide_dtype(dtype))))
    cut = _Cut.of(x, table, dtype)

    def of_piece(x: jax.Array, table: jax.Array, bias: jax.Array | None, piece: int) -> LossTerms:
        x, logits = x.astype(dtype), x.shape[0] * len(table)
        if not is_symbolic([logits]) and logits >= _MANY_LOGITS:
            x, table = _with_joint_gradients(x, table)
        with jax.named_scope(LOGITS_SCOPE):
            product = dot_general(x, table, _BY_FEATURES, arithmetic)
        targets = cut.targets(labels.astype(jnp.int32).ravel(), piece)
        return fusion.run(op, LossInputs(product, bias), targets)

    weights = jax.tree.map(cut.arrange, (table, bias))
    if cut.pieces == 1:
        alone = of_piece(x, weights[0][0], None if bias is None else weights[1][0], 0)
        terms = jax.tree.map(lambda term: term[None], alone)
    else:
        # With `x` widened, the pieces' shares of its gradient are added in fp32.
        wide, again = widen(x), jax.checkpoint(of_piece, prevent_cse=False)
        pieces = jnp.arange(cut.pieces, dtype=jnp.int32)
        terms = lax.map(lambda own: again(wide, *own), (*weights, pieces))

    def over_parts(term: jax.Array) -> jax.Array:
        return term.sum(axis=(0, 2)).reshape(labels.shape)

    # A part whose classes are all ruled out gets a share of exactly 0, and so does its gradient.
    own_largest = lax.stop_gradient(terms.largest)
    largest = own_largest.max(axis=(0, 2), keepdims=True)
    weight = over_parts(terms.weight * jnp.exp(own_largest - largest))
    return SoftmaxTerms(
        log_total=over_parts(largest) + jnp.log(weight),
        picked=over_parts(terms.picked),
        mean=over_parts(terms.total) / len(table) if with_mean else None,
    )


def linear_cross_entropy(
    x: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    precision: PrecisionLike | Arithmetic = None,
    soft_cap: float | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
) -> jax.Array:
    """The softmax cross-entropy of the logits `x @ kernel + bias`, for each row.

    The product is in the mode's dtype, and all that follows it in fp32. Where it would take much
    memory, it is made for a piece of the classes at a time, and again in the backward pass. The
    pieces' shares of the gradient of `x` are then added in fp32.

    Args:
        x: (..., features).
        kernel: (features, classes). For a tied embedding table, its transpose.
        labels: integers, (...). A negative label leaves its row out.
        bias: (classes,). A class with -inf is ruled out.
        precision: a mode or a policy, for the projection and its two gradients. For fp8 it
            runs bf16.
        soft_cap: makes each logit, bias included, `soft_cap * tanh(logit / soft_cap)`.
        label_smoothing: the share of the target that is spread evenly over all classes, as by
            `optax.smooth_labels`.
        z_loss: adds this times the square of the logits' log-sum-exp.

    Returns:
        The losses, (...), in at least fp32: 0 where the label is negative, and NaN where it is
        not one of the classes.
    """
    label_smoothing = as_rate("label_smoothing", label_smoothing)
    z_loss = as_non_negative("z_loss", z_loss)
    x, kernel, labels = jnp.asarray(x), jnp.asarray(kernel), jnp.asarray(labels)
    bias = None if bias is None else jnp.asarray(bias)
    log_total, target, mean = softmax_terms(
        x,
        kernel,
        labels,
        bias,
        precision=precision,
        soft_cap=as_soft_cap(soft_cap),
        with_mean=label_smoothing > 0,
    )
    if mean is not None:
        target = (1 - label_smoothing) * target + label_smoothing * mean
    loss = log_total - target + z_loss * log_total**2 if z_loss else log_total - target
    if labels.dtype.itemsize < 4:  # The number of classes may not fit in it.
        labels = labels.astype(jnp.int32)
    return jnp.where(labels < 0, 0, jnp.where(labels < kernel.shape[1], loss, jnp.nan))
