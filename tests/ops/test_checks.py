"""An option is checked alike wherever it is taken."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fp16gemm import (
    add_layer_norm,
    add_norm,
    dot_product_attention,
    linear_cross_entropy,
    linen,
    mlp,
    packed_attention,
    rope,
)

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


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (ATTENTION, "is_causal"),
        (ATTENTION, "broadcast_dropout"),
        (ATTENTION, "return_residual"),
        (functools.partial(packed_attention, np.ones((1, 2, 6)), 1), "is_causal"),
        (functools.partial(rope, X), "interleaved"),
        (functools.partial(mlp, X, np.ones((4, 4)), None, np.ones((2, 4))), "gated"),
        (functools.partial(add_norm, X, X, None, None), "norm_first"),
        (functools.partial(add_layer_norm, X, X, np.ones(4), None), "fork"),
    ],
)
def test_text_is_no_flag(call, name):
    with pytest.raises(ValueError, match=f"{name} must be True or False; got 'false'"):
        call(**{name: "false"})


@pytest.mark.parametrize("ids", [(1, 2), (1, 1, 2)])
def test_a_flat_tuple_of_segment_ids_is_one_array(ids):
    x = np.ones((1, len(ids), 1, 4), np.float32)

    def traced(ids):
        return str(jax.make_jaxpr(lambda: dot_product_attention(x, x, x, segment_ids=ids))())

    assert traced(ids) == traced(list(ids))


def test_the_scale_of_ropes_norm_may_be_a_list():
    assert jax.eval_shape(lambda: rope(X, norm_scale=[1.0] * 4)).shape == X.shape
