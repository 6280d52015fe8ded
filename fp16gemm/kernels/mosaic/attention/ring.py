"""How one warpgroup hands shared memory to others, and gets it back."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..common import Index, Ref


class Ring(NamedTuple):
    """The barriers of buffers that are used in turn. `count` numbers the uses."""

    full: Ref
    free: Ref

    @classmethod
    def allocate(cls, size: int, writes: int, readers: int) -> Self:
        return cls(*(plgpu.Barrier(num_arrivals=n, num_barriers=size) for n in (writes, readers)))

    def slot(self, count: Index) -> jax.Array:
        return lax.rem(count, jnp.int32(self.full.shape[0]))

    def wait_until_free(self, count: jax.Array) -> jax.Array:
        slot = self.slot(count)
        pl.when(count >= self.full.shape[0])(lambda: plgpu.barrier_wait(self.free.at[slot]))
        return slot

    def wait_until_full(self, count: jax.Array) -> jax.Array:
        plgpu.barrier_wait(self.full.at[slot := self.slot(count)])
        return slot

    def release(self, count: jax.Array) -> None:
        plgpu.barrier_arrive(self.free.at[self.slot(count)])

    def drain(self, count: jax.Array) -> None:
        """A kernel must leave no barrier half passed."""
        used = jnp.minimum(count, self.full.shape[0])
        pl.loop(0, used)(lambda slot: plgpu.barrier_wait(self.free.at[slot]))
