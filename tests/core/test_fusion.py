"""`FusedOp` under every transform, and the real operations under `vmap` and `with_precision`."""

import dataclasses
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.custom_partitioning import custom_partitioning

import fp16gemm
from fp16gemm import explain, with_precision
from fp16gemm.core import fusion
from fp16gemm.core.axes import Axes
from fp16gemm.dispatch.request import Request
from fp16gemm.dispatch.select import KernelTable
from fp16gemm.kernels.implementation import Implementation
from fp16gemm.ops.mlp import mlp
from tests.support.cards import RTX_4090
from tests.support.fake_kernels import fake_kernels  # noqa: F401
from tests.support.oracle import assert_close, normal
from tests.support.swamping import ALONG_ROWS, EXACT, ONES, SWAMPED, three_sums

pytestmark = pytest.mark.usefixtures("on_cpu")


def wave_grads(angle, y, cotangent):
    turn = custom_partitioning(lambda x: jnp.exp(1j * x))  # As in cuDNN's attention.
    turn.def_partition(None, sharding_rule="i -> i")
    wave = turn(angle)
    return wave.real * y * cotangent, wave.imag * cotangent


WAVE_KERNELS = types.SimpleNamespace(sin=lambda x: jnp.tan(x) * jnp.cos(x), grads=wave_grads)


@dataclasses.dataclass(frozen=True)
class Wave(fusion.FusedOp):
    """Its kernels use operations that its reference does not, so that they can be seen."""

    table = KernelTable("wave", [Implementation("test", lambda: WAVE_KERNELS, {})])
    request = Request()

    def axes(self, inputs):
        return Axes("b", "b", "b", "b")

    def describe(self, inputs, shift):
        return None

    def reference(self, inputs, shift, saves):
        x, y = inputs
        return jnp.sin(x + shift) * y, (x + shift,) if saves else ()

    def forward(self, kernels, inputs, shift, saves):
        x, y = inputs
        return kernels.sin(x + shift) * y, (x + shift,) if saves else ()

    def backward(self, kernels, inputs, shift, saved, cotangent):
        return kernels.grads(*saved, inputs[1], cotangent)


@pytest.fixture
def wave_kernels(pretend):
    """They are plain JAX, so they run on the CPU while it passes for a GPU."""
    pretend(RTX_4090)
    return WAVE_KERNELS


def fused(x, y):
    return fusion.run(Wave(), (x, y), jnp.arange(3))


def plain(x, y):
    return jnp.sin(x + jnp.arange(3)) * y


def loss(f):
    return lambda x, y: (f(x, y) ** 2).sum()


TRANSFORMS = {
    "value": lambda f: f,
    "grad": lambda f: jax.grad(loss(f), (0, 1)),
    "grad of one input": lambda f: jax.grad(loss(f), 1),
    "jacfwd": jax.jacfwd,
    "jacrev": jax.jacrev,
    "hessian": lambda f: jax.hessian(loss(f)),
    "grad of grad": lambda f: jax.grad(loss(jax.grad(loss(f)))),
    "remat": lambda f: jax.grad(loss(jax.checkpoint(f))),
    "vmap": lambda f: jax.grad(loss(lambda x, y: jax.vmap(f, (0, None))(jnp.stack([x, y]), y))),
    "scan": lambda f: jax.grad(loss(lambda x, y: jax.lax.fori_loop(0, 2, lambda _, x: f(x, y), x))),
    "transposed vjp": lambda f: lambda x, y: jax.linear_transpose(jax.vjp(f, x, y)[1], x)((x, y)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transform(name, wave_kernels):
    args = normal(0, 3), normal(1, 3)
    assert_close(jax.jit(TRANSFORMS[name](fused))(*args), TRANSFORMS[name](plain)(*args), 1e-5)


@pytest.mark.parametrize("name", ["grad", "remat", "vmap", "scan"])
def test_the_backward_kernel_is_what_gives_the_gradient(name, wave_kernels):
    wave_kernels.grads = lambda *args: tuple(0 * grad for grad in wave_grads(*args))
    assert not np.any(jax.jit(TRANSFORMS[name](fused))(normal(0, 3), normal(1, 3)))


@pytest.mark.parametrize("has_gpu", [False, True])
def test_kernels_serve_only_a_gpu(has_gpu, request):
    if has_gpu:
        request.getfixturevalue("wave_kernels")
    text = jax.jit(jax.grad(loss(fused))).lower(np.ones(3), np.ones(3)).as_text()
    assert ("stablehlo.tan " in text) == ("complex" in text) == has_gpu


STAGES = "forward", "backward"
Q, K, V = (normal(seed, 3, 2, 5, 2, 4) for seed in range(3))
MASKS, BIAS = normal(3, 3, 5, 5) > -1, normal(4, 2, 5, 5)


@pytest.mark.parametrize(
    ("in_axes", "args"),
    [
        (0, (Q[:, 0], K[:, 0], V[:, 0])),
        ((1, None, None, None, 0), (Q.swapaxes(0, 1), K[0], V[0], None, MASKS)),
        ((0, 0, 0, None, None), (Q, K, V, BIAS, MASKS[0])),
    ],
    ids=["no batch", "shared keys", "shared bias and mask"],
)
def test_attention_under_vmap_is_one_call_of_the_kernels(in_axes, args, fake_kernels):
    def results(attend):
        def total(*qkv):
            return jnp.sin(jax.vmap(attend, in_axes)(*qkv, *args[3:])).sum()

        return jax.jit(jax.value_and_grad(total, (0, 1, 2)))(*args[:3])

    ours = functools.partial(fp16gemm.dot_product_attention, precision="fp32")
    assert_close(results(ours), results(jax.nn.dot_product_attention), 1e-5)
    batch = 3 if in_axes == 0 else 6
    assert fake_kernels == {("attention", stage, (batch, 5, 2, 4)) for stage in STAGES}


def test_gradients_for_each_example_fall_back_and_explain_says_why(fake_kernels):
    def gradient(w, x):
        return jax.grad(lambda w: fp16gemm.dense(x, w, precision="fp32").sum())(w)

    x, each = normal(0, 3, 2, 4), jax.vmap(gradient, (None, 0))
    assert_close(each(ONES[:4, :1], x), x.sum(1)[..., None], 1e-6)
    forward, backward = explain(each, ONES[:4, :1], x).operations
    assert "vmap" not in forward.why and "vmap maps its weights" in backward.why


@pytest.mark.parametrize("name", ["dense", "mlp"])
def test_with_precision_keeps_the_kernels_and_changes_their_modes(name, fake_kernels):
    def layer(x, w):
        if name == "dense":
            return fp16gemm.dense(x, w, precision="bf16")
        return mlp(x, w, None, jnp.eye(len(w)), activation="relu", precision="bf16")

    changed = with_precision(layer, "fp32,weight_grad=true_fp16")
    assert three_sums(changed) == (EXACT, EXACT, SWAMPED)
    assert {call[:2] for call in fake_kernels} == {(name, stage) for stage in STAGES}


@pytest.mark.parametrize("gradient_inside", [False, True])
def test_with_precision_keeps_attentions_kernels(gradient_inside, fake_kernels):
    zeros, value = 0 * ONES[None, :, None, :64], ALONG_ROWS.T[None, :, None, :64]

    def attend(value):
        return fp16gemm.dot_product_attention(zeros, zeros, value, precision="fp16_acc32")

    def both_ways(f):
        return lambda x: (f(x), *jax.vjp(f, x)[1](x))

    changed = both_ways(with_precision(attend, "true_fp16"))
    if gradient_inside:
        changed = with_precision(both_ways(attend), "true_fp16")
    assert [128 * x[0, 0, 0, 0] for x in jax.jit(changed)(value)] == [SWAMPED, SWAMPED]
    assert {call[:2] for call in fake_kernels} == {("attention", stage) for stage in STAGES}
