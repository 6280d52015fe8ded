"""Labelled texts, or pairs of texts, from a training file and an optional evaluation file."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from .corpus import Piece, split_document
from .labels import MAX_CLASSES, Classes, without_labels
from .table import Row, Table


class LabelledTexts:
    """The training file's examples followed by the evaluation file's.

    Args:
        tables: The training file, and the evaluation file if there is one.
        text_columns: One column, or two for pairs.
        label_column: The column of the labels.
        ignore_labels: Rows with these labels are left out.
    """

    def __init__(
        self,
        tables: Sequence[Table] | Any,
        text_columns: Sequence[str] = ("text",),
        label_column: str = "label",
        ignore_labels: Collection[str] = (),
    ) -> None:
        if not isinstance(tables, Sequence):  # a run's Settings
            given = tables
            tables = [Table(x, given.read_options) for x in (given.data, given.eval_data) if x]
            text_columns = [name for name in (given.text_column, given.pair_column) if name]
            label_column, ignore_labels = given.label_column, given.ignore_label
        self._tables = tables
        self._columns = [*text_columns, label_column]
        self._ignore = sorted(ignore_labels)
        self.texts_per_example = len(text_columns)

        first_seen: dict[str, str] = {}
        labels_by_file: list[list[str]] = []
        for table in tables:
            labels_by_file.append([])
            for row in self._rows(table):
                label = str(row.values[-1])
                labels_by_file[-1].append(label)
                if label not in first_seen:
                    first_seen[label] = f"{table}, {row.place}"
                    if len(first_seen) > MAX_CLASSES:  # which is refused below
                        break

        stored_names = [x for x in tables[0].class_names(label_column) if x not in self._ignore]
        classes = Classes(Counter(labels_by_file[0]), first_seen, tables[0], stored_names)
        self.names = classes.names
        self.labels = np.array([classes.number(x) for xs in labels_by_file for x in xs], np.int32)
        self.in_training_file = len(labels_by_file[0])

    def __str__(self) -> str:
        return str(self._tables[0])

    def identity(self) -> object:
        return [[table.identity() for table in self._tables], self._columns, self._ignore]

    def pieces(self) -> Iterator[Piece]:
        for table in self._tables:
            for row in self._rows(table):
                for text in row.values[:-1]:
                    yield from split_document(str(text))

    def _rows(self, table: Table) -> Iterator[Row]:
        return without_labels(table.complete_rows(self._columns), self._ignore, table)
