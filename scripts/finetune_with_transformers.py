"""The recipe of `fp16gemm train --task classify` in PyTorch, as an independent reference.

Needs torch and transformers, and uses nothing of fp16gemm.
"""

import argparse
import csv
import json
import math

import torch
import transformers


def read(path: str, label_column: str) -> tuple[list[str], list[str]]:
    with open(path, encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    return [row["text"] for row in rows], [row[label_column] for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--init-from", "--data", "--eval-data"):
        parser.add_argument(flag, required=True)
    parser.add_argument("--label-column", default="label")
    defaults = {"epochs": 3, "batch-size": 32, "seq-len": 128, "learning-rate": 5e-5, "seed": 0}
    for flag, default in defaults.items():
        parser.add_argument(f"--{flag}", type=type(default), default=default)
    arguments = parser.parse_args()

    torch.manual_seed(arguments.seed)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    names = sorted(set(read(arguments.data, arguments.label_column)[1]))
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.init_from)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        arguments.init_from, num_labels=len(names), dtype=torch.float32
    ).to(device)

    def tensors(path: str) -> dict[str, torch.Tensor]:
        texts, labels = read(path, arguments.label_column)
        encoded = tokenizer(texts, padding=True, truncation=True, max_length=arguments.seq_len)
        columns = {**encoded, "labels": [names.index(label) for label in labels]}
        return {key: torch.tensor(value, device=device) for key, value in columns.items()}

    train, held_out = tensors(arguments.data), tensors(arguments.eval_data)
    order = torch.cat([torch.randperm(len(train["labels"])) for _ in range(arguments.epochs)])
    steps = math.ceil(len(order) / arguments.batch_size)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.01},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, arguments.learning_rate, eps=1e-6, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, round(steps / 10), steps)

    def batch(columns: dict[str, torch.Tensor], rows: torch.Tensor) -> dict[str, torch.Tensor]:
        """These rows, padded only to the longest of them."""
        length = int(columns["attention_mask"][rows].sum(1).max())
        return {key: x[rows, :length] if x.ndim > 1 else x[rows] for key, x in columns.items()}

    model.train()
    for rows in order.to(device).split(arguments.batch_size):
        model(**batch(train, rows)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()

    model.eval()
    labels = held_out.pop("labels")
    with torch.no_grad():
        guesses = [
            model(**batch(held_out, rows)).logits.argmax(-1)
            for rows in torch.arange(len(labels), device=device).split(256)
        ]
    accuracy = (torch.cat(guesses) == labels).float().mean().item()
    print(json.dumps({"seed": arguments.seed, "accuracy": accuracy}))


if __name__ == "__main__":
    main()
