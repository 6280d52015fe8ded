"""Loads a pretrained language model onto `Transformer`, fine-tunes it with LoRA, and samples.

    python examples/lora_llm.py --text speeches.txt --prompt "Fellow citizens," "Our economy"

`--model` is a Hub name or a folder, of a Llama, Mistral or Qwen3 model.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import optax
import safetensors.flax
import tokenizers

import fp16gemm
from fp16gemm import nnx

# Our name for each weight, and transformers' names for those that it joins.
WEIGHTS = {
    "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attention_output": ["self_attn.o_proj"],
    "mlp_up": ["mlp.gate_proj", "mlp.up_proj"],
    "mlp_down": ["mlp.down_proj"],
    "attention_norm": ["input_layernorm"],
    "mlp_norm": ["post_attention_layernorm"],
    "query_norm": ["self_attn.q_norm"],
    "key_norm": ["self_attn.k_norm"],
}


def rope_frequencies(config: dict[str, Any], dim: int) -> np.ndarray:
    """Llama 3 slows the waves that are long for its first context, and blends those in between."""
    rope = config | (config.get("rope_parameters") or config.get("rope_scaling") or {})
    frequencies = rope["rope_theta"] ** (-np.arange(0, dim, 2) / dim)
    if (kind := rope.get("rope_type", rope.get("type", "default"))) == "default":
        return frequencies
    if kind != "llama3":
        raise ValueError(f"this example knows no RoPE of type {kind!r}")
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    limits = rope["low_freq_factor"], rope["high_freq_factor"]
    return frequencies * np.interp(turns, limits, [1 / rope["factor"], 1])


def block_options(config: dict[str, Any]) -> dict[str, Any]:
    """`Transformer`'s arguments for a config.json."""
    if config["model_type"] not in ("llama", "mistral", "qwen3"):
        raise ValueError(f"this example knows no model of type {config['model_type']!r}")
    for name in "attention_bias", "mlp_bias", "use_sliding_window", "quantization_config":
        if config.get(name):
            raise ValueError(f"this example takes no model with {name}")
    dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    window = config.get("sliding_window") if config["model_type"] == "mistral" else None
    return {
        "features": config["hidden_size"],
        "num_layers": config["num_hidden_layers"],
        "num_heads": config["num_attention_heads"],
        "num_kv_heads": config.get("num_key_value_heads"),
        "head_dim": dim,
        "mlp_features": config["intermediate_size"],
        "activation": config["hidden_act"],
        "epsilon": config["rms_norm_eps"],
        "rope_frequencies": rope_frequencies(config, dim),
        "qk_norm": config["model_type"] == "qwen3",
        "window": None if window is None else (window - 1, 0),  # Theirs counts the token itself.
        **{"norm": "rms", "norm_first": True, "use_bias": False, "gated": True, "causal": True},
    }


class LanguageModel(nnx.Module):
    def __init__(self, folder: Path, **options: Any) -> None:
        tensors = {}
        for file in folder.glob("*.safetensors"):
            tensors |= safetensors.flax.load_file(file)
        self.words = nnx.Param(tensors["model.embed_tokens.weight"])
        self.head = (
            nnx.Param(tensors["lm_head.weight"]) if "lm_head.weight" in tensors else self.words
        )
        self.blocks = blocks = nnx.Transformer(
            **block_options(json.loads((folder / "config.json").read_text())),
            **options,
            param_dtype=self.words.dtype,
            kernel_init=nnx.initializers.zeros,  # Quick, and about to be replaced.
            rngs=nnx.Rngs(0),
        )
        blocks.final_norm.scale[...] = tensors["model.norm.weight"]
        for name, parts in WEIGHTS.items():
            if own := getattr(blocks, name, None):
                layers = [
                    jnp.concatenate(
                        [tensors[f"model.layers.{i}.{part}.weight"] for part in parts]
                    ).T
                    for i in range(blocks.num_layers)
                ]
                (own.scale if "norm" in name else own.kernel)[...] = jnp.stack(layers)

    def __call__(self, tokens: jax.Array, lengths: jax.Array | None = None) -> jax.Array:
        return self.blocks(self.words[tokens], lengths=lengths)

    def logits(self, x: jax.Array) -> jax.Array:
        return fp16gemm.dense(x, self.head[...].T)

    def loss(self, tokens: jax.Array) -> jax.Array:
        """Of predicting each token from those before it."""
        x = self(tokens[:, :-1])
        return fp16gemm.linear_cross_entropy(x, self.head[...].T, tokens[:, 1:]).mean()


@nnx.jit
def train_step(model: LanguageModel, optimizer: nnx.Optimizer, tokens: jax.Array) -> None:
    def loss(model: LanguageModel) -> jax.Array:
        return fp16gemm.scale_loss(model.loss(tokens), optimizer)

    # Only the adapters get gradients. That is all that it takes to freeze the rest.
    optimizer.update(model, nnx.grad(loss, argnums=nnx.DiffState(0, nnx.LoRAParam))(model))


@nnx.jit
def next_tokens(model: LanguageModel, tokens: jax.Array, lengths: jax.Array) -> jax.Array:
    last = model(tokens, lengths)[jnp.arange(len(tokens)), lengths - 1]
    return model.logits(last).argmax(axis=-1, keepdims=True)


def generate(model: LanguageModel, prompts: list[list[int]], count: int) -> list[list[int]]:
    """The likeliest `count` tokens after each prompt, one by one."""
    lengths = np.array([len(prompt) for prompt in prompts])
    tokens = np.array([prompt + [0] * (max(lengths) - len(prompt)) for prompt in prompts])
    model = nnx.view(model, decode=True, batch_size=len(prompts), max_length=max(lengths) + count)
    found = []
    for _ in range(count):
        tokens, lengths = next_tokens(model, tokens, lengths), np.ones_like(lengths)
        found.append(tokens)
    return np.hstack(found).tolist()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, required=True, help="a UTF-8 file to learn")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", nargs="+", default=["The"])
    parser.add_argument("--precision", default="true_fp16")
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    for name, default in {
        "steps": 100,
        "rank": 16,
        "batch": 8,
        "length": 256,
        "tokens": 40,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args(argv)
    if not (folder := Path(args.model)).is_dir():
        files = ["config.json", "tokenizer.json", "model*.safetensors"]
        folder = Path(huggingface_hub.snapshot_download(args.model, allow_patterns=files))
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # From tokenizers 1.0 on.
        tokenizer = tokenizer.compile()
    ids = np.array(tokenizer.encode(args.text.read_text("utf-8")).ids, np.int32)
    rows = ids[: len(ids) - len(ids) % (args.length + 1)].reshape(-1, args.length + 1)
    if len(rows) < 2 * args.batch:
        parser.error(f"{args.text} has only {len(ids)} tokens; lower --batch or --length")
    rows, held_out = rows[: -args.batch], rows[-args.batch :]

    with fp16gemm.use_precision(args.precision):
        model, evaluate = LanguageModel(folder, lora_rank=args.rank), nnx.jit(LanguageModel.loss)
        adam = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(args.learning_rate))
        optimizer = nnx.Optimizer(model, fp16gemm.with_loss_scale(adam), wrt=nnx.LoRAParam)
        print(f"held-out loss at the start: {evaluate(model, held_out):.4f}")
        rng = np.random.default_rng(0)
        for _ in range(args.steps):
            train_step(model, optimizer, rng.choice(rows, args.batch, replace=False))
        print(f"held-out loss with adapters: {evaluate(model, held_out):.4f}")
        model = nnx.merge_lora(model)
        print(f"held-out loss once merged: {evaluate(model, held_out):.4f}")

        prompts = [tokenizer.encode(prompt).ids for prompt in args.prompt]
        for prompt, rest in zip(prompts, generate(model, prompts, args.tokens), strict=True):
            print(tokenizer.decode(prompt + rest))


if __name__ == "__main__":
    main()
