"""A text's words, for a tagger."""

import functools
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Self

from .vocabulary import CHINESE

_ANYTHING = re.compile(".*", re.DOTALL)


class JoinedWords(str):
    """A text made of a file's own words with spaces between, which are not to be split further."""

    words: Sequence[str]

    def __new__(cls, words: Sequence[str]) -> Self:
        text = super().__new__(cls, " ".join(words))
        text.words = words
        return text


def find_words(text: str) -> list[re.Match[str]]:
    """BERT's words: each punctuation mark and each Chinese character is one of its own."""
    if not isinstance(text, JoinedWords):
        return list(word_pattern().finditer(text))
    found, start = [], 0
    for word in text.words:
        first, end = start + len(word) - len(word.lstrip()), start + len(word.rstrip())
        if first < end:
            found.append(next(_ANYTHING.finditer(text, first, end)))
        start += len(word) + 1
    return found


def spaced(words: Iterable[str]) -> list[str]:
    """Words as they would stand in a text. RoBERTa's tokens include the space before them."""
    return [f" {word}" if index else word for index, word in enumerate(words)]


def spaced_as_found(words: Sequence[re.Match[str]]) -> list[str]:
    """As `spaced`, with a space only where the text has one."""
    return [
        (" " if index and words[index - 1].end() < word.start() else "")
        + unicodedata.normalize("NFC", word[0])
        for index, word in enumerate(words)
    ]


@functools.cache
def word_pattern() -> re.Pattern[str]:
    marks = [c for c in map(chr, range(0x20000)) if unicodedata.category(c)[0] == "P"]
    alone = re.escape("".join(marks) + "$+<=>^`|~") + CHINESE  # BERT counts those signs too
    return re.compile(rf"[{alone}]|[^\s{alone}]+")
