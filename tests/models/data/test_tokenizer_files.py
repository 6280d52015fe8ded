import json

import numpy as np
import pytest
import tokenizers
from fp16gemm.models.data.tokenizer import Offsets, Tokenizer
from fp16gemm.models.encoders import FAMILIES
from fp16gemm.models.errors import InputError
from fp16gemm.models.tasks.examples import Examples

from tests.models.recorded import RECORDED, changed, names_in, read

CONFIG, WHOLE = "tokenizer_config.json", "tokenizer.json"


def load(folder, family="bert"):
    return Tokenizer.load(folder, FAMILIES[family].tokenizer_class)


@pytest.mark.parametrize("layout", names_in("tokenizers"))
def test_ids_are_transformers_also_after_a_save(tmp_path, layout):
    folder, texts = RECORDED / "tokenizers" / layout, read(RECORDED / "texts.json")
    expected, family = read(folder / "expected.json"), read(folder / "config.json")["model_type"]
    loaded = load(folder, family)
    loaded.save(tmp_path, 512)
    for tokenizer in loaded, load(tmp_path, family), Tokenizer.restore(tmp_path):
        assert tokenizer.encode(texts) == expected["ids"]

        pairs = [text for pair in zip(texts[:20], texts[20:40], strict=True) for text in pair]
        examples = Examples.from_ids(tokenizer.encode(pairs), 2, tokenizer, max_length=24)
        batch = examples.lay_out(np.arange(20)[:, None], 24)
        real = batch["segment_ids"] > 0
        assert batch["token_ids"][real].tolist() == [i for row in expected["pair_ids"] for i in row]
        if family != "distilbert":  # whose model has no token types
            types = np.concatenate(expected["pair_types"] or [[0]])
            assert (batch["token_types"][real] == types).all()


def test_an_added_token_is_one_token(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "tea", "##pot"]
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    (tmp_path / "added_tokens.json").write_text('{"teapot": 7}')
    assert load(tmp_path).encode(["tea Teapot"]) == [[5, 7]]
    (tmp_path / "added_tokens.json").write_text('{"teapot": 9}')
    with pytest.raises(InputError, match="'teapot' has id 9, but the vocabulary makes it 7"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("layout", "file", "fields", "cause"),
    [
        ("vocab_txt", CONFIG, {"tokenizer_class": "BertJapaneseTokenizer"}, "BertJapanese"),
        ("vocab_txt", CONFIG, {"auto_map": {"AutoTokenizer": ["a.B", None]}}, "auto_map"),
        ("vocab_txt", CONFIG, {"tokenizer_class": "XLMRobertaTokenizer"}, "no tokenizer.json"),
        ("vocab_txt", CONFIG, {"added_tokens_decoder": [1]}, "malformed"),
        ("vocab_txt", CONFIG, {"do_lower_case": "false"}, "do_lower_case='false'"),
        ("vocab_txt", CONFIG, {"model_max_length": "512"}, "model_max_length='512'"),
        ("vocab_txt", CONFIG, {"fast_tokenizer_files": ["a.json"]}, "fast_tokenizer_files"),
        ("vocab_txt", CONFIG, {"do_lower_case": None}, "do_lower_case=null; it must be true or"),
        ("vocab_txt", CONFIG, {"tokenize_chinese_chars": None}, "tokenize_chinese_chars=null"),
        ("vocab_txt", CONFIG, {"model_max_length": -1}, "model_max_length=-1"),
        ("vocab_txt", CONFIG, {"truncation_side": "middle"}, "truncation_side='middle'"),
        ("vocab_txt", CONFIG, {"model_input_names": "input_ids"}, "model_input_names"),
        ("vocab_txt", CONFIG, {"unk_token": "<new>"}, "unk_token '<new>' is not in"),
        ("vocab_txt", CONFIG, {"vocab": {"a": 0}}, "has vocab:"),
        ("deberta_uncased", CONFIG, {"split_by_punct": True}, "split_by_punct"),
        ("roberta", CONFIG, {}, "a BPE model, and BertTokenizer needs WordPiece"),
        ("generic_wordpiece", WHOLE, {"post_processor": None}, "post_processor"),
        ("generic_wordpiece", WHOLE, {"normalizer": {"type": "Newer"}}, "upgrade tokenizers"),
        ("class_overrules_file", WHOLE, {"pre_tokenizer": {"type": "Newer"}}, "upgrade tokenizers"),
        ("class_overrules_file", WHOLE, {"version": "9.0"}, "upgrade tokenizers"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(tmp_path, layout, file, fields, cause):
    changed(RECORDED / "tokenizers" / layout, tmp_path, file, **fields)
    with pytest.raises(InputError, match=cause):
        load(tmp_path)


@pytest.mark.parametrize("layout", ["class_overrules_file", "xlm-roberta", "roberta", "modernbert"])
def test_a_file_that_the_installed_library_wrote_is_read(tmp_path, layout):
    folder = changed(RECORDED / "tokenizers" / layout, tmp_path)
    tokenizers.Tokenizer.from_file(str(folder / WHOLE)).save(str(folder / WHOLE))
    tokenizer = load(folder, read(folder / "config.json")["model_type"])
    assert tokenizer.encode(read(RECORDED / "texts.json")) == read(folder / "expected.json")["ids"]


def test_a_save_keeps_the_options_that_are_not_used(tmp_path):
    options = {"padding_side": "left", "model_max_length": 100, "notes": {"by": "me"}}
    load(changed(RECORDED / "tokenizers" / "vocab_txt", tmp_path, CONFIG, **options)).save(
        tmp_path, 512
    )
    assert json.loads((tmp_path / CONFIG).read_text()).items() >= options.items()


def test_one_text_is_not_taken_for_a_list_of_letters():
    with pytest.raises(TypeError, match=r"\['good film'\]"):
        load(RECORDED / "tokenizers" / "vocab_txt").encode("good film")


@pytest.mark.parametrize(("split", "ids"), [(False, [8]), (True, [5, 6, 7])])
def test_split_special_tokens_makes_ones_own_markers_plain_text(tmp_path, split, ids):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "<", "url", ">"]
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    options = {"additional_special_tokens": ["<url>"], "split_special_tokens": split}
    (tmp_path / CONFIG).write_text(json.dumps(options))
    assert load(tmp_path).encode(["<url>"]) == [ids]


@pytest.mark.parametrize(
    ("options", "special_tokens_map", "text", "ids"),
    [
        ({}, {}, "film", [8]),
        ({"eos_token": "<url>"}, {}, "<url>", [9]),
        ({"model_specific_special_tokens": {"url_token": "<url>"}}, {}, "<url>", [9]),
        (
            {"additional_special_tokens": ["<"]},
            {"additional_special_tokens": ["<url>"]},
            "<url>",
            [5, 6, 7],
        ),
    ],
)
def test_files_edited_by_hand(tmp_path, options, special_tokens_map, text, ids):
    """As transformers 5.27 reads them."""
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "<", "url", ">", "film "]
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    (tmp_path / CONFIG).write_text(json.dumps(options))
    (tmp_path / "special_tokens_map.json").write_text(json.dumps(special_tokens_map))
    assert load(tmp_path).encode([text]) == [ids]


def test_a_field_that_transformers_no_longer_follows_is_named(tmp_path, caplog):
    load(changed(RECORDED / "tokenizers" / "vocab_txt", tmp_path, CONFIG, never_split=["a-b"]))
    assert "never_split" in caplog.text


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs", b"\n\x05\n\x01"])
def test_a_damaged_sentencepiece_model_is_refused(tmp_path, content):
    (tmp_path / "spm.model").write_bytes(content)
    with pytest.raises(InputError, match=r"spm\.model"):
        load(tmp_path, "deberta-v2")


@pytest.mark.parametrize("layout", read(RECORDED / "offsets.json"))
def test_each_token_is_found_where_transformers_has_it(layout):
    def letters(text, start, end):
        """The libraries differ on which token gets a space or an accent that is dropped."""
        return [index for index in range(start, end) if text[index].isalnum()]

    folder = RECORDED / "tokenizers" / layout
    tokenizer = load(folder, read(folder / "config.json")["model_type"])
    offsets, recorded = Offsets(tokenizer), read(RECORDED / "offsets.json")[layout]
    for text, expected in zip(read(RECORDED / "texts.json"), recorded, strict=False):
        (ids,) = tokenizer.encode([text])
        for token, ours, theirs in zip(ids, offsets(text, ids), expected, strict=True):
            if tokenizer.tokens[token] != "▁":  # which transformers gives the next letter
                assert letters(text, *ours) == letters(text, *theirs), text
