"""Which activation a formula is. It is told by its values, so that any spelling of it will do."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ...kernels.specs import Activation
from ..graph.program import ELEMENTWISE, Node
from ..graph.view import View

# These are smooth, so two formulas in them that agree at many points agree everywhere.
_STEPS: dict[str, Callable[..., Any]] = {
    **{name: ELEMENTWISE[name] for name in ("add", "sub", "mul", "div", "neg", "exp", "tanh")},
    **{name: ELEMENTWISE[name] for name in ("square", "pow")},
    "integer_pow": np.power,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "erf": np.vectorize(math.erf),
    "erfc": np.vectorize(math.erfc),
    # And these have their one kink at zero.
    "relu": lambda x: np.maximum(x, 0),
    "max": np.maximum,
}
_DEFINITIONS: dict[Activation, Callable[[Any], Any]] = {
    "gelu": lambda x: x * _STEPS["erfc"](-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "relu": _STEPS["relu"],
    "silu": lambda x: x * _STEPS["logistic"](x),
}
_POINTS = np.outer([-1, 1], np.geomspace(0.01, 200, 30)).ravel()
_OTHER_POINTS = np.cos(np.arange(_POINTS.size)) + 2 * np.sign(np.sin(np.arange(_POINTS.size) + 1))
_MOST_STEPS = 24


class Formula:
    """An elementwise function of `inputs`, the values at which `stops` holds."""

    def __init__(self, view: View, stops: Callable[[View], bool]) -> None:
        self.inputs: list[View] = []
        self.nodes: set[Node] = set()
        self._stops, self.is_known = stops, True
        self.evaluate = self._read(view)

    def _read(self, view: View) -> Callable[..., Any]:
        if (number := view.number) is not None:
            return lambda *inputs: number
        if self._stops(view):
            if not any(view.is_same(own) for own in self.inputs):
                self.inputs.append(view)
            position = next(i for i, own in enumerate(self.inputs) if view.is_same(own))
            return lambda *inputs: inputs[position]
        is_step = view.op in _STEPS and len(self.nodes) < _MOST_STEPS
        if view.op in ("relu", "max"):  # A kink anywhere but at zero could lie beyond the points.
            varied = [own for own in view.operands() if own.number != 0]
            is_step &= len(varied) == 1 and self._stops(varied[0])
        self.is_known &= is_step
        if not self.is_known:
            return lambda *inputs: np.nan
        self.nodes.add(view.node)
        function, operands = _STEPS[view.node.name], list(map(self._read, view.operands()))
        exponent = [float(view.node.params["y"])] if view.op == "integer_pow" else []
        return lambda *inputs: function(*(own(*inputs) for own in operands), *exponent)


class Found(NamedTuple):
    """`activation(gain * gate) / gain`, times `value` if there is one."""

    activation: Activation
    gate: View
    value: View | None
    gain: float = 1.0


def _gain_of_silu(found: Any) -> float:
    """The `gain` if these are the values of `x * sigmoid(gain * x)`, as quick GELU's are.

    It scales the hidden layer too, so one far from 1 could take that out of fp16's range.
    """
    i = np.abs(_POINTS - 1).argmin()
    with np.errstate(all="ignore"):
        gain = float(-np.log(_POINTS[i] / found[i] - 1) / _POINTS[i])
    return gain if 0.5 <= gain <= 2 else 1.0


def identify(formula: Formula) -> Found | None:
    if not (formula.is_known and formula.nodes and len(formula.inputs) in (1, 2)):
        return None
    # The code's constants are rounded to its dtype. In 16 bits that hides which GELU it is.
    epsilon = max(float(jnp.finfo(node.outputs[0].aval.dtype).eps) for node in formula.nodes)
    has_erf = any(node.name in ("erf", "erfc") for node in formula.nodes)
    has_max = any(node.name == "max" for node in formula.nodes)
    for gate, *others in formula.inputs, formula.inputs[::-1]:
        with np.errstate(all="ignore"):
            found = formula.evaluate(
                *(_POINTS if x is gate else _OTHER_POINTS for x in formula.inputs)
            )
        found = found / _OTHER_POINTS if others else found
        candidates = [(name, 1.0) for name in _DEFINITIONS]
        candidates.append(("silu", _gain_of_silu(found)))
        for name, gain in candidates:
            error = np.abs(found - _DEFINITIONS[name](gain * _POINTS) / gain) / np.abs(_POINTS)
            if has_erf == (name == "gelu") and error.max() <= max(epsilon / 2, 2e-6):
                # The same values as ReLU, but another slope at 0.
                name = "maximum" if name == "relu" and has_max else name
                return Found(name, gate, others[0] if others else None, gain)
    return None
