"""Lets fused kernels stand in for a plain JAX function, under every transform.

`custom_vjp` would lose `jvp`, `hessian` and `linear_transpose`. Here each kernel call carries its
reference as a jaxpr. The kernels serve the value and the first reverse derivative on a GPU, and the
reference serves all else. `lowering` settles which kernels, when the card is known.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, Self

import jax
from jax.core import ShapedArray
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, partial_eval, xla
from jax.tree_util import PyTreeDef

from ..dispatch.request import Request
from ..dispatch.select import Entry, KernelTable, is_reference, select
from ..kernels.implementation import KernelsT
from ..numerics.shapes import is_symbolic
from ..runtime.card import local_cards, show_devices_to
from .axes import BATCH, Axes, fold_into_batch, gather_weights, spread
from .dot import Arithmetic
from .primitive import vary_alike
from .unfused import REFERENCE_SCOPE, mark_unfused


class FusedOp(Generic[KernelsT]):
    """An operation that has kernels. Subclasses are frozen dataclasses of its static arguments.

    `inputs` is a pytree of float arrays, and `context` one of arrays that have no gradient.
    `reference` and `forward` return `(output, saved)`. `saved` is what `backward` wants kept, or
    `()` unless `saves`. It means the same in every implementation, so that each pass can take its
    own.
    """

    @property
    def table(self) -> KernelTable[Any, KernelsT]:
        raise NotImplementedError

    @functools.cached_property
    def request(self) -> Request:
        return self.arithmetic.request  # type: ignore[attr-defined]

    def axes(self, inputs: Any) -> Axes:
        """How it can be cut into like operations, for a mesh or `vmap`."""
        raise NotImplementedError

    def for_shard(self, inputs: Any) -> Self:
        """The operation on one device's inputs, if it has static arguments that count an axis."""
        return self

    def for_gradients(self, wanted: Any) -> Self:
        """The operation whose `backward` may skip the inputs that are None in `wanted`."""
        return self

    def with_arithmetic(self, arithmetic: Arithmetic) -> Self:
        """The same operation in other modes. Only one that has products is asked."""
        return dataclasses.replace(self, arithmetic=arithmetic)  # type: ignore[type-var]

    def describe(self, inputs: Any, context: Any) -> Any:
        """The call, as in `kernels.specs`. It may read only shapes and dtypes."""
        raise NotImplementedError

    def reference(self, inputs: Any, context: Any, saves: bool) -> tuple[Any, Any]:
        """The operation in plain JAX."""
        raise NotImplementedError

    def forward(self, kernels: KernelsT, inputs: Any, context: Any, saves: bool) -> tuple[Any, Any]:
        raise NotImplementedError

    def backward(
        self, kernels: KernelsT, inputs: Any, context: Any, saved: Any, cotangent: Any
    ) -> Any:
        """The gradients of `inputs`, in their structure and dtypes."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class ModelessOp(FusedOp[KernelsT]):
    """One that has no product, and so no mode."""

    request: Request = dataclasses.field(default_factory=Request.current, kw_only=True)


class Stage(enum.StrEnum):
    """The part of an operation that one equation is."""

    FORWARD = "forward"
    TANGENT = "tangent"  # It has no kernel, but its transpose is the backward stage.
    BACKWARD = "backward"
    REWRITTEN = "plain"  # Its reference was changed, so no kernel computes the same.


# Its parameters are the `op`, the `stage`, whether that `saves` anything, the `tree` of its
# arguments, and the stage's `reference` as a jaxpr.
fused_p = Primitive("fp16gemm_fused")
fused_p.multiple_results = True
fused_p.def_impl(functools.partial(xla.apply_primitive, fused_p))
fused_p.def_abstract_eval(lambda *_, reference, **__: reference.out_avals)


def _only(wanted: Any, tree: Any) -> Any:
    """`tree` with None for each array whose place in `wanted` holds None.

    An input with no tangent is frozen. Its place holds None in the tangent stage's last argument
    and in the backward stage's, where the other places hold `()`. It then gets no gradient.
    """
    return jax.tree.map(lambda x, own: None if own is None else x, tree, wanted)


def _reference_stage(op: FusedOp, stage: Stage, saves: bool, *args: Any) -> Any:
    inputs, context, *rest = args
    if stage == Stage.FORWARD:
        return op.reference(inputs, context, saves)

    def output(moving: Any) -> Any:
        whole = jax.tree.map(lambda x, own: x if own is None else own, inputs, moving)
        return op.reference(whole, context, False)[0]

    direction, moving = rest[1], _only(rest[-1], inputs)
    if stage == Stage.TANGENT:
        return jax.jvp(output, (moving,), (direction,))[1]
    return jax.vjp(output, moving)[1](direction)[0]


def _run_stage(entry: Entry, op: FusedOp, stage: Stage, saves: bool, *args: Any) -> Any:
    if is_reference(entry):
        return _reference_stage(op, stage, saves, *args)
    if stage == Stage.FORWARD:
        return op.forward(entry.kernels(for_training=saves), args[0], args[1], saves)
    *args, wanted = args  # type: ignore[assignment]
    backward = functools.partial(
        op.for_gradients(wanted).backward, entry.kernels(for_training=True)
    )
    if len(jax.tree.leaves(_only(wanted, args[0]))) == len(jax.tree.leaves(args[0])):
        return backward(*args)
    # The kernels that make only frozen inputs' gradients are dead code, and need no compiling.
    traced, shapes = jax.make_jaxpr(lambda: _only(wanted, backward(*args)), return_shape=True)()
    live, _ = partial_eval.dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals))
    return jax.tree.unflatten(jax.tree.structure(shapes), jax.core.eval_jaxpr(live, traced.consts))


@functools.lru_cache(maxsize=512)
def _trace_reference(
    op: FusedOp, stage: Stage, saves: bool, tree: Any, *types: Any
) -> tuple[ClosedJaxpr, Any]:
    function = functools.partial(_reference_stage, op, stage, saves)
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*tree.unflatten(types))
    return jaxpr, jax.tree.structure(shapes)


def _call(op: FusedOp, stage: Stage, *args: Any, saves: bool = False) -> Any:
    leaves, tree = jax.tree.flatten(args)
    reference, out_tree = _trace_reference(op, stage, saves, tree, *map(jax.typeof, leaves))
    outputs = fused_p.bind(*leaves, op=op, stage=stage, saves=saves, tree=tree, reference=reference)
    return out_tree.unflatten(outputs)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _apply(op: FusedOp, inputs: Any, context: Any) -> Any:
    return _call(op, Stage.FORWARD, inputs, context)[0]


@functools.partial(_apply.defjvp, symbolic_zeros=True)
def _apply_jvp(op: FusedOp, primals: Any, tangents: Any) -> tuple[Any, Any]:
    output, saved = _call(op, Stage.FORWARD, *primals, saves=True)
    direction = jax.tree.map(lambda t: None if isinstance(t, SymbolicZero) else t, tangents[0])
    return output, _call(op, Stage.TANGENT, *primals, saved, direction)


def _why_no_kernel(op: FusedOp, inputs: Any, context: Any) -> str | None:
    """None if kernels would run on some card of this host."""
    leaves = jax.tree.leaves((inputs, context))
    if any(is_symbolic(x.shape) or x.size == 0 for x in leaves):
        return "an array is empty, or has a symbolic size"
    call = op.describe(inputs, context)
    selections = [select(op.table, call, op.request, card) for card in local_cards()]
    if not any(selection.is_fused for selection in selections):
        return selections[0].reason
    return None


def run(op: FusedOp, inputs: Any, context: Any = ()) -> Any:
    """The output of `op`, by the best implementation in its table."""
    leaves, tree = jax.tree.flatten((inputs, context))
    leaves = gather_weights(spread(op.axes(inputs)[:2], (inputs, context)), leaves)
    inputs, context = jax.tree.unflatten(tree, leaves)
    if reason := _why_no_kernel(op, inputs, context):
        with jax.named_scope(REFERENCE_SCOPE):
            output, _ = op.reference(inputs, context, False)
        return mark_unfused(output, op.table.operation, reason)
    show_devices_to(fused_p)
    return _apply(op, *jax.tree.unflatten(tree, vary_alike(*leaves)))


@dataclasses.dataclass(frozen=True)
class Call:
    """An equation of `fused_p`: its parameters, and the types of its operands."""

    op: FusedOp
    stage: Stage
    saves: bool
    tree: PyTreeDef
    types: tuple[ShapedArray, ...]

    @classmethod
    def of(cls, params: Mapping[str, Any], types: Iterable[Any]) -> Self:
        return cls(params["op"], params["stage"], params["saves"], params["tree"], tuple(types))

    def trace(self) -> tuple[ClosedJaxpr, PyTreeDef]:
        """The stage's reference, and the structure of its results."""
        return _trace_reference(self.op, self.stage, self.saves, self.tree, *self.types)

    def labels(self) -> tuple[list[str], list[str]]:
        """The `Axes` label of each operand, and of each result."""
        args = self.tree.unflatten(self.types)
        axes, (reference, out_tree) = self.op.axes(args[0]), self.trace()
        operands, results = {
            Stage.FORWARD: ((), (axes.output, axes.saved)),
            Stage.TANGENT: ((axes.saved, axes.inputs), axes.output),
            Stage.BACKWARD: ((axes.saved, axes.output, ""), axes.inputs),
        }[self.stage]
        return (
            spread((axes.inputs, axes.context, *operands), args),
            spread(results, out_tree.unflatten(reference.out_avals)),
        )

    def run(self, entry: Entry, *leaves: jax.Array) -> list[jax.Array]:
        """The stage by one implementation, on its whole operands or on a shard of them."""
        args = self.tree.unflatten(leaves)
        op = self.op.for_shard(args[0])
        return jax.tree.leaves(_run_stage(entry, op, self.stage, self.saves, *args))


def with_arithmetic(eqn: JaxprEqn, arithmetic: Arithmetic) -> JaxprEqn:
    """An equation of `fused_p` in other modes. It keeps its kernels, if those modes have any."""
    op = eqn.params["op"].with_arithmetic(arithmetic)
    with eqn.ctx.manager:
        reference, _ = Call.of(eqn.params | {"op": op}, (v.aval for v in eqn.invars)).trace()
    return eqn.replace(params=eqn.params | {"op": op, "reference": reference})


def _transpose(
    cotangents: list[Any],
    *leaves: Any,
    op: FusedOp,
    stage: Stage,
    tree: Any,
    reference: ClosedJaxpr,
    **_: Any,
) -> list[Any]:
    cotangents = list(map(ad.instantiate_zeros, cotangents))
    unknown = [i for i, leaf in enumerate(leaves) if ad.is_undefined_primal(leaf)]
    if stage == Stage.TANGENT:
        *known, direction = tree.unflatten(leaves)
        types = jax.tree.map(jax.typeof, tuple(known[:2]))
        out_tree = _trace_reference(
            op, Stage.FORWARD, True, jax.tree.structure(types), *jax.tree.leaves(types)
        )[1]
        cotangent = out_tree.children()[0].unflatten(cotangents)
        wanted = jax.tree.map(lambda _: (), direction)
        gradients = jax.tree.leaves(_call(op, Stage.BACKWARD, *known, cotangent, wanted))
        by_position = dict(enumerate(gradients, start=len(leaves) - len(gradients)))
    else:
        linear = _holding(reference, leaves, unknown)
        transposed = jax.linear_transpose(linear, *(leaves[i].aval for i in unknown))
        by_position = dict(zip(unknown, transposed(cotangents), strict=True))
    return [by_position[i] if i in unknown else None for i in range(len(leaves))]


def _holding(reference: ClosedJaxpr, leaves: Any, free: list[int]) -> Callable[..., list[Any]]:
    """The reference as a function of the arguments at the `free` positions alone."""

    def function(*values: Any) -> list[Any]:
        given = dict(zip(free, values, strict=True))
        return jaxpr_as_fun(reference)(*(given.get(i, leaf) for i, leaf in enumerate(leaves)))

    return function


def _jvp(primals: Any, tangents: Any, *, reference: ClosedJaxpr, **_: Any) -> Any:
    moving = [i for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]
    function = _holding(reference, primals, moving)
    return jax.jvp(function, [primals[i] for i in moving], [tangents[i] for i in moving])


def _batch(
    leaves: Sequence[jax.Array], mapped: Sequence[int | None], **params: Any
) -> tuple[list[jax.Array], list[int]]:
    """The mapped axis joins the batch, unless a weight, its gradient or a mesh is in the way."""
    call, reference = Call.of(params, params["reference"].in_avals), params["reference"]
    size = next(x.shape[axis] for x, axis in zip(leaves, mapped, strict=True) if axis is not None)
    folded = None
    if call.stage != Stage.REWRITTEN and not is_symbolic((size,)) and size > 0:
        operands, results = call.labels()
        if all(label.startswith(BATCH) for label in results):
            folded = fold_into_batch(operands, leaves, mapped, size)
    if folded is None:
        outputs = jax.vmap(jaxpr_as_fun(reference), in_axes=tuple(mapped))(*leaves)
        reason = (
            "vmap maps its weights, their gradients or its dropout key, or maps over batches that "
            "an explicit mesh splits; use a batch axis"
        )
        return mark_unfused(outputs, call.op.table.operation, reason), [0] * len(outputs)
    results = _call(call.op, call.stage, *call.tree.unflatten(folded), saves=call.saves)
    outputs = [x.reshape(size, -1, *x.shape[1:]) for x in jax.tree.leaves(results)]
    return outputs, [0] * len(outputs)


ad.primitive_jvps[fused_p] = _jvp
ad.primitive_transposes[fused_p] = _transpose
batching.primitive_batchers[fused_p] = _batch
