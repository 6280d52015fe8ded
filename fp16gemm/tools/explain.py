"""`explain`: which arithmetic each GEMM of a function gets, what is fused, and why."""

import collections
import dataclasses
import math
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, Self

from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, jaxprs_in_params

from ..core.fusion import Call, fused_p
from ..core.lowering import select_fused
from ..core.unfused import LOGITS_SCOPE, unfused_p
from ..dispatch.products import select_product
from ..dispatch.select import Selection
from ..dispatch.table import CROSS_ENTROPY
from ..messages import align
from ..numerics.shapes import Gemm, is_symbolic
from ..runtime.card import planned_card
from ..transform.rewrite import Site, sites
from ..transform.scopes import Location
from ..transform.tracing import jaxpr_of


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
    fused: bool = False  # Whether it is part of an operation that has kernels here.

    @property
    def flops(self) -> int:
        is_known = self.shape is not None and not is_symbolic(self.shape)
        return 2 * self.count * math.prod(self.shape or ()) if is_known else 0

    @property
    def bypasses(self) -> bool:
        return self.mode is None


@dataclasses.dataclass(frozen=True)
class Operation:
    """An attention, a dense layer, an MLP or a norm: something that has fused kernels."""

    path: str
    name: str
    stage: str  # forward or backward. One that is not fused is listed for its forward pass only.
    count: int
    backend: str | None  # Of its kernels. None if it runs as plain JAX.
    why: str  # What kept it from better kernels, or from any.

    @property
    def fused(self) -> bool:
        return self.backend is not None


@dataclasses.dataclass(frozen=True)
class Missed:
    """A softmax, a norm, an MLP or a product that `with_precision` could not fuse."""

    path: str
    name: str
    count: int
    source: str  # The file and the line.
    why: str


class Explanation(tuple[Matmul, ...]):
    """A tuple of `Matmul` rows that prints as a table, with its `operations` and `misses` below."""

    operations: tuple[Operation, ...]
    misses: tuple[Missed, ...]

    def __new__(
        cls,
        rows: Iterable[Matmul] = (),
        operations: Iterable[Operation] = (),
        misses: Iterable[Missed] = (),
    ) -> Self:
        explanation = super().__new__(cls, rows)
        explanation.operations, explanation.misses = tuple(operations), tuple(misses)
        return explanation

    @property
    def fused_share(self) -> float:
        """The share of the GEMMs' FLOPs that run in fused operations on kernels."""
        return sum(row.flops for row in self if row.fused) / (sum(row.flops for row in self) or 1)

    @property
    def backend(self) -> str:
        """Every back end that runs a GEMM or a fused operation, such as ``"hopper+mma"``."""
        names = [row.backend for row in (*self, *self.operations) if row.backend]
        return "+".join(sorted(set(names)))

    @property
    def forward_operations(self) -> list[Operation]:
        """Those to count: an operation that is not fused has no row for its backward pass."""
        return [op for op in self.operations if op.stage != "backward"]

    def __repr__(self) -> str:
        tables = [self._gemm_table(), self._operation_table(), self._miss_table()]
        if self and (self.operations or self.misses):
            tables.append(f"FLOPs in fused kernels: {self.fused_share:.0%}")
        return "\n\n".join(filter(None, tables))

    def _miss_table(self) -> str:
        rows = [(x.path or "-", x.name, str(x.count), x.source, x.why) for x in self.misses]
        return align([("path", "not fused", "times", "source", "why"), *rows], [2]) if rows else ""

    def _operation_table(self) -> str:
        if not self.operations:
            return ""
        rows = [
            (op.path or "-", op.name, op.stage, str(op.count), op.backend or "NO", op.why)
            for op in self.operations
        ]
        table = align([("path", "operation", "pass", "times", "fused", "why"), *rows], numeric=[3])
        forward = self.forward_operations
        fused, total = sum(op.count for op in forward if op.fused), sum(op.count for op in forward)
        return f"{table}\nOperations: {fused} of {total} fused"

    def _gemm_table(self) -> str:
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


def _arithmetic(
    site: Site, gemm: Gemm | None, fused: Selection | None
) -> tuple[str | None, str, str]:
    """The mode, the back end and the reason."""
    params = site.eqn.params
    if site.is_sealed:
        return None, site.eqn.primitive.name, "fp16gemm cannot set its arithmetic"
    if site.is_ours:
        slot = params["slots"][0]
        if fused and fused.implementation.multiplies:
            selection, mode = fused._replace(rule="part of a fused operation"), slot.mode
        else:
            selection, mode = select_product(slot.mode, params["request"], planned_card(), gemm)
        backend, reason = selection.implementation.name, selection.reason
        return str(mode), backend, f"set by {params['source']}; {reason}"
    dtypes = " by ".join(str(v.aval.dtype) for v in site.eqn.invars)  # type: ignore[attr-defined]
    if source := site.place.auto_source:
        return "auto", "xla", f"set by {source}; JAX's own dot of {dtypes}"
    if site.sums_nothing:
        return None, "xla", "it sums nothing, so it is no matmul and takes no mode"
    asked = params["precision"]
    asked = asked[0] if isinstance(asked, tuple) and asked[0] == asked[1] else asked
    why = f"lax.dot_general of {dtypes}" + (f", precision {asked}" if asked else "")
    kept = "; it keeps the highest precision unless a rule names its path" * site.asks_for_highest
    return None, "xla", why + kept


def _row(site: Site, fused: Selection | None, losses: Container[str]) -> Matmul:
    """`losses` are the paths of those that have kernels."""
    shape = gemm = None
    if not site.is_sealed:
        lhs, rhs = (v.aval.shape for v in site.eqn.invars)  # type: ignore[attr-defined]
        gemm = Gemm.of(lhs, rhs, site.dims)
        shape = gemm.batch, gemm.m, gemm.n, gemm.k
    place, is_fused = site.place, fused is not None and fused.is_fused
    is_fused |= LOGITS_SCOPE in place.scopes and place.path in losses
    how = _arithmetic(site, gemm, fused)
    return Matmul(place.path, site.roles[0], shape, place.repeats, *how, is_fused)


def _operations_in(jaxpr: Any, outer: Location) -> Iterator[tuple[JaxprEqn, Location]]:
    for eqn in jaxpr.eqns:
        if eqn.primitive in (fused_p, unfused_p):
            yield eqn, outer.enter(eqn)
        else:
            for inner in jaxprs_in_params(eqn.params):
                yield from _operations_in(inner, outer.enter(eqn))


def explain_jaxpr(jaxpr: Any) -> Explanation:
    """`explain` for a program that is already traced."""
    operations, misses = [], []
    selections: dict[int, Selection] = {}
    for eqn, place in _operations_in(jaxpr, Location()):
        params, backend = eqn.params, None
        if params.get("is_miss"):
            source = source_info_util.summarize(eqn.source_info)
            misses.append(
                Missed(place.path, params["operation"], place.repeats, source, params["reason"])
            )
            continue
        if eqn.primitive is unfused_p:
            name, stage, why = params["operation"], "forward", params["reason"]
        else:
            selection = select_fused(Call.of(params, (v.aval for v in eqn.invars)), planned_card())
            selections |= {id(site.eqn): selection for site in sites(params["reference"], place)}
            name, why = params["op"].table.operation, selection.reason
            stage = "backward" if place.backward else "forward"
            backend = next(iter(selection.implementation.needs), None)
        operations.append(Operation(place.path, name, stage, place.repeats, backend, why))
    found = (site for site in sites(jaxpr) if not site.is_only_in_reference)
    losses = {op.path for op in operations if op.fused and op.name == CROSS_ENTROPY.operation}
    rows = (_row(site, selections.get(id(site.eqn)), losses) for site in found)
    return Explanation(rows, operations, misses)


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Lists each float GEMM of ``fn(*args, **kwargs)``, as it would run on the default device.

    It also says whether each operation that has kernels gets them, and if not, why. Gradients are
    listed when `fn` takes them. `fn` is not run, so the arguments may be `jax.ShapeDtypeStruct`s.
    Kernels that have yet to be checked or timed on this card are, as for a first call.
    """
    return explain_jaxpr(jaxpr_of(fn, *args, **kwargs))
