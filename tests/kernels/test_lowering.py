"""GPU code still lowers for CUDA, and the kernels are really in it. No GPU is needed."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import optax
import pytest
from fp16gemm.models.encoders import bert
from fp16gemm.models.training import step
from jax import lax

import fp16gemm
from fp16gemm import Mode, Policy, dot_product_attention, matmul, use_backend
from fp16gemm.bench import decoder
from fp16gemm.bench.bert import random_batch
from fp16gemm.runtime.card import H100
from tests.support import oracle
from tests.support.cards import RTX_4090, T4, absent_gpus, for_cuda, needs_hopper_jax, needs_nvrtc
from tests.support.oracle import normal

NORMS = {"mma_norm", "mma_norm_grad"}
MMA_ATTENTION = {"mma_attention", "mma_attention_grad"}
HOPPER_MLP = {"gemm_bias_gelu", "gemm_activation_grad"}
SEPARATE_MLP = {"mma_bias_gelu", "mma_activation_grad"}


def trainers_step(precision, length):
    config = bert.BertConfig(1000, 128, 1, 2, 256)
    model = bert.BertForMaskedLM(config, Policy(precision))
    state = jax.eval_shape(lambda: step.init_state(model, step.OptimizerConfig(), 0))
    return (
        step.make_train_step(model, step.OptimizerConfig()),
        state,
        random_batch(config, 8, length),
    )


def test_cublas_takes_transposes_without_copies(pretend):
    pretend(T4)
    x, w = jnp.ones((64, 32), jnp.float16), jnp.ones((32, 48), jnp.float16)
    with use_backend("cublas"):
        loss = jax.value_and_grad(lambda x, w: matmul(x, w, precision="true_fp16").sum(), (0, 1))
        text = for_cuda(loss, x, w)
    assert text.count("gpu_callback") == 3
    assert "stablehlo.transpose" not in text
    assert "dot_general" not in text


@pytest.mark.parametrize(
    "precision, bare",
    [
        (Mode.FP16_ACC32, None),
        (Mode.BF16, None),
        (Mode.TF32, lax.DotAlgorithmPreset.TF32_TF32_F32),
        (Mode.TF32X3, lax.DotAlgorithmPreset.TF32_TF32_F32_X3),
        (Mode.FP32, "highest"),
    ],
)
def test_xlas_modes_add_nothing_to_a_bare_dot(pretend, precision, bare):
    pretend(H100)

    def operations(dot, precision):
        return re.findall(r"= (stablehlo.*)", for_cuda(partial(dot, precision=precision), x, x))

    x = jax.ShapeDtypeStruct((1024, 1024), precision.dtype)
    assert operations(matmul, precision) == operations(lax.dot, bare)


def on_hopper(precision, length, attention_grad):
    kernels = {"attention", attention_grad, *HOPPER_MLP, *NORMS}
    others = set() if precision == Mode.TRUE_FP16 else {"dot_general"}
    return pytest.param(H100, precision, length, kernels, others, marks=needs_hopper_jax)


@pytest.mark.stands_in_for("mma")
@needs_nvrtc
@pytest.mark.parametrize(
    "card, precision, length, kernels, others",
    [
        on_hopper(Mode.TRUE_FP16, 128, "attention_grad_short"),
        on_hopper(Mode.BF16, 256, "attention_grad"),
        (RTX_4090, Mode.TRUE_FP16, 128, {"mma_gemm_bias_gelu", *MMA_ATTENTION, *NORMS}, set()),
        (RTX_4090, Mode.BF16, 128, {*SEPARATE_MLP, *MMA_ATTENTION, *NORMS}, {"dot_general"}),
        (T4, Mode.TRUE_FP16, 128, {*SEPARATE_MLP, *MMA_ATTENTION, *NORMS}, {"gpu_callback"}),
    ],
)
@pytest.mark.thorough
def test_the_trainers_step_runs_on_the_kernels(pretend, card, precision, length, kernels, others):
    pretend(card)
    text = for_cuda(*trainers_step(precision, length))
    assert set(re.findall(r"fp16gemm_([a-z_]+)", text)) >= kernels
    assert set(re.findall(r"dot_general|gpu_callback", text)) == others


@pytest.mark.stands_in_for("mma")
@needs_nvrtc
@pytest.mark.parametrize("card", [RTX_4090, pytest.param(H100, marks=needs_hopper_jax)])
@pytest.mark.thorough
def test_a_whole_step_compiles(pretend, card):
    """Only XLA's compiler can tell whether it still has the calls that launch our kernels."""
    on_gpu = jax.sharding.make_single_device_sharding(absent_gpus()[0])
    pretend(card)
    train, *args = trainers_step(Mode.TRUE_FP16, 128)
    args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=on_gpu), args)
    assert "fp16gemm_mma_norm_grad" in train.lower(*args).compile().as_text()


@needs_nvrtc
@pytest.mark.thorough
def test_a_tied_models_logits_are_freed_before_its_layers_backward_pass(pretend):
    on_gpu = jax.sharding.make_single_device_sharding(absent_gpus()[0])
    pretend(RTX_4090)
    config = decoder.DecoderConfig(layers=4)
    model = decoder.BlockDecoder(config, jnp.bfloat16)
    # A length that cuDNN does not take, since it cannot compile for an absent card.
    batch = decoder.random_batch(config, 16, 1000)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1))

    def train(params, batch):
        updates, _ = optimizer.update(jax.grad(model.apply)(params, batch), optimizer.init(params))
        return optax.apply_updates(params, updates)

    with fp16gemm.use_precision("bf16"):
        args = jax.eval_shape(model.init, jax.random.key(0), batch), batch
        args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=on_gpu), args)
        text = jax.jit(train).lower(*args).compile({"xla_gpu_enable_triton_gemm": False}).as_text()
    in_order = text[text.index("ENTRY") :]
    (tables_gradient,) = re.finditer(r"= \(bf16\[32768,1024\].*cublas", in_order)
    assert tables_gradient.start() < in_order.index("fp16gemm_mma_norm_grad")


@needs_nvrtc
@pytest.mark.thorough
def test_a_data_parallel_transformer_keeps_its_kernels_on_four_gpus(pretend):
    mesh = jax.sharding.Mesh(absent_gpus(4), ("data",))
    pretend(RTX_4090)
    layer = fp16gemm.linen.Transformer(1, 2, 128, precision="true_fp16")
    x = jax.ShapeDtypeStruct(
        (8, 64, 128), jnp.float16, sharding=jax.NamedSharding(mesh, jax.P("data"))
    )
    params = jax.tree.map(
        lambda w: w.update(sharding=jax.NamedSharding(mesh, jax.P())),
        jax.eval_shape(layer.init, jax.random.key(0), x.update(sharding=None)),
    )
    gradient = jax.jit(jax.grad(lambda params, x: jnp.float32(layer.apply(params, x)).sum()))
    text = gradient.lower(params, x).compile().as_text()
    assert set(re.findall(r"fp16gemm_([a-z_]+)", text)) >= {"mma_gemm", *MMA_ATTENTION, *NORMS}
    assert "all-reduce" in text and "all-gather" not in text and "all-to-all" not in text


@pytest.mark.parametrize("precision", ["fp32", "bf16", "tf32"])
def test_export_with_a_symbolic_batch(on_cpu, precision):
    def layers(x, kernel):
        x = fp16gemm.add_layer_norm(
            fp16gemm.dense(x, kernel, precision=precision), x, kernel[0], None
        )
        return dot_product_attention(*[x[..., None, :]] * 3, precision=precision)

    x, kernel = normal(0, 3, 4, 8), normal(1, 8, 8) / 3
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 4, 8"), jnp.float32)
    exported = jax.export.export(jax.jit(layers), platforms=("cpu", "cuda"))(batch, kernel)
    expected = oracle.attention(
        *[oracle.layer_norm(x @ kernel + x, kernel[0], 0)[..., None, :]] * 3
    )
    oracle.assert_close(exported.call(x, kernel), expected, 2 * oracle.TOLERANCE[precision])


@pytest.mark.parametrize("platform, precision", [("tpu", "bf16"), ("rocm", "fp16_acc32")])
def test_other_platforms_get_their_native_dot(platform, precision):
    x = jax.ShapeDtypeStruct((512, 512), Mode(precision).dtype)
    traced = jax.jit(partial(matmul, precision=precision)).trace(x, x)
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert "dot_general" in text and "f32" not in text


@needs_hopper_jax
@pytest.mark.parametrize("queries, keys", [(200, 30), (30, 200)])
def test_attention_with_one_tile_on_one_side(pretend, queries, keys):
    def loss(query, key):
        return dot_product_attention(query, key, key, precision="true_fp16").sum()

    pretend(H100)
    args = [jax.ShapeDtypeStruct((2, n, 2, 64), jnp.float16) for n in (queries, keys)]
    assert "fp16gemm_attention_grad" in for_cuda(jax.grad(loss), *args)


@needs_hopper_jax
def test_attention_reads_a_length_that_fills_no_tile_in_place(pretend):
    def loss(x):
        return dot_product_attention(x, x, x, precision="true_fp16").sum()

    pretend(H100)
    text = for_cuda(jax.grad(loss), jax.ShapeDtypeStruct((2, 197, 2, 64), jnp.float16))
    assert "fp16gemm_attention_grad" in text
    lengths = set(re.findall(r"2x(\d+)x128xf16", text))
    assert lengths == ({"197"} if jax.__version_info__ < (0, 12) else {"197", "200"})


@needs_hopper_jax
def test_kernels_gelu_is_exact():
    from fp16gemm.kernels.mosaic.gemm.activations import VALUE_AND_SLOPE

    x = jnp.concatenate([jnp.linspace(-8, 8, 4001), jnp.array([-6e4, 6e4])])
    expected = jax.jvp(lambda x: jax.nn.gelu(x, approximate=False), (x,), (jnp.ones_like(x),))
    for ours, exact in zip(VALUE_AND_SLOPE["gelu"](x), expected, strict=True):
        assert jnp.abs(ours - exact).max() < 2e-6
