"""What the device at hand can do."""

from __future__ import annotations

import dataclasses
import functools

import jax


@dataclasses.dataclass(frozen=True)
class Card:
    platform: str
    capability: tuple[int, int] = (0, 0)
    cores: int = 0

    @property
    def is_nvidia(self) -> bool:
        return self.platform == "cuda"

    @property
    def is_hopper(self) -> bool:
        return self.is_nvidia and self.capability == (9, 0)


H100 = Card("cuda", (9, 0), 132)


@functools.cache
def card_for(platform: str) -> Card:
    """The oldest local card of a platform. CUDA code lowered without a GPU is for an H100."""
    if platform != "cuda":
        return Card(platform)
    try:
        devices = jax.local_devices(backend="cuda")
    except RuntimeError:
        return H100
    major, minor = min(tuple(map(int, d.compute_capability.split("."))) for d in devices)
    return Card("cuda", (major, minor), min(d.core_count for d in devices))


def default_card() -> Card:
    """The card that JAX computes on unless told otherwise."""
    device = jax.config.jax_default_device
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    is_cuda = device.platform == "gpu" and "cuda" in device.client.platform_version.lower()
    return card_for("cuda" if is_cuda else device.platform)
