"""BERT's public names. The code is in `encoders/bert.py`."""

from .encoders.bert import (
    Batch,
    Bert,
    BertConfig,
    BertForClassification,
    BertForMaskedLM,
    Embeddings,
    Layer,
)

__all__ = [
    "Batch",
    "Bert",
    "BertConfig",
    "BertForClassification",
    "BertForMaskedLM",
    "Embeddings",
    "Layer",
]
