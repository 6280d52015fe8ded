"""A few queries against a long cache."""

import functools

import numpy as np
import pytest

from fp16gemm import Mode, dot_product_attention
from tests.support import oracle
from tests.support.families import MMA, MMA_ON_CPU, on
from tests.support.oracle import TOLERANCE, assert_close, in_fp32, normal

pytestmark = on(MMA_ON_CPU, MMA)
ROOM = 777  # Three parts, which end inside a tile.


def operands(dtype, queries, heads, key_heads, dim=32):
    sides = (queries, heads), (ROOM, key_heads), (ROOM, key_heads)
    return [normal(i, 3, *side, dim, dtype=dtype) for i, side in enumerate(sides)]


def filled(queries, lengths):
    """The last queries of each row's filled part, each of which sees itself and all before."""
    last = np.reshape(lengths, (-1, 1, 1, 1)) - queries + np.arange(queries)[:, None]
    return np.arange(ROOM) <= last


@pytest.mark.parametrize(
    "mode, queries, heads, key_heads, has_bias",
    [
        (Mode.TRUE_FP16, 1, 4, 2, False),
        (Mode.BF16, 16, 5, 1, False),
        (Mode.FP16_ACC32, 3, 4, 2, True),
    ],
)
@pytest.mark.sampled(1)
def test_rows_of_any_length(family, mode, queries, heads, key_heads, has_bias):
    family.need(mode)
    mask, args = filled(queries, [ROOM, 20, 0]), operands(mode.dtype, queries, heads, key_heads)
    args += [normal(3, heads, queries, ROOM)] * has_bias
    ours = functools.partial(dot_product_attention, mask=mask, soft_cap=3.0, precision=mode)

    def reference(query, key, value, bias=0.0):
        return oracle.attention(query, key, value, mask, bias, soft_cap=3.0)

    assert_close(
        family.value_and_grads(ours, *args), in_fp32(reference, *args), 2 * TOLERANCE[mode]
    )


def test_only_the_filled_part_is_read(family):
    query, key, value = operands(np.float16, 1, 2, 1)
    mask = filled(1, [300, 40, 320])
    expected = in_fp32(functools.partial(oracle.attention, allowed=mask), query, key, value)[0]
    value[:, 320:] = np.nan
    attend = functools.partial(dot_product_attention, mask=mask, precision="fp16_acc32")
    assert_close(family.run(attend, query, key, value), expected, 1e-3)


@pytest.mark.parametrize("mode, kept", [("true_fp16", 0), ("fp16_acc32", 1)])
@pytest.mark.sampled(1)
def test_each_part_sums_in_the_modes_accumulator(family, mode, kept):
    zeros = np.zeros((1, 512, 1, 32), np.float32)
    value = zeros.copy()
    value[:, 0], value[:, 16:256] = 2048, 1 / 32
    attend = functools.partial(dot_product_attention, precision=mode)
    total = 512 * family.run(attend, zeros[:, :1], zeros, value)
    np.testing.assert_allclose(total, 2048 + kept * 240 / 32, atol=0.01)
