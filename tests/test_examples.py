"""The programs in examples/ train in true_fp16."""

import re
import runpy
from pathlib import Path

import pytest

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
