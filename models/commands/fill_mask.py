"""Print a pretrained BERT's five best guesses for the [MASK] in a text."""

import argparse
import json
import logging
import unicodedata
from typing import Any

import jax
import numpy as np

from ..encoders.bert import BertForMaskedLM
from ..errors import InputError
from ..pretrained import SavedModel
from ..training.experiment import choose_precision, describe_backend, dtypes_for
from .console import Parser, run_command

log = logging.getLogger(__name__)


def main(argv: list[str]) -> int:
    parser = Parser("fill-mask", __doc__)
    parser.add_argument("text", help="a text with one [MASK]")
    parser.add_argument(
        "--model",
        default="google-bert/bert-base-uncased",
        help="a Hugging Face name or a folder (default: %(default)s)",
    )
    parser.add_argument("--precision", help="a mode such as true_fp16")
    return run_command(parser, argv, _command)


def _command(arguments: argparse.Namespace) -> int:
    sides = unicodedata.normalize("NFC", arguments.text).split("[MASK]")
    if len(sides) != 2:
        raise InputError(f"the text needs one [MASK], in capitals, and has {len(sides) - 1}")
    policy = choose_precision(arguments.precision).policy
    with dtypes_for(policy):
        log.info("precision: %s, back end: %s", policy, describe_backend(policy))
        saved = SavedModel(arguments.model)
        if not saved.has_masked_lm_head:
            raise InputError(f"{arguments.model} has no masked-LM head, so it cannot fill a mask")
        guesses = _guesses(saved, BertForMaskedLM(saved.config, policy), sides)
    if arguments.json:
        print(json.dumps(guesses))
    else:
        for guess in guesses:
            print(f"{guess['logit']:9.4f}  {guess['token']}")
    return 0


def _guesses(saved: SavedModel, model: BertForMaskedLM, sides: list[str]) -> list[dict[str, Any]]:
    tokenizer = saved.tokenizer
    before, after = tokenizer.encode(sides)
    ids = [tokenizer.cls_id, *before, tokenizer.mask_id, *after, tokenizer.sep_id]
    if len(ids) > saved.config.max_positions:
        raise InputError(
            f"the text has {len(ids)} tokens, past the model's {saved.config.max_positions}"
        )
    batch = {
        "token_ids": np.array([ids], np.int32),
        "masked_positions": np.array([[1 + len(before)]], np.int32),
    }
    output = jax.jit(model.apply)({"params": saved.params(model)}, batch)
    logits = np.asarray(output)[0, 0, : tokenizer.size]
    if not np.isfinite(logits).all():
        raise FloatingPointError(f"the logits are not finite in {model.policy}; try bf16 or fp32")
    best = np.argsort(-logits, kind="stable")[:5].tolist()
    return [{"token": tokenizer.tokens[i], "id": i, "logit": float(logits[i])} for i in best]
