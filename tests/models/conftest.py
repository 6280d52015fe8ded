import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from fp16gemm.models.commands import train
from jax.experimental.compilation_cache import compilation_cache
from safetensors.numpy import load_file

REPOSITORY = Path(__file__).parents[2]
CONFIG = """
text = ["{folder}/text.txt"]
cache_dir = "{folder}/cache"
steps = 20
batch_size = 8
seq_len = 16
learning_rate = 1e-2

[model]
vocab_size = 64
hidden_size = 16
num_layers = 1
num_heads = 2
intermediate_size = 32
max_positions = 16
hidden_dropout = {dropout}
attention_dropout = {dropout}
"""


@dataclasses.dataclass
class Run:
    """The folder of a run, as a user would read it."""

    path: Path

    @property
    def metrics(self):
        return [json.loads(line) for line in (self.path / "metrics.jsonl").read_text().splitlines()]

    @property
    def summary(self):
        return json.loads((self.path / "summary.json").read_text())

    @property
    def weights(self):
        return load_file(self.path / "model" / "model.safetensors")

    def column(self, name):
        return [row[name] for row in self.metrics]


class Workshop:
    """A small text and configs that train on it in a moment."""

    def __init__(self, folder):
        self.folder = folder
        words = ["the", "the", "the", "cat", "dog", "sat", "ran", "on", "a", "mat"]
        lines = np.random.default_rng(0).choice(words, (200, 9))
        (folder / "text.txt").write_text("\n\n".join(map(" ".join, lines)))
        self.config, self.without_dropout = folder / "micro.toml", folder / "plain.toml"
        self.config.write_text(CONFIG.format(folder=folder.as_posix(), dropout=0.1))
        self.without_dropout.write_text(CONFIG.format(folder=folder.as_posix(), dropout=0))
        # The tests train a few programs many times, and compiling is most of their time.
        self.jax_options = {
            "jax_compilation_cache_dir": str(folder / "compiled"),
            "jax_persistent_cache_min_compile_time_secs": 0.2,
        }

    def flags(self, out, *flags):
        return [str(x) for x in ("--config", self.config, "--devices", 1, "--out", out, *flags)]

    def train(self, out, *flags, status=0):
        assert train.main(self.flags(out, *flags)) == status
        return Run(out)

    def start(self, out, *flags, devices=4):
        """`python train.py` in a process of its own."""
        options = self.jax_options | {"jax_platforms": "cpu", "jax_num_cpu_devices": devices}
        options["jax_disable_most_optimizations"] = True  # As in this process, for the same bits.
        return subprocess.Popen(
            [sys.executable, REPOSITORY / "train.py", *self.flags(out, *flags)],
            env=os.environ | {name.upper(): str(value) for name, value in options.items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    run = Run


@pytest.fixture(scope="session")
def _workshop(tmp_path_factory):
    return Workshop(tmp_path_factory.mktemp("workshop"))


@pytest.fixture(scope="module")
def workshop(_workshop):
    """Training runs on the CPU, where results repeat to the bit and there are four devices."""
    options = _workshop.jax_options | {"jax_default_device": jax.devices("cpu")[0]}
    before = {name: getattr(jax.config, name) for name in options}

    def configure(values):
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    configure(options)
    yield _workshop
    configure(before)
