"""The GEMM's inner loop: one warpgroup's pass along K."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ....numerics.fp16x3 import LOW_SCALE
from ....precision import Mode
from .. import common
from ..common import Index, Ref
from .tiling import STEP


class Feed(NamedTuple):
    """The consumer's end of the ring of stages."""

    steps: int
    acquire: Callable[[Index], tuple[list[Ref], list[Ref]]]  # Waits for a step's operands.
    release: Callable[[Index], None]  # Lets the producer overwrite them.


def _one_product(feed: Feed, accumulator: Ref) -> jax.Array:
    @pl.loop(0, feed.steps)
    def _(step: jax.Array) -> None:
        (left,), (right,) = feed.acquire(step)
        plgpu.wgmma(accumulator, left, right)
        # This product stays in flight. The one before it is done, so its stage is free.
        plgpu.wgmma_wait(1)
        pl.when(step > 0)(lambda: feed.release(step - 1))

    tile = accumulator[...]
    feed.release(feed.steps - 1)
    return tile


def _three_products(feed: Feed, small: Ref) -> jax.Array:
    """The tensor core's sum truncates, so high·high leaves it after every step."""

    def add_step(step: jax.Array, total: jax.Array) -> jax.Array:
        (left_high, left_low), (right_high, right_low) = feed.acquire(step)

        def products(large: Ref) -> jax.Array:
            plgpu.wgmma(large, left_high, right_high)
            plgpu.wgmma(small, left_high, right_low)
            plgpu.wgmma(small, left_low, right_high)
            return large[...]

        large = pl.run_scoped(products, plgpu.ACC(small.shape, jnp.float32))
        feed.release(step)
        return total + large

    zeros = plgpu.layout_cast(jnp.zeros(small.shape, jnp.float32), common.TILE)
    return lax.fori_loop(0, feed.steps, add_step, zeros) + small[...] * (1 / LOW_SCALE)


def _staged(shape: tuple[int, int], feed: Feed) -> jax.Array:
    """Each run starts an fp16 accumulator anew. The last may be short."""
    length = Mode.FP16_STAGED.info.run // STEP

    def add_run(first: Index, steps: int, total: jax.Array) -> jax.Array:
        def products(accumulator: Ref) -> jax.Array:
            for step in range(steps):
                (left,), (right,) = feed.acquire(first + step)
                plgpu.wgmma(accumulator, left, right)
            return accumulator[...]

        sums = pl.run_scoped(products, plgpu.ACC(shape, jnp.float16))
        for step in range(steps):
            feed.release(first + step)
        return total + sums.astype(jnp.float32)

    runs, rest = divmod(feed.steps, length)
    total = plgpu.layout_cast(jnp.zeros(shape, jnp.float32), common.TILE)
    total = lax.fori_loop(0, runs, lambda run, total: add_run(run * length, length, total), total)
    return add_run(runs * length, rest, total) if rest else total


def accumulate(mode: Mode, shape: tuple[int, int], feed: Feed) -> jax.Array:
    """A tile of the product, in registers and in the mode's `sum_dtype`."""
    if mode == Mode.FP16_STAGED:
        return _staged(shape, feed)
    loop = _three_products if mode == Mode.FP16X3 else _one_product
    accumulator = plgpu.ACC(shape, mode.sum_dtype)
    return pl.run_scoped(functools.partial(loop, feed), accumulator)
