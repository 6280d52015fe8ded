"""LayerNorm and RMSNorm, with the residual sum, the dropout and the bias before them."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp

from ...kernels.specs import NormInputs
from ...ops.norm import run_norm
from ...precision import widen
from ..graph.algebra import Term, as_product, as_sum, is_close, summands
from ..graph.indices import Axis, flat, only, size, without
from ..graph.program import Node, follows, is_float
from ..graph.run import Match, Results, Run
from ..graph.view import Miss, View
from .dropout import Dropout, take_dropout


class Mean(NamedTuple):
    """`coefficient * mean(inner) ** power`, where the mean is along `indices`."""

    coefficient: float
    power: float
    inner: View
    indices: Axis
    node: Node


def _as_mean(term: Term) -> Mean | None:
    if len(term.powers) != 1 or term.conditions:
        return None
    view, power = term.powers[0]
    mean = as_product(view)  # It is used twice in most norms, so it has not been taken apart.
    total = mean.sole()
    if total is None or total.op != "reduce_sum" or power not in (1, 2):
        return None
    inner, indices = total.reduced()
    coefficient = term.coefficient * (mean.coefficient * size(indices)) ** power
    return Mean(coefficient, power, inner, indices, total.node)


def _is_exact(mean: Mean, coefficient: float) -> bool:
    return is_close(mean.coefficient, coefficient, mean.node.outputs[0].aval.dtype)


def _uncentred(view: View) -> tuple[View, Mean] | None:
    """Reads a value as `x - mean(x)`."""
    terms = as_sum(view) if view.op in ("add", "sub") else []
    for first, second in (terms, terms[::-1]) if len(terms) == 2 else ():
        x, mean = first.sole(), _as_mean(second)
        is_minus_mean = mean and mean.power == 1 and _is_exact(mean, -1)
        if x and first.coefficient == 1 and mean and is_minus_mean and mean.inner.binds_to(x):
            return x, mean
    return None


class Spread(NamedTuple):
    """`gain * (mean((x - centre)²) + epsilon)`, where the centre is x's mean or zero."""

    x: View
    is_centred: bool
    gain: float
    epsilon: float
    means: list[Mean]


def _variance_terms(view: View) -> list[Term]:
    """Clamping a variance at zero only hides rounding."""
    if view.op == "max" and 0 in (own.number for own in view.operands()):
        clamped = next(own for own in view.operands() if own.number is None)
        return _variance_terms(clamped) if _as_spread(clamped) else [Term(1.0, [(view, 1)])]
    terms = []
    for term in as_sum(view):
        inner = term.sole()
        if inner and inner.wire is not view.wire and inner.op in ("max", "add", "sub"):
            parts = _variance_terms(inner)
            terms += [
                dataclasses.replace(x, coefficient=x.coefficient * term.coefficient) for x in parts
            ]
        else:
            terms.append(term)
    return terms


def _as_spread(view: View) -> Spread | None:
    terms = _variance_terms(view)
    epsilon = sum(term.coefficient for term in terms if term.is_constant)
    found = [_as_mean(term) for term in terms if not term.is_constant]
    means = sorted(filter(None, found), key=lambda mean: mean.power)
    if len(means) != len(found) or [mean.power for mean in means] not in ([1], [1, 2]):
        return None
    squares = as_product(means[0].inner)
    x, gain = squares.sole(2), means[0].coefficient * squares.coefficient
    if x is None or gain <= 0 or epsilon < 0:
        return None
    if len(means) == 2:  # E[x²] - E[x]².
        is_variance = _is_exact(means[1], -gain) and means[1].inner.binds_to(x)
        return Spread(x, True, gain, epsilon / gain, means) if is_variance else None
    if centred := _uncentred(x):
        return Spread(centred[0], True, gain, epsilon / gain, [*means, centred[1]])
    return Spread(x, False, gain, epsilon / gain, means)


@dataclasses.dataclass
class Normalised:
    """`(x - centre) / sqrt(spread) * scale` along `features`."""

    x: View
    spread: Spread
    features: Axis
    scale: Term
    root: Node

    def read_scale(self, run: Run) -> Any:
        scale: Any = None
        for view, power in self.scale.powers:
            own = run.read(view, (self.features,))
            own = own if power == 1 else widen(own) ** power
            scale = own if scale is None else widen(scale) * own
        if is_close(self.scale.coefficient, 1, jnp.float32):
            return scale
        ones = jnp.ones(size(self.features), jnp.promote_types(self.x.dtype, jnp.float32))
        return self.scale.coefficient * (ones if scale is None else widen(scale))


def _root_after(view: View) -> Node:
    users = [user for user in view.wire.users if user]
    is_last = users[0].name != "cast" or not any(users[0].outputs[0].users)
    return users[0] if is_last else _root_after(View.of(users[0].outputs[0]))


def as_normalised(term: Term) -> Normalised | None:
    for i, (view, power) in enumerate(term.powers):
        if power == -0.5 and (spread := _as_spread(view)):
            root, others = _root_after(view), term.powers[:i] + term.powers[i + 1 :]
            break
    else:
        return None
    for i, (view, power) in enumerate(others):
        centred = _uncentred(view) if spread.is_centred else None
        x = centred[0] if centred else view
        if power == 1 and bool(centred) == spread.is_centred and spread.x.binds_to(x):
            del others[i]
            means = [*spread.means, *([centred[1]] if centred else [])]
            break
    else:
        raise Miss("what it divides is not the value whose spread it took", root)
    features = only(x.indices, means[0].indices)
    if any(set(flat(mean.indices)) != set(features) for mean in means) or not features:
        raise Miss("its mean and its spread are taken along different axes", root)
    start = x.indices.index(features[0])
    if x.indices[start : start + len(features)] != features:
        raise Miss("the axes that it normalises do not lie side by side", root)
    scale = Term(term.coefficient / spread.gain**0.5, others)
    if term.conditions or not is_float(x.dtype):
        return None
    return Normalised(x, spread._replace(means=means), features, scale, root)


class _Sum(NamedTuple):
    """`dropout(x + bias) + residual`."""

    x: View
    bias: View | None
    dropout: Dropout | None
    residual: View


def _split_bias(view: View, features: Axis) -> tuple[View, View | None]:
    terms = summands(view) if view.op == "add" and not view.is_shared else []
    for (sign, x), (bias_sign, bias) in (terms, terms[::-1]) if len(terms) == 2 else ():
        is_bias = bias.indices and not without(bias.indices, features) and is_float(bias.dtype)
        if is_bias and sign == bias_sign == 1:
            return x, bias
    return view, None


def _as_residual_sum(total: View, features: Axis) -> _Sum | None:
    if total.op != "add" or total.indices != flat(*total.subscripts):
        return None
    if any(set(own.indices) != set(total.indices) for own in total.operands()):
        return None
    sums = []
    for x, residual in total.operands(), total.operands()[::-1]:
        term = as_product(x, is_forced=False)
        dropout, kept = take_dropout(term, total.dtype), term.sole()
        is_unshared = dropout and set(flat(dropout.indices)) == set(total.indices)
        if is_unshared and kept and term.coefficient == 1:
            x = kept
        else:
            dropout = None
        sums.append(_Sum(*_split_bias(x, features), dropout, residual))
    # The residual is the side that has other uses, or else the older one.
    return max(sums, key=lambda own: (bool(own.dropout), own.residual.is_shared, bool(own.bias)))


@dataclasses.dataclass
class _Norm:
    out: View
    found: Normalised
    row_factors: list[tuple[View, float]]  # What else multiplies it, and differs among the rows.
    biases: list[View]
    before: _Sum | None

    def match(self) -> Match:
        found, before = self.found, self.before
        operands = [view for view, _ in (*found.scale.powers, *self.row_factors)] + self.biases
        hearts = [found.root, *(mean.node for mean in found.spread.means)]
        if before is None or any(follows(view.wire, found.x.node) for view in operands):
            self.before = None
            return Match("norm", [self.out], [found.x, *operands], hearts, self.compute)
        operands += filter(None, (before.x, before.residual, before.bias))
        operands += [before.dropout.keys] if before.dropout else []
        results, hearts = [self.out, found.x], [*hearts, found.x.node]
        match = Match("norm", results, operands, hearts, self.compute, residual=before.residual)
        match.smaller = dataclasses.replace(
            self, before=None
        ).match()  # Two norms may read one sum.
        return match

    def compute(self, run: Run) -> Results:
        found, before, features = self.found, self.before, self.found.features
        axes = without(found.x.indices, features), features
        biases = [run.read(view, (features,)) for view in self.biases]
        weights = found.read_scale(run), sum(map(widen, biases[1:]), biases[0]) if biases else None
        options: dict[str, Any] = {
            "kind": "layer" if found.spread.is_centred else "rms",
            "epsilon": found.spread.epsilon,
            "dtype": self.out.dtype if self.row_factors else self._dtype(run),
        }
        if before is None:
            (out,) = run_norm(NormInputs(run.read(found.x, axes), None, None, *weights), **options)
            return [(self._finish(run, out, axes), axes)]
        if before.dropout:
            options |= {"dropout_rate": before.dropout.rate, "dropout_rng": before.dropout.key(run)}
        x, residual = run.read(before.x, axes), run.read_residual(before.residual, axes)
        returns_sum = run.is_used(found.x)
        if returns_sum:  # It goes on around the norm, in the code's type.
            x = x if x.dtype.itemsize <= found.x.dtype.itemsize else x.astype(found.x.dtype)
            residual = residual.astype(found.x.dtype)
        has_twin = run.wants_twin(self.out) and not self.row_factors
        inputs = NormInputs(x, residual, run.read_vector(before.bias, features), *weights)
        out, *rest = run_norm(inputs, copies=1 + has_twin, returns_sum=returns_sum, **options)
        if has_twin:
            run.keep_twin(self.out, rest[0], axes)
        return [(self._finish(run, out, axes), axes), (rest[-1], axes) if returns_sum else None]

    def _finish(self, run: Run, out: Any, axes: tuple[Axis, Axis]) -> Any:
        for view, power in self.row_factors:
            out = out * widen(run.read(view, axes, lean=True)) ** power
        return out.astype(self._dtype(run))

    def _dtype(self, run: Run) -> Any:
        """A bias may be a mask of -1e9, as a layer's may."""
        return run.needed_dtype(self.out) if self.biases else run.result_dtype(self.out)


def find(view: View) -> Match | None:
    if view.op not in ("add", "mul", "div") or not is_float(view.dtype):
        return None
    terms = summands(view)
    for i, (sign, main) in enumerate(terms):
        term = as_product(main, is_forced=main is view)
        term.coefficient *= sign
        if found := as_normalised(term):
            biases = terms[:i] + terms[i + 1 :]
            break
    else:
        return None
    own_rows = [power for power in found.scale.powers if without(power[0].indices, found.features)]
    found.scale.powers = [power for power in found.scale.powers if power not in own_rows]
    if any(sign != 1 or without(bias.indices, found.features) for sign, bias in biases):
        return None
    # With one row, a running sum or a residual looks like a bias. It must keep its type.
    has_rows = without(found.x.indices, found.features)
    if (biases and (own_rows or not has_rows)) or without(view.indices, found.x.indices):
        return None
    before = _as_residual_sum(found.x, found.features)
    try:
        return _Norm(view, found, own_rows, [bias for _, bias in biases], before).match()
    except Miss:
        raise Miss("its statistics are used elsewhere too", found.root) from None
