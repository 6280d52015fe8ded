"""A question beside each stretch of its context, which may be longer than a model reads."""

import itertools
import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .tokenizer import Offsets, Tokenizer

log = logging.getLogger(__name__)

_OVERLAP = 128  # tokens that neighbouring windows share, as in BERT's paper
_TEXTS_AT_ONCE = 1024


class Window(NamedTuple):
    question: int  # its number
    lead: int  # how many tokens stand before the context's, special ones included
    offsets: np.ndarray  # (tokens, 2): the characters of the context's tokens that it holds


def distinct_texts(rows: Sequence[Sequence[str]]) -> list[str]:
    return list(dict.fromkeys(itertools.chain.from_iterable(rows)))


class Windows(list[Window]):
    """The windows of all questions, in order. Together, a question's hold its whole context.

    Args:
        rows: each question with its context.
        tokenizer: the model's.
        max_length: the most tokens in a window, of which a question may take half.
        ids: those of each of `distinct_texts(rows)`, if they are tokenized already.

    Attributes:
        tokens: the ids of all texts, with each only once.
        starts, lengths: (windows, 2), where its question and its context lie in `tokens`.
        truncated: how many questions were cut.
    """

    def __init__(
        self,
        rows: Sequence[Sequence[str]],
        tokenizer: Tokenizer,
        max_length: int,
        ids: Sequence[np.ndarray] = (),
    ) -> None:
        texts = distinct_texts(rows)
        ids = ids or [
            np.array(own, np.int32)
            for start in range(0, len(texts), _TEXTS_AT_ONCE)
            for own in tokenizer.encode(texts[start : start + _TEXTS_AT_ONCE])
        ]
        self.tokens = np.concatenate(ids, dtype=np.int32)
        ids_of = dict(zip(texts, ids, strict=True))
        start_of = dict(zip(texts, itertools.accumulate(map(len, ids), initial=0), strict=False))
        locate, contexts = Offsets(tokenizer), {context for _, context in rows}
        offsets = {context: locate(context, ids_of[context].tolist()) for context in contexts}

        separators = tokenizer.pair_layout.separators
        room, starts, lengths = max_length - 2 - separators, [], []
        self.truncated = 0
        for number, (question, context) in enumerate(rows):
            asked = min(len(ids_of[question]), room // 2)
            self.truncated += asked < len(ids_of[question])
            width, count = room - asked, len(ids_of[context])
            overlap = min(_OVERLAP, width // 2)
            for first in range(0, max(count - overlap, 1), width - overlap):
                own = offsets[context][first : first + width]
                self.append(Window(number, 1 + asked + separators, own))
                starts.append((start_of[question], start_of[context] + first))
                lengths.append((asked, len(own)))
        self.starts, self.lengths = np.array(starts), np.array(lengths)
        if self.truncated:
            log.warning(
                "truncated %d question(s) to half of --seq-len %d", self.truncated, max_length
            )
