"""Which implementation attention gets, at the edges of what each can take."""

import functools
import inspect

import jax
import jax.numpy as jnp
import pytest

from fp16gemm import dot_product_attention, explain
from fp16gemm.runtime.card import H100
from tests.support.cards import RTX_4090, T4, needs_hopper_jax, needs_nvrtc

pytestmark = needs_nvrtc
on_h100 = functools.partial(pytest.param, H100, marks=needs_hopper_jax)


@pytest.mark.parametrize(
    "card, shape, keys, options, expected",
    [
        (RTX_4090, (65535, 64, 1, 8), 64, {}, "cudnn"),
        (RTX_4090, (65536, 64, 1, 8), 64, {}, "mma"),
        (RTX_4090, (1, 64, 65536, 8), 64, {}, "mma"),
        (RTX_4090, (4096, 1024, 8, 64), 1024, {}, "mma"),
        (RTX_4090, (2, 64, 2, 256), 64, {}, "mma"),
        (RTX_4090, (2, 64, 2, 64), 64, {"implementation": "xla"}, None),
        (RTX_4090, (2, 64, 2, 264), 64, {}, None),
        (T4, (2, 64, 2, 136), 64, {}, None),
        on_h100((2, 64, 2, 64), 64, {}, "hopper"),
        on_h100((2, 64, 2, 256), 64, {"implementation": "cudnn"}, "cudnn"),
        on_h100((2, 64, 2, 64), 64, {"implementation": "cudnn", "soft_cap": 9}, "hopper"),
        on_h100((2, 512, 2, 72), 512, {}, "hopper"),
        on_h100((2, 197, 2, 72), 197, {}, "mma"),
        on_h100((2, 16, 2, 64), 256, {}, "mma"),
        on_h100((2, 16, 2, 64), 255, {}, None),
    ],
)
def test_the_first_that_can_launch_it(pretend, card, shape, keys, options, expected):
    pretend(card)
    query, key = (
        jax.ShapeDtypeStruct((shape[0], n, *shape[2:]), jnp.float16) for n in (shape[1], keys)
    )
    attend = functools.partial(dot_product_attention, precision="fp16_acc32", **options)
    assert [op.backend for op in explain(attend, query, key, key).operations] == [expected]


def test_jax_still_has_the_call_that_gives_cudnns_statistics():
    from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

    assert {"scale", "mask_type", "return_residual"} <= {
        *inspect.signature(dot_product_attention).parameters
    }
    assert MaskType.CAUSAL != MaskType.NO_MASK
