import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fp16gemm.numerics import dropout

pytestmark = pytest.mark.optimized


def kept(seed, rate, shape=(1024, 1024)):
    words = dropout.draw(jax.random.key(seed), rate, shape)
    return np.asarray(dropout.apply(jnp.ones(shape), words, rate))


def test_mask_looks_like_independent_coin_flips():
    values = kept(0, 0.1)
    np.testing.assert_allclose(np.unique(values), [0, 1 / 0.9], rtol=1e-6)
    noise = ((values > 0) - 0.9) / 0.3
    assert abs(noise.mean()) < 4 / 1024
    for axis in (0, 1):
        assert noise.mean(axis).std() == pytest.approx(1 / 32, rel=0.1)
    # Structure among rows or columns would lift the top singular value above a random matrix's.
    assert np.linalg.norm(noise, 2) == pytest.approx(2 * 32, rel=0.03)
    assert abs(np.mean(noise * ((kept(1, 0.1) > 0) - 0.9) / 0.3)) < 4 / 1024


def test_rates_of_zero_and_one():
    assert np.all(kept(0, 0.0, (8, 8)) == 1)
    assert np.all(kept(0, 1.0, (8, 8)) == 0)
