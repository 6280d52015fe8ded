"""A model in Hugging Face's format, read without PyTorch and without pickle."""

import contextlib
import dataclasses
import json
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax import traverse_util

from . import hub, sentence_files
from .data.head_labels import HeadLabels
from .data.tokenizer import FILES as TOKENIZER_FILES
from .data.tokenizer import Tokenizer
from .encoders import FAMILIES, Family
from .encoders.config import EncoderConfig
from .encoders.modules import Classifier, Encoder, Head, MaskedLM, Model, SequenceClassifier
from .encoders.tensor_names import Params, Tensors, joined
from .errors import InputError
from .origin import Origin
from .storage import read_json, warn_if_stale
from .tasks import TASKS

log = logging.getLogger(__name__)

_PROBLEM_TYPES = ("single_label_classification", "multi_label_classification", "regression")
_DOWNLOADS = (
    "model*.safetensors",
    "model.safetensors.index.json",
    "adapter_config.json",
    *TOKENIZER_FILES,
    *sentence_files.FILES,
)
_WEIGHT_DTYPES = (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)
_ONE_TOKEN = {"token_ids": np.zeros((1, 1), np.int32)}


class Fitted(NamedTuple):
    """Parameters that are checked but not yet laid out, which a run does while it compiles."""

    shapes: Params
    params: Callable[[], Params]


class SavedModel:
    """A checkpoint's config, tokenizer and tensors, before they are fitted to a model.

    Attributes:
        head: the family's class for the head that its tensors hold, or its bare encoder.
        labels: that head's labels, in the order of its logits.
        origin: how it was trained, if that was here.
        problem_type: what a sequence classifier's logits mean, if its config says.
    """

    def __init__(self, source: str | os.PathLike[str]) -> None:
        """`source` is a folder, a run's folder, or a Hugging Face `name` or `name@revision`."""
        self.name = os.fspath(source)
        if not self.name:
            raise InputError("the model's name is empty")
        folder = Path(os.path.expanduser(source))  # `Path`'s own raises for an unknown ~user
        local = folder.exists() or self.name.startswith((".", "~")) or folder.is_absolute()
        if not local:
            folder = hub.download(self.name, ["config.json"])
        elif (folder / "model" / "config.json").exists():  # a run's folder
            folder /= "model"
        elif (folder / "metrics.jsonl").exists() and not (folder / "config.json").exists():
            raise InputError(
                f"{self.name} is a run with no model/ yet; "
                f"finish it with `fp16gemm train --resume --out {self.name}`"
            )
        hub.refuse_adapter(self.name, folder)
        if not (folder / "config.json").exists():
            problem = "is not a model's folder: no config.json" if folder.exists() else "not found"
            raise InputError(f"{self.name} {problem}")

        if local:
            warn_if_stale(folder)
        fields = read_json(folder / "config.json")
        self.family = self._family(fields)
        try:
            config = self.family.config.from_transformers(fields)
        except InputError as error:
            raise InputError(f"{self.name}: {error}") from None
        weights = fields.get("transformers_weights")
        if not local:  # only now, when nothing in the config is refused
            folder = hub.download(self.name, [*_DOWNLOADS, *filter(None, [weights])])
            hub.refuse_adapter(self.name, folder)
        self.config = dataclasses.replace(config, sentence_files=sentence_files.read_files(folder))
        self.origin = Origin.of(config)
        if local and not self.origin.task:
            self.origin = _origin_beside(folder)
        self._cached_at = None if local else folder
        self.tokenizer = Tokenizer.load(
            folder, self.family.tokenizer_class, fields.get("tokenizer_class")
        )
        if self.tokenizer.size > self.config.vocab_size:
            raise InputError(
                f"{self.name}: the tokenizer has {self.tokenizer.size} tokens, "
                f"but the model only {self.config.vocab_size}"
            )
        self._heads = {self.family.model_class(task.head) for task in TASKS.values()}
        self._masked_lm: Any = self.family.model_class(MaskedLM)
        self._tensors = self._read_tensors(folder, weights)
        self._tied = fields.get("tie_word_embeddings", True)
        self.head = self._head(fields)
        self.labels = self._labels(fields)
        has_type = issubclass(self.head, SequenceClassifier)
        self.problem_type = fields.get("problem_type") if has_type else None
        if self.problem_type not in (None, *_PROBLEM_TYPES):
            raise InputError(
                f"{self.name}: config.json has problem_type={self.problem_type!r}; "
                f"it must be one of {', '.join(_PROBLEM_TYPES)}"
            )

    def config_for(self, head: type[Model]) -> EncoderConfig:
        """The config of a model with `head`, with as much of this one's past as still holds."""
        embeds = [issubclass(x, Encoder | MaskedLM) for x in (head, self.head)]
        may_pool = embeds[0] and issubclass(self.head, Encoder)
        if may_pool and self._cached_at and not hub.knows_steps(self.name, self._cached_at):
            raise InputError(
                f"{self.name} may have sentence-transformers files that say how it pools, but they "
                "are not cached and Hugging Face cannot be reached; run this once while online"
            )
        origin = self.origin if head.suffix == self.head.suffix or all(embeds) else Origin()
        return origin.stored_in(sentence_files.suited(self.config, head))

    def head_rows(self, head: type[Model], labels: Sequence[str]) -> list[int] | None:
        """Each label's row in the saved classifier, or None if that is for other labels."""
        if head.suffix != self.head.suffix or len(labels) != len(self.labels):
            return None
        # One output may have any name, and a head's own names may repeat.
        if len(labels) == 1 or tuple(labels) == self.labels:
            return list(range(len(labels)))
        rows = [row for row in map(HeadLabels(self.labels).find, labels) if row is not None]
        return rows if len(set(rows)) == len(labels) else None

    def fit(self, model: Model, labels: Sequence[str] = (), seed: int | None = 0) -> Fitted:
        """Parameters for `model`. What it lacks of a head is drawn from `seed`, or else refused."""
        shapes = jax.eval_shape(lambda: model.init(jax.random.key(0), _ONE_TOKEN))["params"]
        names = self.family.tensors
        tensors, other_classifier = self._tensors_for(type(model), labels)
        try:
            found, missing, surplus = names.match(shapes, model, tensors)
        except ValueError as error:
            raise InputError(f"{self.name} does not fit its config.json: {error}") from None
        in_encoder = [path for path in missing if path[0] not in model.tensors]
        if lost := [name for path in in_encoder for name in missing[path]]:
            raise InputError(f"{self.name} lacks {_listed(lost)}")
        untrained = [name for absent in missing.values() for name in absent]
        if seed is None and any(path[-1] == "kernel" for path in missing):
            raise InputError(
                f"{self.name} lacks {_listed(untrained)} of its head, so its outputs would be "
                "random; fine-tune it with `fp16gemm train`"
            )
        if replaced := set(untrained) & set(other_classifier):
            log.warning(
                "%s has a head for other labels or another task; a new one starts untrained",
                self.name,
            )
        if untrained := [name for name in untrained if name not in replaced]:
            log.warning("%s lacks %s; they start untrained", self.name, _listed(untrained))
        if surplus := surplus + [name for name in other_classifier if name not in replaced]:
            log.warning("%s has %s that this model does not use", self.name, _listed(surplus))

        random = np.random.default_rng(seed)
        for path, wanted in traverse_util.flatten_dict(shapes).items():
            if path in missing and path[-1] == "kernel":
                drawn = random.normal(0, self.config.initializer_range, wanted.shape)
                found[path] = [drawn]
            elif path in missing:
                found[path] = [np.full(wanted.shape, path[-1] == "scale")]
        return Fitted(shapes, lambda: traverse_util.unflatten_dict(joined(found)))

    def _tensors_for(self, head: type[Model], labels: Sequence[str]) -> tuple[Tensors, list[str]]:
        """The tensors that a model may use, and the names of a classifier for other labels."""
        names, tensors = self.family.tensors, dict(self._tensors)
        decoder = tensors.pop(f"{self._masked_lm.decoder}.weight", None)
        tied = self._tied
        if decoder is not None:
            tied = np.array_equal(decoder, tensors.setdefault(names.words, decoder))
        if head is self.head is self._masked_lm and not tied:
            raise InputError(
                f"{self.name}: a decoder that is not tied to the embeddings "
                "(tie_word_embeddings) is unsupported"
            )
        # A checkpoint of an architecture that we lack, such as multiple choice, has one too.
        last_layers = {kind.tensors.get("classifier") for kind in self._heads}
        classifier = {
            name: tensors.pop(name)
            for name in list(tensors)
            if name.rpartition(".")[0] in last_layers
        }
        if not labels or (rows := self.head_rows(head, labels)) is None:
            return tensors, list(classifier)
        return tensors | {name: value[rows] for name, value in classifier.items()}, []

    def _family(self, fields: dict[str, Any]) -> Family:
        architectures = _architectures(fields)
        kind = fields.get("model_type")
        if not kind:  # the oldest files
            starts = {
                name: (f"{family.architecture}For", f"{family.architecture}Model")
                for name, family in FAMILIES.items()
            }
            named = ", ".join(architectures) or "BertModel"
            kind = next((name for name in starts if named.startswith(starts[name])), named)
        if str(kind) not in FAMILIES:
            raise InputError(
                f"{self.name} is a {kind} model; the families that load are {', '.join(FAMILIES)}"
            )
        return FAMILIES[kind]

    def _head(self, fields: dict[str, Any]) -> type[Model]:
        named = _architectures(fields)
        held = [
            head
            for head in self._heads
            if issubclass(head, Head) and f"{head.tensors[head.marker]}.weight" in self._tensors
        ]
        for head in held:
            if any(name.endswith(head.suffix) for name in named):
                return head
        # Pretraining goes by many names. ModernBERT's other heads have the masked LM's layer too.
        is_other = any(x.endswith(("ForQuestionAnswering", "ForMultipleChoice")) for x in named)
        return self._masked_lm if self._masked_lm in held and not is_other else self.family.encoder

    def _labels(self, fields: dict[str, Any]) -> tuple[str, ...]:
        if not issubclass(self.head, Classifier):
            return ()
        count = len(self._tensors[f"{self.head.tensors['classifier']}.weight"])
        numbers = [str(number) for number in range(count)]
        names = fields.get("id2label") or {number: f"LABEL_{number}" for number in numbers}
        if not isinstance(names, dict) or set(names) != set(numbers):
            raise InputError(
                f"{self.name}: id2label in config.json must name the classifier's {count} "
                f'output(s), from "0" on; it is {json.dumps(names)[:80]}'
            )
        return tuple(str(names[number]) for number in numbers)

    def _read_tensors(self, folder: Path, named_file: str | None) -> Tensors:
        files, index = {named_file or "model.safetensors"}, folder / "model.safetensors.index.json"
        if index.exists() and not named_file and not (folder / "model.safetensors").exists():
            files = set(read_json(index).get("weight_map", {}).values())
        tensors: Tensors = {}
        for file in sorted(files):
            if not (folder / file).exists():
                raise InputError(
                    f"{self.name} has no {file}; pickled weights such as pytorch_model.bin are "
                    "never read, so convert them with transformers' save_pretrained"
                )
            try:
                tensors |= safetensors.numpy.load_file(folder / file)
            except safetensors.SafetensorError as error:
                raise InputError(f"{folder / file} is damaged: {error}") from None
            except (AttributeError, TypeError) as error:  # a dtype that NumPy lacks, such as fp8
                raise InputError(f"{folder / file} holds quantized weights: {error}") from None
        # Older checkpoints hold constants such as 0, 1, 2, ..., which are no weights.
        constants = ("embeddings.position_ids", "embeddings.token_type_ids")
        tensors = {
            self.family.tensors.current(self.config.usual_name(name)): value
            for name, value in tensors.items()
            if not name.endswith(constants)
        }
        if (alias := f"{self._masked_lm.decoder}.bias") in tensors:  # one tensor under two names
            tensors[self._masked_lm.tensors["decoder_bias"]] = tensors.pop(alias)
        for name, value in tensors.items():
            if name.endswith(".weight") and value.dtype not in _WEIGHT_DTYPES:
                raise InputError(
                    f"{self.name}: {name} is {value.dtype}; quantized weights are unsupported"
                )
        return tensors


def _architectures(fields: dict[str, Any]) -> list[str]:
    return list(map(str, fields.get("architectures") or ()))


def _origin_beside(model: Path) -> Origin:
    """An export of version 0.1.0 does not say how it was made, but its run's folder does."""
    run = model.absolute().parent
    if model.absolute().name == "model" and (run / "summary.json").exists():
        with contextlib.suppress(OSError, InputError, KeyError, TypeError):
            summary = read_json(run / "summary.json")
            settings = read_json(run / "settings.json")["run_settings"] | {"task": summary["task"]}
            step = summary.get("best_step", summary["steps"])
            return dataclasses.replace(Origin.of_run(settings), step=step)
    return Origin()


def _listed(names: list[str]) -> str:
    return f"{len(names)} tensor(s) ({', '.join(names[:8])}{', ...' if len(names) > 8 else ''})"
