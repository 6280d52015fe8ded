"""Attention, forward and backward, beside Flax's, cuDNN's and FlashAttention-2."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.typing import DTypeLike

from ..ops.attention import dot_product_attention
from ..runtime.card import default_card
from . import pytorch
from .timing import Options, Program, Result, add_speedup, compile_all, lower, progress, race
from .variants import label, variant

WIDTH = 768  # Of all heads together.
PEER = "stock Flax bf16"


def _program(
    facts: Result, shape: tuple[int, ...], attend: Callable[..., jax.Array], dtype: DTypeLike
) -> Program:
    def both_passes(query: Any, key: Any, value: Any, cotangent: Any, rng: Any) -> Any:
        out, pullback = jax.vjp(functools.partial(attend, dropout_rng=rng), query, key, value)
        return out, pullback(cotangent)

    *keys, rng = jax.random.split(jax.random.key(0), 5)
    args = [*(jax.random.normal(key, shape, dtype) for key in keys), rng]
    return lower(facts, jax.jit(both_passes), args, lambda run: functools.partial(run, *args))


def _cudnn(query: Any, key: Any, value: Any, dropout_rng: Any) -> jax.Array:
    return jax.nn.dot_product_attention(query, key, value, implementation="cudnn")


def _race(options: Options, shape: tuple[int, ...], dropout: float) -> list[Result]:
    programs = []
    for name in options.variants:
        with variant(name):
            for mode in options.modes:
                ours = functools.partial(
                    dot_product_attention, precision=mode, dropout_rate=dropout
                )
                facts = {"name": str(mode), "variant": label(name)}
                programs.append(_program(facts, shape, ours, mode.activation_dtype))
    has_flash = options.peers and default_card().capability >= (8, 0)
    if options.peers:
        stock = functools.partial(nn.dot_product_attention, dropout_rate=dropout)
        programs.append(_program({"name": PEER}, shape, stock, jnp.bfloat16))
    if has_flash:
        facts = {"name": "cuDNN bf16, no dropout", "backend": "cudnn"}
        programs.append(_program(facts, shape, _cudnn, jnp.bfloat16))
    contenders = compile_all(programs)
    if has_flash and options.pytorch and pytorch.available():
        contenders.append(pytorch.flash_attention(shape, dropout))
    return add_speedup(race(contenders, options.repeats, seconds=0.05), PEER)


def run(
    options: Options, shapes: Sequence[tuple[int, int]], head_sizes: Sequence[int], dropout: float
) -> list[Result]:
    rows = []
    for batch, length in shapes:
        for dim in head_sizes:
            progress(f"compiling and timing {batch}x{length} with heads of {dim}")
            for row in _race(options, (batch, length, max(WIDTH // dim, 1), dim), dropout):
                sizes = {"shape": f"{batch}x{length}", "head_size": dim}
                rows.append({**sizes, **row, "tokens_per_s": batch * length / row["ms"] * 1e3})
    return rows
