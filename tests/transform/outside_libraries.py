"""Other people's models keep their meaning when wrapped. `scripts/outside_requirements.txt` first.

Its name keeps this file out of a bare `pytest`: those libraries clash with the trainer's.
"""

import collections
import runpy
from pathlib import Path

import jax.numpy as jnp
import pytest

from fp16gemm import explain, use_card, with_precision
from tests.support.spellings import assert_keeps_its_meaning, found

pytestmark = pytest.mark.usefixtures("on_cpu")
ROOT = Path(__file__).parents[2]
outside = runpy.run_path(str(ROOT / "scripts/outside_models.py"))

# Counted from each architecture. Qwen3's QK-norms are part of its RoPE.
EXPECTED = {
    "gpt2": {"attention": 2, "norm": 5, "mlp": 2},
    "vit": {"attention": 2, "norm": 5, "mlp": 2},
    "whisper": {"attention": 3, "norm": 7, "mlp": 2},
    "qwen3": {"attention": 2, "norm": 5, "gated mlp": 2, "rope": 2},
    "bert": {"attention": 2, "norm": 5, "mlp": 2},
    "t5": {"attention": 6, "norm": 12, "mlp": 4},
}


@pytest.mark.filterwarnings("ignore:.*conv_general_dilated")
@pytest.mark.parametrize("name", EXPECTED)
def test_all_is_found_and_the_loss_and_every_gradient_stay(name):
    loss, shapes, batch = outside["MODELS"][name](jnp.float32, small=True)
    operations, misses = found(loss, shapes, batch)
    del operations["dense"]
    assert (operations, misses) == (EXPECTED[name] | {"cross entropy": 1}, [])
    assert_keeps_its_meaning(loss, outside["random_params"](shapes, 0.1), batch)


@pytest.mark.filterwarnings("ignore:.*conv_general_dilated")
@pytest.mark.parametrize("name", EXPECTED)
def test_at_full_size_in_bf16_every_layer_gets_its_kernels_in_true_fp16(name):
    loss, shapes, batch = outside["MODELS"][name](jnp.bfloat16, small=False)
    with use_card("h100"):
        explanation = explain(with_precision(loss, "true_fp16", dtype=jnp.float16), shapes, batch)
    plain = collections.Counter(op.name for op in explanation.operations if not op.fused)
    # A classifier's head sees one row for each example, which is too few for a kernel.
    assert not explanation.misses and plain.total() <= (name in ("vit", "bert")), plain


def test_the_example_lowers_the_loss(tmp_path, capsys):
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({c: i for i, c in enumerate("abcd")}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    config = transformers.GPT2Config(4, 16, 16, n_layer=1, n_head=2)
    transformers.FlaxGPT2LMHeadModel(config).save_pretrained(tmp_path)
    (text := tmp_path / "text").write_text("a b c d " * 50)
    flags = f"--model {tmp_path} --text {text} --length 8 --batch 4 --steps 30 --learning-rate 0.02"
    runpy.run_path(str(ROOT / "examples/wrap_gpt2.py"))["main"](flags.split())
    lines = capsys.readouterr().out.splitlines()
    stock, before, after = (float(line.split()[-1]) for line in lines[-3:])
    assert before == pytest.approx(stock, 5e-3) and after < 1.5 < before
