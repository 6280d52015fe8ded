"""The shape and options that every encoder has, and how they are named in a `config.json`."""

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from fp16gemm.functional import Activation

from ..errors import InputError

# transformers' names for the activations that the layers have.
_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}
# Fields of any family's config that make it another model, unless they are empty or false.
_UNSUPPORTED = {
    "quantization_config": "quantized weights are unsupported; use the model that they came from",
    "auto_map": "the model is code of its own, which is never run",
    "pruned_heads": "layers with fewer heads are unsupported",
    "is_decoder": "only encoders are supported",
    "is_causal": "only encoders are supported",
    "is_encoder_decoder": "only encoders are supported",
    "add_cross_attention": "only encoders are supported",
    "per_layer_config": "layers that differ from each other are unsupported",
}


@dataclasses.dataclass(frozen=True)
class EncoderConfig:
    """What a family's config extends. The defaults are BERT-base's.

    Attributes:
        max_positions: the most tokens in a sequence.
        type_vocab_size: how many token types have an embedding; 0 for a model without them.
        remat: recompute each layer in the backward pass, to save memory.
        activation: the MLP's, by transformers' name.
        classifier_dropout: the rate before a classifier; None for `hidden_dropout`.
        initializer_range: the standard deviation of new weights.
        other_fields: the rest of the `config.json` that was loaded, as JSON, for a save to keep.
        sentence_files: its sentence-transformers files by name, as JSON, likewise.
    """

    vocab_size: int = 30522
    hidden_size: int = 768
    num_layers: int = 12
    num_heads: int = 12
    intermediate_size: int = 3072
    max_positions: int = 512
    type_vocab_size: int = 2
    hidden_dropout: float = 0.1
    attention_dropout: float = 0.1
    layer_norm_eps: float = 1e-12
    remat: bool = False
    activation: str = "gelu"
    classifier_dropout: float | None = None
    initializer_range: float = 0.02
    other_fields: str = dataclasses.field(default="{}", compare=False, repr=False)
    sentence_files: str = dataclasses.field(default="{}", compare=False, repr=False)

    model_type: ClassVar[str]  # transformers' name of the family
    names: ClassVar[Mapping[str, str]]  # each field's name in config.json
    fixed: ClassVar[Mapping[str, object]] = {}  # fields there that may have only this value
    aliases: ClassVar[Mapping[str, str]] = {}  # other names there, which beat the usual ones
    # Dropout rates that transformers applies in another place than the layers do, and how.
    misplaced_rates: ClassVar[Mapping[str, str]] = {}
    learned_pad_id: ClassVar[int] = 0  # where a vocabulary that is learned here has its padding

    @classmethod
    def from_scratch(cls, **shape: Any) -> Self:
        """The config of a model to pretrain, with a vocabulary that is learned here."""
        return cls(**shape)

    @classmethod
    def from_transformers(cls, fields: Mapping[str, Any]) -> Self:
        """Read a `config.json`. A field that changes results and is not honoured is refused."""
        for key, reason in _UNSUPPORTED.items():
            if fields.get(key):
                raise InputError(f"config.json has {key}: {reason}")
        for key, value in cls.fixed.items():
            if fields.get(key, value) != value:
                raise InputError(f"config.json has {key}={fields[key]!r}; only {value!r} works")
        fields = {**fields}
        fields |= {usual: fields.pop(x) for x, usual in cls.aliases.items() if x in fields}
        given = {ours: fields[theirs] for ours, theirs in cls.names.items() if theirs in fields}
        for ours, value in given.items():
            _check_field(cls.names[ours], value, default=getattr(cls, ours))
        others = {key: value for key, value in fields.items() if key not in cls.names.values()}
        config = cls(**given, other_fields=json.dumps(others))
        if config.hidden_size % config.num_heads:
            raise InputError(
                f"config.json has a width of {config.hidden_size}, "
                f"which is no multiple of its {config.num_heads} heads"
            )
        return config

    def to_transformers(self) -> dict[str, Any]:
        """The fields of a `config.json`, with those that were loaded and not used."""
        own = {theirs: getattr(self, ours) for ours, theirs in self.names.items()}
        return json.loads(self.other_fields) | {"model_type": self.model_type, **self.fixed, **own}

    def usual_name(self, tensor: str) -> str:
        """A checkpoint's tensor under the name that it has in most of the family's."""
        return tensor

    @property
    def word_size(self) -> int:
        """The width of the embedding tables."""
        return self.hidden_size

    @property
    def classifier_dropout_rate(self) -> float:
        return self.hidden_dropout if self.classifier_dropout is None else self.classifier_dropout

    def count_parameters(self) -> int:
        """Without a head's last layer. Tracing the model would be too slow for an absurd one."""
        width, inner = self.hidden_size, self.intermediate_size
        rows = self.vocab_size + self.max_positions + self.type_vocab_size + 2
        embeddings = rows * self.word_size
        layer = 4 * width * width + 2 * width * inner + 9 * width + inner
        return embeddings + self.num_layers * layer + width * width + width


def activation_name(name: str) -> Activation:
    """The layers' name for what transformers calls `name`."""
    return _ACTIVATIONS[name]


def _check_field(key: str, value: object, default: object) -> None:
    """A field's default tells what kind of value it takes."""
    if key in ("conv_act", "pooler_hidden_act") and value == "tanh":  # which no MLP has
        return
    if key.endswith(("activation", "_act")):
        valid, wanted = value in tuple(_ACTIVATIONS), f"one of {', '.join(_ACTIVATIONS)}"
    elif isinstance(default, bool | str):
        valid, wanted = type(value) is type(default), f"like {json.dumps(default)}"
    elif isinstance(default, int):
        lowest = min(default, 0 if key.endswith("_id") else 1)
        valid, wanted = type(value) is int and value >= lowest, f"a whole number from {lowest}"
    else:
        highest = 1 if "dropout" in key else math.inf
        valid = 0 <= value < highest if isinstance(value, int | float) else value is default
        wanted = f"a number from 0 to below {highest}"
    if not valid:
        raise InputError(f"config.json has {key}={value!r}; it must be {wanted}")
