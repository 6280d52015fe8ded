"""The vocabulary in SentencePiece's `spm.model`, which is all that DeBERTa's makers publish."""

import base64
import collections
import struct
from pathlib import Path
from typing import Any

from google.protobuf import empty_pb2, message, unknown_fields

from ...errors import InputError
from .classes import Json

# The numbers of the fields in sentencepiece_model.proto.
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE = 1, 2  # of a piece
_MODEL_TYPE, _UNIGRAM = 3, 1  # of the trainer
_CHARACTER_MAP = 2  # of the normalizer


def read_sentencepiece(path: Path) -> Json:
    """The `model` and the `normalizer` of a `tokenizer.json` that means the same."""
    try:
        whole = _fields(path.read_bytes())
        pieces = [(x[_TEXT][0].decode(), _float(*x[_SCORE])) for x in map(_fields, whole[_PIECES])]
        trainer, normalizer = (_fields(b"".join(whole[key])) for key in (_TRAINER, _NORMALIZER))
    except (message.DecodeError, IndexError) as error:
        raise InputError(f"{path.name} is no SentencePiece model: {error}") from None
    if not pieces or trainer[_MODEL_TYPE] not in ([], [_UNIGRAM]):
        raise InputError(f"{path.name} holds no Unigram model")
    character_map = base64.b64encode(b"".join(normalizer[_CHARACTER_MAP])).decode()
    return {
        "model": {"type": "Unigram", "vocab": pieces},
        "normalizer": character_map
        and {"type": "Precompiled", "precompiled_charsmap": character_map},
    }


def _fields(serialized: bytes) -> dict[int, list[Any]]:
    """A message's values by their fields' numbers, which takes no schema."""
    values = collections.defaultdict(list)
    for field in unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(serialized)):
        values[field.field_number].append(field.data)
    return values


def _float(bits: int = 0) -> float:
    return struct.unpack("<f", struct.pack("<I", bits))[0]
