"""Trains a small vision transformer to tell the direction of stripes in noisy, made-up images.

    python examples/vit_linen.py --precision true_fp16

For your own images, replace `make_batch`.
"""

import argparse

import jax
import numpy as np
import optax
from flax.training.train_state import TrainState

import fp16gemm
from fp16gemm import linen as nn

SIDE, PATCH, CLASSES = 32, 8, 4


class ViT(nn.Module):
    features: int
    layers: int

    @nn.compact
    def __call__(self, images: jax.Array, *, train: bool = False) -> jax.Array:
        batch, height, width, channels = images.shape
        patches = images.reshape(batch, height // PATCH, PATCH, width // PATCH, PATCH, channels)
        x = nn.Dense(self.features)(patches.swapaxes(2, 3).reshape(batch, -1, PATCH**2 * channels))
        x += self.param("positions", nn.initializers.normal(0.02), (1, *x.shape[1:]))
        blocks = nn.Transformer(
            self.layers, 2, 4 * self.features, norm_first=True, dropout_rate=0.1
        )
        return nn.Dense(CLASSES)(blocks(x, deterministic=not train).mean(axis=1))


def make_batch(rng: np.random.Generator, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Images of shape (size, SIDE, SIDE, 1), and their classes."""
    labels = rng.integers(CLASSES, size=size)
    angles, (y, x) = np.pi / CLASSES * labels[:, None, None], np.mgrid[:SIDE, :SIDE]
    phases = rng.uniform(0, 2 * np.pi, (size, 1, 1))
    stripes = np.sin(x * np.cos(angles) + y * np.sin(angles) + phases)
    return np.float32(stripes + rng.normal(size=stripes.shape))[..., None], labels


@jax.jit
def train_step(
    state: TrainState, images: jax.Array, labels: jax.Array
) -> tuple[TrainState, jax.Array]:
    def scaled_loss(params: optax.Params) -> tuple[jax.Array, jax.Array]:
        rngs = {"dropout": jax.random.fold_in(jax.random.key(1), state.step)}
        logits = state.apply_fn({"params": params}, images, train=True, rngs=rngs)
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
        return fp16gemm.scale_loss(loss, state.opt_state), loss

    grads, loss = jax.grad(scaled_loss, has_aux=True)(state.params)
    return state.apply_gradients(grads=grads), loss


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--precision", default="true_fp16")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--features", type=int, default=64)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--batch", type=int, default=32)
    args = parser.parse_args(argv)

    model, rng = ViT(args.features, args.layers), np.random.default_rng(0)
    with fp16gemm.use_precision(args.precision):  # For every layer, since none names its own.
        params = jax.jit(model.init)(jax.random.key(0), make_batch(rng, 1)[0])["params"]
        optimizer = fp16gemm.with_loss_scale(optax.adamw(3e-3))
        state = TrainState.create(apply_fn=model.apply, params=params, tx=optimizer)
        for step in range(1, args.steps + 1):
            state, loss = train_step(state, *make_batch(rng, args.batch))
            if step in (1, args.steps) or step % 50 == 0:
                print(f"step {step}: loss {loss:.3f}")

        images, labels = make_batch(rng, 256)
        logits = jax.jit(model.apply)({"params": state.params}, images)
    print(f"accuracy on new images: {np.mean(logits.argmax(axis=-1) == labels):.0%}")


if __name__ == "__main__":
    main()
