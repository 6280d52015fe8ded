"""Compiles each kernel, in each tiling, for each architecture that we claim. No GPU is needed.

This takes minutes, so `pytest` alone leaves it out and CI names it.
"""

import itertools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from fp16gemm import Mode, dot_product_attention, feed_forward, packed_attention, use_backend
from fp16gemm.kernels.cuda.activation import pointwise
from fp16gemm.kernels.cuda.activation.epilogue import Epilogue
from fp16gemm.kernels.cuda.cross_entropy import cross_entropy
from fp16gemm.kernels.cuda.gemm import matmul
from fp16gemm.kernels.cuda.gemm import tiling as gemm_tiling
from fp16gemm.kernels.cuda.rope import rope
from fp16gemm.kernels.specs import Angles, LossInputs, LossSpec, RopeSpec, Targets
from fp16gemm.numerics.shapes import Gemm
from fp16gemm.ops.attention import AddedMask
from fp16gemm.ops.mlp import mlp
from fp16gemm.ops.norm import add_norm, norm
from fp16gemm.runtime import launch, nvrtc, tuning
from fp16gemm.runtime.card import H100
from tests.support.cards import RTX_4090, T4

pytestmark = pytest.mark.cpu
ARCHITECTURES = {
    (7, 5): [75],
    (8, 0): [80, 86, 89, 90, 100, 120],
    (8, 9): [89, 90, 100, 120],
    (9, 0): ["90a"],
}
# These have no `mma.sync` for fp8. ptxas builds it from fp16 instructions, and spills as it does.
WIDEN_FP8 = (90, 100)
WHEELS = [str(folder) for root in sys.path for folder in Path(root).glob("nvidia/*/bin")]
PTXAS = shutil.which("ptxas", path=":".join(WHEELS)) or shutil.which("ptxas")
# A user's driver assembles the PTX with a ptxas of its own. CI names the one in driver 550.
OLD_PTXAS = os.environ.get("OLD_PTXAS")
BOTH_CARDS = pytest.mark.parametrize("card", [T4, RTX_4090], ids=["turing", "later"])


def assemble(ptxas, ptx, architecture):
    """The assembler's report, which must not warn of slow code."""
    command = [ptxas, "-v", f"-arch=sm_{architecture}", ptx, "-o", ptx.with_suffix(".cubin")]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0 and "Performance Loss" not in result.stderr, result.stderr
    return result.stderr


def array(*shape, dtype=jnp.float16):
    return jax.ShapeDtypeStruct(shape, dtype)


@pytest.fixture
def check(monkeypatch, pretend, tmp_path):
    """`check(card, function, *args)` compiles every kernel that the call could launch."""
    launches, problems = {}, []

    def record(kernel, source, capability, arrays, types):
        launches[source] = kernel, capability
        return [jnp.zeros(x.shape, x.dtype) for x in types]

    def try_all(question, candidates, args, *_, **__):
        for job in candidates.values():
            jax.eval_shape(job, *args)
        return next(iter(candidates))

    def check(card, function, *args):
        pretend(card)
        with use_backend("mma" if card is RTX_4090 else None):
            jax.jit(function).lower(*args)
        assert launches
        for source, (kernel, capability) in launches.items():
            assert kernel.shared_bytes <= launch.shared_bytes_limit(capability)
            (ptx := tmp_path / "kernel.ptx").write_text(nvrtc.compile_to_ptx(source, capability))
            if OLD_PTXAS:
                assemble(OLD_PTXAS, ptx, ARCHITECTURES[capability][0])
            for architecture in ARCHITECTURES[capability]:
                report = assemble(PTXAS, ptx, architecture)
                if kernel.file == "fp8_gemm" and architecture in WIDEN_FP8:
                    continue
                # Spilled registers go to the stack, and so does an array with a computed index.
                if stack := int(re.search(r"(\d+) bytes stack frame", report)[1]):
                    problems.append(
                        f"{kernel.name} has {stack} bytes of stack on sm_{architecture}"
                    )
        assert not problems, "\n".join(problems)

    monkeypatch.setattr(launch, "call", record)
    monkeypatch.setattr(tuning, "fastest", try_all)
    return check


def with_gradients(function):
    def both_passes(*args):
        out, pullback = jax.vjp(function, *args)
        return out, pullback(out)

    return both_passes


@BOTH_CARDS
@pytest.mark.parametrize("mode", [Mode.TRUE_FP16, Mode.FP16_ACC32, Mode.BF16])
@pytest.mark.parametrize("dim", [64, 128])
def test_attention(check, card, mode, dim):
    if card.lacks(mode.info.capability):
        pytest.skip(f"this card has no {mode}")
    # An encoder's options, and in bf16, whose code is that of fp16_acc32, a decoder's.
    options = dict(dropout_rate=0.1, dropout_rng=jax.random.key(0), segment_ids=jnp.ones(512, int))
    if mode == Mode.BF16:
        options = dict(key_heads=2, segment_ids=options["segment_ids"], local_window_size=(200, 0))
    qkv = array(2, 512, (8 + 2 * options.get("key_heads", 8)) * dim, dtype=mode.dtype)
    check(card, with_gradients(lambda x: packed_attention(x, 8, precision=mode, **options)), qkv)


@BOTH_CARDS
def test_ragged_attention_with_every_mask(check, card):
    def attend(query, key):
        options = dict(bias=jnp.ones((500, 300)), mask=jnp.ones((500, 300), bool), is_causal=True)
        return dot_product_attention(query, key, key, precision="true_fp16", **options)

    args = array(2, 500, 4, 40, dtype=jnp.float32), array(2, 300, 2, 40, dtype=jnp.float32)
    check(card, with_gradients(attend), *args)


@pytest.mark.parametrize(
    "mode, dims, options",
    [
        (Mode.BF16, (256, 256), ["soft_cap"]),
        (Mode.TRUE_FP16, (256, 192), []),
        (Mode.BF16, (128, 128), ["bias", "added", "soft_cap"]),
        (Mode.BF16, (64, 64), ["mask"]),
        (Mode.TRUE_FP16, (128, 128), ["mask"]),
    ],
    ids=str,
)
def test_attention_with_wide_heads_and_masks_as_data(check, mode, dims, options):
    def attend(query, key, value, bias):
        mask = AddedMask(bias[0]) if "added" in options else bias[0] > 0
        return dot_product_attention(
            *(query, key, value),
            bias if "bias" in options else None,
            mask if {"mask", "added"} & {*options} else None,
            soft_cap=50.0 if "soft_cap" in options else None,
            precision=mode,
        )

    shapes = (2, 512, 4, dims[0]), (2, 512, 2, dims[0]), (2, 512, 2, dims[1]), (4, 512, 512)
    check(RTX_4090, with_gradients(attend), *(array(*x, dtype=mode.dtype) for x in shapes))


@pytest.mark.parametrize("card, dim", [(T4, 128), (RTX_4090, 256)], ids=["turing", "later"])
def test_decoding(check, card, dim):
    def attend(query, cache, mask):
        return dot_product_attention(query, cache, cache, mask=mask, precision="fp16_acc32")

    check(card, attend, array(2, 16, 8, dim), array(2, 1000, 2, dim), array(1000, dtype=bool))


@pytest.mark.parametrize(
    "tiling, mode",
    [
        *((tiling, Mode.TRUE_FP16) for tiling in gemm_tiling.NARROW_TILINGS),
        *zip(gemm_tiling.TILINGS, itertools.cycle([Mode.BF16, Mode.FP16_ACC32])),
        (gemm_tiling.STAGED_TILINGS[0], Mode.FP16_STAGED),
    ],
    ids=str,
)
def test_gemm(check, tiling, mode):
    def three_products(x, kernel, bias):
        def product(a, b, summed, epilogue):
            gemm = Gemm.of(a.shape, b.shape, (summed, ((), ())))
            return matmul.multiply_with(tiling, a[None], b[None], gemm, mode, mode.dtype, epilogue)

        hidden, slope, _ = product(x, kernel, ((1,), (0,)), Epilogue(bias, "gelu", True))
        inner = product(x, kernel.T, ((1,), (1,)), Epilogue(slope=slope))
        return inner, product(x, hidden[0], ((0,), (0,)), Epilogue())

    operands = array(4100, 768, dtype=mode.dtype), array(768, 3072, dtype=mode.dtype)
    check(RTX_4090, three_products, *operands, array(3072, dtype=jnp.float32))


@pytest.mark.parametrize("card", [RTX_4090, H100], ids=["mma.sync", "wgmma"])
def test_fp8(check, card):
    shapes = (8192, 1024), (1024, 4096), (4096,), (4096, 1024)
    args = (array(*shape, dtype=jnp.bfloat16) for shape in shapes)
    check(card, with_gradients(lambda *args: feed_forward(*args, precision="fp8")), *args)


@pytest.mark.parametrize("card", [RTX_4090, H100], ids=["ada", "hopper"])
@pytest.mark.parametrize("activation, width", [("gelu", 256), ("gelu_tanh", 1024), ("silu", 4096)])
def test_the_fp8_gate(check, card, activation, width):
    def gated(x, up, down):
        return mlp(x, up, None, down, activation=activation, gated=True, precision="fp8")

    shapes = (8192, width), (width, 5632), (2816, width)
    check(card, with_gradients(gated), *(array(*shape, dtype=jnp.bfloat16) for shape in shapes))


@BOTH_CARDS
@pytest.mark.parametrize("width", [768, 1024, 1027, 4096, 8192])
def test_norms(check, card, width):
    def norms(x, scale):
        options = dict(input_bias=scale, dropout_rate=0.1, dropout_rng=jax.random.key(0))
        x, residual = add_norm(x, x, scale, scale, **options)
        x, residual = add_norm(x, residual, scale, None, kind="rms", norm_first=True)
        x, _ = add_norm(x, residual, scale, None)  # With one vector, the backward kernel is lean.
        return norm(x, scale, scale), residual

    args = array(4096, width, dtype=jnp.bfloat16), array(width, dtype=jnp.float32)
    check(card, with_gradients(norms), *args)


@BOTH_CARDS
@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "relu", "maximum", "silu"])
def test_activations(check, card, activation):
    def activations(x, bias):
        hidden, slope = pointwise.activate(x, bias, activation, True)
        plain = pointwise.finish(hidden, Epilogue(slope=slope))
        plain += (pointwise.times_slope_at(x, activation, x),)
        return plain, pointwise.gate_grad(x, bias, activation, pointwise.gate(x, bias, activation))

    check(card, activations, array(1000, 2000), array(2000, dtype=jnp.float32))


@BOTH_CARDS
def test_rope(check, card):
    def kernels(qkv, angles, scales):
        spec, angles = RopeSpec(64, 1e-6, 2, 4), Angles(angles, angles)
        turned = [rope.forward(spec, qkv, own, angles) for own in (None, scales)]
        return turned, rope.backward(spec, qkv, scales, angles, qkv)

    angles = array(1, 100, 1, 32, dtype=jnp.float32)
    check(card, kernels, array(2, 100, 6, 64), angles, array(2, 64))


@BOTH_CARDS
@pytest.mark.parametrize(
    "classes, spec", [(32768, LossSpec()), (30528, LossSpec(30.0, True)), (77, LossSpec())], ids=str
)
def test_the_loss(check, card, classes, spec):
    def kernels(inputs):
        targets = Targets(jnp.zeros((101, 1), jnp.int32), jnp.full(1, classes, jnp.int32))
        terms = cross_entropy.forward(spec, inputs, targets)
        return cross_entropy.backward(spec, inputs, targets, terms.largest, terms)

    bias = array(classes, dtype=jnp.float32) if spec.sums_logits else None
    check(card, kernels, LossInputs(array(101, classes), bias))
