"""Write a trained model's answer for each row of a file, as JSON Lines or beside the rows."""

import argparse
import functools
import itertools
import json
import logging
import operator
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from ..data.table import Row
from ..data.texts import read_texts
from ..errors import InputError
from ..tasks.tagging import Tagging
from .console import Parser, run_command
from .model_flags import add_model_flags, loaded_predictor
from .output_file import Answer, Column, OutputFile, numbered

log = logging.getLogger(__name__)


def main(argv: list[str]) -> int:
    parser = Parser("predict", __doc__)
    parser.set_defaults(json=True)  # messages stay out of standard output
    add_model_flags(parser)
    parser.add_argument(
        "--output",
        metavar="FILE",
        help="a .jsonl, .json, .csv, .tsv or .parquet file (default: standard output)",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the --output file")
    return run_command(parser, argv, _command)


def _command(arguments: argparse.Namespace) -> int:
    data, output = Path(os.path.expanduser(arguments.data)), None
    if not (data.exists() or "*" in str(data)):  # which must not wait for a download
        raise InputError(f"{data}: no such file")
    if arguments.output:
        output = OutputFile(Path(os.path.expanduser(arguments.output)), data, arguments.overwrite)
    with loaded_predictor(arguments) as predictor:
        options = predictor.options
        rows = functools.partial(
            read_texts,
            *(data, options.read_options, options.text_columns, options.label_column),
            tags=predictor.labels if isinstance(predictor.task, Tagging) else None,
            has_columns=bool(arguments.columns)
            or getattr(arguments, "text_column", None) not in (None, "text"),
            verbatim=predictor.task.verbatim,
        )
        count, columns = _survey(rows())  # a bad row is found before anything compiles
        answers = predictor.predict(rows(), operator.attrgetter("values"), count)
        if output is None:
            return _print(answers)
        output.write(answers, columns, predictor.prediction_keys)
    log.info("wrote %s row(s) to %s", f"{count:,}", output.path)
    return 0


def _survey(rows: Iterable[Row]) -> tuple[int, list[Column]]:
    """The number of rows, and every column that any of them has."""
    count, names = 0, None
    columns: dict[Column, None] = {}
    for row in rows:
        count += 1
        if row.names != names:
            names = row.names
            columns |= dict.fromkeys(numbered(tuple(names)))
    if not count:
        raise InputError("the --data file is empty")
    return count, list(columns)


def _print(answers: Iterable[Answer]) -> int:
    lines = (json.dumps(prediction) + "\n" for _, prediction in answers)
    try:
        while block := "".join(itertools.islice(lines, 256)):  # each write is flushed
            sys.stdout.write(block)
    except BrokenPipeError:  # `| head` has seen enough; Python would flush again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0
