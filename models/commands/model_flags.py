"""What `predict` and `evaluate` share: the flags that name a model and a file."""

import argparse
import contextlib
import gc
import logging
from collections.abc import Iterator

from ..data.token_cache import cache_root
from ..inference import Predictor
from ..pretrained import from_saved
from ..saved_model import SavedModel
from ..training.devices import cache_compilations
from ..training.experiment import choose_precision, describe_backend, dtypes_for
from ..training.settings import Settings, add_flags, apply_values, given_flags

log = logging.getLogger(__name__)

_SETTINGS = (
    "precision",
    "task",
    "text_column",
    "pair_column",
    "label_names",
    "prompt",
    "columns",
    "quoting",
    "encoding",
    "cache_dir",
)


def add_model_flags(parser: argparse.ArgumentParser, *more_settings: str) -> None:
    parser.add_argument(
        "--model",
        dest="source",
        required=True,
        metavar="NAME",
        help="a Hugging Face name or name@revision, a folder, or a run's folder",
    )
    parser.add_argument(
        "--data", required=True, metavar="FILE", help="a file or a folder of shards, as for train"
    )
    parser.add_argument(
        "--seq-len",
        dest="max_length",
        type=int,
        metavar="N",
        help="cut texts to this many tokens (default: as in its training)",
    )
    add_flags(parser, only=(*_SETTINGS, *more_settings))


@contextlib.contextmanager
def loaded_predictor(
    arguments: argparse.Namespace, evaluating: bool = False
) -> Iterator[Predictor]:
    """The model that the flags name, in a context that has the dtypes of its precision."""
    settings = apply_values(Settings(), given_flags(arguments), None)
    given = {key: getattr(settings, key) for key in settings.given}
    policy = choose_precision(settings.precision).policy
    cache_compilations(cache_root(settings.cache_dir))
    with dtypes_for(policy):
        log.info("precision: %s, back end: %s", policy, describe_backend(policy))
        pretrained = from_saved(SavedModel(arguments.source), policy)
        predictor = Predictor(*pretrained, arguments.max_length, given, evaluating)
        # Rows come and go by the thousand, and each time the collector would walk all of JAX's
        # and the vocabulary's objects too, which takes a third of the host's time.
        gc.freeze()
        try:
            yield predictor
        finally:
            gc.unfreeze()
