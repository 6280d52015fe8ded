import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.custom_partitioning import custom_partitioning

from fp16gemm.core import fusion
from tests.oracle import assert_close, normal


@dataclasses.dataclass(frozen=True)
class Wave:
    """Its "kernels" use operations that the plain path does not, so that they can be seen."""

    backend = "test"

    def plain(self, inputs, shift):
        x, y = inputs
        return jnp.sin(x + shift) * y, (x + shift,)

    def forward(self, inputs, shift):
        return jnp.tan(inputs[0] + shift) * jnp.cos(inputs[0] + shift) * inputs[1], (
            inputs[0] + shift,
        )

    def backward(self, inputs, shift, saved, cotangent):
        turn = custom_partitioning(lambda x: jnp.exp(1j * x))  # As in cuDNN's attention.
        turn.def_partition(None, sharding_rule="i -> i")
        wave = turn(saved[0])
        return wave.real * inputs[1] * cotangent, wave.imag * cotangent


def fused(x, y):
    return fusion.run(Wave(), (x, y), jnp.arange(3), kernels=True)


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
def test_transform(name):
    args = normal(0, 3), normal(1, 3)
    assert_close(jax.jit(TRANSFORMS[name](fused))(*args), TRANSFORMS[name](plain)(*args), 1e-5)


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_kernels_serve_only_cuda(platform):
    traced = jax.jit(jax.grad(loss(fused))).trace(np.ones(3), np.ones(3))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert ("stablehlo.tan " in text) == ("complex" in text) == (platform == "cuda")
