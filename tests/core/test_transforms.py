"""true_fp16 stays in force under every JAX transform, for every layer."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fp16gemm
from fp16gemm import explain, matmul
from tests.support.fake_kernels import fake_kernels  # noqa: F401
from tests.support.fixtures import on_cpu  # noqa: F401
from tests.support.swamping import ALONG_COLUMNS, ALONG_ROWS, EXACT, LAYERS, ONES, SWAMPED, N

pytestmark = pytest.mark.usefixtures("on_cpu")

# Scaled down, lest another GEMM of the attention layers overflow. Results are scaled back.
ROWS, COLUMNS = ALONG_ROWS / 16, ALONG_COLUMNS / 16
CORNER = np.zeros_like(ONES)
CORNER[0, 0] = 1


def input_gradient(f, cotangent=ROWS):
    return jax.grad(lambda x: (f(x, ONES) * cotangent).sum())(ONES)


def hessian(f):
    def bilinear(t):
        return (f(t[0] * CORNER, t[1] * ONES) * ROWS).sum()

    return jax.hessian(bilinear)(jnp.ones(2))[:1, 1:]


def grad_of_grad(f):
    """The input gradient is linear in the cotangent, and its own gradient is a forward product."""
    return jax.grad(lambda cotangent: (input_gradient(f, cotangent) * ROWS).sum())(CORNER)


def scanned(f):
    return lambda x, w: lax.scan(lambda x, w: (f(x, w), None), x, w[None])[0]


# Each takes a function (x, w) -> x @ w, and returns a matrix whose corner is the sum of SWAMP / 16.
TRANSFORMS = {
    "jit": lambda f: jax.jit(f)(ROWS, ONES),
    "vmap of x": lambda f: jax.vmap(f, (1, None))(jnp.stack([ONES, ROWS], 1), ONES)[1],
    "vmap of w": lambda f: jax.vmap(f, (None, 2))(ROWS, jnp.stack([ROWS, ONES], 2))[1],
    "vmap of both": lambda f: jax.vmap(f)(jnp.stack([ONES, ROWS]), jnp.stack([ROWS, ONES]))[1],
    "grad of x": input_gradient,
    "grad of w": lambda f: jax.grad(lambda w: (f(ONES, w) * COLUMNS).sum())(ONES),
    "grad of grad": grad_of_grad,
    "jvp": lambda f: jax.jvp(lambda x: f(x, ONES), (ONES,), (ROWS,))[1],
    "hessian": hessian,
    "scan": lambda f: scanned(f)(ROWS, ONES),
    "grad of scan": lambda f: input_gradient(scanned(f)),
    "remat": lambda f: input_gradient(jax.checkpoint(f)),
    "remat with a policy": lambda f: input_gradient(
        jax.checkpoint(f, policy=fp16gemm.dots_saveable)
    ),
}


def corners(f):
    """One program for all transforms, since compiling is most of the cost."""
    run = jax.jit(lambda: {name: 16 * use(f)[0, 0] for name, use in TRANSFORMS.items()})
    return jax.tree.map(float, run())


@pytest.mark.parametrize("layer", [name for name in LAYERS if not name.endswith("hook")])
@pytest.mark.sampled(4)
def test_every_transform_keeps_true_fp16(layer):
    f = LAYERS[layer]("true_fp16")
    assert corners(f) == dict.fromkeys(TRANSFORMS, SWAMPED)
    assert f(ALONG_ROWS, ONES)[0, 0] == SWAMPED  # Eagerly.
    assert jax.eval_shape(f, ONES, ONES) == jax.ShapeDtypeStruct((N, N), jnp.float32)


def test_every_transform_keeps_true_fp16_under_with_precision():
    f = fp16gemm.with_precision(jnp.matmul, "true_fp16")
    assert corners(f) == dict.fromkeys(TRANSFORMS, SWAMPED)


def test_every_transform_would_show_a_wider_accumulator():
    assert corners(LAYERS["linen.Dense"]("fp16_acc32")) == dict.fromkeys(TRANSFORMS, EXACT)


def forward_products(f):
    rows = explain(jax.grad(lambda x: jnp.sin(f(x, ONES)).sum()), ONES)
    return sum(row.role == "forward" for row in rows)


@pytest.mark.parametrize("precision", ["true_fp16", None])
def test_dots_saveable_spares_the_recomputation(precision):
    def f(x, w):
        return jnp.sin(matmul(x, w, precision=precision))

    assert forward_products(jax.checkpoint(f)) == 2
    assert forward_products(jax.checkpoint(f, policy=fp16gemm.dots_saveable)) == 1


POLICIES = jax.checkpoint_policies


@pytest.mark.parametrize("product", [matmul, fp16gemm.dense])
@pytest.mark.parametrize(
    ("policy", "count"),
    [
        (POLICIES.nothing_saveable, 2),
        (POLICIES.dots_saveable, 1),
        (POLICIES.dots_with_no_batch_dims_saveable, 1),
        (POLICIES.offload_dot_with_no_batch_dims("device", "pinned_host"), 1),
    ],
)
def test_jaxs_own_policies_see_our_products(product, policy, count, fake_kernels):
    def f(x, w):
        return jnp.sin(product(x, w, precision="fp32"))

    kept = jax.checkpoint(f, policy=policy)
    assert forward_products(kept) == count
    x, w = np.float32([[0.5, 1.0]]), np.float32([[2.0], [-3.0]])
    step = jax.grad(lambda x: kept(x, w).sum())
    np.testing.assert_allclose(jax.jit(step)(x), np.cos(x @ w) * w.T, rtol=1e-5)
    assert ("<host>" in str(jax.make_jaxpr(step)(x))) == ("offload" in str(policy).lower())


@pytest.mark.parametrize("policy", ["dots_saveable", "dots_with_no_batch_dims_saveable"])
def test_with_precision_keeps_jaxs_checkpoint_policies_working(policy):
    @functools.partial(jax.checkpoint, policy=getattr(jax.checkpoint_policies, policy))
    def f(x, w):
        return jnp.sin(x @ w)

    assert forward_products(fp16gemm.with_precision(f, "true_fp16")) == 1
