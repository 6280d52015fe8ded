"""How this BERT's parameters are named and laid out in a Hugging Face checkpoint."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from flax import traverse_util

Path = tuple[str, ...]
Tensors = dict[str, np.ndarray]

_IN_A_LAYER = {
    "qkv": ("attention.self.query", "attention.self.key", "attention.self.value"),
    "attention_output": ("attention.output.dense",),
    "attention_norm": ("attention.output.LayerNorm",),
    "intermediate": ("intermediate.dense",),
    "output": ("output.dense",),
    "output_norm": ("output.LayerNorm",),
}
_IN_A_HEAD = {
    "transform": "cls.predictions.transform.dense",
    "transform_norm": "cls.predictions.transform.LayerNorm",
    "pooler": "bert.pooler.dense",
    "classifier": "classifier",
}
_LEAVES = {"kernel": "weight", "scale": "weight", "bias": "bias"}


def current_name(name: str) -> str:
    """A tensor's name as a model with a head spells it today."""
    name = re.sub(r"(?<=LayerNorm\.)gamma$", "weight", name)
    name = re.sub(r"(?<=LayerNorm\.)beta$", "bias", name)
    if name == "cls.predictions.decoder.bias":  # one tensor under two names
        return "cls.predictions.bias"
    return f"bert.{name}" if name.startswith(("embeddings.", "encoder.", "pooler.")) else name


def _names(path: Path) -> list[str]:
    """The tensors that make up one parameter: three for the fused QKV, otherwise one."""
    match path:
        case ("decoder_bias",):
            return ["cls.predictions.bias"]
        case ("bert", "embeddings", "norm", leaf):
            return [f"bert.embeddings.LayerNorm.{_LEAVES[leaf]}"]
        case ("bert", "embeddings", table):
            return [f"bert.embeddings.{table}_embeddings.weight"]
        case ("bert", layer, part, leaf):
            prefix = f"bert.encoder.layer.{layer.removeprefix('layer_')}"
            return [f"{prefix}.{name}.{_LEAVES[leaf]}" for name in _IN_A_LAYER[part]]
        case (part, leaf):
            return [f"{_IN_A_HEAD[part]}.{_LEAVES[leaf]}"]
    raise KeyError(path)


def to_tensors(params: Mapping[str, Any]) -> Tensors:
    tensors = {}
    for path, value in traverse_util.flatten_dict(params).items():
        names = _names(path)
        parts = np.split(np.asarray(value, np.float32), len(names), axis=-1)
        for name, part in zip(names, parts, strict=True):
            tensors[name] = np.ascontiguousarray(part.T if path[-1] == "kernel" else part)
    return tensors


class Match(NamedTuple):
    found: dict[Path, np.ndarray]
    missing: list[str]
    surplus: list[str]


def match_tensors(shapes: Mapping[str, Any], tensors: Tensors) -> Match:
    """Arrange `tensors` as the parameters in `shapes`. A wrong shape is a ValueError."""
    found, missing, unused = {}, [], set(tensors)
    for path, wanted in traverse_util.flatten_dict(shapes).items():
        names = _names(path)
        if absent := [name for name in names if name not in tensors]:
            missing += absent
            continue
        order = -1 if path[-1] == "kernel" else 1  # PyTorch stores (out, in)
        shape = (*wanted.shape[:-1], wanted.shape[-1] // len(names))[::order]
        for name in names:
            if tensors[name].shape != shape:
                raise ValueError(f"{name} has shape {tensors[name].shape}, not {shape}")
        parts = [tensors[name].T if order < 0 else tensors[name] for name in names]
        found[path] = np.concatenate(parts, axis=-1).astype(np.float32, order="C", copy=False)
        unused -= set(names)
    return Match(found, missing, sorted(unused))
