"""The race detector rests on JAX's internals, so check that it still sees a race."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax


def test_a_missing_barrier_is_reported(interpret):
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from fp16gemm.kernels.mosaic import common

    def both_write(x, out, shared):
        shared[...] = x[...] + lax.axis_index("warpgroup")

    x = jnp.zeros(128, jnp.int32)
    out_type, scratch = jax.ShapeDtypeStruct(x.shape, x.dtype), plgpu.SMEM(x.shape, x.dtype)
    mesh = {"num_threads": 2, "thread_name": "warpgroup"}
    with pytest.raises(Exception, match="RACE DETECTED"):
        jax.block_until_ready(common.launch(both_write, "race", x, out_type, scratch, **mesh))
