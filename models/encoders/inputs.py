"""What a model is called with: a batch, which is a dict of int32 arrays.

- `token_ids`, (rows, length).
- `attention_mask`, optional: 1 on tokens and 0 on padding.
- `segment_ids`, optional: a token attends to those with its own id, and padding has id 0. With
  `positions`, which restart at 0 for each, it lets several examples share a row.
- `token_types`, optional: 1 on a pair's second text.
- `masked_positions`, (rows, predictions), optional: where a masked LM predicts.
- `example_starts`, (rows, slots), optional: the first column of each example in a row, for a
  sequence classifier. Without it, a row is one example.
- `labels`, which models ignore.
"""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from fp16gemm.functional import widen
from fp16gemm.toolkit import unknown_name

Batch: TypeAlias = dict[str, Any]

_PER_TOKEN = ("token_ids", "attention_mask", "segment_ids", "positions", "token_types")
_KEYS = (*_PER_TOKEN, "masked_positions", "example_starts", "labels")
_IN_TRANSFORMERS = {
    "input_ids": "token_ids",
    "token_type_ids": "token_types",
    "position_ids": "positions",
}


def check_batch(batch: Batch, max_positions: int) -> None:
    """Raises for a key that would be ignored, a wrong shape, or too many tokens."""
    for key in batch:
        if key in _IN_TRANSFORMERS:
            raise ValueError(f"unknown batch key {key!r}; here it is {_IN_TRANSFORMERS[key]!r}")
        if key not in _KEYS:
            raise unknown_name("batch key", key, _KEYS)
    if "token_ids" not in batch or len(shape := batch["token_ids"].shape) != 2:
        raise ValueError("a batch needs 'token_ids' of shape (rows, length)")
    for key in batch.keys() & _PER_TOKEN:
        if batch[key] is not None and batch[key].shape[-1:] != shape[-1:]:
            raise ValueError(f"{key} has shape {batch[key].shape}, and token_ids {shape}")
    if shape[1] > max_positions:
        raise ValueError(f"{shape[1]} tokens exceed the model's {max_positions} positions")


def segment_ids(batch: Batch) -> jax.Array | None:
    """The batch's segments with its attention mask applied, or None if it has neither."""
    segments, mask = batch.get("segment_ids"), batch.get("attention_mask")
    if mask is None:
        return segments
    return jnp.where(mask != 0, 1 if segments is None else segments, 0).astype(jnp.int32)


def example_starts(batch: Batch) -> jax.Array:
    """(rows, slots): the first column of each example."""
    if "example_starts" in batch:
        return batch["example_starts"]
    return jnp.zeros_like(batch["token_ids"][:, :1])


def example_tokens(batch: Batch) -> jax.Array:
    """(rows, slots, length): which tokens belong to each example."""
    segments = segment_ids(batch)
    if segments is None:
        segments = jnp.ones_like(batch["token_ids"])
    if "example_starts" not in batch:
        return (segments != 0)[:, None]
    own = jnp.take_along_axis(segments, batch["example_starts"], axis=1)
    return segments[:, None] == own[..., None]


def mean_per_example(x: jax.Array, batch: Batch) -> jax.Array:
    """The mean of each example's tokens: (rows, length, width) to (rows, slots, width) in fp32."""
    belongs = example_tokens(batch)[..., None]
    total = jnp.where(belongs, widen(x)[:, None], 0).sum(axis=2)
    return total / jnp.maximum(belongs.sum(axis=2), 1).astype(total.dtype)


def look_up(table: jax.Array, ids: jax.Array) -> jax.Array:
    """Rows of `table`. An id that it lacks gives NaN, where indexing would give another's row."""
    return jnp.asarray(table).at[ids].get(mode="fill", wrap_negative_indices=False)
