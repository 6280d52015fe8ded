"""A whole training step, in each way of adopting fp16gemm, beside Flax and PyTorch."""

from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import jax.numpy as jnp

from . import bert, bert_large, decoder, pytorch
from .timing import Options, Result, add_speedup, compile_all, progress, race
from .variants import label, variant


class Model(NamedTuple):
    """`module` has `model_config`, `random_batch`, `ours` and, if it has one, `peer`.

    The first way is usual.
    """

    module: ModuleType
    peer: str | None
    ways: tuple[str, ...]
    shapes: list[tuple[int, int]]


MODELS = {
    "bert": Model(bert, "stock Flax", ("trainer", "import", "blocks"), [(128, 128), (32, 512)]),
    "bert-large": Model(bert_large, None, ("trainer",), [(48, 512)]),
    "decoder": Model(decoder, "tuned Flax", ("blocks", "import"), [(16, 1024)]),
}


def _race(
    options: Options, model: Model, ways: Sequence[str], shape: tuple[int, int], small: bool
) -> list[Result]:
    config = model.module.model_config(small)
    batch, programs = model.module.random_batch(config, *shape), []
    for name in options.variants:
        with variant(name):
            for way in ways:
                for mode in options.modes:
                    facts = {"name": str(mode), "way": way, "variant": label(name)}
                    programs.append(model.module.ours(facts, config, batch, mode, way))
    peers = {f"{model.peer} bf16": jnp.bfloat16} if options.peers and model.peer else {}
    if peers and any(mode.dtype == jnp.float32 for mode in options.modes):
        peers[f"{model.peer} fp32"] = jnp.float32
    for name, dtype in peers.items():
        programs.append(model.module.peer({"name": name, "backend": "xla"}, config, batch, dtype))
    contenders = compile_all(programs)
    has_torch_peers = options.peers and options.pytorch and model.module is bert
    if has_torch_peers and pytorch.available("transformers"):
        contenders += [pytorch.bert(config, batch, compiled) for compiled in (False, True)]
    rows = race(contenders, options.repeats, seconds=0.05 if small else 0.3)
    return add_speedup(rows, f"{model.peer} bf16")


def run(
    options: Options,
    name: str,
    ways: Sequence[str] | None,
    shapes: Sequence[tuple[int, int]],
    small: bool,
) -> list[Result]:
    model, rows = MODELS[name], []
    for way in set(ways or ()).difference(model.ways):
        raise ValueError(f"the {name} has no --way {way}; choose from {', '.join(model.ways)}")
    for size, length in shapes:
        progress(f"compiling and timing {size}x{length}")
        for row in _race(options, model, ways or model.ways[:1], (size, length), small):
            speed = size * length / row["ms"] * 1e3
            rows.append({"shape": f"{size}x{length}", **row, "tokens_per_s": speed})
    return rows
