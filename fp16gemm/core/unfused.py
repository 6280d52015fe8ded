"""A mark on an operation that has kernels but runs without them, so that `explain` can say why.

It is the identity, and lowers to nothing.
"""

from typing import Any, TypeVar

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Tree = TypeVar("Tree")

unfused_p = Primitive("fp16gemm_unfused")
unfused_p.def_impl(lambda x, **_: x)
unfused_p.def_abstract_eval(lambda x, **_: x)
mlir.register_lowering(unfused_p, lambda ctx, x, **_: [x])
batching.defvectorized(unfused_p)
ad.primitive_transposes[unfused_p] = lambda cotangent, x, **_: [cotangent]


def _jvp(primals: Any, tangents: Any, **params: Any) -> Any:
    return unfused_p.bind(*primals, **params), tangents[0]


ad.primitive_jvps[unfused_p] = _jvp


def mark_unfused(outputs: Tree, operation: str, reason: str) -> Tree:
    (first, *rest), tree = jax.tree.flatten(outputs)
    marked = unfused_p.bind(first, operation=operation, reason=reason)
    return jax.tree.unflatten(tree, [marked, *rest])
