"""Marks that let `explain` say what runs without kernels, and why. They lower to nothing."""

from typing import Any, TypeVar

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Tree = TypeVar("Tree")
REFERENCE_SCOPE = "fp16gemm.reference"  # Around an operation that runs as plain JAX.
PART_SCOPE = "fp16gemm.part:"  # With a number, around each product of one that has several.
LOGITS_SCOPE = "fp16gemm.logits"  # Around the loss's product, which runs before its kernels.

unfused_p = Primitive("fp16gemm_unfused")
unfused_p.def_impl(lambda x, **_: x)
unfused_p.def_abstract_eval(lambda x, **_: x)
mlir.register_lowering(unfused_p, lambda ctx, x, **_: [x])
batching.defvectorized(unfused_p)
ad.primitive_transposes[unfused_p] = lambda cotangent, x, **_: [cotangent]


def _jvp(primals: Any, tangents: Any, **params: Any) -> Any:
    return unfused_p.bind(*primals, **params), tangents[0]


ad.primitive_jvps[unfused_p] = _jvp


def mark_unfused(outputs: Tree, operation: str, reason: str, is_miss: bool = False) -> Tree:
    """For one of our operations or, as a miss, for a step that did not become part of one."""
    (first, *rest), tree = jax.tree.flatten(outputs)
    marked = unfused_p.bind(first, operation=operation, reason=reason, is_miss=is_miss)
    return jax.tree.unflatten(tree, [marked, *rest])
