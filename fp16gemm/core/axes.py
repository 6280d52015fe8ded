"""The axes along which a fused operation can be cut, for a mesh, or extended, for `vmap`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from ..sharding.rule import Shape, Term, axes_in_type, shape_of_shard

# A string labels every array in its place in a pytree. A mapping has a named tuple's fields, and a
# tuple follows a plain one.
Labels: TypeAlias = str | Mapping[str, "Labels"] | tuple["Labels", ...]
BATCH = "b"


class Axes(NamedTuple):
    """A letter for each leading axis of an operation's arrays, as in an einsum.

    Cutting all axes that have one letter cuts the operation into like ones, and a result that lacks
    the letter is their sum. "b" is the batch, and always comes first. An axis with "_" or with no
    letter cannot be cut. One with a capital may have size 1, and then broadcasts. A label that
    starts with "+" marks what is added to the output, and so must enter such a sum only once.
    """

    inputs: Labels
    context: Labels
    output: Labels
    saved: Labels


def spread(labels: Labels, tree: Any) -> list[str]:
    """A label for each leaf of `tree`."""
    count = len(jax.tree.leaves(tree))
    if isinstance(labels, str) or count == 0:
        return [str(labels)] * count
    if isinstance(labels, Mapping):
        labels = tuple(labels[name] for name in tree._fields)
    return [label for pair in zip(labels, tree, strict=True) for label in spread(*pair)]


def as_term(label: str, shape: Shape) -> Term:
    letters = label.removeprefix("+").ljust(len(shape), "_")
    return tuple(
        None if letter == "_" or (letter.isupper() and size == 1) else letter.lower()
        for letter, size in zip(letters, shape, strict=True)
    )


def gather_weights(labels: Sequence[str], arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Undoes FSDP under an explicit mesh: a mesh axis that splits the batch may split no other."""
    found = [axes_in_type(jax.typeof(x)) for x in arrays]
    in_batch = set(found[0][0])

    def gathered(label: str, x: jax.Array, split: list[tuple[str, ...]]) -> jax.Array:
        if label.lower().startswith(BATCH) or in_batch.isdisjoint(sum(split, ())):
            return x
        kept = (tuple(axis for axis in axes if axis not in in_batch) or None for axes in split)
        return jax.reshard(x, jax.typeof(x).sharding.update(spec=PartitionSpec(*kept)))

    return list(map(gathered, labels, arrays, found))


def fold_into_batch(
    labels: Sequence[str], arrays: Sequence[jax.Array], mapped: Sequence[int | None], size: int
) -> list[jax.Array] | None:
    """The arrays with a mapped axis of `size` merged into their batch, or None if one cannot be."""
    fronted = [
        x[None] if i is None else jnp.moveaxis(x, i, 0) for x, i in zip(arrays, mapped, strict=True)
    ]
    # An explicit mesh may split the mapped axis. An array that lacks it must then be split alike.
    model = max(fronted, key=lambda x: (len(x) == size, len(axes_in_type(jax.typeof(x))[0])))
    sharding, split = jax.typeof(model).sharding, axes_in_type(jax.typeof(model))[0]
    folded = []
    for label, array, x, axis in zip(labels, arrays, fronted, mapped, strict=True):
        is_batched = label.lower().startswith(BATCH)
        if axis is not None and not is_batched:
            return None
        if not is_batched or (axis is None and not label.startswith(BATCH) and len(array) == 1):
            folded.append(array)
            continue
        # A "b" may count tiles of rows.
        own = (x if label.startswith(BATCH) else fronted[0]).shape[1]
        rest = axes_in_type(jax.typeof(x))[1:]
        if rest[0] and own > 1 and shape_of_shard(model)[0] > 1:
            return None  # A device's rows would not lie together.
        spec = PartitionSpec(*(axes or None for axes in (split, *rest)))
        out_sharding = sharding.update(spec=spec) if split else None
        x = jnp.broadcast_to(x, (size, own, *x.shape[2:]), out_sharding=out_sharding)
        folded.append(x.reshape(-1, *x.shape[2:]))
    return folded
