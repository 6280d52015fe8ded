"""Parameter trees to and from the named tensors of a Hugging Face checkpoint."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from flax import traverse_util

from .modules import Encoder, Model

Path: TypeAlias = tuple[str, ...]
Tensors: TypeAlias = dict[str, np.ndarray]
Params: TypeAlias = Mapping[str, Any]
Key = TypeVar("Key")

_LEAVES = {"kernel": "weight", "scale": "weight", "bias": "bias"}


class Match(NamedTuple):
    found: dict[Path, list[np.ndarray]]  # each parameter's parts, for `joined`
    missing: dict[Path, list[str]]
    surplus: list[str]


@dataclasses.dataclass(frozen=True)
class TensorNames:
    """A family's names for our modules. `kernel`, `scale` and `bias` are added to them here.

    Attributes:
        prefix: what the encoder's tensors start with in a model that has a head.
        encoder: the name of each module or table outside the layers, by its path with slashes.
        layers: what a layer's tensors start with, before its number.
        layer: the names of each module in a layer; three for a fused QKV that they keep apart.
        has_pooler: whether `pooler` is a part of the bare encoder, and so takes its prefix.
    """

    prefix: str
    encoder: Mapping[str, str]
    layers: str
    layer: Mapping[str, tuple[str, ...]]
    has_pooler: bool = True

    @property
    def words(self) -> str:
        return f"{self.prefix}.{self.encoder['embeddings/word']}.weight"

    def current(self, name: str) -> str:
        """A tensor's name as a model with a head spells it today."""
        name = re.sub(r"(?<=LayerNorm\.)gamma$", "weight", name)
        name = re.sub(r"(?<=LayerNorm\.)beta$", "bias", name)
        roots = {part.partition(".")[0] for part in (*self.encoder.values(), self.layers)}
        roots |= {"pooler"} if self.has_pooler else set()
        return f"{self.prefix}.{name}" if name.partition(".")[0] in roots else name

    def to_tensors(self, params: Params, model: Model) -> Tensors:
        """The fp32 tensors of `model`, in PyTorch's layout."""
        tensors = {}
        for path, value in traverse_util.flatten_dict(params).items():
            names = self._names(path, model)
            parts = np.split(np.asarray(value, np.float32), len(names), axis=-1)
            for name, part in zip(names, parts, strict=True):
                tensors[name] = [part.T if path[-1] == "kernel" else part]
        return joined(tensors)

    def match(self, shapes: Params, model: Model, tensors: Tensors) -> Match:
        """Arrange `tensors` as the parameters in `shapes`. A wrong shape is a ValueError."""
        found, missing, unused = {}, {}, set(tensors)
        for path, wanted in traverse_util.flatten_dict(shapes).items():
            names = self._names(path, model)
            if absent := [name for name in names if name not in tensors]:
                missing[path] = absent
                continue
            order = -1 if path[-1] == "kernel" else 1  # PyTorch stores (out, in)
            shape = (*wanted.shape[:-1], wanted.shape[-1] // len(names))[::order]
            for name in names:
                if tensors[name].shape != shape:
                    raise ValueError(f"{name} has shape {tensors[name].shape}, not {shape}")
            found[path] = [tensors[name].T if order < 0 else tensors[name] for name in names]
            unused -= set(names)
        return Match(found, missing, sorted(unused))

    def _names(self, path: Path, model: Model) -> list[str]:
        """The tensors that make up one parameter: three for a fused QKV, otherwise one."""
        if path[0] in model.tensors:
            name = model.tensors[path[0]]
            return [f"{name}.{_LEAVES[path[1]]}" if len(path) > 1 else name]
        path = path if isinstance(model, Encoder) else path[1:]
        if path[-1] not in _LEAVES:  # an embedding table
            path = (*path, "kernel")
        *module, leaf = path
        if module[0].startswith("layer_"):
            start = f"{self.layers}.{module[0].removeprefix('layer_')}"
            names = [f"{start}.{name}" for name in self.layer[module[1]]]
        else:
            names = [self.encoder["/".join(module)]]
        return [f"{self.prefix}.{name}.{_LEAVES[leaf]}" for name in names]


def joined(parts: Mapping[Key, Sequence[np.ndarray]]) -> dict[Key, np.ndarray]:
    """Each list's arrays side by side, in fp32 and row by row. One core would take seconds."""

    def join(arrays: Sequence[np.ndarray]) -> np.ndarray:
        if len(arrays) == 1:
            return np.ascontiguousarray(arrays[0], np.float32)
        shape = (*arrays[0].shape[:-1], sum(x.shape[-1] for x in arrays))
        return np.concatenate(arrays, axis=-1, out=np.empty(shape, np.float32), casting="unsafe")

    with ThreadPoolExecutor() as pool:
        return dict(zip(parts, pool.map(join, parts.values()), strict=True))
