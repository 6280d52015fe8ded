"""Whether each set of kernels works on this card, and what a transformer's layer would run on."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ...dispatch import checks
from ...dispatch.products import is_available
from ...dispatch.request import Request
from ...dispatch.table import FUSED_MODES
from ...messages import align
from ...ops.attention import packed_attention
from ...ops.dense import dense
from ...ops.mlp import feed_forward
from ...ops.norm import add_layer_norm
from ...precision import Mode
from ...runtime.card import default_card
from ..explain import explain

Result = dict[str, Any]
_BATCH, _LENGTH, _WIDTH, _HEADS = 32, 512, 768, 12


def check_kernels() -> list[Result]:
    """Runs each known-answer check afresh, even where it is cached or would be skipped."""
    rows, card = [], default_card()
    for name, kernels in checks.SETS.items():
        if note := kernels.refusal(card):
            status = "unavailable"
        else:
            status = "failed" if (note := checks.run_check(name, card)) else "ok"
        rows.append({"family": name, "status": status, "note": note})
    return rows


def _layer(mode: Mode, x: jax.Array) -> jax.Array:
    """A layer of BERT-base. It is only traced, so its weights can be anything."""
    wide, bias = jnp.zeros((_WIDTH, 4 * _WIDTH)), jnp.zeros(4 * _WIDTH)
    qkv = dense(x, wide[:, _WIDTH:], bias[_WIDTH:], precision=mode)
    dropout: dict[str, Any] = {"dropout_rate": 0.1, "dropout_rng": jax.random.key(0)}
    attended = packed_attention(qkv, _HEADS, precision=mode, **dropout)
    x = add_layer_norm(attended, x, bias[:_WIDTH], None)
    return feed_forward(x, wide, bias, wide.T, precision=mode)


def choices(modes: Sequence[Mode]) -> list[Result]:
    """What runs each operation's forward pass, for the modes that have kernels."""
    rows, card = [], default_card()
    for mode in modes if card.is_nvidia else ():
        if mode in FUSED_MODES and is_available(mode, Request.current(), card):
            x = jax.ShapeDtypeStruct((_BATCH, _LENGTH, _WIDTH), mode.activation_dtype)
            for op in explain(functools.partial(_layer, mode), x).operations:
                rows.append(
                    {"mode": mode, "operation": op.name, "backend": op.backend, "why": op.why}
                )
    return rows


def as_text(checked: Sequence[Mapping[str, Any]], chosen: Sequence[Mapping[str, Any]]) -> list[str]:
    statuses = [
        (row["family"], row["status"].replace("failed", "FAILED"), row["note"] or "")
        for row in checked
    ]
    lines = [align([("kernels", "status", ""), *statuses])]
    if chosen:
        rows = [
            (row["mode"], row["operation"], row["backend"] or "no", row["why"]) for row in chosen
        ]
        title = f"A layer of BERT-base on {_BATCH} x {_LENGTH} tokens:"
        lines += ["", title, align([("mode", "operation", "fused", "why"), *rows])]
    return lines
