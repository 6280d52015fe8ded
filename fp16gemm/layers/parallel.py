"""Tensor parallelism: each device computes some of a block's heads and of its MLP's hidden layer.

The first projection of each half is split by columns and the second by rows, as in Megatron-LM. So
each half sums activations across devices once in the forward pass, and once in the backward pass.

`qkv` and a gated `mlp_up` are several matrices side by side. Cut in two, one device holds queries
and the other keys and values, but each needs its own heads of all three:

    stored    q0 q1 q2 q3 | k0 k1 v0 v1
    needed    q0 q1 k0 v0 | q2 q3 k1 v1

So devices first swap columns, and none ever holds more than its share. The parameters thus mean the
same on every mesh, and so does a checkpoint.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

from ..ops.lora import Adapted, cast
from ..sharding.rule import axes_in_type
from .spec import BlockSpec, BlockWeights, Linear

_BY_COLUMNS, _BY_ROWS = ("qkv", "mlp_up"), ("attention_output", "mlp_down")
_FACTORS = {"v_row", "v_col"}  # of optax's Adafactor


def _names(key: Any) -> tuple[Any, ...]:
    """The names in one step of a path. `value` is only where Flax's boxes keep their array."""
    if isinstance(key, jax.tree_util.DictKey):
        return key.key if isinstance(key.key, tuple) else (key.key,)
    return (key.name,) if isinstance(key, jax.tree_util.GetAttrKey) and key.name != "value" else ()


def partition_specs(
    params: Any, *, tensor_axis: str | None = None, fsdp_axis: str | None = None
) -> Any:
    """A `PartitionSpec` for each array, to split blocks over a mesh. All others stay whole.

    Args:
        params: linen's parameters, an NNX model or state, or an optimizer's state in their shapes
            or Adafactor's, of a block or of any model that holds blocks. Their shapes are enough.
        tensor_axis: the mesh axis that splits heads and the MLP. Give the layer the same one.
        fsdp_axis: one that splits each kernel's other side, and usually the batch too.
    """
    if tensor_axis is not None and tensor_axis == fsdp_axis:
        raise ValueError(f"tensor_axis and fsdp_axis must differ; both are {tensor_axis!r}")

    def spec(path: Any, leaf: Any) -> P:
        names = [name for key in path for name in _names(key)]
        # A factor is small, and does not show which of a kernel's axes it lacks. Adafactor also
        # keeps one number in place of each statistic that it does not use.
        if _FACTORS.intersection(names) or np.shape(leaf) == (1,):
            return P()
        layer, name = (None, None, *names)[-2:]
        rows, columns = (
            (fsdp_axis, tensor_axis) if layer in _BY_COLUMNS else (tensor_axis, fsdp_axis)
        )
        ends = {
            "kernel": (rows, columns),
            "lora_a": (rows, None),
            "lora_b": (None, columns),
            "bias": (columns,) if layer in _BY_COLUMNS else (),
        }.get(name, ())  # type: ignore[arg-type]
        if layer not in _BY_COLUMNS + _BY_ROWS or not any(ends) or np.ndim(leaf) < len(ends):
            return P()
        return P(*[None] * (np.ndim(leaf) - len(ends)), *ends)

    return jax.tree_util.tree_map_with_path(spec, params)


def _mesh_of(tree: Any) -> AbstractMesh:
    meshes = [jax.typeof(x).sharding.mesh for x in jax.tree.leaves(tree)]
    return max([jax.sharding.get_abstract_mesh(), *meshes], key=lambda mesh: len(mesh.shape))


def settle_tensor_axis(spec: BlockSpec, weights: BlockWeights, x: jax.Array) -> BlockSpec:
    """The spec with the axis that this call is split over: checked, and None on one device."""
    mesh, axis = _mesh_of((weights, x)), spec.tensor_axis
    down = jax.tree.leaves(weights.mlp_down.kernel)[0]
    if axis is None:  # An explicit mesh shows it in the arrays' types.
        others = sum(axes_in_type(jax.typeof(x)), ())
        up = jax.tree.leaves(weights.mlp_up.kernel)[0]
        columns, rows = axes_in_type(jax.typeof(up))[-1], axes_in_type(jax.typeof(down))[-2]
        axis = next((name for name in rows if name in columns and name not in others), None)
    if axis is None or mesh.size <= 1:
        return dataclasses.replace(spec, tensor_axis=None)
    if axis not in mesh.shape or axis in mesh.manual_axes:
        free = [name for name in mesh.shape if name not in mesh.manual_axes]
        raise ValueError(
            f"tensor_axis={axis!r} must be an axis of the mesh that no shard_map maps: {free}"
        )
    counts = {"num_heads": spec.num_heads, "num_kv_heads": spec.key_heads}
    for name, count in (counts | {"mlp_features": down.shape[-2]}).items():
        if count % mesh.shape[axis]:
            raise ValueError(
                f"{name}={count} cannot be split over the {mesh.shape[axis]} devices of "
                f"tensor_axis={axis!r}; make that axis a divisor of {count}"
            )
    return dataclasses.replace(spec, tensor_axis=axis if mesh.shape[axis] > 1 else None)


def _placed(x: jax.Array, mesh: AbstractMesh, axis: str, dimension: int | None) -> jax.Array:
    """`x` split along that dimension alone, which undoes FSDP."""
    spec = P(*(axis if i == dimension else None for i in range(x.ndim)))
    place = jax.reshard if axis in mesh.explicit_axes else lax.with_sharding_constraint
    return place(x, NamedSharding(mesh, spec))


def _plan_swaps(needed: np.ndarray) -> tuple[list[list[tuple[int, int]]], np.ndarray, np.ndarray]:
    """Rounds in which each device sends at most one piece, and gets at most one.

    Args:
        needed: (devices, n), the pieces that each must end with. Piece i is on device i // n.

    Returns:
        Each round's (sender, receiver) pairs; which of its own pieces each device sends in each
        round, (devices, rounds); and the round that brings each needed piece, like `needed`.
    """
    devices, count = needed.shape
    rounds: list[list[tuple[int, int]]] = [[] for _ in range(2 * count - 1)]  # Always enough.
    sent, arrival = np.zeros((devices, len(rounds)), np.int32), np.zeros_like(needed, np.int32)
    for (receiver, place), piece in np.ndenumerate(needed):
        sender, own = divmod(int(piece), count)
        turn = next(
            i
            for i, pairs in enumerate(rounds)
            if all(s != sender and r != receiver for s, r in pairs)
        )
        rounds[turn].append((sender, receiver))
        sent[sender, turn], arrival[receiver, place] = own, turn
    return list(filter(None, rounds)), sent, arrival


def _split_columns(
    x: jax.Array, shares: Sequence[int], mesh: AbstractMesh, axis: str
) -> list[jax.Array]:
    """`jnp.split` of the last axis into parts of these shares, each split over `axis` as `x` is."""
    devices, count = mesh.shape[axis], sum(shares)
    ends = np.cumsum(shares)[:-1]
    parts = np.split(np.arange(devices * count), devices * ends)
    rounds, sent, arrival = _plan_swaps(np.hstack([part.reshape(devices, -1) for part in parts]))

    def swap(own: jax.Array) -> list[jax.Array]:
        device, pieces = lax.axis_index(axis), jnp.stack(jnp.split(own, count, axis=-1))
        sends, arrivals = jnp.asarray(sent)[device], jnp.asarray(arrival)[device]
        got = jnp.stack([lax.ppermute(pieces[sends[i]], axis, p) for i, p in enumerate(rounds)])
        ordered = [got[arrivals[place]] for place in range(count)]
        return [
            jnp.concatenate([ordered[i] for i in own], -1)
            for own in np.split(np.arange(count), ends)
        ]

    spec = P(*[None] * (x.ndim - 1), axis)
    names = set(mesh.axis_names) - set(mesh.manual_axes)
    return jax.shard_map(swap, mesh=mesh, in_specs=spec, out_specs=spec, axis_names=names)(x)


def split_weights(spec: BlockSpec, weights: BlockWeights, x: jax.Array) -> BlockWeights:
    """One block's weights, laid out so that cutting their last axis gives each device its share.

    `qkv`'s columns then go by key head: its group of queries, its key and its value. A gated
    `mlp_up` becomes (features, 2, mlp_features).
    """
    mesh, axis, group = (
        _mesh_of((weights, x)),
        str(spec.tensor_axis),
        spec.num_heads // spec.key_heads,
    )
    place = functools.partial(_placed, mesh=mesh, axis=axis)

    def by_key_head(w: jax.Array) -> jax.Array:
        parts = _split_columns(w, (group, 1, 1), mesh, axis)
        heads = [part.reshape(*w.shape[:-1], spec.key_heads, -1) for part in parts]
        return jnp.concatenate(heads, axis=-1).reshape(w.shape)

    def gate_and_value(w: jax.Array) -> jax.Array:
        return jnp.stack(_split_columns(w, (1, 1), mesh, axis), axis=-2) if spec.gated else w

    def by_columns(linear: Linear, arrange: Callable[[jax.Array], jax.Array]) -> Linear:
        def columns(w: jax.Array) -> jax.Array:
            return arrange(place(w, dimension=w.ndim - 1))

        kernel, bias = cast(linear.kernel, x.dtype), jax.tree.map(columns, linear.bias)
        if not isinstance(kernel, Adapted):
            return Linear(columns(kernel), bias)
        return Linear(
            Adapted(columns(kernel.base), place(kernel.a, dimension=None), columns(kernel.b)), bias
        )

    def by_rows(linear: Linear) -> Linear:
        kernel = cast(linear.kernel, x.dtype)
        dimensions = Adapted(0, 0, 2) if isinstance(kernel, Adapted) else 0  # type: ignore[arg-type]
        return linear._replace(
            kernel=jax.tree.map(lambda w, i: place(w, dimension=i), kernel, dimensions)
        )

    return weights._replace(
        qkv=by_columns(weights.qkv, by_key_head),
        attention_output=by_rows(weights.attention_output),
        mlp_up=by_columns(weights.mlp_up, gate_and_value),
        mlp_down=by_rows(weights.mlp_down),
    )


def split_heads(spec: BlockSpec, qkv: jax.Array) -> tuple[jax.Array, ...]:
    """The query, key and value, (batch, length, heads, dim), made by `split_weights`' `qkv`."""
    group = spec.num_heads // spec.key_heads
    dim = qkv.shape[-1] // (spec.key_heads * (group + 2))
    heads = qkv.reshape(*qkv.shape[:2], spec.key_heads, group + 2, dim)
    return tuple(lax.collapse(part, 2, 4) for part in jnp.split(heads, [group, group + 1], axis=3))
