"""What a training program needs beside the layers. Our own trainer is built on these."""

from .dispatch import quick_compile
from .dispatch.products import backends_of
from .loss_scale import guarded_update
from .messages import align, nearest_name, unknown_name
from .numerics.shapes import pad_to, round_up
from .precision import PrecisionLike, Setting, Source, resolve
from .runtime.disk_cache import cache_folder
from .tools.explain import Explanation, explain_jaxpr
from .tools.profile import planned_bytes, profile

__all__ = [
    "Explanation",
    "PrecisionLike",
    "Setting",
    "Source",
    "align",
    "backends_of",
    "cache_folder",
    "explain_jaxpr",
    "guarded_update",
    "nearest_name",
    "pad_to",
    "planned_bytes",
    "profile",
    "quick_compile",
    "resolve",
    "round_up",
    "unknown_name",
]
