"""Transforms and `with_precision` on the GPU. The CPU tests of both cover every layer."""

import jax
import jax.numpy as jnp
import pytest

from fp16gemm import explain, with_precision
from tests.core.test_transforms import TRANSFORMS, corners
from tests.support import stock_models
from tests.support.swamping import EXACT, LAYERS, SWAMPED, three_sums

pytestmark = pytest.mark.gpu


def test_every_transform_keeps_true_fp16(fp16_backend):
    assert corners(LAYERS["nnx.Linear"]("true_fp16")) == dict.fromkeys(TRANSFORMS, SWAMPED)


def test_with_precision_gives_each_gemm_its_mode():
    f = with_precision(jax.jit(jnp.dot), "true_fp16,weight_grad=fp16_acc32")
    assert three_sums(f) == (SWAMPED, SWAMPED, EXACT)


def test_a_stock_transformer_is_routed_to_the_gpus_back_ends():
    model = with_precision(stock_models.nnx_transformer(), "true_fp16")
    backends = {row.backend for row in explain(model, stock_models.IDS)}
    assert backends in ({"hopper"}, {"mma"}, {"cublas"})
