"""Redraws docs/images from the tables in the docs. Run it from the repository root."""

from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.figure import Figure

DOCS = Path("docs")
OURS, PEERS = "#1f6fb4", "#9aa0a6"


def table(page: str, header: str) -> list[list[str]]:
    """The cells of the Markdown table whose first line starts with `header`."""
    text = (DOCS / page).read_text(encoding="utf-8")
    head, _rule, *body = text[text.index(header) :].split("\n\n")[0].splitlines()
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in (head, *body)]


def step_time() -> Figure:
    _, *rows = table("performance.md", "| | ms, 128 × 128")
    figure, axes = plt.subplots(figsize=(7, 2.6), layout="constrained")
    bars = axes.barh(
        [row[0].strip("`") for row in rows],
        [float(row[1]) for row in rows],
        color=[OURS if row[0].startswith("`") else PEERS for row in rows],
    )
    axes.bar_label(bars, fmt="%.1f", padding=3)
    axes.invert_yaxis()
    axes.set_xlabel("ms a BERT-base step, 128 × 128 tokens, H100")
    return figure


def error_and_speed() -> Figure:
    modes, errors, speeds = (row[1:] for row in table("precision.md", "| mode | `true_fp16`"))
    figure, axes = plt.subplots(figsize=(7, 3.6), layout="constrained")
    for mode, error, speed in zip(modes, map(float, errors), map(float, speeds), strict=True):
        axes.scatter(error, speed, color=OURS)
        # bf16 and true_fp16 nearly coincide.
        offset = {"`bf16`": (6, -9), "`fp16_acc32`": (-62, -3)}.get(mode, (6, 2))
        axes.annotate(mode.strip("`"), (error, speed), offset, textcoords="offset points")
    axes.set(xscale="log", xlim=(3e-16, 0.5), ylim=(0, 850), ylabel="TFLOP/s")
    axes.set_xlabel("relative error of a 4096³ product, H100")
    return figure


if __name__ == "__main__":
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fp16gemm"})
    plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False})
    (DOCS / "images").mkdir(exist_ok=True)
    for name, draw in ("step-time", step_time), ("error-and-speed", error_and_speed):
        draw().savefig(DOCS / "images" / f"{name}.svg", metadata={"Date": None})
