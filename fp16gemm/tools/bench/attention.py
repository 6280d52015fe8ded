"""Attention, forward and backward, beside Flax's and cuDNN's."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from ...backends.card import default_card
from ...ops.attention import dot_product_attention
from ...precision import Mode
from .timing import Contender, Row, add_speedup, compile_and_measure, progress, race

HEADS, DIM, DROPOUT = 12, 64, 0.1
PEER = "stock Flax bf16"


def _contender(shape: Any, name: str, attend: Callable[..., jax.Array], dtype: Any) -> Contender:
    def both_passes(query: Any, key: Any, value: Any, cotangent: Any, rng: Any) -> Any:
        out, pullback = jax.vjp(functools.partial(attend, dropout_rng=rng), query, key, value)
        return out, pullback(cotangent)

    *keys, rng = jax.random.split(jax.random.key(0), 5)
    args = [*(jax.random.normal(key, (*shape, HEADS, DIM), dtype) for key in keys), rng]
    compiled, facts = compile_and_measure(jax.jit(both_passes), *args)
    return Contender({"name": name, **facts}, lambda: compiled(*args))


def _cudnn(query: Any, key: Any, value: Any, dropout_rng: Any) -> jax.Array:
    return jax.nn.dot_product_attention(query, key, value, implementation="cudnn")


def run(modes: list[Mode], shapes: list[tuple[int, int]], repeats: int, peers: bool) -> list[Row]:
    ours = functools.partial(dot_product_attention, dropout_rate=DROPOUT)
    entries: list[Any] = [(str(m), functools.partial(ours, precision=m), m.dtype) for m in modes]
    if peers:
        stock = functools.partial(nn.dot_product_attention, dropout_rate=DROPOUT)
        entries.append((PEER, stock, jnp.bfloat16))
        if default_card().capability >= (8, 0):
            entries.append(("cuDNN bf16, no dropout", _cudnn, jnp.bfloat16))
    rows = []
    for batch, length in shapes:
        progress(f"compiling and timing {batch}x{length}")
        contenders = [_contender((batch, length), *entry) for entry in entries]
        for row in add_speedup(race(contenders, repeats, seconds=0.05), PEER):
            speed = batch * length / row["ms"] * 1e3
            rows.append({"shape": f"{batch}x{length}", **row, "tokens_per_s": speed})
    return rows
