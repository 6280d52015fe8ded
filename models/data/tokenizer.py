"""BERT's WordPiece tokenizer, on the `tokenizers` library before and after its 1.0."""

import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import tokenizers

from ..errors import InputError
from ..storage import read_json, write_json
from .vocabulary import SPECIAL_TOKENS


class Tokenizer:
    """Turns text into token ids. It never pads or truncates, and adds no special tokens."""

    def __init__(self, definition: dict[str, Any]) -> None:
        """`definition` is the content of a `tokenizer.json`."""
        # Published files may ask for both: all-MiniLM-L6-v2 would cut every text to 128 tokens.
        self.definition = definition | {"padding": None, "truncation": None}
        ids = dict(definition["model"]["vocab"])
        ids.update((token["content"], token["id"]) for token in definition["added_tokens"])
        if missing := [token for token in SPECIAL_TOKENS if token not in ids]:
            raise InputError(f"the tokenizer is not BERT's: it lacks {', '.join(missing)}")
        self.pad_id, self.unknown_id, self.cls_id, self.sep_id, self.mask_id = (
            int(ids[token]) for token in SPECIAL_TOKENS
        )
        self.tokens: dict[int, str] = {number: token for token, number in ids.items()}
        self.size = max(self.tokens) + 1

    @classmethod
    def from_vocabulary(
        cls,
        vocabulary: Sequence[str],
        lowercase: bool = True,
        strip_accents: bool | None = None,
        split_chinese: bool = True,
    ) -> Self:
        ids = {token: number for number, token in enumerate(vocabulary)}
        special = [token for token in SPECIAL_TOKENS if token in ids]
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        return cls(
            {
                "version": "1.0",
                "added_tokens": [
                    {"id": ids[token], "content": token, "special": True, **flags}
                    for token in special
                ],
                "normalizer": {
                    "type": "BertNormalizer",
                    "clean_text": True,
                    "handle_chinese_chars": split_chinese,
                    "strip_accents": strip_accents,
                    "lowercase": lowercase,
                },
                "pre_tokenizer": {"type": "BertPreTokenizer"},
                "model": {
                    "type": "WordPiece",
                    "unk_token": "[UNK]",
                    "continuing_subword_prefix": "##",
                    "max_input_chars_per_word": 100,
                    "vocab": ids,
                },
                "post_processor": {
                    "type": "BertProcessing",
                    "sep": ["[SEP]", ids.get("[SEP]")],
                    "cls": ["[CLS]", ids.get("[CLS]")],
                },
                "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
            }
        )

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Read `tokenizer.json`, or else `vocab.txt`, with the casing that transformers uses."""
        options_file = folder / "tokenizer_config.json"
        options = read_json(options_file) if options_file.exists() else {}
        if (folder / "tokenizer.json").exists():
            definition = read_json(folder / "tokenizer.json")
            model = definition.get("model", {})
            if "max_input_chars_per_word" not in model:
                raise InputError(f"{folder}: the tokenizer is {model.get('type')}, not WordPiece")
            model["type"] = "WordPiece"  # old files leave it out
            if "do_lower_case" in options and "lowercase" in (definition["normalizer"] or {}):
                definition["normalizer"]["lowercase"] = options["do_lower_case"]
            return cls(definition)
        if not (folder / "vocab.txt").exists():
            raise InputError(f"{folder} has no tokenizer: neither tokenizer.json nor vocab.txt")
        return cls.from_vocabulary(
            (folder / "vocab.txt").read_text("utf-8").removesuffix("\n").split("\n"),
            options.get("do_lower_case", True),
            options.get("strip_accents"),
            options.get("tokenize_chinese_chars", True),
        )

    def save(self, folder: Path, max_length: int) -> None:
        normalizer = self.definition["normalizer"] or {}
        options = {
            "tokenizer_class": "BertTokenizer",
            "do_lower_case": normalizer.get("lowercase", False),
            "strip_accents": normalizer.get("strip_accents"),
            "tokenize_chinese_chars": normalizer.get("handle_chinese_chars", True),
            "model_max_length": max_length,
        }
        write_json(folder / "tokenizer.json", self.definition)
        write_json(folder / "tokenizer_config.json", options)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of each text. A "[SEP]" or "[MASK]" in it is ordinary text, not that token."""
        return [list(encoding.ids) for encoding in self._encode_batch(list(texts))]

    @functools.cached_property
    def _encode_batch(self) -> Any:
        backend: Any = tokenizers.Tokenizer.from_str(json.dumps(self.definition))
        if hasattr(backend, "compile"):  # tokenizers 1.0
            encode = backend.compile().encode_batch
            return functools.partial(encode, add_special_tokens=False, encode_special_tokens=True)
        backend.encode_special_tokens = True
        return functools.partial(backend.encode_batch_fast, add_special_tokens=False)
