"""Our trainer's step on BERT-large with two documents in each row, as in MLPerf Training."""

import jax.numpy as jnp
import numpy as np

from fp16gemm.models.encoders.bert import BertConfig
from fp16gemm.models.encoders.inputs import Batch

from . import bert

ours = bert.ours


def model_config(small: bool) -> BertConfig:
    if small:
        return bert.model_config(small)
    return BertConfig(hidden_size=1024, num_layers=24, num_heads=16, intermediate_size=4096)


def random_batch(config: BertConfig, size: int, length: int) -> Batch:
    """Each row's second document starts at a random place, so that no tiling is favoured."""
    starts = np.random.default_rng(1).integers(1, max(length, 2), size=(size, 1))
    is_second = np.arange(length) >= starts
    return {
        **bert.random_batch(config, size, length),
        "segment_ids": jnp.asarray(1 + is_second, jnp.int32),
        "positions": jnp.asarray(np.arange(length) - starts * is_second, jnp.int32),
    }
