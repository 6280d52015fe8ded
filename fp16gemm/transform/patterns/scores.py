"""What happens to attention's scores between their product and the softmax."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ..graph.algebra import Choice, Condition, Term, as_product, choice, summands
from ..graph.indices import Axis, Subscripts, only
from ..graph.run import Run
from ..graph.view import Miss, View
from .softmax import as_capped

# A score this far below the others has no weight at all. It is -1e4, as bf16 rounds that.
_HIDDEN = -9984
_DEEPEST = 10


class Addend(NamedTuple):
    factor: float
    view: View


@dataclasses.dataclass
class Scores:
    """`where(conditions, cap(scale · factors · product) + biases + added_masks, fill)`."""

    product: View
    scale: float = 1.0
    factors: list[tuple[View, float]] = dataclasses.field(default_factory=list)
    soft_cap: float | None = None
    biases: list[Addend] = dataclasses.field(default_factory=list)
    added_masks: list[Choice] = dataclasses.field(default_factory=list)
    conditions: list[Condition] = dataclasses.field(default_factory=list)
    fill: float | None = None

    @property
    def side_inputs(self) -> list[View]:
        """Masks and biases."""
        masks = [mask.condition for mask in self.added_masks]
        return masks + [own.view for own in self.biases] + [own.view for own in self.conditions]

    def read_allowed(self, run: Run, axes: Subscripts) -> jax.Array | None:
        allowed = None
        for view, truth in self.conditions:
            own = run.read(view, axes, lean=True)
            own = own if truth else ~own
            allowed = own if allowed is None else allowed & own
        return allowed

    def read_added(self, run: Run, axes: Subscripts) -> jax.Array | None:
        parts = [
            jnp.where(run.read(view, axes, lean=True), jnp.float32(on), jnp.float32(off))
            for view, off, on in self.added_masks
        ]
        return sum(parts[1:], parts[0]) if parts else None

    def read_bias(self, run: Run, axes: Subscripts) -> jax.Array | None:
        parts = [run.read(view, axes, lean=True) for _, view in self.biases]
        if [own.factor for own in self.biases] != [1]:  # A lone bias is passed on as it is stored.
            parts = [x.astype(jnp.promote_types(x.dtype, self.product.dtype)) for x in parts]
        parts = [x if own == 1 else x * own for x, (own, _) in zip(parts, self.biases, strict=True)]
        return sum(parts[1:], parts[0]) if parts else None


def _leads_to_product(view: View, keys: Axis, depth: int = _DEEPEST) -> bool:
    if view.op == "product":
        return bool(only(view.indices, keys))
    steps = ("add", "sub", "mul", "div", "neg", "tanh", "select_n", "max", "min", "rounding")
    if view.op not in steps or not depth:
        return False
    return any(_leads_to_product(own, keys, depth - 1) for own in view.operands())


def _main(views: list[View], keys: Axis) -> int:
    """Which of these carries the scores. A bias may come from a product too, but a smaller one."""
    found = [i for i, view in enumerate(views) if _leads_to_product(view, keys)]
    if not found:
        raise Miss("its scores are not a product with a scale, a cap, a bias and masks")
    return max(found, key=lambda i: (not views[i].is_shared, views[i].wire.aval.size))


def _add(scores: Scores, factor: float, view: View, depth: int = 3) -> None:
    """Sorts an addend into masks and biases. T5's is their sum, which is as large as the scores."""
    if found := choice(view):
        off, on = factor * float(found.if_false), factor * float(found.if_true)
        if max(off, on) == 0 and min(off, on) <= _HIDDEN:
            scores.added_masks.append(Choice(found.condition, off, on))
            return
    if view.op in ("add", "sub") and depth:
        parts = Scores(scores.product)
        for sign, own in summands(view):
            _add(parts, factor * sign, own, depth - 1)
        if parts.added_masks:
            scores.added_masks += parts.added_masks
            scores.biases += parts.biases
            return
    scores.biases.append(Addend(factor, view))


def _hide(scores: Scores, condition: Condition, fill: float) -> None:
    """A row that has no key left is a softmax of the fills, so those must all be alike."""
    if not fill <= _HIDDEN:
        raise Miss(f"its mask sets scores to {fill:g}, which leaves them some weight")
    if scores.fill not in (None, fill):
        raise Miss("its masks set scores to different values")
    # A mask of numbers, as in `(1 - mask) * -1e9`, counts as a bias. Its factor gives it away.
    sizes = [abs(factor * as_product(view).coefficient) for factor, view in scores.biases]
    if sum(min(mask[1:]) for mask in scores.added_masks) - sum(sizes) < fill / 2:
        raise Miss("a mask that it adds hides keys as well as one that it selects by")
    scores.fill = fill
    scores.conditions += condition.parts()


def _read_product(term: Term, keys: Axis, factor: float) -> Scores:
    if capped := as_capped(term):
        cap, inner = capped
        scores = _read_product(inner, keys, factor)
        if scores.side_inputs or scores.soft_cap or factor <= 0:
            raise Miss("its scores are capped after a mask, a bias or another cap")
        scores.soft_cap = cap * factor
        return scores
    view, power = term.powers.pop(_main([view for view, _ in term.powers], keys))
    if power != 1 or term.conditions or only(term.indices, keys):
        raise Miss("its scores are multiplied by something that differs among the keys")
    if view.op not in ("product", "add", "sub", "select_n"):
        raise Miss(f"its scores pass through {view.op}")
    scores = read_scores(view, keys, factor * term.coefficient)
    if term.powers and (scores.side_inputs or scores.soft_cap):
        raise Miss("its scores are scaled by an array after a mask, a bias or a cap")
    scores.factors += term.powers
    return scores


def read_scores(view: View, keys: Axis, factor: float = 1.0) -> Scores:
    """Reads `factor * view` as the argument of a softmax along `keys`."""
    if view.op == "product":
        return Scores(view, factor)
    if view.op in ("add", "sub"):
        terms = summands(view)
        sign, main = terms.pop(_main([own for _, own in terms], keys))
        scores = read_scores(main, keys, factor * sign)
        if scores.conditions and terms and scores.fill != -math.inf:  # No addend moves that.
            raise Miss("something is added to its scores after a mask has set them")
        for sign, addend in terms:
            _add(scores, factor * sign, addend)
        return scores
    if view.op == "select_n":
        which, *cases = view.operands()
        if len(cases) != 2 or which.dtype != bool:
            raise Miss("its scores are chosen by an integer, and not by a mask")
        kept = _main(cases, keys)
        if (fill := cases[1 - kept].number) is None:
            raise Miss("its mask sets scores to something that is not a constant")
        scores = read_scores(cases[kept], keys, factor)
        _hide(scores, Condition(which, bool(kept)), factor * fill)
        return scores
    return _read_product(as_product(view), keys, factor)
