"""Text to token ids, on the `tokenizers` library before and after its 1.0."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import tokenizers

from ...errors import InputError
from ...storage import read_json, write_json
from .classes import BERT_TOKENS, CLASSES, Json
from .files import build, read_tokenizer, token_ids


class PairLayout(NamedTuple):
    """What stands between the texts of a pair, and the second's token type."""

    separators: int  # 1 in `[CLS] a [SEP] b [SEP]`, 2 in `<s> a </s></s> b </s>`
    second_type: int


class Tokenizer:
    """Turns text into token ids. It never pads or truncates, and adds no special tokens.

    Attributes:
        cls_id: the token that starts a sequence, `[CLS]` or `<s>`.
        sep_id: the token that ends a text, `[SEP]` or `</s>`.
        pad_id: the token for padding.
        mask_id: the token that a masked LM fills, or None if there is none.
        unknown_id: the token for what the vocabulary cannot spell, or None.
        tokens: each id's token.
        size: one more than the largest id.
    """

    def __init__(self, definition: Json, options: Json | None = None) -> None:
        """Takes the contents of a `tokenizer.json` and of its `tokenizer_config.json`."""
        # Published files may ask for both: all-MiniLM-L6-v2 would cut every text to 128 tokens.
        self.definition: Json = definition | {"padding": None, "truncation": None}
        self.options = options or {"tokenizer_class": "BertTokenizer"}
        self._backend = _Backend(_with_markers_read(self.definition, self.options))

        ids = token_ids(definition)
        self.tokens: dict[int, str] = {number: token for token, number in ids.items()}
        self.size = max(self.tokens) + 1
        self.cls_id, self.sep_id, self.pair_layout = self._layout()
        names = BERT_TOKENS | self.options
        if names["pad_token"] not in ids:
            raise InputError(f"the tokenizer has no token for padding ({names['pad_token']})")
        self.pad_id = ids[names["pad_token"]]
        self.mask_id = ids.get(names["mask_token"])
        self.unknown_id = ids.get(names["unk_token"])
        self.truncates_left = self.options.get("truncation_side") == "left"

    @classmethod
    def from_vocabulary(cls, vocabulary: Sequence[str]) -> Self:
        """BERT's uncased tokenizer for these tokens, which include its five special ones."""
        options = {"do_lower_case": True, "strip_accents": None, "tokenize_chinese_chars": True}
        vocab = {token: number for number, token in enumerate(vocabulary)}
        return cls(*build("BertTokenizer", {"model": {"vocab": vocab}}, options, []))

    @classmethod
    def load(
        cls, folder: Path, default_class: str = "BertTokenizer", config_class: str | None = None
    ) -> Self:
        """The tokenizer that transformers makes of the files in `folder`.

        Args:
            folder: a model's folder.
            default_class: transformers' class to follow where the files name none.
            config_class: the class that the model's `config.json` names, if any.
        """
        try:
            definition, options, as_written = read_tokenizer(folder, default_class, config_class)
            if as_written:
                _Backend(as_written)  # raises if the library does not know a part of it
            return cls(definition, options)
        except InputError as error:
            raise InputError(f"{folder}: {error}") from None
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            raise InputError(f"{folder}: the tokenizer's files are malformed: {error!r}") from None

    @classmethod
    def restore(cls, folder: Path) -> Self:
        """Exactly the tokenizer that `save` wrote into a checkpoint."""
        names = ("tokenizer.json", "tokenizer_config.json")
        return cls(*(read_json(folder / name) for name in names))

    def save(self, folder: Path, max_length: int) -> None:
        """Write the files that transformers reads, for a model of `max_length` tokens."""
        options = self.options | {"model_max_length": self.max_length(max_length)}
        write_json(folder / "tokenizer.json", self.definition)
        write_json(folder / "tokenizer_config.json", options)

    def max_length(self, model_limit: int) -> int:
        """The most tokens that both these files and the model allow."""
        own = self.options.get("model_max_length") or self.options.get("max_len") or model_limit
        return int(min(own, model_limit))

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of each text. A "[SEP]" or "[MASK]" in it is ordinary text, not that token."""
        if isinstance(texts, str | bytes):
            raise TypeError(f"encode takes a list of texts; for one, write [{texts[:30]!r}]")
        return [list(encoding.ids) for encoding in self._backend.encode(list(texts), False)]

    def spelling(self, token_id: int) -> str:
        """A token for a reader: "Paris" for RoBERTa's "ĠParis", and "##s" as it is."""
        token = self.tokens.get(token_id, "")
        if self.definition["model"].get("type") == "WordPiece":
            return token
        return self._backend.decode([token_id], skip_special_tokens=False).strip() or token

    def strips_space_before(self, token_id: int) -> bool:
        """Whether this special token takes the space before it along, as RoBERTa's mask does."""
        added = self.definition["added_tokens"]
        return any(token["id"] == token_id and token.get("lstrip") for token in added)

    def _layout(self) -> tuple[int, int, PairLayout]:
        """The start token, the end token and a pair's layout, read off two encoded samples."""
        (text,) = self.encode(["a"])
        single, pair = self._backend.encode(["a", ("a", "a")], True)
        ids = list(single.ids)
        separators = len(pair.ids) - 2 * len(text) - 2
        if len(ids) == len(text) + 2 and separators in (1, 2):
            start, end = ids[0], ids[-1]
            first, second = [start, *text, *[end] * separators], [*text, end]
            types = [0] * len(first) + [pair.type_ids[-1]] * len(second)
            if list(pair.ids) == first + second and list(pair.type_ids) == types:
                own = CLASSES.get(self.options.get("tokenizer_class", ""))
                usual = ["token_type_ids"] if own and own.has_token_types else []
                inputs = self.options.get("model_input_names", usual)
                second_type = types[-1] if "token_type_ids" in inputs else 0
                return start, end, PairLayout(separators, second_type)
        shown = " ".join(self.tokens[number] for number in pair.ids)
        raise InputError(
            f"the tokenizer's post_processor makes a pair into `{shown}`; "
            "only `[CLS] a [SEP] b [SEP]` and `<s> a </s></s> b </s>` are supported"
        )


def _with_markers_read(definition: Json, options: Mapping[str, Any]) -> Json:
    """Makes a user's own special tokens, such as "<url>", ordinary ones that are read from text."""
    if "cls_token" not in options:  # nothing says which tokens give a sequence its structure
        return definition
    if options.get("split_special_tokens"):  # transformers then reads none from a text
        return definition
    roles = [*BERT_TOKENS]
    if (definition.get("post_processor") or {}).get("type") != "BertProcessing":
        roles += ["bos_token", "eos_token"]
    structural = {options.get(role) for role in roles}
    added = [
        token | {"special": token["content"] in structural} for token in definition["added_tokens"]
    ]
    return definition | {"added_tokens": added}


class _Backend:
    """One interface to the library, whose 1.0 compiles a tokenizer before it encodes."""

    def __init__(self, definition: Json) -> None:
        try:
            tokenizer: Any = tokenizers.Tokenizer.from_str(json.dumps(definition))
            self._compiled = hasattr(tokenizer, "compile")
            self._tokenizer = tokenizer.compile() if self._compiled else tokenizer
        except Exception as error:  # before 1.0, the library raises Exception itself
            raise InputError(
                f"tokenizers {tokenizers.__version__} cannot read this tokenizer.json ({error}); "
                "if a newer version wrote it, run `pip install --upgrade tokenizers`, and for a "
                "step that 1.0 dropped, `pip install 'tokenizers<1'`"
            ) from None
        if not self._compiled:
            self._tokenizer.encode_special_tokens = True
        self.decode: Callable[..., str] = self._tokenizer.decode

    def encode(self, inputs: list[Any], add_special_tokens: bool) -> list[tokenizers.Encoding]:
        """Each input is a text or a pair of texts."""
        if self._compiled:
            return self._tokenizer.encode_batch(
                inputs, add_special_tokens=add_special_tokens, encode_special_tokens=True
            )
        return self._tokenizer.encode_batch_fast(inputs, add_special_tokens=add_special_tokens)
