"""Score a trained model on a file."""

import argparse
import json

from fp16gemm.toolkit import align

from .console import Parser, run_command
from .model_flags import add_model_flags, loaded_predictor


def main(argv: list[str]) -> int:
    parser = Parser("evaluate", __doc__)
    add_model_flags(parser, "label_column", "ignore_label", "negative_column", "pair_prompt")
    return run_command(parser, argv, _command)


def _command(arguments: argparse.Namespace) -> int:
    with loaded_predictor(arguments, evaluating=True) as predictor:
        scores = predictor.evaluate()
    if arguments.json:
        print(json.dumps(scores))
        return 0
    classes = scores.pop("classes", None)
    print(align([(name, _cell(value)) for name, value in scores.items()], numeric={1}))
    if classes:
        titles = list(next(iter(classes.values())))
        rows = [(name, *map(_cell, own.values())) for name, own in classes.items()]
        print(f"\n{align([('class', *titles), *rows], numeric=range(1, 1 + len(titles)))}")
    return 0


def _cell(value: float | None) -> str:
    if value is None:
        return "undefined"
    return f"{value:,}" if isinstance(value, int) else f"{value:.4f}"
