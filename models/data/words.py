"""A text's words, for a tagger."""

import functools
import re
import unicodedata
from collections.abc import Iterable, Sequence

from .vocabulary import CHINESE


class JoinedWords(str):
    """A text made of a file's own words with spaces between, which are not to be split further."""


def find_words(text: str) -> list[re.Match[str]]:
    """BERT's words: each punctuation mark and each Chinese character is one of its own."""
    return list(re.finditer(r"\S+" if isinstance(text, JoinedWords) else _word_pattern(), text))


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
def _word_pattern() -> re.Pattern[str]:
    marks = [c for c in map(chr, range(0x20000)) if unicodedata.category(c)[0] == "P"]
    alone = re.escape("".join(marks) + "$+<=>^`|~") + CHINESE  # BERT counts those signs too
    return re.compile(rf"[{alone}]|[^\s{alone}]+")
