"""Fine-tunes transformers' own Flax GPT-2 on a text file. One line makes it fast.

    pip install --no-deps --target outside -r scripts/outside_requirements.txt
    PYTHONPATH=outside python examples/wrap_gpt2.py --text book.txt

On a CPU, where the mode is emulated, add `--batch 1 --length 64 --steps 2`.
"""

import argparse
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from transformers import AutoTokenizer, FlaxGPT2LMHeadModel

import fp16gemm


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--precision", type=fp16gemm.Mode, default="true_fp16")
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--learning-rate", type=float, default=3e-5)
    args = parser.parse_args(argv)

    tokens = AutoTokenizer.from_pretrained(args.model)(args.text.read_text("utf-8"), verbose=False)
    ids = np.int32(tokens["input_ids"])
    rows = ids[: len(ids) // args.length * args.length].reshape(-1, args.length)
    if len(rows) < 2 * args.batch:
        parser.error(f"{args.text} has {len(ids)} tokens; two batches need more")
    held_out, rows = rows[: args.batch], rows[args.batch :]
    model = FlaxGPT2LMHeadModel.from_pretrained(args.model)  # In fp32, as its authors wrote it.

    def stock_loss(params: Any, rows: jax.Array) -> jax.Array:
        logits = model(rows, params=params).logits
        return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], rows[:, 1:]).mean()

    mode = args.precision
    loss = fp16gemm.with_precision(stock_loss, mode, dtype=mode.activation_dtype)  # The one line.

    optimizer = fp16gemm.with_loss_scale(optax.adamw(args.learning_rate))

    @jax.jit
    def step(params: Any, state: Any, rows: jax.Array) -> tuple[Any, Any]:
        grads = jax.grad(lambda params: fp16gemm.scale_loss(loss(params, rows), state))(params)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params, state, evaluate = model.params, optimizer.init(model.params), jax.jit(loss)
    print(fp16gemm.explain(loss, params, held_out))
    print("held-out perplexity as written:", jnp.exp(jax.jit(stock_loss)(params, held_out)))
    print(f"in {args.precision}:", jnp.exp(evaluate(params, held_out)))
    random = np.random.default_rng(0)
    for _ in range(args.steps):
        params, state = step(params, state, random.choice(rows, args.batch))
    print(f"after {args.steps} steps:", jnp.exp(evaluate(params, held_out)))


if __name__ == "__main__":
    main()
