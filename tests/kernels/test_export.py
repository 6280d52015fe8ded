"""`jax.export` gets only what it can store, in the same mode."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from fp16gemm import linen, matmul, use_backend
from fp16gemm.dispatch import products
from fp16gemm.runtime.card import H100
from tests.sharding.test_sharded_products import make_mesh, put
from tests.support.cards import RTX_4090, T4, for_cuda, needs_hopper_jax, needs_nvrtc
from tests.support.oracle import assert_close, normal
from tests.support.stock_models import filled
from tests.support.swamping import ALONG_ROWS, ONES, SWAMPED

X = normal(0, 2, 64, 64)
ON_H100 = pytest.param(H100, marks=needs_hopper_jax)


def transformer(precision, dtype):
    """With a norm, RoPE, attention and a gated MLP, and its arguments."""
    layer = linen.Transformer(1, 1, 64, gated=True, rope_theta=10.0, precision=precision)
    return jax.jit(layer.apply), (
        filled(jax.eval_shape(layer.init, jax.random.key(0), X)),
        dtype(X),
    )


@needs_nvrtc
@pytest.mark.parametrize("card", [RTX_4090, ON_H100])
@pytest.mark.sampled(1)
def test_a_transformer_is_exported_for_a_gpu(pretend, card):
    pretend(card)
    apply, args = transformer("bf16", jnp.bfloat16)
    exported = jax.export.export(apply, platforms=["cuda"])(*args)
    assert ("mosaic_gpu" in exported.mlir_module()) == (card is H100)


@needs_nvrtc
def test_an_export_leaves_a_later_compile_its_kernels(pretend):
    pretend(RTX_4090)
    layer = linen.LayerNorm(precision="bf16")
    apply, args = jax.jit(layer.apply), (jax.eval_shape(layer.init, jax.random.key(0), X), X)
    assert jax.export.export(apply, platforms=["cuda"])(*args).vjp()
    assert "fp16gemm_mma_norm" in for_cuda(apply, *args)


@pytest.mark.parametrize("card", [T4, RTX_4090])
def test_a_mode_that_has_only_such_kernels_is_emulated_with_a_warning(pretend, on_cpu, card):
    pretend(card)
    products._warn_once.cache_clear()
    product = jax.jit(lambda a, b: matmul(a, b, precision="true_fp16"))
    with pytest.warns(RuntimeWarning, match="emulates that mode, slowly.*export in fp16_acc32"):
        exported = jax.export.export(product, platforms=["cpu"])(ALONG_ROWS, ONES)
    assert exported.call(ALONG_ROWS, ONES)[0, 0] == SWAMPED
    with use_backend("cublas"), pytest.raises(ValueError, match="export cannot store it"):
        jax.export.export(product, platforms=["cpu"])(ALONG_ROWS, ONES)


def test_a_program_on_an_automatic_mesh_is_exported(on_cpu):
    args = put(make_mesh("auto"), (ALONG_ROWS, ONES), (P("data"), P()))
    product = jax.jit(lambda a, b: matmul(a, b, precision="true_fp16"))
    exported = jax.export.export(product, platforms=["cpu"])(*args)
    assert np.asarray(exported.call(*args))[0, 0] == SWAMPED


@pytest.mark.mma
def test_an_exported_transformer_gives_the_kernels_result():
    apply, args = transformer("fp16_acc32", jnp.float16)
    assert_close(jax.export.export(apply)(*args).call(*args), apply(*args), 3e-3)
