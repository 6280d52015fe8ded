"""How a model was trained. It travels in `config.json`, so later commands do as its run did."""

import dataclasses
import itertools
import json
import logging
import shlex
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Self

from .data.table import TABLE_TYPES, Table
from .data.textfile import TextFile, file_type
from .encoders.config import EncoderConfig
from .errors import InputError
from .progress import package_log
from .tasks import TASKS
from .tasks.task import ANY_COLUMN, NO_COLUMN, DataOptions

log = logging.getLogger(__name__)

FIELD = "fp16gemm"  # of config.json
COLUMNS = ("text_column", "pair_column", "negative_column", "label_column")
FILE_FORMAT = ("columns", "quoting", "encoding")
SETTINGS = (*COLUMNS, *FILE_FORMAT, "ignore_label", "label_names", "prompt", "pair_prompt")
_USUAL = {"text_column": "text", "label_column": ["label"]}


@dataclasses.dataclass(frozen=True)
class Origin:
    """A model from elsewhere has the defaults.

    Attributes:
        task: the name of the task that it was trained for.
        step: the step of its run that its weights are from.
        seq_len: the run's.
        max_length: the most tokens that it has learned to read.
        classes: what a classifier with one output tells apart.
        file_type: the extension of the run's file.
        settings: those of the run's `SETTINGS` that were not the defaults.
    """

    task: str | None = None
    step: int | None = None
    seq_len: int | None = None
    max_length: int | None = None
    classes: tuple[str, ...] = ()
    file_type: str = ""
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def of_run(cls, settings: Mapping[str, Any]) -> Self:
        """From a run's settings, as its `settings.json` has them."""
        # A pretrained masked LM still knows the positions that this run did not reach.
        reads_further = settings["task"] == "mlm" and settings.get("init_from")
        kept = {key: settings[key] for key in SETTINGS if settings.get(key) not in (None, [], "")}
        usual = {**_USUAL, **TASKS[settings["task"]].usual_columns}
        return cls(
            task=settings["task"],
            seq_len=settings["seq_len"],
            max_length=None if reads_further else settings["seq_len"],
            file_type=file_type(Path(settings.get("data") or next(iter(settings["text"]), ""))),
            settings={k: x for k, x in kept.items() if usual.get(k) not in (x, [x])},
        )

    @classmethod
    def of(cls, config: EncoderConfig) -> Self:
        stored = json.loads(config.other_fields).get(FIELD, {})
        kinds = {"task": str, "file_type": str, "classes": list, "settings": dict}
        names = {field.name for field in dataclasses.fields(cls)}
        if not isinstance(stored, dict) or not all(
            key in names and isinstance(value, kinds.get(key, int)) for key, value in stored.items()
        ):
            raise InputError(
                f"the field {FIELD!r} of the model's config.json is not as this version writes "
                "it; upgrade fp16gemm, or remove the field"
            )
        return cls(**stored)

    def stored_in(self, config: EncoderConfig) -> EncoderConfig:
        fields = json.loads(config.other_fields)
        fields[FIELD] = {key: x for key, x in dataclasses.asdict(self).items() if x}
        if not fields[FIELD]:
            del fields[FIELD]
        return dataclasses.replace(config, other_fields=json.dumps(fields))

    def settings_for(
        self,
        given: Mapping[str, Any],
        keys: Collection[str],
        usual: Mapping[str, Any],
        needs_pair: bool = True,
    ) -> dict[str, Any]:
        """The run's settings that apply to another file, and that the user has not replaced.

        A file may have the usual names where the run's had others, or a header where that had none.

        Args:
            given: the user's settings, with the file under "data".
            keys: the settings to consider.
            usual: the task's `usual_columns`.
            needs_pair: whether a file without the run's second text is an error.
        """
        path = Path(given["data"])
        own = {key: x for key, x in self.settings.items() if key in keys and key not in given}
        is_like_the_runs = _kind(file_type(path)) == _kind(self.file_type)
        if not is_like_the_runs:
            own = _without(own, FILE_FORMAT)
        optional = ["columns", "negative_column", "label_column", "text_column"]
        needs_pair &= "pair_column" not in usual
        optional = [key for key in optional + ["pair_column"] * (not needs_pair) if key in own]
        level = package_log.level
        package_log.setLevel(logging.ERROR)  # the readers' remarks on a wrong guess would mislead
        try:
            if "encoding" in own and path.is_file() and TextFile(path).encoding.startswith("utf"):
                del own["encoding"]
            choices = (
                _without(own, left_out)
                for count in range(len(optional) + 1)
                for left_out in itertools.combinations(optional, count)
            )
            fitting = (
                x for x in choices if not optional or _has_columns({**usual, **x, **given}, keys)
            )
            found = next(fitting, None)
        finally:
            package_log.setLevel(level)
        if found is None:  # a bad table, whose reader will say why, or a file with no named columns
            has_names = is_like_the_runs or file_type(path) in TABLE_TYPES
            found = own if has_names else _without(own, optional)
        if found:
            log.info("as in the model's run: %s", _as_flags(found))
        return found


def _kind(extension: str) -> str:
    """Extensions that say nothing of the format, as in eng.train and eng.testb, are all alike."""
    return extension if extension in (*TABLE_TYPES, "", ".txt", ".text", ".conllu") else "other"


def _without(settings: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in keys}


def _has_columns(settings: Mapping[str, Any], keys: Collection[str]) -> bool:
    options = DataOptions.of(settings)
    columns = [*options.text_columns, *options.negative_column]
    # Pairs for an embedder, the one task with negatives, need no label.
    names_label = "label_column" in settings and options.label_column not in (NO_COLUMN, ANY_COLUMN)
    if "label_column" in keys and (names_label or "negative_column" not in keys):
        columns += options.class_columns or [options.label_column]
    try:
        return Table(options.data or "", options.read_options).has_columns(columns)
    except InputError:
        return False


def _as_flags(settings: Mapping[str, Any]) -> str:
    words = []
    for key, value in settings.items():
        values = value if isinstance(value, list) else [value]
        words += [f"--{key.replace('_', '-')}", *values[:8], *["..."] * (len(values) > 8)]
    return shlex.join(map(str, words))
