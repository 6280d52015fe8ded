"""Finds the operations that a jaxpr spells out, and evaluates it with our fused ones instead."""

import collections
import dataclasses
import functools
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxprs_in_params

from ..core.primitive import dot_p
from ..dispatch.request import Request
from ..runtime.card import assumed_card
from ..sharding.rule import axes_in_type
from . import tracing
from .graph.program import COPIES, Node, Program, Wire, has_elements
from .graph.run import Match, Plan, Run
from .graph.view import Apart, Miss, View
from .patterns import attention, dense, look_up, loss, mlp, norm, rope
from .rewrite import shard_map_like, sites
from .scopes import Location

Pattern = Callable[[View], Match | None]
# Of those that end at one value, the larger comes first.
PATTERNS: tuple[Pattern, ...] = (
    attention.find,
    loss.find,
    norm.find,
    rope.find,
    mlp.find,
    dense.find,
    look_up.find,
)
_IN_JIT = {"max": jax.jit(jax.lax.max), "min": jax.jit(jax.lax.min)}
_TOO_LATE = "the code was differentiated before it was wrapped"
_UNKNOWN = {
    "softmax": "it is in no attention or cross-entropy that we can read",
    "norm": "it is no LayerNorm or RMSNorm that we can read",
    "product": "it is no dense layer",
    "rope": "it is a product of complex numbers, but no RoPE that we can read",
}


def _reaches(wire: Wire, name: str, is_forward: bool, depth: int) -> bool:
    """Whether such a step comes soon after a wire, or soon before it."""
    nodes = [own for own in (wire.users if is_forward else [wire.maker]) if own and depth]
    return any(
        node.name == name
        or any(
            _reaches(x, name, is_forward, depth - 1)
            for x in (node.outputs if is_forward else node.inputs)
        )
        for node in nodes
        if node.eqn.primitive is not dot_p
    )


def _looks_like(node: Node) -> str | None:
    """What a report calls a step that could have been the heart of an operation."""
    if node.eqn.primitive is dot_p:
        return "product" if node.params["slots"][0].role == "forward" else None
    if node.name == "exp" and _reaches(node.outputs[0], "reduce_sum", True, 3):
        return "softmax"
    if node.name == "real" and (maker := node.inputs[0].maker) and maker.name == "mul":
        return "rope" if _reaches(node.inputs[0], "imag", True, 1) else None
    is_half = node.name == "pow" and node.inputs[1].number in (0.5, -0.5)
    is_root = (is_half or node.name in ("rsqrt", "sqrt")) and node.outputs[0].aval.size != 1
    return "norm" if is_root and _reaches(node.inputs[0], "reduce_sum", False, 8) else None


def _is_plain_call(eqn: JaxprEqn) -> bool:
    placements = (*eqn.params["in_shardings"], *eqn.params["out_shardings"])
    is_placed = any(isinstance(own, jax.sharding.Sharding) for own in placements)
    return not (is_placed or eqn.params["compiler_options_kvs"])


def needs_its_jit(eqn: JaxprEqn) -> bool:
    """Whether JAX can differentiate a step only inside a jit, such as that of `jnp.maximum`.

    Tracing inlines that jit. Without one, the derivative loses an explicit mesh's sharding.
    """
    if eqn.primitive.name not in _IN_JIT:
        return False
    aval: Any = eqn.outvars[0].aval
    return any(axes_in_type(aval)) and not _is_being_traced()


def _is_being_traced() -> bool:
    return isinstance(jax.lax.iota(np.int32, 1), jax.core.Tracer)


@dataclasses.dataclass(frozen=True, eq=False)
class Fuser:
    """Runs after `retarget`, so a product that it sees is ours, and knows its modes and its weight.

    Attributes:
        covers: whether the operations at a place have a mode.
        dtype: in which they pass their results on.
        is_16_bit: whether any product rounds its operands to 16 bits or fewer.
        fuses: whether to look for more than single products.
        is_late: whether the code is already differentiated. Its gradients then read the values
            inside each operation, so none can be fused.
    """

    covers: Callable[[Location], bool]
    dtype: np.dtype | None
    is_16_bit: bool
    fuses: bool = True
    is_late: bool = False
    # jit knows a program by its jaxpr's identity, so the same one must give the same result.
    _done: Any = dataclasses.field(default_factory=weakref.WeakKeyDictionary)

    def evaluate(self, jaxpr: Any, inputs: Sequence[Any], place: Location) -> list[Any]:
        # Outside of jit, a jitted model must stay one compiled call.
        is_traced = _is_being_traced()

        def opens(eqn: JaxprEqn) -> bool:
            return _is_plain_call(eqn) and (is_traced or not sites(eqn.params["jaxpr"], place))

        program = Program(jaxpr, place, opens, self.is_16_bit)
        return Run(program, self._plan(program), inputs).outputs()

    def _plan(self, program: Program) -> Plan:
        matches: dict[Wire, Match] = {}
        misses: dict[Node, tuple[str, str]] = {}
        reasons: dict[Node, str] = {}
        taken: set[Node] = set()
        uses, as_written = collections.Counter(program.outputs), set(program.outputs)
        # Backwards, so that each operation is met at its end, and with all that it can take in.
        for node in reversed(program.nodes):
            if node in taken or not (node.eqn.effects or any(uses[x] for x in node.outputs)):
                continue
            match = next(self._matches(node, reasons, misses, taken), None)
            whole = node.call or node
            for step in (whole.steps or [node]) if self.fuses and not match else ():
                if (kind := _looks_like(step)) and self._is_open([whole]):
                    why = _TOO_LATE if self.is_late else reasons.get(step, _UNKNOWN[kind])
                    misses[whole] = kind, why
            if not match and self.dtype and _can_end_a_match(node) and self._is_open([node]):
                match = dense.as_product_alone(View.of(node.outputs[0]))
            if match:
                taken |= match.inside
                matches |= {view.wire: match for view in match.results}
            elif node.name not in COPIES or not as_written.isdisjoint(node.outputs):
                as_written.update(whole.inputs)
            uses.update([(x.note or x).wire for x in match.operands] if match else whole.inputs)
        if self.is_late and any(kind != "product" for kind, _ in misses.values()):
            advice = "wrap the loss and then take its gradient, or pass fuse=False"
            warnings.warn(f"with_precision fuses nothing: {_TOO_LATE}; {advice}", stacklevel=2)
        return Plan(matches, uses, as_written, misses, self.dtype, self._bind)

    def _matches(
        self,
        node: Node,
        reasons: dict[Node, str],
        misses: dict[Node, tuple[str, str]],
        taken: set[Node],
    ) -> Iterator[Match]:
        """The operations that end at a node. It adds the near misses to `reasons` or `misses`."""
        for pattern in (
            PATTERNS if self.fuses and not self.is_late and _can_end_a_match(node) else ()
        ):
            try:
                match = pattern(View.of(node.outputs[0]))
            except Miss as miss:
                step = miss.node or node
                if not isinstance(miss, Apart):
                    reasons.setdefault(step, str(miss))
                elif self._is_open([step]):
                    misses[step] = "mlp", str(miss)
                continue
            while match and not taken.isdisjoint(match.inside):
                match = match.smaller
            if match and self._is_open(match.hearts):
                yield match

    def _is_open(self, nodes: Sequence[Node]) -> bool:
        return all(self.covers(node.place) and not node.place.is_in_our_operation for node in nodes)

    def _bind(self, node: Node, inputs: list[Any]) -> Sequence[Any]:
        """Runs a node. A loop stays a loop, with its body fused."""
        name, primitive, params = node.name, node.eqn.primitive, node.params
        if needs_its_jit(node.eqn):
            return [_IN_JIT[name](*inputs)]
        if name == "shard_map":
            evaluate = functools.partial(self.evaluate, place=node.place)
            return shard_map_like(node.eqn, evaluate)(*inputs)
        if name in ("remat2", "checkpoint") and not params["differentiated"]:

            def body(*inputs: Any) -> tuple[Any, ...]:
                return tuple(self.evaluate(params["jaxpr"], inputs, node.place))

            options = {key: params[key] for key in ("policy", "prevent_cse")}
            return jax.checkpoint(body, **options)(*inputs)
        if name in ("jit", "scan", "while", "cond") and _may_hold_an_operation(node.eqn):
            params = {key: self._fused(value, node.place) for key, value in params.items()}
        results = primitive.bind(*inputs, **primitive.get_bind_params(params))
        return results if primitive.multiple_results else [results]

    def _fused(self, value: Any, place: Location) -> Any:
        if type(value) is tuple and value and isinstance(value[0], ClosedJaxpr):  # cond's branches.
            return tuple(self._fused(own, place) for own in value)
        if not isinstance(value, ClosedJaxpr):
            return value
        done, key = self._done.setdefault(value, {}), (place, Request.current(), assumed_card())
        if key not in done:
            body = functools.partial(self.evaluate, value, place=place)
            done[key] = jax.make_jaxpr(lambda *inputs: body(inputs))(*value.in_avals)
        return done[key]


def _can_end_a_match(node: Node) -> bool:
    return len(node.outputs) == 1 and node.is_readable and has_elements(node.outputs[0])


def _may_hold_an_operation(eqn: JaxprEqn) -> bool:
    inner = (own for jaxpr in jaxprs_in_params(eqn.params) for own in jaxpr.eqns)
    names = "fp16gemm_dot", "reduce_sum", "gather", "concatenate"
    return any(own.primitive.name in names or _may_hold_an_operation(own) for own in inner)


def fused(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function of arrays whose products are ours, with the operations in it fused."""
    fuser = Fuser(lambda place: True, None, is_16_bit=True)

    def evaluate(jaxpr: ClosedJaxpr, inputs: list[Any]) -> Any:
        return fuser.evaluate(jaxpr, inputs, Location())

    return lambda *args: tracing.run_pure(function, args, evaluate)
