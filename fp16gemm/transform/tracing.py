"""Turns a call of any function into a jaxpr, and a run of that jaxpr back into the call's effects.

`jax.make_jaxpr` alone would trace flags as arrays, drop the state updates of NNX objects, and
record no module paths for them.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from flax import linen, nnx
from jax.extend.core import ClosedJaxpr

PATH_SCOPE = "fp16gemm.path:"
_TAG = "fp16gemm"

# Runs a jaxpr, or a rewritten one, on its inputs. None leaves the call without effects.
Evaluate: TypeAlias = Callable[[ClosedJaxpr, list[Any]], Sequence[Any] | None]


def _is_array(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def is_stateful(x: Any) -> bool:
    return isinstance(x, nnx.Pytree | nnx.Variable)


def _pick(
    tree: Any, wanted: Callable[[Any], bool]
) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """The wanted parts of a pytree, and a function that puts others in their places."""
    leaves, structure = jax.tree.flatten(tree, is_leaf=wanted)
    places = [i for i, leaf in enumerate(leaves) if wanted(leaf)]
    # `refill` may outlive a trace, so it must not hold its tracers.
    others = {i: leaf for i, leaf in enumerate(leaves) if not wanted(leaf)}

    def refill(values: Sequence[Any]) -> Any:
        new = others | dict(zip(places, values, strict=True))
        return jax.tree.unflatten(structure, [new[i] for i in range(len(new))])

    return [leaves[i] for i in places], refill


def _array_names(args: Any, names: Any) -> tuple[str, ...]:
    """A name for each array in `args`, such as ``params['kernel']``. `names` is a prefix of it."""
    found: list[str] = []

    def collect(name: str, part: Any) -> None:
        leaves = jax.tree.leaves_with_path(part)
        found.extend(name + jax.tree_util.keystr(path) for path, x in leaves if _is_array(x))

    jax.tree.map(collect, names, args)
    return tuple(found)


def _positional_names(call: functools.partial[Any]) -> tuple[str, ...]:
    """The function's names for the positional arguments of a call made by `unbind`."""
    if call.func is _call_method:
        names, function = ["", ""], getattr(*call.args[:2])
    else:
        names, function = [""], call.args[0]
    with contextlib.suppress(ValueError):  # A builtin may have no signature.
        parameters = inspect.signature(function).parameters.values()
        names += [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return tuple(names + [""] * len(call.args))[: len(call.args)]


def run_pure(function: Callable[..., Any], args: Any, evaluate: Evaluate, names: Any = "") -> Any:
    """`function(*args)` by way of a jaxpr. Only arrays are traced; the rest passes as it is.

    `names` is a pytree prefix of `args`. The jaxpr's inputs are named after it.
    """
    inputs, with_inputs = _pick(args, _is_array)
    with_outputs = []

    def flat(*inputs: Any) -> list[Any]:
        outputs, refill = _pick(function(*with_inputs(inputs)), _is_array)
        with_outputs.append(refill)
        return outputs

    traced = jax.make_jaxpr(flat)(*inputs)
    info = traced.jaxpr.debug_info._replace(arg_names=_array_names(args, names))
    outputs = evaluate(ClosedJaxpr(traced.jaxpr.replace(debug_info=info), traced.consts), inputs)
    return None if outputs is None else with_outputs[0](outputs)


def _in_scope(method: Callable[..., Any], scope: str) -> Callable[..., Any]:
    @functools.wraps(method)
    def scoped(*args: Any, **kwargs: Any) -> Any:
        with jax.named_scope(scope):
            return method(*args, **kwargs)

    return scoped


@functools.cache
def _labelled(cls: type, path: str) -> type:
    """A subclass whose methods record `path`. Unlike an identity, it survives NNX's transforms."""
    members: dict[str, Any] = {"_fp16gemm_original": cls, "__module__": cls.__module__}
    for name in dir(cls):
        method = inspect.getattr_static(cls, name, None)
        is_own = name == "__call__" or not (name.startswith("_") or hasattr(nnx.Module, name))
        if is_own and callable(method) and hasattr(method, "__get__"):
            if isinstance(method, staticmethod | type):
                continue
            suffix = "" if name == "__call__" else f".{name}"
            members[name] = _in_scope(method, PATH_SCOPE + path + suffix)
    is_pytree = jax.tree_util.is_tree_node(cls)
    return type(cls)(cls.__name__, (cls,), members, pytree=is_pytree)


def _modules(root: Any) -> list[tuple[tuple[Any, ...], nnx.Module]]:
    nodes = nnx.iter_graph(root, graph=True)
    return [(path, node) for path, node in nodes if isinstance(node, nnx.Module)]


def _label(roots: list[Any]) -> Callable[[Any], None]:
    """Labels every module with its path. Returns a function that undoes it, in results too."""
    before: dict[type, type] = {}
    for root in roots:
        for path, module in _modules(root):
            if type(module) not in before and not hasattr(module, "_fp16gemm_original"):
                name = "/".join(map(str, (type(root).__name__, *path)))
                labelled = _labelled(type(module), name)
                before[labelled] = type(module)
                object.__setattr__(module, "__class__", labelled)

    def unlabel(results: Any) -> None:
        for root in roots + _pick(results, is_stateful)[0]:
            for _, module in _modules(root):
                object.__setattr__(module, "__class__", before.get(type(module), type(module)))

    return unlabel


def _call_method(owner: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(owner, name)(*args, **kwargs)


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def unbind(function: Callable[..., Any]) -> functools.partial[Any]:
    """The same function, with any NNX objects that it is bound to in sight, as arguments."""
    if isinstance(function, functools.partial):
        inner = unbind(function.func)
        keywords = inner.keywords | function.keywords
        return functools.partial(inner.func, *inner.args, *function.args, **keywords)
    if inspect.ismethod(function) and is_stateful(function.__self__):
        return functools.partial(_call_method, function.__self__, function.__name__)
    return functools.partial(_call, function)


def _values(node: Any) -> dict[Any, list[Any]]:
    variables = nnx.to_flat_state(nnx.state(node, graph=True))
    return {path: jax.tree.leaves(variable) for path, variable in variables}


def run(function: Callable[..., Any], args: Any, kwargs: Any, evaluate: Evaluate) -> Any:
    """`run_pure`, for a function that may also update NNX objects among its arguments."""
    call = unbind(functools.partial(function, *args, **kwargs))
    nodes, with_nodes = _pick((call.args, call.keywords), is_stateful)

    def pure(graph: Any, state: Any, args: Any, kwargs: Any) -> Any:
        with nnx.merge_context(_TAG, True) as context:
            # Fresh variables, for the caller's must not see this trace.
            copies = context.merge(graph, jax.tree.map(lambda x: x, state))
        args, kwargs = jax.tree.map(
            lambda x: copies[x.index] if isinstance(x, _Node) else x, (args, kwargs)
        )
        structure, before = nnx.graphdef(copies, graph=True), _values(copies)
        unlabel = _label(copies)
        with linen.override_named_call(True):
            result = call.func(*args, **kwargs)
        unlabel(result)
        places = {id(copy): _Node(i) for i, copy in enumerate(copies)}
        returned, refill = _pick(result, lambda x: id(x) in places)
        result = refill([places[id(x)] for x in returned])
        with nnx.split_context(_TAG) as context:  # Its end also makes NNX let go of the tracers.
            if nnx.graphdef(copies, graph=True) != structure:
                return result, *context.split(copies)
        # Only what changed goes back: the rest may belong to an outer trace, and be read-only.
        after = _values(copies)
        changed = [
            (path, variable)
            for path, variable in nnx.to_flat_state(nnx.state(copies, graph=True))
            if list(map(id, before[path])) != list(map(id, after[path]))
        ]
        return result, None, nnx.from_flat_state(changed)

    with nnx.update_context(_TAG):
        with nnx.split_context(_TAG) as context:
            graph, state = context.split(nodes)
        placeholders = with_nodes([_Node(i) for i in range(len(nodes))])
        names = "variables", _positional_names(call), ""
        outcome = run_pure(functools.partial(pure, graph), (state, *placeholders), evaluate, names)
        if outcome is None:
            return None
        result, graph, state = outcome
        if graph is None:
            nnx.update(nodes, state)
        else:
            with nnx.merge_context(_TAG, False) as context:
                context.merge(graph, state)
    returned, refill = _pick(result, lambda x: isinstance(x, _Node))
    return refill([nodes[x.index] for x in returned])


class _Node:
    """Stands for one of the NNX objects among the arguments."""

    def __init__(self, index: int) -> None:
        self.index = index


def jaxpr_of(function: Callable[..., Any], *args: Any, **kwargs: Any) -> ClosedJaxpr:
    """The jaxpr of a call. Nothing runs, and no state changes."""
    found: list[ClosedJaxpr] = []
    run(function, args, kwargs, lambda jaxpr, inputs: found.append(jaxpr))
    return found[0]
