"""The recipe of `fp16gemm train --task classify` on transformers' `Trainer`, as a peer.

Needs torch, transformers and accelerate, and uses nothing of fp16gemm. It runs bf16 on a GPU and
fp32 on a CPU, pads each batch to its longest text, and ends with an evaluation and an export.
"""

import argparse
import csv
import json

import torch
import transformers


def read(path: str, label_column: str) -> tuple[list[str], list[str]]:
    with open(path, encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    return [row["text"] for row in rows], [row[label_column] for row in rows]


def accuracy(result: transformers.EvalPrediction) -> dict[str, float]:
    return {"accuracy": float((result.predictions.argmax(-1) == result.label_ids).mean())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--init-from", "--data", "--eval-data", "--out"):
        parser.add_argument(flag, required=True)
    parser.add_argument("--label-column", default="label")
    defaults = {"epochs": 3, "batch-size": 32, "seq-len": 128, "learning-rate": 5e-5, "seed": 0}
    for flag, default in defaults.items():
        parser.add_argument(f"--{flag}", type=type(default), default=default)
    arguments = parser.parse_args()

    transformers.set_seed(arguments.seed)
    names = sorted(set(read(arguments.data, arguments.label_column)[1]))
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.init_from)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        arguments.init_from, num_labels=len(names), dtype=torch.float32
    )

    def examples(path: str) -> list[dict[str, object]]:
        texts, labels = read(path, arguments.label_column)
        ids = tokenizer(texts, truncation=True, max_length=arguments.seq_len)["input_ids"]
        pairs = zip(ids, labels, strict=True)
        return [{"input_ids": row, "label": names.index(label)} for row, label in pairs]

    recipe = transformers.TrainingArguments(
        arguments.out,
        num_train_epochs=arguments.epochs,
        per_device_train_batch_size=arguments.batch_size,
        per_device_eval_batch_size=256,
        learning_rate=arguments.learning_rate,
        warmup_steps=0.1,  # Under 1, this is a share of the steps.
        weight_decay=0.01,
        adam_epsilon=1e-6,
        bf16=torch.cuda.is_available(),
        seed=arguments.seed,
        save_strategy="no",
        report_to="none",
    )
    trainer = transformers.Trainer(
        model,
        recipe,
        train_dataset=examples(arguments.data),
        eval_dataset=examples(arguments.eval_data),
        processing_class=tokenizer,
        compute_metrics=accuracy,
    )
    trainer.train()
    scores = trainer.evaluate()
    trainer.save_model()
    print(json.dumps({"seed": arguments.seed, "accuracy": scores["eval_accuracy"]}))


if __name__ == "__main__":
    main()
