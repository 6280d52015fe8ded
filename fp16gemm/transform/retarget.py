"""`with_precision`: a mode for every matmul of a function that knows nothing of fp16gemm."""

import dataclasses
import fnmatch
import functools
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import numpy as np
from flax import linen
from jax.extend.core import ClosedJaxpr, JaxprEqn
from jax.typing import DTypeLike

from ..core import fusion
from ..core.dot import Arithmetic
from ..core.primitive import Slot, bind_dot, dot_p
from ..precision import (
    AUTO,
    Mode,
    Policy,
    PrecisionLike,
    check_dtype,
    check_precision,
    is_unset,
    parse_policy,
)
from . import tracing
from .fuse import Fuser, needs_its_jit
from .rewrite import Rewriter, Site, sites
from .scopes import Location
from .weights import top_of

Rules: TypeAlias = dict[str, PrecisionLike]
# What each rule's pattern resolves to, for operands that are all fp16 and for others.
Settings: TypeAlias = dict[tuple[str, bool], Arithmetic]
_EVERYTHING = "*"
_HOW_TO_GET_PATHS = "\nPass NNX modules as arguments, and name plain code with jax.named_scope."
_METHOD = re.compile(r"\.[^\W\d]\w*(?=/|$)")


def _matches(pattern: str, path: str) -> bool:
    """A pattern covers the modules that it names, their methods, and all that is inside them."""
    return any(
        fnmatch.fnmatchcase(spelling + "/", pattern + ending)
        for spelling in (path, _METHOD.sub("", path))
        for ending in ("", "/*")
    )


def _rule_for(rules: Rules, path: str) -> str | None:
    return next((pattern for pattern in rules if _matches(pattern, path)), None)


def _listed(paths: list[str]) -> str:
    return "".join(f"\n  {path or '(no path)'}" for path in paths)


def _check_every_rule_is_used(rules: Rules, paths: list[str]) -> None:
    used = {_rule_for(rules, path) for path in paths}
    for pattern in rules:
        if pattern in used or pattern == _EVERYTHING:
            continue
        if covered := [path for path in paths if _matches(pattern, path)]:
            raise ValueError(
                f"rule {pattern!r} never applies, because {_rule_for(rules, covered[0])!r} "
                "comes first and the first match wins; put the narrower rule first"
            )
        found = f"The paths are:{_listed(paths)}" if paths else "The function has no float matmul."
        if paths == [""]:
            found += _HOW_TO_GET_PATHS
        raise ValueError(f"rule {pattern!r} matches no matmul. {found}")


def _covering_rule(rules: Rules, path: str) -> str | None:
    if (pattern := _rule_for(rules, path)) is None:
        warnings.warn(
            f"no rule covers the matmul at {path!r}, so it stays as written; "
            "end the rules with '*' and a mode, or with '*': None",
            stacklevel=2,
        )
    return pattern


def _source(rules: Rules, pattern: str) -> str:
    return "with_precision" if list(rules) == [_EVERYTHING] else f"the rule {pattern!r}"


def _keeps_its_precision(site: Site, pattern: str, policy: Policy, dtype: np.dtype | None) -> bool:
    """Routers and position tables ask for the highest. Only a rule for their own path overrides."""
    is_as_exact = dtype is None and set(policy.modes) <= {Mode.FP32, Mode.FP64}
    return site.asks_for_highest and not (pattern.strip("*/") or is_as_exact)


def _retarget_fused(rules: Rules, site: Site) -> JaxprEqn | None:
    """All of a fused operation's products have one path, so it changes mode as a whole."""
    pattern, op = _covering_rule(rules, site.place.path), site.eqn.params["op"]
    if pattern is None or is_unset(rules[pattern]):
        return None
    if _keeps_its_precision(site, pattern, parse_policy(rules[pattern]), None):
        return None
    arithmetic = Arithmetic(parse_policy(rules[pattern]), _source(rules, pattern), op.request)
    return fusion.with_arithmetic(site.eqn, arithmetic)


def _warn_if_the_weight_matters(site: Site, policy: Policy) -> None:
    has_weight = "weight_grad" in site.roles
    if policy.input_grad != policy.weight_grad or (Mode.FP8 in policy.modes and not has_weight):
        shapes = " by ".join(v.aval.str_short() for v in site.eqn.invars)
        taken, mode = ("the second", "mode") if has_weight else ("neither", "mode other than fp8")
        warnings.warn(
            f"with_precision cannot tell which operand of the matmul at {site.place.path!r} "
            f"({shapes}) is the weight, and takes {taken}; pass weights in an argument called "
            f"`params`, `model` or `w`, or give both gradients one {mode}",
            stacklevel=3,
        )


def _retarget(
    rules: Rules, settings: Settings, dtype: np.dtype | None, site: Site
) -> JaxprEqn | None:
    eqn, path = site.eqn, site.place.path
    if site.sums_nothing or (pattern := _covering_rule(rules, path)) is None:
        return None
    fp16_operands = all(getattr(v.aval, "dtype", None) == "float16" for v in eqn.invars)
    arithmetic, is_named = settings[pattern, fp16_operands], not is_unset(rules[pattern])
    already_chosen = site.is_ours or site.place.auto_source is not None
    if (already_chosen and not is_named) or (arithmetic.policy == AUTO and not site.is_ours):
        return None
    if _keeps_its_precision(site, pattern, arithmetic.policy, dtype):
        return None
    if site.is_sealed:
        problem = f"with_precision cannot set the arithmetic of {eqn.primitive.name} at {path!r}"
        if is_named and not eqn.primitive.name.startswith("conv"):
            advice = "give that path the rule 'auto' to keep it as it is"
            advice += "" if path else f". It needs a path first.{_HOW_TO_GET_PATHS}"
            raise ValueError(f"{problem}; {advice}")
        warnings.warn(f"{problem}; the rule 'auto' for that path accepts this", stacklevel=2)
        return None
    if site.weight_is_a_guess:
        _warn_if_the_weight_matters(site, arithmetic.policy)
    if is_named:
        arithmetic = dataclasses.replace(arithmetic, source=_source(rules, pattern))
    if "weight_grad" not in site.roles:
        arithmetic = arithmetic.without_weight()
    slots = tuple(Slot(role, getattr(arithmetic.policy, role)) for role in site.roles)
    if site.is_ours and slots == eqn.params["slots"]:
        return None
    params = {
        "dims": site.dims,
        "dtype": eqn.outvars[0].aval.dtype,  # type: ignore[attr-defined]
        "out_sharding": eqn.params["out_sharding"],
        "slots": slots,
        "request": eqn.params["request"] if site.is_ours else arithmetic.request,
        "source": arithmetic.source,
    }
    if params["out_sharding"] is not None and params["out_sharding"].spec.unreduced:
        return site.calling(functools.partial(bind_dot, **params))
    return eqn.replace(primitive=dot_p, params=params)


def _has_a_mode(rules: Rules, settings: Settings, place: Location) -> bool:
    pattern = _rule_for(rules, place.path)
    return pattern is not None and any(settings[pattern, x].policy != AUTO for x in (False, True))


def _warn_if_nothing_is_left(
    rules: Rules, settings: Settings, dtype: np.dtype | None, found: list[Site]
) -> None:
    kept = [
        _keeps_its_precision(site, pattern, settings[pattern, False].policy, dtype)
        for site in found
        if not site.sums_nothing and _has_a_mode(rules, settings, site.place)
        if (pattern := _rule_for(rules, site.place.path))
    ]
    if kept and all(kept):
        warnings.warn(
            "with_precision changes nothing: every matmul asks for the highest precision, as under "
            "jax_default_matmul_precision='highest'; unset that, or name their paths in a rule",
            stacklevel=2,
        )


def _is_16_bit(site: Site) -> bool:
    return min(v.aval.dtype.itemsize for v in site.eqn.invars) <= 2  # type: ignore[attr-defined]


class _Retargeter:
    def __init__(self, rules: Rules, dtype: np.dtype | None, fuse: bool) -> None:
        self._rules, self._dtype, self._fuse = rules, dtype, fuse
        self._passes: dict[Any, tuple[Rewriter, Fuser | None]] = {}

    def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return tracing.run(function, args, kwargs, self._evaluate)

    def _evaluate(self, jaxpr: ClosedJaxpr, inputs: list[Any]) -> Any:
        rules, dtype, top = self._rules, self._dtype, top_of(jaxpr)
        found = sites(jaxpr, top)
        _check_every_rule_is_used(rules, list(dict.fromkeys(site.place.path for site in found)))
        # Settings are read now: a custom backward rule runs after any `with` block has ended.
        settings = {
            (pattern, fp16): Arithmetic.resolve(precision, fp16_operands=fp16)
            for pattern, precision in self._rules.items()
            for fp16 in (False, True)
        }
        _warn_if_nothing_is_left(rules, settings, dtype, found)
        rewriter = Rewriter(
            functools.partial(_retarget, rules, settings, dtype),
            functools.partial(_retarget_fused, rules),
        )
        has_a_mode = functools.partial(_has_a_mode, rules, settings)
        is_all_auto = all(own.policy == AUTO for own in settings.values())
        if (is_all_auto or not (self._fuse or dtype)) and not any(map(needs_its_jit, jaxpr.eqns)):
            fuser = None
        else:
            is_16_bit = any(_is_16_bit(site) for site in found if not site.is_sealed)
            is_16_bit |= dtype is not None and dtype.itemsize == 2
            is_late = any(site.place.backward for site in found)
            fuser = Fuser(has_a_mode, dtype, is_16_bit, self._fuse, is_late)
        key = *settings.values(), *top.roles.values(), fuser and (fuser.is_16_bit, fuser.is_late)
        rewriter, fuser = self._passes.setdefault(key, (rewriter, fuser))
        if fuser is None:
            return rewriter.evaluate(jaxpr, inputs, top)
        return fuser.evaluate(rewriter(jaxpr, top), inputs, Location())


def with_precision(
    fn: Callable[..., Any],
    rules: PrecisionLike | Mapping[str, PrecisionLike],
    *,
    dtype: DTypeLike | None = None,
    fuse: bool = True,
) -> Callable[..., Any]:
    """Returns `fn` with its matmuls in a mode, and its attention, norms, MLPs and loss fused.

    It reaches inside jit, scan, while, cond, remat, `shard_map` and custom derivatives. A product
    that sums nothing stays as written. So does one that asks for the highest precision, unless a
    rule names its path. A matmul that it cannot change raises or warns. NNX objects among the
    arguments are updated as by `nnx.jit`.

    Args:
        fn: any function that JAX can trace, or an NNX module, or a method of one.
        rules: a precision, or a dict from patterns of module paths to precisions, such as
            ``{"*/attention/*": "tf32", "*": "true_fp16"}``. The first match wins, and `explain`
            lists the paths. None stands for `use_precision` and the environment.
        dtype: the type in which products and fused operations pass their results on. Parameters,
            all other steps and `fn`'s results keep theirs. None keeps the code's types. With
            float16, a layer whose mode is bf16 or fp8 uses bfloat16.
        fuse: whether the operations that `fn` spells out become our fused ones. For that, wrap the
            loss and not its gradient.
    """
    if not callable(fn):
        raise TypeError(f"with_precision takes the function first; got {fn!r}")
    owner = getattr(fn, "__self__", fn)
    if isinstance(owner, linen.Module) and owner.scope is not None and owner.is_initializing():
        raise TypeError(
            "with_precision cannot wrap a linen module inside another: "
            "wrap the outer module's apply, and name the inner one in a rule"
        )
    rules = dict(rules) if isinstance(rules, Mapping) else {_EVERYTHING: rules}
    if not rules or not all(isinstance(pattern, str) for pattern in rules):
        raise ValueError(f"rules map patterns to modes, like {{'*': 'tf32'}}; got {rules!r}")
    for precision in rules.values():
        check_precision(precision)
    check_dtype(dtype)
    retargeter = _Retargeter(rules, None if dtype is None else np.dtype(dtype), fuse)
    bound = tracing.unbind(fn)
    held = jax.tree.leaves((bound.args, bound.keywords), is_leaf=tracing.is_stateful)
    if any(map(tracing.is_stateful, held)):
        # A partial keeps the module in sight of `explain`.
        return functools.partial(retargeter, bound.func, *bound.args, **bound.keywords)

    @functools.wraps(fn, updated=())
    def retargeted(*args: Any, **kwargs: Any) -> Any:
        return retargeter(fn, *args, **kwargs)

    return retargeted
