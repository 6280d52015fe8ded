"""What a run can be told, by a TOML file or by flags, and the checks on it."""

import argparse
import dataclasses
import io
import math
import os
import tomllib
import typing
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ..data.table import QUOTINGS, ReadOptions
from ..data.textfile import TextFile
from ..encoders import FAMILIES
from ..errors import InputError, nearest_hint
from ..tasks import TASKS

_SHIPPED_CONFIGS = Path(__file__).parents[2] / "configs"
_CHOICES = {
    "task": tuple(TASKS),
    "family": tuple(FAMILIES),
    "quoting": QUOTINGS,
    "class_weights": ("none", "balanced"),
}
_PATHS = ("text", "data", "eval_data", "cache_dir", "init_from")
# The settings that take several values, and their metavars.
_LISTS = {
    "text": "FILE",
    "columns": "NAME,NAME",
    "ignore_label": "LABEL",
    "label_column": "NAME",
    "negative_column": "NAME",
    "label_names": "NAME",
}
_LARGEST = 1e38  # what fp32 holds
_KINDS = {int: "a whole number", float: "a number", str: "text in quotes", bool: "true or false"}


def _setting(default: Any, about: str = "", low: float = 0, high: float = math.inf) -> Any:
    return dataclasses.field(default=default, metadata={"about": about, "low": low, "high": high})


@dataclasses.dataclass(frozen=True)
class ModelSettings:
    """The `[model]` table. A model named by `init_from` brings its own shape."""

    vocab_size: int = _setting(2048, low=16, high=2**21)
    hidden_size: int = _setting(128, low=1, high=2**15)
    num_layers: int = _setting(2, low=1, high=1000)
    num_heads: int = _setting(2, low=1, high=1024)
    intermediate_size: int = _setting(512, low=1, high=2**17)
    max_positions: int = _setting(512, low=8, high=2**17)
    # None leaves each of these to the model of `init_from`, or to the family's default.
    hidden_dropout: float | None = _setting(None, high=0.99)
    attention_dropout: float | None = _setting(None, high=0.99)
    family: str | None = _setting(None)


@dataclasses.dataclass(frozen=True)
class Settings:
    """Each field but `model` and `given` is both a key of a config file and a flag."""

    precision: str | None = _setting(None, "a mode such as true_fp16, or a policy")
    task: str = _setting("mlm", ", ".join(TASKS))
    init_from: str | None = _setting(None, "a Hugging Face name or a folder to start from")

    text: tuple[str, ...] = _setting((), "files or folders for mlm (default: Python's own docs)")
    data: str | None = _setting(None, "a CSV, TSV, JSON Lines, Parquet or Arrow file, or shards")
    eval_data: str | None = _setting(None, "a file to evaluate on, in place of a part of --data")
    text_column: str = _setting("text", "the column that holds the text")
    pair_column: str | None = _setting(None, "the column that holds a pair's second text")
    negative_column: tuple[str, ...] = _setting((), "for embed, columns with hard negatives")
    label_column: tuple[str, ...] = _setting(
        ("label",), "the column that holds the label, or a column of 0s and 1s for each class"
    )
    label_names: tuple[str, ...] = _setting((), "names for the labels 0, 1, 2 and so on")
    prompt: str | None = _setting(None, "what goes before each text: a prompt's name, or its text")
    pair_prompt: str | None = _setting(None, "for embed, what goes before positives and negatives")
    columns: tuple[str, ...] = _setting((), "the names of all columns, for a file with no header")
    ignore_label: tuple[str, ...] = _setting((), "leave out the rows with these labels")
    quoting: str | None = _setting(None, "csv if quotes enclose fields, none if they are text")
    encoding: str | None = _setting(None, "the encoding of files that are not Unicode")
    held_out: float = _setting(0.05, "the share of the data kept for evaluation", 1e-6, 0.5)
    cache_dir: str | None = _setting(None, "where tokens are kept (default: ~/.cache/fp16gemm)")

    steps: int | None = _setting(None, "the number of optimizer steps", 1, 2**31 - 1)
    epochs: float | None = _setting(None, "passes over the data, in place of --steps", 1e-6, 1e6)
    batch_size: int = _setting(
        32, "examples or sequences a step, over all devices together", 1, 2**20
    )
    seq_len: int = _setting(128, "tokens a sequence", 8, 2**17)
    learning_rate: float = _setting(1e-4, "the peak rate", 0, 10)
    warmup: float = _setting(0.1, "the share of the steps over which the rate rises", 0, 1)
    weight_decay: float = _setting(0.01, "AdamW's decay")
    clip_norm: float = _setting(1.0, "the largest global gradient norm", 1e-9)
    class_weights: str = _setting("none", "balanced lets every class weigh the same in the loss")
    seed: int = _setting(0, "decides weights, batches and dropout", 0, 2**31 - 1)

    accumulation: int = _setting(1, "compute each batch in this many parts, to save memory", 1)
    remat: bool = _setting(False, "recompute activations in the backward pass, to save memory")
    pack: bool = _setting(True, "let short labelled examples share a row, in place of padding")
    devices: int | None = _setting(None, "use only this many devices (default: all)", 1)
    eval_every: int = _setting(500, "steps between evaluations; 0 for only the last")
    keep_best: bool = _setting(False, "export the weights of the best evaluation, not the last")
    patience: int | None = _setting(
        None, "stop after this many evaluations without a new best, and keep the best", 1
    )
    save_every: int = _setting(1000, "steps between checkpoints; 0 for only the last")
    tensorboard: bool = _setting(False, "also write TensorBoard logs")

    model: ModelSettings = dataclasses.field(default_factory=ModelSettings)
    # The keys that were set on purpose. The others may yet follow the model or the run's length.
    given: frozenset[str] = dataclasses.field(default=frozenset(), compare=False)

    @property
    def read_options(self) -> ReadOptions:
        return ReadOptions(self.encoding, self.columns, self.quoting)

    @property
    def keeps_best(self) -> bool:
        return self.keep_best or self.patience is not None


def add_flags(
    parser: argparse.ArgumentParser, leave_out: Collection[str] = (), only: Collection[str] = ()
) -> None:
    """Add `--config` and a flag for each setting but `leave_out`, or else flags for `only`."""
    if not only:
        parser.add_argument("--config", help=f"{', '.join(_shipped_names())}, or a TOML file")
    for field in dataclasses.fields(Settings):
        if field.name in ("model", "given", *leave_out) or (only and field.name not in only):
            continue
        kind = _kind(field)
        options: dict[str, Any] = {"type": kind, "metavar": {int: "N", float: "X"}.get(kind)}
        if kind is bool:
            options = {"action": argparse.BooleanOptionalAction}
        elif field.name in _LISTS:
            action = "store" if field.name == "label_column" else "extend"  # the last one counts
            options = {"nargs": "+", "action": action, "metavar": _LISTS[field.name]}
        parser.add_argument(flag_name(field.name), help=field.metadata["about"], **options)


def flag_name(key: str) -> str:
    return "--" + key.replace("_", "-")


def given_flags(arguments: argparse.Namespace) -> dict[str, Any]:
    """The settings that the command line names, `config` among them."""
    keys = ["config", *(field.name for field in dataclasses.fields(Settings))]
    return {key: value for key in keys if (value := getattr(arguments, key, None)) is not None}


def load_settings(flags: Mapping[str, Any], saved: Settings | None = None) -> Settings:
    """Lay `flags` over their config file, and that over a resumed run's settings or a default."""
    flags = dict(flags)
    layers = _config_layers(flags.pop("config")) if "config" in flags else []
    pretrained = "init_from" in flags or any("init_from" in values for _, values in layers)
    settings = saved or Settings()
    if saved is None and not (layers and layers[0][0] in _shipped_names()):
        for name, values in _config_layers("finetune" if pretrained else "tiny"):
            settings = apply_values(settings, values, name)
        settings = dataclasses.replace(settings, given=frozenset())
    if saved and not saved.keeps_best:  # its interval was not chosen for finding the best
        settings = dataclasses.replace(settings, given=settings.given - {"eval_every"})
    for source, values in [*layers, (None, flags)]:
        settings = apply_values(settings, values, source)
    if saved is None:
        usual = TASKS[settings.task].usual_columns
        filled = apply_values(settings, {k: usual[k] for k in usual.keys() - settings.given}, None)
        settings = dataclasses.replace(filled, given=settings.given)
    _check_together(settings)
    return settings


def apply_values(settings: Settings, values: Mapping[str, Any], source: str | None) -> Settings:
    """Check `values`, from the file `source` or else from flags, and lay them over `settings`."""
    values = dict(values)
    model = values.pop("model", {})
    if not isinstance(model, dict):
        raise InputError(f"{source}: model must be a [model] table; init_from names a saved model")
    changes = _checked(Settings, values, source)
    if changes.keys() >= {"steps", "epochs"}:
        raise InputError(f"{source or 'the command'} gives both steps and epochs; give one")
    if changes.keys() & {"steps", "epochs"}:
        changes = {"steps": None, "epochs": None} | changes
    shape = dataclasses.replace(settings.model, **_checked(ModelSettings, model, source))
    # A shipped config's interval suits its own length, which a flag may have changed.
    incidental = {"eval_every"} if source in _shipped_names() else set()
    given = settings.given.union(changes) - incidental
    return dataclasses.replace(settings, model=shape, given=given, **changes)


def to_values(settings: Settings) -> dict[str, Any]:
    """The inverse of `apply_values`, with paths that hold in any working directory."""
    values = {k: v for k, v in dataclasses.asdict(settings).items() if v is not None}
    del values["given"]
    values["model"] = {k: v for k, v in values["model"].items() if v is not None}
    values |= {key: list(values[key]) for key in _LISTS}
    values["text"] = [str(Path(path).resolve()) for path in settings.text]
    for key in values.keys() & {"data", "eval_data", "cache_dir", "init_from"}:
        if key != "init_from" or Path(values[key]).is_dir():
            values[key] = str(Path(values[key]).resolve())
    return values


def _shipped_names() -> list[str]:
    return sorted(path.stem for path in _SHIPPED_CONFIGS.glob("*.toml"))


def _config_layers(name: str) -> list[tuple[str, dict[str, Any]]]:
    """The values of a config, after those of the shipped one that it extends."""
    shipped = _shipped_names()
    path = _SHIPPED_CONFIGS / f"{name}.toml" if name in shipped else Path(os.path.expanduser(name))
    if not path.exists():
        hint = nearest_hint(name, shipped)
        raise InputError(f"--config {name} is neither a file nor a shipped config; {hint}")
    text = "".join(TextFile(path).lines(verbatim=True))
    try:
        values = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        hint = "; it has no-break spaces, which TOML takes only in quotes" if "\xa0" in text else ""
        raise InputError(f"{path} is not valid TOML: {error}{hint}") from None
    if not values:
        raise InputError(f"{path} is empty: it holds no settings")
    parent = values.pop("extends", None)
    if parent is not None and parent not in shipped:
        raise InputError(f"{path}: cannot extend {parent!r}; {nearest_hint(str(parent), shipped)}")
    return [*(_config_layers(parent) if parent else []), (name, values)]


def _kind(field: dataclasses.Field[Any]) -> Any:
    """int, float, str or bool: the field's type without `| None` or `tuple`."""
    return next(iter(typing.get_args(field.type)), field.type)


def _checked(owner: type, values: Mapping[str, Any], source: str | None) -> dict[str, Any]:
    fields = {field.name: field for field in dataclasses.fields(owner) if field.metadata}
    result = {}
    for spelling, value in values.items():
        key = spelling.lower().replace("-", "_")
        if key not in fields:
            other = ModelSettings if owner is Settings else Settings
            hint = nearest_hint(key, fields)
            if key in {field.name for field in dataclasses.fields(other) if field.metadata}:
                hint = f"it belongs {'in' if owner is Settings else 'above'} the [model] table"
            raise InputError(f"{source}: unknown key {spelling!r}; {hint}")
        name = f"{source}: {key}" if source else flag_name(key)
        if key in _LISTS:
            items = value if isinstance(value, list | tuple) else [value]
            if key in ("ignore_label", "label_names"):  # a config may give -1 without quotes
                items = [str(x) if type(x) in (int, float) else x for x in items]
            result[key] = tuple(_checked_value(fields[key], item, name) for item in items)
            if key == "columns":
                result[key] = tuple(x.strip() for item in result[key] for x in item.split(","))
            if key == "label_column" and not items:
                raise InputError(f"{name} is empty")
            if key in ("label_column", "label_names") and len(set(items)) < len(items):
                raise InputError(f"{name} gives a name twice: {' '.join(items)}")
        else:
            result[key] = _checked_value(fields[key], value, name)
    return result


def _checked_value(field: dataclasses.Field[Any], value: Any, name: str) -> Any:
    kind = _kind(field)
    if kind is str and type(value) is str:
        return _checked_text(field.name, value, name)
    is_whole = type(value) is int or (type(value) is float and value.is_integer())
    if type(value) is not kind and not (is_whole and kind in (int, float)):
        raise InputError(f"{name} must be {_KINDS[kind]}, not {value!r}")
    low, high = field.metadata["low"], field.metadata["high"]
    if field.name == "clip_norm" and value == math.inf:  # no clipping
        return value
    if not low <= value <= min(high, _LARGEST):
        bounds = f"between {low:,} and {high:,}"
        if high == math.inf:
            bounds = f"at least {low:,}" if value < low else f"finite and at most {_LARGEST:.0e}"
        raise InputError(f"{name} must be {bounds}, not {value}")
    return kind(value)


def _checked_text(key: str, value: str, name: str) -> str:
    if not value.strip() and key not in ("columns", "prompt", "pair_prompt"):
        raise InputError(f"{name} is empty")
    if "\0" in value:
        raise InputError(f"{name} holds a NUL character")
    if key in _CHOICES and (value := value.strip().lower()) not in _CHOICES[key]:
        *others, last = _CHOICES[key]
        raise InputError(f"{name} must be {', '.join(others)} or {last}, not {value!r}")
    if key == "encoding":
        try:
            io.TextIOWrapper(io.BytesIO(), value)  # unlike `codecs`, this refuses hex and rot13
        except LookupError:
            raise InputError(f"{name}: unknown encoding {value!r}; try utf-8 or cp1252") from None
    return os.path.expanduser(value) if key in _PATHS else value


def _check_together(settings: Settings) -> None:
    model = settings.model
    if model.hidden_size % model.num_heads:
        raise InputError(
            f"hidden_size {model.hidden_size} is not a multiple of num_heads {model.num_heads}"
        )
    if settings.learning_rate * settings.weight_decay > 1:
        raise InputError(
            f"--weight-decay {settings.weight_decay:g} times --learning-rate "
            f"{settings.learning_rate:g} is above 1, so a step would shrink the weights past zero"
        )
    if settings.patience and not settings.eval_every:
        raise InputError("--patience counts evaluations, and --eval-every 0 leaves only the last")
    if not TASKS[settings.task].reads_text:
        if settings.text:
            raise InputError(f"--task {settings.task} reads --data FILE, and no --text")
        if not settings.data:
            raise InputError(f"--task {settings.task} needs --data FILE, with texts and labels")
        return
    for key in ("data", "pair_column", "ignore_label"):
        if getattr(settings, key):
            raise InputError(
                f"{flag_name(key)} needs --task classify or another with labels; "
                f"{settings.task} reads --text"
            )
