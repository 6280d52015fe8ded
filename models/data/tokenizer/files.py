"""A model's tokenizer files, read as transformers reads them.

transformers does not simply run `tokenizer.json`. The class of each family takes
only the vocabulary from there, and build the rest from `tokenizer_config.json`. Added tokens come
from up to four files. The result here is one `tokenizer.json` that says it all.
"""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ...errors import InputError
from ...storage import read_json
from .classes import CLASSES, GENERIC_CLASS, Json
from .sentencepiece import read_sentencepiece

log = logging.getLogger(__name__)

FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "spm.model",
)
_SWITCHES = (
    "do_lower_case",
    "strip_accents",
    "tokenize_chinese_chars",
    "add_prefix_space",
    "split_special_tokens",
)
# Fields of tokenizer_config.json that change the ids in transformers, unless empty or false.
_UNSUPPORTED = {
    "auto_map": "the tokenizer is code of its own, which is never run",
    **dict.fromkeys(
        ("fast_tokenizer_files", "gguf_file", "init_inputs", "vocab", "merges"),
        "the vocabulary is read from the usual files only",
    ),
    "split_by_punct": "tokenizers 1.0 cannot split at punctuation before SentencePiece",
    "fix_mistral_regex": "put the mended pattern in tokenizer.json",
    "sanitize_control_tokens": "remove those tokens from the texts",
}
# Fields that only the tokenizers of transformers 4 that were written in Python followed.
_OUTDATED = {"never_split": None, "do_basic_tokenize": True, "sp_model_kwargs": None}
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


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
        file = _vocabulary_files(folder, name)
    kind, needed = file["model"]["type"], CLASSES[name].model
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
    options = CLASSES[name].special_tokens | options | {"tokenizer_class": name}
    ids = token_ids({"model": file["model"], "added_tokens": []})
    # A Unigram vocabulary is a list, in which a token may stand twice, as CamemBERT's <unk> does.
    twice = len(file["model"]["vocab"]) - len(ids)
    tokens: dict[str, Json] = {}
    for token in added:
        number = ids.setdefault(token["content"], len(ids) + twice)
        if number != token["id"] and not (twice and token["id"] < number):
            raise InputError(
                f"the added token {token['content']!r} has id {token['id']}, but the vocabulary "
                f"makes it {number}; these files do not belong together"
            )
        tokens[token["content"]] = _whole_token(token, number)
    for named in _named_tokens(options):
        if (content := _content(named)) not in tokens:
            flags = named if isinstance(named, dict) else {"content": content}
            number = ids.setdefault(content, len(ids) + twice)
            tokens[content] = _whole_token(flags | {"special": True}, number)

    options = {key: _plain_option(key, value) for key, value in options.items()}
    pipeline = CLASSES[name].pipeline(file, options, ids)
    in_order = sorted(tokens.values(), key=lambda token: token["id"])
    return {"version": "1.0"} | pipeline | {"added_tokens": in_order}, options


def token_ids(definition: Json) -> dict[str, int]:
    """Each token's id in a `tokenizer.json`."""
    vocabulary = definition["model"]["vocab"]
    if isinstance(vocabulary, list):  # Unigram's pairs of a token and its score
        vocabulary = {token: number for number, (token, _) in enumerate(vocabulary)}
    return vocabulary | {token["content"]: token["id"] for token in definition["added_tokens"]}


def _check_options(options: Json) -> None:
    def refuse(key: str, wanted: str) -> None:
        raise InputError(f"tokenizer_config.json has {key}={options[key]!r}; it must be {wanted}")

    for key, reason in _UNSUPPORTED.items():
        if options.get(key):
            raise InputError(f"tokenizer_config.json has {key}: {reason}")
    for key in _SWITCHES:
        if not isinstance(options.get(key), bool | None):
            refuse(key, "true or false")
    for key in "model_max_length", "max_len":
        limit = options.get(key)
        if limit is not None and not (isinstance(limit, int | float) and limit >= 3):
            refuse(key, "a number from 3")
    if options.get("truncation_side", "left") not in ("left", "right"):
        refuse("truncation_side", '"left" or "right"')
    if not isinstance(options.get("model_input_names", []), list):
        refuse("model_input_names", "a list")
    for key, default in _OUTDATED.items():
        if key in options and bool(options[key]) != bool(default):
            log.warning("tokenizer_config.json has %s, which transformers 5 and we pass over", key)


def _class_name(given: str | None, default: str) -> str:
    name = (given or default).removesuffix("Fast")
    if name in ("PreTrainedTokenizer", "TokenizersBackend"):
        return GENERIC_CLASS
    if name == "ElectraTokenizer":  # which was BERT's under another name
        return "BertTokenizer"
    if name not in CLASSES:
        raise InputError(f"the tokenizer_class {given} is none of {', '.join(CLASSES)}")
    # transformers overrules the files of a family that has no class of its own.
    return GENERIC_CLASS if default == GENERIC_CLASS else name


def _model_type(model: Json) -> str:
    if "merges" in model:
        return "BPE"
    return "Unigram" if isinstance(model["vocab"], list) else "WordPiece"


def _vocabulary_files(folder: Path, name: str) -> Json:
    """What stands in for the `tokenizer.json` of a tokenizer that was saved without one."""

    def lines(file: str) -> list[str]:
        return (folder / file).read_text("utf-8").removesuffix("\n").split("\n")

    kind = CLASSES[name].model
    if name == "DebertaV2Tokenizer" and (folder / "spm.model").exists():
        return read_sentencepiece(folder / "spm.model")
    if kind == "WordPiece" and (folder / "vocab.txt").exists():
        vocabulary = {token.rstrip(): number for number, token in enumerate(lines("vocab.txt"))}
        return {"model": {"type": kind, "vocab": vocabulary}}
    if kind == "BPE" and (folder / "vocab.json").exists() and (folder / "merges.txt").exists():
        merges = [line for line in lines("merges.txt") if line and not line.startswith("#version")]
        return {
            "model": {"type": kind, "vocab": read_json(folder / "vocab.json"), "merges": merges}
        }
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
    extra, older = options.get("extra_special_tokens"), options.get("additional_special_tokens")
    by_role = options.get("model_specific_special_tokens") or {}
    if isinstance(extra, dict):
        by_role, extra = extra or by_role, None
    extra = [*by_role.values(), *(extra or older or ())]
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
