"""Masks as kernels read them, against NumPy."""

import jax
import numpy as np
import pytest

from fp16gemm.kernels.tile_spans import mask_bits


@pytest.mark.parametrize("of_queries", [False, True])
@pytest.mark.parametrize("shape", [(2, 3, 70, 131), (1, 1, 64, 32), (1, 2, 1, 33)], ids=str)
def test_each_bit_is_one_score(shape, of_queries):
    mask = np.random.default_rng(0).random(shape) < 0.5
    by_rows = mask if of_queries else mask.mT
    padded = np.zeros((*shape[:2], 192, 160), bool)
    padded[..., : by_rows.shape[2], : by_rows.shape[3]] = by_rows
    expected = np.packbits(padded, axis=3, bitorder="little").view("<i4").mT
    found = jax.jit(mask_bits, static_argnums=(1, 2, 3))(mask, of_queries, 192, 160)
    np.testing.assert_array_equal(found, expected)
