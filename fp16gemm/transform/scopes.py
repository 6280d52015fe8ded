"""Where an equation is in a program, read from JAX's name stacks."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn, Var

from ..core.dot import AUTO_SCOPE
from ..core.fusion import Stage, fused_p
from ..core.unfused import PART_SCOPE, REFERENCE_SCOPE
from .tracing import PATH_SCOPE

_RECOMPUTED = "rematted_computation"
# Around a fused operation whose products came from several modules: their paths, between bars.
_PARTS_SCOPE = "fp16gemm.parts:"


def _is_transform(entry: Any) -> bool:
    return type(entry).__name__ == "Transform"


def _is_subscripts(scope: str) -> bool:
    """`jnp.einsum` opens a scope named for its subscripts."""
    return "," in scope or "->" in scope


def _without_echo(stack: tuple[Any, ...]) -> tuple[Any, ...]:
    """Some transposes record their scopes twice, as in ``transpose(jvp(a))/jvp(a)``."""
    for start, entry in enumerate(stack, start=1):
        if _is_transform(entry) and entry.name == "transpose":
            rest = stack[start:]
            for size in range(len(rest) // 2, 1, -1):
                if rest[:size] == rest[size : 2 * size]:
                    return stack[:start] + rest[size:]
    return stack


def shared_scopes(parts: Sequence[Sequence[Any]]) -> Any:
    """The scopes of a fused operation, given those of what each of its products stands for."""
    stacks = [scopes.stack for part in parts for scopes in part]
    shared = sum(
        1 for _ in itertools.takewhile(lambda x: len(set(x)) == 1, zip(*stacks, strict=False))
    )
    outer = type(parts[0][0])(stacks[0][:shared])
    above = _path_of([entry.name for entry in outer.stack if not _is_transform(entry)])

    def own_path(scopes: Any) -> str:
        path = _path_of([entry.name for entry in scopes.stack if not _is_transform(entry)])
        return path.removeprefix(above).removeprefix("/")

    names = ["+".join(dict.fromkeys(map(own_path, part))) for part in parts]
    if not any(names):
        return outer
    return outer.extend(names[0] if len(set(names)) == 1 else _PARTS_SCOPE + "|".join(names))


def _path_of(scopes: list[str]) -> str:
    if labels := [i for i, scope in enumerate(scopes) if scope.startswith(PATH_SCOPE)]:
        # An NNX label is a whole path, so the innermost says it all.
        scopes[labels[0] : labels[-1] + 1] = [scopes[labels[-1]].removeprefix(PATH_SCOPE)]
    parts: list[str] = []
    names: list[str] = []
    for scope in scopes:
        if scope.startswith(_PARTS_SCOPE):
            names = scope.removeprefix(_PARTS_SCOPE).split("|")
        elif scope.startswith(PART_SCOPE) and names:
            scope = names[int(scope.removeprefix(PART_SCOPE))]
        # Linen opens `name.method` when a module calls a method of its own.
        is_own_method = parts and scope.startswith(parts[-1].partition(".")[0] + ".")
        is_jaxs = scope == "checkpoint" or _is_subscripts(scope)
        if scope and not (is_own_method or is_jaxs or scope.startswith("fp16gemm.")):
            parts.append(scope)
    return "/".join(parts)


class Roles(NamedTuple):
    """Which of a layer's three GEMMs give a product's result and its operands' gradients."""

    result: str
    left_grad: str
    right_grad: str
    is_guess: bool = False  # Whether nothing but its side marked the weight.


@dataclasses.dataclass(frozen=True)
class Location:
    """What surrounds an equation: modules, transforms, loops and fused kernels."""

    scopes: tuple[str, ...] = ()
    backward: bool = False
    repeats: int = 1  # The product of the lengths of the scans around it.
    fused: Stage | None = None  # The stage of the fused operation around it.
    mapped: bool = False  # Whether it is under vmap.
    # Of the whole program's stock dots, by result and location. `weights.top_of` finds them.
    roles: Mapping[tuple[Var, Location], Roles] = dataclasses.field(
        default_factory=dict, compare=False, repr=False
    )

    def enter(self, eqn: JaxprEqn) -> Location:
        """The place of an equation of a jaxpr that is here, and of what that equation holds."""
        scopes, backward, mapped = list(self.scopes), self.backward, self.mapped
        for entry in _without_echo(eqn.source_info.name_stack.stack):
            if _is_transform(entry):
                backward |= entry.name == "transpose"
                mapped |= entry.name == "vmap"
            elif entry.name == _RECOMPUTED:
                backward = False
            else:
                scopes.append(entry.name)
        repeats = self.repeats * (eqn.params["length"] if eqn.primitive.name == "scan" else 1)
        fused = eqn.params["stage"] if eqn.primitive is fused_p else self.fused
        return Location(tuple(scopes), backward, repeats, fused, mapped, self.roles)

    @property
    def path(self) -> str:
        """The modules and named scopes around it, such as ``Model/layer_0/attention/query``."""
        return _path_of(list(self.scopes))

    @property
    def is_in_our_operation(self) -> bool:
        """Whether it is part of a fused operation that runs as plain JAX."""
        return REFERENCE_SCOPE in self.scopes

    @property
    def auto_source(self) -> str | None:
        """If fp16gemm left this place to JAX, where the mode `auto` came from."""
        marks = (s.removeprefix(AUTO_SCOPE) for s in self.scopes if s.startswith(AUTO_SCOPE))
        return next(marks, None)

    @property
    def in_einsum(self) -> bool:
        return any(map(_is_subscripts, self.scopes[-1:]))

    @property
    def operands_swapped(self) -> bool:
        """Whether `jnp.einsum` put its second operand on the left, as it does for most orders."""
        subscripts = "".join(self.scopes[-1:]).replace(" ", "").replace("...", ".")
        inputs, arrow, output = subscripts.partition("->")
        if not arrow or inputs.count(",") != 1:
            return False
        return output != "".join(label for label in dict.fromkeys(inputs) if label in output)
