"""An MLP with the exact GELU, forward and backward, beside the same in plain JAX."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ..ops.mlp import feed_forward
from .timing import Options, Program, Result, add_speedup, compile_all, lower, progress, race
from .variants import label, variant

Shape = tuple[int, int, int]  # Tokens, width, and the hidden layer's width.
PEER = "plain JAX bf16"
# SigLIP's widths, and the nearest that fill whole tiles.
SHAPES = (16384, 1152, 4304), (16384, 1152, 4352)


def _plain(x: jax.Array, *weights: jax.Array) -> jax.Array:
    up, bias, down = (w.astype(x.dtype) for w in weights)
    return jax.nn.gelu(x @ up + bias, approximate=False) @ down


def _program(facts: Result, shape: Shape, mlp: Callable[..., Any], dtype: DTypeLike) -> Program:
    def both_passes(x: jax.Array, *weights: jax.Array) -> Any:
        out, pullback = jax.vjp(mlp, x, *weights)
        return out, pullback(x)

    (tokens, width, inner), key = shape, jax.random.key(0)
    args = [jax.random.normal(key, (tokens, width), dtype)]
    args += [0.02 * jax.random.normal(key, x) for x in ((width, inner), (inner,), (inner, width))]
    facts = {"shape": "x".join(map(str, shape)), **facts, "flops": 12 * tokens * width * inner}
    return lower(facts, jax.jit(both_passes), args, lambda run: functools.partial(run, *args))


def run(options: Options, shapes: Sequence[Shape]) -> list[Result]:
    """All shapes take turns in one race, so that their rates can be compared."""
    progress("compiling and timing")
    programs = []
    for shape in shapes:
        for name in options.variants:
            with variant(name):
                for mode in options.modes:
                    facts = {"name": str(mode), "variant": label(name)}
                    ours = functools.partial(feed_forward, precision=mode)
                    programs.append(_program(facts, shape, ours, mode.activation_dtype))
        if options.peers:
            programs.append(_program({"name": PEER}, shape, _plain, jnp.bfloat16))
    by_shape: dict[str, list[Result]] = {}
    for row in race(compile_all(programs), options.repeats, seconds=0.05):
        row["tflops"] = row.pop("flops") / row["ms"] / 1e9
        by_shape.setdefault(row["shape"], []).append(row)
    return [row for rows in by_shape.values() for row in add_speedup(rows, PEER)]
