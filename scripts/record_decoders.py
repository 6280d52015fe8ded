"""Records what transformers makes of tiny Llama 3, Qwen3 and Mistral models, for the tests.

    python scripts/record_decoders.py tests/data/decoders.tar.xz

Needs torch and transformers 5, and uses nothing of fp16gemm. The weights are random.
"""

import sys
import tarfile
import tempfile
from pathlib import Path

import torch
import transformers
from record_transformers import without_owner, write

SIZES = {
    **{"vocab_size": 32, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2},
    **{"num_attention_heads": 2, "num_key_value_heads": 1, "eos_token_id": None},
}
# Of its eight frequencies, one stays, two are blended and the rest are slowed.
LLAMA_3_ROPE = {
    **{"rope_type": "llama3", "rope_theta": 1000.0, "factor": 8.0},
    **{"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 48},
}
MODELS = {
    "llama": {"rope_parameters": LLAMA_3_ROPE, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 24},
    "mistral": {"sliding_window": 4},
}


def record(model_type: str, folder: Path) -> None:
    config = transformers.AutoConfig.for_model(model_type, **SIZES, **MODELS[model_type])
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager"
    ).eval()
    torch.manual_seed(0)
    for parameter in model.parameters():  # in sixteenths, which compress well
        parameter.data = torch.round(4 * torch.randn_like(parameter)) / 16 + (parameter.ndim == 1)
    model.save_pretrained(folder)
    tokens = torch.randint(SIZES["vocab_size"], (2, 12))
    prompts = [tokens[0, :7].tolist(), tokens[1, :2].tolist()]
    with torch.no_grad():
        logits = model(tokens).logits
        greedy = [model.generate(torch.tensor([own]), max_new_tokens=5) for own in prompts]
    expected = {"tokens": tokens.tolist(), "logits": logits.tolist(), "prompts": prompts}
    write(folder / "expected.json", expected | {"greedy": [own[0, -5:].tolist() for own in greedy]})


def main() -> None:
    with tempfile.TemporaryDirectory() as root, tarfile.open(sys.argv[1], "w:xz") as archive:
        for model_type in MODELS:
            record(model_type, Path(root, model_type))
        archive.add(root, ".", filter=without_owner)


if __name__ == "__main__":
    main()
