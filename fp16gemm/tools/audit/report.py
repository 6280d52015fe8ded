"""`audit`: what each GEMM of a function loses on a real batch, and which mode it can afford."""

import dataclasses
import glob
import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from ...dispatch.products import is_available
from ...messages import align
from ...numerics.shapes import Gemm
from ...precision import ROLES, Mode, Policy
from ...runtime.card import default_card
from ...transform import tracing
from ...transform.rewrite import Site, sites
from .watch import Reading, own_mode, request_of, watch

_FP16_MAX = 65504.0
# A cast that errs by more than this has left fp16's normal range.
_FP16_ROUNDING = 2.0**-11
# Errors move by a few percent once other layers change mode, and from batch to batch.
_SPARE = 0.1
# tf32x3 is missing because fp16x3 is as accurate, at half the tensor-core time. fp8 pays only as a
# layer's one mode, and fp16_staged only on some cards.
_CHEAPEST_FIRST = (Mode.TRUE_FP16, Mode.FP16_ACC32, Mode.BF16, Mode.TF32, Mode.FP16X3, Mode.FP32)

# A path and a role: the GEMMs that one mode of one rule sets.
_Group: TypeAlias = tuple[str, str]


@dataclasses.dataclass(frozen=True)
class Finding:
    """One row of an `Audit`. A GEMM in a loop has the worst figures of all its calls."""

    path: str
    role: str  # forward, input_grad, weight_grad, or cast for a cast to fp16.
    shape: tuple[int, ...]  # Batch, M, N, K. For a cast, the array's.
    mode: str | None  # None for a cast.
    error: float  # inf after an overflow. NaN if an operand was already inf or NaN.
    headroom: float  # The factor by which its values can grow and still fit fp16.
    underflow: float  # The share of nonzero values that become zero.


@dataclasses.dataclass(frozen=True, repr=False)
class Audit:
    """The findings, worst first. It prints as a table, and indexes and iterates like `rows`.

    Attributes:
        rows: every GEMM that ran, and every cast to fp16 that overflowed or underflowed.
        unmeasured: the paths of convolutions and kernels, whose products cannot be seen.
        budget: the error allowed to each GEMM, if one was given.
        rules: for `with_precision`, the cheapest modes that meet the budget with 10% to spare.
        over_budget: the path and role of GEMMs for which no mode does.
    """

    rows: tuple[Finding, ...]
    unmeasured: tuple[str, ...] = ()
    budget: float | None = None
    rules: dict[str, str] | None = None
    over_budget: tuple[_Group, ...] = ()

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Finding]:
        return iter(self.rows)

    def __getitem__(self, index: Any) -> Any:
        return self.rows[index]

    def __repr__(self) -> str:
        header = ("path", "GEMM", "shape", "mode", "error", "fp16 headroom", "underflow")
        table = align([header, *map(_cells, self.rows)], numeric=range(4, 7))
        lines = [table if self.rows else "no float matmul ran"]
        lines += [f"not measured: a convolution or kernel at {path!r}" for path in self.unmeasured]
        if self.rules:
            lines += ["", f"For an error of at most {self.budget:g} in each GEMM:", "rules = {"]
            lines += [*(f"    {path!r}: {mode!r}," for path, mode in self.rules.items()), "}"]
        if self.over_budget:
            lines += ["", "No mode meets it with room to spare here. Is the dtype too narrow?"]
            lines += [f"    {path or '-'} {role}" for path, role in self.over_budget]
        return "\n".join(lines)


def _cells(row: Finding) -> tuple[str, ...]:
    error = "OVERFLOW" if math.isinf(row.error) else f"{row.error:.1e}"
    headroom = f"{row.headroom:,.0f}x" if 100 <= row.headroom < 1e6 else f"{row.headroom:.3g}x"
    figures = error, headroom if math.isfinite(row.headroom) else "-", f"{row.underflow:.1%}"
    if math.isnan(row.error):
        figures = "bad input", "-", "-"
    return row.path or "-", row.role, "x".join(map(str, row.shape)), row.mode or "-", *figures


def _finding(reading: Reading) -> Finding:
    site, mode, (error, peak, underflow) = reading
    shapes = [v.aval.shape for v in site.eqn.invars]  # type: ignore[attr-defined]
    figures = error, _FP16_MAX / peak if peak else math.inf, underflow
    if mode is None:
        return Finding(site.place.path, "cast", shapes[0], None, *figures)
    gemm = Gemm.of(shapes[0], shapes[1], site.dims)
    return Finding(*_group(site), (gemm.batch, gemm.m, gemm.n, gemm.k), str(mode), *figures)


def _is_worth_a_row(reading: Reading) -> bool:
    if reading.mode is None:
        return reading.health.error > _FP16_ROUNDING
    return not reading.site.is_only_in_reference


def _group(site: Site) -> _Group:
    return site.place.path, site.roles[0]


def _cheapest_modes(
    jaxpr: ClosedJaxpr, inputs: Sequence[Any], gemms: Sequence[Reading], budget: float
) -> tuple[dict[_Group, Mode], list[_Group]]:
    """Tries one mode after another on the groups that still miss the budget, and returns those."""
    chosen = {_group(reading.site): Mode.FP32 for reading in gemms}
    missing, limit = list(chosen), budget * (1 - _SPARE)
    has_x64 = jax.dtypes.canonicalize_dtype(float) == np.float64
    for mode in (*_CHEAPEST_FIRST, *[Mode.FP64] * has_x64):
        sites_left = [reading.site for reading in gemms if _group(reading.site) in missing]
        barred = {
            _group(s) for s in sites_left if not is_available(mode, request_of(s), default_card())
        }
        trying = set(missing) - barred
        if not trying:
            continue

        def mode_of(site: Site, mode: Mode = mode, trying: set[_Group] = trying) -> Mode:
            return mode if _group(site) in trying else own_mode(site)

        readings = gemms
        if any(mode_of(reading.site) != reading.mode for reading in gemms):
            readings = watch(jaxpr, inputs, mode_of, partial_sums=False)
        failed = {_group(r.site) for r in readings if r.mode and not r.health.error <= limit}
        chosen |= dict.fromkeys(trying, mode)
        missing = [group for group in missing if group in failed or group in barred]
    return chosen, missing


def _rules(modes: dict[_Group, Mode]) -> dict[str, str]:
    paths = list(dict.fromkeys(path for path, _ in modes))
    # A pattern also covers the modules inside and the methods of its own, and the first match wins.
    paths.sort(key=lambda path: (not path, -path.count("/"), -path.count(".")))
    rules = {}
    for path in paths:
        by_role = {role: modes[path, role] for role in ROLES if (path, role) in modes}
        policy = Policy(**{"forward": next(iter(by_role.values())), **by_role})
        rules[glob.escape(path) or "*"] = str(policy)
    return rules


def _audit(jaxpr: ClosedJaxpr, inputs: Sequence[Any], budget: float | None) -> Audit:
    if any(isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct) for x in (*inputs, *jaxpr.consts)):
        raise TypeError(
            "audit needs real values: call it on arrays and outside jit or grad, "
            "as in audit(jax.grad(loss), params, batch)"
        )
    readings = list(filter(_is_worth_a_row, watch(jaxpr, inputs)))
    rows = sorted(map(_finding, readings), key=lambda r: 1 if math.isnan(r.error) else -r.error)
    unmeasured = dict.fromkeys(site.place.path for site in sites(jaxpr) if site.is_sealed)
    if budget is None:
        return Audit(tuple(rows), tuple(unmeasured))
    modes, missing = _cheapest_modes(jaxpr, inputs, [r for r in readings if r.mode], budget)
    return Audit(tuple(rows), tuple(unmeasured), budget, _rules(modes), tuple(missing))


def audit(
    fn: Callable[..., Any], /, *args: Any, budget: float | None = None, **kwargs: Any
) -> Audit:
    """Runs ``fn(*args, **kwargs)`` and measures each GEMM against its product in float64.

    Each GEMM is judged on its own: it passes on the best result that its dtype can hold, so that a
    fault shows where it starts. No argument is changed or donated.

    Args:
        fn: any function that JAX can trace. To see the backward GEMMs, pass one that takes
            gradients, such as ``jax.grad(loss)``.
        budget: the relative error allowed to each GEMM. With it, the result has `rules` for
            `with_precision`, and `fn` runs again for each mode that is tried.
    """
    if not callable(fn):
        raise TypeError(f"audit takes the function first; got {fn!r}")
    if budget is not None and not (isinstance(budget, numbers.Real) and 0 < budget < math.inf):
        raise ValueError(f"budget is a relative error above 0, such as 1e-3; got {budget!r}")
    results: list[Audit] = []
    tracing.run(fn, args, kwargs, lambda jaxpr, xs: results.append(_audit(jaxpr, xs, budget)))
    return results[0]
