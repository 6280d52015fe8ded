"""Compares published models, and our exports of them, with transformers. It prints a row for each.

    python scripts/compare_with_transformers.py FacebookAI/roberta-base dslim/bert-base-NER

Needs torch and transformers. Differences are the largest over all outputs, in fp32.
"""

import sys
import tempfile

import jax
import numpy as np
import torch
import transformers
from fp16gemm.models.pretrained import Pretrained, load_pretrained, save_pretrained
from record_transformers import mixed_texts

from fp16gemm import Policy

SENTENCES = [
    "The capital of France is Paris.",
    "Angela Merkel met engineers of Siemens AG in São Paulo, and didn't stay for the World Cup.",
    "A long, tedious film that nobody in the audience could bring themselves to like.",
    "Dr. Wolfgang O'Neill-Smith (born 1975) works at the U.N. in New York City.",
    "Москва, 東京 and القاهرة are capitals; 3.14 is not!",
    "Interest rates rose by half a point on Tuesday, the third increase this year.",
]
LONG_TEXT = " ".join(SENTENCES)[:-1] + ", " + " ".join(SENTENCES[:3])  # past a window of 128


def auto_class(head: str) -> type:
    return getattr(transformers, "AutoModel" + head.removeprefix("Model"))


def their_outputs(source: str, head: str, inputs: dict[str, torch.Tensor]) -> np.ndarray:
    model = auto_class(head).from_pretrained(source, dtype=torch.float32).eval()
    with torch.no_grad():
        return model(**inputs)[0].numpy()


def largest_activation(source: str, head: str, texts: list[str]) -> float:
    """Over the outputs of all of transformers' modules in fp32. fp16 ends at 65,504."""
    model = auto_class(head).from_pretrained(source, dtype=torch.float32).eval()
    tokenizer, peaks = transformers.AutoTokenizer.from_pretrained(source), []

    def note(module: object, inputs: object, output: object) -> None:
        if isinstance(output, torch.Tensor):
            peaks.append(output.abs().max().item())

    for module in model.modules():
        module.register_forward_hook(note)
    with torch.no_grad():
        for text in texts:
            model(tokenizer([text], return_tensors="pt")["input_ids"])
    return max(peaks)


def our_outputs(ours: Pretrained, precision: str, inputs: dict[str, torch.Tensor]) -> np.ndarray:
    model = ours.model.clone(policy=Policy(precision))
    batch = {"token_ids": inputs["input_ids"].numpy()}
    return np.asarray(jax.jit(model.apply)({"params": ours.params}, batch), np.float32)


def same_entities(source: str, ours: Pretrained) -> bool:
    pipeline = transformers.pipeline("ner", model=source, aggregation_strategy="first")
    theirs = [
        [(x["entity_group"], x["start"], x["end"]) for x in row] for row in pipeline(SENTENCES)
    ]
    rows = [record["entities"] for record in ours.predict(SENTENCES)]
    return [[(x["label"], x["start"], x["end"]) for x in row] for row in rows] == theirs


def compare(source: str) -> dict[str, object]:
    ours = load_pretrained(source, "fp32")
    head, texts = ours.model.suffix, [*SENTENCES, *mixed_texts(500, seed=3)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    ids = tokenizer(texts, add_special_tokens=False)["input_ids"]
    inputs = {"input_ids": tokenizer([LONG_TEXT], return_tensors="pt")["input_ids"]}
    expected = their_outputs(source, head, inputs)
    with tempfile.TemporaryDirectory() as folder:
        save_pretrained(f"{folder}/model", ours)
        exported = transformers.AutoTokenizer.from_pretrained(f"{folder}/model")
        same_ids = exported(texts, texts)["input_ids"] == tokenizer(texts, texts)["input_ids"]
        export = their_outputs(f"{folder}/model", head, inputs)
    half = our_outputs(ours, "true_fp16", inputs)
    row = {
        "model": source,
        "tokens": inputs["input_ids"].shape[1],
        "texts with other ids": sum(map(list.__ne__, ours.tokenizer.encode(texts), ids)),
        "fp32": f"{np.abs(our_outputs(ours, 'fp32', inputs) - expected).max():.1e}",
        "export": f"{np.abs(export - expected).max():.1e}" if same_ids else "other ids",
        "true_fp16": f"{np.abs(half - expected).max():.2g}",
        "largest activation": round(largest_activation(source, head, [LONG_TEXT, *texts[:16]])),
        "same best": f"{(half.argmax(-1) == expected.argmax(-1)).mean():.1%}",
    }
    return row | ({"same entities": same_entities(source, ours)} if "Token" in head else {})


if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(compare(name), flush=True)
