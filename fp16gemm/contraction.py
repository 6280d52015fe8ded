"""`einsum` and `matmul`, as calls of `dot_general`.

`jnp.einsum` swaps operands as it likes, which would swap a policy's two gradients. Here the later
operand of each product stays on the right, as the weight.
"""

from __future__ import annotations

import functools
import string
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from .dot import Arithmetic, dot_general
from .precision import PrecisionLike


class _Term(NamedTuple):
    array: jax.Array
    labels: str

    def reduced_to(self, labels: str) -> _Term:
        """Takes diagonals, sums out other labels and transposes. None of it is a product."""
        if labels == self.labels:
            return self
        return _Term(jnp.einsum(f"{self.labels}->{labels}", self.array), labels)

    def size(self, label: str) -> int:
        return self.array.shape[self.labels.index(label)]


def _parse(subscripts: str, arrays: list[jax.Array]) -> tuple[list[_Term], str]:
    """Spells out each ellipsis, and the output where it is implicit."""
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    spare = "".join(letter for letter in string.ascii_letters if letter not in subscripts)
    terms, widest = [], 0
    for labels, array in zip(inputs.split(","), arrays, strict=True):
        hidden = array.ndim - len(labels.replace("...", ""))
        widest = max(widest, hidden)
        terms.append(_Term(array, labels.replace("...", spare[:hidden][::-1])))
    if not arrow:
        output = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    return terms, output.replace("...", spare[:widest][::-1])


def _multiply(left: _Term, right: _Term, needed: str, **options: Any) -> _Term:
    def trimmed(term: _Term, other: _Term) -> _Term:
        def stays(label: str) -> bool:
            if label not in other.labels:
                return label in needed
            return term.size(label) != 1 or other.size(label) == 1  # Else it broadcasts.

        return term.reduced_to("".join(filter(stays, dict.fromkeys(term.labels))))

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
    return _Term(dot_general(left.array, right.array, dims, **options), labels)


def einsum(
    subscripts: str,
    *operands: ArrayLike,
    precision: PrecisionLike | Arithmetic = None,
    preferred_element_type: DTypeLike | None = None,
) -> jax.Array:
    """`jnp.einsum` in a mode or a policy. In each product the later operand is the weight."""
    if not isinstance(subscripts, str):
        raise TypeError(f"einsum takes its subscripts as a string, such as 'ij,jk': {subscripts!r}")
    arrays = [jnp.asarray(x) for x in operands]
    arithmetic = Arithmetic.of(precision, *arrays)
    stock = functools.partial(jnp.einsum, subscripts, preferred_element_type=preferred_element_type)
    if len(arrays) < 2:
        return stock(*arrays)
    # JAX checks the subscripts against the shapes, and names the result's dtype.
    dtype = jax.eval_shape(stock, *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays)).dtype
    terms, output = _parse(subscripts, arrays)
    path = [(0, 1)] if len(arrays) == 2 else jnp.einsum_path(subscripts, *arrays)[0]
    for step in path:
        group = [terms[i] for i in sorted(step)]
        terms = [term for i, term in enumerate(terms) if i not in step]
        product = group.pop(0)
        while group:
            right = group.pop(0)
            needed = output + "".join(term.labels for term in terms + group)
            product = _multiply(
                product, right, needed, precision=arithmetic, preferred_element_type=dtype
            )
        terms.append(product)
    return terms[0].reduced_to(output).array


def matmul(
    a: ArrayLike,
    b: ArrayLike,
    *,
    precision: PrecisionLike | Arithmetic = None,
    preferred_element_type: DTypeLike | None = None,
) -> jax.Array:
    """`jnp.matmul` in a mode or a policy, for which `b` is the weight."""
    a, b = jnp.asarray(a), jnp.asarray(b)
    if a.ndim == 0 or b.ndim == 0 or a.shape[-1] != b.shape[max(b.ndim - 2, 0)]:
        raise ValueError(f"matmul cannot multiply shapes {a.shape} and {b.shape}")
    rows, columns = "m" * (a.ndim > 1), "n" * (b.ndim > 1)
    subscripts = f"...{rows}k,...k{columns}->...{rows}{columns}"
    return einsum(
        subscripts, a, b, precision=precision, preferred_element_type=preferred_element_type
    )
