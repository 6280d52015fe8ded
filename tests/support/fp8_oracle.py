"""The fp8 mode's definition in docs/precision.md, written out in NumPy."""

import jax.numpy as jnp
import numpy as np


def rounded(x, rows_together=1):
    """What fp8 multiplies in place of `x`, whose last axis is K. So many rows share a scale."""
    out = np.array(x, np.float64)
    for row in range(0, x.shape[-2], rows_together):
        for k in range(0, x.shape[-1], 128):
            block = out[..., row : row + rows_together, k : k + 128]
            largest = np.abs(block).max(axis=(-2, -1), keepdims=True, initial=1e-300)
            scale = 2.0 ** np.ceil(np.log2(largest / 448))
            block[...] = np.float64((block / scale).astype(jnp.float8_e4m3fn)) * scale
    return out


def defined(a, b):
    return rounded(a) @ rounded(b.mT, rows_together=128).mT


def in_bf16(x):
    return np.float64(np.asarray(x).astype(jnp.bfloat16))
