"""Attention against a plain reference, in values and gradients, on every implementation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fp16gemm import Mode, Policy, dot_product_attention, packed_attention
from tests.support import oracle
from tests.support.families import HOPPER, MMA, MMA_ON_CPU, REFERENCE, on
from tests.support.oracle import TOLERANCE, assert_close, in_fp32, normal

HALF_MODES = [Mode.TRUE_FP16, Mode.FP16_ACC32, Mode.BF16]


def operands(dtype, queries, keys, dim=64, key_heads=2):
    shapes = [(2, queries, 2, dim), (2, keys, key_heads, dim), (2, keys, key_heads, dim)]
    return [normal(i, *shape, dtype=dtype) for i, shape in enumerate(shapes)]


def check(family, precision, args, options, **reference):
    family.need(precision)
    ours = functools.partial(dot_product_attention, precision=precision, **options)
    expected = in_fp32(functools.partial(oracle.attention, **reference), *args)
    assert_close(family.value_and_grads(ours, *args), expected, 1.5 * TOLERANCE[precision])


def within(queries, keys, left, right):
    distance = np.arange(keys) - np.arange(queries)[:, None]
    return (-left <= distance) & (distance <= right)


def check_packed(family, precision, batch, length, dim, key_heads=2, window=None):
    """With segments and dropout."""
    family.need(precision)
    ids = np.sort(np.random.default_rng(0).integers(3, size=(batch, length)))
    qkv = normal(0, batch, length, (2 + 2 * key_heads) * dim, dtype=precision.dtype)
    key = jax.random.key(1)
    dropped = oracle.dropout_factors(key, 0.25, (batch, 2, length, length))
    allowed = ids[:, None, :, None] == ids[:, None, None, :]
    allowed &= within(length, length, *window or (length, length))

    def reference(qkv):
        parts = jnp.split(qkv.reshape(batch, length, -1, dim), [2, 2 + key_heads], axis=2)
        return oracle.attention(*parts, allowed, dropped=dropped).reshape(batch, length, -1)

    options = dict(precision=precision, segment_ids=ids, dropout_rate=0.25, dropout_rng=key)
    options |= dict(heads=2, key_heads=key_heads, local_window_size=window)
    ours = family.value_and_grads(functools.partial(packed_attention, **options), qkv)
    assert_close(ours, in_fp32(reference, qkv), 1.5 * TOLERANCE[precision])


@pytest.mark.parametrize(
    "precision, length, dim, key_heads, window",
    [
        (Mode.TRUE_FP16, 384, 64, 2, None),
        (Mode.FP16_ACC32, 300, 64, 1, (70, 20)),
        (Mode.BF16, 100, 64, 2, None),
        (Mode.TRUE_FP16, 64, 128, 1, None),
    ],
)
@pytest.mark.sampled(1)
def test_packed_with_segments_and_dropout(family, precision, length, dim, key_heads, window):
    check_packed(family, precision, 2, length, dim, key_heads, window)


@on(REFERENCE)
def test_a_mode_without_kernels(family):
    check_packed(family, Mode.TF32, 2, 100, 64)


@on(MMA, HOPPER)
@pytest.mark.parametrize(
    "precision, batch, length, dim",
    [(Mode.TRUE_FP16, 300, 128, 64), (Mode.FP16_ACC32, 1000, 32, 32), (Mode.BF16, 2, 1100, 128)],
)
def test_more_blocks_than_a_card_runs_at_once(family, precision, batch, length, dim):
    check_packed(family, precision, batch, length, dim)


@pytest.mark.parametrize(
    "precision, dim, keys", [(Mode.TRUE_FP16, 32, 150), (Mode.FP16_ACC32, 128, 120)]
)
@pytest.mark.sampled(1)
def test_ragged_grouped_cross_attention_with_lengths(family, precision, dim, keys):
    lengths = np.array([0, 101])
    allowed = np.arange(keys) < lengths[:, None, None, None]
    args = operands(precision.dtype, 77, keys, dim, key_heads=1)
    check(family, precision, args, {"key_value_seq_lengths": lengths}, allowed=allowed)


@pytest.mark.parametrize("queries, keys", [(128, 128), (256, 256), (70, 200)])
@pytest.mark.sampled(1)
def test_causal(family, queries, keys):
    allowed = np.tri(queries, keys, dtype=bool)
    check(
        family,
        "true_fp16",
        operands(np.float16, queries, keys),
        {"is_causal": True},
        allowed=allowed,
    )


@pytest.mark.parametrize("shape", [(2, 1, 100, 128), (2, 1, 100, 192), (128,)])
@pytest.mark.sampled(1)
def test_mask_with_empty_rows_and_shared_dropout(family, shape):
    mask, key = normal(0, *shape) > 0, jax.random.key(2)
    if mask.ndim > 1:
        mask[0, 0, 3] = False
    options = dict(mask=mask, dropout_rate=0.5, dropout_rng=key, broadcast_dropout=True)
    dropped = oracle.dropout_factors(key, 0.5, (100, shape[-1]))
    args = operands(np.float16, 100, shape[-1])
    check(family, "fp16_acc32", args, options, allowed=mask, dropped=dropped)


def random_case(seed):
    """A mode, operands, our options and the reference's. Lengths lie around the tiles' edges."""
    random, key = np.random.default_rng(seed), jax.random.key(seed)
    precision, dim = HALF_MODES[seed % 3], int(random.choice([32, 64, 128]))
    queries, keys = map(int, random.choice([17, 64, 65, 128, 129, 256, 320], 2))
    keys = int(random.choice([queries, keys, keys, 9]))
    options, allowed, dropped = {}, np.ones((2, 2, queries, keys), bool), 1.0
    if random.random() < 0.3:
        options["is_causal"] = True
        allowed &= np.tri(queries, keys, dtype=bool)
    if random.random() < 0.3:
        options["mask"] = random.random([random.choice([1, n]) for n in allowed.shape]) < 0.8
        allowed &= options["mask"]
    if random.random() < 0.3:
        options["key_value_seq_lengths"] = lengths = random.integers(keys + 1, size=2)
        allowed &= np.arange(keys) < lengths[:, None, None, None]
    if random.random() < 0.3:
        ids = tuple(random.integers(2, size=(2, n)) for n in (queries, keys))
        options["segment_ids"] = ids
        allowed &= ids[0][:, None, :, None] == ids[1][:, None, None, :]
    if random.random() < 0.5:
        options |= {"dropout_rate": 0.1, "dropout_rng": key}
        dropped = oracle.dropout_factors(key, 0.1, allowed.shape)
    args = operands(precision.dtype, queries, keys, dim, key_heads=int(random.choice([1, 2])))
    if random.random() < 0.4:
        options["local_window_size"] = window = tuple(random.choice([5, 64, 100], 2).tolist())
        allowed &= within(queries, keys, *window)
    return precision, args, options, {"allowed": allowed, "dropped": dropped}


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.sampled(2)
def test_random_shapes_and_masks(family, seed):
    precision, args, options, reference = random_case(seed)
    check(family, precision, args, options, **reference)


@on(REFERENCE)
def test_bias_and_several_batch_axes(family):
    args, bias = [normal(i, 2, 3, 5, 2, 8) for i in range(3)], normal(4, 3, 1, 5, 5)
    check(family, "fp32", args, {"bias": bias}, bias=bias)


@on(MMA_ON_CPU, MMA, HOPPER)
@pytest.mark.parametrize(
    "precision, dim, value_dim",
    [
        (Mode.FP16_ACC32, 192, 136),
        (Mode.TRUE_FP16, 80, 80),
        (Mode.FP16_ACC32, 24, 56),
        (Mode.TRUE_FP16, 256, 256),
        (Mode.BF16, 256, 256),
    ],
)
@pytest.mark.sampled(1)
def test_other_head_sizes(family, precision, dim, value_dim):
    if dim > 128:
        family.need(Mode.BF16)  # They need more shared memory than Turing has.
    query, key, _ = operands(precision.dtype, 70, 140, dim, key_heads=1)
    args = query, key, normal(2, 2, 140, 1, value_dim, dtype=precision.dtype)
    check(family, precision, args, {"is_causal": True}, allowed=np.tri(70, 140, dtype=bool))


@on(REFERENCE, MMA_ON_CPU, MMA)
def test_fp32_operands_get_an_fp32_result(family):
    check(family, "fp16_acc32", operands(np.float32, 40, 40), {})
    zeros, value = np.zeros((1, 64, 1, 64), np.float32), np.ones((1, 64, 1, 64), np.float32)
    value[:, 0] = 1 + 2**-10
    attend = functools.partial(dot_product_attention, precision="fp16_acc32")
    np.testing.assert_allclose(family.run(attend, zeros, zeros, value), 1 + 2**-16, atol=1e-6)


def test_padding_may_hold_nan(family):
    def attend(query, key, value):
        return dot_product_attention(
            query, key, value, precision="true_fp16", key_value_seq_lengths=2
        )

    value = np.float16([1, 3, np.nan, np.nan])[:, None, None] * np.ones(32, np.float16)
    out, grads = family.value_and_grads(attend, np.zeros((20, 1, 32), np.float16), value, value)
    np.testing.assert_array_equal(out, 2)
    assert all(np.isfinite(grad).all() for grad in grads)


def test_segment_ids_as_a_list_are_a_pair():
    args, ids = operands(np.float32, 4, 4, dim=8), [np.int32([0, 0, 1, 1]), np.int32([1, 0, 0, 1])]
    ids = [np.stack([own, own]) for own in ids]
    out = dot_product_attention(*args, segment_ids=ids, precision="fp32")
    allowed = ids[0][:, None, :, None] == ids[1][:, None, None, :]
    assert_close(out, in_fp32(functools.partial(oracle.attention, allowed=allowed), *args)[0], 1e-5)


def test_a_dropout_rate_may_be_an_array():
    args, key = operands(np.float32, 4, 4, dim=8), jax.random.key(0)
    out = dot_product_attention(
        *args, dropout_rate=jnp.float32(0.1), dropout_rng=key, precision="fp32"
    )
    dropped = oracle.dropout_factors(key, 0.1, (2, 2, 4, 4))
    assert_close(out, in_fp32(functools.partial(oracle.attention, dropped=dropped), *args)[0], 1e-5)


def test_a_bias_that_masks_a_whole_row():
    query, value = np.zeros((1, 3, 1, 1), np.float32), np.float32([1, 10, 100]).reshape(1, 3, 1, 1)
    bias = np.full(3, np.finfo(np.float32).min)
    out = dot_product_attention(query, query, value, bias, precision="fp32")
    np.testing.assert_allclose(out, 37, rtol=TOLERANCE["fp32"])


def test_traced_scale():
    args = operands(np.float32, 4, 4, dim=8)
    ours = jax.jit(lambda scale: dot_product_attention(*args, scale=scale, precision="fp32"))
    assert_close(ours(8**-0.5), in_fp32(oracle.attention, *args)[0], 1e-5)


def test_padded_queries_give_zeros():
    args = operands(np.float32, 4, 4, dim=8)
    out = dot_product_attention(*args, precision="fp32", query_seq_lengths=np.array([4, 1]))
    assert np.all(out[1, 1:] == 0)
    assert np.all(out[0] != 0)


def swamped_attention(family, precision, idle_queries):
    """How much of the small terms each of the six products keeps: about 1, or 0 in fp16.

    Each probe has 64 tokens of 64 dimensions, so it runs the kernels wherever they exist.
    Idle queries change no sum, but make it too long for the backward kernel of short sequences.
    """
    terms, zeros = np.float16([2048] + [1 / 32] * 63), np.zeros((1, 64, 1, 64), np.float16)
    small = 63 / 32

    @jax.jit
    def run(query, key, value, cotangent):
        attend = functools.partial(dot_product_attention, precision=precision, scale=1.0)
        padding = (0, 0), (0, idle_queries), (0, 0), (0, 0)
        query, cotangent = jnp.pad(query, padding), jnp.pad(cotangent, padding)
        out, pullback = jax.vjp(attend, query, key, value)
        return [x[0, :, 0].astype(jnp.float32) for x in (out, *pullback(cotangent))]

    def filled(*entries):
        x = zeros.copy()
        for index, value in entries:
            x[0, :, 0][index] = value
        return x

    family.assert_runs(run, *[zeros] * 4)
    down = filled((np.s_[:, 0], terms))
    two_rows = filled((np.s_[0], terms), (np.s_[1:, 0], 2048))
    ones, first, signs = zeros + 1, filled((np.s_[:, 0], 1)), np.float16([1, -1] * 32)
    # Key 0 scores 2048 + small and the rest 2048, so its weight reveals the sum.
    weight = run(ones, two_rows, filled((np.s_[0], 1)), zeros)[0][0, 0]
    alternating = filled((np.s_[:, 0], 64 * signs))
    return {
        "scores": jnp.log(63 * weight / (1 - weight)) / small,
        "output": (64 * run(zeros, zeros, down, zeros)[0][0, 0] - 2048) / small,
        "value_grad": (64 * run(zeros, zeros, zeros, down)[3][0, 0] - 2048) / small,
        "query_grad": (run(zeros, down * signs[:, None, None], alternating, first)[1][0, 0] - 2048)
        / small,
        "key_grad": (run(down, zeros, alternating, first)[2][0, 0] - 2048) / small,
        # The weights' gradient is 2048 + small for key 0, and -2048 for key 1.
        "weight_grad": (
            run(first, zeros, filled((np.s_[0], terms), (np.s_[1, 0], -2048)), ones)[2][0, 0] - 2048
        )
        / small,
    }


@pytest.mark.parametrize(
    "forward, backward", [("true_fp16", "fp16_acc32"), ("fp16_acc32", "true_fp16")]
)
@pytest.mark.parametrize("idle_queries", [0, 128])
def test_accumulators_of_all_six_products(family, forward, backward, idle_queries):
    # No product of attention has a weight, so the third mode must not matter.
    kept = swamped_attention(family, Policy(forward, backward, "fp32"), idle_queries)
    modes = {name: forward if name in ("scores", "output") else backward for name in kept}
    expected = {name: float(mode == "fp16_acc32") for name, mode in modes.items()}
    assert {name: float(x) for name, x in kept.items()} == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize("precision", HALF_MODES)
def test_large_scores_and_values_stay_finite(family, precision):
    family.need(precision)
    forty = np.full((1, 128, 1, 64), 40, precision.dtype)
    attend = functools.partial(dot_product_attention, precision=precision)
    out = family.run(attend, forty, forty, 1024 * forty)
    np.testing.assert_allclose(np.float32(out), 40960, rtol=4e-3)


def test_mask_gives_exact_zeros_in_fp16():
    ones, seen = np.ones((1, 2, 1, 8), np.float16), []
    options = dict(mask=np.array([1, 0]), precision="true_fp16", on_weights=seen.append)
    dot_product_attention(ones, ones, ones, **options)
    np.testing.assert_array_equal(seen[0][0, 0], [[1, 0], [1, 0]])


@pytest.mark.parametrize(
    "options, message",
    [
        ({"mask": np.ones((3, 3))}, r"mask of shape \(3, 3\).*\(2, 2, 4, 4\)"),
        ({"local_window_size": -1}, "local_window_size is a whole number"),
        ({"soft_cap": 0}, "soft_cap must be a number above 0"),
        ({"implementation": "flash"}, "implementation 'flash'"),
        ({"dropout_rate": 0.1}, "pass dropout_rng"),
        ({"dropout_rate": 1.5}, "between 0 and 1"),
        ({"segment_ids": np.ones((2, 5), int)}, r"segment_ids of shape \(2, 5\)"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        dot_product_attention(*operands(np.float32, 4, 4), **options)


def test_a_traced_scale_for_each_head_is_refused():
    x = np.ones((1, 2, 2, 4), np.float32)
    with pytest.raises(ValueError, match="scale must be one number"):
        jax.eval_shape(lambda s: dot_product_attention(x, x, x, scale=s), np.ones((2, 1, 1)))
