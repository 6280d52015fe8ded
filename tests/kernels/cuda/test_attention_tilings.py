"""Every tiling that a card might pick, and the skipping of tiles."""

import functools

import numpy as np
import pytest

from fp16gemm import Mode, dot_product_attention
from fp16gemm.kernels.cuda.attention import attention, tiling
from tests.support import oracle
from tests.support.cards import RTX_4090, T4
from tests.support.families import HOPPER, MMA, MMA_ON_CPU, on
from tests.support.oracle import TOLERANCE, assert_close, in_fp32, normal


@on(MMA_ON_CPU, MMA)
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize(
    "card, mode, choice",
    [(RTX_4090, Mode.TRUE_FP16, 1), (RTX_4090, Mode.FP16_ACC32, 1), (T4, Mode.TRUE_FP16, 0)],
)
@pytest.mark.sampled(1)
def test_the_tilings_that_an_h100_does_not_pick(family, monkeypatch, card, mode, choice, dim):
    if card is RTX_4090:
        family.need(Mode.BF16)  # They need more shared memory than Turing has.

    def chosen(spec, shape, masks, _):
        forward, backward = tiling.tilings(spec, shape, masks, card)
        return tiling.Tilings((forward[choice],), (backward[choice],))

    monkeypatch.setattr(attention, "tilings", chosen)
    args = [normal(i, 1, 150, heads, dim, dtype=np.float16) for i, heads in enumerate([2, 1, 1])]
    ours = functools.partial(dot_product_attention, precision=mode, local_window_size=(99, 0))
    allowed = np.tri(150, dtype=bool) & ~np.tri(150, k=-100, dtype=bool)
    expected = in_fp32(functools.partial(oracle.attention, allowed=allowed), *args)
    assert_close(family.value_and_grads(ours, *args), expected, 1.5 * TOLERANCE[mode])


@on(MMA_ON_CPU, MMA, HOPPER)
@pytest.mark.parametrize(
    "options",
    [
        {"segment_ids": np.arange(384) // 128},
        {"local_window_size": (20, 0)},
        {"mask": np.tri(384, dtype=bool) & ~np.tri(384, k=-21, dtype=bool)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_tiles_that_are_ruled_out_are_never_read(family, options):
    """A weight of zero would not hide a NaN, so the last queries show if the first keys ran."""
    query, key, value = (normal(i, 384, 1, 32, dtype=np.float16) for i in range(3))
    value[:128] = np.nan
    attend = functools.partial(dot_product_attention, precision="true_fp16", **options)
    out, grads = family.value_and_grads(attend, query, key, value)
    assert np.isnan(out[:128]).all()
    assert all(np.isfinite(x[-64:]).all() for x in (out, *grads))
