import gzip
import json

import jax
import jax.numpy as jnp
import pytest
from fp16gemm.models.commands.bench import command as bench
from fp16gemm.models.commands.bench import train

from fp16gemm.tools.bench import timing
from fp16gemm.tools.profile import profile


def test_contenders_take_turns():
    order = []
    contenders = [timing.Contender({"name": n}, lambda n=n: order.append(n)) for n in "ab"]
    rows = timing.race(contenders, repeats=32, seconds=0)
    timed = "".join(order[-64:])
    assert {timed[i : i + 2] for i in range(0, 64, 2)} == {"ab", "ba"}
    assert [row["name"] for row in rows] == ["a", "b"]


def test_gemm_errors_tell_the_modes_apart(capsys):
    flags = "gemm --shape 64x64x1024 --repeats 1 --no-peers --sort error --json --precision"
    assert bench.main([*flags.split(), "true_fp16", "fp32", "fp16"]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [row["name"] for row in rows] == ["fp32", "fp16_acc32", "true_fp16"]
    assert [row["error"] for row in rows] == pytest.approx([4e-7, 3.6e-4, 1.2e-3], rel=0.7)
    assert max(row["of_peak"] for row in rows) == 1


def test_attention_table_on_a_cpu_says_it_is_emulated(capsys):
    with jax.default_device(jax.devices("cpu")[0]):
        assert bench.main(["attention", "--precision", "bf16", "--repeats", "1"]) == 0
    printed = capsys.readouterr().out
    assert "emulated" in printed
    assert "stock Flax bf16" in printed


def test_training_step_beside_stock_flax():
    with jax.default_device(jax.devices("cpu")[0]):
        ours, stock = train.run([bench.Mode.BF16], [(2, 16)], repeats=1, peers=True, small=True)
    assert (ours["name"], stock["name"]) == ("bf16", "stock Flax bf16")
    assert ours["speedup"] == pytest.approx(stock["ms"] / ours["ms"])
    assert ours["tokens_per_s"] == pytest.approx(32e3 / ours["ms"])


@pytest.mark.parametrize("flags", ["--shape 3x0x3", "--shape sqare", "--precision fp61"])
def test_bad_flag(capsys, flags):
    assert bench.main(flags.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert flags.split()[1] in line


def test_profile_sorts_kernels_and_writes_a_trace(tmp_path):
    step, x = jax.jit(lambda x: jnp.tanh(x @ x).sum(axis=0)), jnp.ones((512, 512))
    _, *kinds, total, _ = profile(lambda: step(x), tmp_path, steps=2).splitlines()
    times = [float(line.split()[0]) for line in kinds]
    assert times == sorted(times, reverse=True)
    assert float(total.split()[0]) == pytest.approx(sum(times), abs=0.01)
    (trace,) = tmp_path.rglob("perfetto_trace.json.gz")
    assert json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
