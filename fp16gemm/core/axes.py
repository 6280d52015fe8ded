"""The axes along which a fused operation can be cut, for a mesh, or extended, for `vmap`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from ..sharding.rule import Shape, Term, axes_in_type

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
    """The arrays with a mapped axis of `size` merged into their batch, or None if one has none."""
    first = arrays[0] if mapped[0] is None else jnp.moveaxis(arrays[0], mapped[0], 0)
    batch, folded = first.shape[mapped[0] is not None], []
    for label, x, axis in zip(labels, arrays, mapped, strict=True):
        if not label.lower().startswith(BATCH):
            if axis is not None:
                return None
        elif axis is not None or label.startswith(BATCH) or len(x) > 1:
            x = x[None] if axis is None else jnp.moveaxis(x, axis, 0)
            own = x.shape[1] if label.startswith(BATCH) else batch  # It may count tiles of rows.
            x = jnp.broadcast_to(x, (size, own, *x.shape[2:])).reshape(-1, *x.shape[2:])
        folded.append(x)
    return folded
