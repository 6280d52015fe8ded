"""A peer to time `fp16gemm predict` against: PyTorch in bf16, with batches sorted by length.

Needs torch and transformers, and uses nothing of fp16gemm. It prints the seconds from reading the
CSV file to the written records, for a first pass and for a second, warm one.
"""

import argparse
import csv
import json
import time

import torch
import transformers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--model", "--data", "--output"):
        parser.add_argument(flag, required=True)
    parser.add_argument("--batch-size", type=int, default=1024)
    arguments = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        arguments.model, dtype=torch.bfloat16
    )
    model = model.to(device).eval()

    @torch.inference_mode()
    def predict() -> None:
        with open(arguments.data, encoding="utf-8", newline="") as file:
            texts = [row["text"] for row in csv.DictReader(file)]
        ids = [torch.tensor(row) for row in tokenizer(texts, truncation=True)["input_ids"]]
        order = torch.tensor([len(row) for row in ids]).argsort()
        logits = []
        for rows in order.split(arguments.batch_size):
            batch = torch.nn.utils.rnn.pad_sequence(
                [ids[row] for row in rows.tolist()], True, tokenizer.pad_token_id
            ).to(device, non_blocking=True)
            logits.append(model(batch, attention_mask=batch != tokenizer.pad_token_id).logits)
        scores, best = torch.cat(logits).float().softmax(-1).cpu()[order.argsort()].max(-1)
        names = model.config.id2label
        with open(arguments.output, "w", encoding="utf-8") as file:
            for score, index in zip(scores.tolist(), best.tolist(), strict=True):
                file.write(json.dumps({"label": names[index], "score": score}) + "\n")

    for name in "first", "warm":
        start = time.perf_counter()
        predict()
        print(f"{name}: {time.perf_counter() - start:.2f} s")


if __name__ == "__main__":
    main()
