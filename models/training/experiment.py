"""From settings to what a run is made of: data, model, optimizer and a starting state."""

import contextlib
import copy
import dataclasses
import functools
import logging
import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fp16gemm import LossScale, Mode, Policy
from fp16gemm.toolkit import Setting, Source, backends_of, resolve

from ..data.token_cache import cache_root, learn_tokenizer, tokenize
from ..data.tokenizer import Tokenizer
from ..encoders import FAMILIES
from ..encoders.config import EncoderConfig
from ..encoders.tensor_names import Params
from ..errors import InputError
from ..origin import SETTINGS, Origin
from ..pretrained import Pretrained
from ..saved_model import SavedModel
from ..sentence_files import Embedding, suited
from ..tasks import TASKS
from ..tasks.runner import check_pairs
from ..tasks.task import DataOptions, Scores, Task, TaskFiles
from .batches import batches_for
from .best import Best
from .checkpoint import Checkpoint
from .devices import Devices, from_all_processes
from .settings import ModelSettings, Settings, apply_values, to_values
from .step import OptimizerConfig, TrainState, init_state

log = logging.getLogger(__name__)

_DEFAULT_FAMILY = "bert"  # also of a checkpoint that names none
_CONFIG_KEY = "bert"  # where a checkpoint of format 1 holds the config, of whichever family
_LONGEST_BY_DEFAULT = 512  # of a published model's own length
_EVALUATIONS = 10  # the fewest for --keep-best to choose from, unless the user sets an interval
_LABEL_SETTINGS = ("ignore_label", "label_names")
_MAX_STEPS = 2**31 - 1  # the step is an int32


def choose_precision(precision: str | None, resumed: str | None = None) -> Setting:
    """The flag or config, else the environment, else a resumed run's, else `fp16_acc32`."""
    try:
        choice = resolve(precision, default=Mode.FP16_ACC32)
    except ValueError as error:
        raise InputError(str(error)) from None
    if resumed and choice.source == Source.DEFAULT:
        return Setting(resolve(resumed).policy, "the checkpoint")
    return choice


def describe_backend(policy: Policy) -> str:
    """The back ends of the policy's plain products. One that cannot run here is refused."""
    try:
        return backends_of(policy)
    except (ValueError, RuntimeError) as error:
        raise InputError(str(error)) from None


def dtypes_for(policy: Policy) -> contextlib.AbstractContextManager[object]:
    """A context in which JAX has the dtypes that `policy` needs."""
    return jax.enable_x64(Mode.FP64 in policy.modes or jax.config.values["jax_enable_x64"])


class Experiment:
    """Checks the settings against the data and the devices, before anything compiles."""

    def __init__(self, settings: Settings, policy: Policy, checkpoint: Checkpoint | None) -> None:
        self.settings = settings
        self.policy = policy
        self.devices = Devices(settings)
        self.first_step = checkpoint.step if checkpoint else 0
        self._checkpoint = checkpoint

        self._pretrained = None
        if settings.init_from and not checkpoint:
            self._pretrained = SavedModel(settings.init_from)
            self.settings = settings = self._following(self._pretrained)
        config, task = self._model_config(), TASKS[settings.task]
        sentence = Embedding() if task.reads_text else Embedding.of(config)
        prompts: Any = task.prompts(sentence, vars(settings), has_roles=True)
        self.settings = settings = dataclasses.replace(settings, **prompts)

        options = DataOptions.of(vars(settings))
        task = task.for_data(options)
        task.check(options)
        if options.eval_data and options.held_out != DataOptions.held_out:
            log.warning("--held-out does nothing beside --eval-data; leave one out")
        config = task.exported(config, options)
        task = task.for_model(config)
        files = task.read(options)
        self._classes = files.labels
        self.task, self.labels = task.for_head(self._saved_labels(), files.labels)
        self.model = FAMILIES[config.model_type].model(
            self.task.head, config, policy, len(self.labels), self.task.problem_type
        )
        self.devices.check_model_fits(config.count_parameters())

        root = cache_root(settings.cache_dir)
        self.tokenizer = self._tokenizer(files, root)
        if options.pair_column and not self.task.compares_examples:
            check_pairs(self.model, self.tokenizer)
        self.data = files.dataset(tokenize(files, self.tokenizer, root), self.tokenizer)
        self.task = self.task.for_dataset(self.data)
        self._source = str(files)
        self._check_same_data()
        self.optimizer = self._optimizer_config()
        if settings.keeps_best and "eval_every" not in settings.given:
            often = max(self.optimizer.total_steps // _EVALUATIONS, 1)
            interval = min(settings.eval_every or often, often)
            self.settings = settings = dataclasses.replace(settings, eval_every=interval)
        self.batches = batches_for(self.data, settings, self.devices.count * settings.accumulation)

        self._fitted = None
        if self._pretrained:
            self._fitted = self._pretrained.fit(self.model, self.labels, settings.seed)
            self._pretrained = None  # so that its tensors are freed with `_fitted`

    def __str__(self) -> str:
        config, steps = self.model.config, self.optimizer.total_steps
        passes = steps * self.settings.batch_size / self.data.size
        return (
            f"model: {config.num_layers} layers, {config.hidden_size} wide, "
            f"{config.count_parameters():,} parameters, on {self.devices}\n"
            f"data: {self._source}: {self.data}\n"
            f"plan: {steps} steps of {self.batches}, {passes:.1f} passes over the data"
        )

    def metadata(self) -> dict[str, Any]:
        """What a checkpoint needs, beside the state and the tokenizer, to rebuild this."""
        return {
            "settings": to_values(self.settings),
            "precision": str(self.policy),
            "family": self.model.config.model_type,
            _CONFIG_KEY: dataclasses.asdict(self.model.config),
            "labels": self.labels,
            "data_digest": self.data.digest,
            "training_examples": self.data.size,
        }

    def trained(self, params: Params, step: int) -> Pretrained:
        """The model to export, which says how it was made."""
        origin = Origin.of_run(to_values(self.settings) | {"task": self.task.name})
        classes = self._classes if len(self._classes) > len(self.labels) else ()
        origin = dataclasses.replace(origin, step=step, classes=classes)
        # transformers and sentence-transformers take the length from the tokenizer's files.
        tokenizer = copy.copy(self.tokenizer)
        known = max(tokenizer.max_length(self.model.config.max_positions), self.settings.seq_len)
        tokenizer.options = tokenizer.options | {"model_max_length": origin.max_length or known}
        model = self.model.clone(config=origin.stored_in(self.model.config))
        return Pretrained(model, params, tokenizer, self.labels)

    @property
    def piece_tokens(self) -> int | None:
        """The most tokens in one pass, where --accumulation could not split the batch's loss."""
        if not self.task.compares_examples:
            return None
        config = self.model.config
        # What a layer keeps of a token for its backward pass. Unfused attention keeps its weights.
        numbers = 12 * config.hidden_size + 2 * config.intermediate_size
        if not (self.devices.is_gpu and np.dtype(self.model.dtype).itemsize == 2):
            numbers += 3 * config.num_heads * self.settings.seq_len
        kept = numbers + config.num_layers * (config.hidden_size if config.remat else numbers)
        return max(self.devices.tokens_that_fit(kept * np.dtype(self.model.dtype).itemsize), 1)

    @functools.cached_property
    def state_shapes(self) -> TrainState:
        """The state, with a `jax.ShapeDtypeStruct` for each array."""
        fresh = functools.partial(init_state, self.model, self.optimizer, self.settings.seed)
        return jax.eval_shape(fresh, self._fitted and self._fitted.shapes)

    def starting_state(self) -> TrainState:
        """The state on the devices. Call it once."""
        if not self._checkpoint:
            params, self._fitted = self._fitted.params() if self._fitted else None, None
            state = init_state(self.model, self.optimizer, self.settings.seed, params)
            return self.devices.replicate(state)
        state = self._checkpoint.restore(self.state_shapes)
        fresh = LossScale.for_precision(self.policy)
        if (
            fresh.max_scale
            != LossScale.for_precision(self._checkpoint.metadata["precision"]).max_scale
        ):
            # Into or out of fp16, the old scale means nothing.
            state = state.replace(loss_scale=fresh.replace(skipped=state.loss_scale.skipped))
        return self.devices.replicate(state)

    def best_so_far(self) -> Best | None:
        """What `--keep-best` had kept when the checkpoint was saved."""
        if not (
            self._checkpoint and self.settings.keeps_best and "best" in self._checkpoint.metadata
        ):
            return None
        params = self._checkpoint.restore({"best": self.state_shapes.params})["best"]
        return Best(**self._checkpoint.metadata["best"], params=params)

    @property
    def begins_keeping_best(self) -> bool:
        """Whether this resumes a run that did not look for its best weights."""
        before = self._checkpoint.metadata["settings"] if self._checkpoint else {"keep_best": True}
        return self.settings.keeps_best and not (before.get("keep_best") or before.get("patience"))

    def start_scores(self) -> Scores | None:
        """The starting model's held-out scores, if a checkpoint holds them."""
        return self._checkpoint.metadata.get("start") if self._checkpoint else None

    def _following(self, saved: SavedModel) -> Settings:
        """The settings, with the saved model's columns and length where the user chose none."""
        settings, origin, task = self.settings, saved.origin, TASKS[self.settings.task]
        found: dict[str, Any] = {}
        given = {key: getattr(settings, key) for key in settings.given}
        paths = [settings.data] if settings.data else settings.text
        if paths and task.head.suffix == saved.head.suffix:
            given["data"] = paths[0]
            keys = {key for key in SETTINGS if task.takes(key) and key not in _LABEL_SETTINGS}
            if paths[1:] or settings.eval_data or not Path(paths[0]).is_file():
                keys.remove("encoding")  # it would garble any other file that is UTF-8
            found = origin.settings_for(given, keys, task.usual_columns, needs_pair=False)
            found |= _label_settings(origin, task, given | found)
        if "seq_len" not in settings.given:
            positions = saved.config.max_positions
            if task.refines:
                own = Embedding.of(saved.config_for(task.head)).max_length
                longest = min(own or saved.tokenizer.max_length(positions), positions)
                found["seq_len"] = min(longest, _LONGEST_BY_DEFAULT)
            is_alike = TASKS.get(origin.task or "", task).reads_text == task.reads_text
            if origin.task and is_alike and origin.seq_len:
                found["seq_len"] = origin.seq_len
                log.info("as in the model's run: --seq-len %d", origin.seq_len)
        return apply_values(settings, found, saved.name)

    def _saved_labels(self) -> Sequence[str]:
        """The labels of the head that the run starts from or resumes, if it suits the task."""
        if self._checkpoint:
            return self._checkpoint.metadata["labels"]
        saved, head = self._pretrained, TASKS[self.settings.task].head
        return saved.labels if saved and saved.head.suffix == head.suffix else ()

    def _model_config(self) -> EncoderConfig:
        settings = self.settings
        shape = {k: v for k, v in dataclasses.asdict(settings.model).items() if v is not None}
        family = shape.pop("family", _DEFAULT_FAMILY)
        # A saved model keeps its own rates, unless the user sets them.
        rates = {key: value for key, value in shape.items() if key.endswith("_dropout")}
        if self._checkpoint:
            metadata = self._checkpoint.metadata
            config = FAMILIES[metadata.get("family", _DEFAULT_FAMILY)].config(
                **metadata[_CONFIG_KEY]
            )
            config = suited(config, TASKS[settings.task].head)
        elif self._pretrained:
            config = self._pretrained.config_for(TASKS[settings.task].head)
            _check_rates(self._pretrained, rates)
            _warn_of_shape(settings.model, config)
        else:
            config = FAMILIES[family].config.from_scratch(**shape)
        if settings.seq_len > config.max_positions:
            raise InputError(
                f"--seq-len {settings.seq_len} is past the model's {config.max_positions} "
                "positions (max_positions)"
            )
        return dataclasses.replace(config, remat=settings.remat, **rates)

    def _tokenizer(self, files: TaskFiles, cache: Path) -> Tokenizer:
        if self._checkpoint:
            return Tokenizer.restore(self._checkpoint.path)
        if self._pretrained:
            return self._pretrained.tokenizer
        config = self.model.config
        return learn_tokenizer(files, config.vocab_size, cache, config.learned_pad_id)

    def _check_same_data(self) -> None:
        # The digest misses rows that moved between the training and the evaluation file.
        now = {"data_digest": self.data.digest, "training_examples": self.data.size}
        if self._checkpoint and any(
            self._checkpoint.metadata.get(k, v) != v for k, v in now.items()
        ):
            raise InputError(
                f"the data has changed since {self._checkpoint.path} was saved, so the run "
                "cannot go on exactly; restore the data, or start a new run"
            )
        if len(set(from_all_processes(int(self.data.digest[:8], 16)))) > 1:
            raise InputError("the processes read different data; give all of them the same files")

    def _optimizer_config(self) -> OptimizerConfig:
        settings = self.settings
        steps_per_epoch = self.data.size / settings.batch_size
        steps = settings.steps or math.ceil((settings.epochs or 1) * steps_per_epoch)
        if steps > _MAX_STEPS:
            raise InputError(
                f"--epochs {settings.epochs:g} makes {steps:,} steps, "
                f"past the limit of {_MAX_STEPS:,}"
            )
        if steps < self.first_step:
            raise InputError(f"the run is already at step {self.first_step}; raise --steps")
        return OptimizerConfig(
            learning_rate=settings.learning_rate,
            warmup_steps=round(settings.warmup * steps),
            total_steps=steps,
            weight_decay=settings.weight_decay,
            clip_norm=settings.clip_norm,
        )


def _label_settings(origin: Origin, task: Task, given: Mapping[str, Any]) -> dict[str, Any]:
    """What the model's run said of its labels, unless the new file's are other labels."""
    own = {k: x for k, x in origin.settings.items() if k in _LABEL_SETTINGS and k not in given}
    if not own:
        return {}
    options = DataOptions.of({**task.usual_columns, **own, **given})
    task = task.for_data(dataclasses.replace(options, ignore_label=()))
    column = DataOptions.of({**task.usual_columns, **origin.settings}).label_column
    if task.name != origin.task or options.label_column not in (column, DataOptions.label_column):
        return {}
    return origin.settings_for(given, own, {}) if task.suits_labels(options) else {}


def _check_rates(saved: SavedModel, chosen: Collection[str]) -> None:
    """Raises for a dropout rate that would not mean here what it meant in the model's training."""
    config = saved.config
    for key, reason in config.misplaced_rates.items():
        if (rate := getattr(config, key)) and key not in chosen and not saved.origin.task:
            raise InputError(
                f"{saved.name}: config.json has {config.names[key]}={rate}, and {reason}; to train "
                f"it, set {key} in the [model] table of a --config file, to 0 or to a rate for that"
            )


def _warn_of_shape(wanted: ModelSettings, config: EncoderConfig) -> None:
    own = dataclasses.asdict(config) | {"family": config.model_type}
    unused = [
        key
        for key, value in dataclasses.asdict(wanted).items()
        if value not in (getattr(ModelSettings, key), own[key]) and not key.endswith("_dropout")
    ]
    if unused:
        log.warning("--init-from brings its own shape; unused in [model]: %s", ", ".join(unused))
