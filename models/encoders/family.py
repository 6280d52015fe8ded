"""What there is to know about a family of models."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

from fp16gemm import Policy

from .config import EncoderConfig
from .modules import Classifier, Encoder, Model
from .tensor_names import TensorNames


@dataclasses.dataclass(frozen=True)
class Family:
    """One architecture, with its names in transformers.

    Attributes:
        architecture: how its classes there begin, such as "Bert".
        config: its config class, which names its `model_type`.
        encoder: its bare encoder.
        heads: its own form of each head that it does not take as it is.
        tensors: its encoder's names in a checkpoint.
        tokenizer_class: the tokenizer that it has unless its files name another.
        token_fields: the `config.json` fields that repeat a `Tokenizer`'s attribute.
    """

    architecture: str
    config: type[EncoderConfig]
    encoder: type[Encoder]
    heads: Sequence[type[Model]]
    tensors: TensorNames
    tokenizer_class: str
    token_fields: Mapping[str, str] = dataclasses.field(
        default_factory=lambda: {"pad_token_id": "pad_id"}
    )

    def model_class(self, head: type[Model]) -> type[Model]:
        """This family's form of `head`, which is `Encoder` for none."""
        own = (model for model in (self.encoder, *self.heads) if model.suffix == head.suffix)
        return next(own, None) or _on_encoder(head, self.encoder)  # type: ignore[arg-type]

    def model(
        self,
        head: type[Model],
        config: EncoderConfig,
        policy: Policy,
        num_labels: int = 0,
        problem_type: str | None = None,
    ) -> Model:
        """This family's model with `head`. The last two arguments are for classifiers."""
        model = self.model_class(head)
        if issubclass(model, Classifier):
            return model(config, policy, num_labels, problem_type)
        return model(config, policy)


@functools.cache
def _on_encoder(head: type[Model], encoder: type[Encoder]) -> type[Model]:
    return type(encoder.__name__ + head.suffix, (head,), {"encoder_class": encoder})
