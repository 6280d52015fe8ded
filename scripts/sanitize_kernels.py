"""Runs each `mma` kernel on ragged shapes under compute-sanitizer's memcheck and racecheck.

It needs a GPU of compute capability 8.0 or later, and exits with 1 if either tool finds a fault.
"""

import itertools
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fp16gemm import Mode, feed_forward, mlp, use_backend
from fp16gemm.kernels.cuda.activation import pointwise
from fp16gemm.kernels.cuda.activation.epilogue import Epilogue
from fp16gemm.kernels.cuda.attention import attention, decoding
from fp16gemm.kernels.cuda.attention import tiling as attention_tiling
from fp16gemm.kernels.cuda.cross_entropy import cross_entropy
from fp16gemm.kernels.cuda.gemm import matmul
from fp16gemm.kernels.cuda.gemm import tiling as gemm_tiling
from fp16gemm.kernels.cuda.norm import norm
from fp16gemm.kernels.cuda.rope import rope
from fp16gemm.kernels.specs import (
    Angles,
    AttentionSpec,
    LossInputs,
    LossSpec,
    Masks,
    NormInputs,
    NormSpec,
    RopeSpec,
    Targets,
)
from fp16gemm.numerics.dropout import DropoutSeeds
from fp16gemm.numerics.shapes import Gemm
from fp16gemm.runtime.card import TURING, Capability, compiling_for, default_card, target_card

SANITIZER = shlex.split(
    "compute-sanitizer --kernel-name kns=fp16gemm --target-processes application-only "
    "--report-api-errors no --error-exitcode 1"
)
RANDOM = np.random.default_rng(0)


def normal(*shape: int, dtype: Any = np.float16) -> np.ndarray:
    return RANDOM.standard_normal(shape).astype(dtype)


def seeds(*shape: int) -> DropoutSeeds:
    rows, columns = (
        RANDOM.integers(2**31, size=n, dtype=np.int32) for n in (shape[:-1], shape[-1])
    )
    return DropoutSeeds(rows | 1, columns | 1)


def run(function: Any, *args: Any) -> Any:
    """A program for each kernel, so that its arrays are allocations of their own, with bounds."""
    return jax.block_until_ready(jax.jit(function)(*args))


def gemm_in(tiling: gemm_tiling.Tiling, layout: tuple[bool, bool], mode: Mode, slope: bool) -> None:
    gemm = Gemm(1, tiling.m + 24, tiling.n + 40, (tiling.stages + 1) * tiling.k + 8, *layout)

    def multiply(a: Any, b: Any, extra: Any) -> Any:
        epilogue = Epilogue(slope=extra) if slope else Epilogue(extra, "gelu", True)
        return matmul.multiply_with(tiling, a, b, gemm, mode, mode.dtype, epilogue)

    shapes = gemm.a_shape, gemm.b_shape, (gemm.m, gemm.n) if slope else (gemm.n,)
    run(multiply, *(normal(*shape, dtype=mode.dtype) for shape in shapes))


def attention_in(mode: Mode, dim: int, masks: Masks, **options: Any) -> None:
    spec = AttentionSpec(mode, mode, heads=2, key_heads=1, scale=0.1, **options)
    inputs = (normal(1, 203, 4 * dim),)
    forward, backward = attention_tiling.tilings(spec, spec.shape(inputs), masks, target_card())
    for tiling in forward:
        out, total = run(partial(attention.forward_with, tiling, spec), inputs, masks)
    for own in backward:
        run(partial(attention.backward_with, own, spec), inputs, masks, out, total, out)


def decoding_of(queries: int) -> None:
    spec = AttentionSpec(Mode.BF16, Mode.BF16, 6, 2, scale=0.1, rows_may_be_empty=True)
    inputs = normal(2, queries, 6, 128), normal(2, 777, 2, 128), normal(2, 777, 2, 72)
    filled = np.arange(777) < np.reshape([40, 777], (2, 1, 1, 1))
    run(partial(decoding.forward, spec), inputs, Masks(filled))


def norm_of(width: int, spec: NormSpec) -> None:
    x, vector = normal(131, width), normal(width, dtype=np.float32)
    inputs, dropped = NormInputs(x, x, vector, vector, vector), seeds(131, width)
    out, total, statistics = run(partial(norm.forward, spec), inputs, dropped)
    run(partial(norm.backward, spec), inputs, dropped, total, statistics, (out,), total)


def pointwise_kernels() -> None:
    x, bias = normal(131, 272), normal(272, dtype=np.float32)
    _, slope = run(lambda *a: pointwise.activate(*a, "gelu", True), x, bias)
    run(lambda x, slope: pointwise.finish(x, Epilogue(slope=slope)), x, slope)
    run(lambda x: pointwise.times_slope_at(x, "gelu", x), x)
    hidden = run(lambda *a: pointwise.gate(*a, "silu"), x, bias)
    run(lambda x, bias, grad: pointwise.gate_grad(x, bias, "silu", grad), x, bias, hidden)
    angles = normal(1, 131, 2, 8, dtype=np.float32)
    spec, heads, scales = RopeSpec(48, 1e-6, 3, 4), normal(1, 131, 5, 48), normal(2, 48)
    for own in None, scales:
        run(lambda *a: rope.forward(spec, *a), heads, own, Angles(angles, angles))
    run(lambda *a: rope.backward(spec, *a), heads, scales, Angles(angles, angles), heads)


def loss_of(width: int, spec: LossSpec) -> None:
    inputs = LossInputs(normal(131, 2 * width), normal(2 * width, dtype=np.float32))
    targets = Targets(RANDOM.integers(-9, width + 9, (131, 2), np.int32), np.int32([width, 70]))
    terms = run(partial(cross_entropy.forward, spec), inputs, targets)
    run(partial(cross_entropy.backward, spec), inputs, targets, terms.largest, terms)


def fp8_mlp(backend: str | None) -> None:
    shapes = (384, 256), (256, 384), (384,), (384, 256)
    args = [normal(*shape, dtype=jnp.bfloat16) for shape in shapes]
    if default_card().capability >= Mode.FP8.info.capability:
        with use_backend(backend):
            run(jax.grad(lambda *a: feed_forward(*a, precision="fp8").sum(), range(4)), *args)


def fp8_gated_mlp(backend: str | None) -> None:
    def total(x: jax.Array, up: jax.Array, down: jax.Array) -> jax.Array:
        return mlp(x, up, None, down, activation="silu", gated=True, precision="fp8").sum()

    args = [normal(*shape, dtype=jnp.bfloat16) for shape in [(256, 128), (128, 512), (256, 128)]]
    if default_card().capability >= Mode.FP8.info.capability:
        with use_backend(backend):
            run(jax.value_and_grad(total, range(3)), *args)


def as_on(capability: Capability | None, job: Callable[[], None]) -> None:
    with compiling_for(default_card().limited_to(capability)):
        job()


def jobs() -> Iterator[Callable[[], None]]:
    """The slowest come first, so that each process gets one."""
    for layer, backend in itertools.product([fp8_mlp, fp8_gated_mlp], ["mma", None]):
        yield partial(layer, backend)  # None is wgmma on Hopper.
    ids = np.arange(203, dtype=np.int32)[None] // 70
    packed = Masks(None, ids, ids, seeds(1, 2, 203, 203))
    masked = Masks(normal(1, 1, 203, 203) > 0, None, None, None, normal(1, 2, 203, 203))
    masked = masked._replace(row_bias=normal(1, 1, 203, dtype=np.float32))
    for job in (
        partial(attention_in, Mode.TRUE_FP16, 64, packed, dropout_rate=0.1),
        partial(attention_in, Mode.FP16_ACC32, 128, Masks(), window=(90, 0)),
    ):
        yield from (partial(as_on, capability, job) for capability in (TURING, None))
    options = {"rows_may_be_empty": True, "soft_cap": 5.0, "bias_is_learned": True}
    yield partial(attention_in, Mode.TRUE_FP16, 40, masked, **options)
    yield partial(attention_in, Mode.FP16_ACC32, 200, Masks(), window=(None, 0))
    yield partial(decoding_of, 3)
    yield pointwise_kernels
    yield partial(loss_of, 1027, LossSpec())
    yield partial(loss_of, 2112, LossSpec(soft_cap=30.0, sums_logits=True))
    layouts = itertools.cycle(itertools.product([False, True], repeat=2))
    modes = itertools.cycle([Mode.TRUE_FP16, Mode.BF16, Mode.FP16_ACC32])
    for i, tiling in enumerate((*gemm_tiling.NARROW_TILINGS, *gemm_tiling.TILINGS)):
        yield partial(gemm_in, tiling, next(layouts), next(modes), slope=i % 2 == 1)
    yield partial(gemm_in, gemm_tiling.STAGED_TILINGS[0], next(layouts), Mode.FP16_STAGED, False)
    half = jnp.dtype(np.float16)
    yield partial(norm_of, 768, NormSpec("layer", 1e-6, 0.1, half))
    yield partial(norm_of, 4099, NormSpec("rms", 1e-6, 0.1, half, returns_sum=True))


def check(shares: int, share: int) -> bool:
    """Whether both tools find that share of the jobs clean."""
    program = sys.executable, __file__, str(shares), str(share)
    with tempfile.TemporaryDirectory() as compiled:
        environment = os.environ | {
            # JAX's own allocator would hide an access that runs into a neighbouring array.
            "XLA_PYTHON_CLIENT_ALLOCATOR": "platform",
            # XLA's compiler can hang under the sanitizer, so a first run fills its cache.
            "JAX_COMPILATION_CACHE_DIR": compiled,
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        subprocess.run(program, env=environment, check=True)
        tools = [
            subprocess.Popen([*SANITIZER, "--tool", tool, *program], env=environment)
            for tool in ("memcheck", "racecheck")
        ]
        return [tool.wait() for tool in tools] == [0, 0]


def main() -> int:
    if sys.argv[1:]:
        shares, share = map(int, sys.argv[1:])
        for job in list(jobs())[share::shares]:
            job()
        return 0
    shares = min(max((os.cpu_count() or 1) // 2, 1), 8)
    with ThreadPoolExecutor(shares) as pool:
        return int(not all(pool.map(partial(check, shares), range(shares))))


if __name__ == "__main__":
    sys.exit(main())
