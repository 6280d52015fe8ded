"""A gated activation and its gradients, written straight in fp8 by `fp8_gate.cu`.

`both` is the bf16 product that feeds it, (rows, 2 · inner): all gates, and then all values. Its
rows and `inner` are multiples of 128.
"""

import jax

from ....numerics.fp8 import RUN
from ....runtime.launch import Kernel
from ...specs import Activation
from ..activation.epilogue import Epilogue
from .fp8_tiles import STAGED_BYTES, Operand, Results, Side, Wanted, fp8_capability

_HIDDEN, _GRADIENT = Wanted(by_rows=Side.LEFT), Wanted(by_rows=Side.LEFT, by_columns=Side.RIGHT)


def _run(both: jax.Array, activation: Activation, hidden_grad: jax.Array | None) -> list:
    down, across, is_backward = (
        len(both) // RUN,
        both.shape[1] // (2 * RUN),
        hidden_grad is not None,
    )
    wanted, hidden = _GRADIENT if is_backward else _HIDDEN, _HIDDEN.outputs(1, down, across)
    kernel = Kernel(
        "fp8_gate",
        {"ACROSS": across, **wanted.constants, **Epilogue(activation=activation).constants},
        blocks=down * across,
        threads=256,
        shared_bytes=3 * STAGED_BYTES * is_backward,
        blocks_per_core=2,
        label=f"fp8_gated_{activation}" + "_grad" * is_backward,
        capability=fp8_capability(),
    )
    outputs = wanted.outputs(1, down, 2 * across) if is_backward else hidden
    outputs["hidden_by_columns"] = hidden["by_rows"] if is_backward else None
    return kernel({"product": both, "hidden_grad": hidden_grad}, outputs)


def gate(both: jax.Array, activation: Activation) -> Results:
    """The hidden layer, by rows."""
    return Results.of(_run(both, activation, None)[:-1])


def gate_grad(
    both: jax.Array, activation: Activation, hidden_grad: jax.Array
) -> tuple[Operand, Results]:
    """The hidden layer by columns, and the gradient of `both` both ways."""
    *gradient, hidden = _run(both, activation, hidden_grad)
    return Operand(hidden, by_columns=True), Results.of(gradient)
