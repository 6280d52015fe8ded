"""A transformer in plain JAX, written from the papers, that shares no code with fp16gemm."""

import jax
import jax.numpy as jnp
import numpy as np

ACTIVATIONS = {
    "gelu": lambda x: jax.nn.gelu(x, approximate=False),
    "gelu_tanh": lambda x: jax.nn.gelu(x, approximate=True),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}


def linear(p, x):
    return jnp.matmul(x, p["kernel"], precision="highest") + p.get("bias", 0)


def mlp(up, down, x, activation="gelu", gated=False, **_):
    hidden, act = linear(up, x), ACTIVATIONS[activation]
    half = hidden.shape[-1] // 2
    return linear(down, act(hidden[..., :half]) * hidden[..., half:] if gated else act(hidden))


def normalize(p, x, norm="layer", epsilon=1e-6, **_):
    if norm == "layer":
        x = x - x.mean(-1, keepdims=True)
    return x / jnp.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * p["scale"] + p.get("bias", 0)


def rope(x, positions, theta):
    """Each pair of features is a complex number, which is multiplied by a point on the circle."""
    half = x.shape[-1] // 2
    angles = positions[:, :, None, None] * theta ** (-np.arange(half) / half)
    turned = (x[..., :half] + 1j * x[..., half:]) * np.exp(1j * angles)
    return jnp.concatenate([turned.real, turned.imag], -1)


def attention(
    p, x, segment_ids, positions, num_heads, num_kv_heads=None, rope_theta=None, **options
):
    (batch, length, features), groups = x.shape, num_kv_heads or num_heads
    heads = linear(p["qkv"], x).reshape(batch, length, -1, features // num_heads)
    q, k, v = jnp.split(heads, [num_heads, num_heads + groups], axis=2)
    if rope_theta:
        positions = np.arange(length)[None] if positions is None else positions
        q, k = rope(q, positions, rope_theta), rope(k, positions, rope_theta)
    k, v = (each[:, :, np.arange(num_heads) * groups // num_heads] for each in (k, v))
    ahead = np.arange(length)[None] - np.arange(length)[:, None]
    left, right = (length if n is None else n for n in options.get("window") or (None, None))
    seen = (-left <= ahead) & (ahead <= (0 if options.get("causal") else right))
    if segment_ids is not None:
        seen = seen & (segment_ids[:, None, :, None] == segment_ids[:, None, None, :])
    scores = jnp.einsum("bthd,bshd->bhts", q, k, precision="highest") / np.sqrt(q.shape[-1])
    weights = jax.nn.softmax(jnp.where(seen, scores, -jnp.inf))
    mixed = jnp.einsum("bhts,bshd->bthd", weights, v, precision="highest")
    return linear(p["attention_output"], mixed.reshape(x.shape))


def block(p, x, segment_ids=None, positions=None, norm_first=False, **options):
    parts = {
        "attention_norm": lambda x: attention(p, x, segment_ids, positions, **options),
        "mlp_norm": lambda x: mlp(p["mlp_up"], p["mlp_down"], x, **options),
    }
    for name, part in parts.items():
        if norm_first:
            x = x + part(normalize(p[name], x, **options))
        else:
            x = normalize(p[name], x + part(x), **options)
    return x


def transformer(p, x, segment_ids=None, positions=None, **options):
    layers = {name: own for name, own in p.items() if name != "final_norm"}
    for i in range(options["num_layers"]):
        x = block(jax.tree.map(lambda w, i=i: w[i], layers), x, segment_ids, positions, **options)
    return normalize(p["final_norm"], x, **options) if options.get("norm_first") else x
