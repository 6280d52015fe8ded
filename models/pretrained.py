"""Models in Hugging Face's format, in and out, without PyTorch and without pickle."""

import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.numpy

from fp16gemm import Policy
from fp16gemm.toolkit import PrecisionLike, resolve

from .data.tokenizer import Tokenizer
from .encoders import FAMILIES
from .encoders.modules import Classifier, MaskedLM, Model, SequenceClassifier
from .encoders.tensor_names import Params
from .errors import InputError, nearest_hint
from .inference import Predictor
from .saved_model import SavedModel
from .storage import new_folder, write_json
from .tasks import TASKS
from .tasks.task import Prediction, Scores

__all__ = ["Pretrained", "load_pretrained", "save_pretrained"]


class _Default(str):
    """A column's usual name, which gives way to the name in the model's own run."""


_TEXT, _LABEL = _Default("text"), _Default("label")


class Pretrained(NamedTuple):
    """A linen model, its parameters and its tokenizer."""

    model: Model
    params: Params
    tokenizer: Tokenizer
    labels: tuple[str, ...] = ()  # a classifier's class names, in the order of its logits

    def predict(
        self,
        texts: Iterable[str],
        pairs: Iterable[str] | None = None,
        *,
        max_length: int | None = None,
        prompt: str | None = None,
    ) -> list[Prediction]:
        """A prediction for each text, as `fp16gemm predict` writes it.

        Args:
            texts: the texts. An empty one gets `{"error": "the text is empty"}`.
            pairs: a second text for each, for a model that reads two.
            max_length: cut texts to this many tokens; by default, as in the model's training.
            prompt: what goes before each text: a prompt's name, or its text.

        Raises:
            FloatingPointError: if an output is not finite.
        """
        columns = [_texts("texts", texts), *([] if pairs is None else [_texts("pairs", pairs)])]
        if len(columns[0]) != len(columns[-1]):
            raise InputError(f"there are {len(columns[0])} texts but {len(columns[-1])} pairs")
        given = {} if prompt is None else {"prompt": prompt}
        predictor = Predictor(*self[:3], _label_names(self), max_length, given)
        if predictor.needs_pair and pairs is None:
            raise InputError(
                "the model was trained on pairs of texts; give the second ones as pairs"
            )
        return [
            prediction for _, prediction in predictor.predict(zip(*columns, strict=True), tuple)
        ]

    def evaluate(
        self,
        data: str | os.PathLike[str],
        *,
        text_column: str = _TEXT,
        pair_column: str | None = None,
        label_column: str | Sequence[str] = _LABEL,
        columns: Sequence[str] = (),
        ignore_labels: Sequence[str] = (),
        encoding: str | None = None,
        max_length: int | None = None,
        task: str | None = None,
        negative_columns: Sequence[str] = (),
        label_names: Sequence[str] = (),
        prompt: str | None = None,
        pair_prompt: str | None = None,
    ) -> Scores:
        """The scores that `fp16gemm evaluate` gives on the file `data`, whose flags these are.

        What is not given is as in the run that trained the model.
        """
        settings = {
            "data": os.fspath(data),
            "task": task,
            "text_column": text_column,
            "pair_column": pair_column,
            "negative_column": tuple(_not_one_text("negative_columns", negative_columns)),
            "label_column": label_column if isinstance(label_column, str) else tuple(label_column),
            "label_names": tuple(_not_one_text("label_names", label_names)),
            "columns": tuple(_not_one_text("columns", columns)),
            "ignore_label": tuple(map(str, _not_one_text("ignore_labels", ignore_labels))),
            "encoding": encoding,
            "prompt": prompt,
            "pair_prompt": pair_prompt,
        }
        given = {
            k: x for k, x in settings.items() if x not in (None, ()) and type(x) is not _Default
        }
        predictor = Predictor(*self[:3], _label_names(self), max_length, given, evaluating=True)
        return predictor.evaluate()


def load_pretrained(
    source: str | os.PathLike[str],
    precision: PrecisionLike = None,
    *,
    labels: Sequence[str] = (),
    task: str | None = None,
) -> Pretrained:
    """Load a model with the head that it was saved with, or with a new one.

    Missing and surplus tensors are logged as warnings.

    Args:
        source: a Hugging Face `name` or `name@revision`, a folder, or a run's folder.
        precision: a mode or a policy.
        labels: make it a classifier for these. The saved one is kept if it has the same labels.
        task: give it the head of this `--task`, such as "tag" or "regress".
    """
    labels = tuple(_not_one_text("labels", labels))
    if task is not None and task not in TASKS:
        raise InputError(f"unknown task {task!r}; {nearest_hint(task, TASKS)}")
    return from_saved(SavedModel(source), resolve(precision).policy, labels, task)


def from_saved(
    saved: SavedModel, policy: Policy, labels: tuple[str, ...] = (), task: str | None = None
) -> Pretrained:
    """`load_pretrained`, for a checkpoint that is already read."""
    head, problem_type = saved.head, saved.problem_type
    seed = 0 if labels or task else None  # a model that is used as it is must be whole
    if task:
        head, problem_type = TASKS[task].head, TASKS[task].problem_type
        labels = labels or TASKS[task].fixed_labels
    elif labels and saved.head_rows(SequenceClassifier, labels) is None:
        head, problem_type = SequenceClassifier, None
    if issubclass(head, Classifier):
        labels = labels or (saved.labels if head.suffix == saved.head.suffix else ())
        if not labels:
            raise InputError(f"{saved.name} has no head for the task {task!r}; give its labels")
    model = saved.family.model(head, saved.config_for(head), policy, len(labels), problem_type)
    return Pretrained(model, saved.fit(model, labels, seed).params(), saved.tokenizer, labels)


def save_pretrained(folder: str | os.PathLike[str], pretrained: Pretrained) -> None:
    """Write a new folder that `load_pretrained` and transformers' `from_pretrained` both read."""
    folder = Path(folder)
    if folder.exists() and any(folder.iterdir()):
        raise FileExistsError(f"{folder} is not empty; remove it or choose another folder")
    model, params, tokenizer, _ = pretrained
    tensors = FAMILIES[model.config.model_type].tensors.to_tensors(params, model)
    with new_folder(folder) as partial:
        weights = safetensors.numpy.save(tensors, metadata={"format": "pt"})
        (partial / "model.safetensors").write_bytes(weights)
        write_json(partial / "config.json", _config_fields(pretrained))
        tokenizer.save(partial, model.config.max_positions)
        for name, text in json.loads(model.config.sentence_files).items():
            (partial / name).parent.mkdir(exist_ok=True)
            (partial / name).write_text(text, "utf-8")


def _config_fields(pretrained: Pretrained) -> dict[str, Any]:
    """The content of `config.json`: what was loaded, with what has changed since."""
    model, family = pretrained.model, FAMILIES[pretrained.model.config.model_type]
    fields = {key: getattr(pretrained.tokenizer, name) for key, name in family.token_fields.items()}
    fields |= model.config.to_transformers()
    fields["architectures"] = [family.architecture + model.suffix]
    fields |= dict.fromkeys(fields.keys() & {"dtype", "torch_dtype"}, "float32")
    outdated = {"transformers_weights"}
    if isinstance(model, MaskedLM):
        outdated.add("tie_word_embeddings")
    if isinstance(model, Classifier):
        labels = _label_names(pretrained)
        outdated |= {"num_labels", "_num_labels"}
        fields["id2label"] = dict(enumerate(labels))
        fields["label2id"] = {label: number for number, label in enumerate(labels)}
        fields["problem_type"] = model.problem_type
        if model.problem_type is None:
            outdated.add("problem_type")
    return {key: value for key, value in fields.items() if key not in outdated}


def _label_names(pretrained: Pretrained) -> tuple[str, ...]:
    if pretrained.labels or not isinstance(pretrained.model, Classifier):
        return pretrained.labels
    return tuple(f"LABEL_{number}" for number in range(pretrained.model.num_labels))


def _not_one_text(name: str, values: Iterable[str]) -> Iterable[str]:
    if isinstance(values, str | bytes):
        raise TypeError(f"{name} must be a list; for one, write [{values[:30]!r}]")
    return values


def _texts(name: str, values: Iterable[str]) -> list[str]:
    """None and NaN, which is how pandas holds an empty cell, are empty texts."""
    texts = []
    for index, value in enumerate(_not_one_text(name, values)):
        missing = value is None or (isinstance(value, float) and value != value)
        if not (missing or isinstance(value, str)):
            raise TypeError(f"{name}[{index}] is a {type(value).__name__}, not a text")
        texts.append("" if missing else value)
    return texts
