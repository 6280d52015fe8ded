"""The blocks, RoPE and the loss on each kernel family, against plain JAX in fp32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fp16gemm import Mode, dense, explain, linen, mlp, rope
from fp16gemm.ops.lora import Adapted
from fp16gemm.ops.rope import angles_at, rope_frequencies, turn
from fp16gemm.runtime.card import H100
from tests.layers.test_transformer import KEY, MODELS
from tests.support import reference_blocks as reference
from tests.support.cards import for_cuda, needs_hopper_jax
from tests.support.families import HOPPER, MMA, MMA_ON_CPU, REFERENCE, family, on  # noqa: F401
from tests.support.oracle import assert_close, normal, value_and_grads
from tests.support.stock_models import filled
from tests.support.swamping import ALONG_COLUMNS, ONES, SWAMP, SWAMPED, N

# To a kernel, a window that is open on one side is a causal mask like any other.
ON_KERNELS = [name for name in MODELS if name != "open window"]


def backends(function, *args, operation=None):
    found = explain(function, *args).operations
    return {op.backend for op in found if operation in (None, op.name)}


@on(REFERENCE, MMA_ON_CPU, MMA)
@pytest.mark.parametrize(
    ("dtype", "rows", "tolerance"), [("float16", 1, 5e-4), ("float32", 3, 1e-4)]
)
def test_rope(family, dtype, rows, tolerance):
    qkv = normal(0, 3, 7, 8 * 32, dtype=dtype)
    positions = np.random.default_rng(0).integers(0, 500, (rows, 7))

    def expected(qkv):
        heads = qkv.reshape(3, 7, 8, 32)
        turned = reference.rope(heads[:, :, :6], positions, 1e4)
        return jnp.concatenate([turned, heads[:, :, 6:]], axis=2).reshape(qkv.shape)

    angles = angles_at(qkv, positions, rope_frequencies(1e4, 32))
    found = family.value_and_grads(lambda x: turn(x, *angles, packed=(4, 2)), qkv)
    assert_close(found, value_and_grads(expected, np.float32(qkv)), tolerance)


@on(REFERENCE, MMA_ON_CPU, MMA)
@pytest.mark.parametrize(("dim", "pairs"), [(48, 16), (128, 64), (16, 0)])
@pytest.mark.sampled(1)
def test_qk_norm_and_rope_are_one_pass(family, dim, pairs):
    """The second case has more heads than the gradient's blocks take in one turn."""
    shape = (1, 1100) if pairs == 64 else (3, 7)
    qkv, scales = normal(0, *shape, 8 * dim, dtype="float16"), normal(1, 2, dim)
    positions = np.random.default_rng(0).integers(0, 50, shape)
    frequencies = np.geomspace(1, 0.01, pairs) if pairs else None

    def expected(qkv, scales):
        *parts, value = jnp.split(qkv.reshape(*shape, 8, dim), [4, 6], axis=2)
        for i in 0, 1:
            parts[i] = reference.normalize({"scale": scales[i]}, parts[i], "rms", 0.1)
            parts[i] = reference.rope(parts[i], positions, None, frequencies) if pairs else parts[i]
        return jnp.concatenate([*parts, value], axis=2).reshape(qkv.shape)

    def ours(qkv, scales):
        angles = angles_at(qkv, positions, frequencies) if pairs else ()
        return turn(qkv, *angles, scales=scales, epsilon=0.1, packed=(4, 2))

    assert len(explain(ours, qkv, scales).operations) == 1
    found = family.value_and_grads(ours, qkv, scales)
    assert_close(found, value_and_grads(expected, np.float32(qkv), scales), 1e-3)


@on(REFERENCE, MMA_ON_CPU, MMA)
@pytest.mark.parametrize("options", [{"theta": 50}, {"frequencies": np.geomspace(1, 0.1, 8)}])
@pytest.mark.sampled(1)
def test_rope_of_heads_on_their_own(family, options):
    args = [normal(0, 2, 5, 3, 32)] + [normal(1, 32)] * ("theta" in options)

    def expected(x, scale=None):
        x = x if scale is None else reference.normalize({"scale": scale}, x, "rms")
        return reference.rope(x, np.arange(5)[None], **options)

    found = family.value_and_grads(lambda x, s=None: rope(x, norm_scale=s, **options), *args)
    assert_close(found, value_and_grads(expected, *args), 1e-5)


@on(REFERENCE, MMA_ON_CPU, MMA)
@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.sampled(1)
def test_tables_need_not_be_a_rotation_and_get_their_gradient(family, interleaved):
    args = normal(0, 2, 5, 3, 48), normal(1, 1, 5, 2, 16), normal(2, 2, 5, 2, 16), normal(3, 1, 48)
    first = np.arange(0, 32, 2) if interleaved else np.arange(16)
    second = first + (1 if interleaved else 16)

    def expected(x, cos, sin, scales):
        x = reference.normalize({"scale": scales}, x, "rms")
        a, b = x[..., first], x[..., second]
        x = x.at[..., first].set(a * cos[:, :, :1] - b * sin[:, :, :1])
        return x.at[..., second].set(b * cos[:, :, 1:] + a * sin[:, :, 1:])

    def ours(x, cos, sin, scales):
        return turn(x, cos, sin, interleaved=interleaved, scales=scales)

    assert_close(family.value_and_grads(ours, *args), value_and_grads(expected, *args), 1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"theta": 0}, "theta must be a number above 0"),
        ({"theta": 10, "frequencies": [1.0]}, "give only one"),
        ({"frequencies": [1.0] * 3}, "turns 3 pairs, but each head has only 4"),
        ({"positions": [1, 2]}, r"positions must be \(batch, length\)"),
        ({"norm_scale": np.ones(3)}, r"norm_scale must be \(dim,\)"),
    ],
)
def test_rope_names_a_bad_argument(options, message):
    with pytest.raises(ValueError, match=message):
        rope(np.ones((1, 3, 2, 4), np.float32), **options)


@on(REFERENCE, MMA_ON_CPU, MMA, HOPPER)
@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.sampled(1)
def test_adapters_train_on_an_mlp_whose_kernels_are_frozen(family, gated):
    """The gated one has its gates and values stacked, as a mesh needs them."""
    columns = (2, 256) if gated else (256,)
    up, down = normal(1, 128, *columns) / 8, normal(2, 256, 128) / 16
    shapes = (128, 4), (4, *columns), (256, 4), (4, 128)
    args = [normal(0, 128, 128), *(normal(3 + i, *shape) / 4 for i, shape in enumerate(shapes))]

    def ours(x, *thin):
        kernels = Adapted(up, *thin[:2]), None, Adapted(down, *thin[2:])
        return mlp(jnp.float16(x), *kernels, gated=gated, precision="fp16_acc32")

    def expected(x, up_a, up_b, down_a, down_b):
        first = {"kernel": up.reshape(128, -1), "lora_a": up_a, "lora_b": up_b.reshape(4, -1)}
        second = {"kernel": down, "lora_a": down_a, "lora_b": down_b}
        return reference.mlp(first, second, x, gated=gated, lora_rank=4)

    assert_close(family.value_and_grads(ours, *args), value_and_grads(expected, *args), 3e-3)


@pytest.mark.parametrize(
    ("family", "model"),
    [
        pytest.param(*own.values, model, marks=own.marks)
        for own, models in [
            (MMA_ON_CPU, ["qwen", "lora"]),
            (MMA, ON_KERNELS),
            (HOPPER, ON_KERNELS),
        ]
        for model in models
    ],
    indirect=["family"],
)
@pytest.mark.sampled(0)
def test_a_stack_matches_the_reference(family, model):
    options = MODELS[model][0] | {"num_layers": 2, "num_heads": 4, "mlp_features": 128}
    if options.get("activation") == "relu":  # Rounding flips some of its slopes, in any code.
        options["activation"] = "gelu"
    x, ids = normal(0, 1, 136, 128), np.int32(np.arange(136)[None] > 50)
    args = (ids, np.arange(136)[None] % 51)[: len(MODELS[model][1])]
    layer = linen.Transformer(**options, precision="true_fp16")
    params = filled(jax.eval_shape(layer.init, KEY, x))["params"]
    params = jax.tree.map(lambda w: w / 3 if w.ndim == 3 else w, params)

    def ours(params, x):
        return jnp.float32(layer.apply({"params": params}, x, *args))

    assert family.backend in backends(ours, params, x, operation="attention")
    expected = value_and_grads(
        lambda p, x: reference.transformer(p, x, *args, **options), params, x
    )
    assert_close(value_and_grads(ours, params, x), expected, 1e-2)


@on(MMA_ON_CPU, MMA, HOPPER)
@pytest.mark.sampled(0)
def test_a_block_takes_a_mask_a_bias_and_a_soft_cap(family):
    options = {"num_heads": 2, "mlp_features": 128, "soft_cap": 2.0}
    layer = linen.TransformerBlock(**options, precision="fp16_acc32")
    x, bias = normal(0, 1, 128, 128), normal(1, 1, 2, 128, 128)
    mask = (normal(2, 128, 128) > 0) | np.eye(128, dtype=bool)
    params = jax.tree.map(lambda w: w / 3, filled(jax.eval_shape(layer.init, KEY, x))["params"])

    def ours(params, x, bias):
        return jnp.float32(layer.apply({"params": params}, x, mask=mask, bias=jnp.float16(bias)))

    def expected(params, x, bias):
        return reference.block(params, x, mask=mask, bias=bias, **options)

    args = params, x, bias
    assert backends(ours, *args, operation="attention") == {family.backend}
    assert_close(value_and_grads(ours, *args), value_and_grads(expected, *args), 1e-2)


@on(MMA_ON_CPU, MMA, HOPPER)
@pytest.mark.sampled(0)
def test_ragged_rows_decode_on_the_kernel(family):
    options = MODELS["qwen"][0] | {"num_heads": 4, "mlp_features": 64}
    layer = linen.TransformerBlock(**options, decode=True, precision="fp16_acc32")
    x, lengths, rows = normal(0, 2, 256, 64), np.array([31, 5]), np.arange(2)
    shapes = jax.eval_shape(layer.init, KEY, x)
    params = jax.tree.map(lambda w: w / 3 if w.ndim == 2 else w, filled(shapes["params"]))

    def step(cache, x, lengths=None):
        variables = {"params": params, "cache": cache}
        y, changed = layer.apply(variables, x, lengths=lengths, mutable="cache")
        return y, changed["cache"]

    empty = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), shapes["cache"])
    args = jax.jit(step)(empty, x[:, :32], lengths)[1], x[rows, lengths][:, None]
    assert None not in backends(step, *args, operation="attention")
    expected = jax.jit(lambda: reference.block(params, x[:, :32], **options))()
    assert_close(jax.jit(step)(*args)[0][:, 0], expected[rows, lengths], 5e-3)


@on(REFERENCE, MMA, HOPPER)
@pytest.mark.parametrize(("mode", "expected"), [("true_fp16", SWAMPED), ("fp16_acc32", 2052)])
def test_each_gemm_of_a_block_swamps_in_true_fp16_alone(family, mode, expected):
    """Each token sees only itself and all is linear, so a norm's scale is the next GEMM's input."""
    options = {"norm": "rms", "norm_first": True, "use_bias": False, "epsilon": 1e-12}
    layer = linen.TransformerBlock(
        2, N, **options, activation="relu", window=(0, 0), precision=mode
    )
    eye = np.eye(N, dtype=np.float32)

    @jax.jit
    def results(weights, scale, cotangent):
        def block(weights, scales):
            kernels = weights | {"qkv": jnp.hstack([0 * eye, 0 * eye, weights["qkv"]])}
            params = {name: {"kernel": kernel} for name, kernel in kernels.items()}
            params |= {name: {"scale": scale} for name, scale in scales.items()}
            # It stays in fp16. Were it widened here, XLA could skip its last rounding.
            return layer.apply({"params": params}, ONES[None] / 4)[0]

        out, pull = jax.vjp(block, weights, dict.fromkeys(["attention_norm", "mlp_norm"], scale))
        return out, *pull(jnp.float16(cotangent))

    halves = {"attention_norm": ("qkv", "attention_output"), "mlp_norm": ("mlp_up", "mlp_down")}
    for norm, half in halves.items():
        passing = {name: eye * (name in half) for names in halves.values() for name in names}
        _, weight_grads, _ = results(passing, ONES[0], ALONG_COLUMNS / 16)
        for name in half:
            out, *_ = results(passing | {name: ONES}, SWAMP, 0 * ONES)
            # Only the first token has a cotangent, so the scale's gradient is that token's input's.
            *_, scale_grads = results(passing | {name: ONES}, ONES[0] / 16, eye[:, :1] * SWAMP / 16)
            found = float(out[0, 0]), 16 * scale_grads[norm][0], 16 * weight_grads[name][0, 0]
            np.testing.assert_allclose(found, expected, atol=0.1, err_msg=name)


@needs_hopper_jax
@pytest.mark.parametrize(
    ("mode", "rank", "is_used"), [("bf16", 16, True), ("true_fp16", 16, False), ("bf16", 64, False)]
)
@pytest.mark.thorough
def test_large_adapters_split_their_sums_only_in_fp32(pretend, mode, rank, is_used):
    pretend(H100)
    shapes = (16384, 128), (128, 1024), (128, rank), (rank, 1024)
    args = [jax.ShapeDtypeStruct(shape, Mode(mode).dtype) for shape in shapes]
    step = jax.grad(lambda x, *kernel: dense(x, Adapted(*kernel), precision=mode).sum(), (2, 3))
    assert ("adapter_grads" in for_cuda(step, *args)) == is_used


@needs_hopper_jax
@pytest.mark.parametrize("rank", [24, 25])
def test_large_adapters_fit_in_shared_memory(pretend, rank):
    pretend(H100)
    shapes = (16384, 128), (128, 1024), (128, rank), (rank, 1024)
    args = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]
    step = jax.grad(lambda x, *kernel: dense(x, Adapted(*kernel), precision="bf16").sum(), (2, 3))
    assert ("adapter_grads" in for_cuda(step, *args)) == (rank <= 24)


@on(HOPPER)
def test_large_adapters_get_their_gradients(family):
    shapes = (16384, 128), (128, 1024), (128, 16), (16, 1024), (16384, 1024)
    x, base, a, b, cotangent = (normal(i, *own, dtype=jnp.bfloat16) for i, own in enumerate(shapes))

    def ours(x, a, b, cotangent):
        _, pullback = jax.vjp(lambda *thin: dense(x, Adapted(base, *thin), precision="bf16"), a, b)
        return pullback(cotangent)

    whole = np.float32(x).T @ np.float32(cotangent)
    expected = whole @ np.float32(b).T, np.float32(a).T @ whole
    assert_close(family.run(ours, x, a, b, cotangent), expected, 5e-3)
