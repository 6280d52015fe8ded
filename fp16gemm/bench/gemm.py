"""Each mode's GEMM beside XLA's bare dots and PyTorch's cuBLAS."""

import collections
import functools
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core.dot import dot_general
from ..dispatch.products import is_available
from ..dispatch.request import Request
from ..numerics.shapes import Gemm
from ..precision import Mode
from ..runtime.card import default_card
from ..tools.explain import explain_jaxpr
from . import pytorch
from .timing import Contender, Options, Result, progress, race
from .variants import DEFAULT, label, variant

# What a JAX user would write for each mode.
_BARE: dict[Mode, Any] = {
    Mode.FP16_ACC32: None,
    Mode.BF16: None,
    Mode.TF32: lax.DotAlgorithmPreset.TF32_TF32_F32,
    Mode.TF32X3: lax.DotAlgorithmPreset.TF32_TF32_F32_X3,
    Mode.FP32: lax.DotAlgorithmPreset.F32_F32_F32,
}


def shapes(small: bool) -> dict[str, Gemm]:
    """Squares, and the three GEMMs of each of BERT-base's four kinds of layer."""
    if small:
        sides, tokens, layers = [256], 512, {"up": (128, 512)}
    else:
        sides, tokens = [4096, 8192], 16384
        layers = {"qkv": (768, 2304), "out": (768, 768), "up": (768, 3072), "down": (3072, 768)}
    found = {f"square {side}": Gemm(1, side, side, side) for side in sides}
    for name, (inputs, outputs) in layers.items():
        found[f"{name} forward"] = Gemm(1, tokens, outputs, inputs)
        found[f"{name} input_grad"] = Gemm(1, tokens, inputs, outputs, b_transposed=True)
        found[f"{name} weight_grad"] = Gemm(1, inputs, outputs, tokens, a_transposed=True)
    return found


def _error(gemm: Gemm, a: np.ndarray, b: np.ndarray, corner: Any) -> float:
    """The relative error of a corner of the result, against float64 on the unrounded operands."""
    rows, columns = corner.shape
    left = np.asarray(a[:, :rows].T if gemm.a_transposed else a[:rows], np.float64)
    right = np.asarray(b[:columns].T if gemm.b_transposed else b[:, :columns], np.float64)
    exact = left @ right
    return float(np.linalg.norm(np.float64(corner) - exact) / np.linalg.norm(exact))


class _Entry(NamedTuple):
    name: str
    variant: str
    mode: Mode
    dot: Callable[..., jax.Array]


def _entries(options: Options) -> Iterator[_Entry]:
    card = default_card()
    for mode in options.modes:
        ours = functools.partial(dot_general, precision=mode)
        yield from (_Entry(str(mode), name, mode, ours) for name in options.variants)
        if not options.peers:
            continue
        if is_available(mode, Request("cublas"), card) and "cublas" not in options.variants:
            yield _Entry(f"{mode} on cublas", "cublas", mode, ours)
        if mode in _BARE and (card.is_nvidia or mode == Mode.FP32):
            bare = functools.partial(lax.dot_general, precision=_BARE[mode])
            yield _Entry(f"lax {mode}", DEFAULT, mode, bare)


def _copies(gemm: Gemm) -> int:
    """Several products a call hide the cost of dispatch, and together overflow the L2 cache."""
    return 8 if gemm.flops < 1e12 else 2


def _lower(gemm: Gemm, entry: _Entry) -> tuple[Result, Mode, jax.stages.Lowered]:
    dims = (((0 if gemm.a_transposed else 1,), (1 if gemm.b_transposed else 0,)), ((), ()))
    shapes = gemm.a_shape[1:], gemm.b_shape[1:]
    pair = [jax.ShapeDtypeStruct(shape, entry.mode.activation_dtype) for shape in shapes]
    products = jax.jit(lambda pairs: [entry.dot(a, b, dims) for a, b in pairs])
    with variant(entry.variant):
        traced = products.trace([pair] * _copies(gemm))
        backend = explain_jaxpr(traced.jaxpr).backend
        facts = {"name": entry.name, "variant": label(entry.variant), "backend": backend}
        return facts, entry.mode, traced.lower()


def _contenders(
    gemm: Gemm, programs: list[tuple[Result, Mode, Any]], torch: bool
) -> list[Contender]:
    keys = jax.random.split(jax.random.key(0), (_copies(gemm), 2))
    pairs = [
        [jax.random.normal(a, gemm.a_shape[1:]), jax.random.normal(b, gemm.b_shape[1:])]
        for a, b in keys
    ]
    cast = functools.cache(lambda dtype: jax.tree.map(lambda x: x.astype(dtype), pairs))
    a, b = jax.device_get(pairs[0])
    error = functools.partial(_error, gemm, a, b)

    contenders = []
    for facts, mode, compiled in programs:
        run = functools.partial(compiled, cast(mode.activation_dtype))
        own = {**facts, "error": error(run()[0][:64, :64])}
        contenders.append(Contender(own, run, work=len(pairs)))
    if torch:
        peer = pytorch.fp16_gemm(gemm, cast(np.dtype(jnp.float16)))
        peer.facts["error"] = error(peer.run()[0][:64, :64].cpu().numpy())
        contenders.append(peer)
    return contenders


def run(options: Options, gemms: dict[str, Gemm]) -> list[Result]:
    entries = list(_entries(options))
    has_torch_peer = options.peers and options.pytorch and Mode.TRUE_FP16 in options.modes
    torch = has_torch_peer and pytorch.available()
    progress(f"compiling {len(gemms) * len(entries)} programs")
    lowered = [[_lower(gemm, entry) for entry in entries] for gemm in gemms.values()]
    # A shape's programs go in order, so that XLA tunes a dot once for us and for its peer.
    with ThreadPoolExecutor(8) as pool:
        compiled = list(pool.map(lambda own: [(*x[:2], x[2].compile()) for x in own], lowered))

    rows = []
    for (name, gemm), programs in zip(gemms.items(), compiled, strict=True):
        progress(f"timing {name}")
        for row in race(_contenders(gemm, programs, torch), options.repeats, seconds=0.04):
            size = f"{gemm.m}x{gemm.n}x{gemm.k}"
            rows.append({"shape": name, "mnk": size, **row, "tflops": gemm.flops / row["ms"] / 1e9})
    peak, rates = max(row["tflops"] for row in rows), collections.defaultdict(list)
    for row in rows:
        rates[row["name"], row.get("variant")].append(row["tflops"])
    for (name, own_variant), own in rates.items() if len(gemms) > 1 else ():
        mean = {"name": name, "variant": own_variant, "tflops": statistics.geometric_mean(own)}
        rows.append({"shape": "geometric mean", **mean})
    return [{**row, "of_peak": row["tflops"] / peak} for row in rows]
