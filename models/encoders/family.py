"""What there is to know about a family of models."""

import dataclasses
from collections.abc import Mapping, Sequence

from fp16gemm import Policy

from .config import EncoderConfig
from .modules import Classifier, Head, Model
from .tensor_names import TensorNames


@dataclasses.dataclass(frozen=True)
class Family:
    """One architecture, with its names in transformers.

    Attributes:
        architecture: how its classes there begin, such as "Bert".
        config: its config class, which names its `model_type`.
        models: its bare encoder, and a model for each head.
        tensors: its parameters' names in a checkpoint.
        tokenizer_class: the tokenizer that it has unless its files name another.
        token_fields: the `config.json` fields that repeat a `Tokenizer`'s attribute.
    """

    architecture: str
    config: type[EncoderConfig]
    models: Sequence[type[Model]]
    tensors: TensorNames
    tokenizer_class: str
    token_fields: Mapping[str, str] = dataclasses.field(
        default_factory=lambda: {"pad_token_id": "pad_id"}
    )

    def model(
        self,
        head: Head,
        config: EncoderConfig,
        policy: Policy,
        num_labels: int = 0,
        problem_type: str | None = None,
    ) -> Model:
        """This family's model with `head`. The last two arguments are for classifiers."""
        (model,) = (model for model in self.models if model.head is head)
        if issubclass(model, Classifier):
            return model(config, policy, num_labels, problem_type)
        return model(config, policy)
