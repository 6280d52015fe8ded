"""The per-shard path on real GPUs: one, or as many as there are."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from fp16gemm import dot_product_attention, matmul
from tests.support.swamping import ALONG_BOTH, ALONG_ROWS, ONES, SWAMPED, N

pytestmark = pytest.mark.gpu
KINDS = ["auto", "explicit", "shard_map"]


def data_mesh(kind):
    count = max(n for n in (1, 2, 4) if n <= jax.local_device_count())
    types = (AxisType.Explicit if kind == "explicit" else AxisType.Auto,)
    return jax.make_mesh((count,), ("data",), types, devices=jax.local_devices()[:count])


@pytest.mark.parametrize("kind", KINDS)
def test_a_data_parallel_product_swamps_on_each_device(kind, fp16_backend):
    product, mesh = functools.partial(matmul, precision="true_fp16"), data_mesh(kind)
    if kind == "shard_map":
        product = jax.shard_map(product, in_specs=(P("data"), P()), out_specs=P("data"))

    @jax.jit
    def results(swamp, ones, cotangent, weight):
        return product(swamp, weight), *jax.vjp(product, ones, weight)[1](cotangent)

    with jax.set_mesh(mesh):
        rows = jax.device_put((ALONG_ROWS, ONES, ALONG_BOTH), P("data"))
        corners = [np.asarray(x)[0, 0] for x in results(*rows, jax.device_put(ONES, P()))]
    # Only the first device holds the large term of the weight gradient's sum.
    assert corners == [SWAMPED, SWAMPED, SWAMPED + (N - N // mesh.size) / 32]


@pytest.mark.parametrize("kind", KINDS)
def test_data_parallel_attention_matches_jaxs(kind):
    def results(attention, x):
        out, pull = jax.vjp(lambda x: attention(x, x, x), x)
        return out, *pull(x)

    x = np.random.default_rng(0).normal(0, 0.5, (4, N, 2, 64)).astype(np.float16)
    with jax.default_matmul_precision("highest"):
        expected = results(jax.nn.dot_product_attention, jnp.float32(x))
    ours = functools.partial(dot_product_attention, precision="true_fp16")
    if kind == "shard_map":
        ours = jax.shard_map(ours, in_specs=P("data"), out_specs=P("data"))
    with jax.set_mesh(data_mesh(kind)):
        actual = jax.jit(functools.partial(results, ours))(jax.device_put(x, P("data")))
    for value, exact in zip(jax.device_get(actual), jax.device_get(expected), strict=True):
        assert np.linalg.norm(value - exact) < 5e-3 * np.linalg.norm(exact)
