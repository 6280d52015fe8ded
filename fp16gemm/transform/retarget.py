"""`with_precision`: a mode for every matmul of a function that knows nothing of fp16gemm."""

import dataclasses
import fnmatch
import functools
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
from flax import linen
from jax.extend.core import ClosedJaxpr, JaxprEqn

from ..core import fusion
from ..core.dot import Arithmetic
from ..core.primitive import Slot, bind_dot, dot_p
from ..precision import AUTO, Mode, Policy, PrecisionLike, check_precision, is_unset, parse_policy
from . import tracing
from .rewrite import Rewriter, Site, sites
from .weights import top_of

Rules: TypeAlias = dict[str, PrecisionLike]
# What each rule's pattern resolves to, for operands that are all fp16 and for others.
Settings: TypeAlias = dict[tuple[str, bool], Arithmetic]
_EVERYTHING = "*"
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
            found += "\nPass NNX modules as arguments, and name plain code with jax.named_scope."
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


def _retarget_fused(rules: Rules, site: Site) -> JaxprEqn | None:
    """All of a fused operation's products have one path, so it changes mode as a whole."""
    pattern, op = _covering_rule(rules, site.place.path), site.eqn.params["op"]
    if pattern is None or is_unset(rules[pattern]):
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


def _retarget(rules: Rules, settings: Settings, site: Site) -> JaxprEqn | None:
    eqn, path = site.eqn, site.place.path
    if (pattern := _covering_rule(rules, path)) is None:
        return None
    fp16_operands = all(getattr(v.aval, "dtype", None) == "float16" for v in eqn.invars)
    arithmetic, is_named = settings[pattern, fp16_operands], not is_unset(rules[pattern])
    already_chosen = site.is_ours or site.place.auto_source is not None
    if (already_chosen and not is_named) or (arithmetic.policy == AUTO and not site.is_ours):
        return None
    if site.is_sealed:
        problem = f"with_precision cannot set the arithmetic of {eqn.primitive.name} at {path!r}"
        if is_named and not eqn.primitive.name.startswith("conv"):
            raise ValueError(f"{problem}; give that path the rule 'auto' to keep it as it is")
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


class _Retargeter:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._rewriters: dict[Any, Rewriter] = {}

    def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return tracing.run(function, args, kwargs, self._evaluate)

    def _evaluate(self, jaxpr: ClosedJaxpr, inputs: list[Any]) -> Any:
        top = top_of(jaxpr)
        paths = list(dict.fromkeys(site.place.path for site in sites(jaxpr, top)))
        _check_every_rule_is_used(self._rules, paths)
        # Settings are read now: a custom backward rule runs after any `with` block has ended.
        settings = {
            (pattern, fp16): Arithmetic.resolve(precision, fp16_operands=fp16)
            for pattern, precision in self._rules.items()
            for fp16 in (False, True)
        }
        rewriter = Rewriter(
            functools.partial(_retarget, self._rules, settings),
            functools.partial(_retarget_fused, self._rules),
        )
        key = tuple(settings.values()), tuple(top.roles.values())
        return self._rewriters.setdefault(key, rewriter).evaluate(jaxpr, inputs, top)


def with_precision(
    fn: Callable[..., Any], rules: PrecisionLike | Mapping[str, PrecisionLike]
) -> Callable[..., Any]:
    """Returns `fn` with every float matmul, and its gradients, in a mode or a policy.

    It reaches inside jit, scan, while, cond, remat, `shard_map` and custom derivatives, and
    overrides any precision that the code sets. NNX objects among the arguments are updated as by
    `nnx.jit`. A matmul that it cannot change raises or warns.

    Args:
        fn: any function that JAX can trace, or an NNX module, or a method of one.
        rules: a precision, or a dict from patterns of module paths to precisions, such as
            ``{"*/attention/*": "tf32", "*": "true_fp16"}``. The first match wins, and `explain`
            lists the paths. None stands for `use_precision` and the environment.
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
    retargeter, bound = _Retargeter(rules), tracing.unbind(fn)
    held = jax.tree.leaves((bound.args, bound.keywords), is_leaf=tracing.is_stateful)
    if any(map(tracing.is_stateful, held)):
        # A partial keeps the module in sight of `explain`.
        return functools.partial(retargeter, bound.func, *bound.args, **bound.keywords)

    @functools.wraps(fn, updated=())
    def retargeted(*args: Any, **kwargs: Any) -> Any:
        return retargeter(fn, *args, **kwargs)

    return retargeted
