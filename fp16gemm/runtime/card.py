"""What the device at hand can do."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import os
import re
from collections.abc import Iterator

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from ..messages import unknown_name

Capability = tuple[int, int]
TURING, AMPERE, ADA, HOPPER = (7, 5), (8, 0), (8, 9), (9, 0)
PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


@dataclasses.dataclass(frozen=True)
class Card:
    """A device, as far as choosing code for it goes.

    Attributes:
        platform: "cuda", "rocm", "cpu" or "tpu".
        capability: an NVIDIA card's compute capability, or `FP16GEMM_CAPABILITY` if that is lower.
        cores: its multiprocessors.
        device: where code can be checked and timed for it. None for a card that is not here.
        is_for_export: whether the code goes into a `jax.export`, for some other process to run.
    """

    platform: str
    capability: Capability = (0, 0)
    cores: int = 0
    device: jax.Device | None = None  # type: ignore[name-defined]
    is_for_export: bool = False

    @property
    def is_nvidia(self) -> bool:
        return self.platform == "cuda"

    @property
    def is_hopper(self) -> bool:
        return self.is_nvidia and self.capability == (9, 0)

    def limited_to(self, capability: Capability | None) -> Card:
        return dataclasses.replace(self, capability=min(self.capability, capability or (99, 9)))

    def lacks(self, capability: Capability) -> str | None:
        """Why this card cannot run code that needs an NVIDIA GPU of that capability."""
        if not self.is_nvidia:
            return f"it needs an NVIDIA GPU, and this is {self.platform}"
        if self.capability < capability:
            needs, has = spell(capability), spell(self.capability)
            return f"it needs compute capability {needs}, and this GPU has {has}"
        return None


H100 = Card("cuda", (9, 0), 132)
CARDS = {
    "t4": Card("cuda", TURING, 40),
    "a100": Card("cuda", AMPERE, 108),
    "rtx4090": Card("cuda", ADA, 128),
    "h100": H100,
    "b200": Card("cuda", (10, 0), 148),
    "rtx5090": Card("cuda", (12, 0), 170),
}
# A user context is part of jit's cache key, so no trace made for one card serves another.
_assumed = jax.make_user_context(None)


def use_card(name: str) -> contextlib.AbstractContextManager[None]:
    """Has `explain` tell what another card would run. What really runs stays as it is.

    Args:
        name: "t4", "a100", "rtx4090", "h100", "b200" or "rtx5090".
    """
    if (card := CARDS.get(re.sub(r"[\W_]", "", str(name).lower()))) is None:
        raise unknown_name("card", str(name), CARDS)
    return _assumed(card)


def assumed_card() -> Card | None:
    return _assumed.value


def spell(capability: Capability) -> str:
    return ".".join(map(str, capability))


def capability_limit() -> Capability | None:
    """The value of `FP16GEMM_CAPABILITY`."""
    if not (text := os.environ.get("FP16GEMM_CAPABILITY", "").strip()):
        return None
    if not (match := re.fullmatch(r"([1-9]\d?)\.(\d)", text)):
        raise ValueError(
            f"FP16GEMM_CAPABILITY={text!r} is no compute capability; write it like 8.9"
        )
    return int(match[1]), int(match[2])


@functools.cache
def card_of(device: jax.Device) -> Card:  # type: ignore[name-defined]
    """What a device really is, whatever `FP16GEMM_CAPABILITY` says."""
    if device.platform != "gpu":
        return Card(device.platform)
    if "cuda" not in device.client.platform_version.lower():
        return Card("rocm")
    major, minor = map(int, device.compute_capability.split("."))
    # A device from a topology description has a client that can only compile.
    is_here = device in jax.local_devices()
    return Card("cuda", (major, minor), device.core_count, device if is_here else None)


def default_card() -> Card:
    """The card that JAX computes on unless told otherwise."""
    device = jax.config.jax_default_device
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    return card_of(device).limited_to(capability_limit())


def planned_card() -> Card:
    """The card that a program is being traced for: `use_card`'s, or else the default one."""
    return assumed_card() or default_card()


def local_cards() -> list[Card]:
    """The cards to trace for: `use_card`'s, the default one, and those here that are unlike it."""
    default, assumed = default_card(), filter(None, [assumed_card()])
    if not default.is_nvidia:
        return [*assumed, default]
    others = (card_of(device).limited_to(capability_limit()) for device in jax.local_devices())
    kinds = {(card.capability, card.cores): card for card in others}
    kinds.pop((default.capability, default.cores), None)
    return [*assumed, default, *kinds.values()]


def card_for(platform: str) -> Card:
    """A platform's first card. CUDA code that is lowered without a GPU is for an H100."""
    try:
        card = card_of(jax.local_devices(backend=platform)[0])
    except RuntimeError:
        card = Card("absent" if platform == "cuda" else platform)
    if platform == "cuda" and not card.is_nvidia:
        card = default_card() if default_card().is_nvidia else H100
    return card.limited_to(capability_limit())


def show_devices_to(primitive: Primitive) -> None:
    """On a host with unlike cards, has JAX tell a primitive's lowering which of them it is for.

    There is no public way. It is not always on, because JAX then lowers anew for each device.
    """
    if sum(card is not assumed_card() for card in local_cards()) > 1:
        from jax._src.dispatch import prim_requires_devices_during_lowering

        prim_requires_devices_during_lowering.add(primitive)


def is_for_export(ctx: mlir.LoweringRuleContext) -> bool:
    return ctx.module_context.lowering_parameters.for_export


def card_being_lowered_for(platform: str, ctx: mlir.LoweringRuleContext) -> Card:
    """The card that will run a program, or the oldest of those that share it."""
    if is_for_export(ctx):
        return dataclasses.replace(card_for(platform), is_for_export=True)
    context = ctx.module_context.axis_context
    devices = getattr(context, "device_assignment", None) or ()
    # On a GPU's host, a program for the CPU may name the GPU: see `lowering._lower_alone`.
    own = [device for device in devices if (device.platform == "gpu") == (platform == "cuda")]
    local = [card_of(device) for device in own if device in jax.local_devices()]
    if not local or not local[0].is_nvidia:
        return card_for(platform)
    return min(local, key=lambda card: card.capability).limited_to(capability_limit())


_target: contextvars.ContextVar[Card | None] = contextvars.ContextVar("target", default=None)


@contextlib.contextmanager
def compiling_for(card: Card) -> Iterator[None]:
    """Names the card that the kernels traced in this block are for."""
    token = _target.set(card)
    try:
        yield
    finally:
        _target.reset(token)


def target_card() -> Card:
    return _target.get() or card_for("cuda")
