"""Known answers and plain references, written without fp16gemm."""

import jax
import jax.numpy as jnp
import numpy as np

# Summed with an fp16 accumulator, the small terms vanish beside the first.
SWAMPING = np.float32([2048] + [1 / 32] * 767)
SWAMPED, UNSWAMPED = 2048.0, 2071.96875
# The relative error of a short product of normal numbers.
TOLERANCE = {
    "true_fp16": 2e-3,
    "fp16_staged": 2e-3,
    "fp16_acc32": 1e-3,
    "bf16": 8e-3,
    "tf32": 1e-3,
    "tf32x3": 5e-6,
    "fp16x3": 2e-6,
    "fp32": 2e-6,
}


def swamping_sum(mode):
    # Staged, only those that share its run of 128 do.
    return {"true_fp16": SWAMPED, "fp16_staged": 2048 + 640 / 32}.get(mode, UNSWAMPED)


def normal(seed, *shape, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def assert_close(actual, expected, tolerance):
    """Each array of a pytree is within a relative error, in norm."""
    leaves = jax.tree.leaves_with_path(actual), jax.tree.leaves(expected)
    for (path, got), want in zip(*leaves, strict=True):
        got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
        assert got.shape == want.shape
        error, size = np.linalg.norm(got - want), np.linalg.norm(want)
        assert error <= tolerance * size, f"{jax.tree_util.keystr(path)}: {error / size:.2e}"


def value_and_grads(function, *args, compiler_options=None):
    """The output, and the gradients for a fixed random cotangent that fp16 and bf16 both hold."""

    def both(*args):
        out, pullback = jax.vjp(function, *args)
        leaves, tree = jax.tree.flatten(out)
        noise = [np.round(32 * normal(90 + i, *x.shape)) / 32 for i, x in enumerate(leaves)]
        cotangents = [jnp.asarray(n, x.dtype) for n, x in zip(noise, leaves, strict=True)]
        return out, pullback(tree.unflatten(cotangents))

    return jax.jit(both, compiler_options=compiler_options)(*args)


def in_fp32(function, *args):
    """`value_and_grads` on the CPU, in fp32."""
    args, quickly = jax.tree.map(np.float32, args), {"xla_backend_optimization_level": 0}
    with jax.default_device(jax.devices("cpu")[0]):
        return value_and_grads(function, *args, compiler_options=quickly)


def attention(query, key, value, allowed=True, bias=0.0, dropped=1.0, soft_cap=None):
    key, value = (jnp.repeat(x, query.shape[-2] // x.shape[-2], axis=-2) for x in (key, value))
    scores = jnp.einsum("...thd,...shd->...hts", query, key) / np.sqrt(query.shape[-1])
    scores = (scores if soft_cap is None else soft_cap * jnp.tanh(scores / soft_cap)) + bias
    weights = jax.nn.softmax(jnp.where(allowed, scores, -1e30)) * dropped
    return jnp.einsum("...hts,...shd->...thd", weights, value)


def layer_norm(x, scale, bias, epsilon=1e-6):
    return (x - x.mean(-1, keepdims=True)) / jnp.sqrt(
        x.var(-1, keepdims=True) + epsilon
    ) * scale + bias


def dropout_factors(key, rate, shape):
    """The documented mask, times 1 / (1 - rate)."""
    rows = int(np.prod(shape[:-1]))
    words = np.asarray(jax.random.bits(key, (rows + shape[-1],), jnp.uint32)) | 1
    products = np.outer(words[:rows], words[rows:]).view(np.int32).reshape(shape)
    return np.float32((products / 2**32 + 0.5 > rate) / (1 - rate))
