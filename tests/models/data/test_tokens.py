import os

import numpy as np
import pytest
from fp16gemm.models.data.corpus import Corpus
from fp16gemm.models.data.token_cache import learn_tokenizer, tokenize
from fp16gemm.models.data.tokenizer import Tokenizer
from fp16gemm.models.data.vocabulary import SPECIAL_TOKENS, learn_vocabulary


def test_the_most_frequent_pairs_merge_first():
    # ##u ##g occurs 20 times, then ##u ##n 16 times, h ##ug 15 times and p ##un 12 times.
    text = "hug " * 10 + "pug " * 5 + "pun " * 12 + "bun " * 4 + "hugs " * 5
    vocabulary = learn_vocabulary([text], 16)
    assert vocabulary[:5] == list(SPECIAL_TOKENS)
    assert set(vocabulary[5:12]) == {"h", "p", "b", "##u", "##g", "##n", "##s"}
    assert vocabulary[12:] == ["##ug", "##un", "hug", "pun"]


def test_ties_do_not_depend_on_the_order_of_the_text():
    texts = ["ab ab", "cd cd", "ef ef"]
    assert learn_vocabulary(texts, 13) == learn_vocabulary(texts[::-1], 13)


def test_a_learned_vocabulary_covers_its_text_as_the_tokenizer_splits_it():
    text = "Crème BRÛLÉE costs $3.50; it's “nice”—ΟΔΟΣ, Привет 你好 한국어 x\u200by a_b ✅"
    tokenizer = Tokenizer.from_vocabulary(learn_vocabulary([text, text], 300))
    tokens = [tokenizer.tokens[i] for i in tokenizer.encode([text])[0]]
    assert tokens[:7] == ["creme", "brulee", "costs", "$", "3", ".", "50"]
    assert not [token for token in tokens if token == "[UNK]" or token.startswith("##")]
    assert tokenizer.size == 300


def test_a_word_too_rare_to_be_counted_can_still_be_spelled():
    many = " ".join(map(str, range(130_000)))
    tokenizer = Tokenizer.from_vocabulary(learn_vocabulary([f"{many} жук"], 40))
    assert [tokenizer.tokens[i] for i in tokenizer.encode(["жук"])[0]] == ["ж", "##у", "##к"]


def test_special_tokens_in_a_text_are_plain_text():
    tokenizer = Tokenizer.from_vocabulary([*SPECIAL_TOKENS, "[", "]", "sep"])
    assert tokenizer.encode(["[SEP]"]) == [[5, 7, 6]]


def test_padding_and_truncation_in_a_tokenizer_file_are_ignored():
    definition = Tokenizer.from_vocabulary([*SPECIAL_TOKENS, "a"]).definition
    cut = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    assert Tokenizer(definition | {"truncation": cut}).encode(["a a a a"]) == [[5] * 4]


@pytest.mark.parametrize(("lowercase", "expected"), [("true", 5), ("false", 6)])
def test_a_vocabulary_file_keeps_its_casing_through_a_save(tmp_path, lowercase, expected):
    (tmp_path / "vocab.txt").write_text("\n".join([*SPECIAL_TOKENS, "cat", "Cat"]) + "\n")
    (tmp_path / "tokenizer_config.json").write_text(f'{{"do_lower_case": {lowercase}}}')
    (tmp_path / "saved").mkdir()
    Tokenizer.load(tmp_path).save(tmp_path / "saved", 512)
    assert Tokenizer.load(tmp_path / "saved").encode(["Cat"]) == [[expected]]


class TestCache:
    tokenizer = Tokenizer.from_vocabulary([*SPECIAL_TOKENS, "a", "b"])

    def stream(self, path):
        return tokenize(Corpus([str(path)], "text", None), self.tokenizer, path.parent / "cache")

    def test_layout(self, tmp_path, caplog):
        (tmp_path / "a.txt").write_text("a b\n\nb z")
        stream = self.stream(tmp_path / "a.txt")
        assert isinstance(stream.tokens, np.memmap)
        assert stream.tokens.tolist() == [5, 6, 3, 2, 6, 1, 3, 2]
        assert stream.ends.tolist() == [2, 6]
        assert stream.counts.tolist() == [0, 1, 0, 0, 0, 1, 2]
        assert "1 of 4 tokens are outside the vocabulary" in caplog.text

    def test_a_second_run_reads_no_text_but_hears_the_warnings(self, tmp_path, caplog, monkeypatch):
        path = tmp_path / "a.jsonl"
        path.write_text('{"text": "a b"}\n{"text": null}\n')
        corpus = Corpus([str(path)], "text", None)
        self.stream(path)
        learned = learn_tokenizer(corpus, 20, tmp_path)
        caplog.clear()
        monkeypatch.setattr(Corpus, "pieces", lambda _: iter(()))
        assert self.stream(path).tokens.tolist() == [5, 6, 3, 2]
        assert "left out 1 row" in caplog.text
        assert learn_tokenizer(corpus, 20, tmp_path).tokens == learned.tokens

    def test_an_edited_file_or_a_cut_cache_is_tokenized_again(self, tmp_path):
        path = tmp_path / "a.txt"
        path.write_text("a a")
        self.stream(path)
        os.truncate(next(tmp_path.rglob("tokens.bin")), 2)
        assert self.stream(path).tokens.tolist() == [5, 5, 3, 2]
        path.write_text("b b b")
        assert self.stream(path).tokens.tolist() == [6, 6, 6, 3, 2]

    @pytest.mark.parametrize("name", ["tokens.bin", "ends.bin", "entry.json", "checksums.json"])
    def test_a_file_that_is_zeroed_at_its_size_is_built_again(self, tmp_path, name):
        (tmp_path / "a.txt").write_text("a b")
        self.stream(tmp_path / "a.txt")
        (file,) = tmp_path.rglob(name)
        file.write_bytes(bytes(file.stat().st_size))
        stream = self.stream(tmp_path / "a.txt")
        assert (stream.tokens.tolist(), stream.ends.tolist()) == ([5, 6, 3, 2], [2])

    def test_an_edit_that_keeps_the_size_and_the_date_is_seen(self, tmp_path):
        for text, ids in ("a b", [5, 6]), ("b a", [6, 5]):
            (tmp_path / "a.txt").write_text(text)
            os.utime(tmp_path / "a.txt", (0, 0))
            assert self.stream(tmp_path / "a.txt").tokens.tolist()[:2] == ids


def test_a_learned_vocabulary_has_its_padding_where_the_family_needs_it(tmp_path):
    (tmp_path / "a.txt").write_text("a b")
    tokenizer = learn_tokenizer(Corpus([str(tmp_path / "a.txt")], "text"), 20, tmp_path, pad_id=1)
    assert (tokenizer.pad_id, tokenizer.unknown_id, tokenizer.size) == (1, 0, 20)
