"""The recipes in docs/blocks.md do what the page says. The code is read from the page."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fp16gemm
from fp16gemm import linen, nnx
from tests.layers.test_transformer import KEY, SIZES, WIDTH, X, as_nnx, assert_close, seeded
from tests.support import reference_blocks as reference
from tests.support.fixtures import on_cpu  # noqa: F401
from tests.support.oracle import normal

pytestmark = pytest.mark.usefixtures("on_cpu")

PAGE = (Path(__file__).parents[2] / "docs/blocks.md").read_text(encoding="utf-8")


def run_example(word, edit=lambda code: code):
    (code,) = (own for own in re.findall(r"```py\w*\n(.*?)```", PAGE, re.S) if word in own)
    names = {"jax": jax, "jnp": jnp, "fp16gemm": fp16gemm, "nn": linen, "x": X[:1, :6]}
    exec(edit(code), names)
    return names


@pytest.fixture(params=["linen", "nnx"])
def params(request):
    params = seeded(linen.Transformer(2, **SIZES))["params"]
    if request.param == "linen":
        return params
    return nnx.state(as_nnx("Transformer", params, num_layers=2, **SIZES))


def first_updates(optimizer, grads, params):
    updates = jax.jit(lambda: optimizer.update(grads, optimizer.init(params), params)[0])()
    return nnx.to_pure_dict(updates) if isinstance(updates, nnx.State) else updates


def test_only_kernels_decay(params):
    updates = first_updates(
        run_example("muon")["adamw"], jax.tree.map(np.zeros_like, params), params
    )
    moved = {(layer, name) for layer, own in updates.items() for name, x in own.items() if x.any()}
    assert moved == {(name, "kernel") for name in ("qkv", "attention_output", "mlp_up", "mlp_down")}


def test_muon_orthogonalises_each_layers_kernel_and_no_bias(params):
    updates = first_updates(run_example("muon")["muon"], params, params)
    values = np.linalg.svd(updates["qkv"]["kernel"], compute_uv=False)  # Of each layer.
    assert values.shape == (2, WIDTH) and values.max() < 1.8 * values.min()
    assert np.linalg.cond(np.asarray(params["qkv"]["kernel"][0])) > 2.5
    steps = np.abs(updates["qkv"]["bias"])
    np.testing.assert_allclose(steps, steps.max(), rtol=1e-2)  # Adam's first are all of one size.


def test_the_block_of_ones_own_has_gemmas_four_norms():
    names = run_example("def block", lambda code: code[: code.index("with fp16gemm")])
    p = {name: normal(i, *w.shape) / 2 for i, (name, w) in enumerate(names["p"].items())}

    def norm(x, scale):
        return reference.normalize({"scale": scale}, x, "rms")

    def expected(x, residual):
        weights = {"qkv": {"kernel": p["qkv"]}, "attention_output": {"kernel": p["out"]}}
        weights |= {"query_norm": {"scale": p["q_norm"]}, "key_norm": {"scale": p["k_norm"]}}
        options = {"rope_theta": 1e4, "qk_norm": True, "causal": True}
        residual += norm(reference.attention(weights, x, None, None, 2, **options), p["norms"][0])
        kernels = {"kernel": p["up"]}, {"kernel": p["down"]}
        y = reference.mlp(*kernels, norm(residual, p["norms"][1]), "gelu_tanh", gated=True)
        residual += norm(y, p["norms"][2])
        return norm(residual, p["norms"][3]), residual

    assert_close(jax.jit(names["block"])(p, X, 2 * X), jax.jit(expected)(X, 2 * X))


@pytest.mark.thorough
def test_the_tensor_parallel_example_runs_on_four_devices():
    names = run_example(
        "make_mesh",
        lambda code: code.replace("(2, 4)", "(2, 2)").replace(
            '"model"))', '"model"), devices=jax.devices("cpu"))', 1
        ),
    )
    assert names["variables"]["params"]["qkv"]["kernel"].sharding.spec[-1] == "model"
    whole = jax.jit(lambda x: names["model"].init_with_output(KEY, x)[0])(np.ones((8, 6, 16), "f"))
    assert_close(names["y"], np.asarray(whole))
