"""Records what an H100's tensor cores compute, for the tests of `emulate:h100`.

On an H100, from the repository's root:

    python -m scripts.record_h100 tests/data/h100.npz

Every result comes from cuBLAS. Keys are `FORMAT/CASE/a`, `FORMAT/CASE/b` and `FORMAT/CASE/MODE`.
"""

import argparse
import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

import fp16gemm

MODES = {"fp16": ("true_fp16", "fp16_acc32"), "bf16": ("bf16",), "tf32": ("tf32",)}
# With this many outputs to compute, cuBLAS has no reason to split K.
_PADDED_SIDE = 2048


def representable(x: np.ndarray, operand_format: str) -> np.ndarray:
    """fp32 values that the format holds, so that no library's rounding of operands matters."""
    if operand_format == "fp16":
        return x.astype(np.float16).astype(np.float32)
    mask = np.uint32(0xFFFF0000 if operand_format == "bf16" else 0xFFFFE000)
    return (x.astype(np.float32).view(np.uint32) & mask).view(np.float32)


def cases(
    rng: np.random.Generator, operand_format: str, side: int, k: int
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Named operands of (side, k) and (k, side), each aimed at one part of the arithmetic."""
    top = 15 if operand_format == "fp16" else 127

    def normal(lowest: int = 0, highest: int = 0) -> np.ndarray:
        """Two operands, whose rows are scaled by powers of two between these."""
        scales = 2.0 ** rng.integers(lowest, highest + 1, (2, side, 1))
        return rng.normal(size=(2, side, k)) * scales

    def sometimes(share: float) -> np.ndarray:
        return rng.random((2, side, k)) < share

    specials = rng.choice([np.inf, np.inf, -np.inf, -np.inf, np.nan], (2, side, k))
    operands = {
        "normal": normal(),
        "wide": normal() * 2.0 ** rng.integers(-12, 5, (2, side, k)),
        "largest_significands": 2 - np.abs(normal(-14, -6)),
        "zeros": np.where(sometimes(0.8), 0, normal() * 2.0 ** rng.integers(-9, 7, (2, side, k))),
        "subnormal_operands": (normal(-top - 8, -top)[0], normal(top - 8, top - 3)[1]),
        "underflow": normal(-top // 2 - 16 + (10 if top == 15 else 0), -top // 2),
        "overflow": normal(top // 2 - 2, top // 2 + 1),
        "inf_and_nan": np.where(sometimes(0.5 / k), specials, normal() * sometimes(0.8)),
    }
    for name, (a, b) in operands.items():
        yield name, representable(a, operand_format), representable(b.T, operand_format)


@functools.partial(
    jax.jit, static_argnames="mode", compiler_options={"xla_gpu_enable_triton_gemm": False}
)
def _padded_product(a: jax.Array, b: jax.Array, mode: str) -> jax.Array:
    with fp16gemm.use_backend("cublas" if mode == "true_fp16" else "xla"):
        return fp16gemm.matmul(a, b, precision=mode)


def on_the_card(a: np.ndarray, b: np.ndarray, mode: str) -> np.ndarray:
    """`a @ b` from cuBLAS, in one pass along K."""
    padding = (0, _PADDED_SIDE - len(a))
    out = _padded_product(jnp.pad(a, (padding, (0, 0))), jnp.pad(b, ((0, 0), padding)), mode)
    return np.asarray(out[: len(a), : len(a)])


def main() -> None:
    parser = argparse.ArgumentParser(description="Record an H100's results for the tests.")
    parser.add_argument("path", help="the .npz file to write")
    path = parser.parse_args().path
    device = jax.devices()[0].device_kind
    if "H100" not in device and "H200" not in device:
        parser.error(f"this needs an H100, and the default device is {device}")
    arrays = {"source": np.array(f"{device}, JAX {jax.__version__}")}
    rng = np.random.default_rng(0)
    for operand_format, modes in MODES.items():
        for name, a, b in cases(rng, operand_format, side=16, k=64):
            found = {"a": a, "b": b, **{mode: on_the_card(a, b, mode) for mode in modes}}
            arrays |= {f"{operand_format}/{name}/{key}": x for key, x in found.items()}
    np.savez_compressed(path, **arrays)


if __name__ == "__main__":
    main()
