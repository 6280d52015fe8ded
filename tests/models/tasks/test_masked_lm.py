import itertools
import math

import numpy as np
import pytest
from fp16gemm.models.data.token_cache import TokenStream
from fp16gemm.models.data.tokenizer import Tokenizer
from fp16gemm.models.data.vocabulary import SPECIAL_TOKENS
from fp16gemm.models.errors import InputError
from fp16gemm.models.tasks.masked_lm import MaskedWindows
from fp16gemm.models.tasks.task import DataOptions, draw

PAD, _, CLS, SEP, MASK = range(5)
SIZE = 5000
TOKENIZER = Tokenizer.from_vocabulary([*SPECIAL_TOKENS, *map(str, range(5, SIZE))])


def make_task(documents, **settings):
    tokens = np.array([token for document in documents for token in (*document, SEP, CLS)])
    counts = np.bincount([token for document in documents for token in document], minlength=SIZE)
    stream = TokenStream(tokens, np.flatnonzero(tokens == SEP), counts, "")
    return MaskedWindows(stream, TOKENIZER, DataOptions(**settings))


def unmasked(batch):
    rows = batch["token_ids"].copy()
    for row, places, labels in zip(rows, batch["masked_positions"], batch["labels"], strict=True):
        row[places[labels >= 0]] = labels[labels >= 0]
    return rows


def test_packing_keeps_every_token_once_and_documents_apart():
    fresh = itertools.count(5)
    lengths = np.random.default_rng(0).integers(0, 25, 300)
    documents = [list(itertools.islice(fresh, length)) for length in lengths]
    owner = {token: number for number, document in enumerate(documents) for token in document}
    task = make_task(documents, seq_len=16, batch_size=1)

    seen = []
    for batch in (*map(task.batch, range(task.size)), *task.eval_batches()):
        row, segments, positions = (
            unmasked(batch)[0],
            batch["segment_ids"][0],
            batch["positions"][0],
        )
        np.testing.assert_array_equal(segments == 0, row == PAD)
        for segment in set(segments) - {0}:
            first, *text, last = row[segments == segment]
            assert (first, last) == (CLS, SEP)
            assert len({owner[token] for token in text}) == 1
            assert positions[segments == segment].tolist() == list(range(len(text) + 2))
            seen += text
    assert sorted(seen) == sorted(owner)


def test_masking_is_15_percent_split_80_10_10():
    task = make_task([list(range(5, SIZE))] * 4, seq_len=128, batch_size=2000)
    batch = task.batch(0)
    used = batch["labels"] >= 0
    shown = np.take_along_axis(batch["token_ids"], batch["masked_positions"], 1)[used]
    labels = batch["labels"][used]
    assert batch["labels"].shape == (2000, 20)
    assert labels.min() >= 5 and shown.min() >= MASK
    assert len(labels) / (unmasked(batch) >= 5).sum() == pytest.approx(0.15, abs=0.003)
    assert (shown == MASK).mean() == pytest.approx(0.8, abs=0.01)
    assert (shown == labels).mean() == pytest.approx(0.1, abs=0.01)
    assert (batch["token_ids"] == MASK).sum() == (shown == MASK).sum()
    hits = np.bincount(batch["masked_positions"][used], minlength=128)[1:-1]
    assert hits.min() > 0.75 * hits.mean()


def test_the_seed_and_step_decide_a_batch_and_neither_moves_the_held_out_set():
    one, same, other = (make_task([range(5, SIZE)], seq_len=16, seed=s) for s in (1, 1, 2))
    one.batch(3)
    np.testing.assert_equal(one.batch(40), same.batch(40))
    assert (one.batch(40)["token_ids"] != other.batch(40)["token_ids"]).any()
    np.testing.assert_equal(list(one.eval_batches()), list(other.eval_batches()))


def test_each_epoch_is_a_new_shuffle_of_everything():
    first, second, third = np.concatenate([draw(20, 6, 0, s) for s in range(10)]).reshape(3, 20)
    assert sorted(first) == sorted(second) == sorted(third) == list(range(20))
    assert list(first) != list(second)


def test_the_unigram_baseline_is_the_entropy_of_independent_tokens():
    tokens = np.random.default_rng(0).choice([5, 6, 7], 600_000, p=[0.5, 0.25, 0.25])
    task = make_task([tokens.tolist()], held_out=0.2)
    assert task.facts["unigram_loss"] == pytest.approx(1.5 * math.log(2), abs=0.02)


def test_too_little_text_is_refused():
    with pytest.raises(InputError, match="only 3 tokens"):
        make_task([[5, 6, 7]])
