"""An option that is a number is checked alike wherever it is taken."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fp16gemm import add_norm, dot_product_attention, linear_cross_entropy, linen, rope

X = np.ones((1, 2, 1, 4), np.float32)
ATTENTION = functools.partial(dot_product_attention, X, X, X)
LOSS = functools.partial(linear_cross_entropy, X[0, 0], np.ones((4, 3)), np.zeros(1, int))


def block(**options):
    return linen.TransformerBlock(1, 4, **options).soft_cap


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (ATTENTION, "soft_cap"),
        (LOSS, "soft_cap"),
        (block, "soft_cap"),
        (functools.partial(rope, X), "theta"),
        (functools.partial(rope, X), "epsilon"),
        (functools.partial(add_norm, X, X, None, None), "epsilon"),
    ],
)
def test_a_number_may_be_a_known_array_and_a_bad_one_is_named(call, name):
    known = jnp.float32(3)
    jax.eval_shape(lambda: call(**{name: known}))
    for bad in -1, "3", True, np.inf, np.ones(2):
        with pytest.raises(ValueError, match=f"{name} must be a number"):
            jax.eval_shape(functools.partial(call, **{name: bad}))
    with pytest.raises(TypeError, match=f"{name} cannot be traced"):
        jax.eval_shape(lambda value: call(**{name: value}), known)
