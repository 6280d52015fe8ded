"""Models that other people wrote, with random weights, each as a loss of its parameters.

They come from transformers 4.57, the last with Flax models, and from tunix. Neither knows of
fp16gemm. `scripts/outside_requirements.txt` says how to install them.
"""

import dataclasses
import importlib
import importlib.util
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

Batch = dict[str, np.ndarray]


class Model(NamedTuple):
    """`loss(params, batch)`. `params` holds only shapes."""

    loss: Callable[[Any, Batch], jax.Array]
    params: Any
    batch: Batch


def _cross_entropy(logits: jax.Array, labels: Any) -> jax.Array:
    wide = logits.astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(wide, labels).mean()


def _ids(count: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(shape).integers(count, size=shape, dtype=np.int32)


def _padded(size: int, length: int) -> np.ndarray:
    """A mask whose rows are from half to wholly full."""
    lengths = np.linspace(length // 2, length, size).astype(np.int32)
    return (np.arange(length) < lengths[:, None]).astype(np.int32)


_clip = jnp.clip


def _clip_with_old_names(x: Any, a_min: Any = None, a_max: Any = None, **limits: Any) -> jax.Array:
    return _clip(x, limits.get("min", a_min), limits.get("max", a_max))


def from_transformers(
    name: str, dtype: Any, batch: Batch, labels: Any, shift: bool = False, **sizes: Any
) -> Model:
    """With `shift`, each position's label is the next token."""
    import transformers

    model_class = getattr(transformers, name)
    # T5 calls `jnp.clip` by names that JAX has dropped.
    with mock.patch.object(jnp, "clip", _clip_with_old_names):
        model = model_class(model_class.config_class(**sizes), dtype=dtype, _do_init=False)

    def loss(params: Any, batch: Batch) -> jax.Array:
        inputs = {key: value for key, value in batch.items() if key != "labels"}
        with mock.patch.object(jnp, "clip", _clip_with_old_names):
            logits = model(**inputs, params=params).logits
        return _cross_entropy(logits[:, :-1] if shift else logits, batch["labels"])

    return Model(loss, model.params_shape_tree, {**batch, "labels": labels})


def language_model(name: str, dtype: Any, size: int, length: int, **sizes: Any) -> Model:
    ids = _ids(sizes["vocab_size"], size, length)
    batch = {"input_ids": ids, "attention_mask": _padded(size, length)}
    return from_transformers(name, dtype, batch, ids[:, 1:], shift=True, **sizes)


def gpt2(dtype: Any, small: bool) -> Model:
    if small:
        sizes = {"n_embd": 32, "n_layer": 2, "n_head": 2, "vocab_size": 97}
        return language_model("FlaxGPT2LMHeadModel", dtype, 4, 32, **sizes)
    return language_model("FlaxGPT2LMHeadModel", dtype, 8, 1024, vocab_size=50257)


SMALL = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 48,
}


def vit(dtype: Any, small: bool) -> Model:
    size, side = (8, 64) if small else (64, 224)
    pixels = np.random.default_rng(0).standard_normal((size, 3, side, side), np.float32)
    sizes = {"image_size": side, "num_labels": 1000, **(SMALL if small else {})}
    name = "FlaxViTForImageClassification"
    return from_transformers(name, dtype, {"pixel_values": pixels}, _ids(1000, size), **sizes)


def whisper(dtype: Any, small: bool) -> Model:
    size, frames, length = (4, 40, 8) if small else (8, 1500, 128)
    width, layers, heads, words = (32, 1, 2, 97) if small else (512, 6, 8, 51865)
    sizes: dict[str, Any] = {"d_model": width, "vocab_size": words, "max_source_positions": frames}
    for side in "encoder", "decoder":
        sizes |= {f"{side}_layers": layers, f"{side}_attention_heads": heads}
        sizes[f"{side}_ffn_dim"] = 4 * width
    sound = np.random.default_rng(0).standard_normal((size, 80, 2 * frames), np.float32)
    ids = _ids(words, size, length + 1)
    batch = {"input_features": sound, "decoder_input_ids": ids[:, :-1]}
    return from_transformers(
        "FlaxWhisperForConditionalGeneration", dtype, batch, ids[:, 1:], **sizes
    )


def bert(dtype: Any, small: bool) -> Model:
    size, length = (4, 32) if small else (32, 512)
    sizes = {**SMALL, "vocab_size": 97} if small else {"vocab_size": 30522}
    ids = _ids(sizes["vocab_size"], size, length)
    batch = {"input_ids": ids, "attention_mask": _padded(size, length)}
    name = "FlaxBertForSequenceClassification"
    return from_transformers(name, dtype, batch, _ids(2, size), **sizes)


def t5(dtype: Any, small: bool) -> Model:
    size, length, decoded = (4, 32, 8) if small else (32, 512, 128)
    width, layers, heads, words = (32, 2, 2, 97) if small else (768, 6, 12, 32128)
    ids = _ids(words, size, decoded + 1)
    batch = {
        "input_ids": _ids(words, size, length),
        "attention_mask": _padded(size, length),
        "decoder_input_ids": ids[:, :-1],
    }
    sizes = {"d_model": width, "d_kv": width // heads, "d_ff": 4 * width, "num_layers": layers}
    sizes |= {"num_heads": heads, "vocab_size": words}
    return from_transformers("FlaxT5ForConditionalGeneration", dtype, batch, ids[:, 1:], **sizes)


def tunix_module(family: str) -> types.ModuleType:
    """A model's file alone. The packages around it import a whole training stack."""
    if "tunix" not in sys.modules:
        sys.modules["tunix"] = importlib.util.module_from_spec(importlib.util.find_spec("tunix"))
    package = f"tunix.models.{family}"
    sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
    return importlib.import_module(f"{package}.model")


def from_tunix(build: Callable[[], nnx.Module], words: int, size: int, length: int) -> Model:
    graph, params = nnx.split(nnx.eval_shape(build))
    batch = {"ids": _ids(words, size, length + 1), "is_real": _padded(size, length) > 0}

    def loss(params: Any, batch: Batch) -> jax.Array:
        positions = jnp.broadcast_to(jnp.arange(length), (size, length))
        mask = jnp.tri(length, dtype=bool) & batch["is_real"][:, None]
        logits, _ = nnx.merge(graph, params)(batch["ids"][:, :-1], positions, None, mask)
        return _cross_entropy(logits, batch["ids"][:, 1:])

    return Model(loss, params, batch)


def qwen3(dtype: Any, small: bool) -> Model:
    """Qwen3-0.6B, cut to 8 layers and 32,768 words."""
    module = tunix_module("qwen3")
    config = module.ModelConfig.qwen3_0p6b()
    sizes = {"num_layers": 8, "vocab_size": 32768}
    if small:
        sizes = {"num_layers": 2, "vocab_size": 97, "embed_dim": 32, "hidden_dim": 48}
        sizes |= {"num_heads": 4, "num_kv_heads": 2, "head_dim": 16}
    config = dataclasses.replace(config, dtype=dtype, **sizes)
    shape = (4, 32) if small else (4, 2048)
    return from_tunix(lambda: module.Qwen3(config, rngs=nnx.Rngs(0)), config.vocab_size, *shape)


MODELS = {"gpt2": gpt2, "vit": vit, "whisper": whisper, "qwen3": qwen3, "bert": bert, "t5": t5}


def with_fp32_look_ups(model: Model) -> Model:
    """Flax's `Embed` casts its table first, and its 16-bit gradient takes longer than the model."""

    def look_up(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        layer = context.module
        if isinstance(layer, flax.linen.Embed) and context.method_name == "__call__":
            return jnp.take(layer.embedding, *args, axis=0).astype(layer.dtype)
        return call(*args, **kwargs)

    def loss(params: Any, batch: Batch) -> jax.Array:
        with flax.linen.intercept_methods(look_up):
            return model.loss(params, batch)

    return model._replace(loss=loss)


def random_params(shapes: Any, deviation: float = 0.02) -> Any:
    """Matrices and biases near zero, and norms' scales near one."""
    run = np.random.default_rng(0).normal(0, deviation, 1_000_003).astype(np.float32)
    leaves, tree = jax.tree.flatten_with_path(shapes)
    arrays = []
    for i, (path, like) in enumerate(leaves):
        is_scale = like.ndim == 1 and "bias" not in jax.tree_util.keystr(path)
        arrays.append(np.resize(np.roll(run, 7919 * i), like.shape) + np.float32(is_scale))
    return tree.unflatten(arrays)
