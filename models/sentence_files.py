"""The files in which sentence-transformers says how texts become vectors: read, and written."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp

from fp16gemm.functional import widen

from .encoders import inputs
from .encoders.config import EncoderConfig
from .encoders.modules import Encoder, MaskedLM, Model
from .errors import InputError, nearest_hint

STEPS_FILE = "modules.json"
_GENERAL_FILE = "config_sentence_transformers.json"
# The first of these that holds anything says how texts are prepared.
_TEXT_FILES = tuple(
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
FILES = (STEPS_FILE, _GENERAL_FILE, *_TEXT_FILES, "*Pooling/config.json", "*Normalize/config.json")

# The modes, in the order in which several are joined, and their keys in older files.
_MODES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
}
# Fields that we do not read, with the values that change nothing. An empty value never does.
_HARMLESS: dict[str, tuple[object, ...]] = {
    "transformer_task": ("feature-extraction", "sequence-classification"),
    "module_input_name": ("sentence_embedding",),
    "module_output_name": ("token_embeddings", "sentence_embedding", "scores"),
    "modality_config": tuple(
        {"text": {"method": "forward", "method_output_name": output}}
        for output in ("last_hidden_state", "logits")
    ),
    "unpad_inputs": (True,),
    "backend": ("torch",),
}
_DOCUMENT_PROMPTS = ("document", "passage", "corpus")


def read_files(folder: Path) -> str:
    """The texts of a model's files by name, as JSON, for `EncoderConfig.sentence_files`."""
    paths = sorted(path for pattern in FILES for path in folder.glob(pattern))
    return json.dumps(
        {path.relative_to(folder).as_posix(): path.read_text("utf-8", "replace") for path in paths}
    )


def suited(config: EncoderConfig, head: type[Model]) -> EncoderConfig:
    """`config` without the files of another kind of model: a classifier does not pool."""
    if ("Pooling" in config.sentence_files) == issubclass(head, Encoder | MaskedLM):
        return config
    return dataclasses.replace(config, sentence_files="{}")


@dataclasses.dataclass(frozen=True)
class Embedding:
    """How texts are prepared and hidden states pooled. By default, by the mean of the tokens.

    Attributes:
        modes: the kinds of pooling, whose results are joined. A cross-encoder has none.
        dimensions: how many of a vector's first numbers are kept, if not all.
        prompts: each prompt's name and text.
        default_prompt: the text to put before each input, unless the user names another.
        pools_prompt: whether a prompt's tokens count in the pooling.
    """

    modes: tuple[str, ...] = ("mean",)
    normalize: bool = False
    dimensions: int | None = None
    max_length: int | None = None
    lowercase: bool = False
    prompts: tuple[tuple[str, str], ...] = ()
    default_prompt: str = ""
    pools_prompt: bool = True

    @classmethod
    def of(cls, config: EncoderConfig) -> Self:
        """From a model's files. What we cannot follow is refused."""
        try:
            files = _parsed(config)
            return cls._from_json(files) if STEPS_FILE in files else cls()
        except (json.JSONDecodeError, KeyError, TypeError, AttributeError) as error:
            message = f"the model's sentence-transformers files are incomplete: {error!r}"
            raise InputError(message) from None

    @classmethod
    def _from_json(cls, files: dict[str, Any]) -> Self:
        steps = [(step["type"].rpartition(".")[2], step["path"]) for step in files[STEPS_FILE]]
        paths, order = dict(steps), [kind for kind, _ in steps if kind != "Transformer"]
        if others := paths.keys() - {"Transformer", "Pooling", "Normalize"}:
            raise InputError(f"the model's modules.json has a {min(others)} step, which we lack")
        if order != ["Pooling", "Normalize"][: len(order)]:
            raise InputError(f"the model's modules.json has {order}; we pool once, then normalize")
        pooling = files[f"{paths['Pooling']}/config.json"] if order else {}
        general, text = files.get(_GENERAL_FILE, {}), dict(files.get(_text_file(files), {}))
        prompts = {name: x or "" for name, x in (general.get("prompts") or {}).items()}
        default = general.get("default_prompt_name")
        embedding = cls(
            modes=_pooling_modes(pooling) if order else (),
            normalize="Normalize" in paths,
            dimensions=_size(general.get("truncate_dim"), "truncate_dim"),
            max_length=_size(text.pop("max_seq_length", None), "max_seq_length"),
            lowercase=bool(order and text.pop("do_lower_case", False)),
            prompts=tuple(prompts.items()),
            default_prompt=prompts[default] if default else "",
            pools_prompt=bool(pooling.get("include_prompt", True)),
        )
        normalizing = files.get(f"{paths.get('Normalize')}/config.json", {})
        for key, value in (*text.items(), *normalizing.items()):
            if value and value not in _HARMLESS.get(key, ()):
                raise InputError(
                    f"the model's sentence-transformers files set {key} to {value!r}, "
                    "which we cannot follow"
                )
        return embedding

    def prompt(self, chosen: str | None, role: str | None = None) -> str:
        """The text to put before each input.

        Args:
            chosen: a prompt's name or its text, or None for the model's own.
            role: "query" or "document", to prefer the model's prompt for those to its default.
        """
        prompts = dict(self.prompts)
        if chosen is None:
            by_role = {
                "query": prompts.get("query", ""),
                "document": next(filter(None, map(prompts.get, _DOCUMENT_PROMPTS)), ""),
            }
            text = by_role[role] if role and any(by_role.values()) else self.default_prompt
        elif re.fullmatch(r"[\w.-]+", chosen, re.ASCII) and chosen not in (
            *prompts,
            *prompts.values(),
        ):
            hint = nearest_hint(chosen, prompts) if prompts else "it names none"
            raise InputError(
                f"the model has no prompt named {chosen!r} ({hint}); "
                f"for a text of your own, write it out, as in '{chosen}: '"
            )
        else:
            text = prompts.get(chosen, chosen)
        if text and not self.pools_prompt:
            raise InputError("the model pools without its prompt (include_prompt), which we cannot")
        return text

    def __call__(self, hidden: jax.Array, batch: inputs.Batch) -> jax.Array:
        """(rows, length, width) to (rows, slots, width for each mode), in at least fp32."""
        hidden, belongs = widen(hidden), inputs.example_tokens(batch)[..., None]
        mean = inputs.mean_per_example(hidden, batch)
        pooled = {  # Under jit, only those that are used are computed.
            "cls": jnp.take_along_axis(hidden, inputs.example_starts(batch)[..., None], axis=1),
            "max": jnp.where(belongs, hidden[:, None], -jnp.inf).max(axis=2),
            "mean": mean,
            "mean_sqrt_len_tokens": mean * jnp.sqrt(belongs.sum(axis=2).astype(mean.dtype)),
        }
        vectors = jnp.concatenate([pooled[mode] for mode in self.modes], axis=-1)
        return (unit_length(vectors) if self.normalize else vectors)[..., : self.dimensions]


def unit_length(vectors: jax.Array) -> jax.Array:
    """Along the last axis. A vector of zeros stays so, with a finite gradient."""
    return vectors / jnp.sqrt(jnp.maximum(jnp.square(vectors).sum(axis=-1, keepdims=True), 1e-24))


def as_trained(
    config: EncoderConfig, max_length: int, query_prompt: str, document_prompt: str
) -> EncoderConfig:
    """`config` with the files of an embedder that is trained at this length, with these prompts."""
    own, files = Embedding.of(config), _parsed(config)
    if STEPS_FILE not in files:  # in the oldest spelling, which every version reads
        steps = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
        pooling = {key: mode == "mean" for mode, key in _MODES.items()}
        files = {
            STEPS_FILE: _steps(steps),
            "1_Pooling/config.json": {"word_embedding_dimension": config.hidden_size, **pooling},
        }
    files.setdefault(_text_file(files), {})["max_seq_length"] = max_length
    general = files.setdefault(_GENERAL_FILE, {})
    general["similarity_fn_name"] = "cosine"
    if (query_prompt, document_prompt) != (own.prompt(None, "query"), own.prompt(None, "document")):
        # Its other names for the documents' prompt would stand in for an empty one.
        prompts = {k: document_prompt if k in _DOCUMENT_PROMPTS else x for k, x in own.prompts}
        general["prompts"] = prompts | {"query": query_prompt, "document": document_prompt}
        general["default_prompt_name"] = "query" if query_prompt else None
    return _with_files(config, files)


def with_prompt(config: EncoderConfig, prompt: str) -> EncoderConfig:
    """`config` with the files of a cross-encoder that puts `prompt` before its first text."""
    own, files = Embedding.of(config), _parsed(config)
    if prompt == own.default_prompt:
        return config
    if STEPS_FILE not in files:
        files = {
            STEPS_FILE: _steps({"Transformer": ""}),
            _TEXT_FILES[0]: {"transformer_task": "sequence-classification"},
            _GENERAL_FILE: {"model_type": "CrossEncoder"},
        }
    general = files.setdefault(_GENERAL_FILE, {})
    general["prompts"] = dict(own.prompts) | {"query": prompt}
    general["default_prompt_name"] = "query" if prompt else None
    return _with_files(config, files)


def _steps(paths: dict[str, str]) -> list[dict[str, Any]]:
    return [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (kind, path) in enumerate(paths.items())
    ]


def _with_files(config: EncoderConfig, files: dict[str, Any]) -> EncoderConfig:
    texts = {name: json.dumps(content, indent=2) for name, content in files.items()}
    return dataclasses.replace(config, sentence_files=json.dumps(texts))


def _parsed(config: EncoderConfig) -> dict[str, Any]:
    return {name: json.loads(text) for name, text in json.loads(config.sentence_files).items()}


def _text_file(files: dict[str, Any]) -> str:
    return next(filter(files.get, _TEXT_FILES), _TEXT_FILES[0])


def _pooling_modes(pooling: dict[str, Any]) -> tuple[str, ...]:
    names = {key: mode for mode, key in _MODES.items()}
    keys = [*names, *(key for key in pooling if key.startswith("pooling_mode_"))]
    modes = pooling.get("pooling_mode") or [
        names.get(key, key) for key in dict.fromkeys(keys) if pooling.get(key)
    ]
    modes = [modes] if isinstance(modes, str) else modes
    if not modes or set(modes) - set(_MODES):
        raise InputError(f"the model pools by {modes}; supported are {', '.join(_MODES)}")
    return tuple(modes)


def _size(value: Any, name: str) -> int | None:
    if value is not None and (type(value) is not int or value < 1):
        raise InputError(f"the model's {name} is {value!r}; it must be a whole number from 1")
    return value
