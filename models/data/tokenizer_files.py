"""A model's tokenizer files, read as transformers reads them.

transformers does not simply run `tokenizer.json`. Its BERT, RoBERTa and XLM-RoBERTa classes take
only the vocabulary from there, and build the rest from `tokenizer_config.json`. Added tokens come
from up to four files. The result here is one `tokenizer.json` that says it all.
"""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from ..errors import InputError
from ..storage import read_json

Json: TypeAlias = dict[str, Any]

FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
)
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
_SWITCHES = ("do_lower_case", "strip_accents", "tokenize_chinese_chars", "add_prefix_space")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def _wordpiece(file: Json, options: Json, ids: dict[str, int]) -> Json:
    return {
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": options.get("tokenize_chinese_chars", True),
            "strip_accents": options.get("strip_accents"),
            "lowercase": options.get("do_lower_case", True),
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


def _byte_level_bpe(file: Json, options: Json, ids: dict[str, int]) -> Json:
    spaces = {
        "add_prefix_space": options.get("add_prefix_space", False),
        "trim_offsets": options.get("trim_offsets", True),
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


def _unigram(file: Json, options: Json, ids: dict[str, int]) -> Json:
    normalizer = file.get("normalizer") or {}
    steps = normalizer.get("normalizers", [normalizer])
    scheme = "always" if options.get("add_prefix_space", True) else "never"
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": True}
    return {
        "normalizer": next((step for step in steps if step.get("type") == "Precompiled"), None),
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [{"type": "WhitespaceSplit"}, metaspace],
        },
        "model": {"type": "Unigram", "unk_id": 3, "vocab": file["model"]["vocab"]},
        "post_processor": {
            "type": "RobertaProcessing",
            **_markers(options["bos_token"], options["eos_token"], ids),
            "add_prefix_space": False,
            "trim_offsets": False,
        },
        "decoder": metaspace,
    }


def _as_written(file: Json, options: Json, ids: dict[str, int]) -> Json:
    if file["model"].get("dropout"):
        raise InputError("tokenizer.json has BPE dropout, which draws tokens at random; remove it")
    return file


def _markers(start: str, end: str, ids: dict[str, int]) -> Json:
    return {"sep": [end, ids[end]], "cls": [start, ids[start]]}


class _TokenizerClass(NamedTuple):
    model: str | None  # the kind of model that it needs in tokenizer.json
    special_tokens: dict[str, str]
    pipeline: Callable[[Json, Json, dict[str, int]], Json]


_CLASSES = {
    "BertTokenizer": _TokenizerClass("WordPiece", BERT_TOKENS, _wordpiece),
    "DistilBertTokenizer": _TokenizerClass("WordPiece", BERT_TOKENS, _wordpiece),
    "RobertaTokenizer": _TokenizerClass("BPE", _ROBERTA_TOKENS, _byte_level_bpe),
    "XLMRobertaTokenizer": _TokenizerClass("Unigram", _ROBERTA_TOKENS, _unigram),
    GENERIC_CLASS: _TokenizerClass(None, {}, _as_written),
}


def read_tokenizer(
    folder: Path, default_class: str, config_class: str | None
) -> tuple[Json, Json, Json | None]:
    """Read the tokenizer files in `folder`.

    Returns:
        The contents of a `tokenizer.json` and a `tokenizer_config.json` that mean the same, and
        the folder's own `tokenizer.json` if its steps were replaced, for the library to check.
    """
    options = _optional_json(folder / "tokenizer_config.json")
    _check_options(options)
    name = _class_name(options.get("tokenizer_class") or config_class, default_class)
    if (folder / "tokenizer.json").exists():
        file = read_json(folder / "tokenizer.json")
        file["model"].setdefault("type", _model_type(file["model"]))  # old files leave it out
    else:
        file = {"model": _vocabulary_files(folder, name)}
    kind, needed = file["model"]["type"], _CLASSES[name].model
    if needed not in (None, kind):
        raise InputError(f"tokenizer.json holds a {kind} model, and {name} needs {needed}")
    if direction := (file.get("truncation") or {}).get("direction"):
        options.setdefault("truncation_side", direction.lower())
    if padding := file.get("padding"):
        options.setdefault("pad_token", padding["pad_token"])

    definition, options = build(name, file, *_added_tokens(folder, file, options, name))
    if needed is None or "version" not in file:
        return definition, options, None
    model = file["model"]
    if kind == "Unigram":  # whose whole vocabulary takes seconds to compile
        model = model | {"vocab": model["vocab"][:1], "unk_id": 0}
    replaced: Json = file | {
        "model": model,
        "added_tokens": [],
        "padding": None,
        "truncation": None,
    }
    return definition, options, replaced


def build(name: str, file: Json, options: Json, added: Iterable[Json]) -> tuple[Json, Json]:
    """A whole `tokenizer.json` and `tokenizer_config.json`, as transformers' class builds them.

    Args:
        name: that class.
        file: a `tokenizer.json`, or only its `model`.
        options: a `tokenizer_config.json`.
        added: the added tokens in the order of their ids, each with its `id` and `content`.
    """
    options = _CLASSES[name].special_tokens | options | {"tokenizer_class": name}
    ids = token_ids({"model": file["model"], "added_tokens": []})
    tokens: dict[str, Json] = {}
    for token in added:
        number = ids.setdefault(token["content"], len(ids))
        if number != token["id"]:
            raise InputError(
                f"the added token {token['content']!r} has id {token['id']}, but the vocabulary "
                f"makes it {number}; these files do not belong together"
            )
        tokens[token["content"]] = _whole_token(token, number)
    for named in _named_tokens(options):
        if (content := _content(named)) not in tokens:
            flags = named if isinstance(named, dict) else {"content": content}
            number = ids.setdefault(content, len(ids))
            tokens[content] = _whole_token(flags | {"special": True}, number)

    options = {key: _plain_option(key, value) for key, value in options.items()}
    pipeline = _CLASSES[name].pipeline(file, options, ids)
    in_order = sorted(tokens.values(), key=lambda token: token["id"])
    return {"version": "1.0"} | pipeline | {"added_tokens": in_order}, options


def token_ids(definition: Json) -> dict[str, int]:
    """Each token's id in a `tokenizer.json`."""
    vocabulary = definition["model"]["vocab"]
    if isinstance(vocabulary, list):  # Unigram's pairs of a token and its score
        vocabulary = {token: number for number, (token, _) in enumerate(vocabulary)}
    return vocabulary | {token["content"]: token["id"] for token in definition["added_tokens"]}


def _check_options(options: Json) -> None:
    if "auto_map" in options:
        raise InputError("the tokenizer is code of its own (auto_map), which is never run")
    if options.get("fast_tokenizer_files"):
        raise InputError("fast_tokenizer_files is unsupported; only tokenizer.json is read")
    for key in _SWITCHES:
        if not isinstance(options.get(key), bool | None):
            raise InputError(
                f"tokenizer_config.json has {key}={options[key]!r}; it must be true or false"
            )
    for key in "model_max_length", "max_len":
        if not isinstance(options.get(key), int | float | None):
            raise InputError(
                f"tokenizer_config.json has {key}={options[key]!r}; it must be a number"
            )


def _class_name(given: str | None, default: str) -> str:
    name = (given or default).removesuffix("Fast")
    if name in ("PreTrainedTokenizer", "TokenizersBackend"):
        return GENERIC_CLASS
    if name not in _CLASSES:
        raise InputError(f"the tokenizer_class {given} is none of {', '.join(_CLASSES)}")
    # transformers overrules the files of a family that has no class of its own.
    return GENERIC_CLASS if default == GENERIC_CLASS else name


def _model_type(model: Json) -> str:
    if "merges" in model:
        return "BPE"
    return "Unigram" if isinstance(model["vocab"], list) else "WordPiece"


def _vocabulary_files(folder: Path, name: str) -> Json:
    """The model of a tokenizer that was saved without a `tokenizer.json`."""

    def lines(file: str) -> list[str]:
        return (folder / file).read_text("utf-8").removesuffix("\n").split("\n")

    kind = _CLASSES[name].model
    if kind == "WordPiece" and (folder / "vocab.txt").exists():
        return {"type": kind, "vocab": {x.rstrip(): i for i, x in enumerate(lines("vocab.txt"))}}
    if kind == "BPE" and (folder / "vocab.json").exists() and (folder / "merges.txt").exists():
        merges = [line for line in lines("merges.txt") if line and not line.startswith("#version")]
        return {"type": kind, "vocab": read_json(folder / "vocab.json"), "merges": merges}
    others = {"WordPiece": " and no vocab.txt", "BPE": " and no vocab.json with merges.txt"}
    raise InputError(
        f"no tokenizer.json{others.get(kind or '', '')}; "
        "transformers' AutoTokenizer writes one with save_pretrained"
    )


def _added_tokens(folder: Path, file: Json, options: Json, name: str) -> tuple[Json, list[Json]]:
    """The options with the special tokens' names, and the added tokens of all files."""
    options = dict(options)
    in_file = {token["id"]: token for token in file.get("added_tokens", ())}
    if "added_tokens_decoder" in options:  # since transformers 4.34, the one place for them
        listed = {int(key): token for key, token in options.pop("added_tokens_decoder").items()}
        added = (in_file if name == GENERIC_CLASS else {}) | listed
    else:
        # The map overrules the config, except for this list.
        own = {key: options[key] for key in ["additional_special_tokens"] if key in options}
        options |= _optional_json(folder / "special_tokens_map.json") | own
        special = {_content(token) for token in _named_tokens(options)}
        added = {
            number: {"content": content, "special": content in special}
            for content, number in _optional_json(folder / "added_tokens.json").items()
        } | in_file
    return options, [added[number] | {"id": number} for number in sorted(added)]


def _named_tokens(options: Json) -> list[str | Json]:
    """The special tokens that the options name, in the order in which transformers adds them."""
    roles = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
    keys = [f"{role}_token" for role in roles]
    keys += [key for key in options if key.endswith("_token") and key not in keys]
    extra = options.get("extra_special_tokens") or options.get("additional_special_tokens") or []
    extra = list(extra.values()) if isinstance(extra, dict) else extra
    return [token for token in [*map(options.get, keys), *extra] if isinstance(token, str | dict)]


def _content(token: str | Json) -> str:
    return token if isinstance(token, str) else token["content"]


def _whole_token(token: Json, number: int) -> Json:
    defaults = {"normalized": not token.get("special", False)}
    flags = {flag: bool((defaults | token).get(flag)) for flag in _TOKEN_FLAGS}
    return {"id": number, "content": token["content"], **flags}


def _plain_option(key: str, value: Any) -> Any:
    """A token by its text alone, since its flags are now among the added tokens."""
    if key.endswith("_token") and isinstance(value, dict):
        return _content(value)
    if key.endswith("_special_tokens") and isinstance(value, list):
        return list(map(_content, value))
    return value


def _optional_json(path: Path) -> Json:
    return read_json(path) if path.exists() else {}
