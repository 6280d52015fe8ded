"""From settings to what a run is made of: data, model, optimizer and a starting state."""

import dataclasses
import logging
import math
from typing import Any

import jax

from fp16gemm import LossScale, Mode, Policy, backends
from fp16gemm.precision import Choice, parse_policy, resolve

from ..data.corpus import Corpus
from ..data.labelled import LabelledTexts
from ..data.token_cache import cache_root, learn_tokenizer, tokenize
from ..data.tokenizer import Tokenizer
from ..encoders.bert import BertConfig, BertForClassification, BertForMaskedLM
from ..errors import InputError
from ..pretrained import SavedModel
from ..tasks.classification import Classification
from ..tasks.masked_lm import MaskedLM
from ..tasks.task import Task
from .checkpoint import Checkpoint
from .devices import Devices, from_all_processes
from .settings import Settings, to_values
from .step import Model, OptimizerConfig, TrainState, init_state

log = logging.getLogger(__name__)


def choose_precision(precision: str | None, resumed: str | None = None) -> Choice:
    """The flag or config, else the environment, else a resumed run's, else `fp16_acc32`."""
    try:
        choice = resolve(precision, default=Mode.FP16_ACC32)
    except ValueError as error:
        raise InputError(str(error)) from None
    if resumed and choice.source == "the default":
        return Choice(parse_policy(resumed), "the checkpoint")
    return choice


def describe_backend(policy: Policy) -> str:
    try:
        return backends.describe(policy)
    except (ValueError, RuntimeError) as error:
        raise InputError(str(error)) from None


def dtypes_for(policy: Policy) -> Any:
    """A context in which JAX has the dtypes that `policy` needs."""
    return jax.enable_x64(Mode.FP64 in policy.modes or jax.config.values["jax_enable_x64"])


class Experiment:
    """Checks the settings against the data and the devices. Nothing here compiles but the state."""

    def __init__(self, settings: Settings, policy: Policy, checkpoint: Checkpoint | None) -> None:
        self.settings = settings
        self.policy = policy
        self.devices = Devices(settings)
        self.first_step = checkpoint.step if checkpoint else 0
        self._checkpoint = checkpoint

        documents: Corpus | LabelledTexts
        if settings.task == "classify":
            documents = LabelledTexts(settings)
        else:
            documents = Corpus(settings.text, settings.text_column, settings.encoding)
        self._pretrained = None
        if settings.init_from and not checkpoint:
            self._pretrained = SavedModel(settings.init_from)
        config = self._model_config()

        self.model: Model = BertForMaskedLM(config, policy)
        if isinstance(documents, LabelledTexts):
            self.model = BertForClassification(config, policy, len(documents.names))
        parameters = _count_parameters(config)
        self.devices.check_model_fits(parameters)
        log.info(
            "model: %d layers, %d wide, %s parameters, on %s",
            *(config.num_layers, config.hidden_size, f"{parameters:,}", self.devices),
        )

        self.tokenizer, self.task = self._prepare(documents, config.vocab_size)
        log.info("data: %s: %s", documents, self.task)
        self._check_same_data()
        self.optimizer = self._optimizer_config()

    def record(self) -> dict[str, Any]:
        """What a checkpoint needs, beside the state and the tokenizer, to rebuild this."""
        return {
            "settings": to_values(self.settings),
            "precision": str(self.policy),
            "bert": dataclasses.asdict(self.model.config),
            "labels": self.task.labels,
            "data_digest": self.task.digest,
        }

    def starting_state(self) -> TrainState:
        model, seed = self.model, self.settings.seed
        if not self._checkpoint:
            pretrained, self._pretrained = self._pretrained, None  # frees its tensors
            params = pretrained.params(model, self.task.labels, seed) if pretrained else None
            return self.devices.replicate(init_state(model, self.optimizer, seed, params))
        template = jax.eval_shape(lambda: init_state(model, self.optimizer, seed))
        state = self._checkpoint.restore(template)
        fresh = LossScale.for_precision(self.policy)
        if (
            fresh.max_scale
            != LossScale.for_precision(self._checkpoint.record["precision"]).max_scale
        ):
            # Into or out of fp16, the old scale means nothing.
            state = state.replace(loss_scale=fresh.replace(skipped=state.loss_scale.skipped))
        return self.devices.replicate(state)

    def _model_config(self) -> BertConfig:
        settings = self.settings
        config = BertConfig(**dataclasses.asdict(settings.model))
        if self._checkpoint:
            config = BertConfig(**self._checkpoint.record["bert"])
        elif self._pretrained:
            config = self._pretrained.config
        if settings.seq_len > config.max_positions:
            raise InputError(
                f"--seq-len {settings.seq_len} is past the model's {config.max_positions} "
                "positions (max_positions)"
            )
        if settings.pair_column and config.type_vocab_size < 2:
            raise InputError("--pair-column needs a model with two token types; this one has one")
        return dataclasses.replace(
            config,
            remat=settings.remat,
            hidden_dropout=settings.model.hidden_dropout,
            attention_dropout=settings.model.attention_dropout,
        )

    def _prepare(self, documents: Corpus | LabelledTexts, size: int) -> tuple[Tokenizer, Task]:
        root = cache_root(self.settings.cache_dir)
        if self._checkpoint:
            tokenizer = Tokenizer.load(self._checkpoint.path)
        elif self._pretrained:
            tokenizer = self._pretrained.tokenizer
        else:
            tokenizer = learn_tokenizer(documents, size, root)
        stream = tokenize(documents, tokenizer, root)
        if isinstance(documents, LabelledTexts):
            return tokenizer, Classification(documents, stream, tokenizer, self.settings)
        return tokenizer, MaskedLM(stream, tokenizer, self.settings)

    def _check_same_data(self) -> None:
        if self._checkpoint and self._checkpoint.record["data_digest"] != self.task.digest:
            raise InputError(
                f"the data has changed since {self._checkpoint.path} was saved, so the run "
                "cannot go on exactly; restore the data, or start a new run"
            )
        if len(set(from_all_processes(int(self.task.digest[:8], 16)))) > 1:
            raise InputError("the processes read different data; give all of them the same files")

    def _optimizer_config(self) -> OptimizerConfig:
        settings = self.settings
        steps_per_epoch = self.task.size / settings.batch_size
        steps = settings.steps or math.ceil((settings.epochs or 1) * steps_per_epoch)
        if steps < self.first_step:
            raise InputError(f"the run is already at step {self.first_step}; raise --steps")
        log.info(
            "plan: %d steps of %d x %d tokens, %.1f passes over the data",
            *(steps, settings.batch_size, settings.seq_len, steps / steps_per_epoch),
        )
        return OptimizerConfig(
            learning_rate=settings.learning_rate,
            warmup_steps=round(settings.warmup * steps),
            total_steps=steps,
            weight_decay=settings.weight_decay,
            clip_norm=settings.clip_norm,
        )


def _count_parameters(config: BertConfig) -> int:
    """Without a head's last layer. Tracing the model would be too slow for an absurd one."""
    width, inner = config.hidden_size, config.intermediate_size
    embeddings = (config.vocab_size + config.max_positions + config.type_vocab_size + 2) * width
    layer = 4 * width * width + 2 * width * inner + 9 * width + inner
    return embeddings + config.num_layers * layer + width * width + width
