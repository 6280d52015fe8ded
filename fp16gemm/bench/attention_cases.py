"""Attention as today's models use it: long rows, wide heads, masks, a bias, and decoding."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ..ops.attention import dot_product_attention
from ..precision import Mode
from ..runtime.card import AMPERE, default_card
from .timing import Options, Program, Result, add_speedup, compile_all, lower, progress, race
from .variants import label, variant


class Case(NamedTuple):
    """`kind` is "plain" or "causal", or else a key of `_PEERS`."""

    kind: str
    batch: int
    length: int
    heads: int
    key_heads: int
    dim: int

    @property
    def name(self) -> str:
        return f"{self.kind} {self.batch}x{self.length} {self.heads}/{self.key_heads}"


CASES = (
    Case("plain", 32, 512, 12, 12, 64),
    Case("plain", 4, 4096, 16, 16, 64),
    Case("plain", 16, 1024, 16, 16, 72),
    Case("plain", 2, 8192, 16, 16, 128),
    Case("causal", 16, 1024, 16, 4, 64),
    Case("causal", 16, 1024, 16, 4, 128),
    Case("causal", 4, 4096, 16, 4, 128),
    Case("causal", 4, 4096, 8, 4, 256),
    Case("mask", 4, 4096, 16, 4, 128),  # A causal one, given as an array.
    Case("bias", 32, 512, 12, 12, 64),  # T5's, with its gradient, and padded rows.
    Case("decoding", 32, 4096, 32, 8, 128),  # One query for each row, and no backward pass.
)
KINDS = tuple(dict.fromkeys(case.kind for case in CASES))
# A copy of the keys moves as many bytes as decoding must read.
_PEERS = {"mask": "is_causal", "bias": "no bias", "decoding": "copying the keys"}


def _arrays(case: Case, mode: Mode) -> tuple[list[jax.Array], jax.Array | None]:
    """The query, key, value and any bias; and any mask."""
    kind, batch, length, heads, key_heads, dim = case
    queries, mask = 1 if kind == "decoding" else length, None
    shapes = [(batch, queries, heads, dim), *[(batch, length, key_heads, dim)] * 2]
    if kind == "mask":
        mask = jnp.tri(length, dtype=bool)
    elif kind == "bias":
        shapes.append((1, heads, length, length))
        mask = jnp.arange(length) < jnp.linspace(0.75 * length, length, batch)[:, None, None, None]
    elif kind == "decoding":
        mask = jnp.ones((batch, 1, 1, length), bool)
    keys = jax.random.split(jax.random.key(0), len(shapes))
    return [
        jax.random.normal(k, x, mode.activation_dtype) for k, x in zip(keys, shapes, strict=True)
    ], mask


def _program(facts: Result, case: Case, mode: Mode, attend: Callable[..., jax.Array]) -> Program:
    def job(operands: list[jax.Array], mask: jax.Array | None) -> Any:
        if case.kind == "decoding":
            return attend(*operands, mask=mask)
        out, pullback = jax.vjp(functools.partial(attend, mask=mask), *operands)
        return out, pullback(operands[0])

    args = _arrays(case, mode)
    return lower(facts, jax.jit(job), args, lambda run: functools.partial(run, *args))


def _peer(case: Case, mode: Mode) -> Program | None:
    """cuDNN, or else the same job without what this case adds."""
    ours, is_causal = (
        functools.partial(dot_product_attention, precision=mode),
        case.kind == "causal",
    )
    if case.kind in _PEERS:
        without: dict[str, Callable[..., jax.Array]] = {
            "mask": lambda *operands, mask: ours(*operands, is_causal=True),
            "bias": lambda *operands, mask: ours(*operands[:3], mask=mask),
            "decoding": lambda query, key, value, mask: -key,
        }
        return _program({"name": _PEERS[case.kind]}, case, mode, without[case.kind])
    card = default_card()
    if card.lacks(AMPERE) or (case.dim > 128 and not card.is_hopper):
        return None
    mode = Mode.FP16_ACC32 if mode.activation_dtype == jnp.float16 else Mode.BF16
    cudnn = functools.partial(
        jax.nn.dot_product_attention, is_causal=is_causal, implementation="cudnn"
    )
    return _program({"name": f"cuDNN {mode}", "backend": "cudnn"}, case, mode, cudnn)


def _race(options: Options, case: Case, mode: Mode) -> list[Result]:
    programs, is_causal = [], case.kind == "causal"
    for name in options.variants:
        with variant(name):
            ours = functools.partial(dot_product_attention, precision=mode, is_causal=is_causal)
            programs.append(_program({"name": str(mode), "variant": label(name)}, case, mode, ours))
    peer = _peer(case, mode) if options.peers else None
    rows = race(compile_all([*programs, peer] if peer else programs), options.repeats, seconds=0.05)
    return add_speedup(rows, peer.facts["name"]) if peer else rows


def run(options: Options, kinds: list[str], small: bool) -> list[Result]:
    """Times the cases of these kinds. `small` shrinks them, for a CPU."""
    rows = []
    for case in (case for case in CASES if case.kind in kinds):
        if small:
            case = case._replace(batch=2, length=32)
        progress(f"compiling and timing {case.name} with heads of {case.dim}")
        for mode in options.modes:  # Each has a peer of its own dtype.
            results = _race(options, case, mode)
            rows += [{"shape": case.name, "head_size": case.dim, **row} for row in results]
    return rows
