"""Attention is found however it is written, and what only looks like it is left alone."""

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fp16gemm import explain, with_precision
from tests.support.spellings import Writer, assert_keeps_its_meaning, found, placed

SIZES = {"b": 2, "t": 6, "s": 6, "k": 2, "g": 2, "d": 4, "e": 4}
LOWEST = float(np.finfo(np.float32).min)


def by_hand(x, axis):
    weights = jnp.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def by_reciprocal(x, axis):
    weights = jnp.exp(x)
    return (1 / weights.sum(axis, keepdims=True)) * weights


def by_logarithm(x, axis):
    return jnp.exp(jax.nn.log_softmax(x, axis))


MASKINGS = {
    "none": lambda s, m: s,
    "where": lambda s, m: jnp.where(m, s, LOWEST),
    "where not": lambda s, m: jnp.where(~m, -1e9, s),
    "added lowest": lambda s, m: s + jnp.where(m, 0, LOWEST),
    "added arithmetic": lambda s, m: (1.0 - m.astype(s.dtype)) * -1e9 + s,
    "weak": lambda s, m: s - 3.0 * ~m,
}
# Each changes one step, so that no fused attention computes the same.
TWISTS = {
    "softmax along the queries": "other axes",
    "weak where": "leaves them some weight",
    "weights returned": "used elsewhere",
    "weights squared": "no attention",
    "scores times a mask": "differs among the keys",
    "capped after the mask": "capped after",
    "sum of other weights": "no attention",
    "scores rounded": "rounding",
    "scores clipped": "pass through",
    "weights stopped": "no attention",
    "bias after the mask": "added to its scores after",
}


def write(seed, twist=None):
    """A random attention, its parameters and its mask, which rules out some rows wholly."""
    w = Writer(seed)
    sizes = SIZES | {"s": w.pick(6, 6, 10), "e": w.pick(4, 4, 2), "g": w.pick(1, 2)}
    q_is, k_is, v_is, s_is, out_is = map(w.shuffled, ("btkgd", "bskd", "bske", "bkgts", "btkge"))
    bias_is, mask_is = w.pick("kgts", "ts", "bs", "bkgts"), w.pick("bts", "ts", "bs")
    params = {
        "q": w.array(q_is, sizes),
        "k": w.array(k_is, sizes),
        "v": w.array(v_is, sizes),
        "bias": w.array(bias_is, sizes),
        "gate": w.array("kg", sizes),
    }
    mask = w.array(mask_is, sizes) > -0.3
    mask[0] = False
    softmax = w.pick(jax.nn.softmax, by_hand, by_logarithm, by_reciprocal)
    masking = "none" if softmax is by_reciprocal or twist else w.pick(*MASKINGS)
    scaled, cap = w.pick("query", "key", "scores", "by head"), w.pick(None, 1.5)
    has_bias, has_gate, repeats, swaps = w.random.random(4) < 0.5
    detour = w.detour()

    def attention(params, mask):
        q, k, v = params["q"], params["k"], params["v"]
        k_axes, v_axes = k_is, v_is
        if repeats:  # As `repeat_kv` does.
            k, v = (jnp.broadcast_to(x, (sizes["g"], *x.shape)) for x in (k, v))
            k_axes, v_axes = "g" + k_is, "g" + v_is
        q, k = (q / jnp.sqrt(4.0) if scaled == "query" else q), (0.3 * k if scaled == "key" else k)
        s = detour(jnp.einsum(f"{q_is},{k_axes}->{s_is}", q, k))
        s = s * 0.4 if scaled == "scores" else s
        s = s * placed(params["gate"], "kg", s_is) if scaled == "by head" else s
        s = s if cap is None else jnp.tanh(s / cap) * cap
        bias, m = placed(params["bias"], bias_is, s_is), placed(mask, mask_is, s_is)
        s = bias + s if has_bias else s
        s = {
            None: MASKINGS[masking],
            "weak where": lambda s, m: jnp.where(m, s, -2.0),
            "scores times a mask": lambda s, m: s * m,
            "capped after the mask": lambda s, m: 5 * jnp.tanh(jnp.where(m, s, -1e9) / 5),
            "scores rounded": lambda s, m: s.astype(jnp.bfloat16).astype(s.dtype),
            "scores clipped": lambda s, m: jnp.minimum(s, 0.5),
            "bias after the mask": lambda s, m: jnp.where(m, s, -1e9) + bias,
        }.get(twist, MASKINGS[masking])(s, m)
        axis = s_is.index("t" if twist == "softmax along the queries" else "s")
        p = detour((by_hand if twist and softmax is by_reciprocal else softmax)(s, axis))
        if twist == "sum of other weights":
            p = jnp.exp(s / 1e38) / jnp.exp(2 * s / 1e38).sum(axis, keepdims=True)
        p = {"weights squared": p * p, "weights stopped": jax.lax.stop_gradient(p)}.get(twist, p)
        p = p * placed(params["gate"], "kg", s_is) if has_gate else p
        if swaps:
            out = jnp.einsum(f"{v_axes},{s_is}->{out_is}", v, p)
        else:
            out = jnp.einsum(f"{s_is},{v_axes}->{out_is}", p, v)
        return (out, p) if twist == "weights returned" else out

    return attention, params, mask


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.sampled(4)
def test_any_spelling_is_found_and_keeps_its_meaning(seed):
    function, *args = write(seed)
    assert found(function, *args) == ({"attention": 1}, [])
    assert_keeps_its_meaning(function, *args)


@pytest.mark.parametrize("twist", TWISTS)
@pytest.mark.sampled(3)
def test_one_changed_step_leaves_the_code_as_written(twist):
    function, *args = write(list(TWISTS).index(twist), twist)
    operations, misses = found(function, *args)
    assert "attention" not in operations
    assert any(name == "softmax" and TWISTS[twist] in why for name, why in misses), misses
    assert_keeps_its_meaning(function, *args)


def heads(seed=0, key_heads=4):
    w = Writer(seed)
    return w.normal(2, 6, 4, 8), w.normal(2, 6, key_heads, 8), w.normal(2, 6, key_heads, 8)


MASK = np.arange(6) < np.array([0, 4])[:, None, None, None]


def softmax_with_where(qkv):
    q, k, v = qkv
    weights = jax.nn.softmax(jnp.einsum("bthd,bshd->bhts", q, k), where=MASK)
    return jnp.einsum("bhts,bshd->bthd", weights, v)


def heads_in_the_batch(qkv):
    q, k, v = (x.swapaxes(1, 2).reshape(8, 6, 8) for x in qkv)
    scores = (
        (q @ k.mT).reshape(2, 4, 6, 6) + jnp.where(MASK, 0, -1e9) + jnp.where(np.tri(6), 0, -1e9)
    )
    return jax.nn.softmax(scores).reshape(8, 6, 6) @ v


def bias_after_an_infinite_mask(qkv):
    q, k, v = qkv
    scores = jnp.where(np.tri(6), jnp.einsum("bthd,bshd->bhts", q, k), -jnp.inf)
    scores += q[0, 0, :, :1, None] * np.arange(6) + jnp.where(MASK, 0, -1e9)
    return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(scores), v)


def divided_last(qkv):
    q, k, v = qkv
    scores = jnp.einsum("bthd,bshd->bhts", q, k)
    weights = jnp.exp(scores - scores.max(-1, keepdims=True))
    return jnp.einsum("bhts,bshd->bthd", weights, v) / weights.sum(-1).swapaxes(1, 2)[..., None]


def one_head(q, k, v):
    return jax.nn.softmax(q @ k.T / 3) @ v


def repeated(repeat):
    return lambda qkv: flax.linen.dot_product_attention(qkv[0], *map(repeat, qkv[1:]))


KNOWN = {
    "jax.nn": (lambda qkv: jax.nn.dot_product_attention(*qkv, mask=MASK, is_causal=True), 2),
    "flax": (lambda qkv: flax.linen.dot_product_attention(*qkv, mask=MASK), 4),
    "softmax with where": (softmax_with_where, 4),
    "heads in the batch": (heads_in_the_batch, 4),
    "bias after an infinite mask": (bias_after_an_infinite_mask, 4),
    "divided last": (divided_last, 4),
    "vmap": (lambda qkv: jax.vmap(jax.vmap(one_head, 1, 1))(*qkv), 4),
    "repeat": (repeated(lambda x: jnp.repeat(x, 2, axis=2)), 2),
    "tile": (repeated(lambda x: jnp.tile(x, (1, 1, 2, 1))), 2),
    "one query": (lambda qkv: jax.nn.dot_product_attention(qkv[0][:, :1], *qkv[1:]), 1),
}


@pytest.mark.parametrize("name", KNOWN)
@pytest.mark.sampled(2)
def test_the_libraries_own_attentions(name):
    function, key_heads = KNOWN[name]
    assert found(function, heads(0, key_heads)) == ({"attention": 1}, [])
    assert_keeps_its_meaning(function, heads(0, key_heads))


@pytest.mark.parametrize("is_shared", [False, True])
def test_dropout_keeps_its_rate_and_follows_its_key(is_shared):
    def weights(key):  # With these values, the output is the weights after dropout.
        zeros, values = (
            jnp.zeros((2, 64, 2, 64)),
            jnp.tile(jnp.eye(64)[None, :, None], (2, 1, 2, 1)),
        )
        options = {"dropout_rate": 0.25, "dropout_rng": key, "broadcast_dropout": is_shared}
        return flax.linen.dot_product_attention(zeros + key.ndim, zeros, values, **options)

    keys = jax.random.split(jax.random.key(0))
    assert found(weights, keys[0]) == ({"attention": 1}, [])
    first, again, other = map(jax.jit(with_precision(weights, "fp32")), (keys[0], *keys))
    np.testing.assert_allclose(np.unique(first), [0, 1 / 64 / 0.75], rtol=1e-6)
    assert abs((first == 0).mean() - 0.25) < 0.02
    assert (first == again).all() and (first != other).any()
    assert (first[0] == first[1]).all() == is_shared


def projected(params, x, *, pairing=None, joined=False, cached=False):
    """128 rows, which are enough for the projections to be joined."""
    if joined:  # Each head's query, key and value lie together, as in GPT-NeoX.
        q, k, v = jnp.split((x @ params["qkv"]).reshape(2, 64, 2, 24), 3, axis=-1)
    else:
        q, k, v = (jnp.einsum("btf,fhd->bthd", x, params[name]) for name in "qkv")
        v += params["bias"]

    def turned(x, scale):
        x = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-3) * scale
        angles = (jnp.arange(64.0)[:, None] * 0.1 ** jnp.arange(4.0))[:, None]
        a, b = (x[..., ::2], x[..., 1::2]) if pairing == "interleaved" else jnp.split(x, 2, -1)
        pair = a * jnp.cos(angles) - b * jnp.sin(angles), b * jnp.cos(angles) + a * jnp.sin(angles)
        return jnp.stack(pair, -1 if pairing == "interleaved" else -2).reshape(x.shape)

    if pairing:
        q, k = turned(q, params["scales"][0]), turned(k, params["scales"][1])
    out = jax.nn.dot_product_attention(q, k, v, is_causal=True)
    return (out, k) if cached else out


@pytest.mark.parametrize(
    "options, expected",
    [
        ({}, {"dense": 1, "attention": 1}),
        ({"pairing": "halves"}, {"dense": 1, "rope": 1, "attention": 1}),
        ({"joined": True}, {"dense": 1, "attention": 1}),
        ({"pairing": "interleaved", "joined": True}, {"dense": 1, "rope": 1, "attention": 1}),
        ({"pairing": "halves", "cached": True}, {"dense": 3, "norm": 2, "rope": 2, "attention": 1}),
    ],
    ids=str,
)
@pytest.mark.sampled(2)
def test_projections_of_one_input_are_joined_with_their_norm_and_rope(options, expected):
    w = Writer(0)
    params = {"q": w.normal(8, 4, 8), "k": w.normal(8, 2, 8), "v": w.normal(8, 2, 8)}
    params |= {"qkv": w.normal(8, 48), "bias": w.normal(2, 8), "scales": w.normal(2, 8)}

    def function(params, x):
        return projected(params, x, **options)

    x = w.normal(2, 64, 8) / 3
    assert found(function, params, x) == (expected, [])
    assert_keeps_its_meaning(function, params, x)


def test_a_miss_names_its_path_and_its_line():
    def function(qkv):
        with jax.named_scope("peek"):
            weights = by_hand(jnp.einsum("bthd,bshd->bhts", *qkv[:2]), -1)
        return jnp.einsum("bhts,bshd->bthd", weights, qkv[2]), weights

    explanation = explain(with_precision(function, "bf16"), heads())
    (miss,) = (own for own in explanation.misses if own.name == "softmax")
    line = by_hand.__code__.co_firstlineno + 1
    assert miss.path == "peek" and f"test_attention_pattern.py:{line}" in miss.source
    assert miss.why in str(explanation) and str(explanation).endswith("FLOPs in fused kernels: 0%")


def test_an_added_mask_of_numbers_that_rivals_the_fill_stays_as_written():
    def function(qkv, is_token):
        q, k, v = (x[0, :, 0] for x in qkv)
        return jax.nn.softmax(jnp.where(np.tri(6), q @ k.T + (1.0 - is_token) * -1e9, -1e9)) @ v

    is_token = np.array([0, 0, 1, 1, 1, 1])
    assert "hides keys as well" in dict(found(function, heads(), is_token)[1])["softmax"]
    assert_keeps_its_meaning(function, heads(), is_token)


def test_scores_that_an_integer_chooses_are_left_as_written():
    def function(x, which):
        scores = x @ x.T
        return jax.nn.softmax(jax.lax.select_n(which, scores, 2 * scores, 3 * scores)) @ x

    assert "attention" not in found(function, Writer(0).normal(4, 6), np.eye(4, dtype=np.int32))[0]


def test_a_factor_may_be_the_squared_size_of_a_complex_number():
    def function(x, gain):
        return (jax.nn.softmax(x @ x.T) * jnp.abs(gain) ** 2) @ x

    case = Writer(0).normal(4, 6), np.complex64(1 + 2j)
    got = jax.jit(with_precision(function, "fp32"))(*case)
    np.testing.assert_allclose(got, jax.jit(function)(*case), atol=1e-4)


def test_one_mask_twice_on_the_weights_is_not_both_masks_of_the_scores():
    def function(x, first, second):
        weights = jax.nn.softmax(jnp.where(first & second, x @ x.T, -1e9))
        return (jnp.where(first, weights, 0) * first) @ x

    mask = np.eye(4, dtype=bool)
    assert "attention" not in found(function, Writer(0).normal(4, 6), mask, ~mask)[0]


def narrow(x):
    return x.astype(jnp.float16)


def narrow_layers(weights, x):
    return [narrow(x @ weight) for weight in weights]


def mix(q, k, v):
    return jax.nn.softmax(jnp.matmul(q, k.T, preferred_element_type=jnp.float32)) @ v


# Each has a value that fp16 cannot hold, or cannot tell from its neighbour, in an fp32 step.
MIXED_TYPES = {
    "values": lambda w, x: mix(narrow(x), narrow(x), x * 1e6),
    "values of an fp16 result": lambda w, x: narrow(mix(narrow(0 * x), narrow(x), x * 5e4)),
    "result": lambda w, x: mix(narrow(x), narrow(x), narrow(x)),
    "projections": lambda w, x: narrow(mix(*narrow_layers(w / 1e6, x * 1e6))),
}


@pytest.mark.parametrize("name", MIXED_TYPES)
def test_without_a_dtype_no_step_gets_a_narrower_type_than_the_codes(name):
    function, x = MIXED_TYPES[name], Writer(1).normal(128, 4).astype(np.float16)
    case = Writer(0).normal(3, 4, 4) / 2, np.float32(x)
    assert found(function, *case)[0]["attention"] == 1
    got, expected = (jax.jit(f)(*case) for f in (with_precision(function, "fp32"), function))
    limit = 20 * jnp.finfo(expected.dtype).eps * np.abs(expected).max()
    np.testing.assert_allclose(got, expected, rtol=0, atol=limit)
