"""Attention's two backward passes as a kernel each, for long rows of narrow heads.

In `two_passes` each warpgroup loads its own tiles, and on long rows waits for the L2 cache. Here a
block's warpgroups share them, and each pass has the block that suits its registers.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax import lax

from ....numerics.shapes import round_up
from ...specs import Masks
from .. import common
from ..common import Ref
from .layout import LONG, Problem, ScoreInputs
from .tiles import Shared, TileLoop, Tuning, own_block, shared_memory
from .two_passes import gradient_pass

_OF_QUERIES, _OF_KEYS = Tuning(warpgroups=4, stages=4), Tuning(warpgroups=2, stages=4, step=128)
_LEAST_LOAD = 0.9  # The share of the card's time that must not go to padding or to waiting.


class _Inputs(NamedTuple):
    operands: Sequence[Ref]
    cotangent: Ref
    scores: ScoreInputs


def fits(problem: Problem, masks: Masks) -> bool:
    # The registers have no room for any option but a window.
    if problem.dim > 64 or jax.tree.leaves(masks) or problem.spec.soft_cap:
        return False
    if min(problem.queries, problem.keys) < LONG:
        return False
    heads, rows = problem.batch * problem.spec.heads, _OF_QUERIES.team_rows
    blocks = round_up(heads * -(-problem.queries // rows), common.cores())
    # Beside a window's edge, a block computes scores that are hidden.
    reach = sum(problem.keys if side is None else side for side in problem.window(True))
    seen = reach / (reach + rows) if problem.has_window else 1
    return seen * heads * problem.queries / (blocks * rows) >= _LEAST_LOAD


def _kernel(
    problem: Problem,
    tuning: Tuning,
    of_queries: bool,
    inputs: _Inputs,
    grads: Sequence[Ref],
    shared: Shared,
) -> None:
    blocks = (problem.queries if of_queries else problem.keys) // tuning.team_rows
    are_uneven = problem.is_uneven(inputs.scores)
    index, block = own_block(problem.batch * problem.spec.heads, blocks, are_uneven, of_queries)
    head = problem.head(index)
    loop = TileLoop(
        problem, tuning, shared, inputs.scores, head, block, rows_are_queries=of_queries
    )
    gradient_pass(loop, inputs.operands, inputs.cotangent, grads, [0] if of_queries else [0, 1])


def backward(
    problem: Problem,
    operands: Sequence[jax.Array],
    cotangent: jax.Array,
    masks: Masks,
    vectors: dict[str, jax.Array],
) -> tuple[list[jax.Array], None]:
    """Arrays of `problem.grad_types`, and nothing for a bias."""
    grads = [lax.empty(like.shape, like.dtype) for like in problem.grad_types(operands)]
    for of_queries, tuning in (True, _OF_QUERIES), (False, _OF_KEYS):
        rows, step = tuning.team_rows, tuning.step
        own = dataclasses.replace(problem, tile=(rows, step) if of_queries else (step, rows))
        scores = own.score_inputs(masks, of_queries, **vectors)
        by_query, by_key = (scores, None) if of_queries else (None, scores)
        blocks = (own.queries if of_queries else own.keys) // rows
        grads = common.launch(
            functools.partial(_kernel, own, tuning, of_queries),
            "attention_grad_of_queries" if of_queries else "attention_grad_of_keys",
            inputs=_Inputs(operands, cotangent, scores),
            out_type=grads,
            scratch=shared_memory(own, tuning, by_query, by_key),
            **tuning.mesh(problem.batch * problem.spec.heads * blocks),
        )
    return grads, None
