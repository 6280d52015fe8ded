"""transformers' tokenizer classes: the steps that each builds around a vocabulary."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from ...errors import InputError

Json: TypeAlias = dict[str, Any]

BERT_TOKENS = {
    "pad_token": "[PAD]",
    "unk_token": "[UNK]",
    "cls_token": "[CLS]",
    "sep_token": "[SEP]",
    "mask_token": "[MASK]",
}
_ROBERTA_TOKENS = {
    "bos_token": "<s>",
    "pad_token": "<pad>",
    "eos_token": "</s>",
    "unk_token": "<unk>",
    "cls_token": "<s>",
    "sep_token": "</s>",
    "mask_token": "<mask>",
}
GENERIC_CLASS = "PreTrainedTokenizerFast"  # runs tokenizer.json as it is


def _wordpiece(file: Json, options: Json, ids: dict[str, int]) -> Json:
    if options["unk_token"] not in file["model"]["vocab"]:
        raise InputError(f"the unk_token {options['unk_token']!r} is not in the vocabulary")
    return {
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": _switch(options, "tokenize_chinese_chars", True),
            "strip_accents": options.get("strip_accents"),
            "lowercase": _switch(options, "do_lower_case", True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {
            "type": "WordPiece",
            "unk_token": options["unk_token"],
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": file["model"]["vocab"],
        },
        "post_processor": {
            "type": "BertProcessing",
            **_markers(options["cls_token"], options["sep_token"], ids),
        },
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    }


def _mpnet(file: Json, options: Json, ids: dict[str, int]) -> Json:
    markers = _roberta_markers(options["cls_token"], options["sep_token"], ids)
    return _wordpiece(file, options, ids) | {"post_processor": markers}


def _byte_level_bpe(file: Json, options: Json, ids: dict[str, int]) -> Json:
    spaces = {
        "add_prefix_space": _switch(options, "add_prefix_space", False),
        "trim_offsets": _switch(options, "trim_offsets", True),
    }
    return {
        "normalizer": None,
        "pre_tokenizer": {"type": "ByteLevel", "use_regex": True, **spaces},
        "model": {
            "type": "BPE",
            "continuing_subword_prefix": "",
            "end_of_word_suffix": "",
            "vocab": file["model"]["vocab"],
            "merges": file["model"]["merges"],
        },
        "post_processor": {
            "type": "RobertaProcessing",
            **_markers(options["cls_token"], options["sep_token"], ids),
            **spaces,
        },
        "decoder": {"type": "ByteLevel", **spaces},
    }


def _xlm_roberta(file: Json, options: Json, ids: dict[str, int], unknown_id: int = 3) -> Json:
    metaspace = _metaspace("always" if options.get("add_prefix_space", True) else "never")
    return {
        "normalizer": _character_map(file),
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [{"type": "WhitespaceSplit"}, metaspace],
        },
        "model": {"type": "Unigram", "unk_id": unknown_id, "vocab": file["model"]["vocab"]},
        "post_processor": _roberta_markers(options["bos_token"], options["eos_token"], ids),
        "decoder": metaspace,
    }


def _camembert(file: Json, options: Json, ids: dict[str, int]) -> Json:
    return _xlm_roberta(file, options, ids, _first_id(file, options["unk_token"], 0))


def _deberta(file: Json, options: Json, ids: dict[str, int]) -> Json:
    def to_space(pattern: str) -> Json:
        return {"type": "Replace", "pattern": {"Regex": pattern}, "content": " "}

    strip = {"type": "Strip", "strip_left": False, "strip_right": True}
    steps = [to_space(r"\s{2,}|[\n\r\t]"), {"type": "NFC"}, strip]
    if character_map := _character_map(file):
        steps = [character_map, strip, to_space(" {2,}")]
    lower = [{"type": "Lowercase"}] if options.get("do_lower_case") else []
    metaspace = _metaspace("always" if options.get("add_prefix_space", True) else "first")
    unknown_id = _first_id(file, options["unk_token"], options.get("unk_id", 1))
    return {
        "normalizer": {"type": "Sequence", "normalizers": lower + steps},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [metaspace]},
        "model": {"type": "Unigram", "unk_id": unknown_id, "vocab": file["model"]["vocab"]},
        "post_processor": {
            "type": "BertProcessing",
            **_markers(options["cls_token"], options["sep_token"], ids),
        },
        "decoder": metaspace,
    }


def _as_written(file: Json, options: Json, ids: dict[str, int]) -> Json:
    if file["model"].get("dropout"):
        raise InputError("tokenizer.json has BPE dropout, which draws tokens at random; remove it")
    return file


def _markers(start: str, end: str, ids: dict[str, int]) -> Json:
    return {"sep": [end, ids[end]], "cls": [start, ids[start]]}


def _roberta_markers(start: str, end: str, ids: dict[str, int]) -> Json:
    spaces = {"add_prefix_space": False, "trim_offsets": False}
    return {"type": "RobertaProcessing", **_markers(start, end, ids), **spaces}


def _metaspace(scheme: str) -> Json:
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": True}


def _character_map(file: Json) -> Json | None:
    """SentencePiece's own normalizer, which is all that these classes keep of the file's."""
    normalizer = file.get("normalizer") or {}
    steps = normalizer.get("normalizers", [normalizer])
    return next((step for step in steps if step.get("type") == "Precompiled"), None)


def _first_id(file: Json, token: str, default: int) -> int:
    return next((i for i, (x, _) in enumerate(file["model"]["vocab"]) if x == token), default)


def _switch(options: Json, key: str, default: bool) -> bool:
    if (value := options.get(key, default)) is None:
        raise InputError(f"tokenizer_config.json has {key}=null; it must be true or false")
    return value


class TokenizerClass(NamedTuple):
    model: str | None  # the kind of model that it needs in tokenizer.json
    special_tokens: dict[str, str]
    pipeline: Callable[[Json, Json, dict[str, int]], Json]
    has_token_types: bool = False


_DEBERTA_TOKENS = BERT_TOKENS | {"bos_token": "[CLS]", "eos_token": "[SEP]"}

CLASSES = {
    "BertTokenizer": TokenizerClass("WordPiece", BERT_TOKENS, _wordpiece, has_token_types=True),
    "DistilBertTokenizer": TokenizerClass("WordPiece", BERT_TOKENS, _wordpiece),
    "MPNetTokenizer": TokenizerClass("WordPiece", _ROBERTA_TOKENS | {"unk_token": "[UNK]"}, _mpnet),
    "RobertaTokenizer": TokenizerClass("BPE", _ROBERTA_TOKENS, _byte_level_bpe),
    "XLMRobertaTokenizer": TokenizerClass("Unigram", _ROBERTA_TOKENS, _xlm_roberta),
    "CamembertTokenizer": TokenizerClass("Unigram", _ROBERTA_TOKENS, _camembert),
    "DebertaV2Tokenizer": TokenizerClass(
        "Unigram", _DEBERTA_TOKENS, _deberta, has_token_types=True
    ),
    GENERIC_CLASS: TokenizerClass(None, {}, _as_written),
}
