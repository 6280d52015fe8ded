import functools
import gzip
import json
import math
import os

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fp16gemm.models.encoders.bert import BertForMaskedLM

from fp16gemm import Mode, Policy, explain
from fp16gemm.bench import bert, bert_large, decoder, loops, timing
from fp16gemm.bench import command as bench
from fp16gemm.tools.profile import profile
from tests.support.stock_models import filled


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


def test_each_attention_option_is_timed_beside_the_job_without_it(capsys, on_cpu):
    flags = "--shape mask bias decoding --precision fp32 --repeats 1 --json"
    assert bench.main(["attention", *flags.split()]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [row["name"] for row in rows[1::2]] == ["is_causal", "no bias", "copying the keys"]
    assert rows[0]["speedup"] == pytest.approx(rows[1]["ms"] / rows[0]["ms"])


def test_each_mlp_is_compared_with_its_own_peer(capsys, on_cpu):
    flags = "--shape 8x16x24 8x16x40 --precision fp32 --repeats 1 --json"
    assert bench.main(["mlp", *flags.split()]) == 0
    *_, ours, peer = json.loads(capsys.readouterr().out)["rows"]
    assert ours["speedup"] == pytest.approx(peer["ms"] / ours["ms"])
    assert ours["tflops"] * ours["ms"] * 1e9 == pytest.approx(6 * 2 * 8 * 16 * 40)


def test_attention_table_on_a_cpu_says_it_is_emulated(capsys):
    with jax.default_device(jax.devices("cpu")[0]):
        assert bench.main(["attention", "--precision", "bf16", "--repeats", "1"]) == 0
    printed = capsys.readouterr().out
    assert "emulated" in printed
    assert "stock Flax bf16" in printed


def test_a_known_delay_is_what_is_measured():
    clock = np.zeros(())
    contenders = [
        timing.Contender({"name": name}, functools.partial(clock.__iadd__, ms / 1e3), work=work)
        for name, ms, work in (("peer", 6, 1), ("ours", 8, 4))
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timing.time, "perf_counter", lambda: float(clock))
        rows = timing.add_speedup(timing.race(contenders, repeats=3, seconds=0.03), "peer")
    assert [(row["ms"], row["speedup"]) for row in rows] == [
        pytest.approx(x) for x in [(6, 1), (2, 3)]
    ]


def test_each_variant_is_what_its_row_ran_on(on_cpu, capsys):
    flags = "gemm --shape 16x16x64 --precision fp32 --repeats 1 --no-peers --json --variant"
    assert bench.main([*flags.split(), "default", "emulate"]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [(row["variant"], row["backend"]) for row in rows] == [(None, "xla"), ("emulate",) * 2]
    assert not os.environ.get("FP16GEMM_BACKEND")


@pytest.mark.parametrize("module", [bert, decoder])
def test_the_ways_of_a_model_do_its_peers_work(on_cpu, module, monkeypatch):
    """A peer with more weights or more products would flatter us."""

    def size(facts, step, state, batch):
        forward = [row for row in explain(step, state, batch) if row.role == "forward"]
        products = sum(row.count * math.prod(row.shape) for row in forward)
        return sum(x.size for x in jax.tree.leaves(state[0])), products

    monkeypatch.setattr(loops, "stepping", size)
    config = module.model_config(small=True)
    batch = module.random_batch(config, 2, 16)
    peer = module.peer({}, config, batch, jnp.bfloat16)
    for way in "import", "blocks", *["wrapped"] * (module is bert):
        assert module.ours({}, config, batch, Mode.BF16, way) == peer


@pytest.mark.parametrize(
    "model",
    [
        decoder.StockDecoder(decoder.model_config(True), jnp.float32, flax.linen),
        decoder.BlockDecoder(decoder.model_config(True), jnp.float32),
    ],
    ids=["peer", "blocks"],
)
@pytest.mark.thorough
def test_each_decoding_step_predicts_what_a_whole_pass_does(on_cpu, model, monkeypatch):
    def weights(shapes, dtype):  # Large enough that the prompt counts.
        return jax.tree.map(lambda x: 3 * x, filled(shapes))

    monkeypatch.setattr(loops, "random_weights", weights)
    monkeypatch.setattr(loops, "stepping", lambda facts, *program: program)
    batch = decoder.random_batch(model.config, 6, 9)
    step, (params, cache), last = loops.decoding({}, model, batch, None)
    empty = {"params": params, "cache": jax.tree.map(jnp.zeros_like, cache)}
    whole = jax.jit(functools.partial(model.clone(decode=True).apply, mutable="cache"))
    expected, state = whole(empty, batch)[0].tolist(), (params, cache)
    for _ in range(2):
        state, following = step(state, last)
        assert following.tolist() == expected != last["token_ids"][:, 0].tolist()


@pytest.mark.parametrize("what, tokens", [("forward", 2 * 8), ("decode", 2)])
@pytest.mark.thorough
def test_a_report_names_its_command_and_counts_its_tokens(on_cpu, capsys, what, tokens):
    flags = f"{what} --precision bf16 --shape 2x8 --repeats 1 --json"
    assert bench.main(flags.split()) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["command"], report["jax"]) == (f"fp16gemm bench {flags}", jax.__version__)
    rates = [row["tokens_per_s"] * row["ms"] / 1e3 for row in report["rows"]]
    assert rates == pytest.approx([tokens] * 2)


@pytest.mark.thorough
def test_the_trainers_step_is_timed_on_a_batch_like_its_own(on_cpu, capsys):
    assert (
        bench.main(["train", "--precision", "bf16", "--repeats", "1", "--no-peers", "--json"]) == 0
    )
    (row,) = json.loads(capsys.readouterr().out)["rows"]
    assert (row["name"], row["way"], row["backend"]) == ("bf16", "trainer", "emulate")
    assert "segment_ids" in bert.random_batch(bert.model_config(small=True), 1, 8)


def test_bert_large_has_its_published_size_and_two_documents_in_each_row(on_cpu):
    config = bert_large.model_config(small=False)
    batch = bert_large.random_batch(config, 3, 512)
    for ids, positions in zip(batch["segment_ids"], batch["positions"], strict=True):
        first, second = ((ids == document).sum() for document in (1, 2))
        assert min(first, second) > 0
        assert positions.tolist() == [*range(first), *range(second)]
    model = BertForMaskedLM(config, Policy("bf16"))
    weights = jax.tree.leaves(jax.eval_shape(model.init, jax.random.key(0), batch))
    assert round(sum(x.size for x in weights) / 1e6) == 335


@pytest.mark.parametrize(
    "flags",
    [
        *("--variant hoper", "--shape 3x0x3", "--shape sqare", "--precision fp61"),
        *("decode --model bert", "forward --way trainer", "decode --shape 4x2"),
    ],
)
def test_bad_flag(capsys, flags):
    assert bench.main(flags.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert flags.split()[-1] in line


def test_profile_sorts_kernels_and_writes_a_trace(tmp_path):
    step, x = jax.jit(lambda x: jnp.tanh(x @ x).sum(axis=0)), jnp.ones((512, 512))
    _, *kinds, total, _ = profile(lambda: step(x), tmp_path, steps=2).splitlines()
    times = [float(line.split()[0]) for line in kinds]
    assert times == sorted(times, reverse=True)
    assert float(total.split()[0]) == pytest.approx(sum(times), abs=0.01)
    (trace,) = tmp_path.rglob("perfetto_trace.json.gz")
    assert json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]


def test_the_lora_way_trains_only_adapters_on_16_bit_weights(on_cpu, monkeypatch):
    monkeypatch.setattr(loops, "stepping", lambda facts, step, state, batch: state)
    config = decoder.model_config(small=True)
    batch = decoder.random_batch(config, 1, 4)
    trained, frozen, *_ = decoder.ours({}, config, batch, Mode.BF16, "lora")
    assert {path[-1] for path in trained} == {"lora_a", "lora_b"}
    assert {w.dtype.name for w in frozen.values()} == {"bfloat16"}
    trained, frozen, *_ = decoder.ours({}, config, batch, Mode.BF16, "qk-norm")
    assert not frozen and any("query_norm" in path for path in trained)
