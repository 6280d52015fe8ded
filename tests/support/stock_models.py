"""One small transformer in stock linen and in stock NNX. Neither knows of fp16gemm."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx

VOCABULARY, WIDTH, LAYERS = 11, 8, 2
IDS = np.array([[1, 5, 2, 9, 4, 4], [3, 3, 0, 7, 10, 2]])
# A layer has six in attention and two after it, and the tied decoder is one more.
MATMULS = 8 * LAYERS + 1


class LinenBlock(linen.Module):
    @linen.compact
    def __call__(self, x, _=None):
        x += linen.MultiHeadDotProductAttention(2, name="attention")(x)
        hidden = linen.relu(linen.Dense(2 * WIDTH, name="up")(x))
        return linen.LayerNorm()(x + linen.Dense(WIDTH, name="down")(hidden)), None


class LinenTransformer(linen.Module):
    @linen.compact
    def __call__(self, ids):
        embed = linen.Embed(VOCABULARY, WIDTH, name="embed")
        x = linen.BatchNorm(use_running_average=False)(embed(ids))
        x = linen.Dropout(0.25, deterministic=False)(x)
        stack = linen.scan(
            linen.remat(LinenBlock),
            variable_axes={"params": 0},
            split_rngs={"params": True},
            length=LAYERS,
        )
        return embed.attend(stack(name="layers")(x, None)[0])


class NnxBlock(nnx.Module):
    def __init__(self, rngs):
        self.attention = nnx.MultiHeadAttention(2, WIDTH, decode=False, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 2 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(2 * WIDTH, WIDTH, rngs=rngs)
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)

    def __call__(self, x):
        x += self.attention(x)
        return self.norm(x + self.down(nnx.relu(self.up(x))))


class NnxTransformer(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.norm = nnx.BatchNorm(WIDTH, rngs=rngs)
        self.layers = nnx.vmap(lambda key: NnxBlock(nnx.Rngs(key)))(
            jax.random.split(rngs.params(), LAYERS)
        )
        self.dropout = nnx.Dropout(0.25, rngs=rngs)

    def __call__(self, ids):
        @nnx.scan(in_axes=(0, nnx.Carry), out_axes=nnx.Carry)
        @nnx.remat
        def stack(layer, x):
            return layer(x)

        return self.embed.attend(stack(self.layers, self.dropout(self.norm(self.embed(ids)))))


def filled(shapes):
    """Seeded values for a tree of shapes. Compiling the real initializers takes far longer."""
    rng = np.random.default_rng(0)

    def fill(like):
        if jnp.issubdtype(like.dtype, jax.dtypes.prng_key):
            return jax.random.wrap_key_data(np.zeros((*like.shape, 2), np.uint32))
        return jax.device_put(np.asarray(rng.normal(0, 0.3, like.shape)).astype(like.dtype))

    return jax.tree.map(fill, shapes)


def linen_variables():
    return filled(jax.eval_shape(LinenTransformer().init, jax.random.key(0), IDS))


def nnx_transformer():
    graph, shapes = nnx.split(nnx.eval_shape(lambda: NnxTransformer(nnx.Rngs(0))))
    return nnx.merge(graph, filled(shapes))


def linen_loss(variables, key):
    logits, state = LinenTransformer().apply(
        variables, IDS, rngs={"dropout": key}, mutable="batch_stats"
    )
    return jnp.square(logits).mean(), state


def nnx_loss(model):
    return jnp.square(model(IDS)).mean()
