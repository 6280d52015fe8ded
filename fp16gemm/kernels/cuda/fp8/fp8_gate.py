"""A gated activation and its gradients, as fp8 GEMMs that write them straight in fp8.

`both` is the bf16 product that feeds the gate, (rows, 2 · inner): all gates, and then all values.
"""

import jax
import jax.numpy as jnp

from ...specs import Activation
from ..activation.epilogue import Epilogue
from .fp8_matmul import Finisher, Launch, product_kernel
from .fp8_tiles import Operand, Results, Side, Wanted

_HIDDEN, _GRADIENT = Wanted(by_rows=Side.LEFT), Wanted(by_rows=Side.LEFT, by_columns=Side.RIGHT)
_GATING = Finisher("Gating", passes=2)
_GATING_BACKWARD = Finisher("GatingBackward", staged_tiles=3, is_bulky=True)
_NO_EPILOGUE = Epilogue().inputs


def gate(
    launch: Launch, x: Operand, kernel: Operand, activation: Activation, saves: bool
) -> Results:
    """The hidden layer by rows. If it `saves`, `out` is `both`."""
    down, across = x.sizes[0], kernel.sizes[0] // 2
    outputs = _HIDDEN.outputs(1, down, across)
    if saves:
        outputs["out"] = Wanted(jnp.bfloat16).outputs(1, down, 2 * across)["out"]
    run = product_kernel(launch, x, kernel, _HIDDEN, _GATING, activation, f"gated_{activation}")
    return Results.of(run({"a": x.tiles, "b": kernel.tiles, **_NO_EPILOGUE}, outputs))


def gate_grad(
    launch: Launch, cotangent: Operand, kernel: Operand, both: jax.Array, activation: Activation
) -> tuple[Operand, Results]:
    """The hidden layer by columns, and both ways the gradient of `both`.

    `cotangent` and `kernel` are the second layer's.
    """
    down, across, label = cotangent.sizes[0], kernel.sizes[0], f"gated_{activation}_grad"
    inputs = {"a": cotangent.tiles, "b": kernel.tiles, **_NO_EPILOGUE, "both": both}
    outputs = _GRADIENT.outputs(1, down, 2 * across)
    outputs["hidden_by_columns"] = _HIDDEN.outputs(1, down, across)["by_rows"]
    run = product_kernel(launch, cotangent, kernel, _GRADIENT, _GATING_BACKWARD, activation, label)
    *gradient, hidden = run(inputs, outputs)
    assert hidden is not None
    return Operand(hidden, by_columns=True), Results.of(gradient)
