"""One vector for each text, from a bare encoder, as sentence-transformers makes it."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp

from fp16gemm.functional import widen

from ..encoders import inputs
from ..errors import InputError
from .runner import Pending, Runner
from .task import Prediction

# The modes, in the order in which several are joined, and their keys in older files.
_MODES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
}


@dataclasses.dataclass(frozen=True)
class Embedding:
    """How texts are prepared and hidden states pooled. By default, by the mean of the tokens."""

    modes: tuple[str, ...] = ("mean",)
    normalize: bool = False
    max_length: int | None = None
    lowercase: bool = False
    prompt: str = ""

    @classmethod
    def from_files(cls, sentence_files: str) -> Self:
        """From an `EncoderConfig.sentence_files`. What we cannot follow is refused."""
        try:
            files = {name: json.loads(text) for name, text in json.loads(sentence_files).items()}
            return cls._from_json(files) if "modules.json" in files else cls()
        except (json.JSONDecodeError, KeyError, TypeError, AttributeError) as error:
            message = f"the model's sentence-transformers files are incomplete: {error!r}"
            raise InputError(message) from None

    @classmethod
    def _from_json(cls, files: dict[str, Any]) -> Self:
        paths = {step["type"].rpartition(".")[2]: step["path"] for step in files["modules.json"]}
        if others := paths.keys() - {"Transformer", "Pooling", "Normalize"}:
            raise InputError(f"the model's modules.json has a {min(others)} step, which we lack")
        pooling = files[f"{paths['Pooling']}/config.json"]
        names = {key: mode for mode, key in _MODES.items()}
        keys = [*names, *(key for key in pooling if key.startswith("pooling_mode_"))]
        modes = pooling.get("pooling_mode") or [
            names.get(key, key) for key in dict.fromkeys(keys) if pooling.get(key)
        ]
        modes = [modes] if isinstance(modes, str) else modes
        if not modes or set(modes) - set(_MODES):
            raise InputError(f"the model pools by {modes}; supported are {', '.join(_MODES)}")

        text = files.get("sentence_bert_config.json", {})
        general = files.get("config_sentence_transformers.json", {})
        prompt = general["prompts"][name] if (name := general.get("default_prompt_name")) else ""
        if prompt and not pooling.get("include_prompt", True):
            raise InputError("the model pools without its prompt (include_prompt), which we cannot")
        limit, lowercase = text.get("max_seq_length"), text.get("do_lower_case", False)
        return cls(tuple(modes), "Normalize" in paths, limit, lowercase, prompt)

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
        if self.normalize:
            vectors /= jnp.maximum(jnp.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
        return vectors

    def prediction_keys(self, names: Sequence[str]) -> Sequence[str]:
        return ("embedding",)

    def predict(
        self, runner: Runner, rows: Sequence[Sequence[str]], names: Sequence[str]
    ) -> Pending[list[Prediction]]:
        """As `LabelledTask.predict`."""
        rows = [(self.prompt + first, *rest) for first, *rest in rows]
        vectors = runner.start_texts(
            [[text.lower() for text in row] for row in rows] if self.lowercase else rows
        )
        # fp32 has no more digits than these, and JSON would write twice as many.
        return lambda: [{"embedding": row} for row in vectors().astype(float).round(8).tolist()]
