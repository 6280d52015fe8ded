"""A whole model's step, in each way of adopting fp16gemm, beside Flax and PyTorch."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax.numpy as jnp

from . import bert, bert_large, decoder, loops, pytorch
from .timing import Options, Result, add_speedup, compile_all, progress, race
from .variants import label, variant


class Model(NamedTuple):
    """What `--model` names.

    Attributes:
        module: it has `random_batch`, `ours` and, if there is one, `peer`.
        config: gives its sizes, or with True small ones for a CPU.
        peer: the baseline's name.
        ways: the usual one first.
        shapes: batches and lengths to train on.
    """

    module: ModuleType
    config: Callable[[bool], Any]
    peer: str | None
    ways: tuple[str, ...]
    shapes: list[tuple[int, int]]


_BERT_WAYS = "trainer", "wrapped", "import", "blocks"
_DECODER_WAYS = "blocks", "import", "qk-norm", "lora"
MODELS = {
    "bert": Model(bert, bert.model_config, "stock Flax", _BERT_WAYS, [(128, 128), (32, 512)]),
    "bert-large": Model(bert_large, bert_large.model_config, None, ("trainer",), [(48, 512)]),
    "decoder": Model(decoder, decoder.model_config, "tuned Flax", _DECODER_WAYS, [(16, 1024)]),
    "long-decoder": Model(decoder, decoder.long_config, "tuned Flax", _DECODER_WAYS, [(4, 4096)]),
}


class Job(NamedTuple):
    """What is done with a model. The first of `models` is usual, and `shapes` replace its own."""

    loop: loops.Loop
    models: tuple[str, ...]
    shapes: tuple[tuple[int, int], ...] = ()


JOBS = {
    "train": Job(loops.training, tuple(MODELS)),
    "forward": Job(loops.forward, ("bert", "decoder", "long-decoder")),
    "decode": Job(loops.decoding, ("long-decoder", "decoder"), ((32, 4096),)),
}


def _race(
    options: Options,
    loop: loops.Loop,
    model: Model,
    ways: Sequence[str],
    shape: tuple[int, int],
    small: bool,
) -> list[Result]:
    config = model.config(small)
    batch, programs = model.module.random_batch(config, *shape), []
    for name in options.variants:
        with variant(name):
            for way in ways:
                for mode in options.modes:
                    facts = {"name": str(mode), "way": way, "variant": label(name)}
                    programs.append(model.module.ours(facts, config, batch, mode, way, loop))
    peers = {f"{model.peer} bf16": jnp.bfloat16} if options.peers and model.peer else {}
    if peers and any(mode.dtype == jnp.float32 for mode in options.modes):
        peers[f"{model.peer} fp32"] = jnp.float32
    for name, dtype in peers.items():
        facts = {"name": name, "backend": "xla"}
        programs.append(model.module.peer(facts, config, batch, dtype, loop))
    contenders = compile_all(programs)
    has_torch_peers = options.peers and options.pytorch and model.module is bert
    if has_torch_peers and loop is loops.training and pytorch.available("transformers"):
        contenders += [pytorch.bert(config, batch, compiled) for compiled in (False, True)]
    rows = race(contenders, options.repeats, seconds=0.05 if small else 0.3)
    return add_speedup(rows, f"{model.peer} bf16")


def run(
    options: Options,
    what: str,
    name: str | None,
    ways: Sequence[str] | None,
    shapes: Sequence[tuple[int, int]],
    small: bool,
) -> list[Result]:
    """Times the job `what`. With no name, ways or shapes, the usual ones run."""
    job, rows = JOBS[what], []
    if (name := name or job.models[0]) not in job.models:
        raise ValueError(f"{what} has no --model {name}; choose from {', '.join(job.models)}")
    model = MODELS[name]
    known = [way for way in model.ways if way != "trainer" or what == "train"]
    for way in set(ways or ()).difference(known):
        raise ValueError(f"{what} has no --way {way} for {name}; choose from {', '.join(known)}")
    for size, length in shapes or job.shapes or model.shapes:
        if what == "decode" and length < 3:
            raise ValueError(f"decode needs a prompt of two tokens or more; got {size}x{length}")
        progress(f"compiling and timing {size}x{length}")
        for row in _race(options, job.loop, model, ways or known[:1], (size, length), small):
            speed = size * (1 if what == "decode" else length) / row["ms"] * 1e3
            rows.append({"shape": f"{size}x{length}", **row, "tokens_per_s": speed})
    return rows
