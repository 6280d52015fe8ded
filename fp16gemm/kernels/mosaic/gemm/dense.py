"""A dense layer's products on the GEMM kernel, forward and backward.

Activations are (rows, features) and kernels are (inputs, outputs), all in the mode's 16-bit dtype.
Widths are multiples of 8, and rows are padded to one.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from ....numerics.shapes import Gemm, pad_to, round_up
from ....precision import Mode
from ...cuda.activation import pointwise
from ...specs import Activation
from .. import common
from . import gates
from .epilogues import BiasActivation, Epilogue, KeepFp32, TimesSlope
from .gemm_kernel import Job, hungriest_mode, multiply
from .tiling import (
    CHUNK,
    Tiling,
    choose_parts,
    faster_together,
    gate_gradient_tiling,
    gate_tiling,
    in_parts,
)


def _padded(matrix: jax.Array, width_multiple: int = 8) -> jax.Array:
    """As a batch of one, with sides that the kernel takes."""
    sides = map(round_up, matrix.shape, (8, width_multiple))
    return pad_to(matrix[None], (1, *(max(side, CHUNK) for side in sides)))


def _times_kernel(
    x: jax.Array,
    kernel: jax.Array,
    mode: Mode,
    epilogue: Epilogue,
    *,
    transposed: bool = False,
    tiling: Tiling | None = None,
) -> list[jax.Array]:
    """The epilogue's outputs for `x @ kernel`, or `x @ kernel.T`, still padded."""
    # XLA pads the kernel as it casts it, and both passes use that one copy.
    a, b = _padded(x), _padded(kernel, CHUNK)
    columns = max(kernel.shape[0 if transposed else 1], CHUNK)
    gemm = Gemm(1, a.shape[1], columns, a.shape[2], b_transposed=transposed)
    return multiply([Job([a], [b], gemm, mode, epilogue)], tiling)[0]


def linear(x: jax.Array, kernel: jax.Array, bias: jax.Array | None, mode: Mode) -> jax.Array:
    epilogue = Epilogue(x.dtype) if bias is None else BiasActivation(x.dtype, bias)
    (y,) = _times_kernel(x, kernel, mode, epilogue)
    return y[0, : len(x), : kernel.shape[1]]


def linear_activation(
    x: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None,
    activation: Activation,
    mode: Mode,
    with_slope: bool,
) -> tuple[jax.Array, jax.Array | None]:
    padded = _times_kernel(x, kernel, mode, BiasActivation(x.dtype, bias, activation, with_slope))
    results = [result[0, : len(x), : kernel.shape[1]] for result in padded]
    return results[0], results[1] if with_slope else None


def input_grad(cotangent: jax.Array, kernel: jax.Array, mode: Mode) -> jax.Array:
    (x_grad,) = _times_kernel(cotangent, kernel, mode, Epilogue(cotangent.dtype), transposed=True)
    return x_grad[0, : len(cotangent), : len(kernel)]


def activation_input_grad(
    cotangent: jax.Array, kernel: jax.Array, slope: jax.Array, mode: Mode
) -> tuple[jax.Array, jax.Array]:
    (rows, columns), epilogue = slope.shape, TimesSlope(_padded(slope))
    gradient, partial_sums = _times_kernel(cotangent, kernel, mode, epilogue, transposed=True)
    return gradient[0, :rows, :columns], partial_sums[:, :columns].sum(axis=0)


def _fuses_gate(inner: int, bias: jax.Array | None) -> bool:
    """Gated models seldom have a bias. With one, or an odd width, the gate is its own kernel."""
    return bias is None and inner >= 4 * CHUNK and inner % CHUNK == 0


def linear_gate(
    x: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None,
    activation: Activation,
    mode: Mode,
    saves: bool,
) -> tuple[jax.Array, jax.Array | None]:
    if not _fuses_gate(kernel.shape[1] // 2, bias):
        both = linear(x, kernel, None, mode)
        return pointwise.gate(both, bias, activation), both
    epilogue, tiling = gates.Gate(x.dtype, activation, saves), gate_tiling(mode, len(x))
    results = _times_kernel(x, gates.interleave(kernel), mode, epilogue, tiling=tiling)
    return results[0][0, : len(x)], results[1][0, : len(x)] if saves else None


def gate_input_grad(
    cotangent: jax.Array,
    kernel: jax.Array,
    both: jax.Array,
    bias: jax.Array | None,
    activation: Activation,
    mode: Mode,
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    if not _fuses_gate(len(kernel), bias):
        return pointwise.gate_grad(both, bias, activation, input_grad(cotangent, kernel, mode))
    rows, tiling = len(both), gate_gradient_tiling(mode)
    epilogue = gates.GateGradient(_padded(both), activation)
    hidden, grad = _times_kernel(cotangent, kernel, mode, epilogue, transposed=True, tiling=tiling)
    return hidden[0, :rows], grad[0, :rows], None


def _is_swapped(x: jax.Array, cotangent: jax.Array) -> bool:
    """Whether to make a weight gradient's transpose. Only a left operand may end inside a tile, so
    where both do, the narrower one goes right and is padded."""
    inputs, outputs = x.shape[1], cotangent.shape[1]
    return outputs % CHUNK > 0 and (inputs % CHUNK == 0 or inputs < outputs)


def _gradient_job(left: jax.Array, right: jax.Array, mode: Mode, epilogue: Epilogue) -> Job:
    """For `left.T @ right`."""
    a, b = _padded(left), _padded(right, CHUNK)
    gemm = Gemm(1, a.shape[2], b.shape[2], a.shape[1], a_transposed=True)
    return Job([a], [b], gemm, mode, epilogue)


def _should_share_a_launch(jobs: Sequence[Job]) -> bool:
    return faster_together([job.gemm for job in jobs], hungriest_mode(jobs), common.cores())


def _products(jobs: Sequence[Job]) -> list[jax.Array]:
    job, *others = jobs
    if others or (parts := choose_parts(job.gemm, job.mode, common.cores())) == 1:
        return [product[0] for (product,) in multiply(jobs)]
    gemm = in_parts(job.gemm, parts)
    a, b = job.a[0].reshape(gemm.a_shape), job.b[0].reshape(gemm.b_shape)
    [(partial_sums,)] = multiply([Job([a], [b], gemm, job.mode, Epilogue(jnp.float32))])
    return [partial_sums.sum(axis=0).astype(job.epilogue.dtype)]


def weight_grads(pairs: Sequence[tuple[jax.Array, jax.Array]], mode: Mode) -> list[jax.Array]:
    """`x.T @ cotangent` for each pair.

    A weight may have too few tiles to fill the card. Then they share a launch, or each cuts its K.
    """
    operands = [pair[::-1] if _is_swapped(*pair) else pair for pair in pairs]
    jobs = [_gradient_job(left, right, mode, Epilogue(left.dtype)) for left, right in operands]
    launches = [jobs] if _should_share_a_launch(jobs) else [[job] for job in jobs]
    products = (product for launch in launches for product in _products(launch))
    return [
        (product.T if _is_swapped(x, cotangent) else product)[: x.shape[1], : cotangent.shape[1]]
        for product, (x, cotangent) in zip(products, pairs, strict=True)
    ]


def weight_and_bias_grads(
    x: jax.Array, cotangent: jax.Array, mode: Mode
) -> tuple[jax.Array, jax.Array]:
    """`x.T @ cotangent`, and the cotangent's column sums in fp32.

    Where the first leaves multiprocessors idle, they take the sums as a product with ones.
    """
    weight = _gradient_job(x, cotangent, mode, Epilogue(x.dtype))
    # The bias's sum is no GEMM of the model's, so its accumulator is always fp32.
    wide = Mode.FP16_ACC32 if mode.dtype == jnp.float16 else mode
    ones = jnp.ones((len(x), 2 * CHUNK), x.dtype)
    bias = _gradient_job(ones, cotangent, wide, KeepFp32(x.dtype))
    if cotangent.shape[1] % CHUNK or not _should_share_a_launch([bias, weight]):
        return weight_grads([(x, cotangent)], mode)[0], cotangent.sum(axis=0, dtype=jnp.float32)
    sums, kernel_grad = _products([bias, weight])
    return kernel_grad[: x.shape[1]], sums[0, : cotangent.shape[1]]
