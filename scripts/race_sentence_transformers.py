"""Races `train --task embed` against sentence-transformers, on pairs of texts with one label.

    python scripts/race_sentence_transformers.py --data train.csv --label-column category
    python scripts/race_sentence_transformers.py --data train.csv --label-column category \\
        --test test.csv --model sentence-transformers/all-MiniLM-L6-v2 --batch-size 64 \\
        --steps 300 --modes bf16 true_fp16 --peers eager

Each contender trains in a process of its own, with fp32 weights, clipping and AdamW on one
schedule. Our time is the trainer's own, with its input pipeline. The peer's leaves that out: its
batches are tokenized and on the device beforehand. It runs in bf16 on a GPU, eagerly, compiled, and
without padding under FlashAttention, and the fastest of those that run is the one to beat.

With `--test`, sentence-transformers loads each trained model, and labels each test text as its
nearest training text is labelled. Needs torch and sentence-transformers, in `--peer-python`.
"""

import argparse
import csv
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

PEERS = ("eager", "compiled", "flash", "flash-compiled")
WARM_UP_STEPS = 10  # as in the trainer's summary


def read(path: str, arguments: argparse.Namespace) -> list[tuple[str, str]]:
    with open(path, encoding="utf-8", newline="") as file:
        rows = [(row["text"].strip(), row[arguments.label_column]) for row in csv.DictReader(file)]
    return rows[:: arguments.every]


def make_pairs(arguments: argparse.Namespace) -> list[tuple[str, str]]:
    """Each text with others of its label, often enough to fill a batch."""
    rows, chance = read(arguments.data, arguments), random.Random(0)
    groups: dict[str, list[str]] = {}
    for text, label in rows:
        groups.setdefault(label, []).append(text)
    rounds = 1 + arguments.batch_size // len(rows)
    return [
        (text, chance.choice([x for x in groups[label] if x != text] or [text]))
        for text, label in rows * rounds
    ]


def train_ours(arguments: argparse.Namespace, mode: str, out: Path) -> dict[str, Any]:
    pairs = [json.dumps({"text": a, "match": b}) for a, b in make_pairs(arguments)]
    data, sample = out.with_suffix(".jsonl"), out.with_suffix(".sample.jsonl")
    data.write_text("\n".join(pairs))
    sample.write_text("\n".join(pairs[::100]))  # so that no pair is held out of training
    flags = {
        "task": "embed",
        "init-from": arguments.model,
        "data": data,
        "eval-data": sample,
        "pair-column": "match",
        "precision": mode,
        "devices": 1,
        "eval-every": 0,
        "out": out,
        "steps": arguments.steps,
        "batch-size": arguments.batch_size,
        "learning-rate": arguments.learning_rate,
    }
    trainer = Path(__file__).parents[1] / "train.py"
    result = run(sys.executable, trainer, "--json", *(f"--{k}={x}" for k, x in flags.items()))
    if "error" in result:
        return result
    gibibytes = round((result["memory_bytes"] or 0) / 2**30, 2)
    return {"ms": result["step_ms"], "GiB": gibibytes, "skipped": result["skipped"]}


def train_peer(arguments: argparse.Namespace, way: str, out: str) -> dict[str, Any]:
    import torch
    import transformers
    from sentence_transformers import SentenceTransformer, losses, util

    torch.manual_seed(0)
    options: dict[str, Any] = {"dtype": torch.float32}
    options["attn_implementation"] = "flash_attention_2" if "flash" in way else "sdpa"
    model = SentenceTransformer(arguments.model, model_kwargs=options).train()
    on_gpu, size, steps = model.device.type == "cuda", arguments.batch_size, arguments.steps
    torch.backends.cuda.matmul.allow_tf32 = True
    if "compiled" in way:
        model[0].auto_model.compile(dynamic=True)
    loss = losses.MultipleNegativesRankingLoss(model)
    groups = [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == decays], "weight_decay": decay}
        for decays, decay in ((True, 0.01), (False, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, arguments.learning_rate, eps=1e-6, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, round(0.1 * steps), steps)

    pairs, chance, order = make_pairs(arguments), random.Random(1), []
    while len(order) < steps * size:
        order += chance.sample(pairs, len(pairs))
    prepare = getattr(model, "preprocess", None) or model.tokenize
    batches = [
        [
            util.batch_to_device(prepare(list(texts)), model.device)
            for texts in zip(*order[step * size : (step + 1) * size], strict=True)
        ]
        for step in range(steps)
    ]

    times = []
    for batch in batches:
        start = time.perf_counter()
        with torch.autocast("cuda", torch.bfloat16, enabled=on_gpu):
            value = loss([dict(column) for column in batch], None)
        value.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if on_gpu:
            torch.cuda.synchronize()
        times.append(1000 * (time.perf_counter() - start))
    if arguments.test:
        model.save(f"{out}/model", create_model_card=False)
    gibibytes = round(torch.cuda.max_memory_allocated() / 2**30, 2) if on_gpu else None
    return {"ms": statistics.median(times[min(WARM_UP_STEPS, steps // 2) :]), "GiB": gibibytes}


def accuracy(arguments: argparse.Namespace, source: str) -> dict[str, Any]:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(source)
    known, asked = read(arguments.data, arguments), read(arguments.test, arguments)
    vectors = [
        model.encode([text for text, _ in rows], batch_size=256, normalize_embeddings=True)
        for rows in (asked, known)
    ]
    nearest = (vectors[0] @ vectors[1].T).argmax(axis=1)
    right = [known[i][1] == label for i, (_, label) in zip(nearest, asked, strict=True)]
    return {"accuracy": round(100 * statistics.mean(right), 2)}


def run(*command: object) -> dict[str, Any]:
    """The JSON that a command prints last, or the last line of its failure."""
    ended = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if ended.returncode:
        return {"error": (ended.stderr.strip() or "killed").splitlines()[-1][:200]}
    return json.loads(ended.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", required=True, help="a CSV file with the column text")
    parser.add_argument("--test", help="another, for the nearest-neighbour accuracy")
    parser.add_argument("--label-column", default="label")
    parser.add_argument("--every", type=int, default=1, help="take every Nth row of the files")
    parser.add_argument("--model", default="google-bert/bert-base-uncased")
    for flag, default in {"batch-size": 512, "steps": 40, "learning-rate": 5e-5}.items():
        parser.add_argument(f"--{flag}", type=type(default), default=default)
    parser.add_argument("--modes", nargs="*", default=["bf16"])
    parser.add_argument("--peers", nargs="*", default=PEERS, choices=PEERS)
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--as-peer", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--score", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_peer:
        return print(json.dumps(train_peer(arguments, *arguments.as_peer)))
    if arguments.score:
        return print(json.dumps(accuracy(arguments, arguments.score)))

    again = arguments.peer_python, __file__, *sys.argv[1:]
    times: dict[str, float] = {}
    if arguments.test:
        print("untrained", run(*again, "--score", arguments.model), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for number, name in enumerate([*arguments.modes, *arguments.peers]):
            out = Path(folder, str(number))
            is_peer = name in PEERS
            row = (
                run(*again, "--as-peer", name, out) if is_peer else train_ours(arguments, name, out)
            )
            if "error" not in row:
                times[name] = row["ms"]
                row |= run(*again, "--score", out / "model") if arguments.test else {}
            print("sentence-transformers," if is_peer else "fp16gemm,", name, row, flush=True)
    if peers := [name for name in times if name in PEERS]:
        best = min(peers, key=times.__getitem__)
        for mode in filter(times.get, arguments.modes):
            print(f"{mode}: {times[best] / times[mode]:.2f} times the speed of the {best} peer")


if __name__ == "__main__":
    main()
