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


def linear(p, x, lora_rank=None, lora_alpha=None, **_):
    y = jnp.matmul(x, p["kernel"], precision="highest") + p.get("bias", 0)
    if lora_rank:
        thin = jnp.matmul(x, p["lora_a"], precision="highest")
        y += (
            jnp.matmul(thin, p["lora_b"], precision="highest")
            * (lora_alpha or lora_rank)
            / lora_rank
        )
    return y


def mlp(up, down, x, activation="gelu", gated=False, **options):
    hidden, act = linear(up, x, **options), ACTIVATIONS[activation]
    half = hidden.shape[-1] // 2
    hidden = act(hidden[..., :half]) * hidden[..., half:] if gated else act(hidden)
    return linear(down, hidden, **options)


def normalize(p, x, norm="layer", epsilon=1e-6, **_):
    if norm == "layer":
        x = x - x.mean(-1, keepdims=True)
    return x / jnp.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * p["scale"] + p.get("bias", 0)


def rope(x, positions, theta=None, frequencies=None):
    """Each pair of features is a complex number, which is multiplied by a point on the circle."""
    half = x.shape[-1] // 2 if theta else len(frequencies)
    frequencies = theta ** (-np.arange(half) / half) if theta else np.asarray(frequencies)
    angles = positions[:, :, None, None] * frequencies
    turned = (x[..., :half] + 1j * x[..., half : 2 * half]) * np.exp(1j * angles)
    return jnp.concatenate([turned.real, turned.imag, x[..., 2 * half :]], -1)


def attention(
    p, x, segment_ids, positions, num_heads, num_kv_heads=None, rope_theta=None, **options
):
    (batch, length, _), groups = x.shape, num_kv_heads or num_heads
    heads = linear(p["qkv"], x, **options).reshape(batch, length, num_heads + 2 * groups, -1)
    q, k, v = jnp.split(heads, [num_heads, num_heads + groups], axis=2)
    if options.get("qk_norm"):
        rms = options | {"norm": "rms"}
        q, k = normalize(p["query_norm"], q, **rms), normalize(p["key_norm"], k, **rms)
    frequencies = options.get("rope_frequencies")
    if rope_theta or frequencies is not None:
        positions = np.arange(length)[None] if positions is None else positions
        q, k = (rope(each, positions, rope_theta, frequencies) for each in (q, k))
    k, v = (each[:, :, np.arange(num_heads) * groups // num_heads] for each in (k, v))
    ahead = np.arange(length)[None] - np.arange(length)[:, None]
    left, right = (length if n is None else n for n in options.get("window") or (None, None))
    seen = (-left <= ahead) & (ahead <= (0 if options.get("causal") else right))
    if segment_ids is not None:
        seen = seen & (segment_ids[:, None, :, None] == segment_ids[:, None, None, :])
    scores = jnp.einsum("bthd,bshd->bhts", q, k, precision="highest")
    scores *= options.get("attention_scale") or q.shape[-1] ** -0.5
    if cap := options.get("soft_cap"):
        scores = cap * jnp.tanh(scores / cap)
    seen = seen & options.get("mask", True)
    weights = jax.nn.softmax(jnp.where(seen, scores + options.get("bias", 0), -jnp.inf))
    mixed = jnp.einsum("bhts,bshd->bthd", weights, v, precision="highest")
    return linear(p["attention_output"], mixed.reshape(batch, length, -1), **options)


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
    lists = {
        name: values
        for name in ("window", "rope_theta")
        if isinstance(values := options.get(name), list) and not isinstance(values[0], int)
    }
    for i in range(options["num_layers"]):
        own = options | {name: values[i % len(values)] for name, values in lists.items()}
        x = block(jax.tree.map(lambda w, i=i: w[i], layers), x, segment_ids, positions, **own)
    return normalize(p["final_norm"], x, **options) if options.get("norm_first") else x
