"""A jaxpr as nodes and wires, with its jitted calls laid flat and its dead code gone."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal

from ..scopes import Location

# Every element of their result is one of the first operand's.
COPIES = {
    *("reshape", "squeeze", "transpose", "broadcast_in_dim", "copy", "copy_p", "pvary", "cast"),
    *("slice", "split", "unstack", "tile", "dynamic_slice"),
    *("sharding_constraint", "reshard", "name"),
}
# What scalar and elementwise primitives compute, in NumPy.
ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{
        name: getattr(np, name) for name in ("exp", "log", "sqrt", "square", "tanh", "real", "imag")
    },
    **{"div": np.divide, "max": np.maximum, "min": np.minimum, "pow": np.power},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert},
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "select_n": lambda which, *cases: cases[int(which)],
    **dict.fromkeys(("cast", "rounding", "convert_element_type"), lambda x: x),
}
# JAX's functions that have a derivative rule, and our names for them. We never read inside
# anyone else's, since such a rule need not be the true derivative.
_JAXS_RULES = {"relu": "relu", "_softmax": "softmax", "_logsumexp_impl": "softmax"}


@dataclasses.dataclass(eq=False)
class Wire:
    """An array. `users` has an entry for each use, and None for a use as the program's result."""

    aval: Any
    maker: "Node | None" = None
    users: list["Node | None"] = dataclasses.field(default_factory=list)
    number: Any = None  # The value of every element, if that is known.
    is_arange: bool = False  # Whether it is a constant whose elements are 0, 1, 2 and so on.


@dataclasses.dataclass(eq=False)
class Node:
    """An equation.

    Attributes:
        name: its primitive's, but for those that `_name` tells apart.
        order: its place in the program.
        name_stack: its scopes, with those of the jitted calls around it.
        outer: the location of the whole program.
        call: for the last step of a call with a derivative rule of its own, that call. Patterns
            read its steps, but unless they match, it runs whole and so keeps its rule.
        steps: for such a call, those steps.
    """

    eqn: JaxprEqn
    inputs: list[Wire]
    name_stack: Any
    outer: Location
    name: str = ""
    order: int = 0
    outputs: list[Wire] = dataclasses.field(default_factory=list)
    call: "Node | None" = None
    steps: Sequence["Node"] = ()

    @property
    def params(self) -> dict[str, Any]:
        return self.eqn.params

    @functools.cached_property
    def is_readable(self) -> bool:
        return all(map(has_elements, self.inputs))

    @functools.cached_property
    def place(self) -> Location:
        source_info = self.eqn.source_info.replace(name_stack=self.name_stack)
        return self.outer.enter(self.eqn.replace(source_info=source_info))


def has_elements(wire: Wire) -> bool:
    """Patterns count elements, which a ref, a symbolic size or an empty array would defeat."""
    is_plain = type(wire.aval) is jax.core.ShapedArray
    return is_plain and all(isinstance(n, int) and n > 0 for n in wire.aval.shape)


def is_float(dtype: Any) -> bool:
    """Of the floats that a model computes in. fp8 needs scales, so a cast to it means more."""
    return dtype in (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)


def compute(node: Node, *numbers: Any) -> Any:
    """An elementwise node's result for these numbers, in its dtype. None if it is not known."""
    dtype, function = node.outputs[0].aval.dtype, ELEMENTWISE.get(node.name)
    if node.name == "integer_pow":
        function, numbers = np.power, (*numbers, node.params["y"])
    is_whole_division = node.name == "div" and not is_float(dtype)
    if function is None or is_whole_division or any(x is None for x in numbers):
        return None
    with np.errstate(all="ignore"):
        return np.asarray(function(*numbers)).astype(dtype)[()]


def _is_jaxs(jaxpr: Any, function: str) -> bool:
    source = getattr(jaxpr, "jaxpr", jaxpr).debug_info.func_src_info.replace("\\", "/")
    return source.startswith(f"{function} at ") and "/jax/_src/" in source


def _name(node: Node, rounds_to_16_bits: bool) -> str:
    name, params = node.eqn.primitive.name, node.params
    if name == "convert_element_type":
        old, new = node.inputs[0].aval.dtype, params["new_dtype"]
        if old == new or (is_float(old) and is_float(new)):
            # Where all products are wider, a cast to 16 bits is there for its rounding.
            is_meant = new.itemsize == 2 and new != old and not rounds_to_16_bits
            return "rounding" if is_meant else "cast"
    if name == "custom_jvp_call":
        own = (x for function, x in _JAXS_RULES.items() if _is_jaxs(params["call_jaxpr"], function))
        return next(own, name)
    if name == "jit" and _is_jaxs(params["jaxpr"], "_uniform"):
        return "uniform"
    if name in ("gather", "slice") and node.inputs[0].aval.size == node.outputs[0].aval.size:
        takes_all = name == "slice" or (
            node.inputs[1].number == 0
            and node.inputs[1].aval.size == 1
            and params["slice_sizes"] == node.inputs[0].aval.shape
        )
        return "reshape" if takes_all else name
    if name == "reshape" and params["dimensions"] is not None:
        return "transposing reshape"
    return name


def _number(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype == bool and not value.any():
        return np.False_  # As when JAX asks which of NumPy's indices are negative.
    is_known = isinstance(value, jax.Array | np.ndarray | np.generic | float | int)
    if not is_known or isinstance(value, jax.core.Tracer) or np.size(value) != 1:
        return None
    is_key = jnp.issubdtype(jax.typeof(value).dtype, jax.dtypes.extended)
    return None if is_key else np.asarray(value).ravel()[0]


def _is_arange(value: Any) -> bool:
    is_whole = isinstance(value, np.ndarray) and value.dtype.kind in "iu"
    return is_whole and np.array_equal(value.ravel(), np.arange(value.size))


class Program:
    """One jaxpr. Loops, conditions and checkpoints stay single nodes.

    Attributes:
        inputs, outputs: those of the jaxpr.
        constants: the values of its literals and of the arrays that it closes over.
        nodes: in the order in which they run.
    """

    def __init__(
        self, jaxpr: Any, place: Location, opens: Callable[[JaxprEqn], bool], is_16_bit: bool
    ) -> None:
        """`opens` says which jitted calls to lay flat, and `is_16_bit` whether any product is."""
        self._place, self._opens, self._is_16_bit = place, opens, is_16_bit
        self.constants: dict[Wire, Any] = {}
        self._arrays: dict[int, Wire] = {}
        self.nodes: list[Node] = []
        self.inputs = [Wire(v.aval) for v in getattr(jaxpr, "jaxpr", jaxpr).invars]
        self.outputs = self._add(jaxpr, self.inputs, source_info_util.new_name_stack())
        self._link()

    def _constant(self, aval: Any, value: Any, number: Any) -> Wire:
        if number is None and id(value) in self._arrays:  # A table that each layer closes over.
            return self._arrays[id(value)]
        wire = self._arrays[id(value)] = Wire(aval, number=number, is_arange=_is_arange(value))
        self.constants[wire] = value
        return wire

    def _add(self, closed: Any, inputs: Sequence[Wire], scopes: Any) -> list[Wire]:
        jaxpr = getattr(closed, "jaxpr", closed)
        wires = dict(zip(jaxpr.invars, inputs, strict=True))
        for v, value in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
            wires[v] = self._constant(v.aval, value, _number(value))

        def read(v: Any) -> Wire:
            if type(v) is not Literal:
                return wires[v]
            aval: Any = v.aval
            number = None if aval.shape else np.asarray(v.val).astype(aval.dtype)[()]
            return self._constant(aval, v.val, number)

        for eqn in jaxpr.eqns:
            node = Node(
                eqn, [*map(read, eqn.invars)], scopes + eqn.source_info.name_stack, self._place
            )
            node.outputs = [Wire(v.aval, node) for v in eqn.outvars]
            node.name = _name(node, self._is_16_bit)
            if node.name == "jit" and self._opens(eqn):
                results = self._add(eqn.params["jaxpr"], node.inputs, node.name_stack)
            elif node.name == "softmax" and len(eqn.outvars) == 1:
                results = self._add_steps(node)
            else:
                results, numbers = node.outputs, [wire.number for wire in node.inputs]
                self.nodes.append(node)
                for wire in results if numbers else ():
                    is_copy = node.name in COPIES and node.name != "cast"
                    wire.number = numbers[0] if is_copy else compute(node, *numbers)
            wires.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _add_steps(self, call: Node) -> list[Wire]:
        first = len(self.nodes)
        call.outputs = self._add(call.params["call_jaxpr"], call.inputs, call.name_stack)
        call.steps = self.nodes[first:]
        for step in call.steps:
            step.call = call if step.outputs == call.outputs else None
        return call.outputs

    def _link(self) -> None:
        for wire in self.outputs:
            wire.users.append(None)
        live = []
        for node in reversed(self.nodes):
            if node.eqn.effects or any(wire.users for wire in node.outputs):
                live.append(node)
                for wire in node.inputs:
                    wire.users.append(node)
        self.nodes = live[::-1]
        for order, node in enumerate(self.nodes):
            node.order = order


def downstream(starts: Iterable[Node], ends: Sequence[Wire]) -> set[Node] | None:
    """The nodes from `starts` to `ends`. None if a value between them is used anywhere else."""
    last = max(wire.maker.order for wire in ends if wire.maker)
    found, waiting = set(), list[Node | None](starts)
    while waiting:
        node = waiting.pop()
        if node is None or node.order > last or node.eqn.effects:
            return None
        if node not in found:
            found.add(node)
            waiting += [user for wire in node.outputs if wire not in ends for user in wire.users]
    return found


def follows(wire: Wire, node: Node) -> bool:
    """Whether a wire may need `node`, or something with an effect after it, to have run."""
    seen, waiting = set(), [wire.maker]
    while waiting:
        maker = waiting.pop()
        if maker is not None and maker.order >= node.order and maker not in seen:
            if maker is node or maker.eqn.effects:
                return True
            seen.add(maker)
            waiting += [own.maker for own in maker.inputs]
    return False


def is_recomputed(first: Wire, second: Wire, depth: int = 24) -> bool:
    """Whether two wires come from the same values by the same steps."""
    if first is second or first.aval != second.aval:
        return first is second
    if first.number is not None or second.number is not None:
        return bool(first.number == second.number)
    a, b = first.maker, second.maker
    if a is None or b is None or not depth or a.eqn.effects:
        return False
    steps = [(n.eqn.primitive, n.params, n.outputs.index(w)) for n, w in ((a, first), (b, second))]
    pairs = zip(a.inputs, b.inputs, strict=False)
    return steps[0] == steps[1] and all(is_recomputed(*pair, depth - 1) for pair in pairs)
