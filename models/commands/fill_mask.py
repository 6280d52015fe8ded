"""Print a pretrained model's five best guesses for the [MASK] in a text."""

import argparse
import json
import logging
import re
import unicodedata
from typing import Any

import jax
import numpy as np

from ..encoders.modules import MaskedLM
from ..errors import InputError
from ..pretrained import Pretrained, from_saved
from ..saved_model import SavedModel
from ..tasks.runner import not_finite
from ..training.experiment import choose_precision, describe_backend, dtypes_for
from .console import Parser, run_command

log = logging.getLogger(__name__)


def main(argv: list[str]) -> int:
    parser = Parser("fill-mask", __doc__)
    parser.add_argument("text", help="a text with one [MASK] or <mask>")
    parser.add_argument(
        "--model",
        default="google-bert/bert-base-uncased",
        help="a Hugging Face name or a folder (default: %(default)s)",
    )
    parser.add_argument("--precision", help="a mode such as true_fp16")
    return run_command(parser, argv, _command)


def _command(arguments: argparse.Namespace) -> int:
    sides = re.split(r"\[MASK\]|<mask>", unicodedata.normalize("NFC", arguments.text))
    if len(sides) != 2:
        raise InputError(f"the text needs one [MASK], in capitals, and has {len(sides) - 1}")
    policy = choose_precision(arguments.precision).policy
    with dtypes_for(policy):
        log.info("precision: %s, back end: %s", policy, describe_backend(policy))
        saved = SavedModel(arguments.model)
        if not issubclass(saved.head, MaskedLM):
            raise InputError(f"{arguments.model} has no masked-LM head, so it cannot fill a mask")
        guesses = _guesses(from_saved(saved, policy), *sides)
    if arguments.json:
        print(json.dumps(guesses))
    else:
        for guess in guesses:
            print(f"{guess['logit']:9.4f}  {guess['token']}")
    return 0


def _guesses(pretrained: Pretrained, left: str, right: str) -> list[dict[str, Any]]:
    model, params, tokenizer, _ = pretrained
    if tokenizer.mask_id is None:
        raise InputError("the model's tokenizer has no mask_token")
    # The guessed token brings its own space.
    left = left.rstrip() if tokenizer.strips_space_before(tokenizer.mask_id) else left
    before, after = tokenizer.encode([left, right])
    ids = [tokenizer.cls_id, *before, tokenizer.mask_id, *after, tokenizer.sep_id]
    if len(ids) > (limit := model.config.max_positions):
        raise InputError(f"the text has {len(ids)} tokens, past the model's {limit}")
    batch = {
        "token_ids": np.array([ids], np.int32),
        "masked_positions": np.array([[1 + len(before)]], np.int32),
    }
    logits = np.asarray(jax.jit(model.apply)({"params": params}, batch))[0, 0, : tokenizer.size]
    if not np.isfinite(logits).all():
        raise not_finite(model)
    best = np.argsort(-logits, kind="stable")[:5].tolist()
    return [{"token": tokenizer.spelling(i), "id": i, "logit": float(logits[i])} for i in best]
