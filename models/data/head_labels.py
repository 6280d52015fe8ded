"""Which of a trained classifier's outputs a label in a file means."""

from collections import Counter
from collections.abc import Sequence

from ..errors import InputError, nearest_hint
from .labels import label_key


class HeadLabels:
    """Matches a label by its name, else by its name in any case, else as a class number.

    A number is a class number only where none of the head's own names is a number.

    Args:
        names: the head's.
        stored_names: the classes that a file lists, which name a head that has only numbers.

    Attributes:
        by_number: the classes that `number` has so far found by their number alone.
    """

    def __init__(self, names: Sequence[str], stored_names: Sequence[str] = ()) -> None:
        self.names = tuple(names)
        self.by_number: set[int] = set()
        keys = [label_key(name) for name in names]
        self._exact = {key: number for number, key in enumerate(keys)}
        folded = Counter(key.casefold() for key in keys)
        self._loose = {
            key.casefold(): number for number, key in enumerate(keys) if folded[key.casefold()] == 1
        }
        if not any(key.lstrip("-").replace(".", "", 1).isdecimal() for key in keys):
            self._loose |= {str(number): number for number in range(len(keys))}
        if all(name.removeprefix("LABEL_") == str(number) for number, name in enumerate(names)):
            stored = map(label_key, stored_names[: len(names)])
            self._loose |= {key.casefold(): number for number, key in enumerate(stored)}

    def find(self, label: str) -> int | None:
        """The index of `label` in `names`, or None."""
        if label in self._exact:
            return self._exact[label]
        key = label_key(label)
        return self._exact.get(key, self._loose.get(key.casefold()))

    def number(self, label: str) -> int:
        """As `find`, but a label that the head lacks is an error."""
        if (number := self.find(label)) is None:
            hint = nearest_hint(label, self.names)
            hint = hint if len(hint) < 200 else f"{hint[:200]}..."
            raise InputError(f"the model has no label {label[:60]!r}; {hint}")
        if label != self.names[number] and label_key(label) == str(number):
            self.by_number.add(number)
        return number
