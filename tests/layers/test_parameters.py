"""The blocks' parameters: their dtype, their first values and LoRA's adapters."""

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.nn import initializers

from fp16gemm import explain, linen, nnx, partition_specs
from tests.layers.test_transformer import KEY, LLAMA, SIZES, WIDTH, X, as_nnx, assert_close, seeded
from tests.support import reference_blocks as reference
from tests.support.fake_kernels import fake_kernels  # noqa: F401
from tests.support.fixtures import on_cpu  # noqa: F401

pytestmark = pytest.mark.usefixtures("on_cpu")

STACK = SIZES | {"num_layers": 2}
LORA = {"lora_rank": 3, "lora_alpha": 1.5}


def both_apis(**options):
    """The first parameters of a stack in linen and in NNX, by their paths."""

    def init():
        model = nnx.Transformer(WIDTH, **STACK, **options, rngs=nnx.Rngs(0))
        from_linen = linen.Transformer(**STACK, **options).init(KEY, X)["params"]
        return flatten_dict(from_linen), flatten_dict(nnx.to_pure_dict(nnx.state(model)))

    return init


def test_param_dtype_is_that_of_all_but_the_adapters():
    options = {"param_dtype": jnp.bfloat16, "qk_norm": True, "norm_first": True, **LORA}
    for params in jax.eval_shape(both_apis(**options)):
        dtypes = {(path[-1], w.dtype.name) for path, w in params.items()}
        assert dtypes == {
            *((name, "bfloat16") for name in ("kernel", "bias", "scale")),
            *((name, "float32") for name in ("lora_a", "lora_b")),
        }


def test_kernel_init_makes_each_layers_matrix_with_its_own_key():
    for params in jax.jit(both_apis(kernel_init=initializers.orthogonal(2.0), **LORA))():
        first, second = params["mlp_down", "kernel"]
        for kernel in first, second:
            np.testing.assert_allclose(kernel.T @ kernel, 4 * np.eye(WIDTH), atol=1e-4)
        assert np.abs(first - second).max() > 0.1
        assert params["qkv", "lora_a"].all() and not params["qkv", "lora_b"].any()


def test_an_initializers_partitioning_gains_the_layers_axis_or_is_refused():
    init = flax.linen.with_partitioning(initializers.ones, ("rows", None))
    boxed = jax.eval_shape(linen.Transformer(**STACK, kernel_init=init).init, KEY, X)
    assert boxed["params"]["qkv"]["kernel"].names == (None, "rows", None)
    with pytest.raises(ValueError, match="partition_specs"):
        init = nnx.with_partitioning(initializers.ones, ("rows", None))
        nnx.Transformer(WIDTH, **STACK, kernel_init=init, rngs=nnx.Rngs(0))


def test_merged_weights_give_the_adapters_outputs():
    options = STACK | LLAMA | {"param_dtype": jnp.bfloat16}
    layer = linen.Transformer(**options, **LORA)
    variables = seeded(layer)
    expected = jax.jit(lambda: reference.transformer(variables["params"], X, **options, **LORA))()
    plain = jax.jit(linen.Transformer(**options).apply)
    assert_close(plain(linen.merge_lora(variables, lora_alpha=1.5), X), expected)
    with pytest.raises(ValueError, match="hold adapters, which a layer without lora_rank"):
        plain(variables, X)

    model = nnx.Sequential(as_nnx("Transformer", variables["params"], **options, **LORA))
    merged = nnx.merge_lora(model)
    assert_close(merged(X), expected)
    count = [len(jax.tree.leaves(nnx.state(each, nnx.LoRAParam))) for each in (model, merged)]
    assert count == [8, 0]


def test_an_mlp_takes_adapters():
    layer = linen.MLP(24, **LORA)
    params = seeded(layer)["params"]
    expected = reference.mlp(params["up"], params["down"], X, **LORA)
    assert_close(layer.apply({"params": params}, X), expected)
    assert_close(nnx.merge_lora(as_nnx("MLP", params, mlp_features=24, **LORA))(X), expected)


def adapters_loss(layer):
    """A loss, and the adapters that are its only argument."""
    params = flatten_dict(seeded(layer)["params"])

    def loss(adapters):
        out = layer.apply({"params": unflatten_dict(params | adapters)}, X)
        return jnp.float32(out).sum()

    return loss, {path: w for path, w in params.items() if path[-1].startswith("lora_")}


@pytest.mark.parametrize("gated", [False, True])
def test_frozen_weights_get_no_gradient_gemm_and_nothing_is_saved_for_one(gated, fake_kernels):
    options = {"gated": gated, "param_dtype": jnp.bfloat16, "precision": "true_fp16"}
    loss, adapters = adapters_loss(linen.TransformerBlock(**SIZES, **LORA, **options))
    rows = [row for row in explain(jax.grad(loss), adapters) if row.role == "weight_grad"]
    assert len(rows) == 8 and all(3 in row.shape for row in rows)
    saved = jax.tree.leaves(jax.eval_shape(lambda own: jax.vjp(loss, own)[1], adapters))
    kernels = [x.dtype.name for x in saved if x.ndim == 2 and min(x.shape) >= WIDTH]
    assert kernels == ["bfloat16"] * 4  # The parameters themselves.


def test_adapters_have_second_derivatives(fake_kernels):
    layer = linen.MLP(8, **LORA, precision="fp32")
    params = seeded(layer)["params"]

    def curvature(function):
        grad = jax.grad(lambda both: jnp.sin(function(*both)).sum())
        return jax.jit(lambda both: jax.jvp(grad, (both,), (both,)))((params, X))

    expected = curvature(lambda p, x: reference.mlp(p["up"], p["down"], x, **LORA))
    assert_close(curvature(lambda p, x: layer.apply({"params": p}, x)), expected)


def test_options_that_come_as_arrays_are_not_among_a_models_arrays():
    options = SIZES | {"rope_frequencies": np.array([1.0, 0.1]), "epsilon": jnp.float32(1e-5)}
    options |= {"lora_rank": 2, "lora_alpha": jnp.float32(4)}
    hash(linen.TransformerBlock(**options))

    def run():
        model = nnx.TransformerBlock(WIDTH, **options, rngs=nnx.Rngs(0))
        assert len(jax.tree.leaves(model)) == len(jax.tree.leaves(nnx.state(model, nnx.Param)))
        return jax.jit(lambda model: model(X))(model)

    assert jax.eval_shape(run).shape == X.shape


def test_merging_refuses_a_state_and_a_dtype_of_integers():
    model = nnx.eval_shape(lambda: nnx.MLP(4, 4, **LORA, rngs=nnx.Rngs(0)))
    with pytest.raises(TypeError, match="takes the model"):
        nnx.merge_lora(nnx.state(model))
    params = dict.fromkeys(["kernel", "lora_a", "lora_b"], np.ones((1, 1)))
    with pytest.raises(ValueError, match="dtype must be a float type"):
        linen.merge_lora(params, lora_alpha=None, dtype=jnp.int8)


def test_an_nnx_model_is_split_as_its_state_is():
    model = nnx.eval_shape(lambda: nnx.Transformer(WIDTH, **STACK, rngs=nnx.Rngs(0)))
    of_model, of_state = (
        jax.tree.leaves(partition_specs(each, tensor_axis="model"))
        for each in (model, nnx.state(model))
    )
    assert of_model == of_state
    assert jax.P(None, None, "model") in of_model
