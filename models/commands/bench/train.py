"""A whole masked-LM training step, beside stock Flax and PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fp16gemm.backends import describe
from fp16gemm.precision import Mode, Policy
from fp16gemm.tools.bench import pytorch
from fp16gemm.tools.bench.timing import Contender, Row, add_speedup, progress, race, stepping

from ...encoders.bert import BertConfig, BertForMaskedLM
from ...training import step
from . import stock_flax

PEER = "stock Flax bf16"


def random_batch(config: Any, size: int, length: int) -> dict[str, jax.Array]:
    """No padding, and 20 of every 128 positions to predict."""
    random, predictions = np.random.default_rng(0), max(1, length * 20 // 128)
    order = random.random((size, length)).argsort(axis=1)
    batch = {
        "token_ids": random.integers(config.vocab_size, size=(size, length)),
        "masked_positions": np.sort(order[:, :predictions], axis=1),
        "labels": random.integers(config.vocab_size, size=(size, predictions)),
    }
    return {name: jnp.asarray(array, jnp.int32) for name, array in batch.items()}


def ours(mode: Mode, config: Any, batch: Any) -> Contender:
    model = BertForMaskedLM(config, Policy(mode))
    optimizer = step.OptimizerConfig(total_steps=10**6)
    facts = {"name": str(mode), "backend": describe(model.policy)}
    state = step.init_state(model, optimizer, seed=0)
    return stepping(facts, step.make_train_step(model, optimizer), state, batch)


def builders(modes: list[Mode], peers: bool) -> list[Callable[[Any, Any], Contender]]:
    found: list[Any] = [partial(ours, mode) for mode in modes]
    if peers:
        found.append(partial(stock_flax.contender, PEER, dtype=jnp.bfloat16))
        if any(mode.dtype == jnp.float32 for mode in modes):
            found.append(partial(stock_flax.contender, "stock Flax fp32", dtype=jnp.float32))
        if pytorch.available("transformers"):
            found += [partial(pytorch.bert, compiled=compiled) for compiled in (False, True)]
    return found


def model_config(small: bool) -> Any:
    return BertConfig(1024, 64, 1, 2, 256) if small else BertConfig()


def run(
    modes: list[Mode], shapes: list[tuple[int, int]], repeats: int, peers: bool, small: bool
) -> list[Row]:
    config, rows = model_config(small), []
    for size, length in shapes:
        progress(f"compiling and timing {size}x{length}")
        batch = random_batch(config, size, length)
        contenders = [build(config, batch) for build in builders(modes, peers)]
        for row in add_speedup(race(contenders, repeats, seconds=0.05 if small else 0.4), PEER):
            speed = size * length / row["ms"] * 1e3
            rows.append({"shape": f"{size}x{length}", **row, "tokens_per_s": speed})
        del contenders
    return rows
