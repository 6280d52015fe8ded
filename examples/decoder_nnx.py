"""Trains a small Llama-style language model on the bytes of a text, and samples from it.

    python examples/decoder_nnx.py --precision true_fp16 --text input.txt

Without `--text` it learns this file.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import fp16gemm
from fp16gemm import nnx


class Decoder(nnx.Module):
    def __init__(self, features: int, layers: int, precision: str, rngs: nnx.Rngs) -> None:
        self.precision = precision
        self.embed = nnx.Embed(256, features, precision=precision, rngs=rngs)
        self.blocks = nnx.Transformer(
            features,
            layers,
            num_heads=4,
            mlp_features=2 * features,
            num_kv_heads=2,
            norm="rms",
            norm_first=True,
            use_bias=False,
            activation="silu",
            gated=True,
            rope_theta=10_000,
            causal=True,
            precision=precision,
            rngs=rngs,
        )

    def __call__(self, tokens: jax.Array) -> jax.Array:
        return self.blocks(self.embed(tokens))

    def loss(self, tokens: jax.Array) -> jax.Array:
        """Of predicting each token from those before it, with the embeddings as the last layer."""
        x, kernel = self(tokens[:, :-1]), self.embed.embedding[...].T
        losses = fp16gemm.linear_cross_entropy(x, kernel, tokens[:, 1:], precision=self.precision)
        return losses.mean()


@nnx.jit
def train_step(model: Decoder, optimizer: nnx.Optimizer, tokens: jax.Array) -> jax.Array:
    def scaled_loss(model: Decoder) -> tuple[jax.Array, jax.Array]:
        loss = model.loss(tokens)
        return fp16gemm.scale_loss(loss, optimizer), loss

    grads, loss = nnx.grad(scaled_loss, has_aux=True)(model)
    optimizer.update(model, grads)
    return loss


@nnx.jit
def next_token(model: Decoder, tokens: jax.Array, key: jax.Array) -> jax.Array:
    logits = model.embed.attend(model(tokens)[:, -1:])
    return jax.random.categorical(key, logits / 0.7)


def sample(model: Decoder, prompt: bytes, count: int) -> bytes:
    """The first call fills the cache with the prompt, and each later one adds a token."""
    model = nnx.view(model, decode=True, batch_size=1, max_length=len(prompt) + count)
    tokens, text = jnp.array([list(prompt)]), list(prompt)
    for key in jax.random.split(jax.random.key(1), count):
        tokens = next_token(model, tokens, key)
        text.append(tokens.item())
    return bytes(text)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, default=Path(__file__))
    parser.add_argument("--precision", default="true_fp16")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--features", type=int, default=64)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--length", type=int, default=64)
    args = parser.parse_args(argv)
    text = np.frombuffer(args.text.read_bytes(), np.uint8).astype(np.int32)
    if len(text) <= args.length:
        parser.error(f"{args.text} has {len(text)} bytes, but --length is {args.length}")

    model = Decoder(args.features, args.layers, args.precision, nnx.Rngs(0))
    adamw = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-3))
    optimizer = nnx.Optimizer(model, fp16gemm.with_loss_scale(adamw), wrt=nnx.Param)
    rng = np.random.default_rng(0)
    for step in range(1, args.steps + 1):
        starts = rng.integers(len(text) - args.length, size=(args.batch, 1))
        loss = train_step(model, optimizer, text[starts + np.arange(args.length + 1)])
        if step in (1, args.steps) or step % 50 == 0:
            print(f"step {step}: loss {loss:.3f}")

    prompt = bytes(text[: args.length // 4].tolist())
    print(sample(model, prompt, args.length - len(prompt)).decode(errors="replace"))


if __name__ == "__main__":
    main()
