"""Peers in PyTorch, where it is installed and sees a GPU."""

import importlib.util
import time
from typing import Any

import numpy as np

from ..numerics.shapes import Gemm
from ..runtime.card import default_card
from .timing import Contender


def available(*also: str) -> bool:
    if not default_card().is_nvidia or not all(map(importlib.util.find_spec, ("torch", *also))):
        return False
    import torch

    return bool(torch.cuda.is_available())


def _wait(_: Any) -> None:
    import torch

    torch.cuda.synchronize()


def fp16_gemm(gemm: Gemm, pairs: list[Any]) -> Contender:
    import torch

    tensors = [[torch.from_dlpack(x) for x in pair] for pair in pairs]
    operands = [
        (a.T if gemm.a_transposed else a, b.T if gemm.b_transposed else b) for a, b in tensors
    ]

    def run() -> list[Any]:
        torch.backends.cuda.matmul.allow_fp16_accumulation = True
        try:
            return [a @ b for a, b in operands]
        finally:
            torch.backends.cuda.matmul.allow_fp16_accumulation = False

    facts = {"name": "PyTorch allow_fp16_accumulation", "backend": "cublas"}
    return Contender(facts, run, _wait, work=len(pairs))


def flash_attention(shape: tuple[int, ...], dropout: float) -> Contender:
    """Both passes of SDPA's FlashAttention-2 back end in fp16, on (batch, length, heads, dim)."""
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def random() -> Any:
        return torch.randn(shape, device="cuda", dtype=torch.float16).transpose(1, 2)

    operands, cotangent = [random().requires_grad_() for _ in range(3)], random()

    def run() -> Any:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            out = torch.nn.functional.scaled_dot_product_attention(*operands, dropout_p=dropout)
        return torch.autograd.grad(out, operands, cotangent)

    return Contender({"name": "PyTorch FlashAttention-2 fp16", "backend": "torch"}, run, _wait)


def bert(config: Any, batch: Any, compiled: bool) -> Contender:
    """transformers' BERT: bf16 autocast, SDPA, fused AdamW, the head on masked positions only."""
    import torch
    import transformers

    held_by_others = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    settings = transformers.BertConfig(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        num_hidden_layers=config.num_layers,
        num_attention_heads=config.num_heads,
        intermediate_size=config.intermediate_size,
        max_position_embeddings=config.max_positions,
        attn_implementation="sdpa",
    )
    with torch.device("cuda"):
        model = transformers.BertForMaskedLM(settings).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    tokens, positions, labels = (
        torch.tensor(np.asarray(batch[name]), dtype=torch.long, device="cuda")
        for name in ("token_ids", "masked_positions", "labels")
    )

    def loss() -> Any:
        with torch.autocast("cuda", torch.bfloat16):
            hidden = model.bert(tokens).last_hidden_state
            logits = model.cls(hidden.take_along_dim(positions[..., None], dim=1))
            return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())

    forward = torch.compile(loss, dynamic=False) if compiled else loss

    def run() -> None:
        forward().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    start = time.perf_counter()
    run()
    run()  # The optimizer's state exists from the second step on.
    _wait(None)
    facts = {
        "name": "PyTorch bf16" + ", compiled" * compiled,
        "backend": "torch",
        "peak_gib": (torch.cuda.max_memory_allocated() - held_by_others) / 2**30,
        "compile_s": time.perf_counter() - start,
    }
    return Contender(facts, run, _wait)
