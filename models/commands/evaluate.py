"""Score a trained model on a labelled file."""

import argparse
import json

from fp16gemm.toolkit import align

from .console import Parser, run_command
from .model_flags import add_model_flags, data_options, loaded_predictor


def main(argv: list[str]) -> int:
    parser = Parser("evaluate", __doc__)
    add_model_flags(parser, "label_column", "ignore_label")
    return run_command(parser, argv, _command)


def _command(arguments: argparse.Namespace) -> int:
    options = data_options(arguments)
    with loaded_predictor(arguments) as predictor:
        scores = predictor.evaluate(options.data or "", options)
    if arguments.json:
        print(json.dumps(scores))
    else:
        print(align([(name, _cell(value)) for name, value in scores.items()], numeric={1}))
    return 0


def _cell(value: float | None) -> str:
    if value is None:
        return "undefined"
    return f"{value:,}" if isinstance(value, int) else f"{value:.4f}"
