"""A table in any dialect comes back as it was written, or is refused."""

import csv
import random
import re

import pytest
from fp16gemm.models.data.table import ReadOptions, Table
from fp16gemm.models.errors import InputError

WORDS = ["cat", "naïve", "15", "Привет", "text", "it's", "\\", " ", " ", ",", ";", "|", '"', '"']
LAYOUTS = [["text"], ["text", "label"], ["label", "text"], ["id", "text", "second", "label"]]
TABLES = 400


def random_table(rng, pieces, layouts=LAYOUTS):
    names = rng.choice(layouts)
    pieces = rng.sample(pieces, rng.randint(2, len(pieces)))  # so that some kinds are rare

    def cell(name, number):
        if name in ("id", "label"):
            return number if name == "id" else rng.choice([0, 1, "good"])
        return "".join(rng.choices(pieces, k=rng.randint(1, 7))).strip() or "blank"

    return names, [[cell(name, i) for name in names] for i in range(rng.choice([1, 3, 12]))]


def comes_back(path, names, rows, **options):
    """False if the file is refused."""
    wanted = [name for name in ("text", "second", "label") if name in names]
    try:
        read = [row.values for row in Table(path, ReadOptions(**options)).rows(wanted)]
    except InputError:
        return False
    expected = [tuple(str(row[names.index(name)]) for name in wanted) for row in rows]
    assert read == expected, path.read_bytes()
    return True


def write_with_csv(path, names, rows, separator, quoting, line_end, encoding):
    with path.open("w", newline="", encoding=encoding) as file:
        writer = csv.writer(file, delimiter=separator, quoting=quoting, lineterminator=line_end)
        writer.writerows([names, *rows])


def write_with_pandas(path, names, rows, separator, quoting, line_end, encoding):
    frame = pytest.importorskip("pandas").DataFrame(rows, columns=names)
    options = {"quoting": quoting, "lineterminator": line_end, "encoding": encoding}
    frame.to_csv(path, sep=separator, index=len(rows) == 3, **options)


@pytest.mark.parametrize("write", [write_with_csv, write_with_pandas])
def test_a_table_from_a_csv_writer(tmp_path, write):
    rng, accepted = random.Random(0), 0
    for _ in range(TABLES):
        names, rows = random_table(rng, [*WORDS, "\t", "\n"])
        separator = rng.choice(",\t\t;|" if len(names) > 1 else ",\t")
        path = tmp_path / ("a.tsv" if separator == "\t" else "a.csv")
        quoting = rng.choice([csv.QUOTE_MINIMAL] * 2 + [csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])
        encoding = rng.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16"])
        write(path, names, rows, separator, quoting, rng.choice(["\n", "\r\n"]), encoding)
        accepted += comes_back(path, names, rows)
        assert comes_back(path, names, rows, quoting="csv")
    assert accepted > 0.98 * TABLES


def could_be_from_a_csv_writer(text):
    """A writer given `a"b` makes `"a""b"`, and nothing can tell a text that is just that."""
    quoted_field = r'(?<![^\t\n])"([^"\n]|"")*"(?![^\t\n])'
    return '"' in text and '"' not in re.sub(quoted_field, "", text)


@pytest.mark.parametrize("has_header", [True, False])
def test_a_glue_file_with_stray_quotes(tmp_path, has_header):
    rng, accepted, path = random.Random(1), 0, tmp_path / "a.tsv"
    for _ in range(TABLES):
        names, rows = random_table(rng, WORDS, LAYOUTS[1:])
        lines = ["\t".join(map(str, row)) for row in [names] * has_header + rows]
        path.write_text("\n".join(lines) + rng.choice(["", "\n", "\t\n"]), "utf-8")
        header = () if has_header else tuple(names)
        assert comes_back(path, names, rows, header=header, quoting="none")
        if not could_be_from_a_csv_writer(path.read_text("utf-8")):
            accepted += comes_back(path, names, rows, header=header)
    assert accepted > 0.95 * TABLES
