"""`explain`: which arithmetic each GEMM of a function gets, and why."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable
from typing import Any

from ..backends.card import default_card
from ..backends.choice import route
from ..backends.gemm import Gemm
from ..transform.rewrite import Site, sites
from ..transform.tracing import jaxpr_of
from .columns import align


@dataclasses.dataclass(frozen=True)
class Matmul:
    """One row of an `Explanation`."""

    path: str
    role: str  # forward, input_grad or weight_grad.
    shape: tuple[int, int, int, int] | None  # Batch, M, N, K. None for a convolution or a kernel.
    count: int  # Above 1 in a scan. A while loop counts once.
    mode: str | None  # What really runs. None if it bypasses fp16gemm.
    backend: str
    why: str

    @property
    def bypasses(self) -> bool:
        return self.mode is None


class Explanation(tuple[Matmul, ...]):
    """A tuple of `Matmul` rows that prints as a table."""

    def __repr__(self) -> str:
        if not self:
            return "no float matmul"
        header = ("path", "GEMM", "batch", "M", "N", "K", "times", "mode", "back end", "why")
        rows = [
            (
                *(row.path or "-", row.role, *map(str, row.shape or "----"), str(row.count)),
                *(row.mode or "BYPASS", row.backend, row.why),
            )
            for row in self
        ]
        totals = collections.Counter[str]()
        for row in self:
            totals[f"in {row.mode}" if row.mode else "outside fp16gemm"] += row.count
        summary = ", ".join(f"{count} {kind}" for kind, count in totals.items())
        return f"{align([header, *rows], numeric=range(2, 7))}\nGEMMs: {summary}"


def _arithmetic(site: Site) -> tuple[str | None, str, str]:
    """The mode, the back end and the reason."""
    params = site.eqn.params
    if site.is_sealed:
        return None, site.eqn.primitive.name, "fp16gemm cannot set its arithmetic"
    if site.is_ours:
        backend, mode, reason = route(params["slots"][0].mode, params["request"], default_card())
        if site.place.fused:
            backend, reason = site.place.fused[0], "part of a fused operation"
        return str(mode), backend, f"set by {params['source']}; {reason}"
    dtypes = " by ".join(str(v.aval.dtype) for v in site.eqn.invars)  # type: ignore[attr-defined]
    if source := site.place.auto_source:
        return "auto", "xla", f"set by {source}; JAX's own dot of {dtypes}"
    asked = params["precision"]
    asked = asked[0] if isinstance(asked, tuple) and asked[0] == asked[1] else asked
    return None, "xla", f"lax.dot_general of {dtypes}" + (f", precision {asked}" if asked else "")


def _row(site: Site) -> Matmul:
    shape = None
    if not site.is_sealed:
        lhs, rhs = (v.aval.shape for v in site.eqn.invars)  # type: ignore[attr-defined]
        gemm = Gemm.of(lhs, rhs, site.dims)
        shape = gemm.batch, gemm.m, gemm.n, gemm.k
    return Matmul(site.place.path, site.roles[0], shape, site.place.repeats, *_arithmetic(site))


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Lists each float GEMM of ``fn(*args, **kwargs)``, as it would run on the default device.

    Gradient GEMMs are listed when `fn` takes gradients. Nothing is compiled or run, so the
    arguments may be `jax.ShapeDtypeStruct`s.
    """
    found = sites(jaxpr_of(fn, *args, **kwargs))
    return Explanation(_row(site) for site in found if not site.is_only_in_twin)
