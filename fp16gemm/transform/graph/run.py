"""Evaluates a program in the current trace, with each match in place of the nodes inside it."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend import source_info_util

from ...core.primitive import dot_p
from ...core.unfused import mark_unfused
from ..scopes import shared_scopes
from .indices import Axis, Index, Subscripts, arrange, flat
from .program import COPIES, Node, Program, Wire, downstream, follows, has_elements
from .view import NOTES, Miss, View

Results: TypeAlias = Sequence[tuple[jax.Array, Subscripts] | None]


@dataclasses.dataclass(eq=False)
class Match:
    """One operation that was found.

    Attributes:
        operation: what a miss would be called.
        results: the values that it gives. Only the first has to be used.
        operands: all that `compute` reads.
        hearts: the steps that it replaces first. No value between them and the results survives.
        compute: returns each result, with its subscripts.
        products: for each product of the fused operation, the nodes that it stands for.
        residual: an operand that it would like a copy of its own of: see `Run.wants_twin`.
        smaller: the same with less inside, for when another match has taken a step of this one.
    """

    operation: str
    results: Sequence[View]
    operands: Sequence[View]
    hearts: Sequence[Node]
    compute: Callable[["Run"], Results]
    products: Sequence[Sequence[Node]] = ()
    residual: View | None = None
    smaller: "Match | None" = None

    def __post_init__(self) -> None:
        inside = downstream(self.hearts, [view.wire for view in self.results])
        if inside is None or any(view.wire.maker in inside for view in self.operands):
            raise Miss("a value inside it is used elsewhere too")
        if any(follows(x.wire, early.node) for early in self.results[1:] for x in self.operands):
            raise Miss("one of its operands needs one of its results")
        self.inside = inside


@dataclasses.dataclass(frozen=True)
class Plan:
    """What to do with a program.

    Attributes:
        matches: by each wire that they give.
        uses: how often each wire is read. What only spelled out a match is never computed.
        as_written: the wires that are returned, or that a step outside all matches computes with.
        misses: for a step that could have been part of one, its name in reports and the reason.
        dtype: in which matches pass their results on. None for the code's own types.
        bind: runs one of the other nodes on its inputs.
    """

    matches: Mapping[Wire, Match]
    uses: collections.Counter[Wire]
    as_written: set[Wire]
    misses: Mapping[Node, tuple[str, str]]
    dtype: np.dtype | None
    bind: Callable[[Node, list[Any]], Sequence[Any]]


class Run:
    """Every wire keeps the type that the code gave it, so other steps run just as written.

    Matches read their operands from before any cast. So between two of them, a value stays in the
    type that the first left it in, and a match must widen an operand before it computes with it.

    Attributes:
        dtype: the plan's, for the match that is being computed.
    """

    def __init__(self, program: Program, plan: Plan, inputs: Sequence[Any]) -> None:
        self.dtype, self._program, self._plan = plan.dtype, program, plan
        self._values = program.constants | dict(zip(program.inputs, inputs, strict=True))
        self._uncast: dict[Wire, Any] = {}
        self._twins: dict[Wire, Any] = {}
        self._failed: dict[Match, str] = {}
        self._residuals = {m.residual.wire for m in plan.matches.values() if m.residual}
        self._uses = plan.uses
        self._constraints: dict[Index, tuple[Any, Any]] = {}
        self._outer_scopes = source_info_util.current_name_stack()

    def _match_of(self, node: Node) -> Match | None:
        match = self._plan.matches.get(node.outputs[0]) if node.outputs else None
        return None if match in self._failed else match

    def outputs(self) -> list[Any]:
        for node in self._program.nodes:
            if not node.outputs:
                self._evaluate(node)
            elif node.eqn.effects or any(self._uses[wire] for wire in node.outputs):
                self._ensure(node)
        return list(map(self.value, self._program.outputs))

    def _ensure(self, node: Node) -> None:
        wire = node.outputs[0]
        if wire not in self._uncast and (match := self._match_of(node)):
            self._evaluate_match(match)
        if wire not in self._values and not (wire in self._plan.matches and wire in self._uncast):
            self._evaluate(node)

    def value(self, wire: Wire) -> Any:
        """A wire's value as the code has it."""
        if wire not in self._values:
            assert wire.maker is not None
            self._ensure(wire.maker)
            if wire not in self._values:
                with wire.maker.eqn.ctx.manager:  # Its mesh, which `auto_axes` may have changed.
                    self._values[wire] = self._uncast[wire].astype(wire.aval.dtype)
        return self._values[wire]

    @contextlib.contextmanager
    def _at(self, node: Node, scopes: Any) -> Iterator[None]:
        """As if the user's own code were running there."""
        traceback, name_stack = node.eqn.source_info.traceback, self._outer_scopes + scopes
        with source_info_util.user_context(traceback, name_stack=name_stack), node.eqn.ctx.manager:
            yield

    def _bind(self, node: Node, inputs: list[Any]) -> list[Any]:
        with self._at(node, node.name_stack):
            results = list(self._plan.bind(node, inputs))
            miss = self._plan.misses.get(node)
            for match, reason in self._failed.items():
                miss = (match.operation, reason) if node is match.hearts[0] else miss
            return mark_unfused(results, *miss, is_miss=True) if miss else results

    def _evaluate(self, node: Node) -> None:
        node = node.call or node
        results = self._bind(node, list(map(self.value, node.inputs)))
        self._values.update(zip(node.outputs, results, strict=True))

    def uncast(self, wire: Wire) -> Any:
        """A wire's value without the casts since it was computed."""
        node = wire.maker
        if node and wire in self._plan.matches:
            self._ensure(node)
        elif node and node.name in COPIES and wire not in self._uncast:
            first = self.uncast(node.inputs[0])
            if node.name == "cast":
                return first
            if jnp.result_type(first) != wire.aval.dtype:
                results = self._bind(node, [first, *map(self.value, node.inputs[1:])])
                self._uncast.update(zip(node.outputs, results, strict=True))
        return self._uncast[wire] if wire in self._uncast else self.value(wire)

    def read(self, view: View, want: Subscripts, lean: bool = False) -> jax.Array:
        """An operand with those subscripts. With `lean`, it is not repeated along whole axes."""
        start = view.note or view
        x = jnp.asarray(self.uncast(start.wire))
        if lean and start is not view:  # A note may have come after a broadcast.
            kept = tuple((index,) for index in view.indices)
            return arrange(arrange(x, start.subscripts, kept), kept, want, lean)
        x = arrange(x, start.subscripts, want, lean)
        return x if lean else self._constrained(x, want)

    def read_vector(self, view: View | None, axis: Axis) -> jax.Array | None:
        """A bias, if there is one."""
        return None if view is None else self.read(view, (axis,))

    def is_used(self, view: View) -> bool:
        return self._uses[view.wire] > 0

    def wants_twin(self, view: View) -> bool:
        """Whether a result is both another match's residual and something else's input.

        Given two copies, a norm's backward kernel adds their gradients itself.
        """
        return view.wire in self._residuals and self._uses[view.wire] > 1

    def keep_twin(self, view: View, x: jax.Array, subscripts: Subscripts) -> None:
        self._twins[view.wire] = arrange(x, subscripts, view.subscripts)

    def read_residual(self, view: View, want: Subscripts) -> jax.Array:
        x = self.read(view, want)
        if view.wire in self._twins and view.note is None:
            return arrange(self._twins[view.wire], view.subscripts, want)
        return x

    def _constrained(self, x: jax.Array, subscripts: Subscripts) -> jax.Array:
        """A constraint on a value inside a match passes to the arrays that share its indices."""
        found = [self._constraints.get(flat(axis)[0]) if axis else None for axis in subscripts]
        if not any(found):
            return x
        sharding = next(filter(None, found))[0]
        entries = [jax.P.UNCONSTRAINED if own is None else own[1] for own in found]
        return lax.with_sharding_constraint(x, sharding.update(spec=jax.P(*entries)))

    def _evaluate_match(self, match: Match) -> None:
        for view in match.operands:  # Now, so that no other match is computed inside this one.
            self.uncast((view.note or view).wire)
        if reason := self._refusal_by_mesh(match):
            self._failed[match] = reason
        else:
            self._uncast |= self._results(match)

    def _refusal_by_mesh(self, match: Match) -> str | None:
        """Tries a match in a trace of its own, so that a failure leaves nothing in the program."""
        wires = [wire for node in match.inside for wire in (*node.inputs, *node.outputs)]
        meshes = {wire.aval.sharding.mesh for wire in wires if has_elements(wire)}
        if not any(mesh.explicit_axes for mesh in meshes):
            return None
        if len({mesh.axis_types for mesh in meshes if not mesh.empty}) > 1:
            return "the mesh's axes are explicit for only some of its steps"
        before = self._values.copy(), self._uncast.copy(), self._twins.copy()
        try:
            jax.eval_shape(lambda: [*self._results(match).values()])
        except Exception as error:  # JAX has several kinds for a layout that a mesh forbids.
            cause = str(error).partition(".")[0]
            return f"the mesh splits its arrays in a way that it cannot take: {cause}"
        finally:
            self._values, self._uncast, self._twins = before
        return None

    def _results(self, match: Match) -> dict[Wire, jax.Array]:
        inside = sorted(match.inside, key=lambda node: node.order)
        notes = [node for node in inside if node.name in NOTES]
        self._constraints = _constraints_by_index(notes, match.results[0].seen)
        products = [node for node in inside if node.eqn.primitive is dot_p]
        self.dtype = self.dtype_of(products[-1]) if products else self._plan.dtype
        # Operands come from before the code's casts, so their types may differ.
        promotion = jax.numpy_dtype_promotion("standard")
        with self.in_place_of(match.products or [match.hearts[:1]]), promotion:
            found = zip(match.results, match.compute(self), strict=True)
            results = {view.wire: self._as(view, *own, notes) for view, own in found if own}
            if miss := self._plan.misses.get(match.hearts[0]):
                marked = mark_unfused([*results.values()], *miss, is_miss=True)
                results = dict(zip(results, marked, strict=True))
        return results

    @contextlib.contextmanager
    def in_place_of(self, parts: Sequence[Sequence[Node]]) -> Iterator[None]:
        """Gives what runs in this block the paths of these nodes, and the first one's line."""
        scopes = shared_scopes([[node.name_stack for node in own] for own in parts])
        with self._at(parts[0][0], scopes):
            yield

    def _as(self, view: View, x: jax.Array, have: Subscripts, notes: list[Node]) -> jax.Array:
        """A match's result in the layout and the sharding that the code expects."""
        x = arrange(self._constrained(x, have), have, view.subscripts)
        for node in notes:
            x = checkpoint_name(x, node.params["name"]) if node.name == "name" else x
        expected, found = view.wire.aval, jax.typeof(x)
        if expected.sharding.mesh.explicit_axes and expected.sharding != found.sharding:
            x = jax.reshard(x, expected.sharding)
        missing = expected.manual_axis_type.varying - found.manual_axis_type.varying
        return lax.pcast(x, tuple(missing), to="varying") if missing else x

    def dtype_of(self, product: Node) -> np.dtype | None:
        """The plan's type. But a layer is given bf16 for its range, which float16 would undo."""
        own = product.params["slots"][0].mode.activation_dtype
        is_wider = self._plan.dtype == jnp.float16 and own == jnp.bfloat16
        return np.dtype(own) if is_wider else self._plan.dtype

    def result_dtype(self, view: View) -> np.dtype:
        """The type in which to pass a result on: the plan's, or what the code casts it to."""
        return self.dtype or _cast_to(view.wire)

    def needed_dtype(self, view: View) -> np.dtype:
        """The type in which a result is read: the code's, unless only matches read it."""
        is_as_written = view.wire in self._plan.as_written
        return _cast_to(view.wire) if is_as_written else self.result_dtype(view)


def _cast_to(wire: Wire) -> np.dtype:
    """The widest type in which any step needs a wire."""
    needs = [
        _cast_to(user.outputs[0])
        if user and user.name in COPIES and len(user.outputs) == 1
        else wire.aval.dtype
        for user in wire.users
    ]
    widest = np.dtype(jnp.result_type(*needs))
    return widest if widest.itemsize < wire.aval.dtype.itemsize else wire.aval.dtype


def _constraints_by_index(
    notes: Sequence[Node], seen: Mapping[Wire, Subscripts]
) -> dict[Index, tuple[Any, Any]]:
    """For the outermost index of each constrained axis, its sharding and its entry in the spec."""
    found = {}
    for node in notes:
        sharding: Any = node.params.get("sharding")
        subscripts = seen.get(node.outputs[0], ())
        if node.name == "sharding_constraint" and hasattr(sharding, "spec"):
            entries = (*sharding.spec, *[None] * len(subscripts))
            for axis, entry in zip(subscripts, entries, strict=False):
                if axis:
                    found[flat(axis)[0]] = sharding, entry
    return found
