"""Learns a WordPiece vocabulary, the same one every time.

The trainer in `tokenizers` breaks ties by hash order, so two runs on one text get different
vocabularies and their losses cannot be compared. This one merges the most frequent pair of
pieces, as that trainer does, and breaks ties alphabetically.
"""

import heapq
import itertools
import re
import sys
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable

SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")

_MAX_WORD_CHARACTERS = 100  # WordPiece reads longer ones as [UNK]
CHINESE = "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002fa1f"  # ranges, for a regex
_CHINESE = re.compile(f"[{CHINESE}]")

Pair = tuple[str, str]


def learn_vocabulary(texts: Iterable[str], size: int) -> list[str]:
    """Return `size` uncased tokens. `[unusedN]` fills up what the text is too small to give."""
    # Rarer words than these would earn no token, and would make memory grow with the corpus.
    common = max(3 * size, 30_000)
    counts = _count_words(texts, limit=4 * common)
    letters: Counter[str] = Counter()
    for word, count in counts.items():
        for letter in _letters(word):
            letters[letter] += count
    alphabet = sorted(letters, key=lambda letter: (-letters[letter], letter))
    vocabulary = dict.fromkeys([*SPECIAL_TOKENS, *alphabet][:size])

    kept = counts.most_common(common)
    merges = _merges([_letters(word) for word, _ in kept], [count for _, count in kept])
    fillers = (f"[unused{i}]" for i in itertools.count())
    candidates = itertools.chain(merges, fillers)
    while len(vocabulary) < size:
        vocabulary[next(candidates)] = None
    return list(vocabulary)


def _letters(word: str) -> list[str]:
    return [word[0], *(sys.intern(f"##{letter}") for letter in word[1:])]


def _count_words(texts: Iterable[str], limit: int) -> Counter[str]:
    """Whenever there are more than `limit` different words, the rarer half is forgotten."""
    chunks: Counter[str] = Counter()
    characters: set[str] = set()
    for text in texts:
        # Chinese has no spaces, so each of its lines would count as one rare word.
        chunks.update((text if text.isascii() else _CHINESE.sub(r" \g<0> ", text)).split())
        if len(chunks) > limit:
            characters.update("".join(chunks))
            chunks = Counter(dict(chunks.most_common(limit // 2)))
    # Forgotten words can still be spelled: "xx" puts both x and ##x into the alphabet.
    chunks.update(2 * character for character in sorted(characters))
    words: Counter[str] = Counter()
    for chunk, count in chunks.items():
        for word in _bert_words(chunk):
            if len(word) <= _MAX_WORD_CHARACTERS:
                words[word] += count
    return words


def _bert_words(chunk: str) -> list[str]:
    """Lower-case, drop accents and control codes, and set punctuation apart, as BERT does."""
    if chunk.isascii() and chunk.isalnum():
        return [chunk.lower()]
    spaced = []
    for character in unicodedata.normalize("NFD", chunk):
        category = unicodedata.category(character)
        if category == "Mn" or category[0] == "C":
            continue
        punctuation = category[0] == "P" or (character.isascii() and not character.isalnum())
        spaced.append(f" {character} " if punctuation else character.lower())
    return "".join(spaced).split()


def _merges(words: list[list[str]], frequencies: list[int]) -> Iterable[str]:
    """Merge the most frequent pair in `words`, in place, and yield it, until none repeats."""
    counts: Counter[Pair] = Counter()
    holders: defaultdict[Pair, set[int]] = defaultdict(set)
    for index, word in enumerate(words):
        for pair in itertools.pairwise(word):
            counts[pair] += frequencies[index]
            holders[pair].add(index)
    queue = [(-count, pair) for pair, count in counts.items()]
    heapq.heapify(queue)

    while queue:
        negated_count, best = heapq.heappop(queue)
        if counts[best] != -negated_count:  # an outdated entry
            continue
        if counts[best] < 2:
            return
        merged = best[0] + best[1].removeprefix("##")
        changes: Counter[Pair] = Counter()
        for index in holders.pop(best):
            for pair in itertools.pairwise(words[index]):
                changes[pair] -= frequencies[index]
            words[index] = _replace(words[index], best, merged)
            for pair in itertools.pairwise(words[index]):
                changes[pair] += frequencies[index]
                holders[pair].add(index)
        for pair, change in changes.items():
            if change:
                counts[pair] += change
                heapq.heappush(queue, (-counts[pair], pair))
        yield merged


def _replace(word: list[str], pair: Pair, merged: str) -> list[str]:
    result: list[str] = []
    for piece in word:
        if result and piece == pair[1] and result[-1] == pair[0]:
            result[-1] = merged
        else:
            result.append(piece)
    return result
