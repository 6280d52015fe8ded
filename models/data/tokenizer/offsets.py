"""Where each token lies in its text, which the `tokenizers` library no longer tells from 1.0 on.

Tokens are matched in order against the text, with both reduced to bytes that no normalizer
changes: without case or spaces. A token that matches nothing, such as `[UNK]`, gets the characters
between its neighbours.
"""

import functools
import json
import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from ..words import word_pattern
from .encoding import Tokenizer

_SEARCH_CHARACTERS = 512  # how far an unknown token may reach
_SLIP_BYTES = 12  # how much of the text a normalizer may have dropped
_UP_TO_SPACE = re.compile(r"\S+")
_INVISIBLE = ("Cc", "Cf", "Co", "Zs", "Zl", "Zp")
# A byte-level vocabulary writes the printable bytes as they are, and the others as "Ā", "ā"...
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): bytes([byte]) for byte in _PRINTABLE} | {
    chr(256 + number): bytes([byte])
    for number, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Offsets:
    """Locates the tokens of one tokenizer."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._model = tokenizer, tokenizer.definition["model"]
        self._is_byte_level = '"ByteLevel"' in json.dumps(tokenizer.definition.get("pre_tokenizer"))
        plain, separate, composed = tokenizer.encode(["a", "a\u0301", "\xe1"])
        self._drops_accents = separate == plain
        self._composes = self._is_byte_level and separate == composed
        self._reduced = functools.cache(self._reduced_text)
        self._piece = functools.cache(self._reduced_token)

    def __call__(self, text: str, ids: Sequence[int]) -> np.ndarray:
        """(tokens, 2): each one's first character and the one after its last.

        A token of spaces alone starts at the next word and ends with the one before.
        """
        parts = list(map(self._reduced, _composed(text) if self._composes else text))
        reduced = b"".join(parts)
        firsts = np.cumsum([0, *map(len, parts)])  # each character's first byte
        owners = np.append(np.repeat(np.arange(len(text)), np.diff(firsts)), len(text))

        def end_of(pattern: re.Pattern[str], byte: int) -> int:
            found = pattern.search(text, owners[byte])
            return firsts[found.end()] if found else byte

        def find(piece: bytes, byte: int, after_unknown: bool) -> int:
            if not after_unknown:
                return reduced.find(piece, byte, byte + _SLIP_BYTES + len(piece))
            # That one has whole characters, so the "e" in its "è" is no match. It has at least
            # one, which may be invisible.
            has_one = text[owners[byte - 1] + 1 if byte else 0 : owners[byte]].strip()
            places = firsts[owners[byte] + (not has_one) :][:_SEARCH_CHARACTERS]
            matches = (x for x in places if reduced.startswith(piece, x))
            return next((x for x in matches if x + len(piece) in firsts), -1)

        spans: list[list[int]] = []
        unmatched, done = 0, 0  # how many tokens at the end of `spans`, and how many bytes
        for token_id in ids:
            piece = self._piece(token_id)
            if piece is None and self._model["type"] == "WordPiece":  # whose [UNK] is a whole word
                piece = reduced[done : end_of(word_pattern(), done)]
            start = -1 if piece is None else find(piece, done, after_unknown=unmatched > 0)
            if unmatched and self._tokenizer.tokens[token_id].startswith("▁"):
                start = end_of(_UP_TO_SPACE, done)
            if start < 0 or piece is None:
                spans.append([done, len(reduced)])
                unmatched += 1
                continue
            for span in spans[len(spans) - unmatched :]:
                span[1] = start
            unmatched, done = 0, min(start + len(piece), len(reduced))
            spans.append([start, done])

        starts, ends = np.array(spans, int).reshape(-1, 2).T
        starts, ends = owners[starts], np.append(0, owners + 1)[ends]
        if (self._drops_accents or self._composes) and not text.isascii():
            letters = [i for i, x in enumerate(text) if unicodedata.category(x) != "Mn"]
            ends = np.array([*letters, len(text)])[np.searchsorted(letters, ends)]  # with accents
        return np.stack([starts, ends], axis=1).astype(np.int32)

    def _reduced_token(self, token_id: int) -> bytes | None:
        if token_id in (self._tokenizer.unknown_id, self._model.get("unk_id")):
            return None
        token = self._tokenizer.tokens[token_id]
        if self._is_byte_level:
            return b"".join(b"".join(_BYTES.get(x, x.encode()) for x in token).lower().split())
        prefix = self._model.get("continuing_subword_prefix") or ""
        return self._reduced_text(token.removeprefix(prefix))

    def _reduced_text(self, text: str) -> bytes:
        if self._is_byte_level:
            return text.encode().lower().strip()
        dropped = (*_INVISIBLE, "Mn") if self._drops_accents else _INVISIBLE
        plain = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", text).casefold())
        kept = (x for x in plain if unicodedata.category(x) not in dropped and x not in "▁\ufffd")
        return "".join(kept).encode()


def _composed(text: str) -> Sequence[str]:
    """What each character becomes in NFC: a letter takes in its accents, which become ""."""
    if unicodedata.is_normalized("NFC", text):
        return text
    parts, letter = [unicodedata.normalize("NFC", x) for x in text], 0
    for index in range(1, len(parts)):
        joined = unicodedata.normalize("NFC", parts[letter] + parts[index])
        if joined == parts[letter] + parts[index] and not unicodedata.combining(text[index]):
            letter = index
        else:
            parts[letter], parts[index] = joined, ""
    return parts
