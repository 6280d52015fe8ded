import subprocess
import sys
from pathlib import Path

from fp16gemm.cli import main


def test_help_lists_the_commands(capsys):
    assert main([]) == 0
    listed = [line.split()[0] for line in capsys.readouterr().out.splitlines()[2:]]
    assert listed == ["train", "evaluate", "predict", "compare", "fill-mask", "doctor", "bench"]


def test_an_unknown_command_gets_the_nearest(capsys):
    assert main(["trian"]) == 2
    assert "did you mean 'train'" in capsys.readouterr().err


def test_a_command_gets_its_arguments_and_sets_the_exit_status():
    result = subprocess.run(
        [sys.executable, "-m", "fp16gemm", "compare"],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 2
    assert "error: the following arguments are required" in result.stderr
