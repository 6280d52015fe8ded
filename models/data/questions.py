"""Questions with their contexts and answers, from SQuAD's JSON or from a table."""

import ast
import json
import logging
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..errors import InputError
from .list_cells import list_in_cell
from .table import ReadOptions, Row, Table, cell_text, locate, plain_name

log = logging.getLogger(__name__)

_STRUCTURED = re.compile(r"""\[?\s*\{\s*['"]""")  # a cell that holds objects as text
_LISTED = re.compile(r"""\[\s*(['"].*)?\]""", re.DOTALL)  # and one that holds a list of texts
_WRONG_ANSWERS = (
    'the answers must be a text, or like {"text": ["Quito"], "answer_start": [11]}, or empty'
)


class Question(NamedTuple):
    place: str  # the file and the line, for messages
    text: str
    context: str
    answers: tuple[str, ...]  # each is right; none, if the context does not tell
    span: tuple[int, int] | None  # the characters of the context that hold the first


def read_questions(path: str, options: ReadOptions, columns: Sequence[str]) -> Iterator[Question]:
    """A file's questions. Those that cannot be used as they stand are counted in warnings.

    Args:
        path: The file, or a table's shards.
        options: How to read it.
        columns: The names of the questions' column, the contexts' and the answers'.
    """
    table, kept = Table(path, options, keeps_line_ends=True), 0
    empty, absent, moved = (list[str]() for _ in range(3))
    for row in table.rows(columns[:2], verbatim=True):
        text, context, place = (
            str(row.values[0]).strip(),
            str(row.values[1]),
            f"{table}, {row.place}",
        )
        if not (text and context):
            empty.append(place)
            continue
        answers = _answers(row, columns[2], place)
        starts = [_find(answer, context, start) for answer, start in answers]
        if answers and max(starts) < 0:
            absent.append(place)
            continue
        span = None
        if answers:
            (answer, given), start = next(x for x in zip(answers, starts, strict=True) if x[1] >= 0)
            span = start, start + len(answer)
            moved += [place] if given not in (None, start) else []
        kept += 1
        yield Question(place, text, context, tuple(answer for answer, _ in answers), span)

    for places, message in [
        (empty, "left out %d question(s) that are empty or have no context"),
        (absent, "left out %d question(s) whose answer is not in the context"),
        (moved, "%d answer(s) are not at their answer_start, and are taken where they are nearest"),
    ]:
        if places:
            log.warning(f"{message} (the first: %s)", len(places), places[0])
    if not kept:
        raise InputError(f"{table} holds no question with its answer in its context")


def _find(answer: str, context: str, near: int | None) -> int:
    """Where the answer starts, or -1. Without an offset, "4" is first sought as a whole word."""
    if near is not None and near >= 0 and context.startswith(answer, near):
        return near
    found = list(re.finditer(re.escape(answer), context))
    if near is not None:
        return min((x.start() for x in found), key=lambda start: abs(start - near), default=-1)
    for match in found:
        if not re.search(
            r"\w", context[match.start() - 1 : match.start()] + context[match.end() :][:1]
        ):
            return match.start()
    return found[0].start() if found else -1


def _answers(row: Row, column: str, place: str) -> list[tuple[str, int | None]]:
    """Each answer without the spaces around it, and its offset if the row gives one."""
    cells = dict(zip(map(plain_name, row.names), row.cells, strict=False))
    if column == "answers" and column not in cells and "answer" in cells:
        column = "answer"
    if cell_text(cells.get("is_impossible"), False).lower() in ("true", "1", "1.0"):
        return []
    # A flattened table has answers.text beside answers.answer_start.
    starts = cells.get(
        plain_name(column).removesuffix("text") + "answer_start", cells.get("answer_start")
    )
    (index,) = locate(row.names, [column], place)
    try:
        pairs = _texts_and_starts(row.cells[index], starts, place)
        answers = [(cell_text(text, True), cell_text(start, False)) for text, start in pairs]
        return [
            (text.strip(), int(float(start)) + len(text) - len(text.lstrip()) if start else None)
            for text, start in answers
            if text.strip()
        ]
    except (ValueError, TypeError, KeyError, SyntaxError, RecursionError, OverflowError):
        raise InputError(f"{place}: {_WRONG_ANSWERS}") from None


def _texts_and_starts(cell: Any, starts: Any, place: str) -> list[tuple[object, object]]:
    if isinstance(cell, str) and _STRUCTURED.match(cell.strip()):
        cell = _parsed(cell.strip())
    if isinstance(cell, dict):
        cell, starts = cell["text"], cell.get("answer_start")
    elif isinstance(cell, list) and all(isinstance(answer, dict) for answer in cell):
        return [(answer["text"], answer.get("answer_start")) for answer in cell]
    elif isinstance(cell, str) and _LISTED.fullmatch(cell.strip()):
        cell = list(list_in_cell(cell.strip(), place, verbatim=True) or ())
        starts = list_in_cell(starts, place) if isinstance(starts, str) else starts
    if not isinstance(cell, list):
        return [(cell, starts)]
    return list(zip(cell, starts or [None] * len(cell), strict=True))


def _parsed(text: str) -> object:
    """JSON, or what pandas writes: Python, with `array([...], dtype=object)` for a list."""

    class WithoutArrays(ast.NodeTransformer):
        def visit_Call(self, node: ast.Call) -> ast.AST:
            return node.args[0] if ast.unparse(node.func) == "array" and node.args else node

    try:
        return json.loads(text)
    except ValueError:
        return ast.literal_eval(WithoutArrays().visit(ast.parse(text, mode="eval")))
