"""The kernel for rotary position embeddings."""

from typing import Any

import jax

from ....runtime.launch import Kernel

_THREADS = 256


def rotate(
    qkv: jax.Array, cosines: jax.Array, sines: jax.Array, turned_heads: int, *, backwards: bool
) -> jax.Array:
    """Turns the first heads of `qkv`, (batch, length, heads · dim), and copies the others.

    `cosines` and `sines` are fp32, (batch or 1, length, dim / 2), and dim is a multiple of 16.
    """
    (batch, length, width), half = qkv.shape, cosines.shape[-1]
    pairs = qkv.reshape(batch * length, width // (2 * half), 2, half)
    constants = {
        **{"BATCH": batch, "LENGTH": length, "HEADS": pairs.shape[1], "HALF": half},
        **{"TURNED": turned_heads, "SIGN": -1 if backwards else 1},
    }
    blocks = -(-qkv.size // (16 * _THREADS))
    kernel = Kernel("rope", constants, blocks, _THREADS, label="rope" + "_grad" * backwards)
    inputs = {"qkv": pairs, "cosines": cosines, "sines": sines}
    results: Any = kernel(inputs, {"out": jax.ShapeDtypeStruct(pairs.shape, qkv.dtype)})
    return results[0].reshape(qkv.shape)
