"""The programs in examples/ train in true_fp16, and load models that transformers recorded."""

import json
import re
import runpy
import tarfile
from pathlib import Path

import jax
import numpy as np
import pytest
import tokenizers

from fp16gemm import use_precision

EXAMPLES = Path(__file__).parent.parent / "examples"
SMALL = "--precision true_fp16 --features 32 --layers 1 --steps 40"


def run(name, flags, capsys):
    runpy.run_path(str(EXAMPLES / name))["main"](f"{SMALL} {flags}".split())
    printed = capsys.readouterr().out
    first, last = map(float, re.findall(r"^step \d+: loss (.*)", printed, re.MULTILINE))
    return first, last, printed


@pytest.mark.thorough
def test_the_decoder_learns_a_text_and_continues_it(tmp_path, capsys):
    (text := tmp_path / "text").write_text("abcd" * 50)
    first, last, printed = run("decoder_nnx.py", f"--text {text} --length 8 --batch 4", capsys)
    assert last < first / 10
    assert printed.endswith("abcdabcd\n")


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.thorough
def test_the_vit_learns_its_classes(capsys):
    first, last, printed = run("vit_linen.py", "--batch 8", capsys)
    assert last < first / 2
    assert int(re.search(r"(\d+)%", printed)[1]) > 80


@pytest.fixture(scope="module")
def lora_llm():
    return runpy.run_path(str(EXAMPLES / "lora_llm.py"))


@pytest.fixture
def decoders(tmp_path):
    """Tiny models with transformers' outputs, from scripts/record_decoders.py."""
    with tarfile.open(Path(__file__).parent / "data/decoders.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("name", ["qwen3", "llama", "mistral"])
@pytest.mark.thorough
def test_a_pretrained_decoder_gives_transformers_logits_and_continuation(name, decoders, lora_llm):
    expected = json.loads((decoders / name / "expected.json").read_text())
    with use_precision("fp32"):
        model = lora_llm["LanguageModel"](decoders / name)
        logits = jax.jit(lambda tokens: model.logits(model(tokens)))(np.array(expected["tokens"]))
        np.testing.assert_allclose(logits, expected["logits"], atol=1e-4)
        assert lora_llm["generate"](model, expected["prompts"], 5) == expected["greedy"]


@pytest.mark.thorough
def test_lora_lowers_the_held_out_loss_and_merges(decoders, lora_llm, capsys):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({c: i for i, c in enumerate("abcd")}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.save(str(decoders / "qwen3/tokenizer.json"))
    (text := decoders / "text").write_text("a b c d " * 50)
    flags = "--steps 40 --rank 4 --batch 4 --length 8 --tokens 3 --learning-rate 0.01 --prompt a"
    lora_llm["main"](
        ["--model", str(decoders / "qwen3"), "--text", str(text), *flags.split(), "b c"]
    )
    printed = capsys.readouterr().out
    first, last, merged = map(float, re.findall(r"loss .*: (.*)", printed))
    assert last < first / 4 and merged == pytest.approx(last, abs=0.01)
    assert printed.endswith("a b c d\nb c d a b\n")
