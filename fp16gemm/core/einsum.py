"""`einsum` and `matmul`, as calls of `dot_general`.

`jnp.einsum` swaps operands as it likes, which would swap a policy's two gradients. Here the later
operand of each product stays on the right, as the weight.
"""

from __future__ import annotations

import functools
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.typing import ArrayLike, DTypeLike

from ..precision import AUTO, PrecisionLike
from .dot import (
    Arithmetic,
    ShardingLike,
    auto_precision_scope,
    canonical_sharding,
    dot_general,
    order_option,
)


class _Term(NamedTuple):
    array: jax.Array
    labels: str

    def reduced_to(self, labels: str, dtype: DTypeLike) -> _Term:
        """Takes diagonals, sums out other labels in `dtype` and transposes. None is a product."""
        if labels == self.labels:
            return self
        sums = any(self.size(label) != 1 for label in self.labels if label not in labels)
        array = self.array.astype(dtype) if sums else self.array
        return _Term(jnp.einsum(f"{self.labels}->{labels}", array), labels)

    def size(self, label: str) -> int:
        return self.array.shape[self.labels.index(label)]


def spell_out(subscripts: str, shapes: list[tuple[int, ...]]) -> tuple[list[str], str]:
    """The labels of each operand and of the output, with no ellipsis and nothing implicit."""
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    spare = "".join(letter for letter in string.ascii_letters if letter not in subscripts)
    given, spelled, widest = inputs.split(","), [], 0
    for labels, shape in zip(given, shapes, strict=False):
        hidden = max(len(shape) - len(labels.replace("...", "")), 0)
        widest = max(widest, hidden)
        spelled.append(labels.replace("...", spare[:hidden][::-1]))
    if len(given) != len(shapes) or list(map(len, spelled)) != list(map(len, shapes)):
        raise ValueError(f"subscripts {subscripts!r} do not fit operands of shapes {shapes}")
    if not arrow:
        output = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    return spelled, output.replace("...", spare[:widest][::-1])


def _multiply(
    left: _Term,
    right: _Term,
    needed: str,
    output: str,
    sharding: NamedSharding | None,
    **options: Any,
) -> _Term:
    """One product, which sums over every label that is not `needed` later."""

    def trimmed(term: _Term, other: _Term) -> _Term:
        def stays(label: str) -> bool:
            if label not in other.labels:
                return label in needed
            return term.size(label) != 1 or other.size(label) == 1  # Else it broadcasts.

        labels = "".join(filter(stays, dict.fromkeys(term.labels)))
        return term.reduced_to(labels, options["preferred_element_type"])

    left = trimmed(left, right)
    right = trimmed(right, left)
    shared = [label for label in left.labels if label in right.labels]
    batch = [label for label in shared if label in needed]
    summed = [label for label in shared if label not in needed]
    dims: Any = [
        [[term.labels.index(label) for label in group] for term in (left, right)]
        for group in (summed, batch)
    ]
    labels = "".join(batch + [label for label in left.labels + right.labels if label not in shared])
    if sharding is not None:
        mesh_axes = dict(zip(output, sharding.spec.partitions, strict=False))
        sharding = sharding.update(
            spec=sharding.spec.update(partitions=tuple(map(mesh_axes.get, labels)))
        )
    product = dot_general(left.array, right.array, dims, out_sharding=sharding, **options)
    return _Term(product, labels)


def _from_sublists(*args: Any) -> tuple[str, tuple[ArrayLike, ...]]:
    """Reads NumPy's other form, ``einsum(a, [0, 1], b, [1, 2], [0, 2])``."""

    def labels(axes: Sequence[Any]) -> str:
        return "".join("..." if a is Ellipsis else sorted(string.ascii_letters)[a] for a in axes)

    if len(args) < 2 or not all(isinstance(axes, list | tuple) for axes in args[1::2]):
        raise TypeError(f"einsum takes its subscripts first, such as 'ij,jk'; got {args[0]!r}")
    output = "->" + labels(args[-1]) if len(args) % 2 else ""
    return ",".join(map(labels, args[1::2])) + output, args[:-1:2]


def einsum(
    subscripts: str | ArrayLike,
    *operands: ArrayLike | Sequence[int],
    out: None = None,
    optimize: str | bool | list[tuple[int, ...]] = "auto",
    precision: PrecisionLike | Arithmetic = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: ShardingLike = None,
    reduction_order: object = None,
) -> jax.Array:
    """`jnp.einsum` in a mode or a policy. In each product the later operand is the weight.

    Args:
        subscripts: as in ``"bi,io->bo"``. NumPy's form with lists of axes works too.
        *operands: the arrays.
        out: must be None, as in JAX.
        optimize: how to order the products of three or more operands, as in `jnp.einsum`.
        precision: a mode or a policy.
        preferred_element_type: the result's dtype. It does not change the arithmetic.
        out_sharding: the result's sharding under an explicit mesh.
        reduction_order: from JAX 0.12. It is refused in a mode, which sets the order itself.
    """
    if out is not None:
        raise NotImplementedError("The 'out' argument to einsum is not supported.")
    if not isinstance(subscripts, str):
        subscripts, operands = _from_sublists(subscripts, *operands)
    arrays = [jnp.asarray(x) for x in operands]
    if any(x.weak_type for x in arrays):  # As in jnp, a Python number takes the others' dtype.
        arrays = [x.astype(jnp.result_type(*arrays)) if x.weak_type else x for x in arrays]
    arithmetic = Arithmetic.of(precision, *arrays)
    order = order_option(reduction_order, arithmetic.policy if len(arrays) > 1 else AUTO)
    stock = functools.partial(
        jnp.einsum,
        subscripts,
        optimize=optimize,
        preferred_element_type=preferred_element_type,
        **order,
    )
    if len(arrays) < 2:
        return stock(*arrays, out_sharding=out_sharding)
    shapes = [x.shape for x in arrays]
    labels, output = spell_out(subscripts, shapes)
    try:  # JAX checks the sizes, and names the result's dtype.
        unsharded = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays)
        dtype = jax.eval_shape(stock, *unsharded).dtype
    except (TypeError, ValueError) as error:
        raise ValueError(f"einsum {subscripts!r} of shapes {shapes}: {error}") from None
    if arithmetic.policy == AUTO:
        with auto_precision_scope(arithmetic):
            return stock(*arrays, out_sharding=out_sharding)
    terms, sharding = list(map(_Term, arrays, labels)), canonical_sharding(out_sharding)
    options = {"precision": arithmetic, "preferred_element_type": dtype}
    path: list[tuple[int, ...]] = [(0, 1)]
    if len(arrays) > 2:
        path = jnp.einsum_path(subscripts, *arrays, optimize=optimize)[0]
    for step in path:
        group = [terms[i] for i in sorted(step)]
        terms = [term for i, term in enumerate(terms) if i not in step]
        product = group.pop(0)
        while group:
            right = group.pop(0)
            needed = output + "".join(term.labels for term in terms + group)
            product = _multiply(product, right, needed, output, sharding, **options)
        terms.append(product)
    return terms[0].reduced_to(output, dtype).array


def matmul(
    a: ArrayLike,
    b: ArrayLike,
    *,
    precision: PrecisionLike | Arithmetic = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: ShardingLike = None,
    reduction_order: object = None,
) -> jax.Array:
    """`jnp.matmul` in a mode or a policy.

    Args:
        a: (batch..., M, K), or (K,).
        b: (batch..., K, N), or (K,). For a policy, this is the weight.
        precision: a mode or a policy.
        preferred_element_type: the result's dtype. It does not change the arithmetic.
        out_sharding: the result's sharding under an explicit mesh.
        reduction_order: from JAX 0.12. It is refused in a mode, which sets the order itself.
    """
    a, b = jnp.asarray(a), jnp.asarray(b)
    batches = zip(a.shape[-3::-1], b.shape[-3::-1], strict=False)
    clash = any(i != j and 1 not in (i, j) for i, j in batches)
    if clash or a.ndim == 0 or b.ndim == 0 or a.shape[-1] != b.shape[max(b.ndim - 2, 0)]:
        raise ValueError(f"matmul cannot multiply shapes {a.shape} and {b.shape}")
    rows, columns = "m" * (a.ndim > 1), "n" * (b.ndim > 1)
    subscripts = f"...{rows}k,...k{columns}->...{rows}{columns}"
    return einsum(
        subscripts,
        a,
        b,
        precision=precision,
        preferred_element_type=preferred_element_type,
        out_sharding=out_sharding,
        reduction_order=reduction_order,
    )
