"""BERT in Hugging Face's format, in and out, without PyTorch and without pickle."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors.numpy
from flax import traverse_util

from fp16gemm.precision import PrecisionLike, resolve

from .data.tokenizer import Tokenizer
from .encoders.bert import Bert, BertConfig, BertForClassification, BertForMaskedLM
from .encoders.tensor_names import Tensors, current_name, match_tensors, to_tensors
from .errors import InputError
from .storage import new_folder, read_json, write_json
from .training.step import Model

__all__ = ["Pretrained", "load_pretrained", "save_pretrained"]

log = logging.getLogger(__name__)

_CONFIG_KEYS = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "num_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "intermediate_size": "intermediate_size",
    "max_positions": "max_position_embeddings",
    "type_vocab_size": "type_vocab_size",
    "hidden_dropout": "hidden_dropout_prob",
    "attention_dropout": "attention_probs_dropout_prob",
    "layer_norm_eps": "layer_norm_eps",
}
_FIXED_OPTIONS = {"hidden_act": "gelu", "position_embedding_type": "absolute", "is_decoder": False}
_DOWNLOADS = [
    "model*.safetensors",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.txt",
]
_WORDS = "bert.embeddings.word_embeddings.weight"
_ONE_TOKEN = {"token_ids": np.zeros((1, 1), np.int32)}


class Pretrained(NamedTuple):
    model: Bert | Model
    params: Any
    tokenizer: Tokenizer
    labels: tuple[str, ...] = ()  # a classifier's class names, in the order of its logits


def load_pretrained(
    source: str | os.PathLike[str], precision: PrecisionLike = None, *, labels: Sequence[str] = ()
) -> Pretrained:
    """Load a BERT from a Hugging Face name or a folder.

    The model has the checkpoint's head: a `BertForClassification`, a `BertForMaskedLM`, or else
    the bare `Bert`. With `labels` it is a classifier for those, with a new head if need be.
    Missing and surplus tensors are logged as warnings.
    """
    saved, policy = SavedModel(source), resolve(precision).policy
    if labels := tuple(labels) or saved.labels:
        classifier = BertForClassification(saved.config, policy, len(labels))
        return Pretrained(classifier, saved.params(classifier, labels), saved.tokenizer, labels)
    if saved.has_masked_lm_head:
        model = BertForMaskedLM(saved.config, policy)
        return Pretrained(model, saved.params(model), saved.tokenizer)
    encoder = Bert(saved.config, policy)
    return Pretrained(encoder, saved.params(encoder), saved.tokenizer)


def save_pretrained(folder: str | os.PathLike[str], pretrained: Pretrained) -> None:
    """Write a new folder that `load_pretrained` and transformers' `from_pretrained` both read."""
    folder = Path(folder)
    if folder.exists() and any(folder.iterdir()):
        raise FileExistsError(f"{folder} is not empty; remove it or choose another folder")
    model, params, tokenizer, labels = pretrained
    config: dict[str, Any] = {"model_type": "bert", "pad_token_id": tokenizer.pad_id}
    config |= {theirs: getattr(model.config, ours) for ours, theirs in _CONFIG_KEYS.items()}
    config |= _FIXED_OPTIONS | {"architectures": ["BertForMaskedLM"]}
    if isinstance(model, Bert):
        params, config["architectures"] = {"bert": params}, ["BertModel"]
    elif isinstance(model, BertForClassification):
        labels = labels or tuple(f"LABEL_{i}" for i in range(model.num_labels))
        config["architectures"] = ["BertForSequenceClassification"]
        config["id2label"] = dict(enumerate(labels))
        config["label2id"] = {label: number for number, label in enumerate(labels)}
    with new_folder(folder) as partial:
        weights = safetensors.numpy.save(to_tensors(params), metadata={"format": "pt"})
        (partial / "model.safetensors").write_bytes(weights)
        write_json(partial / "config.json", config)
        tokenizer.save(partial, model.config.max_positions)


class SavedModel:
    """A checkpoint's config, tokenizer and tensors, before they are fitted to a model."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        self._name = os.fspath(source)
        folder = Path(source).expanduser()
        local = folder.exists() or self._name.startswith((".", "~")) or folder.is_absolute()
        if not local:
            folder = _download(self._name, config_only=True)
        elif (folder / "model" / "config.json").exists():  # a run's folder
            folder /= "model"
        if not (folder / "config.json").exists():
            problem = "is not a model's folder: no config.json" if folder.exists() else "not found"
            raise InputError(f"{self._name} {problem}")

        options = read_json(folder / "config.json")
        self.config = self._bert_config(options)  # refuse before the large download
        if not local:
            folder = _download(self._name, config_only=False)
        self.tokenizer = Tokenizer.load(folder)
        if self.tokenizer.size > self.config.vocab_size:
            raise InputError(
                f"{self._name}: the tokenizer has {self.tokenizer.size} tokens, "
                f"but the model only {self.config.vocab_size}"
            )
        self._tensors = self._read_tensors(folder)
        self.has_masked_lm_head = "cls.predictions.transform.dense.weight" in self._tensors
        self.labels: tuple[str, ...] = ()
        if "BertForSequenceClassification" in (options.get("architectures") or ()):
            names = options.get("id2label", {})
            count = len(self._tensors.get("classifier.bias", ()))
            self.labels = tuple(str(names.get(str(i), f"LABEL_{i}")) for i in range(count))

    def params(self, model: Bert | Model, labels: Sequence[str] = (), seed: int = 0) -> Any:
        """Parameters for `model`. What the checkpoint lacks of a head is drawn from `seed`."""
        shapes = jax.eval_shape(model.init, jax.random.key(0), _ONE_TOKEN)["params"]
        shapes = {"bert": shapes} if isinstance(model, Bert) else shapes
        tensors, other_head = self._tensors_for(model, labels)
        try:
            found, missing, surplus = match_tensors(shapes, tensors)
        except ValueError as error:
            raise InputError(f"{self._name} does not fit its config.json: {error}") from None
        if lost := [name for name in missing if name.startswith(("bert.emb", "bert.enc"))]:
            raise InputError(f"{self._name} lacks {_listed(lost)}")
        if missing:
            log.warning("%s lacks %s; they start untrained", self._name, _listed(missing))
        if surplus := surplus + other_head:
            log.warning("%s has %s that this model does not use", self._name, _listed(surplus))

        random = np.random.default_rng(seed)
        for path, wanted in traverse_util.flatten_dict(shapes).items():
            if path not in found:
                found[path] = _untrained(path[-1], wanted.shape, random)
        params = traverse_util.unflatten_dict(found)
        return params["bert"] if isinstance(model, Bert) else params

    def _tensors_for(self, model: Bert | Model, labels: Sequence[str]) -> tuple[Tensors, list[str]]:
        """The tensors that `model` may use, and the names of a classifier for other labels."""
        tensors = dict(self._tensors)
        decoder = tensors.pop("cls.predictions.decoder.weight", None)
        if decoder is not None:
            tied = np.array_equal(decoder, tensors.setdefault(_WORDS, decoder))
            if not tied and isinstance(model, BertForMaskedLM):
                raise InputError(
                    f"{self._name}: a decoder not tied to the embeddings is unsupported"
                )
        head = {name: tensors.pop(name) for name in list(tensors) if name.startswith("classifier.")}
        if not labels or sorted(labels) != sorted(self.labels):
            return tensors, list(head)
        order = [self.labels.index(label) for label in labels]
        return tensors | {name: value[order] for name, value in head.items()}, []

    def _bert_config(self, options: dict[str, Any]) -> BertConfig:
        architectures = ", ".join(options.get("architectures") or ())
        kind = options.get("model_type") or architectures or "bert"
        if kind != "bert" and not kind.startswith(("BertFor", "BertModel")):
            raise InputError(f"{self._name} is a {kind} model; only BERT can be loaded")
        for key, value in _FIXED_OPTIONS.items():
            if options.get(key, value) != value:
                raise InputError(f"{self._name} has {key}={options[key]!r}; BERT has {value!r}")
        given = {
            ours: options[theirs] for ours, theirs in _CONFIG_KEYS.items() if theirs in options
        }
        return BertConfig(**given)

    def _read_tensors(self, folder: Path) -> Tensors:
        names, index = {"model.safetensors"}, folder / "model.safetensors.index.json"
        if index.exists() and not (folder / "model.safetensors").exists():
            names = set(read_json(index)["weight_map"].values())
        tensors: Tensors = {}
        for name in sorted(names):
            if not (folder / name).exists():
                raise InputError(
                    f"{self._name} has no {name}; pickled weights such as pytorch_model.bin are "
                    "never read, so convert them with transformers' save_pretrained"
                )
            try:
                tensors |= safetensors.numpy.load_file(folder / name)
            except safetensors.SafetensorError as error:
                raise InputError(f"{folder / name} is damaged: {error}") from None
        tensors = {current_name(name): value for name, value in tensors.items()}
        tensors.pop("bert.embeddings.position_ids", None)  # 0, 1, 2, ...: no weight
        return tensors


def _download(name: str, config_only: bool) -> Path:
    import huggingface_hub

    try:
        if config_only:
            return Path(huggingface_hub.hf_hub_download(name, "config.json")).parent
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=_DOWNLOADS))
    except Exception as error:  # the classes depend on the hub's version and its HTTP library
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(
            f"{name} is no folder, and Hugging Face did not give it: {cause}"
        ) from None


def _untrained(kind: str, shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    if kind == "kernel":
        return random.normal(0, 0.02, shape).astype(np.float32)
    return np.full(shape, kind == "scale", np.float32)


def _listed(names: list[str]) -> str:
    return f"{len(names)} tensor(s) ({', '.join(names[:8])}{', ...' if len(names) > 8 else ''})"
