"""From the labels in a file to a model's classes, with a word about each that may be a slip."""

import decimal
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from ..errors import InputError
from .table import Row

log = logging.getLogger(__name__)

MAX_CLASSES = 100_000

_NUMBER = re.compile(r"[+-]?(\d{1,18}(\.\d{0,18})?|\.\d{1,18})([eE][+-]\d\d)?", re.ASCII)
_WHOLE_NUMBER = re.compile(r"(-?\d{1,18})(?:\.0+|,0{1,2})?")  # 1,000 may be a thousand
_FRACTION = re.compile(r"[+-]?\d*[.,]\d+")
# How spreadsheets, R, pandas and databases write a missing value. "None" is often a real class.
_NO_VALUE = {"n/a", "na", "nan", "null", "?"}
_MAYBE_NO_VALUE = {*_NO_VALUE, "-", "--", "–", "—", ".", "n.a."}
# No person names a class so. "NA" may be North America, and "nan" the language Min Nan.
_SURELY_NO_VALUE = re.compile(r"NaT|NaN|<NA>|#N/A|\\N|\(null\)|#[A-Z/0]+[!?]")


def label_key(label: str) -> str:
    """One spelling for labels that differ only in how they were saved: 1, 1.000 and 01."""
    label = _tidy(label)
    return _plain_number(label) if _NUMBER.fullmatch(label) else label


def without_labels(rows: Iterable[Row], ignore: Collection[str], source: object) -> Iterator[Row]:
    """The rows whose last value is not in `ignore`. The others are counted in a warning."""
    if not ignore:
        yield from rows
        return
    left_out = dict.fromkeys(map(label_key, ignore), 0)
    kept = 0
    for row in rows:
        label = row.values[-1]
        if isinstance(label, str) and (key := label_key(label)) in left_out:
            left_out[key] += 1
        else:
            kept += 1
            yield row
    if not kept:
        raise InputError(f"{source}: --ignore-label leaves no rows")
    counts = ", ".join(f"{count:,} labelled {key!r}" for key, count in left_out.items())
    log.warning("%s: left out for --ignore-label: %s", source, counts)


class Classes:
    """A training file's classes. Doubtful labels are refused, or named in a warning.

    Args:
        counts: How often the training file has each label, as it is spelled there.
        first_seen: For each label of the training and the evaluation file, its first place.
        source: The training file, for messages.
        stored_names: The classes that the file itself lists, which then give the order.
    """

    def __init__(
        self,
        counts: Mapping[str, int],
        first_seen: Mapping[str, str],
        source: object,
        stored_names: Sequence[str] = (),
    ) -> None:
        if len(counts) > MAX_CLASSES:
            raise InputError(
                f"{source} has more than the limit of {MAX_CLASSES:,} different labels; "
                "check --label-column, or use --task regress for a score"
            )
        self._keys = {label: label_key(label) for label in (*stored_names, *counts, *first_seen)}
        by_key: Counter[str] = Counter()
        spellings: dict[str, set[str]] = {}
        for label in (*stored_names, *counts):
            spellings.setdefault(self._keys[label], set()).add(_tidy(label))
        for label, count in counts.items():
            by_key[self._keys[label]] += count
        places: dict[str, str] = {}
        for label, place in first_seen.items():
            places.setdefault(self._keys[label], place)

        if not stored_names:
            _check_spelling(places)
        if len(by_key) == 1:
            raise InputError(
                f"{source}: every row has the label {next(iter(counts))!r}; two classes are needed"
            )
        for key, place in places.items():
            if key not in spellings:
                raise InputError(
                    f"{place}: the label {key!r} is not in the training file; "
                    "--ignore-label leaves such rows out"
                )
        if not stored_names:
            _warn_of_missing_values(by_key, source)
            _warn_of_scores(by_key, spellings, source)

        # A code such as 007 keeps its zeros, unless the file also writes it without them.
        names = [min(sorted(forms), key=len) for forms in spellings.values()]
        if not stored_names:
            names.sort(key=int if all(map(_WHOLE_NUMBER.fullmatch, names)) else str)
        self.names = tuple(names)
        self._numbers = {label_key(name): number for number, name in enumerate(names)}

    def number(self, label: str) -> int:
        """The index in `names` of a label, in any of its spellings."""
        return self._numbers[self._keys.get(label) or label_key(label)]


def _plain_number(label: str) -> str:
    number = decimal.Decimal(label).normalize(decimal.Context(prec=40))
    return f"{number:f}" if number else "0"


def _tidy(label: str) -> str:
    label = " ".join(unicodedata.normalize("NFKC", label).split())
    label = re.sub(r"^\u2212(?=\d)", "-", label)  # a typeset minus
    if "e" in label.lower() and _NUMBER.fullmatch(label):  # as NumPy's savetxt writes 1
        label = _plain_number(label)
    whole = _WHOLE_NUMBER.fullmatch(label)
    return whole[1] if whole else label


def _check_spelling(places: Mapping[str, str]) -> None:
    """Refuse labels that are surely slips, since each would quietly become a class."""
    spellings: dict[str, str] = {}
    for label, place in places.items():
        other = spellings.setdefault(label.casefold().rstrip(".") or label, label)
        if other != label:
            raise InputError(
                f"{place}: the label {label!r} is nearly {other!r} ({places[other]}); "
                "spell them alike, or clearly apart"
            )
    words = [label for label in places if not _NUMBER.fullmatch(label)]
    among_numbers = len(words) < len(places) and {word.casefold() for word in words} <= _NO_VALUE
    for word in words:
        if among_numbers or _SURELY_NO_VALUE.fullmatch(word):
            raise InputError(
                f"{places[word]}: the label {word!r} looks like a missing value; "
                f"label the row, or leave such rows out with --ignore-label '{word}'"
            )


def _warn_of_missing_values(counts: Mapping[str, int], source: object) -> None:
    numbers = [label for label in counts if _NUMBER.fullmatch(label)]
    negative = [label for label in numbers if label.startswith("-")]
    for label, count in counts.items():
        if label in negative:  # -1 beside 0 and 1, or -100; but not -1 and 1, or -2 to 2
            doubtful = len(negative) == 1 and len(numbers) > 2
        elif len(numbers) == len(counts) - 1 > 1:  # the only word
            doubtful = not _NUMBER.fullmatch(label)
        elif label in ("-", "--") and "+" in counts:
            doubtful = False
        else:
            doubtful = label.casefold() in _MAYBE_NO_VALUE
        if doubtful:
            log.warning(
                "%s: the label %r of %d row(s) is read as a class; if it means that they have no "
                "label, add --ignore-label=%r",
                *(source, label[:60], count, label[:60]),
            )


def _warn_of_scores(
    counts: Mapping[str, int], spellings: Mapping[str, set[str]], source: object
) -> None:
    singles = [label for label, count in counts.items() if count == 1]
    if singles:
        message = "%s: %d label(s) have only one example, such as %r"
        log.warning(message, source, len(singles), singles[0][:60])
    if not all(_NUMBER.fullmatch(label) or _FRACTION.fullmatch(label) for label in counts):
        return
    fractions = [label for label in counts if _FRACTION.fullmatch(label)]
    if len(counts) > 2 and (fractions or len(singles) > max(len(counts) / 2, 10)):
        log.warning(
            "%s: the labels are %d different numbers, and each is read as a class; "
            "for a score, use --task regress",
            *(source, len(counts)),
        )
    if merged := [sorted(spellings[label]) for label in fractions if len(spellings[label]) > 1]:
        log.warning("%s: labels such as %r and %r are read as one", source, *merged[0][:2])
