"""BERT's public names. The code is in `encoders/bert.py`."""

from .encoders.bert import (
    Bert,
    BertConfig,
    BertForClassification,
    BertForMaskedLM,
    Embeddings,
    Layer,
)
from .encoders.inputs import Batch

__all__ = [
    "Batch",
    "Bert",
    "BertConfig",
    "BertForClassification",
    "BertForMaskedLM",
    "Embeddings",
    "Layer",
]
